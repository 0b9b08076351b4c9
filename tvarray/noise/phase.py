"""Demodulation of a complex image, whose noise is white with sigma 1 in each part.

A varying phase turns a smooth magnitude into fringes in both parts, which a denoiser must keep.
Dividing by an estimate of the phase removes them, and leaves circular noise unchanged.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tvarray.arrays import GAUSSIAN_TRUNCATION, smooth_gaussian
from tvarray.arrays.neighbourhood import get_neighbours
from tvarray.backend import (
    Array,
    Backend,
    convert_like,
    convert_per_item,
    copy_all_to_host,
    get_namespace,
    sum_per_item,
    to_host,
)
from tvarray.backend.stencil import slice_axis

#: Size of the window that averages the phase: its Gaussian width to the power of the spatial rank.
#: Under 1% of the noise's power then enters the phase.
WINDOW_SIZE = 16
#: Local power of the quadrature's detail, relative to that of noise: where the phase starts to
#: count as random, where it is fully so, and the limit per pixel, which ignores edges.
RANDOM_PHASE_POWERS, MAX_DETAIL_POWER = (3, 5), 9
#: Below this mean power, the quadrature to a constant phase is only noise.
MIN_QUADRATURE_POWER = 1.3
#: Minimum decrease of `_measure_roughness` that justifies a local phase.
MIN_ROUGHNESS_DECREASE = 0.01


@dataclass(frozen=True)
class Demodulator:
    """Removes the phase of each channel.

    Attributes
    ----------
    constant_phase : (items, channels, 1, …), of the axis that has most of the power
    is_local : (items,), whether a local phase is removed instead, smoothed along the spatial axes
    """

    spacing: tuple[float, ...]
    constant_phase: np.ndarray
    is_local: np.ndarray

    @classmethod
    def from_image(cls, backend: Backend, image: Array, spacing: tuple[float, ...]) -> Self:
        """Prefer a constant phase, since a local one folds a signed signal at its zeros."""
        xp, (real, imaginary) = get_namespace(image), _split_parts(image)
        axes = tuple(range(2, image.ndim))
        moments = (
            xp.mean(a * b, axis=axes, keepdims=True)
            for a, b in [(real, real), (real, imaginary), (imaginary, imaginary)]
        )
        xx, xy, yy = copy_all_to_host(*moments)
        quadrature_power = (xx + yy - np.hypot(xx - yy, 2 * xy)) / 2
        is_local = quadrature_power.mean(axis=(1, *axes)) > MIN_QUADRATURE_POWER
        candidate = cls(spacing, np.arctan2(2 * xy, xx - yy) / 2, is_local)
        if not is_local.any():
            return candidate
        decrease = _measure_roughness(backend, image, spacing)
        decrease -= _measure_roughness(backend, candidate.forward(backend, image), spacing)
        return replace(candidate, is_local=is_local & (decrease > MIN_ROUGHNESS_DECREASE))

    def forward(self, backend: Backend, image: Array) -> Array:
        return _rotate_phase(image, -self._estimate_phase(backend, image))

    def predict_noise(
        self, backend: Backend, image: Array, predict: Callable[[Array], Array]
    ) -> Array:
        """Return the noise in `image`, given a function that predicts it after demodulation."""
        phase = self._estimate_phase(backend, image)
        return _rotate_phase(predict(_rotate_phase(image, -phase)), phase)

    def compute_halo(self) -> list[int]:
        """Cover the windows of the frequency, of the phase and of the quadrature's power."""
        return [
            3 * bool(self.is_local.any()) * (round(GAUSSIAN_TRUNCATION * width) + 1)
            for width in self._widths
        ]

    @property
    def _widths(self) -> list[float]:
        width = WINDOW_SIZE ** (1 / sum(map(math.isfinite, self.spacing)))
        return [width / step for step in self.spacing]

    def _estimate_phase(self, backend: Backend, image: Array) -> Array:
        xp, phase = get_namespace(image), convert_like(self.constant_phase, image)
        if not self.is_local.any():
            return phase
        is_local = convert_per_item(self.is_local, image) > 0
        return xp.where(is_local, self._estimate_local_phase(backend, image), phase)

    def _estimate_local_phase(self, backend: Backend, image: Array) -> Array:
        xp, smooth = get_namespace(image), image
        axes = [2 + a for a, w in enumerate(self._widths) if w and image.shape[2 + a] > 1]
        for axis in axes:
            # Smooth along the local frequency, so that steep phase ramps are not averaged away.
            carrier = self._integrate_frequency(backend, image, axis)
            widths = [w * (2 + a == axis) for a, w in enumerate(self._widths)]
            smooth = smooth_gaussian(backend, _rotate_phase(smooth, -carrier), widths)
            smooth = _rotate_phase(smooth, carrier)
        phase = _compute_phase(smooth)
        # Where no smooth phase fits, each pixel keeps its own, and only its magnitude is denoised.
        real, quadrature = _split_parts(_rotate_phase(image, -phase))
        detail = quadrature
        for axis in axes:
            detail = (2 * detail - xp.add(*get_neighbours(detail, axis))) / math.sqrt(6)
        power = xp.clip(detail * detail, None, MAX_DETAIL_POWER)
        power = smooth_gaussian(backend, power, self._widths)
        low, high = RANDOM_PHASE_POWERS
        fraction = xp.clip((power - low) / (high - low), 0.0, 1.0)
        return phase + fraction * xp.atan2(quadrature, real)

    def _integrate_frequency(self, backend: Backend, image: Array, axis: int) -> Array:
        """Return the cumulative sum of the local mean phase step along `axis`."""
        xp = get_namespace(image)
        previous = _compute_phase(slice_axis(image, axis, 0, -1))
        steps = _rotate_phase(slice_axis(image, axis, 1, None), -previous)
        frequency = _compute_phase(smooth_gaussian(backend, steps, self._widths))
        return xp.cumulative_sum(frequency, axis=axis, include_initial=True)


def compute_magnitude(packed: Array) -> Array:
    return get_namespace(packed).hypot(*_split_parts(packed))


def _split_parts(packed: Array) -> tuple[Array, Array]:
    half = packed.shape[1] // 2
    return packed[:, :half, ...], packed[:, half:, ...]


def _compute_phase(packed: Array) -> Array:
    real, imaginary = _split_parts(packed)
    return get_namespace(packed).atan2(imaginary, real)


def _rotate_phase(packed: Array, angle: Array) -> Array:
    xp, (real, imaginary) = get_namespace(packed), _split_parts(packed)
    cos, sin = xp.cos(angle), xp.sin(angle)
    return xp.concat([cos * real - sin * imaginary, sin * real + cos * imaginary], axis=1)


def _measure_roughness(backend: Backend, image: Array, spacing: tuple[float, ...]) -> np.ndarray:
    """Return the mean log gradient energy of each item, after slight smoothing to reduce noise."""
    smooth = smooth_gaussian(backend, image, [1 / step for step in spacing])
    energy = backend.gradient_energy(backend.asarray(smooth), spacing)
    logs = get_namespace(energy).log1p(10 * energy)
    return np.asarray(to_host(sum_per_item(logs)) / math.prod(logs.shape[1:]), float)
