"""Contiguous and aligned arrays for the kernels."""

import math

import numpy as np

from tvarray_numpy.simd import VECTOR_BYTES


def as_readonly(array: np.ndarray) -> np.ndarray:
    """Return a read-only, row-major view of `array`, or of a copy if it has other strides."""
    view = (array if array.flags.c_contiguous and array.flags.aligned else array.copy()).view()
    view.flags.writeable = False  # numba would compile once for each setting of the flag.
    return view


def as_flat(array: np.ndarray) -> np.ndarray:
    return as_readonly(array).reshape(-1)


def as_writable(array: np.ndarray) -> np.ndarray:
    """Return `array` if a kernel can write it in place, or else a copy."""
    return array if array.flags.carray else array.copy()


def allocate_aligned(
    shape: tuple[int, ...], dtype: np.dtype, *, zeroed: bool = False
) -> np.ndarray:
    """Return a vector-aligned array, so that no vector spans two cache lines."""
    size = math.prod(shape)
    buffer = (np.zeros if zeroed else np.empty)(size + VECTOR_BYTES // dtype.itemsize, dtype)
    offset = -buffer.__array_interface__["data"][0] % VECTOR_BYTES // dtype.itemsize
    return buffer[offset : offset + size].reshape(shape)


def allocate_fields(shape: tuple[int, ...], dtype: np.dtype) -> list[np.ndarray]:
    """Return two zeroed fields, each of whose components is contiguous and vector-aligned.

    glibc retains up to twice the largest freed block of at most 32 MiB. Freeing an untouched block
    of their combined size raises that threshold, so the next solve has no page faults.
    """
    np.empty(min(2 * math.prod(shape) * dtype.itemsize, 2**25), np.uint8)
    size, lane_count = math.prod(shape[1:]), VECTOR_BYTES // dtype.itemsize
    padded_shape = shape[0], size + -size % lane_count
    buffers = (allocate_aligned(padded_shape, dtype, zeroed=True) for _ in range(2))
    return [buffer[:, :size].reshape(shape) for buffer in buffers]


def as_writable_fields(*fields: np.ndarray) -> list[np.ndarray]:
    """Return `fields`, or copies, with writable, contiguous components and one component stride."""
    strides = {field.strides[0] for field in fields if len(field) > 1}
    if len(strides) <= 1 and all(field[0].flags.carray for field in fields):
        return list(fields)
    return [field.copy() for field in fields]


def get_component_stride(field: np.ndarray) -> int:
    return field.strides[0] // field.itemsize
