"""Conversion of the network's `Prediction` to a `PackedNoise`."""

from dataclasses import replace

import numpy as np

from tvarray.noise.estimator.network import FREQUENCIES, Prediction, build_frequency_interpolation
from tvarray.noise.estimator.sampling import PatchSampler
from tvarray.noise.model import PackedNoise, average_spectrum, compute_correlation_spectrum

#: A log variance with a smaller RMS variation is made constant, which costs under 0.02 dB and
#: saves a normalisation step. The sigma map needs more, since dividing by it adds gradients.
MIN_VARIATION, MIN_FIELD_VARIATION = 0.08, 0.16
#: Length of the spectrum along an in-plane axis, and along the depth axis.
PLANE_FREQUENCY_COUNT, DEPTH_FREQUENCY_COUNT = 33, 5
#: Maximum distance of a knot from the median knot when the mean is taken, in units of `scale`.
MAX_KNOT_DISTANCE = 2000
#: Gamma and clipping can make dark pixels this much noisier than bright ones. More is texture.
MAX_DARK_VARIANCE_RATIO = 4
#: The range in which the estimated correlation between planes is reliable.
CORRELATION_RANGE = (-0.4, 0.8)
#: Sigma over the mean for 0.25 counts per pixel. Gaussian noise clipped at its mean gives 1.5.
MIN_SPARSE_RATIO = 2


def decode_prediction(
    prediction: Prediction,
    sampler: PatchSampler,
    knots: np.ndarray,
    scale: np.ndarray,
    curve_weights: np.ndarray,
    field_weights: np.ndarray,
) -> PackedNoise:
    """Return the noise of single-channel images.

    `knots` and `scale` are from `BlockFeatures`. The weights are the block counts of each knot.
    """
    curve_weights, field_weights = map(_normalise_counts, (curve_weights, field_weights))
    has_noise = (prediction.clean < 0) & (scale > 0)
    curve, field = _limit_dark_knots(prediction.curve), prediction.field
    variance, curve_mean = _extract_mean(curve, curve_weights, has_noise, MIN_VARIATION)
    field, field_mean = _extract_mean(field, field_weights, has_noise, MIN_FIELD_VARIATION)
    sigma = scale * np.sqrt(curve_mean * field_mean) * has_noise
    # Clip the knots, so that a cluster of hot pixels cannot dominate the mean.
    median, limit = knots[:, knots.shape[1] // 2 - 1], MAX_KNOT_DISTANCE * scale[:, None]
    level = median + np.sum(curve_weights * np.clip(knots - median[:, None], -limit, limit), axis=1)
    std = np.where(has_noise, sigma, 1)
    gain = std * _fit_slope((knots - level[:, None]) / std[:, None], variance, curve_weights)
    tail_logits = np.stack([prediction.dark_tail, prediction.bright_tail], axis=1)
    tables = {
        "sigma": sigma,
        "map_sigma": sigma,
        "gain": gain,
        "level": level,
        "spectrum": _decode_spectrum(prediction, sampler, has_noise),
        "basis": np.ones((len(has_noise), 0)),
        "brightness": knots,
        "variance": variance,
        "field": np.sqrt(field).reshape(-1, *sampler.knot_shape),
        "masked": has_noise & (prediction.masked > 0),
        "spiky": has_noise & (prediction.spiky > 0),
        "tails": 1.0 * (has_noise[:, None] & (tail_logits > 0)),
    }
    return PackedNoise(**{name: table[:, None] for name, table in tables.items()})


def model_sparse_counts(noise: PackedNoise, floor: np.ndarray, step: np.ndarray) -> PackedNoise:
    """Give photon noise to images whose sigma far exceeds their mean height above the `floor`.

    Such noise is one-sided, so its variance must vanish at the floor. The network cannot see that
    if all blocks have nearly the same mean. A count is at least one quantisation `step`.
    """
    height = noise.level - floor
    is_sparse = (noise.sigma > MIN_SPARSE_RATIO * height) & (height > 0) & ~noise.spiky
    height = np.where(is_sparse, height, 1)
    gain = np.where(is_sparse, np.maximum(noise.sigma**2 / height, step), noise.gain)
    sigma = np.where(is_sparse, np.sqrt(gain * height), noise.sigma)
    line = np.maximum(noise.brightness - floor[..., None], 0) / height[..., None]
    variance = np.where(is_sparse[..., None], line, noise.variance)
    return replace(noise, sigma=sigma, map_sigma=sigma, gain=gain, variance=variance)


def _limit_dark_knots(curve: np.ndarray) -> np.ndarray:
    """Bound each knot of the darker half relative to the median of the brighter knots."""
    count = curve.shape[1]
    medians = [np.median(curve[:, knot + 1 :], axis=1) for knot in range(count // 2)]
    limits = np.stack(medians, axis=1) + np.log(MAX_DARK_VARIANCE_RATIO)
    return np.hstack([np.minimum(curve[:, : count // 2], limits), curve[:, count // 2 :]])


def _normalise_counts(counts: np.ndarray) -> np.ndarray:
    return np.asarray((counts + 1e-9) / np.sum(counts + 1e-9, axis=1, keepdims=True))


def _extract_mean(
    logs: np.ndarray, weights: np.ndarray, has_noise: np.ndarray, min_variation: float
) -> tuple[np.ndarray, ...]:
    """Return ``exp(logs)`` over its mean, or ones below `min_variation`, and that mean."""
    mean = np.sum(weights * np.exp(logs), axis=1)
    logs = logs - np.log(mean)[:, None]
    is_varying = has_noise & (np.sum(weights * logs**2, axis=1) > min_variation**2)
    return np.exp(logs * is_varying[:, None]), mean


def _fit_slope(knots: np.ndarray, variance: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted Theil–Sen slope of `variance` against `knots`, clipped at zero."""
    low, high = np.triu_indices(knots.shape[1], 1)
    distances = np.maximum(knots[:, high] - knots[:, low], 1e-9)
    slopes = (variance[:, high] - variance[:, low]) / distances
    # Distant pairs are more precise, but those with a saturated knot must not dominate.
    pair_weights = weights[:, low] * weights[:, high] * np.minimum(distances, 5) ** 2
    median = np.quantile(slopes, 0.5, axis=1, weights=pair_weights, method="inverted_cdf")
    return np.asarray(np.maximum(median, 0))


def _decode_spectrum(
    prediction: Prediction, sampler: PatchSampler, has_noise: np.ndarray
) -> np.ndarray:
    """Return the power at evenly spaced frequencies along each grid axis."""
    logs = prediction.spectrum.reshape(-1, len(FREQUENCIES), len(FREQUENCIES)).astype(np.float32)
    shape, bases = [1] * len(sampler.grid), []
    for axis in sampler.plane_axes:
        shape[axis] = min(PLANE_FREQUENCY_COUNT, sampler.grid[axis] // 2 + 1)
        bases.append(build_frequency_interpolation(np.linspace(0, 0.5, shape[axis])).T)
    logs = logs.mean(axis=1) @ bases[0] if sampler.is_folded else bases[0].T @ logs @ bases[1]
    rank, per_image = len(bases), (-1, *[1] * len(bases))
    logs -= np.log(average_spectrum(np.exp(logs), rank)).reshape(per_image)
    # Test the power rather than its logarithm, to detect narrow peaks.
    is_coloured = has_noise & (average_spectrum(np.expm1(logs) ** 2, rank) > MIN_VARIATION**2)
    power = np.exp(logs * is_coloured.reshape(per_image)).reshape(-1, *shape)
    if sampler.depth_axis is None:
        return power
    correlation = np.clip(prediction.correlation, *CORRELATION_RANGE)
    correlation *= has_noise & (np.abs(correlation) > MIN_VARIATION)
    frequencies = np.linspace(0, np.pi, DEPTH_FREQUENCY_COUNT)
    depth_power = compute_correlation_spectrum(correlation, frequencies)
    shape = [DEPTH_FREQUENCY_COUNT if a == sampler.depth_axis else 1 for a in range(len(shape))]
    return np.asarray(power * depth_power.reshape(-1, *shape), np.float32)
