"""Temporal blocking of the TV iteration: many in-place dual steps per pass over memory.

A step has two halves. The first computes the primal image from a field, and reads the preceding
neighbours; the second updates both fields, and reads the image at the following neighbours. So a
tile can take all its steps in cache if it shifts back by one pixel per step. Two final half steps
compute the result and the gap from the dual.

The second half makes two passes over each run, which pass the norms through a buffer. That suits
any channel count, and is faster than one pass, whose chain of a square root and a division is too
long for the processor to overlap.

Threads take bands of the first axis, which narrow by one pixel per half step so that they are
independent. A second pass fills the wedges between the bands.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tvarray_numpy import projection
from tvarray_numpy.grid import (
    MAX_NDIM,
    MAX_RUN_LENGTH,
    Box,
    Grid,
    Run,
    Span,
    compile_pixel_loop,
    compile_run_loop,
    compile_span_loop,
    compute_difference,
    compute_divergence_at,
    load_span,
    store_span,
)
from tvarray_numpy.jit import compile_inline, compile_kernel
from tvarray_numpy.projection import get_radius, load_radius
from tvarray_numpy.simd import (
    allocate_registers,
    count_lanes,
    get_pointer,
    load_vector,
    make_zero,
    select_greater,
    store_vector,
    sum_lanes,
)

SUM_INDICES = (0, 1, 2, 3, 4)


class SweepArrays(NamedTuple):
    """The flattened problem and state.

    `weight` is (items or 1, pixels or 1), and `bounds` is (2, items). `dual` and `ahead`
    are the first components of their fields.
    """

    image: np.ndarray
    weight: np.ndarray
    bounds: np.ndarray
    dual: np.ndarray
    ahead: np.ndarray
    result: np.ndarray


class Region(NamedTuple):
    """A range of the first axis, whose ends move outwards by `growth` on alternate half steps."""

    start: int
    stop: int
    growth: int


@compile_span_loop
def compute_primal(grid: Grid, span: Span, data: Any) -> None:
    image, field, result, (is_bounded, lower, upper) = data
    value = load_span(image, 0, span) + compute_divergence_at(field, grid, span, False)
    if is_bounded:
        value = select_greater(value, upper, upper, value)
        value = select_greater(make_zero(image) + lower, value, lower, value)
    store_span(result, 0, span, value)


@compile_span_loop
def _take_ascent_step(grid: Grid, span: Span, data: Any) -> None:
    """Add the scaled gradient to `ahead`. After the last channel, `roots` holds its norms."""
    result, ahead, roots, isotropic, is_coupled, step_size = data
    squared = initial = make_zero(ahead) + projection.MIN_SQUARED_NORM
    for axis in range(len(grid.strides)):
        value = load_span(ahead, axis * grid.component_stride, span)
        value += compute_difference(result, 0, grid, span, axis, step_size)
        store_span(ahead, axis * grid.component_stride, span, value)
        squared += value * value
        if axis == len(grid.strides) - 1 or not isotropic:
            index = axis * MAX_RUN_LENGTH + span.offset
            if is_coupled and span.channel > 0:
                squared += load_vector(roots, index)
            if not is_coupled or span.channel == grid.channel_count - 1:
                squared = projection.compute_root(squared)
            store_vector(roots, index, squared)
            squared = initial


@compile_span_loop
def _project_and_extrapolate(grid: Grid, span: Span, data: Any) -> None:
    """Project `ahead` and extrapolate it from `dual`. An averaged step swaps the two results."""
    dual, ahead, roots, isotropic, radius, momentum = data
    projected_out, extrapolated_out = (ahead, dual) if momentum < 0 else (dual, ahead)
    factor = limit = load_radius(radius, span)
    for axis in range(len(grid.strides) - 1, -1, -1):
        if axis == len(grid.strides) - 1 or not isotropic:
            root = load_vector(roots, axis * MAX_RUN_LENGTH + span.offset)
            factor = projection.compute_scale(root, limit)
        offset = axis * grid.component_stride
        projected = load_span(ahead, offset, span) * factor
        extrapolated = projected + momentum * (projected - load_span(dual, offset, span))
        store_span(extrapolated_out, offset, span, extrapolated)
        store_span(projected_out, offset, span, projected)


@compile_pixel_loop
def _accumulate_sums(grid: Grid, span: Span, data: Any) -> None:
    image, result, dual, isotropic, radius, sums = data
    squares = allocate_registers(dual, grid.strides, (0,))
    dot = total = make_zero(dual)
    for channel in range(grid.channel_count):
        offset = channel * grid.pixel_count
        value = load_span(result, offset, span)
        residual = value - load_span(image, offset, span)
        sums[2] += residual * residual
        sums[3] += value * value
        for axis in range(len(grid.strides)):
            difference = compute_difference(result, offset, grid, span, axis, 1)
            component = load_span(dual, axis * grid.component_stride + offset, span)
            squares[axis] += difference * difference
            dot += difference * component
            sums[4] += component * component
    for axis in range(len(grid.strides)):
        total += squares[axis] if isotropic else math.sqrt(squares[axis])
    penalty = load_radius(radius, span) * (math.sqrt(total) if isotropic else total)
    sums[0] += penalty - dot
    sums[1] += penalty


@compile_run_loop
@compile_inline
def _take_half_step(grid: Grid, run: Run, data: Any) -> None:
    (image, dual, ahead, result, roots, sums), (limits, isotropic, radius), half_step = data
    is_first_half, is_step, step_size, momentum = half_step
    if is_first_half:
        field = ahead if is_step and momentum >= 0 else dual
        compute_primal(grid, run, (image, field, result, limits))
    elif is_step:
        if isotropic and grid.channel_count == 1:  # Constant flags remove the inner branches.
            _take_ascent_step(grid, run, (result, ahead, roots, True, False, step_size))
        else:
            _take_ascent_step(grid, run, (result, ahead, roots, isotropic, True, step_size))
        _project_and_extrapolate(grid, run, (dual, ahead, roots, isotropic, radius, momentum))
    else:
        _accumulate_sums(grid, run, (image, result, dual, isotropic, radius, sums))


@compile_inline
def _get_tile_range(
    axis: int, corner: int, half: int, grid: Grid, tile: Box, skew: Box, region: Region
) -> tuple[int, int]:
    """Return the range of `axis` that the tile at `corner` covers in half step `half`."""
    start = corner - skew[axis] * ((half + 1) // 2)
    low, high = max(start, 0), min(start + tile[axis], grid.shape[axis])
    if axis == MAX_NDIM - len(grid.strides):
        start_shift = (half + (region.growth > 0)) // 2
        low = max(low, region.start - region.growth * start_shift)
        high = min(high, region.stop + region.growth * (half - start_shift))
    return low, high


@compile_kernel
def run_sweep(
    items: np.ndarray,
    region: Region,
    grid: Grid,
    tile: Box,
    arrays: SweepArrays,
    isotropic: bool,
    steps: np.ndarray,
    needs_sums: bool,
    buffer: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Take `steps` on `items` within `region`, and add their `sums` there if `needs_sums`.

    Tiles of shape `tile` are visited in row-major order, and each takes every half step before the
    next starts. On each axis that has several tiles, a tile shifts back by `skew` per step: one
    pixel, or one vector on the last axis to keep its alignment. `buffer` holds a run for each axis.
    """
    half_count = 2 * (len(steps) + needs_sums)
    shape, roots = grid.shape, get_pointer(buffer, 0)
    skew = (
        int(tile[0] < shape[0]),
        int(tile[1] < shape[1]),
        int(tile[2] < shape[2]),
        int(tile[3] < shape[3]) * count_lanes(roots),
    )
    max_shift = half_count // 2
    for index in range(len(items)):
        item = items[index]
        offset, radius = item * grid.size, get_radius(arrays.weight, item)
        image, result = get_pointer(arrays.image, offset), get_pointer(arrays.result, offset)
        dual, ahead = get_pointer(arrays.dual, offset), get_pointer(arrays.ahead, offset)
        lower, upper = arrays.bounds[0, item], arrays.bounds[1, item]
        options = (lower > -math.inf or upper < math.inf, lower, upper), isotropic, radius
        for t in range(0, shape[0] + skew[0] * max_shift, tile[0]):
            for z in range(0, shape[1] + skew[1] * max_shift, tile[1]):
                for y in range(0, shape[2] + skew[2] * max_shift, tile[2]):
                    for x in range(0, shape[3] + skew[3] * max_shift, tile[3]):
                        partials = allocate_registers(image, SUM_INDICES, (0,))
                        pointers = image, dual, ahead, result, roots, partials
                        for half in range(half_count):
                            ts = _get_tile_range(0, t, half, grid, tile, skew, region)
                            zs = _get_tile_range(1, z, half, grid, tile, skew, region)
                            ys = _get_tile_range(2, y, half, grid, tile, skew, region)
                            xs = _get_tile_range(3, x, half, grid, tile, skew, region)
                            low, high = (ts[0], zs[0], ys[0], xs[0]), (ts[1], zs[1], ys[1], xs[1])
                            is_step = half // 2 < len(steps)
                            step = get_pointer(steps, half // 2 * 2) if is_step else roots
                            half_step = half % 2 == 0, is_step, step[0], step[1]
                            _take_half_step(grid, low, high, (pointers, options, half_step))
                        for term in range(len(SUM_INDICES)):
                            sums[term, index] += sum_lanes(partials[term])
