"""Selecting the tile shape of `kernels/tile.cuh`, from timings on a GPU with 132 SMs.

Every GPU from sm_75 on has 65,536 registers per SM, which bounds the tile size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvarray_cupy.launcher import WARP

#: The size of a block that occupies a whole SM, and each thread's registers for cell data.
BLOCK_SIZE, REGISTER_BUDGET = 256, 216
#: Registers per cell of a 2-D, single-channel float32 image.
GREY_CELL_REGISTERS = 6


class Tile(NamedTuple):
    """`lanes` by `lines` threads, each with `rows` by `columns` cells.

    Attributes
    ----------
    steps : the maximum per launch, if the tile has a halo or is `streamed`
    streamed : whether the kernel loops over the first axis
    min_blocks : the number of blocks that must be resident on an SM
    """

    lanes: int
    lines: int
    rows: int
    columns: int
    steps: int
    streamed: bool = False
    min_blocks: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.lines * self.rows, self.lanes * self.columns

    def can_cover(self, height: int, width: int) -> bool:
        return self.shape[0] >= height and self.shape[1] >= width

    def shrink_to(self, height: int, width: int, max_threads: int = BLOCK_SIZE) -> "Tile":
        """Return the tile with only the threads that the plane needs, up to `max_threads`."""
        lanes = min(self.lanes, _round_up_to_power_of_two(width / self.columns))
        lines = min(max_threads // lanes, _round_up_to_power_of_two(height / self.rows))
        tile = self._replace(lanes=lanes, lines=lines)
        sides = zip(tile.shape, (height, width), strict=True)
        step_limits = (_round_up_to_power_of_two(s / 11) for s, length in sides if s < length)
        return tile._replace(steps=min([self.steps, *step_limits]))


def select_tile(
    grid: Sequence[int], cell_registers: int, is_stepping: bool, pixels_per_sm: float
) -> Tile:
    """Select the tile for a run of dual steps or, if not `is_stepping`, for a single pass."""
    if len(grid) == 3:
        return _select_volume_tile(grid, cell_registers, is_stepping)
    cell_count = max(1, REGISTER_BUDGET // (cell_registers if is_stepping else 2 * cell_registers))
    if len(grid) == 1:
        columns = min(16, _round_up_to_power_of_two((cell_count + 2) / 4))
        return Tile(WARP, 1, 1, columns, 32 if is_stepping else 1).shrink_to(1, grid[0])

    cell_count = min(cell_count, 16 if max(grid) <= 64 else 32)
    columns = min(4, _round_up_to_power_of_two((cell_count + 1) / 2))
    rows = cell_count // columns
    tile = Tile(WARP if rows >= 6 else WARP // 2, 1, rows, columns, 8).shrink_to(*grid)
    if tile.can_cover(*grid):
        return tile
    if not is_stepping:
        min_blocks = 4 if cell_registers <= GREY_CELL_REGISTERS else 2
        return Tile(WARP, 1, 1, columns, 1, True, min_blocks).shrink_to(1, grid[1])
    wave_count = pixels_per_sm / (BLOCK_SIZE * cell_count)
    if wave_count <= 0.5:  # On an underused GPU, a wider halo costs less than more launches.
        return tile._replace(steps=2 * tile.steps) if min(tile.shape) > 4 * tile.steps else tile
    if wave_count > 3 and cell_registers <= GREY_CELL_REGISTERS:  # Streaming hides load latency.
        return Tile(WARP, 1, 1, 4, 8, True, 2).shrink_to(1, grid[1])
    return tile


def _select_volume_tile(grid: Sequence[int], cell_registers: int, is_stepping: bool) -> Tile:
    """Volumes are memory-bound, so maximise the steps. Each step and the prefetch hold a plane."""
    if not is_stepping and cell_registers <= GREY_CELL_REGISTERS + 2:
        return Tile(WARP // 2, 1, 1, 4, 1, True, 2).shrink_to(*grid[1:])
    for steps in (4, 3, 2, 1) if is_stepping else (1,):
        for rows in (2, 1):
            registers = 2 * rows * cell_registers * (max(steps, 2) + 1)
            if registers <= REGISTER_BUDGET and 2 * rows >= steps:
                return Tile(WARP // 2, 1, rows, 2, steps, True).shrink_to(*grid[1:])
    return Tile(WARP // 2, 1, 1, 1, 1, True).shrink_to(*grid[1:])


def _round_up_to_power_of_two(value: float) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()
