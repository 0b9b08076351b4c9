"""The filter network's primitives on the GPU."""

import math
from functools import lru_cache
from typing import Any

from tvarray.backend import Array, Gate, Layer, LayerParams, LayerState, get_dual_shape
from tvarray_cupy.launcher import BLOCK, WARP, KernelLauncher
from tvarray_cupy.optional_path import OptionalPath

BLOCK_WARPS = BLOCK // WARP
#: Limits on a thread's registers for windows or sums, and on a block's static shared memory.
MAX_REGISTERS, MAX_SHARED_BYTES = 212, 48 * 1024
#: Per thread: accumulator registers in `filter_gradient.cu`, and pixels in `layer_gradient.cu`.
ACCUMULATOR_REGISTERS, GRADIENT_DEPTH = 100, 4
#: The number of warps that saturates an SM.
SATURATING_WARPS = 8
#: A layer with fewer filters is memory-bound, so tensor cores do not speed it up.
MIN_TENSOR_FILTERS = 16


class FilterLayerBackend(KernelLauncher):
    def __init__(self, cupy: Any) -> None:
        super().__init__(cupy)
        self._tensor_path = OptionalPath("The tensor core kernel")

    def layer_planes(self, state: int, window: int) -> int:
        return state

    def analyse(self, image: Array, bank: Array, onto: Array | None = None) -> Array:
        dual = self.allocate_like(get_dual_shape(image, bank), image)
        params = LayerParams(analysis=bank, synthesis=None, threshold=None)
        self._launch_stages(LayerState(image, ahead=onto), params, LayerState(None, dual=dual))
        return dual

    def synthesise(self, dual: Array, bank: Array, onto: Array | None = None) -> Array:
        params = LayerParams(analysis=None, synthesis=bank, threshold=None)
        return self._launch_stages(LayerState(None, ahead=dual), params, LayerState(onto))

    def layer(
        self,
        image: Array,
        bank: Array,
        dual: Array | None,
        threshold: Array,
        gate: Gate | None,
        keep: bool,
    ) -> Layer:
        activity, spread, gather = gate or (None,) * 3
        params = LayerParams(bank, None, threshold, spread, gather)
        state = self._run_layer(LayerState(image, activity, ahead=dual), params, None, keep)
        return Layer(state.dual, state.activity, state.preactivation)

    def advance(
        self, state: LayerState, params: LayerParams, onto: Array | None, keep: bool
    ) -> LayerState:
        if params.momentum is not None:
            return super().advance(state, params, onto, keep)
        bit_width = self.get_bit_width(state.image)
        can_use_tensor_cores = self.has_fast_tensor_cores and not self._tensor_path.has_failed
        if not keep and bit_width == 32 and can_use_tensor_cores:
            gates = 0 if params.blur is None else params.blur.shape[0]
            defines = _plan_tensor_layer(*params.analysis.shape[:3], gates)
            if defines and (after := self._try_tensor_layer(state, params, onto, defines)):
                return after
        if 2 * math.prod(params.analysis.shape[1:]) * bit_width // 32 <= MAX_REGISTERS:
            return self._run_layer(state, params, onto, keep)
        # The two windows exceed a thread's registers, so the synthesis is a second launch.
        after = self._run_layer(state, params._replace(synthesis=None), None, keep)
        return after._replace(image=self.synthesise(after.dual, params.synthesis, onto))

    def overlap(self, slabs: Array, items: int, onto: Array | None = None) -> Array:
        result, half = self.allocate_like(slabs.shape, slabs), math.prod(slabs.shape[1:]) // 2
        args = *map(self.to_contiguous, (slabs, onto)), result, slabs.shape[0] // items, half
        return self.launch_per_value("operators.overlap", result, *args, result.size, RANK=1)

    def frame(self, planes: Array) -> Array:
        *stack, rows, columns = planes.shape
        framed = self.cupy.zeros((*stack, rows + 2, columns + 2), dtype=planes.dtype)
        framed[..., 1:-1, 1:-1] = planes
        return framed

    def combine(self, a: float, first: Array, b: float, second: Array) -> Array:
        result = self.allocate_like(first.shape, first)
        args = float(a), self.to_contiguous(first), float(b), self.to_contiguous(second), result
        return self.launch_per_value("operators.combine", result, *args, result.size, RANK=1)

    def filter_gradient(self, image: Array, dual: Array) -> Array:
        (items, filters, rows, columns), channels = dual.shape, image.shape[1]
        size = image.shape[2] - rows + 1
        max_group = ACCUMULATOR_REGISTERS * 32 // (size**2 * self.get_bit_width(dual))
        group = max(1, min(4, filters, max_group))
        warps_per_strip = math.ceil(filters / group) * channels
        strips_x = items * math.ceil(columns / WARP)
        rows_per_warp = warps_per_strip * strips_x * rows // (SATURATING_WARPS * self.sm_count)
        strip_height = 8 * max(1, min(8, rows_per_warp // 8))
        strip_count = strips_x * math.ceil(rows / strip_height)
        partials = self.allocate_like((strip_count, filters, channels, size, size), dual)
        sizes = items, filters, channels, rows, columns, strip_height
        args = *map(self.to_contiguous, (image, dual)), partials, *sizes
        threads = strip_count * warps_per_strip * WARP, BLOCK
        self.launch_kernel("filter_gradient", dual, threads, *args, SIZE=size, GROUP=group)
        return self.sum_partials(partials)

    def layer_gradient(
        self,
        z: Array,
        threshold: Array,
        gate: Gate | None,
        grad_dual: Array,
        grad_activity: Array | None,
    ) -> tuple[Array, Array, Gate | None]:
        items, filters, rows, columns = z.shape
        activity, spread, gather = gate or (None,) * 3
        gates = gate.activity.shape[1] if gate else 0
        run_count = items * math.ceil(rows * columns / (WARP * GRADIENT_DEPTH))
        grad_z = self.to_contiguous(grad_dual)
        grad_before = gate and self.allocate_like(gate.activity.shape, z)
        partials = self.allocate_like((run_count, filters, 1 + 2 * gates), z)
        inputs = map(self.to_contiguous, (z, threshold, spread, gather, activity, grad_activity))
        args = *inputs, grad_z, grad_before, partials, items, filters, rows * columns
        threads = run_count * WARP, BLOCK
        self.launch_kernel("layer_gradient", z, threads, *args, GATES=gates, DEPTH=GRADIENT_DEPTH)
        sums = self.sum_partials(partials)
        return (grad_z, sums[:, 0], gate and Gate(grad_before, sums[:, 1::2], sums[:, 2::2].T))

    def _try_tensor_layer(
        self, state: LayerState, params: LayerParams, onto: Array | None, defines: dict[str, int]
    ) -> LayerState | None:
        """Return None, with `state` unchanged, if the kernel fails to compile or to launch."""
        image, ahead = state.image, self.to_contiguous(state.ahead)
        shape = get_dual_shape(image, params.analysis)
        dual = self.allocate_like(shape, image) if ahead is None else ahead
        activity = self.allocate_like(state.activity.shape, image)
        patches = self._allocate_patches(dual, defines)
        inputs = map(self.to_contiguous, (image, ahead, state.activity, *params[:6]))
        args = *inputs, dual, activity, patches, patches.shape[0], *dual.shape[2:]
        threads = min(patches.shape[0], self.sm_count * defines["MIN_BLOCKS"]) * BLOCK, BLOCK
        try:
            self.launch_kernel("tensor_layer", dual, threads, *args, **defines)
        except Exception as error:  # CuPy's exceptions have no narrower common base.
            if self.cupy.cuda.get_current_stream().is_capturing():
                raise  # The capture may be the cause. `CapturedGraph` retries without it.
            self._tensor_path.record_failure(error)
            return None
        return LayerState(self._add_patches(patches, onto, dual, defines), activity, dual, dual)

    def _run_layer(
        self, state: LayerState, params: LayerParams, onto: Array | None, keep: bool
    ) -> LayerState:
        image, ahead = state.image, self.to_contiguous(state.ahead)
        is_gated = state.activity is not None
        shape = get_dual_shape(image, params.analysis)
        dual = self.allocate_like(shape, image) if keep or ahead is None else ahead
        activity = self.allocate_like(state.activity.shape, image) if is_gated else None
        blurred = self.allocate_like(state.activity.shape, image) if is_gated and keep else None
        z = self.allocate_like(shape, image) if keep else None
        after = LayerState(onto, activity, dual, dual, blurred, z)
        return after._replace(image=self._launch_stages(state._replace(ahead=ahead), params, after))

    def _launch_stages(
        self, before: LayerState, params: LayerParams, after: LayerState
    ) -> Array | None:
        """Run each stage that has weights, writing to `after`. Return `after.image` + synthesis."""
        has_analysis, has_synthesis = params.analysis is not None, params.synthesis is not None
        dual = after.dual if has_analysis else before.ahead
        bank = params.analysis if has_analysis else params.synthesis
        (items, filters, rows, columns), (_, channels, _, size) = dual.shape, bank.shape
        gates = 0 if before.activity is None else before.activity.shape[1]
        sm_count, bank_count = self.sm_count, has_analysis + has_synthesis
        is_saturated = items * rows * columns >= 4 * WARP * SATURATING_WARPS * sm_count
        words = self.get_bit_width(dual) // 32
        defines = _plan_layer(filters, channels, size, gates, bank_count, words, is_saturated)
        tile_count = _count_tiles(dual, defines)
        patches = self._allocate_patches(dual, defines) if has_synthesis else None

        inputs = map(self.to_contiguous, (before.image, before.ahead, before.activity, *params[:6]))
        outputs = after.dual, after.activity, after.preactivation, after.blurred, patches
        stages = {"ANALYSE": has_analysis, "SYNTHESISE": has_synthesis}
        stages |= {"KEEP": after.preactivation is not None}
        stages |= {"CLIP": params.threshold is not None, "BLUR": params.blur is not None}
        threads = min(tile_count, sm_count * defines["MIN_BLOCKS"]) * BLOCK, BLOCK
        args = *inputs, *outputs, tile_count, filters, rows, columns
        self.launch_kernel("layer", dual, threads, *args, **defines, **stages)
        return self._add_patches(patches, after.image, dual, defines) if has_synthesis else None

    def _allocate_patches(self, dual: Array, defines: dict[str, int]) -> Array:
        tile_height, margin = BLOCK_WARPS * defines["ROWS"], defines["SIZE"] - 1
        patch_shape = defines["CHANNELS"], tile_height + margin, WARP + margin
        return self.allocate_like((_count_tiles(dual, defines), *patch_shape), dual)

    def _add_patches(
        self, patches: Array, onto: Array | None, dual: Array, defines: dict[str, int]
    ) -> Array:
        items, _, rows, columns = dual.shape
        margin = defines["SIZE"] - 1
        image = self.allocate_like(
            (items, defines["CHANNELS"], rows + margin, columns + margin), dual
        )
        threads = defines["CHANNELS"] * _count_tiles(image, defines) * BLOCK, BLOCK
        shape = {name: defines[name] for name in ("CHANNELS", "SIZE", "ROWS")}
        args = patches, self.to_contiguous(onto), image, rows, columns
        self.launch_kernel("patches", dual, threads, *args, **shape)
        return image


def _count_tiles(planes: Array, defines: dict[str, int]) -> int:
    items, _, rows, columns = planes.shape
    tiles_y = math.ceil(rows / (BLOCK_WARPS * defines["ROWS"]))
    return int(items * tiles_y * math.ceil(columns / WARP))


@lru_cache(maxsize=256)
def _plan_tensor_layer(filters: int, channels: int, size: int, gates: int) -> dict[str, int] | None:
    """Return the constants of `tensor_layer.cu`, or None if it cannot run this layer."""
    planes = filters, gates, channels * size, 3 * gates
    dual_blocks, gate_blocks, line_blocks, blur_blocks = (math.ceil(count / 8) for count in planes)
    fragments = 2 * dual_blocks * (size * line_blocks + gate_blocks) + 3 * blur_blocks * gate_blocks
    window_rows = channels * (BLOCK_WARPS + size - 1) + gates * (BLOCK_WARPS + 2)
    shared_words = 64 * fragments + max(window_rows, BLOCK_WARPS * 8 * line_blocks) * (WARP + 4)
    registers = 8 * (dual_blocks + max(size * line_blocks, 2 * gate_blocks)) + 72
    can_fit = size <= 5 and 4 * shared_words <= MAX_SHARED_BYTES and registers <= MAX_REGISTERS
    if not (gates and filters >= MIN_TENSOR_FILTERS and can_fit):
        return None
    defines = {"FILTERS": filters, "CHANNELS": channels, "SIZE": size, "GATES": gates, "ROWS": 1}
    return defines | {"MIN_BLOCKS": min(3, 65_536 // BLOCK // registers)}


@lru_cache(maxsize=256)
def _plan_layer(
    filters: int, channels: int, size: int, gates: int, banks: int, words: int, is_saturated: bool
) -> dict[str, int]:
    """Return the constants of `layer.cu`, for `banks` filter banks and `words` registers a value.

    More rows per thread only help if the GPU `is_saturated`.
    """

    def count_registers(rows: int) -> int:
        return words * (banks * channels * (rows + size - 1) * size + 2 * rows * gates)

    candidates = (4, 3, 2) if is_saturated else (2,)
    rows = next((r for r in candidates if count_registers(r) <= MAX_REGISTERS), 1)
    # A small filter does not hide the latency of one load, so spare registers prefetch further.
    prefetch = 4 if count_registers(rows) <= MAX_REGISTERS - 60 else 1
    min_blocks = max(2, min(4, 65_536 // BLOCK // (count_registers(rows) + 56)))
    # The filters take the shared memory that the overlap-add and the blur do not use.
    reserved = BLOCK_WARPS * (rows + size - 1) * (WARP + size - 1) + 9 * gates * (gates + 1) + 16
    values_per_filter = banks * channels * size**2 + 2 * gates + 7
    chunk = (MAX_SHARED_BYTES // (4 * words) - reserved) // values_per_filter
    prefetch = min(prefetch, max(1, chunk))
    chunk = filters if filters <= chunk else max(1, chunk // prefetch) * prefetch
    defines = {"CHANNELS": channels, "SIZE": size, "GATES": gates, "ROWS": rows}
    return defines | {"CHUNK": chunk, "PREFETCH": prefetch, "MIN_BLOCKS": min_blocks}
