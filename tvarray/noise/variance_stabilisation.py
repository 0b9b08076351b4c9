"""A variance-stabilising transform for signal-dependent noise, and its unbiased inverse.

The transform is ``∫ dx / √V(x)``, where ``V`` is the variance plus ⅜ of its squared slope. ``V`` is
piecewise linear, so each segment is a generalised Anscombe transform, with a closed form.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from tvarray.backend import Array, convert_like, get_namespace
from tvarray.noise.model import PackedNoise, broadcast_per_channel

ANSCOMBE_OFFSET = 3 / 8
#: A least-squares fit to the remaining bias of the inverse, for Poisson means of 0.01 to 50.
BIAS_COEFFICIENTS = (2.104, -3.166)
#: Minimum of a variance curve relative to its mean. It bounds the slope of the transform.
MIN_RELATIVE_VARIANCE = 0.005


@dataclass(frozen=True)
class VarianceStabiliser:
    """Tables of shape (items, channels, segments), in units of `scale` relative to `level`.

    Attributes
    ----------
    knots, stable_knots : the segment boundaries, before and after the transform
    anchor, stable_anchor : the point of each segment nearest to `level`, to limit rounding errors
    root, slope : ``√V`` at the anchor, and the slope of ``V``
    gain, curvature : the smoothed first and second derivatives of the variance at the anchor
    stabilised_sigma : (items, channels), the noise's standard deviation after `forward`
    """

    level: np.ndarray
    scale: np.ndarray
    knots: np.ndarray
    stable_knots: np.ndarray
    anchor: np.ndarray
    stable_anchor: np.ndarray
    root: np.ndarray
    slope: np.ndarray
    gain: np.ndarray
    curvature: np.ndarray
    stabilised_sigma: np.ndarray

    @classmethod
    def from_noise(cls, noise: PackedNoise) -> Self:
        scale = compute_reference_std(noise)
        scale = np.where(scale > 0, scale, 1)
        knots, variance, gain = _build_curve(noise, scale)
        variance = np.maximum(variance + ANSCOMBE_OFFSET * gain**2, 1e-12)
        widths, last_gain = np.diff(knots), (noise.gain / scale)[..., None]

        def compute_slopes(values: np.ndarray, last: np.ndarray) -> np.ndarray:
            return np.concatenate([0 * last, np.diff(values) / np.maximum(widths, 1e-9), last], 2)

        def repeat_first(values: np.ndarray) -> np.ndarray:  # Segment 0 has no lower knot.
            return np.concatenate([values[..., :1], values], axis=2)

        slope, curvature = compute_slopes(variance, last_gain), compute_slopes(gain, 0 * last_gain)
        bounds = np.pad(knots, [(0, 0), (0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
        anchor = np.clip(0, bounds[..., :-1], bounds[..., 1:])
        dx = anchor - repeat_first(knots)
        root, knot_root = np.sqrt(repeat_first(variance) + slope * dx), np.sqrt(variance)
        # Integrate outwards from `level`, which the transform maps to zero.
        to_knot = 2 * (knots - anchor[..., :-1]) / (knot_root + root[..., :-1])
        steps = to_knot + 2 * (anchor[..., 1:] - knots) / (knot_root + root[..., 1:])
        above = np.cumsum(repeat_first(steps * (knots > 0)), axis=2)
        above -= above[..., :1]
        below = np.cumsum((steps * (knots <= 0))[..., ::-1], axis=2)[..., ::-1]
        stable = above - np.pad(below, [(0, 0), (0, 0), (0, 1)])
        # Below about one photon per pixel, no transform reaches unit variance.
        photons = (noise.sigma / np.maximum(noise.gain, 1e-15 * scale)) ** 2
        sigma = np.clip((2 * photons) ** 0.25, 0.5, 1) * (noise.sigma > 0)
        segments = anchor, stable, root, slope, repeat_first(gain) + curvature * dx, curvature
        return cls(noise.level, scale, knots, stable[..., :-1] + to_knot, *segments, sigma)

    def forward(self, image: Array) -> Array:
        xp, values = get_namespace(image), self._normalise_values(image)
        lookup = _make_segment_lookup(values, self.knots)
        dx, root = values - lookup(self.anchor), lookup(self.root)
        root_sum = root + xp.sqrt(xp.abs(root * root + lookup(self.slope) * dx))
        return lookup(self.stable_anchor) + 2 * dx / root_sum

    def inverse(self, denoised: Array) -> tuple[Array, Array]:
        """Return the mean of the values whose `forward` has the mean `denoised`, and ``V`` there.

        To second order, the algebraic inverse is too low by ``gain / 4`` times the stabilised
        variance. With the higher orders, the mean of Poisson noise is accurate to 0.01 photons.
        """
        xp, lookup = get_namespace(denoised), _make_segment_lookup(denoised, self.stable_knots)
        dy, root = denoised - lookup(self.stable_anchor), lookup(self.root)
        root_change = lookup(self.slope / 2) * dy
        dx, variance = dy * (root + root_change / 2), (root + root_change) ** 2 + 1e-12
        del dy, root, root_change
        gain = lookup(self.gain) + lookup(self.curvature) * dx
        offset_fraction = xp.clip(ANSCOMBE_OFFSET * gain * gain / variance, None, 1.0)
        ratio, (second, third) = xp.sqrt(offset_fraction), BIAS_COEFFICIENTS
        higher_orders = offset_fraction * (1 - ratio) * (second + third * ratio)
        dx = dx + gain / 4 * (1 - offset_fraction + higher_orders)
        return self._restore_units(lookup(self.anchor) + dx), variance

    def invert_algebraically(self, stable: Array) -> Array:
        """Return the values whose `forward` is exactly `stable`."""
        lookup = _make_segment_lookup(stable, self.stable_knots)
        dy = stable - lookup(self.stable_anchor)
        dx = dy * (lookup(self.root) + lookup(self.slope / 4) * dy)
        return self._restore_units(lookup(self.anchor) + dx)

    def compute_variance(self, image: Array) -> Array:
        """Return ``V`` at each value, in units of `scale` squared."""
        values = self._normalise_values(image)
        lookup = _make_segment_lookup(values, self.knots)
        variance = lookup(self.root**2) + lookup(self.slope) * (values - lookup(self.anchor))
        return get_namespace(image).clip(variance, 1e-12, None)

    def compute_std(self, image: Array) -> Array:
        """Return the noise's standard deviation at each value, without the Anscombe offset."""
        xp, values = get_namespace(image), self._normalise_values(image)
        lookup = _make_segment_lookup(values, self.knots)
        dx = values - lookup(self.anchor)
        variance = lookup(self.root**2 - ANSCOMBE_OFFSET * self.gain**2) + lookup(self.slope) * dx
        return broadcast_per_channel(self.scale, image) * xp.sqrt(xp.clip(variance, 0.0, None))

    def _normalise_values(self, image: Array) -> Array:
        centred = image - broadcast_per_channel(self.level, image)
        return centred / broadcast_per_channel(self.scale, image)

    def _restore_units(self, values: Array) -> Array:
        values = broadcast_per_channel(self.scale, values) * values
        return values + broadcast_per_channel(self.level, values)


def compute_reference_std(noise: PackedNoise) -> np.ndarray:
    """Return ``√V`` at `noise.level` for each item and channel, assuming an affine variance."""
    return np.asarray(np.hypot(noise.sigma, ANSCOMBE_OFFSET**0.5 * noise.gain))


def _build_curve(noise: PackedNoise, scale: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the knots, and the variance and its smoothed slope at each, in units of `scale`."""
    last_gain = (noise.gain / scale)[..., None]
    reference = np.where(noise.sigma + noise.gain > 0, (noise.sigma / scale) ** 2, 1)[..., None]
    if not noise.variance.size:  # An affine variance has one knot, at its zero.
        zero = -reference / np.maximum(last_gain, 1e-9)
        return zero, reference + last_gain * zero, last_gain
    knots = (noise.brightness - noise.level[..., None]) / scale[..., None]
    knots = knots + 1e-3 * np.arange(knots.shape[2])  # Knots must be distinct.
    variance = reference * np.maximum(noise.variance, MIN_RELATIVE_VARIANCE)

    def interpolate_variance(values: np.ndarray) -> np.ndarray:
        dx = np.maximum(values[..., None] - knots[..., None, :], 0)
        fractions = np.minimum(dx[..., :-1] / np.diff(knots)[..., None, :], 1)
        dy = fractions @ np.diff(variance)[..., None]
        return np.asarray(variance[..., :1] + dy[..., 0] + last_gain * dx[..., -1])

    # The noise averages the slope over about one standard deviation.
    radius = np.maximum(np.sqrt(variance), 0.5)
    low, high = np.maximum(knots - radius, knots[..., :1]), knots + radius
    gain = (interpolate_variance(high) - interpolate_variance(low)) / (high - low)
    # Noisy values fall below the first knot. Extrapolate by at most one standard deviation,
    # since a lower variance would amplify them into dark spots.
    first_gain = np.maximum(gain[..., :1], 1e-9)
    dx = np.minimum(np.sqrt(variance[..., :1]), variance[..., :1] / first_gain)
    first = knots[..., :1] - dx, variance[..., :1] - first_gain * dx, gain[..., :1]
    return tuple(np.concatenate(p, 2) for p in zip(first, (knots, variance, gain), strict=True))


def _make_segment_lookup(values: Array, knots: np.ndarray) -> Callable[[np.ndarray], Array]:
    """Return a function that indexes a table by the segment of each of `values`."""
    xp, (items, channels, count) = get_namespace(values), knots.shape
    segment = sum(
        xp.astype(values > broadcast_per_channel(knots[..., k], values), xp.int16)
        for k in range(count)
    )
    dtype = xp.__array_namespace_info__().default_dtypes()["indexing"]
    offsets = (count + 1) * np.arange(items * channels).reshape(items, -1)
    offsets = broadcast_per_channel(offsets, values, dtype)
    index = xp.reshape(offsets + xp.astype(segment, dtype), (-1,))
    return lambda table: xp.reshape(
        xp.take(convert_like(table.ravel(), values), index), values.shape
    )
