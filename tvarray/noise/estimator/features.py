"""The estimator's input: DCT band energies and other statistics of each block.

All features are invariant to the scale and the offset of the image.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tvarray.arrays import build_dct_matrix
from tvarray.arrays.neighbourhood import apply_median_filter
from tvarray.backend import (
    Array,
    Backend,
    concatenate_flat,
    convert_like,
    get_cached_constant,
    get_namespace,
)
from tvarray.noise.estimator.sampling import (
    BLOCK,
    BLOCKS_PER_SIDE,
    PATCH,
    PatchSampler,
    merge_blocks,
    split_blocks,
)
from tvarray.noise.estimator.texture_features import (
    FLOOR_BAND_COUNT,
    FLOOR_BAND_STARTS,
    TEXTURE_COUNT,
    average_last_axis,
    compute_log_floor,
    compute_texture_statistics,
)
from tvarray.noise.invalid_pixels import detect_block_spikes

#: First DCT index of each band, by window size. Larger windows resolve low frequencies and stripes.
BAND_STARTS = {BLOCK: (0, 1, 2, 4, 6), 2 * BLOCK: (0, 1, 2, 4), PATCH: (0, 1, 2, 4)}
BAND_COUNT = sum(len(starts) ** 2 - 1 for starts in BAND_STARTS.values()) + FLOOR_BAND_COUNT
#: Features that are the same for all blocks: the mean texture statistics and the quantisation step.
SUMMARY_COUNT = TEXTURE_COUNT + 1
#: Number of per-block statistics, and the index of the first of the two tie fractions among them.
BLOCK_STATISTIC_COUNT, TIE_INDEX = 18, 9
#: Number of features other than bands. The summary is last.
STATISTIC_COUNT = BLOCK_STATISTIC_COUNT + TEXTURE_COUNT + SUMMARY_COUNT
#: Range of the quantisation step in units of the scale. Continuous data has the minimum.
STEP_RANGE = (0.05, 20.0)
#: Intensity quantiles of the variance curve. The bright end has few pixels but much of the noise.
KNOT_QUANTILES = (0, 0.1, 0.35, 0.6, 0.8, 0.92, 0.98, 1)
#: Bound on normalised values, so that their squares fit in float32.
MAX_MAGNITUDE = 1e7
ENERGY_EPSILON = 1e-5


class BlockFeatures(NamedTuple):
    """The features of a batch of single-channel images.

    Attributes
    ----------
    values : (images, blocks, features): statistics, bands, and in a stack the bands of the
        difference between planes
    intensity_weights : (images, blocks, knots), which interpolates `knots` at each block's mean
    knot_positions : (images, knots), `knots` rescaled to [0, 1]
    is_varying : (images, blocks), 0 for a constant block and otherwise 1
    knots : (images, knots), ascending intensities
    scale : (images, 1), the mean absolute gradient of a smooth block, which normalises `values`
    tie_fraction : (images, blocks), the fraction of pixels that equal their neighbour
    floor_and_step : (images, 2), the lowest value, and the smallest step between neighbours
    """

    values: Array
    intensity_weights: Array
    knot_positions: Array
    is_varying: Array
    knots: Array
    scale: Array
    tie_fraction: Array
    floor_and_step: Array


def compute_features(backend: Backend, patches: Array, sampler: PatchSampler) -> BlockFeatures:
    """Compute the features of `patches`, of shape (images, planes, patches, rows, columns)."""
    xp, mean = get_namespace(patches), partial(average_last_axis, backend)
    plane, residual, spikes = _remove_spikes(backend, patches[:, 0, ...])
    blocks = split_blocks(plane)
    vertical = xp.abs(blocks[..., BLOCK:] - blocks[..., :-BLOCK])
    squares = xp.reshape(blocks, (*blocks.shape[:2], BLOCK, BLOCK))
    horizontal = xp.reshape(xp.abs(squares[..., 1:] - squares[..., :-1]), vertical.shape)
    gradient = mean(vertical + horizontal) / 2
    is_varying = gradient > 0
    scale = _compute_quantiles(backend, gradient, is_varying, (0.3,))
    divisor = xp.where(scale > 0, scale, xp.ones_like(scale))

    def normalise_values(values: Array) -> Array:
        scaled = values / xp.reshape(divisor, (-1,) + (1,) * (values.ndim - 1))
        return xp.astype(xp.clip(scaled, -MAX_MAGNITUDE, MAX_MAGNITUDE), xp.float32)

    def average_mask(mask: Array) -> Array:
        return mean(xp.astype(mask, xp.float32))

    normalised = normalise_values(plane - plane[..., :1, :1])
    bands, peakiness = compute_log_bands(backend, normalised)
    log_energy = mean(bands[..., : len(BAND_STARTS[BLOCK]) ** 2 - 1])
    intensity = blocks[..., 0] + mean(blocks - blocks[..., :1])
    knots = _compute_quantiles(backend, intensity, is_varying, KNOT_QUANTILES)
    positions = normalise_values(knots - knots[:, :1])
    weights = _compute_knot_weights(normalise_values(intensity - knots[:, :1]), positions)
    low, high = (reduce(blocks, axis=(1, 2), keepdims=True) for reduce in (xp.min, xp.max))
    residual = normalise_values(residual)
    mean_abs, power = mean(xp.abs(residual)), mean(residual * residual) + ENERGY_EPSILON
    z_score = residual / xp.sqrt(power)[..., None]
    knot_ranks = get_cached_constant(np.linspace, weights, -1, 1, len(KNOT_QUANTILES))
    statistics = [
        log_energy / 3,
        xp.log(mean_abs**2 + ENERGY_EPSILON) / 3 - log_energy / 3,
        xp.log(power / (mean_abs**2 + ENERGY_EPSILON)),
        mean(z_score * z_score * z_score) / 2,
        xp.log1p(mean(normalise_values(spikes) ** 2) / power) / 3,
        xp.log1p(normalise_values(intensity - low[..., 0])) / 2,
        xp.log1p(xp.abs(normalise_values(high[..., 0] - intensity))) / 2,
        xp.log1p(xp.abs(normalise_values(intensity - knots[:, :1]))) / 2,
        backend.matmul(weights, knot_ranks),
        2 * (ties := average_mask(vertical == 0)),
        2 * average_mask(horizontal == 0),
        2 * average_mask(blocks == low),
        2 * average_mask(blocks == high),
        xp.astype(~is_varying, xp.float32),
    ]
    is_stack = patches.shape[1] > 1
    log_count = np.log(min(blocks.shape[1], 1024) / 256) / 2
    for value in (is_stack, sampler.is_folded, np.log(sampler.repeat_factor) / 2, log_count):
        statistics.append(xp.full_like(log_energy, float(value)))
    stacked = xp.reshape(concatenate_flat(statistics), (BLOCK_STATISTIC_COUNT, *log_energy.shape))
    texture = compute_texture_statistics(backend, normalised, peakiness)
    step = xp.min(xp.where(vertical > 0, vertical, high - low), axis=(1, 2))[:, None]
    floor_and_step = xp.concat([low[..., 0], step], axis=1)
    step = xp.clip(normalise_values(step), *STEP_RANGE)
    summary = xp.concat([2 * mean(texture.mT), xp.log(step / STEP_RANGE[0]) / 3], axis=1)
    groups = [
        xp.permute_dims(stacked, (1, 2, 0)),
        _repeat_for_blocks(texture),
        xp.broadcast_to(summary[:, None, :], (*log_energy.shape, SUMMARY_COUNT)),
        (bands - log_energy[..., None]) / 2,
    ]
    if is_stack:
        difference = _remove_spikes(backend, patches[:, 1, ...])[0] - plane
        difference_bands, _ = compute_log_bands(backend, normalise_values(difference) * 0.5**0.5)
        groups.append((difference_bands - log_energy[..., None]) / 2)
    values, positions = xp.concat(groups, axis=-1), positions / (positions[:, -1:] + 1)
    is_varying = xp.astype(is_varying, xp.float32)
    return BlockFeatures(values, weights, positions, is_varying, knots, scale, ties, floor_and_step)


def build_transpose_permutation() -> list[int]:
    """Return the permutation of the features that corresponds to transposing the image."""
    order = list(range(STATISTIC_COUNT))
    order[TIE_INDEX], order[TIE_INDEX + 1] = TIE_INDEX + 1, TIE_INDEX
    for _ in range(2):  # The plane, then the difference between planes.
        for starts in BAND_STARTS.values():
            order += (len(order) - 1 + _transpose_indices(len(starts))[1:]).tolist()
        order += (len(order) + _transpose_indices(len(FLOOR_BAND_STARTS))).tolist()
    return order


def _transpose_indices(side: int) -> np.ndarray:
    return np.arange(side * side).reshape(side, side).T.ravel()


def compute_block_variance(values: Array) -> Array:
    """Recover the normalised variance of each block from `BlockFeatures.values`."""
    xp, sizes = get_namespace(values), (build_band_pooling(BLOCK) > 0).sum(axis=0)
    logs = 2 * values[..., STATISTIC_COUNT : STATISTIC_COUNT + len(sizes)] + 3 * values[..., :1]
    return xp.exp(logs) @ convert_like(sizes / sizes.sum(), values)


def _remove_spikes(backend: Backend, patches: Array) -> tuple[Array, Array, Array]:
    """Median-filter spikes. Also return blocks of the other pixels' residuals, and of theirs."""
    xp = get_namespace(patches)
    median = apply_median_filter(patches, (2, 3))
    residual = split_blocks(patches - median)
    is_spike = detect_block_spikes(backend, residual)
    spikes = xp.where(is_spike, residual, xp.zeros_like(residual))
    return xp.where(merge_blocks(is_spike), median, patches), residual - spikes, spikes


def compute_log_bands(backend: Backend, patches: Array) -> tuple[Array, Array]:
    """Return, for each block, the log band energies of each window that contains it.

    The last bands are the floor of `compute_log_floor`, whose peakiness is returned too.
    """
    xp, matmul, image_count, results = get_namespace(patches), backend.matmul, patches.shape[0], []
    for side in BAND_STARTS:
        dct = get_cached_constant(build_dct_matrix, patches, side)
        pooling = get_cached_constant(build_band_pooling, patches, side)
        count = PATCH // side
        rows = xp.reshape(patches, (-1, side, PATCH))
        spectra = matmul(xp.reshape(matmul(dct, rows), (-1, side)), dct.T)
        power = xp.reshape(spectra * spectra, (-1, side, count, side))
        power = xp.reshape(xp.permute_dims(power, (0, 2, 1, 3)), (-1, side * side))
        logs = xp.log(matmul(power, pooling) + ENERGY_EPSILON)
        logs = xp.reshape(logs, (image_count, -1, count, 1, count, 1, pooling.shape[1]))
        repeats = side // BLOCK
        by_block = xp.broadcast_to(logs, (*logs.shape[:3], repeats, count, repeats, logs.shape[-1]))
        results.append(xp.reshape(by_block, (image_count, -1, logs.shape[-1])))
    log_floor, peakiness = compute_log_floor(backend, patches)
    return xp.concat([*results, _repeat_for_blocks(log_floor)], axis=-1), peakiness


def _repeat_for_blocks(values: Array) -> Array:
    """Expand (images, patches, features) to (images, blocks, features)."""
    xp, (image_count, patch_count, count) = get_namespace(values), values.shape
    shape = image_count, patch_count, BLOCKS_PER_SIDE**2, count
    return xp.reshape(xp.broadcast_to(values[:, :, None, :], shape), (image_count, -1, count))


@cache
def build_band_pooling(side: int) -> np.ndarray:
    """Return (side², bands), which averages DCT energies over each band except DC."""
    starts = BAND_STARTS[side]
    one_hot = np.eye(len(starts))[np.digitize(np.arange(side), starts) - 1]
    pooling = np.kron(one_hot, one_hot)[:, 1:]
    return np.asarray(pooling / pooling.sum(axis=0))


def _compute_quantiles(
    backend: Backend, values: Array, mask: Array, quantiles: tuple[float, ...]
) -> Array:
    """Return `quantiles` of each row where `mask` is true, or its maximum if none is."""
    xp = get_namespace(values)
    ordered = backend.sort(xp.where(mask, values, xp.max(values, axis=1, keepdims=True)))
    last = xp.clip(xp.sum(xp.astype(mask, values.dtype), axis=1, keepdims=True) - 1, 0, None)
    indices = xp.round(last * get_cached_constant(np.array, values, quantiles))
    index_dtype = xp.__array_namespace_info__().default_dtypes()["indexing"]
    return xp.take_along_axis(ordered, xp.astype(indices, index_dtype), axis=1)


def _compute_knot_weights(values: Array, knots: Array) -> Array:
    """Return the weights that interpolate linearly between `knots` at each of `values`."""
    xp = get_namespace(values)
    low, high = knots[:, None, :-1], knots[:, None, 1:]
    ramps = xp.clip((values[..., None] - low) / (high - low + 1e-3), 0, 1)
    one = xp.ones_like(ramps[..., :1])
    return xp.concat([one, ramps], axis=-1) - xp.concat([ramps, 0 * one], axis=-1)
