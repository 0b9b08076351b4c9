"""Axis-aligned boxes of indices."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, TypeAlias

from tvarray.backend import Array, get_namespace

#: A ``(start, stop)`` span for each axis.
Box: TypeAlias = tuple[tuple[int, int], ...]
Shape: TypeAlias = tuple[int, ...]


def split_into_boxes(shape: Sequence[int], box_shape: Sequence[int]) -> Iterator[Box]:
    """Partition `shape` into boxes of at most `box_shape`, in row-major order."""
    spans = [
        [(start, min(start + side, length)) for start in range(0, length, side)]
        for length, side in zip(shape, box_shape, strict=True)
    ]
    return product(*spans)


def add_halo(box: Box, halo: Sequence[int], shape: Shape) -> Box:
    """Extend `box` by `halo` on both sides of each axis, clipped to `shape`."""
    return tuple(
        (max(start - width, 0), min(stop + width, length))
        for (start, stop), width, length in zip(box, halo, shape, strict=True)
    )


def join_blocks(blocks: dict[Box, Array]) -> Array:
    """Concatenate arrays along their last axes, in the order of their boxes."""
    arrays = [blocks[box] for box in sorted(blocks)]
    xp, rank = get_namespace(arrays[0]), len(next(iter(blocks)))
    for axis in range(-1, -rank - 1, -1):
        count = len({box[axis] for box in blocks})
        if count > 1:
            starts = range(0, len(arrays), count)
            arrays = [xp.concat(arrays[start : start + count], axis=axis) for start in starts]
    return arrays[0]


def to_slices(box: Box, within: Box | None = None) -> tuple[Any, ...]:
    """Return ``(..., *slices)`` for `box`, relative to the start of `within` if it is given."""
    origin = [start for start, _ in within] if within else [0] * len(box)
    pairs = zip(box, origin, strict=True)
    return ..., *(slice(start - offset, stop - offset) for (start, stop), offset in pairs)


def get_box_shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def compute_intersection(first: Box, second: Box) -> Box:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))


def replace_span(box: Box, axis: int, start: int, stop: int) -> Box:
    return *box[:axis], (start, stop), *box[axis + 1 :]
