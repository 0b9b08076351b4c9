"""Covering a batch with the tiles of `kernels/tile.cuh`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tvarray_cupy.launcher import BLOCK, WARP, pack_struct
from tvarray_cupy.tile_selection import select_tile

#: Steps per launch for items that fit in one tile and need no halo. The step table must fit in
#: the 4 kB limit on kernel arguments.
MAX_RESIDENT_STEPS = 224


@dataclass(frozen=True)
class Tiling:
    """How a launch covers a batch.

    Attributes
    ----------
    steps : the maximum step count that the halo allows
    is_resident : whether each item is one tile, and can therefore be updated in place
    partial_count : the number of partial sums per item
    threads : (total thread count, block size)
    """

    defines: dict[str, int]
    geometry: np.ndarray
    steps: int
    is_resident: bool
    partial_count: int
    threads: tuple[int, int]


@lru_cache(maxsize=256)
def plan_tiling(
    shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    spacing: tuple[float, ...],
    bit_width: int,
    is_stepping: bool,
    sm_count: int,
) -> Tiling:
    """Tile an image of `shape` for dual steps or, if not `is_stepping`, for a single pass."""
    items, channels, *grid = shape
    rank, pixels, is_mapped = len(grid), math.prod(grid), math.prod(weight_shape[2:]) > 1
    cell_registers = (channels * (2 * rank + 2) + is_mapped) * bit_width // 32
    tile = select_tile(grid, cell_registers, is_stepping, items * pixels / sm_count)
    depth, height, width = _expand_to_zyx(grid, tile.streamed)
    tile_height, tile_width = tile.shape
    is_resident = not tile.streamed and tile.can_cover(height, width)
    tile_threads = tile.lanes * tile.lines
    tiles_per_block = BLOCK // tile_threads if tile_threads <= WARP else 1

    pack = math.gcd(tile.columns, 128 // bit_width, width)
    halo_y = tile.steps * (tile_height < height)
    halo_x = math.ceil(tile.steps / pack) * pack * (tile_width < width)
    tiles_y = math.ceil(height / (tile_height - 2 * halo_y))
    tiles_x = math.ceil(width / (tile_width - 2 * halo_x))
    waves = items * tiles_y * tiles_x / (sm_count * tile.min_blocks * tiles_per_block)
    slab = _select_slab_depth(depth, tile.steps, waves)
    counts = math.ceil(depth / slab), tiles_y, tiles_x

    weight_stride = math.prod(weight_shape[1:]) * (weight_shape[0] > 1)
    strides = height * width, pixels, math.prod(shape), weight_stride
    integers = [items, depth, height, width, *strides, slab, halo_y, halo_x, *counts]
    scales = [*(1 / h for h in _expand_to_zyx(spacing, tile.streamed)), 0]
    geometry = pack_struct(np.array(integers, "i8"), np.array(scales, f"f{bit_width // 8}"))
    defines = {"RANK": rank, "CHANNELS": channels, "MAPPED": is_mapped, "TILES": tiles_per_block}
    defines |= {name.upper(): value for name, value in tile._asdict().items()} | {"PACK": pack}
    max_steps = MAX_RESIDENT_STEPS if is_resident else tile.steps
    defines["STEPS"] = steps = max_steps if is_stepping else 1
    partial_count = math.prod(counts) * math.ceil(tile_threads / WARP)
    threads = items * math.prod(counts) * tile_threads, tile_threads * tiles_per_block
    return Tiling(defines, geometry, steps, is_resident, partial_count, threads)


def _expand_to_zyx(values: Sequence[Any], streamed: bool) -> tuple[Any, ...]:
    """Map per-axis `values` to the tile's (z, y, x), with 1 for each missing axis."""
    return (values[0], *(1, *values[1:])[-2:]) if streamed else (1, 1, *values)[-3:]


def _select_slab_depth(depth: int, steps: int, waves: float) -> int:
    """Return the fastest slab depth, given that unsplit tiles fill the GPU `waves` times."""

    def count_iterations(slab: int) -> int:
        return math.ceil(waves * math.ceil(depth / slab)) * (slab + steps * (1 + (slab < depth)))

    slab_counts = (max(1, int(full_waves / waves)) for full_waves in range(9))
    slabs = (min(depth, max(4, math.ceil(depth / count))) for count in slab_counts)
    return min(slabs, key=count_iterations)
