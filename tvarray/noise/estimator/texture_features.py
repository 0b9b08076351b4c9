"""Statistics that separate a frame-filling texture from stationary Gaussian noise.

Band energies cannot do so, since noise may have any smooth spectrum. A periodic scene has spectral
peaks, however, and other textures have skewed, sparse and mutually dependent band-pass responses.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from tvarray.arrays import build_dct_matrix
from tvarray.backend import Array, Backend, concatenate_flat, get_cached_constant, get_namespace
from tvarray.noise.estimator.sampling import PATCH

#: First index of each band of the windowed spectrum, along one axis.
FLOOR_BAND_STARTS = (0, 4, 8, 16, 24)
FLOOR_BAND_COUNT = len(FLOOR_BAND_STARTS) ** 2
#: Gaussian widths of the Laplacian pyramid, in pixels.
PYRAMID_WIDTHS = (0.9, 1.8, 3.6)
TEXTURE_COUNT = len(FLOOR_BAND_STARTS) + 2 * len(PYRAMID_WIDTHS) + 4 * (len(PYRAMID_WIDTHS) - 1)
#: log E[x²] − E[log x²] for a Gaussian x.
GAUSSIAN_LOG_GAP = np.euler_gamma + math.log(2)
POWER_EPSILON = 1e-6


def compute_log_floor(backend: Backend, patches: Array) -> tuple[Array, Array]:
    """Return the log noise floor of each band of each patch, and the band's power over that floor.

    `patches` is (images, patches, rows, columns). The floor is a geometric mean of the power, so
    it ignores spectral peaks.
    """
    xp, pooling = get_namespace(patches), get_cached_constant(build_floor_pooling, patches)
    power = _transform_patches(backend, patches, build_windowed_dct) ** 2 + POWER_EPSILON
    log_floor = backend.matmul(xp.log(power), pooling) + GAUSSIAN_LOG_GAP
    peakiness = backend.matmul(power, pooling) / xp.exp(log_floor)
    return xp.reshape(log_floor, (*patches.shape[:2], -1)), peakiness


def compute_texture_statistics(backend: Backend, patches: Array, peakiness: Array) -> Array:
    """Return (images, patches, statistics), which are near zero for white Gaussian noise."""
    xp, rings = get_namespace(patches), get_cached_constant(_build_ring_pooling, patches)
    average = partial(average_last_axis, backend)
    statistics = [xp.log(backend.matmul(peakiness, rings)).T / 2]
    fine, previous = xp.reshape(patches, (-1, PATCH * PATCH)), None
    for width in PYRAMID_WIDTHS:
        coarse = _transform_patches(backend, patches, _build_blur_matrix, width)
        band, fine = fine - coarse, coarse
        band = band / xp.sqrt(average(band * band) + POWER_EPSILON)[:, None]
        magnitude, square = xp.abs(band), band * band
        statistics += [average(square * band), 10 * (math.sqrt(2 / math.pi) - average(magnitude))]
        if previous is not None:
            finer, finer_square, finer_magnitude = previous
            statistics += [
                2 * average(finer_square * band),
                2 * average(finer * square),
                5 * (average(finer_magnitude * magnitude) - 2 / math.pi),
                2 * average(finer * band) - 1,
            ]
        previous = band, square, magnitude
    stacked = xp.reshape(concatenate_flat(statistics), (TEXTURE_COUNT, *patches.shape[:2]))
    return xp.asinh(xp.permute_dims(stacked, (1, 2, 0)))


def average_last_axis(backend: Backend, values: Array) -> Array:
    """Use a matrix product, which is much faster than a reduction of short rows."""
    count = values.shape[-1]
    return backend.matmul(values, get_cached_constant(np.full, values, count, 1 / count))


def _transform_patches(
    backend: Backend, patches: Array, build_matrix: Callable[..., np.ndarray], *args: float
) -> Array:
    """Apply ``build_matrix(*args)`` along both axes. Return (images × patches, pixels)."""
    xp, matrix = get_namespace(patches), get_cached_constant(build_matrix, patches, *args)
    rows = xp.reshape(backend.matmul(matrix, xp.reshape(patches, (-1, PATCH, PATCH))), (-1, PATCH))
    return xp.reshape(backend.matmul(rows, matrix.T), (-1, PATCH * PATCH))


@cache
def build_windowed_dct() -> np.ndarray:
    """Return the DCT with a sine window, which keeps strong frequencies from hiding the floor.

    Its rows, except the first, have a mean of zero, so that the patch's offset does not leak.
    """
    matrix = build_dct_matrix(PATCH) * np.sin(np.pi * (np.arange(PATCH) + 0.5) / PATCH)
    matrix[1:] -= matrix[1:].mean(axis=1, keepdims=True)
    return np.asarray(matrix / np.linalg.norm(matrix, axis=1, keepdims=True))


@cache
def build_floor_pooling() -> np.ndarray:
    """Return (coefficients, bands), which averages over each band."""
    one_hot = np.eye(len(FLOOR_BAND_STARTS))[np.digitize(np.arange(PATCH), FLOOR_BAND_STARTS) - 1]
    pooling = np.kron(one_hot, one_hot)
    pooling[0] = 0  # The patch's offset.
    return np.asarray(pooling / pooling.sum(axis=0))


def _build_ring_pooling() -> np.ndarray:
    """Return (bands, rings), which averages the bands of equal maximum index."""
    count = len(FLOOR_BAND_STARTS)
    one_hot = np.eye(count)[np.indices((count, count)).max(axis=0).ravel()]
    return np.asarray(one_hot / one_hot.sum(axis=0))


def _build_blur_matrix(width: float) -> np.ndarray:
    dct, frequencies = build_dct_matrix(PATCH), np.pi * np.arange(PATCH) / PATCH
    return np.asarray(dct.T * np.exp(-((width * frequencies) ** 2) / 2) @ dct)
