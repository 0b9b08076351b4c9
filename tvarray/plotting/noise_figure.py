"""Plots of an estimated noise model."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import ndimage

from tvarray.io.picture import Picture
from tvarray.noise.model import Noise
from tvarray.storage.atomic import open_atomic

#: The coarse tables of `Noise` are interpolated to this many samples along each axis.
SAMPLE_COUNT = 128


def save_noise_figure(path: Path, image: Picture, noise: Noise) -> None:
    """Write a PNG of the spectrum, variance curve and sigma map of the first item and channel."""
    letters = sorted(image.spatial_axes)[:2]
    indices = [image.axes.index(letter) for letter in reversed(letters)]
    sigma, level = (float(np.ravel(value)[0]) for value in (noise.sigma, noise.level))
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    spectrum_plot, curve_plot, map_plot = figure.subplots(1, 3)

    amplitude = sigma * np.sqrt(_interpolate_table(noise.spectrum, indices))
    frequencies = {f"{letter} frequency (cycles/pixel)": 0.5 for letter in letters}
    _plot_table(spectrum_plot, amplitude, "Amplitude spectrum", frequencies, origin="lower")

    curve = noise.curve or ([level - sigma, level + sigma], [1, 1])
    intensity, variance = (np.reshape(knots, (len(knots), -1))[:, 0] for knots in curve)
    curve_plot.plot(intensity, sigma**2 * variance, marker="o" if noise.curve else None)
    curve_plot.set(title="Variance curve", xlabel="Intensity", ylabel="Variance")
    curve_plot.update_datalim([(level, 0)])
    curve_plot.locator_params(axis="x", nbins=5)

    sigma_map = sigma * _interpolate_table(noise.field, indices)
    lengths = {f"{letter} (pixels)": image.shape[image.axes.index(letter)] for letter in letters}
    _plot_table(map_plot, sigma_map, "Sigma map", lengths, origin="upper")
    with open_atomic(path) as stream:
        figure.savefig(stream, format="png", dpi=100)


def _interpolate_table(table: np.ndarray | None, axes: list[int]) -> np.ndarray:
    """Resample `table` along `axes`, at index 0 of the others. None stands for a constant 1."""
    if table is None:
        return np.ones([SAMPLE_COUNT] * len(axes))
    table = np.moveaxis(table, axes, range(-len(axes), 0))
    plane = table[(0,) * (table.ndim - len(axes))]
    return ndimage.zoom(plane, SAMPLE_COUNT / np.array(plane.shape), order=1, mode="nearest")


def _plot_table(
    plot: Axes, values: np.ndarray, title: str, limits: dict[str, Any], origin: Any
) -> None:
    """Draw a line or a heat map. `limits` has the label and the maximum of x, then of y."""
    plot.set(title=title, **dict(zip(("xlabel", "ylabel"), limits, strict=False)))
    x_max, *y_max = limits.values()
    if values.ndim == 1:
        plot.plot(np.linspace(0, x_max, len(values)), values)
        plot.update_datalim([(0, 0)])
        return
    bottom, top = (0, *y_max) if origin == "lower" else (*y_max, 0)
    extent = (0, x_max, bottom, top)
    heat_map = plot.imshow(values, vmin=0, origin=origin, extent=extent, aspect="auto")
    plot.figure.colorbar(heat_map)
