"""Specimen generators. Each takes `rng` and a 2-D or 3-D `grid`, and returns a density."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial import KDTree

from tvarray.simulate.random_fields import (
    Shape,
    compute_norm,
    make_coordinates,
    normalise_range,
    sample_fractal_field,
    sample_log_uniform,
    sample_smooth_field,
)


def generate_spots(rng: Generator, grid: Shape) -> np.ndarray:
    """Beads, puncta or stars with log-normal intensities."""
    count = 1 + int(math.prod(grid) * sample_log_uniform(rng, 2e-4, 1e-2) / 4 ** (len(grid) - 2))
    positions = rng.uniform(0, grid, (count, len(grid)))
    amplitudes = rng.lognormal(0, rng.uniform(0.1, 1.2), count)
    return render_points(grid, positions, amplitudes, sample_log_uniform(rng, 0.6, 2.5))


def generate_filaments(rng: Generator, grid: Shape) -> np.ndarray:
    """Fibres, tubules or vessels, as persistent random walks."""
    length, ndim = 2 * max(grid), len(grid)
    count = 1 + int(math.prod(grid) / length * sample_log_uniform(rng, 0.02, 0.6) / 4 ** (ndim - 2))
    mean_heading = rng.normal(size=ndim) * rng.choice([0, 3])
    turns = rng.normal(0, sample_log_uniform(rng, 0.005, 0.15), (count, length, ndim))
    heading = mean_heading + rng.normal(size=(count, 1, ndim)) + turns.cumsum(axis=1)
    steps = 0.5 * heading / np.linalg.norm(heading, axis=2, keepdims=True)
    paths = steps.cumsum(axis=1)
    paths += rng.uniform(0, grid, (count, 1, ndim)) - paths[:, length // 2, None]
    amplitudes = np.repeat(rng.lognormal(0, 0.6, count), length)
    width = sample_log_uniform(rng, 0.6, 2.2)
    return render_points(grid, paths.reshape(-1, ndim), amplitudes, width)


def generate_cells(rng: Generator, grid: Shape) -> np.ndarray:
    """Textured nuclei, or a tissue of membranes."""
    size = sample_log_uniform(rng, 10, 60)
    count = 2 + int(math.prod(max(n / size, 1) for n in grid))
    # The distances are smooth, so compute them at half resolution.
    half_grid = tuple(n // 2 + 1 for n in grid)
    warp = np.stack([sample_smooth_field(rng, half_grid, size / 5) for _ in grid], axis=-1)
    positions = 2 * np.moveaxis(np.indices(half_grid), 0, -1) + size / 15 * warp
    distances, nearest = KDTree(rng.uniform(0, grid, (count, len(grid)))).query(positions, 2)
    first, second = (_upsample_2x(distances[..., rank], grid) for rank in (0, 1))
    intensity = _upsample_2x(rng.lognormal(0, 0.4, count)[nearest[..., 0]], grid)
    texture = np.exp(rng.uniform(0.03, 0.4) * sample_fractal_field(rng, grid, rng.uniform(1, 2.2)))
    if rng.random() < 0.35:
        membranes = np.exp(-(((second - first) / sample_log_uniform(rng, 2, 6)) ** 2))
        return np.asarray(texture * (membranes + rng.uniform(0, 0.4) * intensity))
    signed_distance = np.minimum(size * rng.uniform(0.2, 0.5) - first, second - first - 2)
    edge_width = sample_log_uniform(rng, 0.4, 3)
    return np.asarray(texture * intensity * (1 + np.tanh(signed_distance / edge_width)))


def generate_phases(rng: Generator, grid: Shape) -> np.ndarray:
    """A piecewise-constant material with sharp phase boundaries."""
    width = sample_log_uniform(rng, 2, 20)
    field = sample_smooth_field(rng, grid, width)
    thresholds = np.sort(rng.normal(0, 0.7, rng.integers(1, 5)))
    return rng.permutation(len(thresholds) + 1)[np.digitize(field, thresholds)] + 0.3 * rng.random()


def generate_phantom(rng: Generator, grid: Shape) -> np.ndarray:
    """An ellipse or a box with smaller inclusions and smooth shading, on a zero background."""
    positions, density = make_coordinates(grid), np.zeros(grid, np.float32)
    contrast = sample_log_uniform(rng, 0.03, 0.7)
    for index in range(rng.integers(1, 25)):
        extent = rng.uniform(0.3, 0.5) if index == 0 else sample_log_uniform(rng, 0.015, 0.25)
        offsets = [
            (position - rng.normal(0, (0.5 - extent) * n / 2))
            / (extent * n * rng.uniform(0.7, 1.1))
            for position, n in zip(positions, grid, strict=True)
        ]
        power = 1 if rng.random() < 0.8 else 8
        is_inside = compute_norm([np.clip(offset, -2, 2) ** power for offset in offsets]) < 1
        density += is_inside * (1 if index == 0 else rng.normal(0, contrast) * density)
    shading = np.exp(rng.uniform(0, 0.15) * sample_smooth_field(rng, grid, max(grid) / 4))
    return np.asarray(np.abs(density) * shading)


def generate_layers(rng: Generator, grid: Shape) -> np.ndarray:
    """Warped strata, as in a retina, a rock or a fabric."""
    heading = rng.normal(size=len(grid)) ** 3
    heading /= np.linalg.norm(heading)
    depth = sum(h * position for h, position in zip(heading, make_coordinates(grid), strict=True))
    amplitude = sample_log_uniform(rng, 0.5, 10)
    depth = depth + amplitude * sample_smooth_field(rng, grid, sample_log_uniform(rng, 8, 60))
    if rng.random() < 0.3:
        return np.asarray(1 + np.sin(depth * sample_log_uniform(rng, 0.2, 2)))
    profile = np.exp(sample_fractal_field(rng, (2 * max(grid),), rng.uniform(0.8, 1.6)))
    return np.asarray(np.interp(depth + max(grid), np.arange(len(profile)), profile))


def generate_clouds(rng: Generator, grid: Shape) -> np.ndarray:
    """Fractal texture with a spatially varying amplitude."""
    field = sample_fractal_field(rng, grid, rng.uniform(1.1, 2.2) + (len(grid) - 2) / 2)
    log_std, width = rng.uniform(0.3, 0.9), sample_log_uniform(rng, 2, 15)
    strength = np.exp(log_std * sample_smooth_field(rng, grid, width))
    return normalise_range(field * strength) ** rng.uniform(1, 3)


SPECIMENS: dict[str, Callable[[Generator, Shape], np.ndarray]] = {
    "spots": generate_spots,
    "filaments": generate_filaments,
    "cells": generate_cells,
    "phases": generate_phases,
    "phantom": generate_phantom,
    "layers": generate_layers,
    "clouds": generate_clouds,
}


def render_points(
    grid: Shape, positions: np.ndarray, amplitudes: np.ndarray, width: float
) -> np.ndarray:
    """Splat `amplitudes` at `positions` with linear interpolation, then blur by `width`."""
    image, corner = np.zeros(math.prod(grid)), np.floor(positions).astype(int)
    for offset in np.ndindex((2,) * len(grid)):
        pixel = corner + offset
        weights = amplitudes * np.prod(1 - np.abs(positions - pixel), axis=1)
        is_inside = ((pixel >= 0) & (pixel < grid)).all(axis=1)
        indices = np.ravel_multi_index(pixel[is_inside].T, grid)
        image += np.bincount(indices, weights[is_inside], image.size)
    return np.asarray(ndimage.gaussian_filter(image.reshape(grid).astype(np.float32), width))


def _upsample_2x(values: np.ndarray, grid: Shape) -> np.ndarray:
    for axis, length in enumerate(grid):
        index = np.arange(length)
        values = (values.take(index // 2, axis) + values.take((index + 1) // 2, axis)) / 2
    return values
