"""A cheap test of where a factorisation is clearly better than a filter network would be."""

import math

import numpy as np

from tvarray.arrays import build_dct_matrix
from tvarray.arrays.cells import build_averaging_matrix, multiply_axes
from tvarray.arrays.windows import Windows
from tvarray.backend import Array, get_namespace
from tvarray.models.low_rank.detection import (
    SPATIAL_BAND,
    build_low_pass_matrices,
)
from tvarray.models.low_rank.factorisation import Factors
from tvarray.models.low_rank.patches import PatchGrid

#: Frames in each tested segment of a patch.
SEGMENT_LENGTH = 32
#: An ideal Wiener filter on DCT blocks of this side stands in for the network.
BLOCK_SIDE = 8
#: A factorisation is reliable if its MSE is below a fraction of that filter's, plus a margin. The
#: network is about as good as the filter on static detail, and far better on what moves.
CHANNEL_MSE_RATIO, STATIC_MSE_RATIO, DYNAMIC_MSE_RATIO, NEGLIGIBLE_MSE = 0.55, 0.9, 0.1, 0.004
#: In a shorter series, a slowly moving object looks static, so the limit is lower.
CONFIDENT_LENGTH = 250
#: The fraction of its noise that a spatial factor retains at least, and a trace typically. The
#: first also covers the error of fitting many factors to a moving object.
MIN_RETAINED_FRACTION, TRACE_RETAINED_FRACTION = 0.35, 0.5
#: Up to this mean square, the residual's excess is attributed to an error of the noise model.
MAX_RESIDUAL_POWER = 1.25


def find_unreliable_segments(
    grid: PatchGrid, factors: Factors, residual: Array, power: Array, is_time: bool
) -> Array:
    """Return a mask, (patches, 1, segments).

    `residual` is the patches minus `factors`, and `power` its mean square in each frame.
    """
    xp, averaging = (
        get_namespace(residual),
        build_averaging_matrix(residual.shape[2], SEGMENT_LENGTH),
    )
    low_pass = grid.transform_planes(residual, build_low_pass_matrices(grid))
    low_power = xp.mean(low_pass * low_pass, axis=1, keepdims=True)
    variance = _estimate_variance(factors, xp.clip(xp.mean(power, axis=2, keepdims=True), 0.1, 1.0))
    power, low_power, variance = (
        multiply_axes(x, {2: averaging}) for x in (power, low_power, variance)
    )
    # Lost signal is mostly smooth, and noise is white. The low band holds about a quarter of
    # the loss, and has also lost the noise that the factors were fitted to.
    tolerance = 3 * math.sqrt(2 * len(averaging) / math.prod(low_pass.shape[1:]))
    rank = xp.sum(factors.basis**2, axis=(1, 2), keepdims=True)
    fitted = rank * MIN_RETAINED_FRACTION * (1 / residual.shape[2] + 1 / low_pass.shape[1])
    excess = low_power - (1 + tolerance - xp.clip(fitted, None, 0.5)) * power
    bias = 4 * SPATIAL_BAND**2 * xp.clip(excess, 0.0, None)
    bias = bias + xp.clip(power - MAX_RESIDUAL_POWER, 0.0, None)
    filter_mse = _estimate_filter_mse(grid, factors, len(averaging), is_time)
    limit = CHANNEL_MSE_RATIO * filter_mse
    if is_time:
        mean = xp.mean(factors.temporal, axis=1, keepdims=True) + xp.zeros_like(factors.temporal)
        static = _estimate_filter_mse(grid, factors._replace(temporal=mean), len(averaging), True)
        limit = STATIC_MSE_RATIO * static + DYNAMIC_MSE_RATIO * (filter_mse - static)
        limit = limit * min(1, residual.shape[2] / CONFIDENT_LENGTH) ** 2
    return variance + bias > limit + NEGLIGIBLE_MSE


def _estimate_variance(factors: Factors, noise_variance: Array) -> Array:
    """Return the noise that the factors retain in each frame, from their degrees of freedom."""
    xp, leverage = get_namespace(factors.basis), factors.basis**2
    spatial = xp.clip(1 - factors.removed / noise_variance, MIN_RETAINED_FRACTION, None)
    rank = xp.sum(leverage, axis=(1, 2), keepdims=True)
    return spatial @ leverage.mT + TRACE_RETAINED_FRACTION * rank / factors.spatial.shape[1]


def _estimate_filter_mse(grid: PatchGrid, factors: Factors, count: int, is_time: bool) -> Array:
    """Return the Wiener filter's MSE in a block of each segment. It does not combine channels."""
    xp, length = get_namespace(factors.spatial), factors.temporal.shape[1]
    matrices = [_build_block_dct(n, max(1, n // BLOCK_SIDE), BLOCK_SIDE) for n in grid.plane_shape]
    spatial = grid.transform_planes(factors.spatial, matrices)
    temporal_dct = _build_block_dct(length, count, BLOCK_SIDE if is_time else 1)
    coefficients = spatial @ multiply_axes(factors.temporal, {1: temporal_dct}).mT
    errors = xp.mean(1 - 1 / (1 + xp.clip(coefficients, -1e6, 1e6) ** 2), axis=1)
    return xp.mean(xp.reshape(errors, (errors.shape[0], 1, count, -1)), axis=3)


def _build_block_dct(length: int, count: int, side: int) -> np.ndarray:
    """Return the matrix that transforms a block at the centre of each of `count` segments."""
    side = min(side, length // count)
    matrix = np.zeros((count, side, length))
    spans = Windows.from_segment_centres(length, count, side).spans
    for block, (start, stop) in zip(matrix, spans, strict=True):
        block[:, start:stop] = build_dct_matrix(side)
    return matrix.reshape(-1, length)
