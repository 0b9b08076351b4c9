"""Norms of field vectors, and the factors that project them onto a ball."""

import math
from typing import Any, NamedTuple

import numpy as np

from tvarray_numpy.grid import Grid, Span, compute_difference
from tvarray_numpy.jit import compile_inline
from tvarray_numpy.simd import (
    VECTOR_BYTES,
    estimate_rsqrt,
    get_pointer,
    load_lanes,
    make_zero,
    select_greater,
)

#: `estimate_rsqrt` is invalid at zero and infinity, so squared norms are kept in this range.
MAX_SQUARED_NORM = 1e38
MIN_SQUARED_NORM = 1e-37
#: With AVX2, a square root and a division are faster than refining an estimate of the reciprocal.
USES_DIVISION = VECTOR_BYTES == 32


class Radius(NamedTuple):
    """One item's weight: a value for each pixel if `is_mapped`, else the `constant`."""

    values: Any
    is_mapped: bool
    constant: Any


@compile_inline
def get_radius(weight: np.ndarray, item: int) -> Radius:
    """Select from a weight of shape (items or 1, pixels or 1)."""
    values = get_pointer(weight, item * weight.shape[1] if len(weight) > 1 else 0)
    return Radius(values, weight.shape[1] > 1, values[0])


@compile_inline
def load_radius(radius: Radius, span: Span) -> Any:
    if radius.is_mapped:
        return load_lanes(radius.values, span.run.start + span.offset, 0, span.width)
    return make_zero(radius.values) + radius.constant


@compile_inline
def compute_squared_gradient(image: Any, grid: Grid, span: Span) -> Any:
    """Return ``|∇image|²``, summed over the channels."""
    total = make_zero(image)
    for channel in range(grid.channel_count):
        for axis in range(len(grid.strides)):
            difference = compute_difference(image, channel * grid.pixel_count, grid, span, axis, 1)
            total += difference * difference
    return total


@compile_inline
def invert_norm(squared: Any) -> Any:
    """Return ``1 / √squared``, where `squared` is at least `MIN_SQUARED_NORM`."""
    return estimate_rsqrt(select_greater(squared, MAX_SQUARED_NORM, MAX_SQUARED_NORM, squared))


@compile_inline
def compute_root(squared: Any) -> Any:
    """Return the norm or its reciprocal, given `squared` of at least `MIN_SQUARED_NORM`."""
    return math.sqrt(squared) if USES_DIVISION else invert_norm(squared)


@compile_inline
def compute_scale(root: Any, radius: Any) -> Any:
    """Return the factor that limits a norm to `radius`, given its `compute_root`."""
    factor = radius / root if USES_DIVISION else radius * root
    return select_greater(factor, 1.0, 1.0, factor)
