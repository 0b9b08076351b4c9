"""Generate training images for the pretrained models."""

from pathlib import Path

import click
import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

from tvarray.io.dispatch import list_images


def generate_volume(rng, side=64):
    """Return a uint8 volume of blobs, boxes and ellipsoids, with random texture and blur."""

    def sample_smooth_field(width):
        field = ndimage.gaussian_filter(rng.normal(size=(side,) * 3), width, mode="wrap")
        return field / field.std()

    threshold_count = rng.integers(1, 4)
    field = sample_smooth_field(rng.uniform(2, 10))
    labels = np.digitize(field, np.sort(rng.normal(size=threshold_count)))
    volume = rng.uniform(0, 200, threshold_count + 1)[labels] * (rng.random() < 0.7)
    positions = np.indices(volume.shape).transpose(1, 2, 3, 0)
    for _ in range(rng.integers(2, 25)):
        centre, radii = rng.uniform(0, side, 3), rng.uniform(2, 16) * rng.uniform(0.6, 1.4, 3)
        intensity, norm = rng.uniform(0, 220), rng.choice([2, 2, np.inf])
        volume[np.linalg.norm((positions - centre) / radii, norm, axis=-1) < 1] = intensity
    texture = sample_smooth_field(rng.uniform(0.7, 2)) + sample_smooth_field(rng.uniform(2, 6))
    volume = volume * (1 + rng.choice([0, 0, 0.05, 0.12, 0.2]) * texture)
    volume = ndimage.gaussian_filter(volume, rng.choice([0, 0.5, 0.8, 1.3]))
    return volume.clip(0, 255).astype(np.uint8)


@click.group(help=__doc__)
def main():
    pass


def add_volume_command(name, z_step, description):
    @main.command(name, help=description)
    @click.argument("output_directory", type=Path)
    @click.option("--count", default=60)
    @click.option("--seed", default=0)
    def write_volumes(output_directory, count, seed):
        output_directory.mkdir(parents=True, exist_ok=True)
        metadata = {"axes": "ZYX", "spacing": z_step, "unit": "um"}
        for index in range(count):
            volume = generate_volume(np.random.default_rng([seed, index]))[::z_step]
            path = output_directory / f"{index:03}.tif"
            tifffile.imwrite(path, volume, imagej=True, metadata=metadata)


add_volume_command("volumes", 1, "Write volumes with cubic voxels.")
add_volume_command("thick-slices", 3, "Write every third slice of such volumes.")


@main.command("two-sizes")
@click.argument("input_directory", type=Path)
@click.argument("output_directory", type=Path)
def write_two_sizes(input_directory, output_directory):
    """Write each photograph at full size, and at half size, where JPEG chroma is sharp."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in list_images(input_directory):
        image = Image.open(path)
        for factor in (1, 2):
            output_path = output_directory / f"{path.stem}-{factor}.png"
            image.reduce(factor).save(output_path, compress_level=1)


if __name__ == "__main__":
    main()
