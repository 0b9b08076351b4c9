"""Refinement of a sigma map that changes abruptly, as in a mosaic or at a detector's seam.

The network's map is smooth, so it spreads a step over about two knots. The local power at the
highest frequencies locates the step: it is an upper bound on the noise, and equals it where the
middle frequencies have no more power. Fine texture can be as white as noise, so the map is never
raised above the network's highest knot nearby.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tvarray.arrays import sample_run_indices
from tvarray.arrays.interpolation import interpolate_table
from tvarray.backend import Array, Backend
from tvarray.noise.estimator.cell_statistics import CellStatistics, build_band_weights
from tvarray.noise.estimator.plane_factors import interpolate_variance
from tvarray.noise.estimator.sampling import PatchSampler
from tvarray.noise.model import PackedNoise, resample_table

#: Side of the cells from which the map is measured, and their maximum count along an axis.
CELL, MAX_CELL_COUNT = 4, 160
#: Planes of a stack whose measurements are averaged.
MAX_PLANE_COUNT = 4
#: A map is refined if its variance exceeds the upper bound by this factor, in this fraction of the
#: image. Chance and the network's error on smooth maps stay below that.
MAX_VARIANCE_RATIO, MIN_VIOLATION_FRACTION = 2, 0.02
#: A map is also refined if adjacent knots differ by this factor, which indicates a step.
MAX_KNOT_RATIO = 2.5
#: The ratio of middle to high frequencies that is attributed to chance.
MAX_WHITE_RATIO = 1.25
#: With less relative power than this at high frequencies, those do not show the noise.
MIN_HIGH_BAND_POWER = 0.6
#: Of the edge-preserving filter: its radius in cells, and the difference in log power that it
#: still averages over. The median of 5×5 cells, which guides it, has an error of 0.16.
FILTER_RADIUS, FILTER_RANGE = 5, 0.35
#: A cell whose log power exceeds that median by more holds an edge of the scene, and is clipped.
MAX_LOG_DEVIATION = 1.5

SampleReader = Callable[[Sequence[np.ndarray]], Array]


def refine_abrupt_field(
    backend: Backend,
    noise: PackedNoise,
    sampler: PatchSampler,
    blocks: CellStatistics,
    read_sample: SampleReader,
    is_complex: bool,
) -> PackedNoise:
    """Refine the sigma map of each item whose `blocks` contradict it.

    `read_sample` returns the packed items at the given indices along each grid axis.
    """
    measures = _compare_with_model(noise, sampler, blocks, is_complex)
    is_abrupt = _detect_violations(measures[0])
    is_abrupt |= _detect_steps(noise.field, sampler) & ~np.isnan(measures[0]).all(axis=(2, 3))
    if not is_abrupt.any():
        return noise
    from scipy import ndimage

    indices = _choose_cell_indices(sampler)
    cells = CellStatistics.from_sample(
        backend, read_sample(indices), indices, sampler.plane_axes, CELL
    )
    measures = _compare_with_model(noise, sampler, cells, is_complex)
    # Refining by a whole factor keeps the network's knots, and so the maps of the other items.
    shape, nearest = list(noise.field.shape[2:]), []
    for axis in sampler.plane_axes:
        centres, interval_count = cells.centres[axis], max(shape[axis] - 1, 1)
        shape[axis] = 1 + interval_count * math.ceil(len(centres) / interval_count)
        knots = np.linspace(0, sampler.grid[axis] - 1, shape[axis])
        nearest.append(np.interp(knots, centres, np.arange(len(centres))).round().astype(int))
    field = resample_table(noise.field, shape).copy()
    table_shape = [n if axis in sampler.plane_axes else 1 for axis, n in enumerate(shape)]
    size = [1, 1, *(5 if axis in sampler.plane_axes else 1 for axis in range(noise.rank))]
    model, ceiling = (
        _average_planes(_sample_log_variance(table, sampler, cells), sampler)
        for table in (noise.field, ndimage.maximum_filter(noise.field, size))
    )
    for index in zip(*np.nonzero(is_abrupt), strict=True):
        high, middle = _filter_preserving_edges(measures[:, *index] + model[index])
        # Texture raises the middle frequencies more than the high ones.
        lower = high - 2 * np.maximum(middle - high - math.log(MAX_WHITE_RATIO), 0)
        refined = np.clip(model[index], np.minimum(lower, ceiling[index]), high)
        change = np.nan_to_num(refined - model[index])
        field[index] *= np.exp(change / 2)[np.ix_(*nearest)].reshape(table_shape)
    return replace(noise, field=field)


def _compare_with_model(
    noise: PackedNoise, sampler: PatchSampler, cells: CellStatistics, is_complex: bool
) -> np.ndarray:
    """Return the log power of both bands over that which `noise` predicts.

    The shape is (2, items, channels, rows, columns). NaN marks an unknown value.
    """
    from scipy.special import digamma

    log_variance = _sample_log_variance(noise.field, sampler, cells)
    log_variance = log_variance + np.log(interpolate_variance(noise, cells.intensity))
    frequencies = dict.fromkeys(
        (2 + a for a in sampler.plane_axes), np.arange(cells.side) / cells.side
    )
    spectrum = _average_planes(
        interpolate_table(noise.spectrum, frequencies, log_variance), sampler
    )
    spectrum = np.broadcast_to(spectrum, (*noise.sigma.shape, cells.side, cells.side))
    pooling = build_band_weights(cells.side)
    band_powers = spectrum.reshape(*noise.sigma.shape, -1) @ pooling
    # The bounds hold for noise that is nearly Gaussian, and independent between channels.
    is_valid = (noise.sigma > noise.gain) & (band_powers[..., 0] > MIN_HIGH_BAND_POWER)
    is_valid &= ~(noise.spiky | noise.tails.any(axis=2) | noise.has_cross_channel_noise[:, None])
    log_sigma, ratios = np.log(np.where(is_valid, noise.sigma, np.nan)), []
    for band, log_power in enumerate((cells.log_high, cells.log_middle)):
        half_count = np.count_nonzero(pooling[:, band]) / 2
        log_bias = digamma(half_count) - np.log(half_count)
        expected = 2 * log_sigma + np.log(band_powers[..., band]) + log_bias
        ratios.append(
            _average_planes(log_power - log_variance, sampler) - expected[..., None, None]
        )
    measures = np.stack(ratios)
    return (measures + np.roll(measures, measures.shape[2] // 2, 2)) / 2 if is_complex else measures


def _sample_log_variance(
    field: np.ndarray, sampler: PatchSampler, cells: CellStatistics
) -> np.ndarray:
    """Return the logarithm of the squared sigma map at each cell."""
    pairs = enumerate(zip(cells.centres, sampler.grid, strict=True), start=2)
    positions = {axis: centres / max(length - 1, 1) for axis, (centres, length) in pairs}
    logs = 2 * np.log(np.maximum(field, 1e-6), dtype=float)
    return np.broadcast_to(interpolate_table(logs, positions, logs), cells.intensity.shape)


def _average_planes(values: np.ndarray, sampler: PatchSampler) -> np.ndarray:
    """Average over the grid axes outside the plane, ignoring NaN."""
    axes = tuple(2 + axis for axis in range(len(sampler.grid)) if axis not in sampler.plane_axes)
    count = np.sum(~np.isnan(values), axis=axes)
    return np.asarray(np.nansum(values, axis=axes) / np.where(count > 0, count, np.nan))


def _detect_violations(high: np.ndarray) -> np.ndarray:
    """Return whether the model exceeds the `high` band of each item and channel, in 2×2 blocks."""
    rows = high[..., ::2, :] + high[..., 1::2, :]
    is_violated = (rows[..., ::2] + rows[..., 1::2]) / 4 < -math.log(MAX_VARIANCE_RATIO)
    max_count = 1 + MIN_VIOLATION_FRACTION * math.prod(is_violated.shape[2:])
    return np.asarray(is_violated.sum(axis=(2, 3)) > max_count)


def _detect_steps(field: np.ndarray, sampler: PatchSampler) -> np.ndarray:
    """Return whether sigma changes by `MAX_KNOT_RATIO` between adjacent knots of `field`."""
    steps = [np.abs(np.diff(np.log(field), axis=2 + axis)) for axis in sampler.plane_axes]
    largest = [step.reshape(*field.shape[:2], -1).max(axis=2, initial=0) for step in steps]
    return np.asarray(np.max(largest, axis=0) > math.log(MAX_KNOT_RATIO))


def _filter_preserving_edges(measures: np.ndarray) -> np.ndarray:
    """Apply a bilateral filter to each of `measures`, guided by the local median of the first."""
    from scipy import ndimage

    is_unknown = np.isnan(measures).any(axis=0)
    if is_unknown.all():
        return np.full_like(measures, np.nan)
    nearest = ndimage.distance_transform_edt(
        is_unknown, return_distances=False, return_indices=True
    )
    bands = measures[:, *nearest].astype(np.float32)
    medians = ndimage.median_filter(bands, (1, 5, 5))
    guide, bands = medians[0], np.minimum(bands, medians + MAX_LOG_DEVIATION)
    padded = np.pad(np.stack([guide, *bands]), [(0, 0), *[(FILTER_RADIUS,) * 2] * 2], "symmetric")
    total, weight_sum = np.zeros_like(bands), np.zeros_like(guide)
    for row, column in np.ndindex(2 * FILTER_RADIUS + 1, 2 * FILTER_RADIUS + 1):
        window = padded[:, row : row + guide.shape[0], column : column + guide.shape[1]]
        weights = np.exp(-0.5 * ((window[0] - guide) / FILTER_RANGE) ** 2)
        total += weights * window[1:]
        weight_sum += weights
    return np.asarray(total / weight_sum)


def _choose_cell_indices(sampler: PatchSampler) -> list[np.ndarray]:
    indices = [np.array([length // 2]) for length in sampler.grid]
    for axis, length in enumerate(sampler.grid):
        if axis in sampler.plane_axes:
            indices[axis] = sample_run_indices(length, min(length // CELL, MAX_CELL_COUNT), CELL)
        elif axis == sampler.depth_axis:
            indices[axis] = sample_run_indices(length, min(length, MAX_PLANE_COUNT), 1)
    return indices
