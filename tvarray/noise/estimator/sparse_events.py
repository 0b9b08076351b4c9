"""Photon noise of images that hold nothing but isolated counts or analogue pulses on a baseline.

The network works on blocks, most of which then have no event, and takes pulses for hot pixels.
The moments of the whole sample give the rate and the gain directly.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tvarray.backend import Array, Backend, get_namespace, to_host
from tvarray.noise.estimator.sampling import split_blocks
from tvarray.noise.estimator.texture_features import average_last_axis
from tvarray.noise.model import PackedNoise
from tvarray.noise.wiener import NORMAL_MAD

#: The skewness of Poisson counts at 0.25 per pixel.
MIN_SKEWNESS = 2
#: An event exceeds the baseline by this multiple of the read noise.
EVENT_SIGMAS = 4
#: The fraction of pixels with an event. Fewer are cosmic rays, hot pixels or point sources.
EVENT_FRACTIONS = (0.001, 0.2)
#: A patch with this many times the median count of events is ignored. It holds a bright object, or
#: the blanking at the end of a scan line.
MAX_COUNT_RATIO = 3
#: The minimum fraction of patches that remain, and the maximum fraction of their variance that is
#: not due to events. Otherwise they are only the dark background of an ordinary image.
MIN_TYPICAL_FRACTION, MAX_READ_FRACTION = 0.75, 0.3
#: Limits on the correlation of the events: along the better axis and between planes, which
#: excludes spots and hot pixels, and along the other axis, where a pulse may span two pixels.
MAX_CORRELATION, MAX_SCAN_CORRELATION = 0.25, 0.6
#: The 95th percentile of the blocks' deviation from the baseline, relative to the read noise.
#: It is 0.25 for noise alone. More is an image, on which the events are hot pixels.
MAX_BASELINE_VARIATION = 0.75
#: Minimum coefficient of variation of analogue pulses. Hot pixels that saturate have none.
MIN_AMPLITUDE_VARIATION = 0.2


class _PhotonNoise(NamedTuple):
    variance: float
    gain: float
    level: float


def compute_skewness(backend: Backend, patches: Array, scale: Array) -> Array:
    """Return the skewness of each image of `patches`, whose noise has about this `scale`."""
    xp, count = get_namespace(patches), patches.shape[0]
    values = xp.reshape(patches[:, 0, ...], (count, -1))
    values = (values - values[:, :1]) / xp.where(scale > 0, scale, xp.ones_like(scale))
    values = xp.astype(xp.clip(values, -1e7, 1e7), xp.float32)

    def average_values(terms: Array) -> Array:
        rows = average_last_axis(backend, xp.reshape(terms, (count, -1, patches.shape[-1] ** 2)))
        return average_last_axis(backend, rows[:, None, :])

    values = values - average_values(values)
    squares = values * values
    return average_values(squares * values) / (average_values(squares) ** 1.5 + 1e-30)


def model_sparse_events(noise: PackedNoise, patches: Array, skewness: np.ndarray) -> PackedNoise:
    """Replace the single-channel `noise` of each image of `patches` that has only sparse events."""
    suspects = np.flatnonzero((skewness > MIN_SKEWNESS) & (noise.sigma > 0))
    if not suspects.size:
        return noise
    host = to_host(patches)
    noise = replace(noise, **{name: table.copy() for name, table in vars(noise).items()})
    for index in suspects:
        if photons := _measure_events(host[index].astype(float)):
            variance = np.linspace(0, 4, noise.variance.shape[2])
            knots = photons.level + (variance - 1) * photons.variance / photons.gain
            noise.sigma[index] = noise.map_sigma[index] = photons.variance**0.5
            noise.gain[index], noise.level[index] = photons.gain, photons.level
            noise.brightness[index], noise.variance[index] = knots, variance
            noise.spectrum[index] = noise.field[index] = 1
            noise.masked[index] = noise.spiky[index] = noise.tails[index] = 0
    return noise


def _measure_events(planes: np.ndarray) -> _PhotonNoise | None:
    """Return the noise of (planes, patches, rows, columns), or None if it is of another kind."""
    median = np.median(planes[0])
    read_sigma = np.median(np.abs(planes[0] - median)) / NORMAL_MAD
    is_event = planes > median + EVENT_SIGMAS * read_sigma
    heights = (planes[0] - median) * is_event[0]
    if not heights.any():
        return None
    counts = heights.sum(axis=(1, 2)) / np.median(heights[is_event[0]])
    is_typical = counts <= MAX_COUNT_RATIO * (np.median(counts) + MAX_COUNT_RATIO)
    planes, is_event = planes[:, is_typical], is_event[:, is_typical]
    if not EVENT_FRACTIONS[0] < is_event[0].mean() < EVENT_FRACTIONS[1]:
        return None
    mask, values = is_event[0], planes[0] - median
    scene, scan = sorted(_compute_covariance(values, axis) for axis in (1, 2))
    correlations = [_compute_covariance(1.0 * mask, axis) / mask.var() for axis in (1, 2)]
    persistence = _compute_covariance(1.0 * is_event, 0) / mask.var() if len(planes) > 1 else 0
    baseline = values[~mask].mean()
    blocks = split_blocks(np.where(mask, 0, values - baseline)[None]).mean(axis=2)
    if (
        max(min(correlations), scene / values.var(), persistence) > MAX_CORRELATION
        or is_typical.mean() < MIN_TYPICAL_FRACTION
        or values[~mask].var() > MAX_READ_FRACTION * values.var()
        or max(correlations) > MAX_SCAN_CORRELATION
        or np.quantile(np.abs(blocks), 0.95) > MAX_BASELINE_VARIATION * read_sigma
        or (read_sigma and values[mask].std() < MIN_AMPLITUDE_VARIATION * values[mask].mean())
    ):
        return None
    # The scene correlates neighbours along both axes, and a long pulse only along one.
    variance = values.var() - max(scene, 0) + 2 * (scan - scene)
    gain = (variance - values[~mask].var()) / (values.mean() - baseline)
    return _PhotonNoise(variance, gain, median + values.mean()) if gain > 0 else None


def _compute_covariance(values: np.ndarray, axis: int) -> float:
    centred = np.moveaxis(values - values.mean(), axis, 0)
    return float(np.mean(centred[1:] * centred[:-1]))
