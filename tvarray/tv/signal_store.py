"""Warm restarts for 1-D problems, from a coarser grid and from the detected jumps.

One step propagates information by one sample, and a constant segment can be millions long.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvarray.backend import (
    Array,
    Backend,
    Problem,
    State,
    convert_like,
    convert_per_item,
    get_dtype_and_device,
    get_namespace,
)
from tvarray.tv.certificate import Tolerance
from tvarray.tv.memory_store import MemoryStore, get_epsilon
from tvarray.tv.solver import solve_certified

COARSENING_FACTOR = 4
#: Steps before the first restart. They suffice for a signal of up to this length.
MIN_RESTART_STEPS = 128


class SignalStore(MemoryStore):
    """Restarts first from the coarse solution (multigrid), and then from `_flatten_segments`."""

    def __init__(
        self, backend: Backend, problem: Problem, start: Array | None, tolerance: Tolerance
    ) -> None:
        super().__init__(backend, problem, start)
        self._tolerance = Tolerance(tolerance.tol, tolerance.max_iter)
        self._has_coarse_start = False

    def schedule_checks(self, completed_steps: int, max_steps: int) -> Iterator[int]:
        restart_steps = max(MIN_RESTART_STEPS, completed_steps // 2)
        return super().schedule_checks(completed_steps, min(max_steps, restart_steps))

    def reset_momentum(self, active: np.ndarray) -> None:
        if self._has_coarse_start:
            dual = _flatten_segments(self.problem, self.state)
        else:
            self.try_float64()  # Long constant segments need float64 on every grid level.
            coarse = create_store(
                self.backend, _downsample_problem(self.problem), None, self._tolerance
            )
            solve_certified(coarse, self._tolerance, active)
            dual = _upsample_dual(self.problem, convert_like(coarse.state.dual, self.problem.image))
            self._has_coarse_start = True
        xp, restarted = get_namespace(dual), self.backend.dual_state(self.problem, dual)
        mask = convert_per_item(active, self.problem.image, xp.bool)
        pairs = zip(restarted, self.state, strict=True)
        self.state = State(*(xp.where(mask, new, old) for new, old in pairs))


def create_store(
    backend: Backend, problem: Problem, start: Array | None, tolerance: Tolerance
) -> MemoryStore:
    if problem.image.ndim == 3 and problem.image.shape[2] > MIN_RESTART_STEPS:
        return SignalStore(backend, problem, start, tolerance)
    return MemoryStore(backend, problem, start)


def _downsample_problem(problem: Problem) -> Problem:
    """Restrict `problem` to signals that are constant on each block of samples."""
    xp, weight = get_namespace(problem.image), problem.weight
    if weight.shape[-1] > 1:  # An optimal jump lies at the smallest weight of its block.
        weight = xp.min(_split_blocks(weight), axis=-1)
    image = xp.mean(_split_blocks(problem.image), axis=-1)
    return replace(problem, image=image, weight=weight / COARSENING_FACTOR)


def _upsample_dual(problem: Problem, coarse_dual: Array) -> Array:
    """Return the dual of `problem` that has the same primal signal as `coarse_dual`."""
    xp, blocks = get_namespace(coarse_dual), _split_blocks(problem.image)
    (spacing,) = problem.spacing
    # The dual is zero at the last sample, so the roll also gives the boundary value at the first.
    previous = xp.roll(coarse_dual, 1, axis=-1)[..., None]
    to_block_mean = spacing * (xp.mean(blocks, axis=-1, keepdims=True) - blocks)
    increments = coarse_dual[..., None] - previous + to_block_mean
    dual = COARSENING_FACTOR * previous + xp.cumulative_sum(increments, axis=-1)
    return xp.reshape(dual, (*coarse_dual.shape[:-1], -1))[..., : problem.image.shape[-1]]


def _flatten_segments(problem: Problem, state: State) -> Array:
    """Return the dual whose signal is constant between the active constraints of `state`.

    If those are the jumps of the solution, the result is the exact dual solution.
    """
    xp = get_namespace(state.dual)
    (dual,), (spacing,) = xp.unstack(state.dual), problem.spacing
    item_count, channel_count, length = dual.shape
    threshold = (1 - 16 * get_epsilon(dual)) * problem.weight
    is_jump = xp.linalg.vector_norm(dual, axis=1, keepdims=True) >= threshold
    is_last = xp.arange(length, device=get_dtype_and_device(dual)["device"]) == length - 1
    is_end = xp.reshape(is_jump | is_last, (-1,))
    signal = problem.image + (dual - xp.roll(dual, 1, axis=-1)) / spacing
    samples = xp.reshape(xp.moveaxis(signal, 1, 0), (channel_count, -1))

    (edges,) = xp.nonzero(xp.concat([is_end[-1:], is_end]))
    totals = xp.take(xp.cumulative_sum(samples, axis=1, include_initial=True), edges, axis=1)
    means = xp.diff(totals, axis=1) / xp.astype(xp.diff(edges), samples.dtype)
    segment_indices = xp.cumulative_sum(xp.astype(is_end, edges.dtype), include_initial=True)[:-1]
    shift = xp.take(means, segment_indices, axis=1) - samples
    shift = xp.moveaxis(xp.reshape(shift, (channel_count, item_count, length)), 0, 1)
    return (dual + spacing * xp.cumulative_sum(shift, axis=-1))[None, ...]


def _split_blocks(signal: Array) -> Array:
    xp, pad_count = get_namespace(signal), -signal.shape[-1] % COARSENING_FACTOR
    padded = xp.concat([signal] + [signal[..., -1:]] * pad_count, axis=-1)
    return xp.reshape(padded, (*signal.shape[:-1], -1, COARSENING_FACTOR))
