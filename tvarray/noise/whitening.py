"""The filter that whitens noise of a known spectrum. Its inverse colours white noise."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tvarray.arrays import mirror_indices, take_indices
from tvarray.arrays.interpolation import interpolate_table
from tvarray.backend import Array, convert_like, get_namespace
from tvarray.noise.model import PackedNoise

#: Minimum amplitude relative to the peak. Stronger whitening would sharpen the scene beyond a
#: denoiser's training data, at frequencies that have little noise.
AMPLITUDE_FLOOR = 0.2
#: Relative to the noisiest channel: the minimum amplitude, and that below which there is no noise.
CHANNEL_FLOOR, NOISE_FREE_RATIO = 0.05, 0.003
#: Assumed radius of the impulse response, in pixels.
MAX_HALO = 24


@dataclass(frozen=True)
class WhiteningFilter:
    """Division by an amplitude spectrum, optionally in another basis of the channels.

    Attributes
    ----------
    amplitude : (items, channels, *frequencies), sampled like `Noise.spectrum`
    basis : (items, components, channels), orthonormal
    has_noise : (items, channels, 1, …), for each component
    """

    amplitude: np.ndarray
    basis: np.ndarray | None
    has_noise: np.ndarray

    @classmethod
    def from_noise(cls, noise: PackedNoise, floor: float = AMPLITUDE_FLOOR) -> Self:
        amplitude, (items, channels) = np.sqrt(noise.spectrum), noise.sigma.shape
        # A quantile ignores the narrow spectral peak of stripes.
        peak = np.quantile(amplitude.reshape(items, channels, -1), 0.95, axis=2)
        max_peak = np.maximum(peak.max(axis=1, keepdims=True), 1e-6)
        shape = (items, channels, *[1] * noise.rank)
        amplitude = np.maximum(
            amplitude, np.maximum(floor * peak, CHANNEL_FLOOR * max_peak).reshape(shape)
        )
        basis = noise.basis.mT if noise.needs_basis else None
        return cls(amplitude, basis, (peak > NOISE_FREE_RATIO * max_peak).reshape(shape))

    def get_halo(self, axis: int) -> int:
        return min(2 * (self.amplitude.shape[2 + axis] - 1), MAX_HALO)

    def forward(self, image: Array) -> Array:
        return self._apply_filter(image, -1)

    def inverse(self, noise: Array) -> Array:
        return self._apply_filter(noise, 1)

    def _apply_filter(self, image: Array, exponent: int) -> Array:
        from scipy.fft import next_fast_len

        xp, shape = get_namespace(image), image.shape
        axes = tuple(axis for axis in range(2, image.ndim) if self.amplitude.shape[axis] > 1)
        if self.basis is not None:
            image = mix_channels(self.basis, image)
        positions, crop = {}, [slice(None)] * image.ndim
        for axis in axes:
            # Mirroring to twice the length makes an axis periodic. A long one needs only a halo.
            length, halo = shape[axis], self.get_halo(axis - 2)
            padded = min(next_fast_len(length + 2 * halo, real=True), 2 * length)
            before = (padded - length) // 2
            image = take_indices(image, mirror_indices(np.arange(padded) - before, length), axis)
            frequencies = (np.fft.rfftfreq if axis == axes[-1] else np.fft.fftfreq)(padded)
            positions[axis], crop[axis] = 2 * np.abs(frequencies), slice(before, before + length)
        response = xp.exp(interpolate_table(exponent * np.log(self.amplitude), positions, image))
        if exponent > 0:
            response = response * convert_like(self.has_noise, image)
        if axes:
            # With the default norm, NumPy would transform float32 in float64.
            options = {"s": [image.shape[axis] for axis in axes], "axes": axes, "norm": "ortho"}
            image = xp.fft.rfftn(image, **options) * response
            image = xp.fft.irfftn(image, **options)[tuple(crop)]
        else:
            image = image * response
        return image if self.basis is None else mix_channels(self.basis.mT, image)


def mix_channels(matrix: np.ndarray, image: Array) -> Array:
    """Multiply the channel vector of each pixel by `matrix`."""
    xp = get_namespace(image)
    pixels = xp.reshape(image, (*image.shape[:2], -1))
    return xp.reshape(convert_like(matrix, image) @ pixels, image.shape)
