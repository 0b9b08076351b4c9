"""Padding of the grid axes of a packed array."""

from collections.abc import Sequence

import array_api_extra as xpx
import numpy as np

from tvarray.arrays.indexing import take_indices
from tvarray.backend import Array, get_namespace
from tvarray.backend.stencil import slice_axis


def pad_reflect(packed: Array, margins: Sequence[tuple[int, int]]) -> Array:
    """Reflect-pad each grid axis by ``(before, after)``, which may exceed its length."""
    xp = get_namespace(packed)
    for axis, (before, after) in enumerate(margins, start=2):
        length = packed.shape[axis]
        if max(before, after) >= length:
            indices = np.pad(np.arange(length), (before, after), "reflect")
            packed = take_indices(packed, indices, axis)
        elif before or after:  # Slices are faster than indices, and need no upload to a GPU.
            head = xp.flip(slice_axis(packed, axis, 1, before + 1), axis=axis)
            tail = xp.flip(slice_axis(packed, axis, -after - 1, -1), axis=axis)
            packed = xp.concat([head, packed, tail], axis=axis)
    return packed


def pad_zeros(packed: Array, margin: int) -> Array:
    """Zero-pad each grid axis. This is the adjoint of `crop_margin`."""
    widths = [(0, 0)] * 2 + [(margin, margin)] * (packed.ndim - 2)
    return xpx.pad(packed, widths, xp=get_namespace(packed))


def crop_margin(packed: Array, margin: int) -> Array:
    return packed[:, :, *[slice(margin, -margin)] * (packed.ndim - 2)]
