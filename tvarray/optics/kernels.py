"""Validation, cleaning and resampling of a PSF whose centre is at ``shape // 2``."""

from collections.abc import Sequence

import numpy as np

from tvarray.backend import warn_at_caller

#: Fraction of the flux along each axis that lies outside the support.
TAIL_FRACTION = 0.005
#: Smaller backgrounds (as a fraction of the flux) and offsets (in pixels) are not corrected.
MIN_BACKGROUND_FRACTION, MIN_OFFSET = 0.02, 0.75
#: Minimum correlation with its point reflection for a PSF to be recentred; excludes motion blur.
MIN_SYMMETRY = 0.9
#: The noise of a larger PSF is estimated from a subset of its lines.
MAX_NOISE_SAMPLE_COUNT = 2**18


def clean_psf(psf: np.ndarray) -> np.ndarray:
    """Return `psf` with its background removed, recentred, and normalised to sum 1."""
    if _has_wrapped_peak(psf):
        raise ValueError(
            "psf has its peak at index 0 (FFT order). Centre it with numpy.fft.fftshift."
        )
    if background := _estimate_background(psf):
        warn_at_caller(
            f"Subtracted a background of {background / psf.max():.1%} of the peak from psf."
        )
        psf = subtract_background(psf, background)
    if not psf.sum() > 0.01 * np.abs(psf).sum():
        raise ValueError(
            f"psf must have a clearly positive sum, got {psf.sum():g}. Check its background."
        )
    if np.abs(offset := _measure_offset(psf)).max() >= MIN_OFFSET:
        warn_at_caller(f"Recentred psf, which was offset by {offset.round(1).tolist()} pixels.")
        margin = np.ceil(np.abs(offset)).astype(int)
        psf = shift_psf(np.pad(psf, np.stack([margin, margin], axis=1)), -offset)
    return np.asarray(psf / psf.sum())


def _estimate_background(psf: np.ndarray) -> float:
    """Return the border's median if it is constant, unlike the tail of a truncated PSF; else 0."""
    axes = [axis for axis, length in enumerate(psf.shape) if length >= 7]
    if not axes:
        return 0.0
    outer, interior = _split_border(psf, axes)
    inner, _ = _split_border(interior, axes)
    background = np.median(outer)
    if abs(background) * psf.size <= MIN_BACKGROUND_FRACTION * abs(psf.sum()):
        return 0.0
    sigma = _estimate_sigma(psf)
    border_range = np.diff(np.quantile(outer, [0.1, 0.9]))[0]
    variation = max(border_range / 3, abs(np.median(inner) - background) * 3)
    is_flat = variation < 0.15 * abs(background) + sigma
    has_peak = psf.max() - background > 0.5 * abs(background) + 5 * sigma
    return float(background) if is_flat and has_peak and abs(background) > sigma / 3 else 0.0


def _split_border(values: np.ndarray, axes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the flattened outermost layer along `axes`, and a view of the interior."""
    faces = []
    for axis in axes:
        first, values, last = np.split(values, [1, -1], axis)
        faces += [first.ravel(), last.ravel()]
    return np.concatenate(faces), values


def subtract_background(psf: np.ndarray, background: float) -> np.ndarray:
    """Subtract `background` and zero the noise in the tails, which clipping would bias upwards."""
    from scipy import ndimage

    psf, sigma = psf - background, _estimate_sigma(psf)
    result, assigned = np.zeros(psf.shape), np.zeros(psf.shape, bool)
    # Each voxel takes the smallest smoothing width at which it is significant.
    for width, threshold in ((0, 8), (0.8, 6), (2, 4)):
        smoothed = ndimage.gaussian_filter(np.where(assigned, 0, psf), width, mode="constant")
        gain = np.prod([min(1, (2 * np.sqrt(np.pi) * width + 1e-9) ** -0.5)] * psf.ndim)
        detected = ~assigned & (smoothed > threshold * gain * sigma)
        result[detected], assigned = (psf if width < 1 else smoothed)[detected], assigned | detected
    return np.maximum(result, 0)


def compute_centroid(psf: np.ndarray) -> np.ndarray:
    """Return the centroid of the values above a third of the peak."""
    threshold = psf.max() / 3
    indices = np.nonzero(psf > threshold)
    weights = psf[indices] - threshold
    return np.asarray(np.array(indices) @ weights / weights.sum())


def shift_psf(psf: np.ndarray, offset: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    return np.asarray(ndimage.shift(psf, offset, mode="nearest").clip(min(psf.min(), 0)))


def resample_psf(psf: np.ndarray, ratios: Sequence[float]) -> np.ndarray:
    """Resample to voxels that are `ratios` times as large, conserving the flux."""
    from scipy.interpolate import PchipInterpolator

    for axis, ratio in enumerate(ratios):
        length = psf.shape[axis]
        edges, radius = np.arange(length + 1) - length // 2 - 0.5, int(length / 2 / ratio + 0.499)
        new_edges = np.clip(ratio * (np.arange(-radius, radius + 2) - 0.5), edges[0], edges[-1])
        flux = np.cumulative_sum(psf, axis=axis, include_initial=True)
        psf = np.diff(PchipInterpolator(edges, flux, axis)(new_edges), axis=axis)
    return psf


def stack_kernels(kernels: Sequence[np.ndarray]) -> np.ndarray:
    """Pad PSFs to one shape, about their centres, and stack them."""
    shape = np.max([kernel.shape for kernel in kernels], axis=0)

    def pad_kernel(kernel: np.ndarray) -> np.ndarray:
        before = shape // 2 - np.array(kernel.shape) // 2
        return np.pad(kernel, np.stack([before, shape - kernel.shape - before], axis=1))

    return np.stack([pad_kernel(kernel) for kernel in kernels])


def compute_support(kernels: np.ndarray) -> tuple[int, ...]:
    """Return the odd width per axis of the centred box that holds nearly all the flux."""
    flux, widths = np.abs(kernels).sum(axis=0), []
    for axis, length in enumerate(flux.shape):
        profile = flux.sum(axis=tuple(other for other in range(flux.ndim) if other != axis))
        enclosed = np.bincount(np.abs(np.arange(length) - length // 2), profile).cumsum()
        widths.append(1 + 2 * int(np.searchsorted(enclosed, (1 - TAIL_FRACTION) * enclosed[-1])))
    return tuple(widths)


def crop_kernels(kernels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Crop each kernel to at most `shape`, and normalise it to sum 1."""
    sides = [(n, min(n, limit)) for n, limit in zip(kernels.shape[1:], shape, strict=True)]
    cropped = kernels[:, *(slice(n // 2 - m // 2, n // 2 - m // 2 + m) for n, m in sides)]
    return np.asarray(cropped / cropped.sum(axis=tuple(range(1, cropped.ndim)), keepdims=True))


def _estimate_sigma(psf: np.ndarray) -> float:
    """Estimate the noise from second differences in the dimmer half of the pixels."""
    values = np.moveaxis(psf, np.argmax(psf.shape), -1)
    if values.shape[-1] < 3:
        return 0.0
    if values.ndim > 1 and values.size > MAX_NOISE_SAMPLE_COUNT:
        line_indices = np.arange(
            0, values.size // values.shape[-1], values.size // MAX_NOISE_SAMPLE_COUNT
        )
        values = values[np.unravel_index(line_indices, values.shape[:-1])]
    curvature = np.abs(np.diff(values, 2))
    local_sum = values[..., 2:] + values[..., 1:-1] + values[..., :-2]
    return float(np.median(curvature[local_sum <= np.median(local_sum)]) / 1.65)


def _has_wrapped_peak(psf: np.ndarray) -> bool:
    """Return whether `psf` peaks at index 0, is low in the middle, and rises at the far ends."""
    origin = (0,) * (psf.ndim - 1)
    lines = [np.moveaxis(psf, a, -1)[origin] for a, n in enumerate(psf.shape) if n > 4]
    rises = [line[[1, -1]] - line[len(line) // 2] for line in lines]
    is_wrapped = [rise.min() > max(0.02 * psf.max(), rise.max() / 3) for rise in rises]
    return bool(psf.flat[0] >= 0.95 * psf.max() and is_wrapped and all(is_wrapped))


def _measure_offset(psf: np.ndarray) -> np.ndarray:
    """Return the centroid's offset from the centre, or zeros if `psf` is not a symmetric spot."""
    from scipy import ndimage

    centre, no_offset = compute_centroid(psf), np.zeros(psf.ndim)
    offset = centre - np.array(psf.shape) // 2
    # Spherical aberration moves the centroid away from a centred peak.
    if np.abs(offset).max() < MIN_OFFSET or psf[*np.array(psf.shape) // 2] == psf.max():
        return no_offset
    reflected = ndimage.affine_transform(psf, -np.ones(psf.ndim), 2 * centre, order=1)
    # A linear motion blur is symmetric too, but has a plateau instead of a peak.
    peak, core_count = np.argwhere(psf > 0.9 * psf.max()), np.count_nonzero(psf > 0.2 * psf.max())
    threshold = MIN_SYMMETRY * np.linalg.norm(reflected) * np.linalg.norm(psf)
    is_symmetric = np.sum(reflected * psf) > threshold
    return offset if is_symmetric and len(peak) <= core_count / 3 else no_offset
