"""The power of the finest detail in each square cell of a sample."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from tvarray.arrays import build_dct_matrix
from tvarray.backend import Array, Backend, get_cached_constant, get_namespace, to_host


class CellStatistics(NamedTuple):
    """Host arrays of shape (items, channels, *cells). They are NaN if a pixel is missing.

    Attributes
    ----------
    log_high, log_middle : the log of the mean power in two DCT bands, or NaN in a constant cell
    centres : the grid coordinates of the cells along each axis
    side : the side length of a cell in the plane. Along other axes it is 1.
    """

    intensity: np.ndarray
    log_high: np.ndarray
    log_middle: np.ndarray
    centres: list[np.ndarray]
    side: int

    @classmethod
    def from_sample(
        cls,
        backend: Backend,
        sample: Array,
        indices: Sequence[np.ndarray],
        plane_axes: Sequence[int],
        side: int,
    ) -> Self:
        """Measure a packed `sample` at the grid `indices`, with one device synchronisation."""
        xp, axes = get_namespace(sample), [2 + axis for axis in plane_axes]
        order = [axis for axis in range(sample.ndim) if axis not in axes] + axes
        planes = xp.permute_dims(sample, tuple(order))
        *leading, rows, columns = planes.shape
        cells = xp.reshape(planes, (-1, side, columns // side, side))
        cells = xp.reshape(xp.permute_dims(cells, (0, 2, 1, 3)), (-1, side * side))
        basis = get_cached_constant(_build_basis, cells, side)
        band_weights = get_cached_constant(build_band_weights, cells, side)
        coefficients = backend.matmul(cells - cells[:, :1], basis)
        magnitudes = backend.matmul(xp.abs(coefficients), band_weights)
        unit = magnitudes[:, :1] + magnitudes[:, 1:]  # Unscaled squares may overflow.
        relative = coefficients / xp.where(unit > 0, unit, xp.ones_like(unit))
        means = cells[:, :1] + coefficients[:, :1] / side
        terms = [means, unit, backend.matmul(relative * relative, band_weights)]
        host = to_host(xp.concat(terms, axis=1)).T.astype(float)
        host = host.reshape(-1, *leading, rows // side, columns // side)
        intensity, unit, *powers = np.moveaxis(host, [-2, -1], [1 + axis for axis in axes])
        log_unit = np.log(np.where(unit > 0, unit, np.nan))
        log_high, log_middle = np.log(np.maximum(powers, 1e-6)) + 2 * log_unit
        centres = [
            np.reshape(positions, (-1, side if axis in plane_axes else 1)).mean(axis=1)
            for axis, positions in enumerate(indices)
        ]
        return cls(intensity, log_high, log_middle, centres, side)


@cache
def build_band_weights(side: int) -> np.ndarray:
    """Return (side², 2), which averages DCT coefficients over the high and the middle band."""
    frequency = np.add.outer(np.arange(side), np.arange(side)).ravel()
    bands = np.stack([frequency >= side, (frequency >= side / 2) & (frequency < side)], axis=1)
    return np.asarray(bands / bands.sum(axis=0))


@cache
def _build_basis(side: int) -> np.ndarray:
    return np.kron(build_dct_matrix(side), build_dct_matrix(side)).T
