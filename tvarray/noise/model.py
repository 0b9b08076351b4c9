"""The noise model: the public `Noise`, and its internal form `PackedNoise`."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import numpy as np

from tvarray.arrays.interpolation import interpolate_table
from tvarray.backend import Array, convert_like

#: The frequency at which noise power affects a denoiser most, in radians per pixel.
CRITICAL_FREQUENCY = 1.0
#: Number of knots of an estimated curve that lie in the darkest third of the image.
DARK_KNOT_COUNT = 3
#: Lags at which a correlation is not negligible.
LAGS = np.arange(1, 17)
#: The tables that are sampled along each grid axis.
GRID_TABLES = ("spectrum", "field")
#: Limit on the growth of such a table along an axis, when items with other shapes join its batch.
MAX_REFINEMENT = 4


@dataclass(frozen=True, eq=False, repr=False)
class Noise:
    """Noise with the variance ``sigma² + gain·(value − level)`` at each true value.

    Each of the first four fields is a number, or an array with one value per image of a batch or
    per channel. The others refine the model, and `estimate_noise` sets those that apply. Their
    arrays have as many axes as the image, with length 1 where they are constant.

    Parameters
    ----------
    sigma : float or array
        The standard deviation where the image has the value `level`. It may vary by pixel.
    gain : float or array
        The slope of the variance against intensity: for a camera, the value of one photoelectron.
    level : float or array
        The reference intensity. `estimate_noise` sets it to the mean of the image.
    correlation : float, array or a tuple of those
        The correlation of adjacent pixels along each spatial axis, or one value for all axes. At
        a distance ``d`` it is ``correlation ** d²``.
    spectrum : array, optional
        The power relative to white noise, which replaces `correlation`. Along each spatial or
        time axis, it is sampled at evenly spaced frequencies from 0 to 0.5 cycles per pixel.
    basis : array, optional
        Orthonormal combinations of the channels that have independent noise, along a new first
        axis. `spectrum` then describes these components instead of the channels.
    curve : (array, array), optional
        Ascending intensities, and the variance at each relative to ``sigma²``, both along a new
        first axis. `gain` then applies only above the last intensity.
    field : array, optional
        A factor on the standard deviation, at evenly spaced positions from edge to edge.
    masked : bool or array
        Whether constant regions, such as padding and masks, are noise-free.
    spiky : bool or array
        Whether there are hot or dead pixels, which must not affect their neighbours.
    tails : (bool, bool) or array, optional
        Whether the noise has a heavy tail of dark values, and one of bright values, along a new
        first axis. Isolated pixels on that side are then noise, however far they deviate.

    Notes
    -----
    `estimate_noise` sets `correlation` and `gain` as summaries of `spectrum` and `curve`. To change
    a summary, also set its table to None. A function that receives a nonzero `correlation` or
    `gain` that contradicts its table issues a `UserWarning`, if those are numbers or NumPy arrays.

    Examples
    --------
    A camera with an offset of 100, a read noise of 3 and 2 units per photoelectron:

    >>> import tvarray as tva
    >>> tva.Noise(sigma=3, gain=2, level=100)
    Noise(sigma=3, gain=2, level=100, correlation=0.0)
    """

    sigma: Any
    gain: Any = 0.0
    level: Any = 0.0
    correlation: Any = 0.0
    _: KW_ONLY
    spectrum: Any = None
    basis: Any = None
    curve: Any = None
    field: Any = None
    masked: Any = False
    spiky: Any = False
    tails: Any = None

    def __repr__(self) -> str:
        terms = [
            f"{name}={getattr(self, name)!r}" for name in ("sigma", "gain", "level", "correlation")
        ]
        tables = ("spectrum", "basis", "curve", "field", "tails")
        terms += [f"{name}=..." for name in tables if getattr(self, name) is not None]
        return f"Noise({', '.join(terms)})"


@dataclass(frozen=True)
class PackedNoise:
    """A `Noise` as host arrays whose leading axes are (items, channels).

    Attributes
    ----------
    spectrum, field : with one further axis per grid axis
    basis : (items, channels, components); the last axis is empty for independent channels
    brightness, variance : `Noise.curve`, with its knots along a third axis, which may be empty
    tails : (items, channels, 2), positive for a heavy tail on the dark and on the bright side
    map_sigma : the RMS of the user's `sigma`, which refers to the user's `level`
    """

    sigma: np.ndarray
    gain: np.ndarray
    level: np.ndarray
    spectrum: np.ndarray
    basis: np.ndarray
    brightness: np.ndarray
    variance: np.ndarray
    field: np.ndarray
    masked: np.ndarray
    spiky: np.ndarray
    tails: np.ndarray
    map_sigma: np.ndarray

    @classmethod
    def from_batches(cls, batches: Iterable[Self]) -> Self:
        """Concatenate the items. Each spectrum and sigma map is resampled to one shape."""
        batches = list(batches)
        tables = {f.name: [getattr(batch, f.name) for batch in batches] for f in fields(cls)}
        for name in GRID_TABLES:
            intervals = np.array([table.shape[2:] for table in tables[name]]) - 1
            common = np.lcm.reduce(np.maximum(intervals, 1), axis=0)  # It keeps every knot.
            shape = (1 + np.clip(common, 0, MAX_REFINEMENT * intervals.max(axis=0))).tolist()
            tables[name] = [resample_table(table, shape) for table in tables[name]]
        return cls(*map(np.concatenate, tables.values()))

    def select_items(self, items: np.ndarray) -> Self:
        return type(self)(*(table[items] for table in vars(self).values()))

    def as_white(self, item_sigma: np.ndarray) -> Self:
        """Return uniform white noise of `item_sigma`, keeping `level` and `masked`."""
        sigma = np.broadcast_to(item_sigma[:, None], self.sigma.shape)
        ones = np.ones(sigma.shape + (1,) * self.rank)
        empty = {name: np.ones((*sigma.shape, 0)) for name in ("basis", "brightness", "variance")}
        white = {"gain": 0 * sigma, "spectrum": ones, "field": ones, "spiky": sigma < 0}
        return replace(self, sigma=sigma, map_sigma=sigma, tails=0 * self.tails, **white, **empty)

    @property
    def rank(self) -> int:
        return self.spectrum.ndim - 2

    @property
    def is_signal_dependent(self) -> np.ndarray:
        """One flag per item and channel."""
        return np.asarray((self.gain > 0) | (self.variance != 1).any(axis=2))

    @property
    def component_flags(self) -> list[np.ndarray]:
        """Whether each item has a gain, a curve, a spectrum and a sigma map."""
        tables = self.gain, self.variance != 1, self.spectrum != 1, self.field != 1
        return [np.asarray(table.reshape(len(table), -1).any(axis=1)) for table in tables]

    @property
    def is_uniform_white(self) -> np.ndarray:
        """One flag per item."""
        return np.asarray(~np.any(self.component_flags, axis=0))

    @property
    def is_scaled_white(self) -> np.ndarray:
        """Whether each item's noise is white, and depends less on intensity than on position.

        Part of a strong sigma map is often attributed to the intensity.
        """
        has_gain, has_curve, has_spectrum, _ = self.component_flags
        is_additive = ~has_gain & ~has_curve
        if self.variance.size:
            tables = (t.reshape(*t.shape[:2], -1) for t in (self.variance, self.field**2))
            curve, field = (np.log(np.maximum(t, 1e-12)).std(axis=2) for t in tables)
            is_additive |= (2 * curve < field).all(axis=1)
        return np.asarray(is_additive & ~has_spectrum)

    @property
    def is_coloured(self) -> bool:
        return bool((self.spectrum != 1).any())

    @property
    def has_cross_channel_noise(self) -> np.ndarray:
        """One flag per item."""
        identity = np.eye(*self.basis.shape[1:])
        return np.asarray((self.basis != identity).any(axis=(1, 2)))

    @property
    def needs_basis(self) -> bool:
        return bool(self.has_cross_channel_noise.any())

    @property
    def is_spatially_varying(self) -> bool:
        return bool((self.field != 1).any())

    @property
    def correlation(self) -> np.ndarray:
        """The correlation of adjacent pixels, of shape (grid axes, items, channels)."""
        return compute_lag_correlation(self.spectrum, self.basis if self.needs_basis else None)

    def compute_equivalent_sigma(self, packed: Array) -> Array:
        """Return the sigma of white noise that is as hard to remove, averaged over channels."""
        correlation = np.maximum(self.correlation, 0)
        power = compute_correlation_spectrum(correlation, np.array([CRITICAL_FREQUENCY]))[..., 0]
        sigma = self.sigma * np.sqrt(np.maximum(power, 1 + correlation).prod(axis=0))
        return broadcast_per_channel(sigma.mean(axis=1, keepdims=True), packed)


def resample_table(table: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Interpolate the logarithm of a packed spectrum or sigma map to `shape` along the grid."""
    if table.shape[2:] == tuple(shape):
        return table
    positions = {axis: np.linspace(0, 1, length) for axis, length in enumerate(shape, start=2)}
    logs = interpolate_table(np.log(np.maximum(table, 1e-30)), positions, table)
    return np.broadcast_to(np.exp(logs), (*table.shape[:2], *shape))


def compute_lag_correlation(spectrum: np.ndarray, basis: np.ndarray | None) -> np.ndarray:
    """Return the correlation at lag 1 along each grid axis of a packed `spectrum`."""
    result = np.zeros((spectrum.ndim - 2, *spectrum.shape[:2]))
    for axis, length in enumerate(spectrum.shape[2:]):
        if length > 1:
            power = average_spectrum(np.moveaxis(spectrum, 2 + axis, 2), spectrum.ndim - 3)
            power = power if basis is None else basis**2 @ power
            covariance = average_spectrum(power * np.cos(np.linspace(0, np.pi, length)), 1)
            result[axis] = covariance / (average_spectrum(power, 1) + 1e-30)
    return result.round(6) + 0.0


def compute_correlation_spectrum(correlation: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return the spectrum of ``correlation ** d²`` on a new last axis, at angular `frequencies`."""
    terms = correlation[..., None] ** LAGS**2 @ np.cos(np.outer(LAGS, frequencies))
    return np.asarray(np.maximum(1 + 2 * terms, 1e-4))


def average_spectrum(spectrum: np.ndarray, axis_count: int) -> np.ndarray:
    """Average over the last `axis_count` axes by the trapezoidal rule."""
    for _ in range(axis_count):
        weights = np.ones(spectrum.shape[-1], spectrum.dtype)
        weights[[0, -1]] = 0.5
        spectrum = spectrum @ weights / weights.sum()
    return spectrum


def broadcast_per_channel(table: np.ndarray, packed: Array, dtype: Any = None) -> Array:
    """Copy an (items, channels) `table` to the device of `packed`, to broadcast against it."""
    return convert_like(table.reshape(*table.shape, *[1] * (packed.ndim - 2)), packed, dtype)
