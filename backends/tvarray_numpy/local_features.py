"""Kernels for the local weight model: smoothing along an axis, and the sum of ramps."""

import math
from typing import Any

import numpy as np

from tvarray_numpy.jit import compile_inline, compile_kernel
from tvarray_numpy.simd import (
    allocate_registers,
    count_lanes,
    get_pointer,
    load_lanes,
    load_vector,
    make_zero,
    select_greater,
    store_first,
    store_vector,
)

#: Adjacent vectors with independent sums, which hide the latency of the multiply-add.
UNROLLED_VECTORS = (0, 1, 2, 3)


@compile_inline
def _sum_taps(target: Any, source: Any, offsets: np.ndarray, taps: np.ndarray, length: int) -> None:
    """Set ``target[x] = Σ taps[i] · source[offsets[i] + x]`` for x below `length`."""
    lane_count = count_lanes(target)
    block_width = len(UNROLLED_VECTORS) * lane_count
    full_length = length // block_width * block_width
    for x in range(0, full_length, block_width):
        sums = allocate_registers(target, UNROLLED_VECTORS, (0,))
        for tap in range(len(taps)):
            for i in range(len(UNROLLED_VECTORS)):
                sums[i] += load_vector(source, offsets[tap] + x + i * lane_count) * taps[tap]
        for i in range(len(UNROLLED_VECTORS)):
            store_vector(target, x + i * lane_count, sums[i])
    for x in range(full_length, length, lane_count):
        total, count = make_zero(target), min(lane_count, length - x)
        for tap in range(len(taps)):
            total += load_lanes(source, offsets[tap] + x, 0, count) * taps[tap]
        store_first(target, x, total, count)


@compile_kernel
def smooth_axis(
    start: int,
    stop: int,
    image: np.ndarray,
    taps: np.ndarray,
    result: np.ndarray,
    offsets: np.ndarray,
    line: np.ndarray,
) -> None:
    """Smooth rows `start` to `stop` of `image`, (planes, rows, columns), indexed across planes.

    If the buffer `line` is empty, a row is the sum of the rows around it, whose `offsets` are
    clamped at the edges. Otherwise it is smoothed along its length, from an edge-padded copy.
    """
    _, height, width = image.shape
    radius = len(taps) // 2
    for row in range(start, stop):
        source, y = get_pointer(image, row * width), row % height
        for tap in range(len(taps)):
            neighbour = min(max(y + tap - radius, 0), height - 1)
            offsets[tap] = tap if len(line) else (neighbour - y) * width
        if len(line):
            middle = get_pointer(line, radius)
            for x in range(0, width, count_lanes(middle)):
                count = min(count_lanes(middle), width - x)
                store_first(middle, x, load_lanes(source, x, 0, count), count)
            for x in range(radius):
                line[x], line[radius + width + x] = source[0], source[width - 1]
            source = get_pointer(line, 0)
        _sum_taps(get_pointer(result, row * width), source, offsets, taps, width)


@compile_kernel
def sum_ramps(
    start: int,
    stop: int,
    energies: np.ndarray,
    features: tuple[int, ...],
    slopes: np.ndarray,
    heights: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Compute pixels `start` to `stop`, indexed across items, of `Backend.ramp_sum`.

    `energies` is (items, features, pixels). The tile is one vector of pixels, whose features stay
    in registers through all the ramps.
    """
    pixel_count, target = energies.shape[2], get_pointer(totals, 0)
    for item in range(start // pixel_count, (stop - 1) // pixel_count + 1):
        source = get_pointer(energies, item * len(features) * pixel_count)
        end = min(stop - item * pixel_count, pixel_count)
        for x in range(max(start - item * pixel_count, 0), end, count_lanes(target)):
            roots = allocate_registers(target, features, (0,))
            count = min(count_lanes(target), end - x)
            for f in range(len(features)):
                roots[f] = math.sqrt(math.sqrt(load_lanes(source, f * pixel_count + x, 0, count)))
            total = make_zero(target) + heights[-1]
            for ramp in range(len(slopes)):
                activation = make_zero(target) + slopes[ramp, len(features)]
                for f in range(len(features)):
                    activation += roots[f] * slopes[ramp, f]
                activation = select_greater(activation, 0.0, activation, 0.0)
                total += select_greater(activation, 1.0, 1.0, activation) * heights[ramp]
            total = select_greater(total, 0.0, total, 0.0)
            store_first(target, item * pixel_count + x, total, count)
