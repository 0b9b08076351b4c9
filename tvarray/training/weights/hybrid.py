"""The hybrid proximal conditional-gradient method of Bredies and Chenchene.

It minimises the mean of ``½‖f + div v‖² + α·TV(clean)`` over the duals ``|v| <= α`` and over
weights ``α`` that are linear in parameters ``A``. With ``u = f + div v``, an iteration is::

    c = TV(clean) − TV(u)                     the gradient with respect to α
    Ã = project(A − (∂α/∂A)ᵀ c / λ)           a proximal step, with the weights α̃
    ṽ = α̃ ∇u / |∇u|                           the conditional-gradient vertex
    (A, v) += θ ((Ã, ṽ) − (A, v))             with θ from an exact line search

In flat regions the vertex direction is arbitrary, and θ becomes very small. Each iteration
therefore also tries a longer parameter step followed by a few dual TV steps, and accepts it if the
objective is lower. This preserves the method's convergence rate.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

from tvarray.backend import Array, Backend, Problem, get_namespace, get_widest_float, to_host
from tvarray.tv.memory_store import run_fixed_steps

#: Pixels per patch that the paper's λ and residual assume.
REFERENCE_PATCH_SIZE = 256
DUAL_STEP_COUNT = 12


class Family(Protocol):
    """Weights that are linear in their parameters, which lie in a convex cone."""

    @property
    def origin(self) -> tuple[Array, Array]:
        """Zero parameters, and their weights."""

    def take_proximal_step(
        self, parameters: Array, weight_gradient: Array, damping: float
    ) -> tuple[Array, Array, Array]:
        """Take a projected gradient step, given the gradient with respect to the weights.

        Returns the parameters, their weights, and the parameters' term of the residual.
        """


class Iterate(NamedTuple):
    """The `objective` omits the constant ``½‖noisy‖²``."""

    parameters: Array
    objective: float
    residual: float


class _Point(NamedTuple):
    """Weights and duals, with the objective, its gradient and the mean duality gap."""

    weight: Array
    dual: Array
    weight_gradient: Array
    objective: float
    gap: float


def iterate_hybrid(
    backend: Backend,
    family: Family,
    clean: Array,
    noisy: Array,
    spacing: tuple[float, ...],
    damping: float,
) -> Iterator[Iterate]:
    """Yield iterates indefinitely, from zero. The noise sigma of `noisy` is `REFERENCE_SIGMA`."""
    patch_count, (parameters, weight) = math.prod(noisy.shape) / REFERENCE_PATCH_SIZE, family.origin
    dual = get_namespace(noisy).stack([get_namespace(noisy).zeros_like(noisy)] * len(spacing))
    dual, clean_tv, _ = backend.vertex_step(Problem(clean, weight, spacing), dual, 0.0)
    move_to_vertex = partial(_move_to_vertex, backend, clean_tv, patch_count)
    point, trial_step = move_to_vertex(Problem(noisy, weight, spacing), dual, 0.0, weight), 1.0
    del dual
    while True:
        target, target_weight, proximal_gain = family.take_proximal_step(
            parameters, point.weight_gradient, damping
        )
        vertex, direction = Problem(noisy, target_weight, spacing), target_weight - point.weight
        slope, curvature, proximal_gain = _sum_to_host(
            point.weight_gradient * direction,
            backend.vertex_curvature(vertex, point.dual),
            proximal_gain,
        )
        yield Iterate(parameters, point.objective, residual=point.gap + proximal_gain)

        # The objective is a parabola along the line to the vertex, so this is its exact minimum.
        descent, curvature = max(0.0, point.gap - slope), curvature / patch_count
        theta = descent / curvature if descent < curvature else 1.0
        guaranteed = point.objective - theta * (descent - theta * curvature / 2)

        trial = Problem(noisy, point.weight + trial_step * direction, spacing)
        trial_dual = run_fixed_steps(backend, trial, point.dual, DUAL_STEP_COUNT)[0].dual
        candidate = move_to_vertex(trial, trial_dual, 0.0, trial.weight)
        if candidate.objective < guaranteed:
            point, theta, trial_step = candidate, trial_step, min(1.0, 1.5 * trial_step)
        else:
            point = move_to_vertex(vertex, point.dual, theta, point.weight + theta * direction)
            trial_step = trial_step / 3
        del candidate, trial_dual  # Each holds a dual.
        parameters = parameters + theta * (target - parameters)


def _move_to_vertex(
    backend: Backend,
    clean_tv: Array,
    patch_count: float,
    problem: Problem,
    dual: Array,
    theta: float,
    weight: Array,
) -> _Point:
    """Move `dual` by `theta` towards the vertex of `problem`, and evaluate it with `weight`."""
    dual, tv, sums = backend.vertex_step(problem, dual, theta)
    penalty, clean_penalty, pairing, change = _sum_to_host(
        weight * tv, weight * clean_tv, sums[0, :], sums[1, :]
    )
    objective = (clean_penalty - pairing - change / 2) / patch_count
    gap = (penalty - pairing) / patch_count
    return _Point(weight, dual, (clean_tv - tv) / patch_count, objective, gap)


def _sum_to_host(*terms: Array) -> list[float]:
    """Sum each of `terms` in the device's widest float, with one transfer to the host."""
    xp, dtype = get_namespace(terms[0]), get_widest_float(terms[0])
    return list(to_host(xp.stack([xp.sum(term, dtype=dtype) for term in terms])).tolist())
