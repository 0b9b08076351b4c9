"""Partitioning of dual steps into sweeps, cache tiles and thread regions."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from tvarray_numpy import threads
from tvarray_numpy.dual_sweep import SUM_INDICES, Region, SweepArrays, run_sweep
from tvarray_numpy.grid import MAX_NDIM, MAX_RUN_LENGTH, Box, Grid, pad_to_max_ndim
from tvarray_numpy.memory import allocate_aligned

#: The bytes of state in one tile: a fraction of a core's private cache.
TILE_BYTES = 512 * 1024
#: Indexed by ndim - 1.
MIN_TILE_ROWS = (1, 4, 32, 64)
#: Indexed by ndim - 1. The data that a tile shifts over should stay in the shared cache.
MAX_SWEEP_STEPS = (64, 64, 16, 16)
#: A thinner band takes too few steps before it depends on its neighbours.
MIN_BAND_THICKNESS = 8
#: A region boundary that no step reaches.
UNBOUNDED = 2**60


def take_steps(
    grid: Grid,
    arrays: SweepArrays,
    items: np.ndarray,
    isotropic: bool,
    steps: np.ndarray,
    thread_count: int,
) -> np.ndarray:
    """Take `steps`, each a size and a momentum, on `items` in place, and return their sums."""
    dtype, ndim = arrays.image.dtype, len(grid.strides)
    length, max_steps = grid.shape[-ndim], MAX_SWEEP_STEPS[ndim - 1]
    work = len(items) * grid.size * (min(len(steps), max_steps) + 2)
    groups = threads.split_range(len(items), work, thread_count)
    bands = threads.split_range(length // MIN_BAND_THICKNESS, work, thread_count)
    is_banded = len(bands) > 1 and len(items) < 4 * len(bands) and len(items) % len(bands) != 0
    cuts = [length * band // len(bands) for band in range(1, len(bands))] if is_banded else []
    max_steps = min(max_steps, length // len(bands) // 2 - 1) if is_banded else max_steps
    tile = _choose_tile(grid.shape[-ndim:], grid.channel_count * dtype.itemsize)

    sweep_count = max(1, math.ceil(len(steps) / max_steps))
    for index in range(sweep_count):
        start, stop = (len(steps) * i // sweep_count for i in (index, index + 1))
        args = grid, tile, arrays, isotropic, steps[start:stop], index == sweep_count - 1
        if is_banded:
            edges = pairwise([-UNBOUNDED, *cuts, UNBOUNDED])
            band_tasks = [(items, Region(a, b, growth=-1), *args) for a, b in edges]
            wedge_tasks = [(items, Region(cut, cut, growth=1), *args) for cut in cuts]
            partials = threads.run_tasks(_sum_sweep, band_tasks)
            sums: Any = sum(partials + threads.run_tasks(_sum_sweep, wedge_tasks))
        else:
            tasks = [(items[a:b], Region(-UNBOUNDED, UNBOUNDED, 0), *args) for a, b in groups]
            sums = np.concatenate(threads.run_tasks(_sum_sweep, tasks), axis=1)
    return sums


def _sum_sweep(items: np.ndarray, region: Region, grid: Grid, *args: Any) -> np.ndarray:
    buffer = allocate_aligned((MAX_NDIM * MAX_RUN_LENGTH,), grid.link_mask.dtype)
    sums = np.zeros((len(SUM_INDICES), len(items)))
    run_sweep(items, region, grid, *args, buffer, sums)
    return sums


def _choose_tile(shape: tuple[int, ...], pixel_bytes: int) -> Box:
    """Choose a tile with long rows, and otherwise as near to a cube as the grid allows."""
    ndim, (*outer, width) = len(shape), shape
    pixel_count = max(64, TILE_BYTES // (pixel_bytes * (2 * ndim + 2)))
    sides = [min(width, max(64, pixel_count // MIN_TILE_ROWS[ndim - 1] // 64 * 64))]
    for remaining, length in zip(range(ndim - 1, 0, -1), reversed(outer), strict=True):
        side = round((pixel_count / math.prod(sides)) ** (1 / remaining))
        sides.insert(0, min(length, max(1, side)))
    return pad_to_max_ndim(sides, 1)
