"""The TV primitives on the GPU."""

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_torch_array

from tvarray.backend import Array, Problem, State, Step, get_dlpack_device_type
from tvarray_cupy.filter_layers import FilterLayerBackend
from tvarray_cupy.graphs import CapturedGraph, GraphCache
from tvarray_cupy.launcher import WARP, pack_axes, pack_steps
from tvarray_cupy.optional_path import OptionalPath
from tvarray_cupy.tiling import Tiling, plan_tiling

#: The tile kernels hold a pixel's channels in registers. With more, the portable code runs.
MAX_TILE_CHANNELS = 32
#: Values that each warp reduces in `extremes`.
EXTREMES_RUN_LENGTH = 4096


class CupyBackend(FilterLayerBackend):
    name = "cupy"
    fields_held = 4
    offloads = caches_weights = True
    batch_pixels = 2**22
    check_steps = 16  # A check costs a synchronisation and a pass over memory, as 8 steps do.

    def __init__(self, cupy: Any) -> None:
        super().__init__(cupy)
        self._graphs = GraphCache(cupy, self.repeated)
        self._graph_path = OptionalPath("A CUDA graph")

    @contextmanager
    def scope(self, array: Array) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().scope(array))
            if is_cuda := get_dlpack_device_type(array) == "cuda":
                stack.enter_context(self.cupy.cuda.Device(array.__dlpack_device__()[1]))
            if is_cuda and is_torch_array(array):
                stream = sys.modules["torch"].cuda.current_stream(array.device)
                handle = _StreamHandle(stream.cuda_stream)
                stack.enter_context(self.cupy.cuda.Stream.from_external(handle))
            yield

    def repeated(self, function: Callable[[Array], Sequence[Array]]) -> Callable[[Array], Array]:
        return CapturedGraph(self.cupy, function, self._graph_path)

    def replayed(
        self, key: Hashable, function: Callable[[Array], Sequence[Array]], array: Array
    ) -> Sequence[Array]:
        return self._graphs.run_function(key, function, array)

    def matmul(self, left: Array, right: Array) -> Array:
        """CuPy cannot call cuBLAS during graph capture."""
        if right.ndim == 1:
            return self.matmul(left, right[:, None])[..., 0]
        (rows, inner), columns = left.shape[-2:], right.shape[-1]
        result = self.allocate_like((*(left.shape[:-2] or right.shape[:-2]), rows, columns), left)
        strides = rows * inner * (left.ndim > 2), inner * columns * (right.ndim > 2)
        lanes = WARP if inner >= max(WARP, result.size / 128) else 1
        args = *map(self.to_contiguous, (left, right)), result, rows, inner, columns, *strides
        threads = lanes * result.size, 256
        self.launch_kernel("small.matmul", left, threads, *args, result.size, LANES=lanes)
        return result

    def sort(self, rows: Array) -> Array:
        """`cupy.sort` synchronises, which graph capture forbids."""
        result, length = self.allocate_like(rows.shape, rows), rows.shape[-1]
        lanes = WARP if length > 4 * WARP else 1
        args = self.to_contiguous(rows), result, length, rows.size
        self.launch_kernel("small.sort", rows, (lanes * rows.size, 256), *args, LANES=lanes)
        return result

    def asarray(self, array: Array) -> Array:
        if isinstance(array, np.ndarray | self.cupy.ndarray):
            return self.to_contiguous(self.cupy.asarray(array))
        if get_dlpack_device_type(array) == "cuda":
            return self.to_contiguous(self.cupy.from_dlpack(array))
        raise TypeError(
            "The cupy backend takes CuPy and NumPy arrays, and PyTorch or JAX ones on a GPU that "
            f"need no gradient, got {type(array).__name__}. Convert it, or leave backend= out."
        )

    def free_memory(self) -> float:
        pool, runtime = self.cupy.get_default_memory_pool(), self.cupy.cuda.runtime
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            device = runtime.getDevice()
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            if cached > runtime.memGetInfo()[0] / 2:  # CuPy cannot use PyTorch's cached blocks.
                torch.cuda.empty_cache()
        pool_headroom = (pool.get_limit() or math.inf) - pool.used_bytes()
        return float(min(runtime.memGetInfo()[0] + pool.free_bytes(), pool_headroom))

    def extremes(self, image: Array) -> Array:
        items, values = image.shape[0], self.cupy.ascontiguousarray(image)
        while True:  # Each launch reduces the partial extremes of the previous one.
            size = values.size // items
            partials = self.allocate_like((items, math.ceil(size / EXTREMES_RUN_LENGTH), 2), image)
            threads = partials.size // 2 * WARP, 256
            args = values, partials, items, size, EXTREMES_RUN_LENGTH
            self.launch_kernel("reductions.extremes", image, threads, *args)
            if size <= EXTREMES_RUN_LENGTH:
                return partials[:, 0, :].T
            values = partials

    def gradient(self, image: Array, spacing: Sequence[float]) -> Array:
        field = self.allocate_like((len(spacing), *image.shape), image)
        args = self.to_contiguous(image), field, image.size, pack_axes(image.shape[2:], spacing)
        self.launch_kernel("operators.gradient", image, (image.size, 256), *args, RANK=len(spacing))
        return field

    def divergence(self, field: Array, spacing: Sequence[float]) -> Array:
        image = self.allocate_like(field.shape[1:], field)
        args = self.to_contiguous(field), image, image.size, pack_axes(image.shape[2:], spacing)
        return self.launch_per_value("operators.divergence", image, *args, RANK=len(spacing))

    def project_ball(self, field: Array, radius: Array, isotropic: bool) -> Array:
        return self._project_dual(field, radius, isotropic, clear_edges=False)

    def dual_state(self, problem: Problem, start: Array | None) -> State:
        image, cupy = problem.image, self.cupy
        if start is None:
            shape = (len(problem.spacing), *image.shape)
            dual, ahead = cupy.zeros(shape, dtype=image.dtype), cupy.zeros(shape, dtype=image.dtype)
        else:
            dual = self._project_dual(start, problem.weight, problem.isotropic, clear_edges=True)
            ahead = cupy.asarray(dual, copy=True)
        return State(dual, ahead, cupy.zeros(image.shape, dtype=image.dtype))

    def dual_steps(
        self,
        problem: Problem,
        state: State,
        steps: Sequence[Step],
        active: np.ndarray | None = None,
    ) -> tuple[State, Array]:
        if not _supports_tiles(problem):
            return super().dual_steps(problem, state, steps, active)
        image, cupy = problem.image, self.cupy
        mask = None if active is None or active.all() else cupy.asarray(active)
        bounds = problem.bounds and cupy.stack(problem.bounds)
        inputs = self.to_aligned(image), self.to_aligned(problem.weight), bounds, mask
        flags = {"ISOTROPIC": problem.isotropic, "BOUNDED": bounds is not None}

        def launch_dual(tiling: Tiling, chunk: tuple[Step, ...], *arrays: Array) -> None:
            table = pack_steps(chunk, problem.step, tiling.steps, self.get_bit_width(image))
            args = *inputs, *arrays, tiling.geometry, len(chunk), table
            is_full = tiling.defines["STREAMED"] and len(chunk) == tiling.steps
            variant = {"MEASURE": not chunk, "AVERAGED": bool(chunk) and chunk[0].averaged}
            defines = tiling.defines | flags | variant
            self.launch_kernel("dual", image, tiling.threads, *args, **defines, FULL=is_full)

        *fields, result = map(self.to_aligned, state)
        tiling, buffers = self._plan_tiling(problem, is_stepping=True), fields
        if steps and not tiling.is_resident:  # Other blocks read the halos.
            make_buffer = cupy.empty_like if mask is None else partial(cupy.asarray, copy=True)
            buffers = list(map(make_buffer, fields))
        for start in range(0, len(steps), tiling.steps):
            chunk = tuple(steps[start : start + tiling.steps])
            launch_dual(tiling, chunk, *fields, *buffers, None, None)
            fields, buffers = buffers, fields

        tiling = self._plan_tiling(problem, is_stepping=False)
        partials = self.allocate_like((tiling.partial_count, 5, image.shape[0]), image)
        launch_dual(tiling, (), fields[0], None, None, None, result, partials)
        return State(fields[0], fields[1], result), self.sum_partials(partials)

    def vertex_curvature(self, problem: Problem, dual: Array) -> Array:
        if not self._is_resident(problem):
            return super().vertex_curvature(problem, dual)
        return self._launch_vertex(problem, self.to_aligned(dual), None, None)[0, :]

    def vertex_step(self, problem: Problem, dual: Array, fraction: float) -> tuple[Array, ...]:
        if not self._is_resident(problem):
            return super().vertex_step(problem, dual, fraction)
        (items, _, *grid), dual = problem.image.shape, self.to_aligned(dual)
        variation = self.allocate_like((items, 1, *grid), dual) if problem.mapped else None
        sums = self._launch_vertex(problem, dual, variation, fraction)
        if variation is None:
            variation = self.cupy.reshape(sums[2, :], (items, 1, *[1] * len(grid)))
        return dual, variation, sums[:2, :]

    def gradient_energy(self, image: Array, spacing: Sequence[float]) -> Array:
        items, channels, *grid = image.shape
        energy = self.allocate_like((items, 1, *grid), image)
        args = self.to_contiguous(image), energy, items, channels, pack_axes(grid, spacing)
        return self.launch_per_value("operators.energy", energy, *args, RANK=len(grid))

    def smooth(self, image: Array, axis: int, taps: Array) -> Array:
        smoothed = self.allocate_like(image.shape, image)
        line = pack_axes((image.shape[axis], math.prod(image.shape[axis + 1 :])), (1, 1))
        args = *map(self.to_contiguous, (image, taps)), smoothed, image.size, taps.size, line
        return self.launch_per_value("operators.smooth", smoothed, *args, RANK=2)

    def ramp_sum(self, energies: Array, slopes: Array, heights: Array) -> Array:
        items, features, *grid = energies.shape
        total = self.allocate_like((items, 1, *grid), energies)
        args = *map(self.to_contiguous, (energies, slopes, heights)), total, items, math.prod(grid)
        defines = {"FEATURES": features, "RAMPS": slopes.shape[0]}
        return self.launch_per_value("ramp_sum", total, *args, **defines)

    def _launch_vertex(
        self, problem: Problem, dual: Array, variation: Array | None, fraction: float | None
    ) -> Array:
        image, tiling = problem.image, self._plan_tiling(problem, is_stepping=False)
        is_step = fraction is not None
        partials = self.allocate_like(
            (tiling.partial_count, 3 if is_step else 1, image.shape[0]), image
        )
        inputs = self.to_aligned(image), self.to_aligned(problem.weight)
        args = *inputs, dual, variation, partials, tiling.geometry, float(fraction or 0)
        defines = tiling.defines | {"ISOTROPIC": True, "STEP": is_step}
        self.launch_kernel("vertex", image, tiling.threads, *args, **defines)
        return self.sum_partials(partials)

    def _project_dual(
        self, field: Array, radius: Array, isotropic: bool, clear_edges: bool
    ) -> Array:
        rank, items, channels, *grid = field.shape
        projected, pixels = self.allocate_like(field.shape, field), math.prod(radius.shape[1:])
        args = self.to_contiguous(field), self.to_contiguous(radius), projected, items, channels
        strides = pixels * (radius.shape[0] > 1), int(pixels > 1)
        rest = *strides, int(isotropic), int(clear_edges), pack_axes(grid, [1] * rank)
        threads = items * math.prod(grid), 256
        self.launch_kernel("operators.project", field, threads, *args, *rest, RANK=rank)
        return projected

    def _plan_tiling(self, problem: Problem, is_stepping: bool) -> Tiling:
        shapes = problem.image.shape, problem.weight.shape
        bit_width = self.get_bit_width(problem.image)
        return plan_tiling(*shapes, problem.spacing, bit_width, is_stepping, self.sm_count)

    def _is_resident(self, problem: Problem) -> bool:
        return _supports_tiles(problem) and self._plan_tiling(problem, False).is_resident


class _StreamHandle(NamedTuple):
    """Implements the CUDA stream protocol, which PyTorch's streams lack before version 2.10."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


def _supports_tiles(problem: Problem) -> bool:
    return len(problem.spacing) <= 3 and problem.image.shape[1] <= MAX_TILE_CHANNELS
