"""The primitives on NumPy arrays: allocation, and the partitioning of work among threads."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tvarray.backend import Array, Problem, State, Step, get_dlpack_device_type, get_free_memory
from tvarray_numpy import local_features, operators, threads, vertex
from tvarray_numpy.dual_sweep import SweepArrays
from tvarray_numpy.filtering import FilterBackend
from tvarray_numpy.grid import MAX_NDIM, Grid
from tvarray_numpy.memory import (
    allocate_aligned,
    allocate_fields,
    as_flat,
    as_readonly,
    as_writable,
    as_writable_fields,
    get_component_stride,
)
from tvarray_numpy.schedule import take_steps


class NumpyBackend(FilterBackend):
    """numba kernels on at most `threads` threads, by default one for each CPU of the process."""

    name = "numpy"
    fields_held = 2

    def asarray(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return np.ascontiguousarray(array)
        if get_dlpack_device_type(array) == "cpu":
            return np.ascontiguousarray(np.from_dlpack(array))
        raise TypeError(
            "The numpy backend takes NumPy arrays, and PyTorch or JAX CPU arrays that need no "
            f"gradient, got {type(array).__name__}. Convert the array, or omit backend=."
        )

    def free_memory(self) -> float:
        return get_free_memory()

    def gradient(self, image: Array, spacing: Sequence[float]) -> Array:
        if not _has_kernels(image):
            return super().gradient(image, spacing)
        field = allocate_aligned((len(spacing), *image.shape), image.dtype)
        return self._apply_operator(operators.compute_gradient, image, field, spacing)

    def divergence(self, field: Array, spacing: Sequence[float]) -> Array:
        if not _has_kernels(field[0]):
            return super().divergence(field, spacing)
        image = allocate_aligned(field.shape[1:], field.dtype)
        return self._apply_operator(operators.compute_divergence, field, image, spacing)

    def project_ball(self, field: Array, radius: Array, isotropic: bool) -> Array:
        if not _has_kernels(field[0]):
            return super().project_ball(field, radius, isotropic)
        projected = allocate_aligned(field.shape, field.dtype)
        return self._project_into(field, projected, radius, isotropic, clear_edges=False)

    def dual_state(self, problem: Problem, start: Array | None) -> State:
        image = problem.image
        if not _has_kernels(image):
            return super().dual_state(problem, start)
        dual, ahead = allocate_fields((len(problem.spacing), *image.shape), image.dtype)
        if start is not None:
            ahead[...] = self._project_into(
                start, dual, problem.weight, problem.isotropic, clear_edges=True
            )
        return State(dual, ahead, allocate_aligned(image.shape, image.dtype, zeroed=True))

    def dual_steps(
        self,
        problem: Problem,
        state: State,
        steps: Sequence[Step],
        active: np.ndarray | None = None,
    ) -> tuple[State, Array]:
        image = problem.image
        if not _has_kernels(image):
            return super().dual_steps(problem, state, steps, active)
        dual, ahead = as_writable_fields(state.dual, state.ahead)
        result = as_writable(state.result)
        bounds = np.empty((2, len(image)), image.dtype)
        bounds[0], bounds[1] = problem.bounds or (-math.inf, math.inf)
        outputs = dual[0].ravel(), ahead[0].ravel(), result.ravel()
        arrays = SweepArrays(as_flat(image), _flatten_weight(problem.weight), bounds, *outputs)
        items = np.arange(len(image)) if active is None else np.flatnonzero(active)
        grid = Grid.from_image(image, problem.spacing, join_rows=True)
        grid = grid._replace(component_stride=get_component_stride(dual))
        sums = np.zeros((5, len(image)))
        table = _make_step_table(tuple(steps), problem.step, image.dtype)
        sums[:, items] = take_steps(grid, arrays, items, problem.isotropic, table, self.threads)
        return State(dual, ahead, result), sums

    def vertex_curvature(self, problem: Problem, dual: Array) -> Array:
        if not _has_kernels(problem.image):
            return super().vertex_curvature(problem, dual)
        sums = np.empty(len(problem.image))
        self._run_per_item(vertex.compute_curvature, problem, 1 + len(dual), as_flat(dual), sums)
        return sums

    def vertex_step(self, problem: Problem, dual: Array, fraction: float) -> tuple[Array, ...]:
        if not _has_kernels(problem.image):
            return super().vertex_step(problem, dual, fraction)
        dual, item_count = as_writable(dual), len(problem.image)
        variation = np.empty((item_count, *problem.weight.shape[1:]), dual.dtype)
        sums = np.empty((2, item_count))
        arguments = dual.ravel(), dual.dtype.type(fraction), variation.reshape(item_count, -1), sums
        self._run_per_item(vertex.take_vertex_step, problem, 1, *arguments)
        return dual, variation, sums

    def gradient_energy(self, image: Array, spacing: Sequence[float]) -> Array:
        if not _has_kernels(image):
            return super().gradient_energy(image, spacing)
        energy = allocate_aligned((len(image), 1, *image.shape[2:]), image.dtype)
        return self._apply_operator(operators.compute_energy, image, energy, spacing)

    def smooth(self, image: Array, axis: int, taps: Array) -> Array:
        shape = -1, image.shape[axis], math.prod(image.shape[axis + 1 :])
        line_length = 0
        if shape[2] == 1:
            shape, line_length = (-1, 1, shape[1]), shape[1] + len(taps)
        smoothed = allocate_aligned(image.shape, image.dtype)
        arguments = as_readonly(image).reshape(shape), as_readonly(taps), smoothed.reshape(shape)
        extent = image.size // shape[2], image.size * len(taps) / 4
        buffers = [(taps.shape, np.dtype(np.intp)), ((line_length,), image.dtype)]
        self.run_ranges(local_features.smooth_axis, *extent, *arguments, buffers=buffers)
        return smoothed

    def ramp_sum(self, energies: Array, slopes: Array, heights: Array) -> Array:
        item_count, feature_count, *grid = energies.shape
        result = allocate_aligned((item_count, 1, *grid), energies.dtype)
        planes = as_readonly(energies).reshape(item_count, feature_count, -1)
        weights = as_readonly(slopes), as_readonly(heights)
        arguments = planes, (0,) * feature_count, *weights, result.ravel()
        work = result.size * len(slopes) / 2
        self.run_ranges(local_features.sum_ramps, result.size, work, *arguments)
        return result

    def _run_per_item(self, kernel: Any, problem: Problem, plane_count: int, *args: Any) -> None:
        """Run `kernel` with a buffer of `plane_count` times the size of an item."""
        image = problem.image
        grid = Grid.from_image(image, problem.spacing, join_rows=True)
        arguments = grid, as_flat(image), _flatten_weight(problem.weight), *args
        buffers = [((plane_count, grid.size), image.dtype)]
        self.run_ranges(kernel, len(image), 4 * image.size, *arguments, buffers=buffers)

    def _project_into(
        self, field: Array, projected: Array, radius: Array, isotropic: bool, clear_edges: bool
    ) -> Array:
        target = projected[0].ravel(), get_component_stride(projected)
        arrays = as_flat(field), *target, _flatten_weight(radius)
        kernel, spacing = operators.project_field, [1.0] * len(field)
        self._run_per_pixel(kernel, field[0], spacing, *arrays, isotropic, clear_edges)
        return projected

    def _apply_operator(
        self, kernel: Any, source: Array, out: Array, spacing: Sequence[float]
    ) -> Array:
        image = source[0] if source.ndim > out.ndim else source
        self._run_per_pixel(kernel, image, spacing, as_flat(source), out.ravel())
        return out

    def _run_per_pixel(
        self, kernel: Any, image: Array, spacing: Sequence[float], *args: Any
    ) -> None:
        """Run `kernel` over `image`, split among threads by item or else along the first axis."""
        grid, axis = Grid.from_image(image, spacing), MAX_NDIM - len(spacing)
        origin, work = (0,) * MAX_NDIM, image.size * len(spacing)
        if len(image) >= self.threads:
            ranges = threads.split_range(len(image), work, self.threads)
            tasks = [(items, origin, grid.shape) for items in ranges]
        else:
            tasks = []
            for start, stop in threads.split_range(grid.shape[axis], work, self.threads):
                box = _replace_axis(origin, axis, start), _replace_axis(grid.shape, axis, stop)
                tasks.append(((0, len(image)), *box))
        threads.run_tasks(kernel, [(*task, grid, *args) for task in tasks])


def _has_kernels(image: Array) -> bool:
    return bool(image.ndim - 2 <= MAX_NDIM)


@lru_cache(maxsize=64)
def _make_step_table(steps: tuple[Step, ...], base_step: float, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.reshape(steps, (-1, 2)) * (base_step, 1), dtype)


def _flatten_weight(weight: Array) -> Array:
    return as_flat(weight).reshape(len(weight), -1)


def _replace_axis(box: Any, axis: int, value: int) -> Any:
    return (*box[:axis], value, *box[axis + 1 :])
