"""Selection of a tile shape under a memory limit."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tvarray.arrays.boxes import Shape

#: Tiles start at multiples of this, so strides and plane groups have the same phase as untiled.
ALIGNMENT = 8
#: Cost of a split in addition to its halos, in pixels. Short rows slow the kernels and file I/O.
SPLIT_COST, ROW_SPLIT_COST = 1, 16
#: Number of tile counts that are tried per axis.
CANDIDATE_COUNT = 32


class TileMemoryError(MemoryError):
    """The smallest tile exceeds the memory limit. `args` is ``(required_bytes, max_bytes)``."""

    def __str__(self) -> str:
        required_bytes, max_bytes = self.args
        return (
            f"The smallest tile with its halo needs {required_bytes:,.0f} bytes, and the limit "
            f"per task is {max_bytes:,.0f}. Increase the memory limit."
        )


def align_length(length: float) -> int:
    return ALIGNMENT * math.ceil(length / ALIGNMENT)


def choose_tile_shape(
    grid_shape: Shape,
    halo: Sequence[int],
    estimate_bytes: Callable[[Shape], float],
    max_bytes: float,
) -> Shape:
    """Return the tile shape with the least overhead whose window (tile plus halo) fits."""
    tile_shape = window_shape = grid_shape
    while (required_bytes := estimate_bytes(window_shape)) > max_bytes:
        max_pixels = math.prod(window_shape) * max_bytes / required_bytes
        tile_shape, smaller_window = _minimise_overhead(grid_shape, halo, max_pixels)
        if smaller_window == window_shape:
            raise TileMemoryError(required_bytes, max_bytes)
        window_shape = smaller_window
    return tile_shape


def _minimise_overhead(
    grid_shape: Shape, halo: Sequence[int], max_pixels: float
) -> tuple[Shape, Shape]:
    """Return the best tile and window shapes within `max_pixels`, or else the smallest window."""
    tile_sides, window_sides, axis_costs = [], [], []
    for axis, (length, width) in enumerate(zip(grid_shape, halo, strict=True)):
        tile_counts = np.geomspace(1, length / ALIGNMENT + 1, CANDIDATE_COUNT).round()
        sides = np.unique([align_length(length / count) for count in tile_counts])
        split_counts = np.ceil(length / sides) - 1
        split_cost = ROW_SPLIT_COST if axis == len(grid_shape) - 1 else SPLIT_COST
        tile_sides.append(sides)
        window_sides.append(np.minimum(length, sides + width * np.minimum(split_counts, 2)))
        axis_costs.append(length + split_counts * (2 * width + split_cost))
    window_pixels = reduce(np.multiply.outer, window_sides)
    costs = reduce(np.multiply.outer, axis_costs)
    is_feasible = window_pixels <= max(max_pixels, window_pixels.min())
    best = np.unravel_index(np.where(is_feasible, costs, np.inf).argmin(), costs.shape)
    return (
        tuple(int(sides[index]) for sides, index in zip(tile_sides, best, strict=True)),
        tuple(int(sides[index]) for sides, index in zip(window_sides, best, strict=True)),
    )
