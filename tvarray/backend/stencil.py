"""The TV stencil on the Array API."""

from collections.abc import Sequence

from tvarray.backend.arrays import (
    Array,
    get_namespace,
    pad_axis,
    reshape_per_item,
    slice_axis,
    split_first_axis,
    sum_per_item,
)
from tvarray.backend.records import Problem


def compute_gradient(image: Array, spacing: Sequence[float]) -> Array:
    xp = get_namespace(image)
    components = []
    for axis, h in enumerate(spacing, start=2):
        extended = xp.concat([image, slice_axis(image, axis, -1, None)], axis=axis)
        components.append((slice_axis(extended, axis, 1, None) - image) / h)
    return xp.stack(components)


def clear_far_edges(field: Array) -> Array:
    """Zero each component at the end of its own axis, where no difference exists."""
    xp = get_namespace(field)
    components = []
    for axis, component in enumerate(split_first_axis(field), start=2):
        components.append(pad_axis(slice_axis(component, axis, 0, -1), axis, 0, 1))
    return xp.stack(components)


def compute_divergence(field: Array, spacing: Sequence[float]) -> Array:
    """Return the divergence of a field that is zero at its far edges."""
    xp = get_namespace(field)
    pairs = enumerate(zip(split_first_axis(field), spacing, strict=True), start=2)
    return sum((values - xp.roll(values, 1, axis=axis)) / h for axis, (values, h) in pairs)


def compute_magnitude(field: Array, isotropic: bool) -> Array:
    """Return the pointwise norm, keeping the reduced axes."""
    xp = get_namespace(field)
    squared_norm = xp.sum(field * field, axis=(0, 2) if isotropic else 2, keepdims=True)
    # The inner `where` keeps the derivative of the square root finite where the norm is zero.
    return xp.where(squared_norm == 0, 0.0, xp.sqrt(xp.where(squared_norm == 0, 1.0, squared_norm)))


def project_ball(field: Array, radius: Array, isotropic: bool) -> Array:
    xp = get_namespace(field)
    norm = compute_magnitude(field, isotropic)
    is_outside = norm > radius
    return field * xp.where(is_outside, radius / xp.where(is_outside, norm, 1.0), 1.0)


def compute_primal(problem: Problem, dual: Array) -> Array:
    """Return ``clip(image + div dual, bounds)``."""
    xp = get_namespace(dual)
    image = problem.image + compute_divergence(dual, problem.spacing)
    if problem.bounds is None:
        return image
    lower, upper = (reshape_per_item(bound, image) for bound in problem.bounds)
    return xp.minimum(xp.maximum(image, lower), upper)


def compute_vertex(problem: Problem, dual: Array) -> Array:
    gradient = compute_gradient(compute_primal(problem, dual), problem.spacing)
    norm = compute_magnitude(gradient, isotropic=True)
    return problem.weight * gradient / get_namespace(dual).where(norm == 0, 1.0, norm)


def compute_gap_sums(problem: Problem, dual: Array, result: Array, gradient: Array) -> Array:
    """Return the sums of `Backend.dual_steps`, given the `gradient` of `result`."""
    xp = get_namespace(dual)
    penalty = problem.weight * xp.sum(compute_magnitude(gradient, problem.isotropic), axis=0)
    # Subtract per pixel: the difference of two totals would suffer cancellation.
    gap = penalty - xp.sum(xp.sum(gradient * dual, axis=0), axis=1, keepdims=True)
    squares = (result - problem.image) ** 2, result * result, xp.sum(dual * dual, axis=0)
    return xp.stack([sum_per_item(term) for term in (gap, penalty, *squares)])
