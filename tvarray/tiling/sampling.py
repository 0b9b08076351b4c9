"""Selection of the blocks that represent a tiled image."""

import numpy as np

from tvarray.arrays import limit_sample_counts
from tvarray.arrays.boxes import Box, Shape
from tvarray.backend import Array, get_namespace

#: Size of a sample, and its number of contiguous runs per axis.
SAMPLE_PIXELS, SAMPLE_RUN_COUNT = 2**20, 2


def get_block_shape(grid_shape: Shape) -> Shape:
    """Return the shape of each contiguous block of a sample."""
    pairs = zip(grid_shape, limit_sample_counts(list(grid_shape), SAMPLE_PIXELS), strict=True)
    return tuple(n if count == n else max(1, count // SAMPLE_RUN_COUNT) for n, count in pairs)


def choose_sample_indices(grid_shape: Shape, required_block: Box = ()) -> list[np.ndarray]:
    """Return, for each axis, the indices of runs that are centred in equal segments of it.

    The last run of each axis is moved to `required_block`, if that is given.
    """
    indices = []
    for axis, run_length in enumerate(get_block_shape(grid_shape)):
        length = grid_shape[axis]
        run_count = 1 if run_length == length else SAMPLE_RUN_COUNT
        starts = (2 * np.arange(run_count) + 1) * length // (2 * run_count) - run_length // 2
        if required_block:
            starts[-1] = min(required_block[axis][0], length - run_length)
        indices.append(np.ravel(starts[:, None] + np.arange(run_length)))
    return indices


def count_varying(packed: Array) -> int:
    """Return the number of values that lie strictly between the extremes, ignoring NaN."""
    xp = get_namespace(packed)
    is_nan = xp.isnan(packed)
    low, high = xp.min(xp.where(is_nan, xp.inf, packed)), xp.max(xp.where(is_nan, -xp.inf, packed))
    return int(xp.count_nonzero((packed > low) & (packed < high)))
