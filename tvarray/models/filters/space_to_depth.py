"""The space-to-depth transform, which lets 2-D, stride-1 primitives run any stride and depth.

A filter at stride ``s`` equals a stride-1 filter whose channels are the ``s × s`` pixels of a cell.
A multi-plane filter equals a 2-D filter whose channels are the planes of a slab. Slabs overlap by
half, so that information propagates along the depth from one layer to the next.
"""

import math
from typing import NamedTuple

import numpy as np

from tvarray.arrays import pad_reflect, take_indices
from tvarray.backend import Array, get_namespace

#: The filter steps must divide the tile alignment, so that tiling does not shift the cells.
STRIDES, PLANE_COUNTS = (1, 2, 4), (1, 2, 4, 8)


class CellLayout(NamedTuple):
    """The filter positions on a stack of shape (items, colours, depth, height, width).

    Attributes
    ----------
    stride : the distance between filter positions within a plane, in pixels
    planes : the depth of a filter: 1, or an even number
    """

    stride: int = 1
    planes: int = 1

    @property
    def steps(self) -> tuple[int, int, int]:
        """The distance between filter positions along each axis."""
        return max(1, self.planes // 2), self.stride, self.stride

    def get_margins(self, filter_size: int) -> tuple[int, int, int]:
        """Return the leading padding of each axis. `filter_size` is in cells."""
        margin = self.stride * (filter_size // 2 + 1)
        return self.planes // 2, margin, margin

    def get_padded_shape(self, grid: tuple[int, ...], filter_size: int) -> tuple[int, ...]:
        axes = zip(grid, self.steps, self.get_margins(filter_size), strict=True)
        return tuple(step * math.ceil(length / step) + 2 * margin for length, step, margin in axes)

    def get_pad_widths(self, grid: tuple[int, ...], filter_size: int) -> list[tuple[int, int]]:
        padded_shape = self.get_padded_shape(grid, filter_size)
        axes = zip(grid, self.get_margins(filter_size), padded_shape, strict=True)
        return [(margin, padded - margin - length) for length, margin, padded in axes]

    def pad_stack(self, stack: Array, filter_size: int) -> Array:
        """Pad the planes by reflection, and the depth so that each plane is in two slabs."""
        (before, after), *plane_widths = self.get_pad_widths(stack.shape[2:], filter_size)
        stack = pad_reflect(stack, [(0, 0), *plane_widths])
        if self.planes == 1:
            return stack
        # A plane that occurs twice in a slab makes its noise look like signal, so the reflection
        # skips the planes of the outermost slabs.
        indices = np.pad(np.arange(stack.shape[2]), [(2 * before, 2 * after)], mode="symmetric")
        indices = np.r_[indices[:before], indices[2 * before : -2 * after], indices[-after:]]
        return take_indices(stack, indices, 2)

    def subtract_means(self, bank: Array) -> Array:
        """Subtract the mean over planes and pixels from each colour of each layer's filters."""
        xp, pixel_count = get_namespace(bank), (self.stride * bank.shape[-1]) ** 2
        taps = xp.reshape(bank, (*bank.shape[:2], self.planes, -1, pixel_count))
        return xp.reshape(taps - xp.mean(taps, axis=(2, 4), keepdims=True), bank.shape)

    def split_cells(self, stack: Array) -> Array:
        """Return a padded `stack` as (items · slabs, planes · colours · stride², rows, columns)."""
        xp = get_namespace(stack)
        item_count, colour_count, depth, height, width = stack.shape
        step, stride, _ = self.steps
        rows, columns = height // stride, width // stride
        shape = item_count, colour_count, depth // step, step, rows, stride, columns, stride
        cells = xp.permute_dims(xp.reshape(stack, shape), (0, 2, 3, 1, 5, 7, 4, 6))
        if self.planes > 1:
            cells = xp.concat([cells[:, :-1, ...], cells[:, 1:, ...]], axis=2)
        return xp.reshape(cells, (-1, self.planes * colour_count * stride**2, rows, columns))

    def merge_cells(self, slabs: Array, item_count: int) -> Array:
        """Invert `split_cells`."""
        xp = get_namespace(slabs)
        _, channel_count, rows, columns = slabs.shape
        step, stride, _ = self.steps
        colour_count = channel_count // (self.planes * stride**2)
        shape = item_count, -1, self.planes, colour_count, stride, stride, rows, columns
        cells = xp.reshape(slabs, shape)
        if self.planes > 1:
            cells = xp.concat([cells[:, :, :step, ...], cells[:, -1:, step:, ...]], axis=1)
        stack = xp.permute_dims(cells, (0, 3, 1, 2, 6, 4, 7, 5))
        return xp.reshape(stack, (item_count, colour_count, -1, rows * stride, columns * stride))
