"""Vectorised iteration and finite differences on a grid of up to four axes.

A box of the grid is divided into runs of adjacent pixels, and a run into spans of one vector.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from tvarray_numpy.jit import compile_inline
from tvarray_numpy.simd import (
    VECTOR_BYTES,
    advance_pointer,
    count_lanes,
    get_pointer,
    load_lanes,
    load_vector,
    make_zero,
    store_first,
)

MAX_NDIM = 4
Box = tuple[int, int, int, int]
#: The pixels in a run, which stays in the L1 cache for several passes.
MAX_RUN_LENGTH = 1024
#: Rows up to this width are joined, because a partial vector at the end of each row is slow.
MAX_JOINED_WIDTH = 4096


class Grid(NamedTuple):
    """The geometry of one item. numba specialises and unrolls for the number of axes only.

    Attributes
    ----------
    shape : padded with leading ones
    strides, scales : the element stride and the reciprocal spacing of each axis
    size : the element count of one item
    component_stride : the element stride between the components of a field
    is_joined : whether a run may continue into the next row
    link_mask : along joined rows, 1 where a pixel has a right neighbour, else 0. Otherwise all 1.
    """

    shape: Box
    strides: tuple[int, ...]
    scales: tuple[Any, ...]
    channel_count: int
    pixel_count: int
    size: int
    is_joined: bool
    link_mask: np.ndarray
    component_stride: int

    @classmethod
    def from_image(
        cls, image: np.ndarray, spacing: Sequence[float], join_rows: bool = False
    ) -> Self:
        """`join_rows` requires fields to be zero at the far edges, so that rows stay uncoupled."""
        _, channel_count, *shape = image.shape
        is_joined = join_rows and shape[-1] <= MAX_JOINED_WIDTH
        return cls(
            shape=pad_to_max_ndim(shape, 1),
            strides=tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))),
            scales=tuple(image.dtype.type(1 / h) for h in spacing),
            channel_count=channel_count,
            pixel_count=math.prod(shape),
            size=channel_count * math.prod(shape),
            is_joined=is_joined,
            link_mask=_make_link_mask(shape[-1] if is_joined else 0, image.dtype),
            component_stride=image.size,
        )


@lru_cache(maxsize=64)
def _make_link_mask(width: int, dtype: np.dtype) -> np.ndarray:
    link_mask = np.ones(width + MAX_RUN_LENGTH + VECTOR_BYTES, dtype)  # The last span overhangs.
    if width:
        link_mask[width - 1 :: width] = 0
    return link_mask


class Run(NamedTuple):
    """Adjacent pixels that lie at the same edges of every axis but the last.

    Attributes
    ----------
    start, length : the flat index of the first pixel, and the pixel count
    near_edges, far_edges : a bit for each axis along which the preceding or the following pixel
        must not be read. Bit 0 is the last axis, and applies only to the run's first or last pixel.
    link_mask : points to the first pixel's entry of `Grid.link_mask`
    """

    start: int
    length: int
    near_edges: int
    far_edges: int
    link_mask: Any


class Span(NamedTuple):
    """The pixels of a `run` that one vector covers, in one `channel`.

    Attributes
    ----------
    start, offset : the index of the first pixel in its item, and in the run
    width : the pixel count
    first_with_left, stop_with_right : the first lane whose left neighbour may be read, and the
        first whose right neighbour may not
    """

    start: int
    offset: int
    width: int
    first_with_left: int
    stop_with_right: int
    channel: int
    run: Run


def pad_to_max_ndim(values: Sequence[int], fill: int) -> Any:
    return (fill,) * (MAX_NDIM - len(values)) + tuple(values)


def compile_run_loop(body: Any) -> Any:
    """Compile a loop that calls the compiled ``body(grid, run, data)`` on a box."""

    def process_box(grid: Grid, low: Box, high: Box, data: Any) -> None:
        frame_count, depth, height, width = grid.shape
        link_mask = get_pointer(grid.link_mask, 0)
        is_joined = grid.is_joined and high[3] - low[3] == width
        t, z, y = low[:3]
        is_empty = min(high[1] - z, high[2] - y, high[3] - low[3]) <= 0
        while t < high[0] and not is_empty:
            row = ((t * depth + z) * height + y) * width
            # Above a plane's first row is the previous plane's last, whose component is zero.
            has_row_above = y > 0 or (is_joined and row > 0 and height > 1)
            row_count = max(1, min(high[2], height - 1) - y) if is_joined and has_row_above else 1
            start, stop = row + low[3], row + (row_count - 1) * width + high[3]
            near = 2 * (not has_row_above) + 4 * (z == 0) + 8 * (t == 0)
            far = 2 * (y == height - 1) + 4 * (z == depth - 1) + 8 * (t == frame_count - 1)
            first, last = (0, grid.pixel_count) if grid.is_joined else (row, row + width)
            # Aligning the spans costs a partial one, which pays off only over a long distance.
            head = -start % count_lanes(link_mask) if stop - start > 4 * MAX_RUN_LENGTH else 0
            while start < stop:
                end = min(stop, start + (head if head else MAX_RUN_LENGTH))
                phase = (start - row) % width if grid.is_joined else 0
                links = advance_pointer(link_mask, phase)
                run = Run(start, end - start, near + (start == first), far + (end == last), links)
                body(grid, run, data)
                start, head = end, 0
            y += row_count
            if y == high[2]:
                z, y = z + 1, low[2]
                if z == high[1]:
                    t, z = t + 1, low[1]

    process_box.__qualname__ = f"loop_{body.__qualname__}"
    return compile_inline(process_box)


def compile_span_loop(body: Callable[..., None], per_channel: bool = True) -> Any:
    """Compile a loop that calls ``body(grid, span, data)`` on a run, in each channel or once."""
    compiled = compile_inline(body)

    def process_run(grid: Grid, run: Run, data: Any) -> None:
        lane_count = count_lanes(run.link_mask)
        left, right = run.near_edges & 1, run.length - (run.far_edges & 1)
        for channel in range(grid.channel_count if per_channel else 1):
            start, x = run.start + channel * grid.pixel_count, 0
            while x < run.length:
                # Constant lane limits compile to unmasked loads and stores.
                while left <= x <= right - lane_count:
                    span = Span(start + x, x, lane_count, 0, lane_count, channel, run)
                    compiled(grid, span, data)
                    x += lane_count
                if x < run.length:
                    width, stop = min(lane_count, run.length - x), min(lane_count, right - x)
                    span = Span(start + x, x, width, int(x < left), stop, channel, run)
                    compiled(grid, span, data)
                    x += lane_count

    process_run.__qualname__ = f"loop_{body.__name__}"
    return compile_inline(process_run)


def compile_pixel_loop(body: Callable[..., None]) -> Any:
    """As `compile_span_loop`, for a `body` that loops over the channels itself."""
    return compile_span_loop(body, per_channel=False)


@compile_inline
def load_span(values: Any, offset: int, span: Span) -> Any:
    return load_lanes(values, offset + span.start, 0, span.width)


@compile_inline
def store_span(values: Any, offset: int, span: Span, vector: Any) -> None:
    store_first(values, offset + span.start, vector, span.width)


@compile_inline
def compute_difference(
    image: Any, offset: int, grid: Grid, span: Span, axis: int, factor: Any
) -> Any:
    """Return `factor` times the forward difference along `axis`, or zero at the far edge."""
    index, bit = offset + span.start, len(grid.strides) - 1 - axis
    factor = factor * grid.scales[axis]
    if bit == 0:
        right = load_lanes(image, index + 1, 0, span.stop_with_right)
        centre = load_lanes(image, index, 0, span.stop_with_right)
        return (right - centre) * (factor * load_vector(span.run.link_mask, span.offset))
    stride = 0 if span.run.far_edges >> bit & 1 else grid.strides[axis]
    return (load_span(image, offset + stride, span) - load_span(image, offset, span)) * factor


@compile_inline
def load_component(
    field: Any, offset: int, grid: Grid, span: Span, axis: int, clear_edges: bool
) -> Any:
    """Load the component along `axis`. With `clear_edges`, it is zero at the far edge."""
    bit, width = len(grid.strides) - 1 - axis, span.width
    if clear_edges:
        width = span.stop_with_right if bit == 0 else width * (~span.run.far_edges >> bit & 1)
    return load_lanes(field, offset + axis * grid.component_stride + span.start, 0, width)


@compile_inline
def compute_divergence_at(field: Any, grid: Grid, span: Span, clear_edges: bool) -> Any:
    last = len(grid.strides) - 1
    index = last * grid.component_stride + span.start
    left = load_lanes(field, index - 1, span.first_with_left, span.width)
    result = (load_component(field, 0, grid, span, last, clear_edges) - left) * grid.scales[last]
    for axis in range(last):
        has_previous = ~span.run.near_edges >> (last - axis) & 1
        offset = axis * grid.component_stride - has_previous * grid.strides[axis]
        previous = load_lanes(field, offset + span.start, 0, span.width)
        current = load_component(field, 0, grid, span, axis, clear_edges)
        if clear_edges and not has_previous:  # The value that was loaded may be NaN.
            previous = make_zero(field)
        result += (current - previous * has_previous) * grid.scales[axis]
    return result
