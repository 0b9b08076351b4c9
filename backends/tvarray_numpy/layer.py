"""Kernels for one layer of the filter network.

`gates` is a tuple with one element per activity plane, so that numba unrolls over them. An ungated
layer has an empty `activity`, and `gates` of length one. `z` is the preactivation.
"""

from typing import Any

import numpy as np

from tvarray_numpy.correlation import STRIP_WIDTH, BlockShape, analyse_strip
from tvarray_numpy.jit import compile_inline, compile_kernel
from tvarray_numpy.simd import (
    advance_pointer,
    allocate_registers,
    count_lanes,
    estimate_rsqrt,
    get_pointer,
    load_lanes,
    select_greater,
    store_first,
)

SINGLE = (0,)


@compile_inline
def _clip_responses(
    z: Any, out: int, arrays: Any, activity: Any, factors: Any, gates: tuple[int, ...], count: int
) -> None:
    """Clip `count` responses of one filter. `factors` are its spread, then its threshold."""
    value, limit = load_lanes(z, 0, 0, count), factors[len(gates)]
    if arrays[0].size > 0:
        logit = factors[0] * load_lanes(activity, 0, 0, count)
        for gate in range(1, len(gates)):
            logit += factors[gate] * load_lanes(activity, gate * STRIP_WIDTH, 0, count)
        limit += limit * logit * estimate_rsqrt(1.0 + logit * logit)
    if arrays[3].size > 0:
        store_first(get_pointer(arrays[3], 0), out, value, count)
    value = select_greater(value, limit, limit, value)
    value = select_greater(0.0 - limit, value, 0.0 - limit, value)
    store_first(get_pointer(arrays[1], 0), out, value, count)


@compile_inline
def _accumulate_activity(
    z: Any, activity: Any, gather: np.ndarray, gates: tuple[int, ...], gathered: Any, count: int
) -> None:
    """Add the magnitudes of `count` responses to `activity`. `gathered` is (pointer, pitch)."""
    sums = allocate_registers(z, gates, SINGLE)
    for gate in range(len(gates)):
        sums[gate] = load_lanes(activity, gate * STRIP_WIDTH, 0, count)
    for k in range(len(gather)):
        magnitude = abs(load_lanes(z, k * STRIP_WIDTH, 0, count))
        weights = get_pointer(gather, k * len(gates))
        for gate in range(len(gates)):
            sums[gate] += magnitude * weights[gate]
    for gate in range(len(gates)):
        store_first(gathered[0], gate * gathered[1], sums[gate], count)


@compile_inline
def _apply_activation(
    strip: Any, arrays: Any, weights: Any, gates: tuple[int, ...], item: int, run: Any, count: int
) -> None:
    """Gate and clip a `run` = (first pixel, length), `count` pixels at a time.

    The rows of `strip` hold the responses, then a copy of the activity, which `gathered` may alias.
    The last vector overlaps the previous one: a masked store is twenty times slower on some CPUs.
    """
    (activity, dual, gathered, _), (threshold, spread, gather) = arrays, weights
    plane_size, filter_count, (pixel, length) = dual.shape[2] * dual.shape[3], len(threshold), run
    local_activity = advance_pointer(strip, filter_count * STRIP_WIDTH)
    offset = item * len(gates) * plane_size + pixel
    for start in range(0, length if activity.size > 0 else 0, count):
        x = min(start, length - count)
        for gate in range(len(gates)):
            values = load_lanes(get_pointer(activity, offset), gate * plane_size + x, 0, count)
            store_first(local_activity, gate * STRIP_WIDTH + x, values, count)
    for start in range(0, length if activity.size > 0 else 0, count):
        x = min(start, length - count)
        target = get_pointer(gathered, offset + x), plane_size
        z, source = advance_pointer(strip, x), advance_pointer(local_activity, x)
        _accumulate_activity(z, source, gather, gates, target, count)
    for k in range(filter_count):
        factors = allocate_registers(strip, gates + SINGLE, SINGLE)
        out = (item * filter_count + k) * plane_size + pixel
        factors[len(gates)] += threshold[k]
        if activity.size > 0:
            for gate in range(len(gates)):
                factors[gate] += spread[k, gate]
        for start in range(0, length, count):
            x = min(start, length - count)
            z = advance_pointer(strip, k * STRIP_WIDTH + x)
            source = advance_pointer(local_activity, x)
            _clip_responses(z, out + x, arrays, source, factors, gates, count)


@compile_kernel
def apply_layer(
    start: int,
    stop: int,
    image: np.ndarray,
    bank: np.ndarray,
    shape: BlockShape,
    onto: np.ndarray,
    gates: tuple[int, ...],
    weights: Any,
    arrays: Any,
    lines: np.ndarray,
    strip: np.ndarray,
) -> None:
    """Compute rows `start` to `stop` of a layer, indexed across items.

    The tile is a strip of `STRIP_WIDTH` pixels, from one row or several short ones. Its responses
    to all filters stay in `strip`, from which they are gated and clipped.

    `weights` is (threshold, spread, transposed gather). `arrays` is the activity, then the outputs:
    the dual, which may alias `onto`; the new activity, which may alias the old; and `z`.
    """
    _, filter_count, row_count, column_count = arrays[1].shape
    lane_count, row = count_lanes(get_pointer(strip, 0)), start
    while row < stop:
        item, y = divmod(row, row_count)
        group_size = max(1, min(STRIP_WIDTH // column_count, row_count - y, stop - row))
        for left in range(0, column_count, STRIP_WIDTH):
            pixel, length = y * column_count + left, min(STRIP_WIDTH, column_count - left)
            for line in range(group_size):
                offset = item * filter_count * row_count * column_count + pixel + line * length
                base = get_pointer(onto, offset)
                out = get_pointer(strip, line * length), STRIP_WIDTH
                corner = item, y + line, left
                packed_bank = bank, shape, filter_count
                analyse_strip(out, base, onto.size > 0, image, corner, length, packed_bank, lines)
            run, responses = (pixel, group_size * length), get_pointer(strip, 0)
            if run[1] >= lane_count:  # A constant count compiles to unmasked loads and stores.
                _apply_activation(responses, arrays, weights, gates, item, run, lane_count)
            else:
                _apply_activation(responses, arrays, weights, gates, item, run, run[1])
        row += group_size


@compile_kernel
def combine_values(
    start: int, stop: int, a: Any, first: np.ndarray, b: Any, second: np.ndarray, result: np.ndarray
) -> None:
    """Compute ``a·first + b·second`` from `start` to `stop`, in one untiled pass."""
    first, second, result = first[start:stop], second[start:stop], result[start:stop]
    for i in range(stop - start):
        result[i] = a * first[i] + b * second[i]


@compile_kernel
def sum_overlaps(
    start: int, stop: int, slab_count: int, onto: np.ndarray, halves: np.ndarray
) -> None:
    """Sum the halves that slabs `start` to `stop` have in common with their successors.

    An item has `slab_count` slabs. The tile is one pair of halves, which belongs to the earlier
    slab, so threads never write the same values. `onto` may be empty.
    """
    for slab in range(start, stop):
        first, last = 2 * slab + (slab % slab_count > 0), 2 * slab + 1
        if (slab + 1) % slab_count:
            current, following = halves[last], halves[last + 1]
            for i in range(len(current)):
                current[i] = following[i] = current[i] + following[i]
            last += 1
        for half in range(first, last + 1 if onto.size else first):
            values, base = halves[half], onto[half]
            for i in range(len(values)):
                values[i] += base[i]
