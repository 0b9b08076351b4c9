"""Draw the figures of docs/papers.md."""

from pathlib import Path

import click
import numpy as np

import tvarray as tva
from tvarray.plotting.figures import map_to_uint8, render_model_panels, save_panels


def render_denoised_panels(path):
    with np.load(path) as arrays:
        results = zip(arrays["names"], arrays["images"], arrays["psnrs"], strict=True)
        return {f"{name}, {psnr:.2f} dB": map_to_uint8(x, 0, 255) for name, x, psnr in results}


def render_weight_panels(path):
    with np.load(path) as arrays:
        max_weight = arrays["weight"].max()
        return {
            "noisy": map_to_uint8(arrays["noisy"], 0, 1),
            f"weight, up to {max_weight:.3f}": map_to_uint8(arrays["weight"], 0, max_weight),
            "denoised": map_to_uint8(arrays["denoised"], 0, 1),
        }


RENDERERS = {
    "denoised-*.npz": render_denoised_panels,
    "filters-*.npz": lambda path: render_model_panels(tva.load_model(path)),
    "weights-*.npz": render_weight_panels,
}


@click.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(directory):
    """Write a PNG next to each file that benchmarks/reproduce_*.py saved in DIRECTORY."""
    for pattern, render_panels in RENDERERS.items():
        for path in directory.glob(pattern):
            save_panels(path.with_suffix(".png"), render_panels(path))


if __name__ == "__main__":
    main()
