"""Statistics that distinguish a residual of noise from one that contains signal.

They use no noise estimate, and are invariant to the scale and the offset of the values. Noise of
any spectrum has random phases: it has no spectral peaks, and is nearly Gaussian once averaged over
several pixels. It is also nearly uncorrelated with the result.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

#: Gaussian widths, in pixels, of the low-pass filters that separate the frequency bands.
BAND_WIDTHS = (0, 0.7, 1.4, 2.8, 8)
#: Side of the window, in pixels, over which the noise variance is taken to be constant.
VARIANCE_WINDOW = 13
#: Side of the patches whose covariance gives the white floor, and the ranks of its eigenvalues.
PATCH_SIDE, EIGENVALUE_RANKS = 5, (1, 5, 10, 15, 20, 23)
#: With fewer complete patches, those that have missing pixels are included.
MIN_PATCH_COUNT = 100
#: Side of the window, in frequency bins, that gives the baseline of the periodogram.
BASELINE_WINDOW = 7
#: Ratios to that baseline which count as peaks. Gaussian noise exceeds r with probability exp(-r).
PEAK_RATIOS = (5, 12, 60)
#: Lower bound on a power, relative to that of the residual.
MIN_POWER = 1e-6


def compute_residual_statistics(image: np.ndarray, result: np.ndarray) -> np.ndarray:
    """Return a vector of statistics for two planes that differ, and have NaN at the same pixels."""
    from scipy import ndimage

    is_valid = ~np.isnan(image)
    scale = np.sqrt(np.mean((image - result)[is_valid] ** 2))
    step = np.diff(np.unique(image[is_valid])).min(initial=image[is_valid].std()) / scale
    residual = np.where(is_valid, (image - result) / scale, 0)
    result = (result - result[is_valid].mean()) / scale
    if not is_valid.all():
        nearest = ndimage.distance_transform_edt(
            ~is_valid, return_distances=False, return_indices=True
        )
        result = result[tuple(nearest)]
    statistics = [
        np.log(np.count_nonzero(is_valid)),
        _compute_log_power(step**2 / 12),
        abs(residual[is_valid].mean()),
        *_compute_patch_eigenvalues(residual + result, is_valid),
        *_compute_patch_eigenvalues(residual, is_valid),
        *_measure_spectral_peaks(residual),
        *_compute_band_statistics(residual, result, is_valid),
    ]
    return np.array(statistics)


def _compute_patch_eigenvalues(plane: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return log eigenvalues of the patch covariance. White noise sets a floor to the smallest."""
    shape = PATCH_SIDE, PATCH_SIDE
    patches = sliding_window_view(plane, shape)[::2, ::2].reshape(-1, PATCH_SIDE**2)
    if not is_valid.all():
        is_complete = sliding_window_view(is_valid, shape)[::2, ::2].all(axis=(2, 3)).ravel()
        patches = patches[is_complete] if is_complete.sum() >= MIN_PATCH_COUNT else patches
    eigenvalues = np.linalg.eigvalsh(patches.T @ patches / len(patches))
    return _compute_log_power(eigenvalues[list(EIGENVALUE_RANKS)])


def _measure_spectral_peaks(residual: np.ndarray) -> list[float]:
    """Return the fraction of the power in isolated peaks, and in the spectrum's two axes.

    The offsets of rows or columns fill an axis, so a baseline along each axis excludes them.
    """
    from scipy import fft, ndimage

    window = np.outer(*(np.hanning(n + 2)[1:-1] ** 0.5 for n in residual.shape))
    power = abs(fft.fft2((residual - residual.mean()) * window)) ** 2 + MIN_POWER
    power /= power.sum()
    # The geometric mean of an exponential variable is exp(-euler_gamma) times its mean.
    log_power = np.log(power) + np.euler_gamma
    local, *along_axes = (
        np.exp(ndimage.uniform_filter(log_power, size, mode="wrap"))
        for size in (BASELINE_WINDOW, (1, 3 * BASELINE_WINDOW), (3 * BASELINE_WINDOW, 1))
    )
    fractions = [power[0].sum() + power[:, 0].sum(), np.sum(power**2)]
    for baseline in local, np.maximum(local, np.maximum(*along_axes)):
        fractions += [power[power > ratio * baseline].sum() for ratio in PEAK_RATIOS]
    return list(np.sqrt(fractions))


def _compute_band_statistics(
    residual: np.ndarray, result: np.ndarray, is_valid: np.ndarray
) -> list[float]:
    """Return each band's power, its non-Gaussianity, and its dependence on the result."""
    from scipy import fft, ndimage

    rows, columns = np.ix_(*(np.pi * np.arange(n) / n for n in residual.shape))
    low_passes = np.exp(-np.multiply.outer(np.square(BAND_WIDTHS), rows**2 + columns**2) / 2)
    band_passes = -np.diff(low_passes, axis=0).astype(np.float32)
    residual, result = planes = np.array([residual, result], np.float32)
    spectra = fft.dctn(planes, axes=(1, 2))[:, None]
    bands, result_bands = fft.idctn(spectra * band_passes, axes=(2, 3))
    window = (1, VARIANCE_WINDOW, VARIANCE_WINDOW)
    variance = ndimage.uniform_filter(bands**2, window)
    standardised = bands / np.sqrt(np.maximum(variance, MIN_POWER))
    edges = np.hypot(*np.gradient(result))
    bands, result_bands, standardised = (
        np.compress(is_valid.ravel(), x.reshape(len(x), -1), axis=1)
        for x in (bands, result_bands, standardised)
    )
    magnitude, squares = abs(bands), standardised**2
    # Either polarity of the image is equally likely, but the signs of the bands are related.
    skewness = np.mean(squares * standardised, axis=1)
    coupling = _compute_correlation(squares[:-1], standardised[1:])
    intensity = _compute_correlation(magnitude, result[is_valid])
    polarity = np.sign(skewness.sum())
    statistics = [
        _compute_log_power(np.mean(bands**2, axis=1)),
        _compute_log_power(np.mean(result_bands**2, axis=1)),
        _compute_log_power(
            np.mean(magnitude, axis=1) ** 2 / (np.mean(bands**2, axis=1) + MIN_POWER)
        ),
        _compute_log_power(np.mean(squares**2, axis=1)),
        polarity * np.arcsinh(3 * skewness),
        polarity * coupling,
        abs(intensity),
        _compute_correlation(bands, result_bands),
        _compute_correlation(magnitude, abs(result_bands)),
        _compute_correlation(magnitude, edges[is_valid]),
        _compute_correlation(magnitude[:-1], magnitude[1:]),
        _compute_correlation(abs(standardised[:-1]), abs(standardised[1:])),
    ]
    return list(np.concatenate(statistics))


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return Pearson's correlation along the last axis, or 0 if either array is constant."""
    first, second = (x - x.mean(axis=-1, keepdims=True) for x in (first, second))
    norm = np.sqrt(np.vecdot(first, first)) * np.sqrt(np.vecdot(second, second))
    return np.asarray(np.vecdot(first, second) / (norm + MIN_POWER))


def _compute_log_power(power: np.ndarray) -> np.ndarray:
    return np.asarray(np.log10(np.clip(power, MIN_POWER, 1 / MIN_POWER)))
