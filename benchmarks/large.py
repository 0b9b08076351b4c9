"""Time and memory of denoising a uint16 Zarr volume, tiled and in memory."""

import tempfile
from pathlib import Path

import click
import numpy as np
import zarr

from common import format_duration, measure_command, print_hardware, print_header, print_row
from tv import generate_uint16_volume

BLOCK_SIDE, CHUNK_SIDE = 192, 64


def write_volume(path, side):
    """Write a cube that repeats one noisy block, one slab of chunks at a time."""
    block = generate_uint16_volume(BLOCK_SIDE)
    array = zarr.create_array(path, shape=(side,) * 3, dtype="u2", chunks=(CHUNK_SIDE,) * 3)
    indices = np.arange(side) % BLOCK_SIDE
    for start in range(0, side, CHUNK_SIDE):
        slab = slice(start, start + CHUNK_SIDE)
        array[slab] = block[np.ix_(indices[slab], indices, indices)]


@click.command()
@click.option("--side", "sides", multiple=True, default=(464, 1000), help="A cube's side length.")
def main(sides):
    """Needs 15 bytes of disk per voxel in TMPDIR. Only the smallest cube also runs in memory."""
    print_hardware()
    print_header("Volume", "`--memory`", "Time", "Time per voxel", "Peak memory")
    for side in sides:
        with tempfile.TemporaryDirectory() as directory:
            write_volume(Path(directory, "in.zarr"), side)
            for memory in ["1GB", "20GB"] if side == min(sides) else ["1GB"]:
                arguments = f"denoise in.zarr out.zarr --weight 100 --overwrite --memory {memory}"
                seconds, peak_bytes = measure_command(arguments, directory)
                print_row(
                    f"{side}³, {2 * side**3 / 1e9:.1f} GB",
                    memory,
                    format_duration(seconds),
                    f"{1e9 * seconds / side**3:.0f} ns",
                    f"{peak_bytes / 1e9:.2f} GB",
                )


if __name__ == "__main__":
    main()
