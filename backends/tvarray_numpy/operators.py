"""Kernels for the gradient, the divergence and the projection.

Each makes one pass over the box from `low` to `high` in a range of `items`, so it needs no cache
tiles.
"""

from typing import Any

import numpy as np

from tvarray_numpy import projection
from tvarray_numpy.grid import (
    Box,
    Grid,
    Span,
    compile_pixel_loop,
    compile_run_loop,
    compile_span_loop,
    compute_difference,
    compute_divergence_at,
    load_component,
    store_span,
)
from tvarray_numpy.jit import compile_kernel
from tvarray_numpy.projection import get_radius, load_radius
from tvarray_numpy.simd import allocate_registers, get_pointer


@compile_run_loop
@compile_span_loop
def _store_gradient(grid: Grid, span: Span, data: Any) -> None:
    image, field = data
    for axis in range(len(grid.strides)):
        difference = compute_difference(image, 0, grid, span, axis, 1)
        store_span(field, axis * grid.component_stride, span, difference)


@compile_run_loop
@compile_span_loop
def _store_divergence(grid: Grid, span: Span, data: Any) -> None:
    field, image = data
    store_span(image, 0, span, compute_divergence_at(field, grid, span, True))


@compile_run_loop
@compile_pixel_loop
def _store_energy(grid: Grid, span: Span, data: Any) -> None:
    image, energy = data
    store_span(energy, 0, span, projection.compute_squared_gradient(image, grid, span))


@compile_run_loop
@compile_pixel_loop
def _store_projection(grid: Grid, span: Span, data: Any) -> None:
    field, projected, target_stride, radius, isotropic, clear_edges = data
    squares = allocate_registers(field, grid.strides, (0,))
    for channel in range(grid.channel_count):
        for axis in range(len(grid.strides)):
            value = load_component(field, channel * grid.pixel_count, grid, span, axis, clear_edges)
            squares[axis] += value * value
    factor = total = squares[0]
    for axis in range(1, len(grid.strides)):
        total += squares[axis]
    for axis in range(len(grid.strides)):
        if axis == 0 or not isotropic:
            squared = total if isotropic else squares[axis]
            root = projection.compute_root(squared + projection.MIN_SQUARED_NORM)
            factor = projection.compute_scale(root, load_radius(radius, span))
        for channel in range(grid.channel_count):
            offset = channel * grid.pixel_count
            value = load_component(field, offset, grid, span, axis, clear_edges)
            store_span(projected, axis * target_stride + offset, span, value * factor)


@compile_kernel
def compute_gradient(
    items: tuple[int, int], low: Box, high: Box, grid: Grid, image: np.ndarray, field: np.ndarray
) -> None:
    """Process the box row by row; each vector of pixels writes all axes."""
    for item in range(*items):
        offset = item * grid.size
        _store_gradient(grid, low, high, (get_pointer(image, offset), get_pointer(field, offset)))


@compile_kernel
def compute_divergence(
    items: tuple[int, int], low: Box, high: Box, grid: Grid, field: np.ndarray, image: np.ndarray
) -> None:
    """Process the box row by row; each vector of pixels sums its axes in a register."""
    for item in range(*items):
        offset = item * grid.size
        _store_divergence(grid, low, high, (get_pointer(field, offset), get_pointer(image, offset)))


@compile_kernel
def compute_energy(
    items: tuple[int, int], low: Box, high: Box, grid: Grid, image: np.ndarray, energy: np.ndarray
) -> None:
    """Process the box row by row; each vector of pixels sums axes and channels in a register."""
    for item in range(*items):
        offset = item * grid.size
        target = get_pointer(energy, item * grid.pixel_count)
        _store_energy(grid, low, high, (get_pointer(image, offset), target))


@compile_kernel
def project_field(
    items: tuple[int, int],
    low: Box,
    high: Box,
    grid: Grid,
    field: np.ndarray,
    projected: np.ndarray,
    target_stride: int,
    weight: np.ndarray,
    isotropic: bool,
    clear_edges: bool,
) -> None:
    """Process the box row by row; `target_stride` is the component stride of `projected`."""
    for item in range(*items):
        offset, radius = item * grid.size, get_radius(weight, item)
        source, target = get_pointer(field, offset), get_pointer(projected, offset)
        data = source, target, target_stride, radius, isotropic, clear_edges
        _store_projection(grid, low, high, data)
