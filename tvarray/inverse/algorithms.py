"""FISTA, ADMM and half-quadratic splitting as generators, and the loop that runs them."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from tvarray.backend import Array, Problem, convert_per_item, get_namespace, to_host, warn_at_caller
from tvarray.inverse.data_term import DataTerm
from tvarray.inverse.operators.base import Operator, Prox
from tvarray.inverse.priors import AnscombeTransform, clip_to_bounds
from tvarray.progress import Progress, ProgressCallback
from tvarray.tv.solver import ConvergenceWarning
from tvarray.tv.step_schedules import generate_fista_momentum

#: Yields an iterate, and reference points that equal it at convergence.
Iterates: TypeAlias = Iterator[tuple[Array, list[Array]]]

RELAXATION = 1.6
#: Half-quadratic splitting (HQS) has no multiplier to correct an inexact data prox. ADMM uses 1.
HQS_ACCURACY = 6
#: Floor on the standard deviation that normalises a change, relative to the data's.
MIN_RELATIVE_STD = 0.01
#: Steps between convergence checks. A check makes several passes and synchronises a GPU.
CHECK_INTERVAL = 2


class Restoration(NamedTuple):
    """A packed `image` in input units, and the `unknowns` with their margins in solver units."""

    image: Array
    unknowns: Array
    iteration_count: int


def iterate_fista(data: DataTerm, prior: Prox, start: Array, step_size: Array) -> Iterates:
    """FISTA with per-problem gradient restart. `prior` is the prox for `step_size`."""
    image = extrapolated = start
    betas, steps_since_restart = [], np.array(-1)
    for beta in generate_fista_momentum():
        descended = extrapolated - step_size * data.compute_gradient(extrapolated)
        previous, image = image, prior(descended)
        # `previous` alone would signal convergence at a turning point of the momentum.
        yield image, [previous, extrapolated]
        update = image - previous
        needs_restart = to_host(data.operator.sum_per_problem((extrapolated - image) * update)) > 0
        betas.append(beta)
        steps_since_restart = np.where(needs_restart, 0, steps_since_restart + 1)
        momentum = np.array([betas[k] for k in steps_since_restart])
        extrapolated = image + convert_per_item(momentum, update) * update


def iterate_admm(data: DataTerm, prior: Prox, start: Array, penalty: Array) -> Iterates:
    """Over-relaxed ADMM. `prior` is the prox for the step size ``1 / penalty``."""
    image, target, data_prox = start, start, data.build_prox(penalty, start)
    while True:
        # The scaled multiplier is ``target − image``.
        fitted = data_prox(2 * image - target)
        target = target + RELAXATION * (fitted - image)
        previous, image = image, prior(target)
        yield image, [previous, fitted]


def iterate_hqs(
    data: DataTerm,
    stages: Iterable[tuple[Prox, Array]],
    problem: Problem,
    anscombe: AnscombeTransform | None,
    momentum: float,
) -> Iterates:
    """Half-quadratic splitting from ``problem.image``, within ``problem.bounds``.

    `stages` yields each step's (prior, penalty). With `anscombe`, the prior acts in the transformed
    domain and the data step is a Gauss–Newton step.
    """
    image = previous = fitted = problem.image
    for step, (prior, penalty) in enumerate(stages):
        centre = image
        if momentum and step > 1:
            centre = clip_to_bounds(problem, image + momentum * (image - previous))
        if anscombe is None:
            fitted = _apply_data_prox(data, penalty, centre, start=fitted)
            denoised = prior(fitted)
        else:
            slope = anscombe.compute_inverse_slope(centre)
            fitted = _apply_data_prox(data, penalty, centre, start=centre, scale=slope)
            # Transform increases exactly and decreases by the tangent; the converse overshoots.
            upper = get_namespace(fitted).maximum(fitted, centre)
            denoised = anscombe.inverse(prior(anscombe.forward(upper) + (fitted - upper) / slope))
        previous, image = image, clip_to_bounds(problem, denoised)
        yield image, [previous]


def _apply_data_prox(
    data: DataTerm, penalty: Array, centre: Array, start: Array, scale: Array = None
) -> Array:
    return data.with_variance_at(centre).build_prox(penalty, start, HQS_ACCURACY, scale)(centre)


def run_iterations(
    operator: Operator,
    iterates: Iterates,
    tol: float | None,
    max_iter: int,
    progress: ProgressCallback | None,
) -> tuple[Array, int]:
    """Return each problem's first iterate with a relative change <= `tol`, and the step count."""
    result, pending = None, np.array([True])
    for step, (image, references) in enumerate(islice(iterates, max_iter), start=1):
        needs_check = step == max_iter or (tol is not None and step % CHECK_INTERVAL == 0)
        if needs_check or progress:
            changes = _compute_changes(operator, image, references) * pending
        if progress:
            figures = {"change": float(changes.max())}
            progress(Progress(step, max_iter if tol is None else None, figures))
        if needs_check and tol is not None and (converged := pending & (changes <= tol)).any():
            result, pending = update_pending(result, image, pending), pending & ~converged
            if not pending.any():
                return result, step
    if tol is not None:
        warn_at_caller(
            f"The relative change per step is {changes.max():.2g} after max_iter={max_iter} "
            f"steps, above tol={tol:g}. Increase max_iter or tol.",
            ConvergenceWarning,
        )
    return update_pending(result, image, pending), step


def _compute_changes(operator: Operator, image: Array, references: list[Array]) -> np.ndarray:
    """Return each problem's largest RMS distance to `references`, over its standard deviation."""
    xp, crop = get_namespace(image), operator.crop_margins
    terms = [image, image**2, *((crop(image) - crop(other)) ** 2 for other in references)]
    sums = to_host(xp.stack([operator.sum_per_problem(term) for term in terms])).astype(float)
    if not np.isfinite(sums).all():
        raise ValueError(
            "The iteration overflowed. Check that operator is linear and its adjoint is correct."
        )
    total, energy, change = sums[0], sums[1], sums[2:].max(axis=0)
    size = math.prod(image.shape) / len(total)
    # For a constant iterate, normalise by its magnitude or the data's standard deviation (1).
    floor = np.maximum(1e-6 * energy, MIN_RELATIVE_STD**2 * size)
    variation = np.max([energy - total**2 / size, floor, change], axis=0)
    return np.asarray(np.sqrt(change / variation))


def update_pending(result: Array, image: Array, pending: np.ndarray) -> Array:
    """Return `image` for the `pending` problems, and `result` for the others."""
    if pending.all():
        return image
    return get_namespace(image).where(convert_per_item(pending, image) > 0, image, result)
