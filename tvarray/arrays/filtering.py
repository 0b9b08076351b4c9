"""Gaussian smoothing and the DCT basis."""

from functools import cache

import numpy as np

from tvarray.arrays.padding import crop_margin, pad_zeros
from tvarray.backend import Array, Backend
from tvarray.backend.arrays import get_cached_constant

#: Radius of a Gaussian kernel, in standard deviations.
GAUSSIAN_TRUNCATION = 2.5


def smooth_gaussian(backend: Backend, packed: Array, widths: list[float]) -> Array:
    """Smooth with one standard deviation per grid axis, replicating the edge values."""
    for axis, width in enumerate(widths, start=2):
        if round(GAUSSIAN_TRUNCATION * width):
            taps = get_cached_constant(_build_gaussian_taps, packed, float(width))
            packed = backend.smooth(packed, axis, taps)
    return packed


def _build_gaussian_taps(width: float) -> np.ndarray:
    radius = round(GAUSSIAN_TRUNCATION * width)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / width) ** 2)
    return np.asarray(taps / taps.sum())


def smooth_gaussian_zero_padded(backend: Backend, packed: Array, widths: list[float]) -> Array:
    """Smooth with zeros outside the grid. This operator is self-adjoint."""
    return crop_margin(smooth_gaussian(backend, pad_zeros(packed, 1), widths), 1)


@cache
def build_dct_matrix(size: int) -> np.ndarray:
    """Return the orthonormal DCT-II basis, with one frequency per row."""
    from scipy.fft import dct

    return np.asarray(dct(np.eye(size), norm="ortho", axis=0))
