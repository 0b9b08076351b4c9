"""Measurement of a PSF from an image of beads."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from tvarray.optics.kernels import compute_centroid, shift_psf, subtract_background

#: Minimum peak height of a bead: in noise sigmas, and relative to the bright beads.
MIN_SNR, MIN_RELATIVE_HEIGHT = 8, 0.15
#: Default PSF radius, in units of the full width at half maximum (FWHM).
RADIUS_IN_FWHM = 3
#: A bead this many times the median distance from the median bead is a cluster or is truncated.
MAX_DISTANCE_RATIO = 2.0
MAX_BEAD_COUNT = 300


def measure_psf(
    image: np.ndarray, spacing: np.ndarray, shape: tuple[int, ...] | None
) -> np.ndarray:
    """Return the mean of the isolated beads in `image`, centred and normalised to sum 1."""
    smoothed = ndimage.gaussian_filter(_remove_hot_pixels(image), spacing.min() / spacing)
    positions, fwhm = _detect_beads(smoothed)
    if shape is None:
        max_radius = np.maximum(np.array(image.shape) // 2 - 1, 0)
        radius = np.minimum(np.ceil(RADIUS_IN_FWHM * fwhm), max_radius)
        shape = tuple(2 * radius.astype(int) + 1)
    half_shape = np.array(shape) // 2
    selected = _select_beads(image, positions, half_shape, fwhm)
    crops = [_extract_bead(image, smoothed, p, half_shape, fwhm, positions) for p in selected]
    psf = _average_beads(np.array(crops), half_shape, fwhm)[tuple(slice(n) for n in shape)]
    return np.asarray(psf / psf.sum())


def _select_beads(
    image: np.ndarray, positions: np.ndarray, half_shape: np.ndarray, fwhm: np.ndarray
) -> np.ndarray:
    """Keep unsaturated beads that are one FWHM from the border and two from any other bead."""
    margin = np.minimum(fwhm, half_shape)
    is_inside = ((positions >= margin) & (positions < image.shape - margin)).all(axis=1)
    is_isolated = KDTree(positions / fwhm).query(positions / fwhm, 2)[0][:, 1] > 2
    at_max = image == image.max()
    is_saturated = np.array([at_max[_make_box(p, np.ceil(fwhm / 2))].sum() > 2 for p in positions])
    selected = positions[is_inside & is_isolated & ~is_saturated][:MAX_BEAD_COUNT]
    if not len(selected):
        raise ValueError(
            f"None of the {len(positions)} beads in image is complete, unsaturated and isolated. "
            "Use sparser beads, a deeper stack or a lower exposure."
        )
    return selected


def _average_beads(crops: np.ndarray, half_shape: np.ndarray, fwhm: np.ndarray) -> np.ndarray:
    """Return the brightness-weighted mean of `crops`, without outliers and background."""
    rows, per_bead = (len(crops), -1), (-1, *[1] * len(fwhm))
    crops -= np.nanquantile(crops.reshape(rows), 0.3, axis=1).reshape(per_bead)
    peak_box = _make_box(half_shape, np.ceil(fwhm / 2))
    brightness = np.nanmean(crops[:, *peak_box].reshape(rows), axis=1).reshape(per_bead)
    core_box = _make_box(half_shape, np.minimum(fwhm, half_shape))
    cores = np.nan_to_num(crops / brightness)[:, *core_box].reshape(rows)
    distances = np.linalg.norm(cores - np.median(cores, axis=0), axis=1)
    inliers = distances <= MAX_DISTANCE_RATIO * np.median(distances)
    weights = np.sum(brightness[inliers] ** 2 * ~np.isnan(crops[inliers]), axis=0)
    mean = np.nansum(brightness[inliers] * crops[inliers], axis=0) / np.maximum(weights, 1e-300)
    border = weights > 0
    border[tuple(slice(1, -1) if n > 2 else slice(None) for n in mean.shape)] = False
    background = np.median(mean[border]) if border.any() else 0
    return subtract_background(np.where(weights > 0, mean, background), background)


def _remove_hot_pixels(image: np.ndarray) -> np.ndarray:
    return np.asarray(ndimage.median_filter(image, 3, axes=range(image.ndim)[-2:]))


def _detect_beads(smoothed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bead positions, brightest first, and their median FWHM along each axis."""
    height = smoothed - np.median(smoothed)
    sigma = 1.48 * np.median(np.abs(height))
    is_peak = (smoothed == ndimage.maximum_filter(smoothed, 3)) & (height > MIN_SNR * sigma)
    positions = np.argwhere(is_peak)[np.argsort(-height[is_peak])]
    if not len(positions):
        raise ValueError(f"No bead detected: image has no peak {MIN_SNR} sigma above its median.")
    heights = height[*positions.T]
    typical_height = np.median(heights[heights > MIN_RELATIVE_HEIGHT**2 * heights[0]])
    positions = positions[heights > MIN_RELATIVE_HEIGHT * typical_height]
    fwhm = np.median([_measure_fwhm(height, position) for position in positions[:20]], axis=0)
    # Discard secondary maxima from diffraction rings and plateaus.
    pairs = KDTree(positions / fwhm).query_pairs(3, output_type="ndarray")
    first, second = (height[*positions[index].T] for index in pairs.T)
    distance = np.linalg.norm(np.diff(positions[pairs] / fwhm, axis=1)[:, 0], axis=1)
    return np.delete(positions, pairs[(second < first / 4) | (distance < 0.6), 1], axis=0), fwhm


def _measure_fwhm(height: np.ndarray, position: np.ndarray) -> list[int]:
    widths = []
    for axis, index in enumerate(position):
        line = height[*position[:axis], :, *position[axis + 1 :]]
        runs = np.cumsum(line < line[index] / 2)
        widths.append(max(2, int(np.sum(runs == runs[index])) - 1))
    return widths


def _make_box(position: np.ndarray, radius: np.ndarray) -> tuple[slice, ...]:
    return tuple(
        slice(int(max(p - r, 0)), int(p + r + 1)) for p, r in zip(position, radius, strict=True)
    )


def _extract_bead(
    image: np.ndarray,
    smoothed: np.ndarray,
    position: np.ndarray,
    half_shape: np.ndarray,
    fwhm: np.ndarray,
    positions: np.ndarray,
) -> np.ndarray:
    """Return a centred crop, with NaN outside `image` and where another bead is nearer."""
    box = _make_box(position, fwhm)
    origin = [interval.start for interval in box]
    centre = compute_centroid(smoothed[box] - smoothed[box].min()) + origin
    position = centre.round().astype(int)
    indices = np.ix_(*(p + np.arange(-h, h + 1) for p, h in zip(position, half_shape, strict=True)))
    clipped = tuple(i.clip(0, n - 1) for i, n in zip(indices, image.shape, strict=True))
    crop = shift_psf(image[clipped], position - centre)
    voxels = np.stack(np.broadcast_arrays(*indices), axis=-1)
    distance = np.linalg.norm((voxels - centre) / fwhm, axis=-1)
    others = positions[np.linalg.norm((positions - centre) / fwhm, axis=1) > 1]
    nearest = KDTree(others / fwhm).query(voxels / fwhm)[0]
    outside = ((voxels < 0) | (voxels >= image.shape)).any(axis=-1)
    return np.where(outside | (nearest < np.minimum(distance, RADIUS_IN_FWHM)), np.nan, crop)
