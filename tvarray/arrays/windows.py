"""Overlapping windows whose weights sum to 1, so that separate results join without a seam."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from tvarray.arrays.boxes import Box
from tvarray.backend import Array, convert_like, get_namespace
from tvarray.backend.arrays import pad_axis, slice_axis


class Windows(NamedTuple):
    """Evenly spaced windows of equal `side` along an axis of `length`."""

    length: int
    side: int
    starts: tuple[int, ...]

    @classmethod
    def from_max_side(cls, length: int, max_side: int, overlap: int) -> Self:
        """Return the fewest and then the shortest windows with at least this `overlap`."""
        if length <= max_side:
            return cls(length, length, (0,))
        count = math.ceil((length - overlap) / (max_side - overlap))
        side = math.ceil((length - overlap) / count) + overlap
        return cls(length, side, tuple(i * (length - side) // (count - 1) for i in range(count)))

    @classmethod
    def from_segment_centres(cls, length: int, count: int, side: int) -> Self:
        """Return a window at the centre of each of `count` equal segments. They may leave gaps."""
        starts = (((2 * index + 1) * length // count - side) // 2 for index in range(count))
        return cls(length, side, tuple(starts))

    @property
    def spans(self) -> list[tuple[int, int]]:
        return [(start, start + self.side) for start in self.starts]

    @property
    def indices(self) -> np.ndarray:
        """(windows, side), the indices along the axis."""
        return np.add.outer(self.starts, np.arange(self.side))

    def compute_weights(self) -> np.ndarray:
        """Return (windows, side). Each overlap is a raised-cosine crossfade."""
        weights = np.ones((len(self.starts), self.side))
        for index, overlap in enumerate(self.side - np.diff(self.starts)):
            ramp = np.sin(np.pi / 2 * (np.arange(overlap) + 0.5) / max(overlap, 1)) ** 2
            weights[index, self.side - overlap :] *= 1 - ramp
            weights[index + 1, :overlap] *= ramp
        return weights / np.bincount(self.indices.ravel(), weights.ravel())[self.indices]


def crossfade_blocks(
    compute_block: Callable[[Box], Array], windows: Sequence[Windows], region: Box | None = None
) -> Array:
    """Return the weighted sum of blocks in `region` of the last axes, by default everywhere.

    `windows` has one entry for each of those axes. ``compute_block(box)`` returns the block at the
    product of those spans, cropped to `region`.
    """
    region = region or tuple((0, axis_windows.length) for axis_windows in windows)
    if not windows:
        return compute_block(())
    axis, (low, high), pieces, tail = -len(windows), region[0], [], None
    weights = windows[0].compute_weights()
    spans = [
        (i, span) for i, span in enumerate(windows[0].spans) if span[0] < high and span[1] > low
    ]
    for position, (index, span) in enumerate(spans):
        start, stop = max(span[0], low), min(span[1], high)
        block = crossfade_blocks(
            partial(_prefix_span, compute_block, span), windows[1:], region[1:]
        )
        if len(windows[0].starts) > 1:
            weight = weights[index, start - span[0] : stop - span[0]]
            block = block * convert_like(weight.reshape(-1, *[1] * (-1 - axis)), block)
        if tail is not None:
            block = block + pad_axis(tail, axis, 0, block.shape[axis] - tail.shape[axis])
        if position + 1 < len(spans):
            split = max(spans[position + 1][1][0], low) - start
            block, tail = slice_axis(block, axis, 0, split), slice_axis(block, axis, split, None)
        pieces.append(block)
    return pieces[0] if len(pieces) == 1 else get_namespace(pieces[0]).concat(pieces, axis=axis)


def _prefix_span(function: Callable[[Box], Array], span: tuple[int, int], box: Box) -> Array:
    return function((span, *box))
