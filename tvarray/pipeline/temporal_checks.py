"""Tests on the residual of a time series, for losses that are too faint to see in one frame.

Arrays are packed, with time as their first grid axis, and NaN where pixels are missing. `simulated`
is pure noise of the image's kind, which calibrates each test.
"""

import math

import numpy as np

from tvarray.arrays.cells import build_averaging_matrix, multiply_axes
from tvarray.arrays.missing_values import compute_nanmean
from tvarray.backend import Array, get_namespace

#: Fewer frames do not give a standard error.
MIN_FRAME_COUNT = 16
#: The side of the regions whose traces are tested, in pixels, and the frames of a slow event.
REGION_SIDE, SLOW_EVENT_LENGTH = 6, 8
#: The probability that the trace of a region fails by chance, if its noise is Gaussian.
FALSE_ALARM_RATE = 1e-3
#: A z-score is clipped at this, so that a few replaced hot pixels do not dominate.
MAX_Z_SCORE = 6


def measure_mean_shift(residual: Array, simulated: Array) -> np.ndarray:
    """Return the RMS of the residual's temporal mean in standard errors, for each item."""

    def compute_mean_square_z(values: Array) -> np.ndarray:
        xp, (values, count) = get_namespace(values), _zero_missing(values)
        mean = xp.sum(values, axis=2, keepdims=True) / count
        variance = xp.sum(values * values, axis=2, keepdims=True) / count - mean * mean
        variance = xp.where((variance > 0) & (count >= MIN_FRAME_COUNT), variance, math.nan)
        return compute_nanmean(xp.clip(count * mean * mean / variance, None, MAX_Z_SCORE**2))

    null = np.maximum(compute_mean_square_z(simulated), 1)
    return np.asarray(np.sqrt(compute_mean_square_z(residual) / null))


def measure_lost_traces(residual: Array, simulated: Array) -> np.ndarray:
    """Return the fraction of small regions whose residual trace has an event, for each item.

    Both arrays must have noise of about unit variance.
    """
    from scipy.special import ndtri

    xp = get_namespace(residual)
    sides = enumerate(residual.shape[3:], start=3)
    regions = {axis: build_averaging_matrix(length, REGION_SIDE) for axis, length in sides}

    def compute_traces(values: Array) -> Array:
        filled, count = _zero_missing(values)
        return multiply_axes(
            _zero_missing(values - xp.sum(filled, axis=2, keepdims=True) / count)[0], regions
        )

    segments = {2: build_averaging_matrix(residual.shape[2], SLOW_EVENT_LENGTH)}
    # The responses to a spike, to a blurred onset and to a slow event.
    responses = [
        (traces, traces[:, :, 1:, ...] - traces[:, :, :-1, ...], multiply_axes(traces, segments))
        for traces in map(compute_traces, (residual, simulated))
    ]
    is_lost = None
    for observed, null in zip(*responses, strict=True):
        # The trace's own spread is the scale if it is larger, as where noise was underestimated.
        spread = math.sqrt(math.pi / 2) * xp.mean(xp.abs(observed), axis=2)
        null_std = xp.sqrt(xp.mean(null * null, axis=tuple(range(2, null.ndim)), keepdims=True))
        threshold = -ndtri(FALSE_ALARM_RATE / (2 * len(responses[0]) * observed.shape[2]))
        scale = xp.maximum(spread, null_std[:, :, 0, ...])
        has_event = xp.max(xp.abs(observed), axis=2) > float(threshold) * scale
        is_lost = has_event if is_lost is None else is_lost | has_event
    return compute_nanmean(xp.astype(is_lost, residual.dtype))


def _zero_missing(values: Array) -> tuple[Array, Array]:
    """Also return the number of valid frames of each pixel, or 1 if there are none."""
    xp = get_namespace(values)
    is_valid = ~xp.isnan(values)
    count = xp.sum(xp.astype(is_valid, values.dtype), axis=2, keepdims=True)
    return xp.where(is_valid, values, 0.0), xp.clip(count, 1.0, None)
