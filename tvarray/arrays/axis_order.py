"""Selection of the plane and the depth axis of a grid, and the matching transposition."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tvarray.backend.arrays import Array, get_namespace, move_axis

#: Minimum length of an axis of the plane.
MIN_PLANE_SIDE = 8


def sort_axes_for_plane(
    grid_shape: Sequence[int], spacing: Sequence[float], preferred_side: int = MIN_PLANE_SIDE
) -> list[int]:
    """Sort the grid axes so that the last two are the plane and the one before is the depth.

    The plane prefers, in this order: axes of at least `MIN_PLANE_SIDE`, spatial axes over time,
    longer axes up to `preferred_side`, finer `spacing`, and later axes.
    """

    def get_priority(axis: int) -> tuple[float, ...]:
        length, step = grid_shape[axis], spacing[axis]
        is_long = length >= MIN_PLANE_SIDE
        return is_long, math.isfinite(step), min(length, preferred_side), -round(step, 1)

    return sorted(range(len(grid_shape)), key=get_priority)


def find_depth_axis(spacing: Sequence[float]) -> int | None:
    """Return the depth or time axis for a model that was named explicitly, or None in 2-D.

    Lengths are ignored, because the results of saved models depend on this choice.
    """
    if len(spacing) <= 2 and math.isfinite(spacing[0]):
        return None
    return sort_axes_for_plane([MIN_PLANE_SIDE] * len(spacing), np.round(spacing, 1).tolist())[0]


def fold_into_batch(packed: Array, axes: Sequence[int]) -> tuple[Array, Callable[[Array], Array]]:
    """Keep the grid `axes`, in that order, and merge the others with the item axis.

    Also return the inverse function, which accepts any reshaping of the result.
    """
    xp, source = get_namespace(packed), (1, *(2 + axis for axis in axes))
    destination = tuple(range(-len(source), 0))
    moved = move_axis(packed, source, destination)
    shape = moved.shape

    def restore_axes(batch: Array) -> Array:
        return move_axis(xp.reshape(batch, shape), destination, source)

    return xp.reshape(moved, (-1, *shape[-len(source) :])), restore_axes
