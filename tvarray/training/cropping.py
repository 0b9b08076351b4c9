"""Extraction of crops from images that are concatenated in one vector.

The host computes offsets per axis, and the device sums them per pixel, which keeps uploads small.
"""

import numpy as np

from tvarray.backend import Array, convert_like, get_namespace


def compute_crop_offsets(
    shapes: np.ndarray, crop_shape: tuple[int, ...], corners: np.ndarray, flags: np.ndarray
) -> list[np.ndarray]:
    """Return the offsets along the channel axis and each grid axis, each (crops, length).

    Parameters
    ----------
    shapes : (crops, 1 + rank), the shape of each crop's image, channels first
    corners : (crops, rank), as fractions of the valid range
    flags : (crops, 1 + rank), whether to swap the last two axes, then whether to flip each axis
    """
    swap, *flips = flags.T
    lengths = shapes.copy()
    strides = np.cumprod(shapes[:, ::-1], axis=1)[:, ::-1] // shapes
    for table in (lengths, strides):
        table[swap, -2:] = table[swap, :-3:-1]
    offsets = [strides[:, :1] * np.arange(shapes[0, 0])]
    for axis, (side, flip) in enumerate(zip(crop_shape, flips, strict=True), start=1):
        length = lengths[:, axis, None]
        start = (corners[:, axis - 1, None] * (np.maximum(length - side, 0) + 1)).astype(int)
        indices = (start + np.arange(side)) % np.maximum(2 * length - 2, 1)
        indices = np.minimum(indices, 2 * length - 2 - indices)  # Reflect at the boundary.
        offsets.append(strides[:, axis, None] * np.where(flip[:, None], indices[:, ::-1], indices))
    return offsets


def extract_crops(values: Array, starts: np.ndarray, offsets: list[np.ndarray]) -> Array:
    """Return (crops, images, channels, *crop_shape), for `starts` of shape (crops, images)."""
    xp, tables = get_namespace(values), [starts, *offsets]
    dtype = xp.int32 if values.shape[0] < 2**31 else xp.int64
    uploaded = convert_like(np.hstack(tables), values, dtype)
    indices: Array = 0
    column = 0
    for axis, table in enumerate(tables):
        shape = len(table), *[1] * axis, -1, *[1] * (len(offsets) - axis)
        indices = indices + xp.reshape(uploaded[:, column : column + table.shape[1]], shape)
        column += table.shape[1]
    return xp.reshape(xp.take(values, xp.reshape(indices, (-1,)), axis=0), indices.shape)
