"""Resampling of the grid axes of a packed array by a factor of 2, with centred cells."""

from collections.abc import Sequence

import numpy as np

from tvarray.backend import Array, Backend, get_namespace
from tvarray.backend.arrays import get_cached_constant, slice_axis


def average_cells(packed: Array) -> Array:
    """Return the mean of each cell of 2 values per axis. An odd axis repeats its last value."""
    xp = get_namespace(packed)
    for axis in range(2, packed.ndim):
        if packed.shape[axis] % 2:
            packed = xp.concat([packed, slice_axis(packed, axis, -1, None)], axis=axis)
        pairs = xp.reshape(packed, (*packed.shape[:axis], -1, 2, *packed.shape[axis + 1 :]))
        packed = xp.add(*xp.unstack(pairs, axis=axis + 1))
    return packed * 0.5 ** (packed.ndim - 2)


def interpolate_cells(backend: Backend, coarse: Array, grid: Sequence[int]) -> Array:
    """Interpolate the result of `average_cells` linearly to the original `grid`."""
    xp, taps = get_namespace(coarse), get_cached_constant(_build_linear_taps, coarse)
    for axis in reversed(range(2, coarse.ndim)):  # The slowest axis to repeat goes first.
        shape = (*coarse.shape[:axis], -1, *coarse.shape[axis + 1 :])
        repeated = xp.reshape(xp.stack([coarse, coarse], axis=axis + 1), shape)
        if repeated.shape[axis] > grid[axis - 2]:
            repeated = slice_axis(repeated, axis, 0, -1)
        coarse = backend.smooth(repeated, axis, taps)
    return coarse


def _build_linear_taps() -> np.ndarray:
    return np.array([0.25, 0.5, 0.25])
