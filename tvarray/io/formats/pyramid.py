"""Downsampling for the resolution pyramids of OME-Zarr and BigDataViewer."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from tvarray.storage.lazy_array import LazyArray
from tvarray.storage.lazy_operations import SliceKey


def downsample_by_mean(
    values: Any, shape: tuple[int, ...], nodata: tuple[float, ...] = ()
) -> LazyArray:
    """Return the block means of `values`, as a lazy array of the smaller `shape`.

    Non-finite and `nodata` values are excluded. A block without other values keeps its first.
    """
    edges = []
    for length, output_length in zip(values.shape, shape, strict=True):
        # With an integer factor, the last block is either partial or omitted.
        factor: float = max(1, round(length / output_length))
        if output_length not in (length // factor, math.ceil(length / factor)):
            factor = length / output_length
        edges.append((np.arange(output_length + 1) * factor).astype(int).clip(max=length))
    return LazyArray(shape, values.dtype, partial(_read_block_means, values, edges, nodata))


def find_valid_values(values: np.ndarray, nodata: tuple[float, ...]) -> np.ndarray:
    """Return a mask that is True where `values` is finite and not in `nodata`."""
    is_valid = np.isfinite(values)
    for fill_value in nodata:
        is_valid &= values != fill_value
    return np.asarray(is_valid)


def _read_block_means(
    values: Any, edges: list[np.ndarray], nodata: tuple[float, ...], key: SliceKey
) -> np.ndarray:
    edges = [bounds[span.start : span.stop + 1] for bounds, span in zip(edges, key, strict=True)]
    region = values[tuple(slice(int(bounds[0]), int(bounds[-1])) for bounds in edges)]
    edges = [bounds - bounds[0] for bounds in edges]
    is_valid = find_valid_values(region, nodata)
    if is_valid.all():
        means = _average_blocks(region, edges)
        return means if values.dtype.kind in "fc" else means.round()
    valid_fractions = _average_blocks(is_valid, edges)
    is_empty = valid_fractions == 0
    means = _average_blocks(np.where(is_valid, region, 0), edges) / (valid_fractions + is_empty)
    means = means if values.dtype.kind in "fc" else means.round()
    first_values = region[np.ix_(*(bounds[:-1] for bounds in edges))]
    return np.where(is_empty, first_values, means.astype(values.dtype))


def _average_blocks(values: np.ndarray, edges: list[np.ndarray]) -> np.ndarray:
    float_dtype = np.result_type(values.dtype, np.float32)
    for axis, bounds in enumerate(edges):
        if values.shape[axis] == len(bounds) - 1:
            continue
        counts = np.diff(bounds).clip(1)
        factor = int(counts.max())
        # Scale by a power of 2 before the sum, which could overflow near the largest float.
        scale = 2.0 ** -math.ceil(math.log2(factor))
        values = np.multiply(values, scale, dtype=float_dtype)
        if len(counts) * factor == values.shape[axis]:  # Strided sums are faster than reduceat.
            keys = [(slice(None),) * axis + (slice(i, None, factor),) for i in range(factor)]
            values = reduce(np.add, (values[key] for key in keys))
        else:
            values = np.add.reduceat(values, bounds[:-1], axis)
        values /= (counts * scale).astype(float_dtype).reshape(-1, *[1] * (values.ndim - axis - 1))
    return values
