"""A local correction of estimated noise, from the weakest principal components of a series.

A series reveals its noise far better than the two planes that the noise estimator sees.
"""

import math
from functools import cache

import numpy as np

from tvarray.arrays import build_dct_matrix, take_indices
from tvarray.arrays.cells import expand_cells
from tvarray.arrays.windows import Windows
from tvarray.backend import Array, convert_like, get_namespace, get_widest_float, to_host
from tvarray.models.low_rank.patches import PatchGrid

#: The side of a cell, in pixels, and the number of evenly spaced frames that are measured.
CELL_SIDE, FRAME_COUNT = 14, 24
#: Errors of the log of sigma up to this are within the precision of the measurement.
LOG_TOLERANCE = 0.1
#: Sigma is raised by at most this factor.
MAX_SCALE = 3
#: Sigma is lowered only if no cell has this fraction of it, and the scene has at least this
#: variance. Otherwise the cause may be a mask or very few photons, not texture taken for noise.
OVERESTIMATE_SCALE, MIN_SCENE_VARIANCE = 0.3, 4
#: The weakest components could be a moving texture, so sigma is raised only on two conditions.
#: Their variance at low spatial frequencies is at most this multiple of that at high ones.
MAX_LOW_PASS_RATIO = 2.5
#: The variance of the whole cell is at least this multiple of theirs, so it has a shared scene.
MIN_TOTAL_RATIO = 1.5


def estimate_noise_scale(series: Array) -> Array | None:
    """Return the sigma of each pixel of `series`, or None if it is 1 throughout."""
    from scipy.ndimage import uniform_filter

    xp, (*shape, length) = get_namespace(series), series.shape
    if min(shape[2:]) < CELL_SIDE or length < FRAME_COUNT / 2:
        return None
    counts = [*shape[:2], *(n // CELL_SIDE for n in shape[2:])]
    sides = 1, 1, CELL_SIDE, CELL_SIDE
    grid = PatchGrid(tuple(map(Windows.from_segment_centres, shape, counts, sides)))
    frames = np.linspace(0, length - 1, min(length, FRAME_COUNT)).astype(int)
    cells = grid.extract_patches(take_indices(series, frames, 4))
    cells = xp.astype(cells - xp.mean(cells, axis=1, keepdims=True), get_widest_float(series))
    spectra = grid.transform_planes(cells, [build_dct_matrix(CELL_SIDE)] * 2)
    frequencies = np.indices((CELL_SIDE, CELL_SIDE)).max(axis=0).ravel() / CELL_SIDE
    variance, low_variance = (
        _measure_variance(take_indices(spectra, np.flatnonzero(band), 1)).reshape(counts)
        for band in (frequencies >= 0.5, (frequencies > 0) & (frequencies < 0.5))
    )
    total = to_host(xp.mean(cells * cells, axis=(1, 2))).reshape(counts)
    if variance.max() < OVERESTIMATE_SCALE**2 and np.median(total) > MIN_SCENE_VARIANCE:
        return convert_like(np.full((1,) * series.ndim, variance.max() ** 0.5), series)
    is_noise = (low_variance < MAX_LOW_PASS_RATIO * variance) & (total > MIN_TOTAL_RATIO * variance)
    # A majority vote of the neighbouring cells removes chance results.
    is_noise = uniform_filter(1.0 * (is_noise & (variance < MAX_SCALE**2)), (1, 3, 3, 3)) > 0.5
    log_scale = np.log(np.sqrt(variance).clip(1, np.where(is_noise, MAX_SCALE, 1)))
    log_scale *= np.clip(log_scale / LOG_TOLERANCE - 1, 0, 1)
    if not log_scale.any():
        return None
    scale = convert_like(np.exp(log_scale)[..., None], series)
    return expand_cells(scale, {2: shape[2], 3: shape[3]})


def _measure_variance(matrices: Array) -> np.ndarray:
    """Compare the smaller half of the eigenvalues with those of white noise."""
    eigenvalues = to_host(get_namespace(matrices).linalg.eigvalsh(matrices.mT @ matrices))
    weakest = eigenvalues[:, : math.ceil(matrices.shape[2] / 2)].sum(axis=1)
    return np.maximum(weakest / _simulate_weakest_sum(*matrices.shape[1:]), 1e-6)


@cache
def _simulate_weakest_sum(row_count: int, column_count: int) -> float:
    noise = np.random.default_rng(0).standard_normal((32, row_count, column_count))
    return float(np.linalg.eigvalsh(noise.mT @ noise)[:, : math.ceil(column_count / 2)].sum() / 32)
