"""A shortcut for many channels: the noise is what the other channels cannot predict.

This is faster and more precise than running the network on every channel, but it holds only for
white noise that is independent between channels. The network checks that on a few channels.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvarray.arrays import take_indices
from tvarray.backend import Array, convert_like, get_namespace, slice_axis, to_host
from tvarray.noise.estimator.sampling import PATCH, PatchSampler
from tvarray.noise.model import PackedNoise

#: The channel count from which the shortcut is tried, and the count that the network checks.
MIN_CHANNEL_COUNT, CHECKED_CHANNEL_COUNT = 24, 7
#: The regression needs this many pixels for each channel.
MIN_PIXELS_PER_CHANNEL = 8
#: The largest log ratio of the two estimates of sigma on a checked channel.
MAX_LOG_RATIO = 0.15


def estimate_by_regression(
    sample: Array, sampler: PatchSampler, estimate_channels: Callable[[Array], PackedNoise]
) -> PackedNoise | None:
    """Return the noise of a packed `sample`, or None if the shortcut does not apply to it."""
    xp, (item_count, channel_count, *grid) = get_namespace(sample), sample.shape
    pixel_count = min(math.prod(grid), math.prod(sampler.grid))
    if (
        item_count > 1
        or sampler.is_folded
        or not MIN_CHANNEL_COUNT <= channel_count <= pixel_count / MIN_PIXELS_PER_CHANNEL
    ):
        return None
    sigma = _regress_details(sampler.split_patches(sample), pixel_count)
    if sigma is None:
        return None
    ranks = np.linspace(0, channel_count - 1, CHECKED_CHANNEL_COUNT).astype(int)
    checked = np.argsort(sigma)[ranks]
    noise = estimate_channels(take_indices(sample, checked, 1))
    per_channel = PackedNoise(*(table.swapaxes(0, 1) for table in vars(noise).values()))
    is_plain = per_channel.is_uniform_white & ~(noise.spiky[0] | noise.tails[0].any(axis=1))
    log_ratio = np.log((noise.sigma[0] + 1e-300) / sigma[checked])
    if is_plain.mean() < 2 / 3 or np.abs(log_ratio).max() > MAX_LOG_RATIO:
        return None
    index = np.full(channel_count, is_plain.argmax())
    noise = PackedNoise(*(table[:, index] for table in vars(noise).values()))
    level = to_host(xp.mean(sample, axis=tuple(range(2, sample.ndim)))).astype(float)
    brightness = noise.brightness + (level - noise.level)[..., None]
    tables = {"sigma": sigma[None], "map_sigma": sigma[None], "basis": np.eye(channel_count)[None]}
    return replace(noise, level=level, brightness=brightness, **tables)


def _regress_details(patches: Array, pixel_count: int) -> np.ndarray | None:
    """Return each channel's sigma, or None if one has NaN, or is constant or redundant."""
    xp, channel_count, detail = get_namespace(patches), patches.shape[0], patches
    for axis in (3, 4):  # The finest diagonal detail has the least signal.
        detail = slice_axis(detail, axis, 1, PATCH) - slice_axis(detail, axis, 0, PATCH - 1)
    detail = xp.reshape(detail, (channel_count, -1))
    scale = xp.max(xp.abs(detail), axis=1, keepdims=True)
    detail = detail / xp.where(scale > 0, scale, math.nan)
    covariance = to_host(detail @ detail.mT).astype(float)
    if not np.isfinite(covariance).all():
        return None
    eigenvalues, vectors = np.linalg.eigh(covariance)
    if eigenvalues[0] < 1e-6 * eigenvalues[-1]:
        return None
    precision = (vectors / eigenvalues) @ vectors.T
    residual = convert_like(precision / precision.diagonal()[:, None], detail) @ detail
    # The mean absolute value is less sensitive to sparse signal than the RMS. Adjacent details are
    # correlated, so that the fit removes 2.25 degrees of freedom for each channel.
    deviation = to_host(xp.mean(xp.abs(residual), axis=1) * scale[:, 0]).astype(float)
    aspect = 2.25 * channel_count / pixel_count
    # The noise of the predictors inflates the residual by the channel's leverage on the signal.
    root = np.sqrt(precision.diagonal() * (1 - aspect))
    eigenvalues, vectors = np.linalg.eigh(root[:, None] * covariance * root)
    leverage = vectors**2 @ ((1 - 1 / eigenvalues) * (eigenvalues > (1 + aspect**0.5) ** 2))
    return np.asarray(deviation * np.sqrt(math.pi / 8 * (1 - leverage) / (1 - aspect)))
