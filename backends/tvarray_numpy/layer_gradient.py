"""The kernel for the backward pass of a layer's clip and gate. `z` is the preactivation."""

from typing import Any

import numpy as np

from tvarray_numpy.correlation import copy_line
from tvarray_numpy.jit import compile_inline, compile_kernel
from tvarray_numpy.simd import (
    advance_pointer,
    allocate_registers,
    count_lanes,
    estimate_rsqrt,
    get_pointer,
    load_lanes,
    load_vector,
    make_zero,
    select_greater,
    store_first,
    store_vector,
    sum_lanes,
)

#: The pixels in a tile, and the length of a buffer's row, which is padded against cache conflicts.
RUN_LENGTH, PITCH = 256, 272
#: The register blocks: vectors of one row in `_mix_rows`, and pairs of rows in `_correlate_rows`.
BLOCK_VECTORS, BLOCK_FILTERS, BLOCK_GATES = (0,) * 8, (0,) * 3, (0,) * 4


def get_buffer_shape(filter_count: int, gate_count: int) -> tuple[int, int]:
    """The last block of `_correlate_rows` reads beyond the rows that are used."""
    return 2 * filter_count + 3 * gate_count + len(BLOCK_GATES), PITCH


@compile_inline
def _mix_rows(target: Any, matrix: np.ndarray, source: Any, length: int) -> None:
    """Set ``target = matrix @ source``, for at least `length` columns."""
    lane_count = count_lanes(target)
    for x in range(0, length, len(BLOCK_VECTORS) * lane_count):
        for row in range(matrix.shape[0]):
            sums = allocate_registers(target, BLOCK_VECTORS, (0,))
            weights = get_pointer(matrix, row * matrix.shape[1])
            for inner in range(matrix.shape[1]):
                for i in range(len(BLOCK_VECTORS)):
                    values = load_vector(source, inner * PITCH + x + i * lane_count)
                    sums[i] += values * weights[inner]
            for i in range(len(BLOCK_VECTORS)):
                store_vector(target, row * PITCH + x + i * lane_count, sums[i])


@compile_inline
def _correlate_rows(target: Any, shape: Any, left: Any, right: Any, length: int) -> None:
    """Set ``target = left @ right.T``, whose `shape` is (filters, gates)."""
    filter_count, gate_count = shape
    for k in range(0, filter_count, len(BLOCK_FILTERS)):
        for gate in range(0, gate_count, len(BLOCK_GATES)):
            sums = allocate_registers(left, BLOCK_FILTERS, BLOCK_GATES)
            for x in range(0, length, count_lanes(left)):
                for j in range(len(BLOCK_GATES)):
                    values = load_vector(right, (gate + j) * PITCH + x)
                    for i in range(len(BLOCK_FILTERS)):
                        product = values * load_vector(left, (k + i) * PITCH + x)
                        sums[i * len(BLOCK_GATES) + j] += product
            for i in range(len(BLOCK_FILTERS)):
                for j in range(len(BLOCK_GATES)):
                    if k + i < filter_count and gate + j < gate_count:
                        total = sum_lanes(sums[i * len(BLOCK_GATES) + j])
                        target[(k + i) * gate_count + gate + j] = total


@compile_inline
def _backpropagate_clip(rows: Any, threshold: Any, is_gated: bool, x: int, count: int) -> Any:
    """Backpropagate `count` pixels of one filter, and return their threshold gradients.

    The last two `rows` change from the logit to its gradient, and from the gradient of ``|z|`` to
    ``|z|``.
    """
    z, grad_dual, logits, magnitudes = rows
    value, grad_clipped = load_lanes(z, x, 0, count), load_lanes(grad_dual, x, 0, count)
    sign = select_greater(value, 0.0, 1.0, 0.0) - select_greater(make_zero(z), value, 1.0, 0.0)
    scale = inverse_norm = make_zero(z) + 1.0
    if is_gated:
        logit = load_vector(logits, x)
        inverse_norm = estimate_rsqrt(1.0 + logit * logit)
        scale += logit * inverse_norm
    grad_z = select_greater(scale * threshold, abs(value), grad_clipped, 0.0)
    grad_limit = (grad_clipped - grad_z) * sign
    if is_gated:
        grad_z += sign * load_vector(magnitudes, x)
        derivative = inverse_norm * inverse_norm * (inverse_norm * threshold)
        store_vector(logits, x, grad_limit * derivative)
        store_vector(magnitudes, x, abs(value))
    store_first(grad_dual, x, grad_z, count)
    return grad_limit * scale


@compile_kernel
def backpropagate_layer(
    start: int,
    stop: int,
    weights: Any,
    z: np.ndarray,
    activity: np.ndarray,
    grad_after: np.ndarray,
    grad_dual: np.ndarray,
    grad_before: np.ndarray,
    partials: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Backpropagate runs `start` to `stop`, and update `grad_dual` in place.

    The tile is a run of `RUN_LENGTH` pixels. Its planes are the rows of `buffer`, so that the gate
    becomes five small matrix products. `weights` is the threshold, the spread, its transpose and
    the transposed gather. ``partials[run]`` receives the gradients of the threshold, the spread
    and the transposed gather.
    """
    threshold, spread, transposed_spread, transposed_gather = weights
    (filter_count, gate_count), plane_size = spread.shape, z.shape[2] * z.shape[3]
    for run in range(start, stop):
        logits, magnitudes = get_pointer(buffer, 0), get_pointer(buffer, filter_count * PITCH)
        gate_input = advance_pointer(magnitudes, filter_count * PITCH)
        grad_output = advance_pointer(gate_input, gate_count * PITCH)
        grad_input = advance_pointer(grad_output, gate_count * PITCH)
        item, index = divmod(run, -(-plane_size // RUN_LENGTH))
        pixel, lane_count = index * RUN_LENGTH, count_lanes(logits)
        length = min(RUN_LENGTH, plane_size - pixel)
        full_length = length - length % lane_count
        for gate in range(gate_count):
            offset = (item * gate_count + gate) * plane_size + pixel
            line, source = advance_pointer(gate_input, gate * PITCH), get_pointer(activity, offset)
            copy_line(line, length, source, 0, length)
            line = advance_pointer(grad_output, gate * PITCH)
            copy_line(line, length, get_pointer(grad_after, offset), 0, length)
        if gate_count:
            _mix_rows(logits, spread, gate_input, length)
            _mix_rows(magnitudes, transposed_gather, grad_output, length)

        sums = get_pointer(partials, run * partials.shape[1])
        for k in range(filter_count):
            offset = (item * filter_count + k) * plane_size + pixel
            rows = (
                get_pointer(z, offset),
                get_pointer(grad_dual, offset),
                advance_pointer(logits, k * PITCH),
                advance_pointer(magnitudes, k * PITCH),
            )
            total, limit, is_gated = make_zero(logits), threshold[k], gate_count > 0
            for x in range(0, full_length, lane_count):
                total += _backpropagate_clip(rows, limit, is_gated, x, lane_count)
            if full_length < length:
                total += _backpropagate_clip(
                    rows, limit, is_gated, full_length, length % lane_count
                )
            sums[k] = sum_lanes(total)

        grad_spread = advance_pointer(sums, filter_count)
        _correlate_rows(grad_spread, spread.shape, logits, gate_input, length)
        grad_gather = advance_pointer(grad_spread, spread.size)
        _correlate_rows(grad_gather, spread.shape, magnitudes, grad_output, length)
        _mix_rows(grad_input, transposed_spread, logits, length)
        for gate in range(gate_count):
            target = get_pointer(grad_before, (item * gate_count + gate) * plane_size + pixel)
            for x in range(0, length, lane_count):
                index = gate * PITCH + x
                values = load_vector(grad_input, index) + load_vector(grad_output, index)
                store_first(target, x, values, length - x)
