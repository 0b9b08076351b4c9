"""Detection of sentinels: values that an image stores in place of a missing reading.

The candidates of each item are its minimum, its maximum and zero. A candidate is a sentinel if

- it is a conventional fill value, and a gap separates it from the other values;
- it is huge, and so is that gap;
- it repeats exactly although the other values are noisy, and either a gap separates it from them,
  or it forms regions or lines whose boundary the noise does not explain.

An item with only two values is a phantom, unless one is unmistakably a fill value. The rules are
first applied to a few lines of each item, so an ordinary image costs no pass beyond the one that
finds its extremes.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from tvarray.arrays.neighbourhood import get_neighbours
from tvarray.backend import (
    Array,
    Backend,
    convert_per_item,
    copy_all_to_host,
    get_namespace,
    sum_per_item,
)

_NINES = (999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 9999999)
_INTEGER_LIMITS = (-(2**15), 1 - 2**15, -(2**31), 1 - 2**31, 2**31 - 1, 2**32 - 1)
_CONVENTIONAL = np.array([*_NINES, *(-value for value in _NINES), *_INTEGER_LIMITS])
#: Sorted, in both precisions. 255, 32767 and 65535 are omitted, because detectors saturate there.
CONVENTIONAL_VALUES = np.union1d(_CONVENTIONAL, _CONVENTIONAL.astype(np.float32))
#: A value of at least this magnitude is huge, as the fill values of GDAL and netCDF are.
MIN_HUGE_MAGNITUDE = 1e9
#: The magnitudes of the default fill values of netCDF and GDAL, to three digits.
DEFAULT_FILL_MAGNITUDES = np.array([9.97e36, 3.40e38, 1.797e308])
#: Minimum gaps, as multiples of the range of the other values: for a conventional value or zero,
#: for any other repeated value, for isolated pixels at the maximum, and for a huge value.
CONVENTIONAL_GAP, REPEATED_GAP, ISOLATED_MAXIMUM_GAP, HUGE_GAP = 0.25, 1, 1e4, 1e6
#: Minimum pixel counts of a repeated value, and of its regions and lines.
MIN_REPEAT_COUNT, MIN_REGION_SIZE = 3, 32
#: Minimum fraction of pixels that are local extrema of a line. It is 2/3 for white noise.
MIN_EXTREMUM_FRACTION = 0.2
#: Minimum number of three adjacent readings from which the noise is judged.
MIN_TRIPLE_COUNT = 16
#: A step is significant above this multiple of the mean step between adjacent readings.
MIN_STEP_RATIO = 3
#: Chance explains zeros up to this multiple of the fraction of adjacent readings that are equal.
MAX_TIE_RATIO = 4
#: Lines per axis and their maximum length: to screen an item, and to confirm a candidate.
SCREENING_LINES, CONFIRMATION_LINES = (4, 2**11), (32, 2**14)
#: Each round can remove one sentinel at each end of the range.
MAX_ROUND_COUNT = 4


class ImageSummary(NamedTuple):
    """The host's view of a packed image.

    Attributes
    ----------
    extremes : (2, items), the minimum and the maximum
    lines : (items, lines, length) for each of the last two grid axes
    """

    extremes: np.ndarray
    lines: list[np.ndarray]

    @classmethod
    def from_image(cls, image: Array, extremes: Array) -> Self:
        """Copy `extremes` and a sample of `image` with one device synchronisation."""
        host_extremes, *lines = _copy_to_host(extremes, *_sample_lines(image, *SCREENING_LINES))
        return cls(host_extremes.astype(float), lines)

    @classmethod
    def from_known_values(cls, backend: Backend, image: Array) -> Self:
        """Ignore NaN. An item that has no other value gets the extremes (inf, -inf)."""
        xp = get_namespace(image)
        return cls.from_image(image, _find_extremes(backend, image, ~xp.isnan(image)))


class Sentinels(NamedTuple):
    """The sentinels of each item: `values`, (count, items), and anything outside `limits`."""

    values: np.ndarray
    limits: tuple[float, float] = (-math.inf, math.inf)

    def extend_beyond_sample(self, low: float, high: float) -> Self:
        """Add the sentinels that a sample of one item, from `low` to `high`, may have missed."""
        if not (span := high - low) > 0:
            return self
        gaps = np.maximum(low - CONVENTIONAL_VALUES, CONVENTIONAL_VALUES - high)
        values = CONVENTIONAL_VALUES[gaps > CONVENTIONAL_GAP * span, None]
        lower, upper = low - HUGE_GAP * span, high + HUGE_GAP * span
        limits = min(lower, -MIN_HUGE_MAGNITUDE), max(upper, MIN_HUGE_MAGNITUDE)
        return type(self)(np.concatenate([self.values, values]), limits)

    def replace_with_nan(self, image: Array, extremes: np.ndarray) -> Array:
        """Return `image` itself if its `extremes` show that it has no sentinel."""
        xp, (low, high), (lower, upper) = get_namespace(image), extremes, self.limits
        for values in self.values[((low <= self.values) & (self.values <= high)).any(axis=1)]:
            image = xp.where(image == convert_per_item(values, image), math.nan, image)
        if (low < lower).any():
            image = xp.where(image < lower, math.nan, image)
        if (high > upper).any():
            image = xp.where(image > upper, math.nan, image)
        return image


class SentinelRule(NamedTuple):
    """How sentinels are found.

    Attributes
    ----------
    is_enabled : whether to detect them
    accepts_repeated : whether a value that is neither conventional nor huge can be one
    has_outliers : whether isolated pixels are hot or dead, unless they have a standard fill value
    sentinels : if set, they replace the detection, so that all tiles of an image agree
    """

    is_enabled: bool = True
    accepts_repeated: bool = True
    has_outliers: bool = False
    sentinels: Sentinels | None = None


def detect_sentinels(
    backend: Backend, image: Array, summary: ImageSummary, rule: SentinelRule
) -> tuple[Sentinels, Array, ImageSummary]:
    """Return the sentinels of a packed `image`, the image with NaN for them, and its summary."""
    values = np.empty((0, image.shape[0]))
    for _ in range(MAX_ROUND_COUNT):
        with np.errstate(all="ignore"):
            suspects = _screen_candidates(summary)
            if not suspects.any():
                break
            confirmed = _confirm_candidates(backend, image, summary, suspects, rule)
        if not confirmed.any():
            break
        detected = np.where(confirmed, _list_candidates(summary.extremes), np.nan)
        image = Sentinels(detected).replace_with_nan(image, summary.extremes)
        summary = ImageSummary.from_known_values(backend, image)
        values = np.concatenate([values, detected])
    return Sentinels(values), image, summary


class _Evidence(NamedTuple):
    """Whether each candidate, (3, items), is a sentinel if it is laid out as each field says."""

    in_any_layout: np.ndarray
    if_repeated: np.ndarray
    if_connected: np.ndarray


def _list_candidates(extremes: np.ndarray) -> np.ndarray:
    """Return (3, items): the minimum, the maximum, and zero if it lies between them, else NaN."""
    zero = np.where((extremes[0] < 0) & (extremes[1] > 0), 0.0, np.nan)
    return np.concatenate([extremes, zero[None]])


def _screen_candidates(summary: ImageSummary) -> np.ndarray:
    """Return the candidates that the sample cannot rule out. It overestimates their gaps."""
    low, high = summary.extremes
    sample = np.concatenate([lines.reshape(len(low), -1) for lines in summary.lines], axis=1)
    if _is_ordinary(summary.extremes, sample):
        return np.zeros((3, len(low)), bool)
    is_inner = (sample > low[:, None]) & (sample < high[:, None])
    inner_low = sample.min(axis=1, where=is_inner, initial=np.inf)
    inner_high = sample.max(axis=1, where=is_inner, initial=-np.inf)
    suspects = np.any(_weigh_evidence(summary, np.array([inner_low, inner_high])), axis=0)
    if not (is_resolved := inner_low < inner_high).all():  # The sample may be all sentinels.
        is_constant = ~(np.fmin.reduce(sample, axis=1) < np.fmax.reduce(sample, axis=1))
        is_special = _is_conventional(summary.extremes) | _is_huge(summary.extremes)
        suspects |= ~is_resolved & (low < high) & (is_constant | is_special.any(axis=0))
    return np.asarray(suspects)


def _is_ordinary(extremes: np.ndarray, sample: np.ndarray) -> bool:
    """Return True, with few operations, if no candidate repeats or lies beyond a wide gap."""
    if (
        sample.shape[1] < 2 * MIN_REPEAT_COUNT
        or np.count_nonzero(sample == 0)
        or not extremes.all()
    ):
        return False
    inner = np.sort(sample, axis=1)[:, [MIN_REPEAT_COUNT - 1, -MIN_REPEAT_COUNT]].T
    distances = np.abs(extremes - inner)
    is_near = (distances > 0) & (distances < REPEATED_GAP * (inner[1] - inner[0]))
    return bool(is_near.all()) and not _is_conventional(extremes).any()


def _confirm_candidates(
    backend: Backend, image: Array, summary: ImageSummary, suspects: np.ndarray, rule: SentinelRule
) -> np.ndarray:
    xp, candidates = get_namespace(image), _list_candidates(summary.extremes)
    low, high = (convert_per_item(values, image) for values in summary.extremes)
    inner = _find_extremes(backend, image, (image > low) & (image < high))
    inner, *lines = _copy_to_host(inner, *_sample_lines(image, *CONFIRMATION_LINES))
    evidence = _weigh_evidence(ImageSummary(summary.extremes, lines), inner.astype(float))
    confirmed = evidence.in_any_layout.copy()
    if rule.has_outliers:  # Isolated huge values are then hot pixels, unless they are a default.
        is_ambiguous = confirmed & ~_is_conventional(candidates) & ~_is_unmistakable(candidates)
        evidence.if_connected[is_ambiguous], confirmed[is_ambiguous] = True, False
    undecided = suspects & ~confirmed & (evidence.if_repeated | evidence.if_connected)
    for row in np.flatnonzero(undecided.any(axis=1) & rule.accepts_repeated):
        # In only some channels, a repeated value is more likely a reading, such as zero photons.
        matches = xp.all(image == convert_per_item(candidates[row], image), axis=1, keepdims=True)
        connected = xp.zeros_like(matches)
        for axis in range(2, image.ndim):
            if image.shape[axis] > 1:
                before, after = get_neighbours(matches, axis)
                connected = connected | (matches & before & after)
        counts = (sum_per_item(xp.astype(mask, image.dtype)) for mask in (matches, connected))
        count, connected_count = copy_all_to_host(*counts)
        is_connected = (count >= MIN_REGION_SIZE) & (connected_count > count / 2)
        is_repeated = is_connected if rule.has_outliers else count >= MIN_REPEAT_COUNT
        confirmed[row] |= evidence.if_connected[row] & is_connected
        confirmed[row] |= evidence.if_repeated[row] & is_repeated
    return np.asarray(confirmed & suspects)


def _weigh_evidence(summary: ImageSummary, inner: np.ndarray) -> _Evidence:
    """Apply the rules, given the `inner` extremes: those of the values between the extremes."""
    extremes, candidates = summary.extremes, _list_candidates(summary.extremes)
    span = np.where(inner[0] < inner[1], inner[1] - inner[0], np.abs(extremes[::-1] - inner))
    distances = np.abs(extremes - inner)
    gaps = distances / span  # NaN if an item has no inner value.
    in_any_layout, if_repeated, if_connected = np.zeros((3, *candidates.shape), bool)
    in_any_layout[:2] = _is_conventional(extremes) & (gaps > CONVENTIONAL_GAP)
    in_any_layout[:2] |= _is_huge(extremes) & (gaps > HUGE_GAP)
    if (is_binary := inner[0] > inner[1]).any():
        is_dominant = CONVENTIONAL_GAP * np.abs(extremes) > np.abs(extremes[::-1])
        in_any_layout[:2] |= is_binary & is_dominant & _is_unmistakable(extremes)
    if_repeated[0] = gaps[0] > np.where(extremes[0] == 0, CONVENTIONAL_GAP, REPEATED_GAP)
    if_repeated[1] = gaps[1] > ISOLATED_MAXIMUM_GAP
    # Without a gap, a region at the maximum is saturated, and so is a lower bound on the signal.
    if_connected[1] = gaps[1] > REPEATED_GAP
    for row in (0, 2):
        matches = (lines == candidates[row, :, None, None] for lines in summary.lines)
        if_connected[row] = sum(mask.sum(axis=(1, 2)) for mask in matches) >= MIN_REPEAT_COUNT
    for row in np.flatnonzero((if_repeated | if_connected).any(axis=1)).tolist():
        items = np.flatnonzero(if_repeated[row] | if_connected[row])
        statistics = _LineStatistics.from_lines(
            [lines[items] for lines in summary.lines], candidates[row, items]
        )
        is_distinct = statistics.has_boundary_step
        if row == 2:  # Clipping cannot produce a value inside the range.
            is_distinct = is_distinct | statistics.exceeds_ties
        else:  # Zero photons are one count below the next value, which is a typical step.
            is_separated = distances[row, items] > MIN_STEP_RATIO * statistics.mean_step
            if_repeated[row, items] &= statistics.is_noisy & is_separated
            is_distinct = is_distinct | is_separated
        if_connected[row, items] &= statistics.is_noisy & is_distinct
    return _Evidence(in_any_layout, if_repeated, if_connected)


class _LineStatistics(NamedTuple):
    """Per item, a comparison of a candidate with the readings, which are all other values."""

    mean_step: np.ndarray
    is_noisy: np.ndarray
    has_boundary_step: np.ndarray
    exceeds_ties: np.ndarray

    @classmethod
    def from_lines(cls, lines: list[np.ndarray], candidate: np.ndarray) -> Self:
        def count_true(mask: np.ndarray) -> np.ndarray:
            return np.asarray(mask.sum(axis=1))

        # Join the lines of each item, with NaN between them.
        padded = (np.concatenate([x, np.full_like(x[..., :1], np.nan)], axis=2) for x in lines)
        values = np.concatenate([x.reshape(len(candidate), -1) for x in padded], axis=1)
        matches = values == candidate[:, None]
        is_reading = ~matches & ~np.isnan(values)
        is_pair = is_reading[:, 1:] & is_reading[:, :-1]
        steps = values[:, 1:] - values[:, :-1]
        sizes, rises, falls = np.abs(steps), is_pair & (steps > 0), is_pair & (steps < 0)
        pair_count, reading_count = count_true(is_pair), count_true(is_reading)
        mean_step = np.where(is_pair, sizes, 0).sum(axis=1, dtype=float) / pair_count

        triple_count = count_true(is_pair[:, 1:] & is_pair[:, :-1])
        is_extremum = (rises[:, 1:] & falls[:, :-1]) | (falls[:, 1:] & rises[:, :-1])
        # Scattered readings on a constant background are sparse events, such as photons.
        is_contiguous = triple_count >= np.maximum(MIN_TRIPLE_COUNT, reading_count / 4)
        is_noisy = is_contiguous & (count_true(is_extremum) > MIN_EXTREMUM_FRACTION * triple_count)

        is_boundary = ~is_pair & (sizes > 0)
        is_significant = is_boundary & (sizes > MIN_STEP_RATIO * mean_step[:, None])
        has_boundary_step = count_true(is_significant) > count_true(is_boundary) / 2
        tie_fraction = 1 - count_true(rises | falls) / pair_count
        match_count = count_true(matches)
        exceeds_ties = match_count > MAX_TIE_RATIO * tie_fraction * (match_count + reading_count)
        return cls(mean_step, is_noisy, has_boundary_step, exceeds_ties)


def _is_conventional(values: np.ndarray) -> np.ndarray:
    return np.asarray((values[..., None] == CONVENTIONAL_VALUES).any(axis=-1))


def _is_huge(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(values) >= MIN_HUGE_MAGNITUDE)


def _is_unmistakable(values: np.ndarray) -> np.ndarray:
    is_default = np.abs(np.abs(values[..., None]) / DEFAULT_FILL_MAGNITUDES - 1) < 1e-3
    return np.asarray(is_default.any(axis=-1) | ((values < 0) & _is_conventional(values)))


def _find_extremes(backend: Backend, image: Array, selection: Array) -> Array:
    xp = get_namespace(image)
    low = backend.extremes(xp.where(selection, image, math.inf))[0, :]
    return xp.stack([low, backend.extremes(xp.where(selection, image, -math.inf))[1, :]])


def _sample_lines(image: Array, line_count: int, max_length: int) -> list[Array]:
    """Return evenly spaced lines, from the first one, along each of the last two grid axes."""
    xp, grid, samples = get_namespace(image), image.shape[2:], []
    if len(grid) > 2:  # Limit the total, which is a power of `line_count`.
        line_count = max(3, round((4 * line_count) ** (1 / (len(grid) - 1))))
    for axis in range(len(grid))[-2:]:
        strides = [max(1, (length - 1) // (line_count - 1)) for length in grid]
        strides[axis] = math.ceil(grid[axis] / max_length)
        lines = image[:, :, *(slice(None, None, stride) for stride in strides)]
        lines = lines if axis == len(grid) - 1 else xp.matrix_transpose(lines)
        samples.append(xp.reshape(lines, (image.shape[0], -1, lines.shape[-1])))
    return samples


def _copy_to_host(*arrays: Array) -> list[np.ndarray]:
    return list(arrays) if isinstance(arrays[0], np.ndarray) else copy_all_to_host(*arrays)
