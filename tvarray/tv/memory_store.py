"""The dual fields of a batch that fits in one backend's memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice

import numpy as np

from tvarray.backend import (
    Array,
    Backend,
    Problem,
    State,
    Step,
    get_namespace,
    get_widest_float,
    to_host,
)
from tvarray.inputs import PackedSize, can_allocate
from tvarray.tv.solver import generate_check_intervals
from tvarray.tv.step_schedules import generate_averaged_steps, generate_fista_steps

#: `run_fixed_steps` then switches to FISTA, which accumulates less rounding error.
MAX_AVERAGED_STEPS = 512
#: The values that a CPU kernel holds per thread, whatever the size of the image.
BUFFER_LENGTH = 5000


class MemoryStore:
    """The in-memory `DualStore`. The dual starts at `start`, or at zero."""

    def __init__(self, backend: Backend, problem: Problem, start: Array | None = None) -> None:
        self.backend, self.problem, self._is_warm_start = backend, problem, start is not None
        self.state, self.rank = backend.dual_state(problem, start), len(problem.spacing)

    @property
    def epsilon(self) -> float:
        return get_epsilon(self.problem.image)

    def schedule_checks(self, completed_steps: int, max_steps: int) -> Iterator[int]:
        if completed_steps == 0 and self._is_warm_start:
            yield 0
        first_interval = min(max_steps, 2 * self.backend.check_steps)
        yield first_interval
        yield from generate_check_intervals(max_steps - first_interval, self.backend.check_steps)

    def take_steps(self, steps: Sequence[Step], active: np.ndarray) -> np.ndarray:
        self.state, sums = self.backend.dual_steps(self.problem, self.state, steps, active)
        return to_host(sums).astype(float)

    def compute_weight_norm(self) -> np.ndarray:
        weight, pixel_count = self.problem.weight, math.prod(self.problem.image.shape[2:])
        xp, axes = get_namespace(weight), tuple(range(1, weight.ndim))
        mean_square_bound = to_host(xp.mean(weight, axis=axes) * xp.max(weight, axis=axes))
        return np.sqrt(mean_square_bound.astype(float) * pixel_count)

    def try_float64(self) -> bool:
        image, (dual, _, result) = self.problem.image, self.state
        byte_count = estimate_solver_bytes(PackedSize(tuple(image.shape), 8, self.backend))
        if image.dtype == get_widest_float(image) or not can_allocate(byte_count, self.backend):
            return False
        xp, self.problem = get_namespace(image), to_float64(self.problem)
        dual, result = (xp.astype(array, xp.float64) for array in (dual, result))
        self.state = self.backend.dual_state(self.problem, dual)._replace(result=result)
        return True

    def reset_momentum(self, active: np.ndarray) -> None:
        self.state = _clear_momentum(self.state)


def estimate_solver_bytes(size: PackedSize) -> int:
    """Return the solver's peak memory: its vector fields, the image, the result and buffers."""
    plane_count = size.backend.fields_held * (len(size.shape) - 2) + 2
    return size.nbytes * plane_count + size.itemsize * BUFFER_LENGTH * size.backend.threads


def run_fixed_steps(
    backend: Backend, problem: Problem, start: Array | None, step_count: int
) -> tuple[State, Array]:
    """Take exactly `step_count` steps, without copying any value from the device."""
    averaged_steps = _get_averaged_steps(min(step_count, MAX_AVERAGED_STEPS))
    state = backend.dual_state(problem, start)
    state, sums = backend.dual_steps(problem, state, averaged_steps)
    if step_count <= MAX_AVERAGED_STEPS:
        return state, sums
    fista_steps = list(islice(generate_fista_steps(), step_count - MAX_AVERAGED_STEPS))
    return backend.dual_steps(problem, _clear_momentum(state), fista_steps)


def get_last_averaged_step(step_count: int) -> Step | None:
    """Return the last step of `run_fixed_steps` if it is an averaged step, and otherwise None."""
    return _get_averaged_steps(step_count)[-1] if 0 < step_count <= MAX_AVERAGED_STEPS else None


def get_epsilon(array: Array) -> float:
    return float(get_namespace(array).finfo(array.dtype).eps)


def to_float64(problem: Problem) -> Problem:
    xp = get_namespace(problem.image)
    arrays = problem.image, problem.weight, *(problem.bounds or ())
    image, weight, *bounds = (xp.astype(array, xp.float64) for array in arrays)
    return replace(problem, image=image, weight=weight, bounds=tuple(bounds) or None)


def _clear_momentum(state: State) -> State:
    return state._replace(ahead=1.0 * state.dual)


@lru_cache(maxsize=16)
def _get_averaged_steps(step_count: int) -> tuple[Step, ...]:
    return tuple(islice(generate_averaged_steps(), step_count))
