"""Accelerated Richardson–Lucy with a background, and a penalty that a network updates.

A stage fixes the noise precision ``W``, a metric ``m`` and a quadratic penalty ``R``, and takes a
few heavy-ball steps along

    m / (Hᵀ W H m + m·diag R) · (Hᵀ W (y − H x) − ∇R(x)).

The factor inverts a diagonal majoriser of the Hessian for any positive ``m``, so no line search is
needed. For photon noise, ``m = x`` and no penalty, this is the step of Richardson–Lucy.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from tvarray.arrays.elementwise import map_elements
from tvarray.arrays.resampling import average_cells, interpolate_cells
from tvarray.backend import Array, Backend, convert_like, get_namespace
from tvarray.inverse.penalty import FitState, Penalty, predict_penalty
from tvarray.inverse.penalty_network import PenaltyNetwork, build_context
from tvarray.noise.flux_correction import distribute_residual

#: Gaussian width in cells over which flux is conserved.
FLUX_WIDTH = 4
#: Limit on the relative correction, which is only noise where the image is at its lower bound.
MAX_FLUX_CHANGE = 0.3


@dataclass(frozen=True)
class BlurredData:
    """Independent problems, whose arrays have the shape (problems, 1, *domain).

    Attributes
    ----------
    known : 1 where `measured` is a measurement, and 0 elsewhere
    compute_variance : the positive noise variance, given the blurred image, both per cell
    psf_statistics : (problems, statistics), from `compute_psf_statistics`
    clip : projects an image onto the user's bounds
    """

    measured: Array
    known: Array
    blur: Callable[[Array], Array]
    adjoint: Callable[[Array], Array]
    compute_variance: Callable[[Array], Array]
    psf_statistics: np.ndarray
    clip: Callable[[Array], Array]


def iterate_stages(
    backend: Backend, network: PenaltyNetwork, data: BlurredData, image: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield the image and its lower bound after each stage. The host never reads an array."""
    xp, stage_count = get_namespace(image), len(network.steps)
    contexts = convert_like(build_context(data.psf_statistics, stage_count), image)
    statistics = convert_like(data.psf_statistics.T[..., *[None] * (image.ndim - 1)], image)
    coverage, update = average_cells(data.known), xp.zeros_like(image)
    for stage in (min(index, stage_count - 1) for index in count()):
        blurred = data.blur(image)
        variance, residual = data.compute_variance(average_cells(blurred)), data.measured - blurred
        precision = data.known / interpolate_cells(backend, variance, image.shape[2:])
        weighted = precision * residual
        misfit = average_cells(weighted * residual)
        fit = FitState(image, update, data.adjoint(weighted), precision, variance, coverage, misfit)
        del blurred, residual, weighted
        penalty = predict_penalty(backend, network, contexts[stage, ...], statistics, fit)
        penalty = penalty._replace(lower=data.clip(penalty.lower))
        image, update = _run_stage(backend, data, fit, penalty, network.steps[stage])
        lower = penalty.lower
        del fit, penalty, precision
        yield image, lower


def _run_stage(
    backend: Backend, data: BlurredData, fit: FitState, penalty: Penalty, steps: Iterable[Array]
) -> tuple[Array, Array]:
    """Return the image and its last update. `steps` holds each step size and momentum."""
    image, update, gradient, precision = fit[:4]
    xp, spacing = get_namespace(image), (1.0,) * (image.ndim - 2)
    evaluate, (edge_weights, weight, force, lower, metric) = partial(map_elements, backend), penalty
    degree = sum(w + xp.roll(w, 1, axis=2 + a) for a, w in enumerate(xp.unstack(edge_weights)))
    curvature = data.adjoint(precision * data.blur(metric))
    scale = evaluate(_invert_majoriser, metric, curvature, weight, degree)
    del degree, curvature
    for index, (step_size, momentum) in enumerate(steps):
        if index:
            residual = evaluate(_weight_residual, data.measured, data.blur(image), precision)
            gradient = data.adjoint(residual)
        flow = evaluate(xp.multiply, edge_weights, backend.gradient(image, spacing))
        forces = gradient, backend.divergence(flow, spacing), force
        del flow
        take_step = partial(_compute_update, step_size, momentum)
        update = evaluate(take_step, image, update, lower, scale, weight, *forces)
        image = evaluate(xp.add, image, update)
    return image, update


def _invert_majoriser(metric: Array, curvature: Array, weight: Array, degree: Array) -> Array:
    return metric / (abs(curvature) + metric * (weight + 2 * degree))


def _weight_residual(measured: Array, blurred: Array, precision: Array) -> Array:
    return (measured - blurred) * precision


def _compute_update(step_size: float, momentum: float, *arrays: Array) -> Array:
    image, update, lower, scale, weight, gradient, diffusion, force = arrays
    descent = (gradient + diffusion + force - weight * image) * scale
    return get_namespace(image).maximum(step_size * descent + momentum * update, lower - image)


def correct_flux(backend: Backend, data: BlurredData, image: Array, lower: Array) -> Array:
    """Add the local mean of the residual to `image`, in proportion to its height above `lower`."""
    residual, height = average_cells(data.known * (data.measured - data.blur(image))), image - lower
    weights = average_cells((data.known + 1e-3) * abs(height)) + 1e-12
    correction = distribute_residual(backend, residual, weights, [FLUX_WIDTH] * (image.ndim - 2))
    factor = get_namespace(image).clip(correction / weights, -MAX_FLUX_CHANGE, MAX_FLUX_CHANGE)
    return image + height * interpolate_cells(backend, factor, image.shape[2:])
