"""Overlapping patches of a series, as a batch of matrices.

A *series* is (groups, depth, rows, columns, frames). Its groups, such as the colours of a video,
are independent. Frames come last, so that gathering pixels copies contiguous runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvarray.arrays import take_indices
from tvarray.arrays.cells import multiply_axes
from tvarray.arrays.windows import Windows
from tvarray.backend import Array, convert_like, get_namespace


class PatchGrid(NamedTuple):
    """The patches that are the product of `windows` along the first four axes of a series."""

    windows: tuple[Windows, ...]

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return tuple(windows.side for windows in self.windows[1:])

    @property
    def plane_shape(self) -> tuple[int, int]:
        return self.windows[2].side, self.windows[3].side

    def extract_patches(self, series: Array) -> Array:
        """Return (patches, pixels, frames)."""
        xp, indices = get_namespace(series), self._compute_indices()
        pixels = xp.reshape(series, (-1, series.shape[-1]))
        return xp.reshape(take_indices(pixels, indices.ravel(), 0), (*indices.shape, -1))

    def merge_patches(self, patches: Array) -> Array:
        """Return the series that crossfades between `patches`."""
        xp, frame_count = get_namespace(patches), patches.shape[-1]
        pixels = xp.reshape(patches, (-1, frame_count))
        indices = self._compute_indices().ravel()
        weights = _combine_axes([w.compute_weights() for w in self.windows], np.multiply).ravel()
        # Each pixel is a weighted sum of a few rows of `pixels`. Most have one, so the sums are
        # formed for each count of terms separately.
        order, counts = np.argsort(indices, kind="stable"), np.bincount(indices)
        starts, sums = np.cumsum(counts) - counts, []
        for count in np.unique(counts).tolist():
            rows = order[starts[counts == count][:, None] + np.arange(count)]
            terms = take_indices(pixels, rows.ravel(), 0)
            if count > 1:
                terms = xp.reshape(terms, (-1, count, frame_count))
                terms = (convert_like(weights[rows][:, None, :], terms) @ terms)[:, 0, :]
            sums.append(terms)
        merged = take_indices(xp.concat(sums), np.argsort(np.argsort(counts, kind="stable")), 0)
        return xp.reshape(merged, (*(windows.length for windows in self.windows), frame_count))

    def transform_planes(self, patches: Array, matrices: Sequence[np.ndarray]) -> Array:
        """Multiply the row axis and the column axis of each patch by `matrices`."""
        xp, (count, _, frame_count) = get_namespace(patches), patches.shape
        planes = xp.reshape(patches, (-1, *self.plane_shape, frame_count))
        planes = multiply_axes(planes, dict(enumerate(matrices, start=1)))
        return xp.reshape(planes, (count, -1, frame_count))

    def _compute_indices(self) -> np.ndarray:
        """Return (patches, pixels), the flat index of each pixel in a frame."""
        lengths = [windows.length for windows in self.windows]
        offsets = [w.indices * math.prod(lengths[a + 1 :]) for a, w in enumerate(self.windows)]
        return _combine_axes(offsets, np.add)


def _combine_axes(tables: Sequence[np.ndarray], operation: np.ufunc) -> np.ndarray:
    """Combine one (windows, side) table per axis into (patches, pixels)."""
    result = tables[0]
    for table in tables[1:]:
        result = operation(result[:, None, :, None], table[None, :, None, :])
        result = result.reshape(-1, math.prod(result.shape[2:]))
    return result
