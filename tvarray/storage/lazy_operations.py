"""Array operations that accept both NumPy arrays and lazy arrays.

`LazyArray.read` is pickled for worker processes, so it is a partial of a module-level function.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tvarray.arrays.boxes import split_into_boxes, to_slices
from tvarray.storage.interrupts import raise_if_interrupted
from tvarray.storage.lazy_array import LazyArray, RawFileReader

SliceKey: TypeAlias = tuple[slice, ...]
#: Values per slab: float64 copies stay small, and the Python overhead per slab is negligible.
SLAB_VALUES = 2**18


def split_into_slabs(
    shape: Sequence[int], chunk_shape: Sequence[int] | None = None, max_values: int = 0
) -> Iterator[SliceKey]:
    """Split `shape` into slabs: boxes of whole chunks, or by default contiguous row-major runs.

    A slab has at most ``max(max_values, SLAB_VALUES)`` values, but at least one chunk.
    """
    max_values = max(max_values, SLAB_VALUES)
    box = [min(sides) for sides in zip(shape, chunk_shape or [1] * len(shape), strict=True)]
    for axis in reversed(range(len(shape))):
        box[axis] = min(shape[axis], box[axis] * max(1, max_values // math.prod(box)))
    for slab in split_into_boxes(shape, box):
        raise_if_interrupted()
        yield to_slices(slab)[1:]


def load_array(values: Any) -> np.ndarray:
    """Load `values` slab by slab, because the arrays it is computed from may have a wider dtype."""
    if not isinstance(values, LazyArray):
        return np.asarray(values)
    result = np.empty(values.shape, values.dtype)
    for key in split_into_slabs(values.shape):
        result[key] = values[key]
    return result


def write_raw(stream: Any, values: Any, dtype: np.dtype | None = None) -> None:
    """Write `values` in row-major order, slab by slab."""
    for key in split_into_slabs(values.shape):
        stream.write(np.ascontiguousarray(values[key], dtype).reshape(-1).view(np.uint8).data)


def make_placeholder(shape: tuple[int, ...], dtype: Any) -> LazyArray:
    """Return lazy zeros that allocate no memory, for checks that need only a shape and dtype."""
    zeros = np.broadcast_to(np.zeros((), dtype), shape)
    return LazyArray(zeros.shape, zeros.dtype, zeros.__getitem__)


def from_raw_file(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> LazyArray:
    return LazyArray(shape, dtype, RawFileReader(path, offset, shape, dtype))


def from_decoder(shape: tuple[int, ...], dtype: Any, decode: Callable[[], np.ndarray]) -> LazyArray:
    """Return a lazy array for a format that can only be decoded in full."""
    return LazyArray(shape, np.dtype(dtype), lambda key: decode().reshape(shape)[key])


def from_plane_reader(
    shape: tuple[int, ...],
    dtype: Any,
    leading_ndim: int,
    read_planes: Callable[[list[tuple[int, ...]]], Iterable[np.ndarray]],
) -> LazyArray:
    """Return a lazy array whose planes `read_planes` yields, given their leading indices."""
    read = partial(_read_planes, shape, dtype, leading_ndim, read_planes)
    return LazyArray(shape, np.dtype(dtype), read)


def map_values(function: Callable[..., np.ndarray], *arrays: Any, along: int | None = None) -> Any:
    """Apply an elementwise `function`, lazily if any array is lazy. It may couple axis `along`."""
    if not any(isinstance(array, LazyArray) for array in arrays):
        return function(*arrays)
    probes = [
        np.zeros([n if axis == along else 1 for axis, n in enumerate(array.shape)], array.dtype)
        for array in arrays
    ]
    probe_result = function(*probes)
    shape = tuple(probe_result.shape[a] if a == along else n for a, n in enumerate(arrays[0].shape))
    return LazyArray(shape, probe_result.dtype, partial(_read_mapped, function, arrays, along))


def cast_array(values: Any, dtype: Any) -> Any:
    return values if values.dtype == dtype else map_values(partial(np.asarray, dtype=dtype), values)


def broadcast_like(values: Any, other: Any) -> Any:
    """Broadcast `values` to the shape of `other`, lazily if either is lazy."""
    shape = tuple(other.shape)
    if not (isinstance(values, LazyArray) or isinstance(other, LazyArray)):
        return np.broadcast_to(values, shape)
    return LazyArray(shape, values.dtype, partial(_read_broadcast, values, shape))


def transpose_axes(values: Any, order: Sequence[int]) -> Any:
    if list(order) == sorted(order):
        return values
    if not isinstance(values, LazyArray):
        return values.transpose(order)
    shape = tuple(values.shape[axis] for axis in order)
    return LazyArray(shape, values.dtype, partial(_read_transposed, values, order))


def merge_axes(values: Any, start: int, stop: int) -> Any:
    """Merge the axes in ``range(start, stop)``. An empty range inserts an axis of length 1."""
    shape = (*values.shape[:start], math.prod(values.shape[start:stop]), *values.shape[stop:])
    if not isinstance(values, LazyArray):
        return values.reshape(shape)
    return LazyArray(shape, values.dtype, partial(_read_merged, values, start, stop))


def take_plane(values: Any, axis: int, index: int) -> Any:
    """Return the plane at `index` along `axis`."""
    if not isinstance(values, LazyArray):
        return values[(slice(None),) * axis + (index,)]
    shape = (*values.shape[:axis], *values.shape[axis + 1 :])
    return LazyArray(shape, values.dtype, partial(_read_plane, values, axis, index))


def _read_planes(
    shape: Any, dtype: Any, leading_ndim: int, read_planes: Any, key: SliceKey
) -> np.ndarray:
    ranges = [range(length)[span] for length, span in zip(shape, key, strict=True)]
    values = np.empty([len(indices) for indices in ranges], dtype)
    planes = read_planes(list(itertools.product(*ranges[:leading_ndim])))
    for index, plane in zip(np.ndindex(values.shape[:leading_ndim]), planes, strict=True):
        values[index] = plane.reshape(shape[leading_ndim:])[key[leading_ndim:]]
    return values


def _read_mapped(function: Any, arrays: Any, along: int | None, key: SliceKey) -> np.ndarray:
    input_key = tuple(slice(None) if axis == along else span for axis, span in enumerate(key))
    output_key = tuple(span if axis == along else slice(None) for axis, span in enumerate(key))
    return np.asarray(function(*(array[input_key] for array in arrays))[output_key])


def _read_broadcast(values: Any, shape: tuple[int, ...], key: SliceKey) -> np.ndarray:
    spans = zip(key[len(shape) - values.ndim :], values.shape, strict=True)
    region = values[tuple(span if length > 1 else slice(None) for span, length in spans)]
    return np.broadcast_to(region, [len(range(n)[s]) for n, s in zip(shape, key, strict=True)])


def _read_transposed(values: LazyArray, order: Sequence[int], key: SliceKey) -> np.ndarray:
    return values[tuple(key[axis] for axis in np.argsort(order))].transpose(order)


def _read_merged(values: LazyArray, start: int, stop: int, key: SliceKey) -> np.ndarray:
    chunks = []
    for index in list(np.ndindex(values.shape[start:stop]))[key[start]]:
        chunk = values[(*key[:start], *(slice(i, i + 1) for i in index), *key[start + 1 :])]
        chunks.append(merge_axes(chunk, start, stop))
    return np.concatenate(chunks, start)


def _read_plane(values: LazyArray, axis: int, index: int, key: SliceKey) -> np.ndarray:
    return values[(*key[:axis], slice(index, index + 1), *key[axis:])].squeeze(axis)
