"""Kernels for the hybrid trainer."""

import math
from typing import Any

import numpy as np

from tvarray_numpy import projection
from tvarray_numpy.dual_sweep import compute_primal
from tvarray_numpy.grid import (
    Grid,
    Span,
    compile_pixel_loop,
    compile_run_loop,
    compile_span_loop,
    compute_difference,
    compute_divergence_at,
    load_span,
    store_span,
)
from tvarray_numpy.jit import compile_kernel
from tvarray_numpy.projection import get_radius, load_radius
from tvarray_numpy.simd import allocate_registers, get_pointer, make_zero, sum_lanes

ORIGIN = (0, 0, 0, 0)

_compute_primal = compile_run_loop(compute_primal)


@compile_run_loop
@compile_pixel_loop
def _move_to_vertex(grid: Grid, span: Span, data: Any) -> None:
    """Write ``dual_weight · dual + fraction · (vertex − dual)`` to `target`."""
    image, dual, radius, dual_weight, fraction, target, target_stride = data
    squared = projection.compute_squared_gradient(image, grid, span) + projection.MIN_SQUARED_NORM
    factor = load_radius(radius, span) * projection.invert_norm(squared)
    for channel in range(grid.channel_count):
        offset = channel * grid.pixel_count
        for axis in range(len(grid.strides)):
            previous = load_span(dual, axis * grid.component_stride + offset, span)
            direction = factor * compute_difference(image, offset, grid, span, axis, 1) - previous
            updated = dual_weight * previous + fraction * direction
            store_span(target, axis * target_stride + offset, span, updated)


@compile_run_loop
@compile_span_loop
def _accumulate_curvature(grid: Grid, span: Span, data: Any) -> None:
    direction, sums = data
    divergence = compute_divergence_at(direction, grid, span, False)
    sums[0] += divergence * divergence


@compile_run_loop
@compile_pixel_loop
def _accumulate_statistics(grid: Grid, span: Span, data: Any) -> None:
    patch, image, dual, is_mapped, variation, sums = data
    squared = make_zero(image)
    for channel in range(grid.channel_count):
        offset = channel * grid.pixel_count
        residual = load_span(image, offset, span) - load_span(patch, offset, span)
        sums[1] += residual * residual
        for axis in range(len(grid.strides)):
            difference = compute_difference(image, offset, grid, span, axis, 1)
            sums[0] += difference * load_span(dual, axis * grid.component_stride + offset, span)
            squared += difference * difference
    norm = math.sqrt(squared)
    sums[2] += norm
    if is_mapped:
        store_span(variation, 0, span, norm)


@compile_kernel
def compute_curvature(
    start: int,
    stop: int,
    grid: Grid,
    patches: np.ndarray,
    weight: np.ndarray,
    duals: np.ndarray,
    sums: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Compute `Backend.vertex_curvature` for items `start` to `stop`.

    The tile is one patch, which stays in cache for three passes: primal image, direction and sum.
    """
    one = patches.dtype.type(1)
    item_grid = Grid(*grid[:-1], grid.size)
    for item in range(start, stop):
        patch, dual = get_pointer(patches, item * grid.size), get_pointer(duals, item * grid.size)
        image, direction = get_pointer(buffer, 0), get_pointer(buffer, grid.size)
        _compute_primal(grid, ORIGIN, grid.shape, (patch, dual, image, (False, one, one)))
        data = image, dual, get_radius(weight, item), one - one, one, direction, grid.size
        _move_to_vertex(grid, ORIGIN, grid.shape, data)
        partials = allocate_registers(image, (0,), (0,))
        _accumulate_curvature(item_grid, ORIGIN, grid.shape, (direction, partials))
        sums[item] = sum_lanes(partials[0])


@compile_kernel
def take_vertex_step(
    start: int,
    stop: int,
    grid: Grid,
    patches: np.ndarray,
    weight: np.ndarray,
    duals: np.ndarray,
    fraction: Any,
    variation: np.ndarray,
    sums: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Compute `Backend.vertex_step` for items `start` to `stop`.

    The tile is one patch, which stays in cache for four passes: primal image, step, primal image
    and sums. `variation` is (items, pixels) for a mapped weight, and (items, 1) otherwise.
    """
    one = patches.dtype.type(1)
    for item in range(start, stop):
        patch, dual = get_pointer(patches, item * grid.size), get_pointer(duals, item * grid.size)
        image, radius = get_pointer(buffer, 0), get_radius(weight, item)
        _compute_primal(grid, ORIGIN, grid.shape, (patch, dual, image, (False, one, one)))
        data = image, dual, radius, one, fraction, dual, grid.component_stride
        _move_to_vertex(grid, ORIGIN, grid.shape, data)
        _compute_primal(grid, ORIGIN, grid.shape, (patch, dual, image, (False, one, one)))
        partials = allocate_registers(image, (0, 0, 0), (0,))
        norms = get_pointer(variation, item * variation.shape[1])
        statistics_data = patch, image, dual, radius.is_mapped, norms, partials
        _accumulate_statistics(grid, ORIGIN, grid.shape, statistics_data)
        sums[0, item], sums[1, item] = sum_lanes(partials[0]), sum_lanes(partials[1])
        if not radius.is_mapped:
            variation[item, 0] = sum_lanes(partials[2])
