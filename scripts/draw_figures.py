"""Draw the figures of docs/index.md, and examples/noisy.png, from simulated specimens."""

from pathlib import Path

import click
import numpy as np
from PIL import Image
from scipy import ndimage, signal

import tvarray as tva
from tvarray import simulate
from tvarray.plotting.figures import map_to_uint8, save_panels

CAMERA_OFFSET, READ_NOISE = 20, 1.5
#: The background intensity, relative to that of a bright filament.
BACKGROUND = 0.05
STRUCTURE_INTENSITIES = {"filaments": 1, "cells": 0.35, "spots": 0.5}


def generate_specimen(rng, grid, generate=simulate.generate_scene):
    specimen = 0
    for kind, intensity in STRUCTURE_INTENSITIES.items():
        structure = generate(rng, grid, kind=kind)[0]
        specimen = specimen + intensity * structure / np.quantile(structure, 0.998)
    return specimen


def simulate_camera(rng, specimen, photons):
    counts = rng.poisson(photons * (specimen + BACKGROUND))
    return rng.normal(CAMERA_OFFSET + counts, READ_NOISE).round().astype(np.uint16)


def save_figure(path, images, specimen, photons, plane=..., zoom=1):
    """Save one `plane` of `images` and of the ground truth, in the ground truth's display range."""
    truth = CAMERA_OFFSET + photons * (specimen + BACKGROUND)
    low, high = np.percentile(truth[plane], (0, 99.8))
    panels = {
        title: map_to_uint8(image[plane], low, high, 0.8).repeat(zoom, 0).repeat(zoom, 1)
        for title, image in (images | {"ground truth": truth}).items()
    }
    save_panels(path, panels)


@click.command()
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", default=3)
def main(root, seed):
    """Draw the figures into the repository at ROOT."""
    directory, rng = root / "docs" / "images", np.random.default_rng(seed)

    specimen, photons = ndimage.gaussian_filter(generate_specimen(rng, (288, 288)), 0.8), 12
    frame = simulate_camera(rng, specimen, photons)
    Image.fromarray(frame * (65535 // frame.max())).save(root / "examples" / "noisy.png")
    images = {"input": frame, "denoise": tva.denoise(frame)}
    save_figure(directory / "frame.png", images, specimen, photons)
    images = {f"weight {weight}": tva.denoise_tv(frame, weight) for weight in (1.5, 5)}
    save_figure(directory / "prox.png", images, specimen, photons)

    for name, generate, time_axis in [
        ("stack", simulate.generate_scene, None),
        ("time-series", simulate.generate_time_series, 0),
    ]:
        specimen, photons = generate_specimen(rng, (24, 144, 144), generate), 6
        stack = simulate_camera(rng, specimen, photons)
        images = {"input": stack, "denoise": tva.denoise(stack, time_axis=time_axis)}
        save_figure(directory / f"{name}.png", images, specimen, photons, plane=12, zoom=2)

    psf = tva.psf(na=1.4, index=1.515, wavelength=0.52, spacing=(0.15, 0.06, 0.06))
    specimen, photons = generate_specimen(rng, (32, 144, 144)), 1500
    stack = simulate_camera(rng, np.maximum(signal.fftconvolve(specimen, psf, "same"), 0), photons)
    images = {"input": stack, "deconvolve": tva.deconvolve(stack, psf)}
    save_figure(directory / "deconvolution.png", images, specimen, photons, plane=16, zoom=2)


if __name__ == "__main__":
    main()
