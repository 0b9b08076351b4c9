"""Detection of exact repeats: frames, rows, columns or channels that equal their predecessor.

Nearest-neighbour enlargement, a conversion of the frame rate and saving grey as colour repeat each
value with its noise. Such an image is denoised without its repeats, which are then restored.
A *slice* is the part of a packed item at one index of its channel axis or of a grid axis.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tvarray.arrays import take_indices
from tvarray.backend import Array, copy_all_to_host, get_namespace
from tvarray.backend.stencil import slice_axis

#: Fewer repeats along a grid axis hardly correlate the noise.
MIN_REPEAT_FRACTION = 0.1
#: A plane that is smaller without its repeats, or that is enlarged more, is a noise-free mosaic.
MIN_PLANE_SIDE, MAX_ENLARGEMENT = 32, 8
#: With fewer distinct values, an image is a test pattern, such as a chessboard or a bar code.
MIN_VALUE_COUNT = 5
#: The approximate number of lines along each axis that are screened for repeats.
SCREENING_LINE_COUNT = 36


class SliceStatistics(NamedTuple):
    """Along one axis: (items, slices), or (items, channels, slices) for the extremes."""

    is_changed: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def is_varying(self) -> np.ndarray:
        return np.asarray((self.low < self.high).any(axis=1))


@dataclass(frozen=True)
class Repeats:
    """The repeats of one item.

    Attributes
    ----------
    run_lengths : for the channel axis and each grid axis, the lengths of the runs of equal slices.
        The parts of a complex channel count as one slice.
    is_real : whether the item has a complex dtype, and an imaginary part of zero
    """

    run_lengths: tuple[tuple[int, ...], ...]
    is_real: bool = False

    @classmethod
    def from_statistics(
        cls, statistics: Sequence[SliceStatistics], item: int, is_complex: bool
    ) -> Self | None:
        """Return the repeats of `item`, or None if it has none."""
        channels, *grid_axes = statistics
        is_changed = channels.is_changed[item].reshape(1 + is_complex, -1).any(axis=0)
        is_real = is_complex and _is_imaginary_part_zero(channels)[item]
        runs = [_find_runs(axis.is_changed[item], axis.is_varying[item]) for axis in grid_axes]
        plane = sorted(runs, key=len)[-2:]
        if len(plane) < 2 or any(
            len(axis) < max(MIN_PLANE_SIDE, sum(axis) / MAX_ENLARGEMENT) for axis in plane
        ):
            runs = [(1,) * sum(axis) for axis in runs]
        run_lengths = (tuple(_measure_runs(is_changed).tolist()), *runs)
        return (
            cls(run_lengths, bool(is_real)) if is_real or max(map(max, run_lengths)) > 1 else None
        )

    @property
    def first_indices(self) -> list[np.ndarray]:
        """The index of the first slice of each run, along each axis."""
        return [np.cumsum(runs) - runs for runs in self.run_lengths]

    @property
    def run_indices(self) -> list[np.ndarray]:
        """The run of each slice, along each axis."""
        return [np.repeat(np.arange(len(runs)), runs) for runs in self.run_lengths]

    @property
    def grid_factors(self) -> list[float]:
        """The mean length of a run along each grid axis."""
        return [sum(runs) / len(runs) for runs in self.run_lengths[1:]]

    def keep_channels(self) -> Self:
        """Return only the repeats along the grid axes."""
        return type(self)(((1,) * sum(self.run_lengths[0]), *self.run_lengths[1:]))

    def restore_repeats(
        self, packed: Array, grid_runs: Sequence[np.ndarray] | None = None
    ) -> Array:
        """Repeat the distinct slices in `packed`. `grid_runs` replaces those of `run_indices`."""
        xp, (channel_runs, *all_grid_runs) = get_namespace(packed), self.run_indices
        part_count = packed.shape[1] // len(self.run_lengths[0])
        channels = np.ravel(
            len(self.run_lengths[0]) * np.arange(part_count)[:, None] + channel_runs
        )
        for axis, indices in enumerate([channels, *(grid_runs or all_grid_runs)], start=1):
            if len(indices) > packed.shape[axis]:
                packed = take_indices(packed, indices, axis)
        return xp.concat([packed, xp.zeros_like(packed)], axis=1) if self.is_real else packed


def detect_repeats(packed: Array, is_complex: bool) -> list[Repeats | None]:
    """Return the repeats of each item. An ordinary image costs no pass over its values."""
    suspects = screen_for_repeats(packed, is_complex)
    if not suspects.any():
        return [None] * len(suspects)
    statistics = measure_slices(packed)
    return [
        Repeats.from_statistics(statistics, item, is_complex) if is_suspect else None
        for item, is_suspect in enumerate(suspects)
    ]


def screen_for_repeats(packed: Array, is_complex: bool) -> np.ndarray:
    """Return whether each item may have repeats, judged from a few lines along each axis."""
    axes, grid = range(1, packed.ndim), packed.shape[2:]
    count = math.ceil(SCREENING_LINE_COUNT ** (1 / max(len(grid) - 1, 1)))
    lattice = [slice(step // 2, None, step) for step in (max(1, n // count) for n in grid)]
    samples = [packed[:, :, *lattice[: a - 2], :, *lattice[a - 1 :]] for a in axes[1:]]
    samples = samples if isinstance(packed, np.ndarray) else copy_all_to_host(*samples)
    suspects = np.zeros(packed.shape[0], bool)
    for axis, sample in zip(axes, [samples[-1], *samples], strict=True):
        if sample.shape[axis] > 1:
            slices = np.moveaxis(sample, axis, 1).reshape(len(sample), sample.shape[axis], -1)
            slices = np.where(np.isnan(slices), np.inf, slices)
            is_repeat = (slices[:, 1:] == slices[:, :-1]).all(axis=2)
            if is_repeat.any():
                suspects |= (is_repeat & (slices != slices[..., :1]).any(axis=2)[:, 1:]).any(axis=1)
    if is_complex:
        imaginary = np.nan_to_num(samples[-1][:, packed.shape[1] // 2 :])
        suspects |= ~imaginary.reshape(len(suspects), -1).any(axis=1)
    for item in np.flatnonzero(suspects):
        suspects[item] = len(np.unique(samples[-1][item])) >= MIN_VALUE_COUNT
    return suspects


def measure_slices(packed: Array) -> list[SliceStatistics]:
    """Return the statistics of the channel axis and of each grid axis. NaN counts as zero."""
    xp, results = get_namespace(packed), []
    packed = xp.where(xp.isnan(packed), 0.0, packed)
    for axis in range(1, packed.ndim):
        others = tuple(other for other in range(1, packed.ndim) if other != axis)
        differs = slice_axis(packed, axis, 1, None) != slice_axis(packed, axis, 0, -1)
        results.append(xp.astype(xp.any(differs, axis=others), packed.dtype))
        grid_axes = tuple(other for other in others if other > 1)
        for reduce in (xp.min, xp.max):
            extremes = reduce(packed, axis=grid_axes)
            results.append(xp.reshape(extremes, (packed.shape[0], -1, packed.shape[axis])))
    host = copy_all_to_host(*results)
    return [
        SliceStatistics(np.pad(changed > 0, [(0, 0), (1, 0)]), low, high)
        for changed, low, high in zip(host[::3], host[1::3], host[2::3], strict=True)
    ]


def _is_imaginary_part_zero(channels: SliceStatistics) -> np.ndarray:
    magnitude = np.maximum(-channels.low, channels.high)[:, 0]
    return np.asarray(~magnitude[:, magnitude.shape[1] // 2 :].any(axis=1))


def _measure_runs(is_first: np.ndarray) -> np.ndarray:
    """Return the run lengths. Slice 0 starts a run, whatever `is_first` says."""
    return np.diff([0, *(1 + np.flatnonzero(is_first[1:])), len(is_first)])


def _find_runs(is_changed: np.ndarray, is_varying: np.ndarray) -> tuple[int, ...]:
    """Return the run lengths along a grid axis.

    Constant slices are padding, and a run far longer than the typical one is an overlay, such as a
    colour bar. Neither repeats noise, so each of their slices is a run.
    """
    lengths = _measure_runs(is_changed | ~is_varying)
    is_varying_run = is_varying[np.cumsum(lengths) - 1]
    if is_varying_run.any():
        is_overlay = lengths > 2 * np.median(lengths[is_varying_run]) + 1
        lengths = np.repeat(np.where(is_overlay, 1, lengths), np.where(is_overlay, lengths, 1))
    has_repeats = len(is_changed) - len(lengths) >= MIN_REPEAT_FRACTION * is_varying.sum()
    return tuple(lengths.tolist()) if has_repeats else (1,) * len(is_changed)
