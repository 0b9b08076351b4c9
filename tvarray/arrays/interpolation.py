"""Linear interpolation of tables whose knots are evenly spaced on [0, 1]."""

import math
from collections.abc import Mapping

import numpy as np

from tvarray.backend import Array, convert_like, get_namespace


def build_interpolation_matrix(positions: np.ndarray, knot_count: int) -> np.ndarray:
    """Return the weights, of shape (positions, knots)."""
    distances = np.abs(positions[:, None] * (knot_count - 1) - np.arange(knot_count))
    return np.asarray(np.maximum(1 - distances, 0))


def interpolate_table(table: np.ndarray, positions: Mapping[int, np.ndarray], like: Array) -> Array:
    """Interpolate `table` at the `positions` of each axis, on the device of `like`."""
    xp, values = get_namespace(like), convert_like(table, like)
    for axis, axis_positions in positions.items():
        if (knot_count := table.shape[axis]) > 1:
            matrix = convert_like(build_interpolation_matrix(axis_positions, knot_count), like)
            inner_size = math.prod(values.shape[axis + 1 :])
            lines = xp.reshape(values, (-1, knot_count, inner_size))
            lines = lines[..., 0] @ matrix.T if inner_size == 1 else matrix @ lines
            values = xp.reshape(lines, (*values.shape[:axis], -1, *values.shape[axis + 1 :]))
    return values
