"""The dual iteration for TV denoising, stopped by the duality gap.

To minimise ``½‖u − f‖² + Σ w|∇u|``, the solver updates a dual field ``v`` with ``|v| <= w``, whose
primal is ``u(v) = clip(f + div v, bounds)``. For any feasible ``v``, ``‖u(v) − exact‖²`` is at most
the duality gap ``Σ (w|∇u| − ⟨∇u, v⟩)``. The solver starts with averaged steps (Zhu and Chan)::

    s ← project(s + σ ∇u(v))
    v ← v + θ (s − v)

These have no proven rate. If the gap stalls, it falls back to FISTA (Beck and Teboulle)::

    v ← project(s + ∇u(s) / L)
    s ← v + β (v − previous v)
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from tvarray.backend import Step, warn_at_caller
from tvarray.progress import Progress, ProgressCallback
from tvarray.tv.certificate import Certificate, StoppingTest, Tolerance
from tvarray.tv.step_schedules import generate_averaged_steps, generate_fista_steps

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
#: Averaged steps before a stall can be declared. After a warm start the gap rises at first.
MIN_STALL_STEPS = 256


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it met its tolerance."""


class DualStore(Protocol):
    """Holds and updates the dual fields of a batch, in memory or in tiles."""

    rank: int

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the working precision."""

    def schedule_checks(self, completed_steps: int, max_steps: int) -> Iterator[int]:
        """Yield the intervals between checks up to the next restart, at most `max_steps` in all."""

    def take_steps(self, steps: Sequence[Step], active: np.ndarray) -> np.ndarray:
        """Take `steps` on the `active` items, and return the sums of `Backend.dual_steps`."""

    def compute_weight_norm(self) -> np.ndarray | float:
        """Return an upper bound on the norm of each item's weight map."""

    def try_float64(self) -> bool:
        """Switch to float64. Return False if it is unavailable or already in use."""

    def reset_momentum(self, active: np.ndarray) -> None:
        """Restart the `active` items, from a better dual if the store can compute one."""


class SolverStatus(NamedTuple):
    """Per item: the bound on the distance to the minimiser, the steps, and the stopping reason."""

    distance: np.ndarray
    iterations: np.ndarray
    converged: np.ndarray
    stalled: np.ndarray


def solve_certified(
    store: DualStore,
    tolerance: Tolerance,
    active: np.ndarray,
    progress: ProgressCallback | None = None,
) -> SolverStatus:
    """Iterate on each `active` item of `store` until its gap meets `tolerance`."""
    item_count = len(active)
    distance, iterations = np.zeros(item_count), np.zeros(item_count, int)
    converged, stalled = np.zeros((2, item_count), bool)
    is_averaged = store.rank > 1  # In 1-D, FISTA is as fast.
    while True:
        schedule = generate_averaged_steps() if is_averaged else generate_fista_steps()
        completed_steps, position = int(iterations[active].max()), 0
        min_stall_steps = max(MIN_STALL_STEPS, 4 * completed_steps) if is_averaged else None
        test = StoppingTest(tolerance, store.compute_weight_norm, item_count, min_stall_steps)
        intervals = store.schedule_checks(completed_steps, tolerance.max_iter - completed_steps)
        for check_step, is_last in _accumulate_intervals(intervals):
            is_due = active & ((test.next_check <= check_step) | is_last)
            if not is_due.any():
                continue
            steps, position = tuple(islice(schedule, check_step - position)), check_step
            sums = np.where(active, store.take_steps(steps, active), 0)
            certificate = Certificate.from_sums(sums, store.epsilon, steps[-1] if steps else None)
            results = test.check_certificate(certificate, position, is_due)
            for destination, values in zip((distance, converged, stalled), results, strict=True):
                np.copyto(destination, values, where=is_due)
            iterations[active] += len(steps)
            active = active & ~(converged | stalled)
            if progress:
                progress(Progress(int(iterations.max()), None))
            if not active.any():
                break
        # Stalled averaged steps fall back to FISTA. Stalled FISTA steps restart in float64.
        if stalled.any() and (is_averaged or store.try_float64()):
            active, stalled = active | stalled, np.zeros_like(stalled)
            is_averaged = not is_averaged and store.rank > 1
        active = active & (iterations < tolerance.max_iter)
        if not active.any():
            break
        store.reset_momentum(active)
    at_floor = stalled & (store.epsilon == FLOAT64_EPSILON)  # No dtype gives a tighter bound.
    return SolverStatus(distance, iterations, converged | at_floor, stalled & ~at_floor)


def _accumulate_intervals(intervals: Iterator[int]) -> Iterator[tuple[int, bool]]:
    """Yield the step at the end of each interval, and whether that interval is the last."""
    return ((end, next_end < 0) for end, next_end in pairwise(chain(accumulate(intervals), [-1])))


def generate_check_intervals(step_count: int, min_interval: int) -> Iterator[int]:
    """Split `step_count` into intervals of `min_interval`, or up to 1/8 of the steps so far."""
    position = 0
    while position < step_count:
        doublings = max(0, (position // min_interval).bit_length() - 4)
        interval = min(min_interval * 2**doublings, step_count - position)
        position += interval
        yield interval


def warn_unless_converged(status: SolverStatus, tolerance: Tolerance) -> None:
    if failure_count := np.count_nonzero(~status.converged):
        cause = f"in max_iter={tolerance.max_iter} steps. Raise max_iter or tol"
        if status.stalled.any():
            cause = "in float32, and float64 is not available or does not fit in memory. Raise tol"
        images = f"{failure_count} of {status.converged.size} images"
        warn_at_caller(f"{images} did not reach tol={tolerance.tol:g} {cause}.", ConvergenceWarning)
