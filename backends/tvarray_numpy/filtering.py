"""The filter network's primitives: weight layout for the kernels, and partitioning of rows."""

import math
from functools import cache
from typing import Any

import numpy as np

from tvarray.backend import Array, Gate, Layer, get_dual_shape
from tvarray_numpy import correlation, layer, layer_gradient
from tvarray_numpy.memory import allocate_aligned, as_flat, as_readonly, as_writable
from tvarray_numpy.simd import VECTOR_BYTES
from tvarray_numpy.threads import ThreadedBackend

#: The accumulators that fit in the vector registers together with their operands.
MAX_ACCUMULATOR_COUNT = 24 if VECTOR_BYTES == 64 else 12
#: The multiply-adds that cost as much as one update in `threads.MIN_WORK_PER_THREAD`.
PRODUCTS_PER_UPDATE = 16
#: The pixels in one partial sum of the filter gradient.
BAND_PIXELS = 4096


class FilterBackend(ThreadedBackend):
    def layer_planes(self, state: int, window: int) -> int:
        return state

    def analyse(self, image: Array, bank: Array, onto: Array | None = None) -> Array:
        dual = allocate_aligned(get_dual_shape(image, bank), image.dtype)
        base = as_readonly(dual[:0] if onto is None else onto)
        weights, block_shape = _pack_analysis_bank(bank)
        arguments = as_readonly(image), weights, block_shape, base, dual
        extent = _count_rows(dual), _estimate_work(dual, bank[0].size)
        buffers = [correlation.get_line_buffer(weights)]
        self.run_ranges(correlation.analyse_rows, *extent, *arguments, buffers=buffers)
        return dual

    def synthesise(self, dual: Array, bank: Array, onto: Array | None = None) -> Array:
        return self._synthesise_cropped(dual, bank, onto, margin=0)

    def blur(self, activity: Array, bank: Array) -> Array:
        return self._synthesise_cropped(activity, bank, None, margin=1)

    def _synthesise_cropped(
        self, dual: Array, bank: Array, onto: Array | None, margin: int
    ) -> Array:
        (item_count, filter_count, *grid), (_, channel_count, _, size) = dual.shape, bank.shape
        plane = [n + size - 1 - 2 * margin for n in grid]
        image = allocate_aligned((item_count, channel_count, *plane), dual.dtype)
        image[...] = 0 if onto is None else onto
        taps = bank[..., ::-1].reshape(filter_count, -1, size).swapaxes(0, 1)
        weights, block_shape = _pack_weights(taps)
        arguments = as_readonly(dual), weights, block_shape, margin, image
        extent = _count_rows(image), _estimate_work(dual, bank[0].size)
        buffers = [correlation.get_line_buffer(weights)]
        self.run_ranges(correlation.synthesise_rows, *extent, *arguments, buffers=buffers)
        return image

    def filter_gradient(self, image: Array, dual: Array) -> Array:
        item_count, channel_count, height, width = image.shape
        _, filter_count, row_count, column_count = dual.shape
        size = height - row_count + 1
        window = np.arange(size)[:, None] * width + np.arange(size)
        offsets = (np.arange(channel_count)[:, None, None] * height * width + window).ravel()
        max_taps = MAX_ACCUMULATOR_COUNT // len(correlation.GRADIENT_FILTERS)
        block_count, tap_count = _choose_blocks(len(offsets), max_taps)
        table = np.zeros((block_count, tap_count), int)
        table.flat[: len(offsets)] = offsets
        band_height = max(1, BAND_PIXELS // column_count)
        task_count = item_count * math.ceil(row_count / band_height)
        partials = np.empty((task_count, filter_count, block_count, tap_count), image.dtype)
        inputs = band_height, as_readonly(image), as_readonly(dual), table, (0,) * tap_count
        work = _estimate_work(dual, len(offsets))
        self.run_ranges(correlation.compute_filter_gradient, task_count, work, *inputs, partials)
        sums = partials.sum(axis=0).reshape(filter_count, -1)[:, : len(offsets)]
        return sums.reshape(filter_count, channel_count, size, size)

    def combine(self, a: float, first: Array, b: float, second: Array) -> Array:
        result, scalar_type = allocate_aligned(first.shape, first.dtype), first.dtype.type
        arguments = scalar_type(a), as_flat(first), scalar_type(b), as_flat(second), result.ravel()
        self.run_ranges(layer.combine_values, result.size, result.size, *arguments)
        return result

    def overlap(self, slabs: Array, items: int, onto: Array | None = None) -> Array:
        slabs, slab_count = as_writable(slabs), len(slabs) // items
        halves = slabs.reshape(2 * len(slabs), -1)
        base = as_readonly(halves[:0] if onto is None else onto).reshape(-1, halves.shape[1])
        self.run_ranges(layer.sum_overlaps, len(slabs), slabs.size, slab_count, base, halves)
        return slabs

    def layer(
        self,
        image: Array,
        bank: Array,
        dual: Array | None,
        threshold: Array,
        gate: Gate | None,
        keep: bool,
    ) -> Layer:
        shape, dtype = get_dual_shape(image, bank), image.dtype
        activity, gates, weights = _pack_gate(threshold, gate)
        clipped = allocate_aligned(shape, dtype) if keep or dual is None else as_writable(dual)
        onto = as_readonly(clipped[:0] if dual is None else dual if keep else clipped)
        if gate and not keep:
            gathered = as_writable(gate.activity)
        else:
            gathered = allocate_aligned(activity.shape, dtype)
        z = allocate_aligned(shape, dtype) if keep else clipped[:0]
        arrays = activity, clipped, gathered, z
        packed_bank, block_shape = _pack_analysis_bank(bank)
        arguments = as_readonly(image), packed_bank, block_shape, onto, gates, weights, arrays
        extent = _count_rows(clipped), _estimate_work(clipped, bank[0].size)
        strip_shape = len(bank) + len(gates), correlation.STRIP_WIDTH
        buffers = [correlation.get_line_buffer(packed_bank), (strip_shape, dtype)]
        self.run_ranges(layer.apply_layer, *extent, *arguments, buffers=buffers)
        return Layer(clipped, gathered if gate else None, z if keep else None)

    def layer_gradient(
        self,
        z: Array,
        threshold: Array,
        gate: Gate | None,
        grad_dual: Array,
        grad_activity: Array | None,
    ) -> tuple[Array, Array, Gate | None]:
        item_count, filter_count, row_count, column_count = z.shape
        if gate is None:
            matrix = np.empty((filter_count, 0), z.dtype)
            activity, spread, gather, grad_activity = z[:, :0], matrix, matrix.T, z[:, :0]
        else:
            activity, spread, gather = gate
        grad_z, grad_before = as_writable(grad_dual), allocate_aligned(activity.shape, z.dtype)
        run_count = item_count * math.ceil(row_count * column_count / layer_gradient.RUN_LENGTH)
        partials = np.empty((run_count, filter_count + 2 * spread.size), z.dtype)
        weights = tuple(map(as_readonly, (threshold, spread, spread.T, gather.T)))
        planes: tuple[Array, ...] = z, activity, grad_activity
        arguments = weights, *map(as_readonly, planes), grad_z, grad_before, partials
        extent = run_count, _estimate_work(z, 16 + 5 * len(gather))
        buffers = [(layer_gradient.get_buffer_shape(*spread.shape), z.dtype)]
        self.run_ranges(layer_gradient.backpropagate_layer, *extent, *arguments, buffers=buffers)
        grad_threshold, grad_matrices = np.split(partials.sum(axis=0), [filter_count])
        grad_spread, grad_gather = grad_matrices.reshape(2, *spread.shape)
        return grad_z, grad_threshold, gate and Gate(grad_before, grad_spread, grad_gather.T)


def _count_rows(planes: Array) -> int:
    return int(planes.shape[0] * planes.shape[2])


def _estimate_work(dual: Array, product_count: int) -> float:
    return float(dual.size * product_count / PRODUCTS_PER_UPDATE)


def _pack_gate(threshold: Array, gate: Gate | None) -> tuple[Array, tuple[int, ...], Any]:
    """Return the `activity`, `gates` and `weights` arguments of `layer.apply_layer`."""
    if gate is None:
        empty = np.empty((0, 0), threshold.dtype)
        gate = Gate(empty.reshape(0, 1, 0, 0), empty, empty)
    weights = as_readonly(threshold), as_readonly(gate.spread), as_readonly(gate.gather.T)
    return as_readonly(gate.activity), (0,) * gate.activity.shape[1], weights


def _pack_analysis_bank(bank: Array) -> tuple[np.ndarray, correlation.BlockShape]:
    return _pack_weights(bank.reshape(len(bank), -1, bank.shape[-1]))


def _pack_weights(weights: np.ndarray) -> tuple[np.ndarray, correlation.BlockShape]:
    """Lay out (outputs, lines, taps) as (blocks, lines, taps, outputs of a block)."""
    max_outputs = MAX_ACCUMULATOR_COUNT // len(correlation.BLOCK_VECTORS)
    block_count, length = _choose_blocks(len(weights), max_outputs)
    padded = np.zeros((block_count * length, *weights.shape[1:]), weights.dtype)
    padded[: len(weights)] = weights
    stacked = padded.reshape(block_count, length, *weights.shape[1:])
    block_shape = (0,) * length, (0,) * weights.shape[2]
    return np.ascontiguousarray(stacked.transpose(0, 2, 3, 1)), block_shape


@cache
def _choose_blocks(total: int, max_length: int) -> tuple[int, int]:
    """Return the count and length of the blocks that cover `total` at the lowest cost."""
    min_count = math.ceil(total / max_length)
    shapes = ((count, math.ceil(total / count)) for count in (min_count, min_count + 1))
    return min(shapes, key=lambda shape: shape[0] * (shape[1] + 0.5))
