"""``tvarray info``."""

import numpy as np
import pytest
from PIL import Image

from tests.support.cli import run_cli, write_grey_png

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def test_info_describes_installation_and_image():
    assert "backend numpy: ready" in run_cli("info")
    write_grey_png("in.png")
    assert run_cli("info in.png").startswith("YX 128×128 uint8\nnoise 1")


@pytest.mark.parametrize("shape", [(900,), (96, 96), (96, 96, 3), (5, 64, 64)])
def test_info_saves_noise_figure(rng, shape):
    np.save("in.npy", rng.poisson(np.linspace(1, 50, shape[0]), shape[::-1]).T.astype("u2"))
    axes = {1: "X", 2: "YX", 3: "YXS" if shape[-1] == 3 else "TYX"}[len(shape)]
    run_cli(f"info in.npy --axes {axes} --picture noise.png")
    assert Image.open("noise.png").width > 3 * 256
