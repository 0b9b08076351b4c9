"""Separable linear maps, such as averaging over cells and interpolating between them."""

import math

import numpy as np

from tvarray.arrays.interpolation import build_interpolation_matrix
from tvarray.backend import Array, convert_like, get_namespace


def multiply_axes(array: Array, matrices: dict[int, np.ndarray]) -> Array:
    """Multiply `array` along each axis in `matrices` by that matrix, (new length, length)."""
    xp = get_namespace(array)
    for axis, matrix in matrices.items():
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        weights, length = convert_like(matrix, array), array.shape[axis]
        if math.prod(after) == 1:
            array = xp.reshape(array, (-1, length)) @ weights.mT
        else:
            array = weights @ xp.reshape(array, (-1, length, math.prod(after)))
        array = xp.reshape(array, (*before, len(matrix), *after))
    return array


def build_averaging_matrix(length: int, cell_length: int) -> np.ndarray:
    """Return (cells, length), which averages equal cells of at most `cell_length`."""
    count = math.ceil(length / cell_length)
    is_member = np.arange(length) * count // length == np.arange(count)[:, None]
    return np.asarray(is_member / is_member.sum(axis=1, keepdims=True))


def expand_cells(cells: Array, lengths: dict[int, int]) -> Array:
    """Interpolate linearly between the centres of cells, to the given length of each axis."""
    matrices = {}
    for axis, length in lengths.items():
        count = cells.shape[axis]
        positions = ((np.arange(length) + 0.5) * count / length - 0.5) / max(count - 1, 1)
        matrices[axis] = build_interpolation_matrix(positions.clip(0, 1), count)
    return multiply_axes(cells, matrices)
