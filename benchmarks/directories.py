"""The command line's overhead on a directory of small images, relative to library calls."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import skimage.data
from click.testing import CliRunner
from skimage.transform import resize

import tvarray as tva
from common import format_duration, print_hardware, print_header, print_row
from tvarray import cli

#: The library call that is equivalent to each set of command-line options.
METHODS = {"": tva.denoise, "--weight 15": partial(tva.denoise_tv, weight=15)}


@click.command()
@click.option("--count", "image_count", default=200, help="The number of images.")
@click.option("--side", default=256, help="The side length of each image.")
@click.option(
    "--clock", type=click.Choice(["perf_counter", "process_time"]), default="perf_counter"
)
@click.option("--repeats", default=3, help="The number of runs. The minimum time is reported.")
def main(image_count, side, clock, repeats):
    """Both run in this process, so the times exclude interpreter start-up and kernel loading."""
    print_hardware()
    print_header("Format", "Options", "Library", "Command", "Ratio")
    read_clock = getattr(time, clock)
    clean = resize(skimage.data.camera(), (side, side), preserve_range=True)
    rng = np.random.default_rng(0)
    images = [rng.normal(clean, 10).clip(0, 255).astype(np.uint8) for _ in range(image_count)]
    for extension in ("tif", "png"):
        with tempfile.TemporaryDirectory() as root:
            input_directory, output_directory = Path(root, "in"), Path(root, "out")
            input_directory.mkdir()
            for index, image in enumerate(images):
                tva.write(input_directory / f"{index}.{extension}", image)
            arguments = ["denoise", str(input_directory), str(output_directory), "--device=cpu"]
            for options, denoise in METHODS.items():
                denoise(images[0])
                library_times, command_times = [], []
                for _ in range(repeats):
                    start = read_clock()
                    for image in images:
                        denoise(image)
                    library_times.append(read_clock() - start)
                    start = read_clock()
                    assert CliRunner().invoke(cli.main, arguments + options.split()).exit_code == 0
                    command_times.append(read_clock() - start)
                    shutil.rmtree(output_directory)
                library_time, command_time = min(library_times), min(command_times)
                durations = map(format_duration, (library_time, command_time))
                print_row(extension, options or "none", *durations, command_time / library_time)


if __name__ == "__main__":
    main()
