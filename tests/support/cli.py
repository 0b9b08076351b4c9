"""Running the command line in the test process."""

from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from tests.support.samples import add_noise, load_camera
from tvarray.cli import main


def run_cli(command, exit_code=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def write_grey_png(name, seed=1):
    pixels = add_noise(load_camera(), 15, seed).round().clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(name)
    return pixels


def list_files(directory="."):
    paths = Path(directory).rglob("*")
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())
