"""Sparse and dense fluorescence scenes, for deconvolution. Each returns a density on `grid`."""

import math

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from tvarray.simulate.random_fields import Shape, sample_log_uniform, sample_smooth_field
from tvarray.simulate.specimens import generate_cells, generate_filaments, generate_spots


def generate_beads(rng: Generator, grid: Shape) -> np.ndarray:
    """Beads of one size, from a single pixel to a few pixels across."""
    count, points = 1 + int(math.prod(grid) * sample_log_uniform(rng, 1e-4, 3e-3)), np.zeros(grid)
    indices = rng.integers(0, grid, (count, len(grid)))
    points[*indices.T] = rng.lognormal(0, rng.uniform(0, 0.8), count)
    return np.asarray(ndimage.gaussian_filter(points, rng.uniform(0.3, 1.2), mode="wrap"))


def generate_tissue(rng: Generator, grid: Shape) -> np.ndarray:
    """A dense random field, log-normal or with empty gaps."""
    field = sample_smooth_field(rng, grid, sample_log_uniform(rng, 1, 3))
    if rng.random() < 0.5:
        return np.asarray(np.exp(rng.uniform(0.3, 1) * field))
    return np.asarray(np.maximum(field + rng.uniform(-1, 1), 0))


def generate_labelled_cells(rng: Generator, grid: Shape) -> np.ndarray:
    """Bright spots or filaments over dim cells."""
    cells = generate_cells(rng, grid)
    labels = (generate_spots, generate_filaments)[rng.integers(2)](rng, grid)
    return np.asarray(
        sample_log_uniform(rng, 0.05, 0.5) * cells / cells.max() + labels / labels.max()
    )
