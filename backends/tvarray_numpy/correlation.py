"""Kernels for valid correlation and its two adjoints.

Analysis and synthesis share one computation on a strip of a row: copy the input lines to a
zero-padded buffer, and correlate them into a block of outputs that stays in registers. In analysis,
the lines are the image rows under a window and the outputs are filters. In synthesis, the lines are
the filters' duals and the outputs are the image rows under a window.
"""

from typing import Any

import numpy as np

from tvarray_numpy.jit import compile_inline, compile_kernel
from tvarray_numpy.simd import (
    advance_pointer,
    allocate_registers,
    count_lanes,
    get_pointer,
    load_lanes,
    load_vector,
    store_first,
    store_vector,
    sum_lanes,
)

#: The columns in a strip, whose lines should fit in the L1 cache.
STRIP_WIDTH = 192
#: The adjacent vectors in a block of outputs. numba unrolls loops over tuples.
BLOCK_VECTORS = (0, 1)
#: The filters in a block of `compute_filter_gradient`.
GRADIENT_FILTERS = (0, 1, 2)

#: Two tuples, whose lengths are the outputs in a block and the taps in a line.
BlockShape = tuple[tuple[int, ...], tuple[int, ...]]


@compile_inline
def copy_line(line: Any, length: int, source: Any, start: int, width: int) -> None:
    """Fill `line` with ``source[start : start + length]``, and zeros outside ``range(width)``."""
    lane_count = count_lanes(line)
    for x in range(0, length, lane_count):
        if 0 <= start + x <= width - lane_count:
            store_vector(line, x, load_vector(source, start + x))
        else:
            store_vector(line, x, load_lanes(source, start + x, -start - x, width - start - x))


def get_line_buffer(weights: np.ndarray) -> tuple[tuple[int, int], np.dtype]:
    """Return the shape and dtype of `lines`. Each is a strip plus its last block's overhang."""
    return (weights.shape[1], STRIP_WIDTH + 16 * (1 + weights.shape[2] // 16)), weights.dtype


@compile_inline
def correlate_block(
    sums: Any, lines: np.ndarray, x: int, weights: np.ndarray, block: int, shape: BlockShape
) -> None:
    """Correlate `lines` with one `block` of `weights`, (blocks, lines, taps, outputs)."""
    outputs, taps = shape
    weight = get_pointer(weights, block * len(lines) * len(taps) * len(outputs))
    lane_count, index = count_lanes(weight), 0
    for line in range(len(lines)):
        source = get_pointer(lines, line * lines.shape[1] + x)
        for tap in range(len(taps)):
            left = load_vector(source, tap)
            right = load_vector(source, tap + lane_count)
            for output in range(len(outputs)):
                sums[2 * output] += left * weight[index + output]
                sums[2 * output + 1] += right * weight[index + output]
            index += len(outputs)


@compile_inline
def add_pair(target: Any, base: Any, has_base: bool, left: Any, right: Any, width: int) -> None:
    """Store `width` values from two vectors, adding those at `base` if `has_base`."""
    lane_count = count_lanes(target)
    if width >= 2 * lane_count:
        if has_base:
            left = left + load_vector(base, 0)
            right = right + load_vector(base, lane_count)
        store_vector(target, 0, left)
        store_vector(target, lane_count, right)
    else:
        if has_base:
            left = left + load_lanes(base, 0, 0, width)
            right = right + load_lanes(base, lane_count, 0, width - lane_count)
        store_first(target, 0, left, width)
        if width > lane_count:
            store_first(target, lane_count, right, width - lane_count)


@compile_inline
def analyse_strip(
    output_rows: tuple[Any, int],
    onto: Any,
    has_base: bool,
    image: np.ndarray,
    corner: tuple[int, int, int],
    length: int,
    bank: Any,
    lines: np.ndarray,
) -> None:
    """Filter `length` windows, starting at `corner` = (item, y, x), into `output_rows`.

    `output_rows` is (pointer, pitch), and `bank` is (weights, `BlockShape`, filter count).
    The rows at `onto` are added if `has_base`.
    """
    weights, shape, filter_count = bank
    outputs = shape[0]
    (target, pitch), (item, y, left) = output_rows, corner
    _, channel_count, height, width = image.shape
    size, step = weights.shape[2], 2 * count_lanes(target)
    plane = (height - size + 1) * (width - size + 1)
    for channel in range(channel_count):
        for dy in range(size):
            line = get_pointer(lines, (channel * size + dy) * lines.shape[1])
            row = get_pointer(image, ((item * channel_count + channel) * height + y + dy) * width)
            copy_line(line, -(-length // step) * step + size - 1, row, left, width)
    for block in range(len(weights)):
        for start in range(0, length, step):
            x = max(0, min(start, length - step))  # Overlap to avoid a masked store.
            sums = allocate_registers(target, outputs, BLOCK_VECTORS)
            correlate_block(sums, lines, x, weights, block, shape)
            for output in range(len(outputs)):
                k = block * len(outputs) + output
                if k < filter_count:
                    destination = advance_pointer(target, k * pitch + x)
                    base = advance_pointer(onto, k * plane + x)
                    first, second = sums[2 * output], sums[2 * output + 1]
                    add_pair(destination, base, has_base, first, second, length - x)


@compile_kernel
def analyse_rows(
    start: int,
    stop: int,
    image: np.ndarray,
    weights: np.ndarray,
    shape: BlockShape,
    onto: np.ndarray,
    dual: np.ndarray,
    lines: np.ndarray,
) -> None:
    """Compute rows `start` to `stop` of `dual`, indexed across items. `onto` may be empty.

    Each row is tiled into strips of `STRIP_WIDTH` columns. A register block is two vectors wide and
    covers one block of filters.
    """
    _, filter_count, row_count, column_count = dual.shape
    bank = weights, shape, filter_count
    for row in range(start, stop):
        item, y = divmod(row, row_count)
        for left in range(0, column_count, STRIP_WIDTH):
            index = (item * filter_count * row_count + y) * column_count + left
            length = min(STRIP_WIDTH, column_count - left)
            out, base = (
                (get_pointer(dual, index), row_count * column_count),
                get_pointer(onto, index),
            )
            analyse_strip(out, base, onto.size > 0, image, (item, y, left), length, bank, lines)


@compile_kernel
def synthesise_rows(
    start: int,
    stop: int,
    dual: np.ndarray,
    weights: np.ndarray,
    shape: BlockShape,
    margin: int,
    image: np.ndarray,
    lines: np.ndarray,
) -> None:
    """Add to rows `start` to `stop` of `image`, indexed across items and cropped by `margin`.

    Each dual row that overlaps them is tiled into strips of `STRIP_WIDTH` columns. A register block
    is two vectors wide and covers one block of (channel, window row) outputs. Only the given rows
    are written, so threads never write the same pixel.
    """
    _, filter_count, row_count, column_count = dual.shape
    _, channel_count, height, width = image.shape
    size, outputs, step = weights.shape[2], shape[0], 2 * count_lanes(get_pointer(dual, 0))
    for item in range(start // height, (stop - 1) // height + 1):
        top, bottom = max(start - item * height, 0), min(stop - item * height, height)
        for y in range(max(top - size + 1, -margin), min(bottom, row_count - margin)):
            for left in range(0, width, STRIP_WIDTH):
                length = min(STRIP_WIDTH, width - left)
                line_length = -(-length // step) * step + size - 1
                for k in range(filter_count):
                    line = get_pointer(lines, k * lines.shape[1])
                    dual_row = (item * filter_count + k) * row_count + y + margin
                    row = get_pointer(dual, dual_row * column_count)
                    copy_line(line, line_length, row, left + margin - size + 1, column_count)
                for block in range(len(weights)):
                    for x in range(0, length, step):
                        sums = allocate_registers(get_pointer(dual, 0), outputs, BLOCK_VECTORS)
                        correlate_block(sums, lines, x, weights, block, shape)
                        channel, dy = divmod(block * len(outputs), size)
                        for output in range(len(outputs)):
                            if channel < channel_count and top <= y + dy < bottom:
                                image_row = (item * channel_count + channel) * height + y + dy
                                destination = get_pointer(image, image_row * width + left + x)
                                first, second = sums[2 * output], sums[2 * output + 1]
                                add_pair(destination, destination, True, first, second, length - x)
                            channel, dy = (channel + 1, 0) if dy + 1 == size else (channel, dy + 1)


@compile_inline
def _accumulate_products(
    sums: Any, block: Any, taps: tuple[int, ...], index: int, source: int, count: int
) -> None:
    """`block` is (dual, its plane offsets, image, its tap offsets)."""
    dual, planes, image, offsets = block
    duals = allocate_registers(dual, GRADIENT_FILTERS, (0,))
    for k in range(len(GRADIENT_FILTERS)):
        duals[k] = load_lanes(dual, planes[k] + index, 0, count)
    for tap in range(len(taps)):
        value = load_lanes(image, offsets[tap] + source, 0, count)
        for k in range(len(GRADIENT_FILTERS)):
            sums[k * len(taps) + tap] += duals[k] * value


@compile_kernel
def compute_filter_gradient(
    start: int,
    stop: int,
    band_height: int,
    image: np.ndarray,
    dual: np.ndarray,
    offsets: np.ndarray,
    taps: tuple[int, ...],
    partials: np.ndarray,
) -> None:
    """Fill ``partials[start:stop]``, each (filters, blocks, taps).

    A task sums over `band_height` rows of one item. A register block holds three filters by one
    block of taps. `offsets`, (blocks, taps), is the image offset of each tap.
    """
    _, filter_count, row_count, column_count = dual.shape
    width, lane_count = image.shape[3], count_lanes(get_pointer(dual, 0))
    full_width, last = column_count // lane_count * lane_count, filter_count - 1
    for task in range(start, stop):
        item, band = divmod(task, -(-row_count // band_height))
        top = band * band_height
        source = get_pointer(image, item * image[0].size)
        duals = get_pointer(dual, item * dual[0].size)
        for first in range(0, filter_count, len(GRADIENT_FILTERS)):
            plane_size = row_count * column_count
            second, third = min(first + 1, last), min(first + 2, last)
            planes = first * plane_size, second * plane_size, third * plane_size
            for block in range(len(offsets)):
                sums = allocate_registers(duals, GRADIENT_FILTERS, taps)
                operands = duals, planes, source, get_pointer(offsets, block * len(taps))
                for y in range(top, min(top + band_height, row_count)):
                    index, corner = y * column_count, y * width
                    for x in range(0, full_width, lane_count):
                        _accumulate_products(
                            sums, operands, taps, index + x, corner + x, lane_count
                        )
                    x, remainder = full_width, column_count - full_width
                    if remainder > 0:
                        _accumulate_products(sums, operands, taps, index + x, corner + x, remainder)
                for k in range(len(GRADIENT_FILTERS)):
                    for tap in range(len(taps)):
                        product = sum_lanes(sums[k * len(taps) + tap])
                        partials[task, min(first + k, last), block, tap] = product
