"""What the planes of a stack add to its noise model: a bound on their correlation, and factors.

Each plane may have its own factor on sigma, as after bleach correction or a change of gain.
A cheap statistic finds the planes whose noise seems to differ. It cannot distinguish noise from
fine texture, so the network then measures each plane on its own, and both must agree.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tvarray.arrays import sample_run_indices
from tvarray.backend import Array, Backend, get_namespace, to_host
from tvarray.noise.estimator.sampling import BLOCK, PATCH, PatchSampler, split_blocks
from tvarray.noise.estimator.texture_features import average_last_axis
from tvarray.noise.model import PackedNoise

#: Patches per plane along each axis, and the maximum number of planes, beyond which the factors
#: are interpolated.
MAX_PATCHES_PER_AXIS, MAX_PLANE_COUNT = 3, 1024
#: A smaller log factor is within the error of one plane's estimate.
MIN_LOG_FACTOR = 0.25
#: Up to this depth, `PatchSampler` would take a single pair of planes.
MAX_SHORT_DEPTH = 4
#: The noise's correlation over that of the detail, which unrelated textures dilute.
MAX_CORRELATION_RATIO = 1.5


@lru_cache(maxsize=16)
def build_sampler(grid: tuple[int, ...], spacing: tuple[float, ...]) -> PatchSampler:
    """Return the estimator's sampler. In a short stack, each plane is the first of a pair.

    The variance curve then covers the intensities of all planes, which may be unrelated pages.
    """
    sampler = PatchSampler.from_grid(grid, spacing)
    if (axis := sampler.depth_axis) is None or grid[axis] > MAX_SHORT_DEPTH:
        return sampler
    planes = np.arange(grid[axis])
    pairs = np.column_stack([planes, np.append(planes[1:], planes[-2])]).ravel()
    return replace(sampler, indices=(*sampler.indices[:axis], pairs, *sampler.indices[axis + 1 :]))


def compute_sign_agreement(backend: Backend, patches: Array) -> Array:
    """Return (images, 2): the mean product of the detail's signs in paired planes, and its size."""
    xp, rows = get_namespace(patches), patches[..., 2:, :] - patches[..., :-2, :]
    signs = xp.astype(xp.sign(rows[..., 2:] - rows[..., :-2]), xp.float32)
    product = xp.reshape(signs[:, 0, ...] * signs[:, -1, ...], (*signs.shape[:3:2], -1))
    terms = xp.stack([product, xp.abs(product)], axis=1)
    return average_last_axis(backend, average_last_axis(backend, terms))


def limit_plane_correlation(correlation: np.ndarray, sign_agreement: np.ndarray) -> np.ndarray:
    """Bound the network's `correlation` between planes by that of their detail (arcsine law)."""
    measured = np.sin(np.pi / 2 * sign_agreement[:, 0] / np.maximum(sign_agreement[:, 1], 1e-9))
    limit = MAX_CORRELATION_RATIO * measured
    return np.asarray(np.clip(correlation, np.minimum(limit, 0), np.maximum(limit, 0)))


def get_plane_indices(sampler: PatchSampler) -> tuple[np.ndarray, ...]:
    """Return the indices along each axis that sample every plane of a stack."""
    indices = [np.array([length // 2]) for length in sampler.grid]
    for axis, length in enumerate(sampler.grid):
        if axis in sampler.plane_axes:
            count = min(MAX_PATCHES_PER_AXIS, math.ceil(length / PATCH))
            indices[axis] = sample_run_indices(length, count, PATCH)
        elif axis == sampler.depth_axis:
            indices[axis] = np.linspace(0, length - 1, min(length, MAX_PLANE_COUNT)).astype(int)
    return tuple(indices)


def apply_plane_factors(
    noise: PackedNoise,
    sampler: PatchSampler,
    sample: Array,
    estimate_planes: Callable[[Array, PatchSampler], PackedNoise],
    *,
    are_channels_coupled: np.ndarray,
) -> PackedNoise:
    """Return `noise` with a sigma map along the depth axis, if its planes differ.

    `sample` is the packed stack at `get_plane_indices`. `estimate_planes` runs the network on
    packed 2-D images. Items for which `are_channels_coupled` get one factor for all channels.
    """
    xp, axes = get_namespace(sample), [2 + axis for axis in sampler.plane_axes]
    order = [axis for axis in range(sample.ndim) if axis not in axes] + axes
    plane_shape = tuple(sample.shape[axis] for axis in axes)
    planes = xp.reshape(xp.permute_dims(sample, tuple(order)), (-1, 1, *plane_shape))
    plane_sampler = PatchSampler.from_grid(plane_shape, (1.0, 1.0))
    shape = (*noise.sigma.shape, -1)

    intensity, detail = _measure_blocks(plane_sampler.split_patches(planes)[:, 0, ...])
    intensity, detail = (x.reshape(*shape, x.shape[-1]) for x in (intensity, detail))
    variance = interpolate_variance(noise, intensity)
    log_detail = _compute_median(np.log(np.where(detail > 0, detail, np.nan) ** 2 / variance) / 2)
    deviation = np.nan_to_num(log_detail - _compute_median(log_detail)[..., None])
    if not (np.abs(deviation) > MIN_LOG_FACTOR).any():
        return noise

    expected = noise.sigma[..., None] * np.sqrt(variance.mean(axis=-1))
    measured = estimate_planes(planes, plane_sampler).sigma.reshape(shape)
    log_ratio = np.log(np.where(measured * expected > 0, measured, np.nan) / (expected + 1e-300))
    offset = np.nan_to_num(_compute_median(log_ratio))[..., None]
    log_factor = np.nan_to_num(log_ratio - offset)
    is_confirmed = np.sign(log_factor) * deviation > MIN_LOG_FACTOR
    log_factor = np.where(is_confirmed, log_factor, _select_smaller(log_factor, deviation))
    is_varying = (np.abs(log_factor) > MIN_LOG_FACTOR).any(axis=-1, keepdims=True)
    log_factor = is_varying * (log_factor + offset * (np.abs(offset) > MIN_LOG_FACTOR))
    channel_mean = log_factor.mean(axis=1, keepdims=True)
    factor = np.exp(np.where(are_channels_coupled[:, None, None], channel_mean, log_factor))
    if (factor == 1).all():
        return noise

    rms = np.sqrt(np.mean(factor**2, axis=-1))
    lengths = [-1 if axis == sampler.depth_axis else 1 for axis in range(noise.rank)]
    field = noise.field * (factor / rms[..., None]).reshape(*rms.shape, *lengths)
    sigma = noise.sigma * rms
    return replace(noise, sigma=sigma, map_sigma=sigma, gain=noise.gain * rms**2, field=field)


def _select_smaller(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whichever is nearer to 0, or 0 where their signs differ."""
    return np.asarray(np.median([first, second, np.zeros_like(first)], axis=0))


def _measure_blocks(patches: Array) -> np.ndarray:
    """Return the mean and the mean absolute diagonal detail of each block, on the host."""
    xp, blocks = get_namespace(patches), split_blocks(patches)
    squares = xp.reshape(blocks, (*blocks.shape[:2], BLOCK, BLOCK))
    rows = squares[..., 1::2, :] - squares[..., ::2, :]
    detail = xp.mean(xp.abs(rows[..., 1::2] - rows[..., ::2]), axis=(2, 3))
    return to_host(xp.stack([xp.mean(blocks, axis=2), detail])).astype(float)


def interpolate_variance(noise: PackedNoise, intensity: np.ndarray) -> np.ndarray:
    """Return the variance relative to sigma² at each `intensity`, (items, channels, ...)."""
    variance = np.empty_like(intensity)
    for index in np.ndindex(noise.sigma.shape):
        values = np.nan_to_num(intensity[index], nan=float(noise.level[index]))
        knots, slope = noise.brightness[index], noise.gain[index] / (noise.sigma[index] or 1) ** 2
        excess = slope * np.maximum(values - knots[-1], 0)
        variance[index] = np.interp(values, knots, noise.variance[index]) + excess
    return np.maximum(variance, 1e-6)


def _compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median of the values along the last axis that are not NaN, or NaN if none is."""
    return np.asarray(np.ma.median(np.ma.masked_invalid(values), axis=-1).filled(math.nan))
