"""The error bound from the duality gap, and the stopping test. Distances are Euclidean norms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from tvarray.backend import Array, Step, get_namespace

#: Rounding error in one pixel's term of the gap or of the result, in machine epsilons.
ROUNDING_EPSILONS = 4
#: A gap has stalled if it stops decreasing within this factor of the gap due to rounding.
STALL_MARGIN = 2
#: The bound rarely decreases faster than ``steps**-MAX_CONVERGENCE_ORDER``, so checks are deferred
#: until that rate could meet the tolerance.
MAX_CONVERGENCE_ORDER = 2.0
#: A check is deferred by at most this many steps, or by a quarter of the steps so far if more.
MAX_DEFERRED_STEPS = 48


@dataclass(frozen=True)
class Certificate:
    """The terms of a bound on the distance from the result to the exact minimiser.

    Attributes
    ----------
    gap : the computed duality gap. The exact gap bounds the squared distance.
    gap_error : a bound on the rounding error in `gap`
    result_error : a bound on the distance from the result to ``image + div dual``, due to rounding
    change_norm : the distance from the image to the result
    result_norm : the norm of the result
    """

    gap: Array
    gap_error: Array
    result_error: Array
    change_norm: Array
    result_norm: Array

    @classmethod
    def from_sums(cls, sums: Array, epsilon: float, last_step: Step | None = None) -> Self:
        """Use the `sums` of `Backend.dual_steps`, computed with machine `epsilon`."""
        xp = get_namespace(sums)
        change_norm, result_norm, dual_norm = (xp.sqrt(sums[row, :]) for row in (2, 3, 4))
        relative_error = ROUNDING_EPSILONS * epsilon
        # A running mean retains each step's rounding error until its weight has decayed, so the
        # dual may lie this far outside the feasible set, or stagnate this far inside it.
        drift = epsilon / 2 / (1 + last_step.momentum) if last_step and last_step.averaged else 0
        gap_error = (relative_error + drift) * sums[1, :]
        result_error = relative_error * (result_norm + dual_norm)
        return cls(xp.abs(sums[0, :]), gap_error, result_error, change_norm, result_norm)

    @property
    def distance(self) -> Array:
        return get_namespace(self.gap).sqrt(self.gap + self.gap_error) + self.result_error


@dataclass(frozen=True)
class Tolerance:
    """Stop at ``‖u − exact‖ <= tol·‖image − u‖``, or after `max_iter` steps.

    Attributes
    ----------
    epsilon : the machine epsilon of the output dtype
    offset_norm : (items,) the norm of the offset that is added back to the result
    """

    tol: float
    max_iter: int
    epsilon: float = 0.0
    offset_norm: np.ndarray | float = 0.0

    def compute_floor(self, result_norm: np.ndarray) -> np.ndarray:
        """Bound the error from rounding a result to the output dtype."""
        return self.epsilon / 2 * (result_norm + self.offset_norm)


class StoppingTest:
    """Tests each item's certificate, and tracks the decrease of its gap since the last restart.

    A gap that stops decreasing has stalled if rounding explains it. For a schedule with no proven
    rate, it has stalled after `min_stall_steps` instead.

    Attributes
    ----------
    next_check : the earliest step at which each item could converge. An item ignores earlier
        checks, so its result does not depend on the other items of the batch.
    """

    def __init__(
        self,
        tolerance: Tolerance,
        compute_weight_norm: Callable[[], np.ndarray | float],
        item_count: int,
        min_stall_steps: int | None,
    ) -> None:
        self._tolerance, self._min_stall_steps = tolerance, min_stall_steps
        self._compute_weight_norm = compute_weight_norm
        self._min_gap, self._reference_gap = np.full((2, item_count), np.inf)
        self.next_check, self._reference_step = np.zeros((2, item_count))

    def check_certificate(
        self, certificate: Certificate, step: int, is_due: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the distance bounds at `step`, and the masks of converged and stalled items."""
        gap, distance = certificate.gap, certificate.distance
        floor = self._tolerance.compute_floor(certificate.result_norm)
        limit = np.maximum(
            self._tolerance.tol * (certificate.change_norm - floor) - floor, floor / 4
        )
        converged = (distance <= limit) | (gap + certificate.gap_error == 0)
        stalled = gap <= certificate.gap_error

        # Doubling the step count should more than halve the gap.
        np.minimum(self._min_gap, gap, out=self._min_gap, where=is_due)
        has_doubled = is_due & (step >= 2 * self._reference_step)
        is_slow = has_doubled & (self._min_gap > self._reference_gap / 2)
        if self._min_stall_steps is not None:
            stalled |= is_slow & (step >= self._min_stall_steps)
        elif is_slow.any():
            # In a flat image, rounding alone gives a gap of up to weight norm × result error.
            max_gap = STALL_MARGIN * self._compute_weight_norm() * certificate.result_error
            stalled |= is_slow & (gap <= max_gap)
        self._reference_step[has_doubled] = step
        self._reference_gap[has_doubled] = self._min_gap[has_doubled]

        excess = distance / (limit + 1e-300 * (1 + distance))
        earliest = step * excess ** (1 / MAX_CONVERGENCE_ORDER)
        latest = step + max(MAX_DEFERRED_STEPS, step / 4)
        np.minimum(earliest, latest, out=self.next_check, where=is_due)
        return distance + floor, converged, stalled & ~converged
