"""Normalisation of images that have far fewer photons than pixels.

No transform of single values makes such noise Gaussian, so a denoiser keeps chance clusters of
photons as spots. Each photon is therefore first spread over the narrowest kernel that holds a few
others. That leaves bright structures sharp, and keeps the noise's power at low frequencies.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from tvarray.arrays import GAUSSIAN_TRUNCATION, smooth_gaussian_zero_padded
from tvarray.backend import Array, Backend, get_namespace
from tvarray.noise.model import PackedNoise, broadcast_per_channel
from tvarray.noise.normaliser import InstrumentNormaliser, NoisePredictor
from tvarray.noise.variance_stabilisation import ANSCOMBE_OFFSET

#: Maximum mean number of photons per pixel: in one frame, and in the sum of a time series, from
#: which a denoiser can recover the resolution that spreading would lose.
MAX_PHOTON_RATE, MAX_SUMMED_RATE = 0.15, 1
#: Gaussian widths of the kernels, in pixels.
KERNEL_WIDTHS = (0.6, 1.2, 2.4, 4.8, 9.6)
#: The count in a kernel at which half of its centre's value stops spreading, and the weight of
#: the centre in that count. A lone photon, or a high pulse, must not stop itself.
TARGET_COUNT, CENTRE_WEIGHT = 4, 0.25
#: The offset of the square root, relative to the mean rate.
RELATIVE_OFFSET = 0.3


def find_sparse_channels(noise: PackedNoise, frame_count: int) -> np.ndarray:
    """Return whether each item and channel has white photon noise at a low rate."""
    sigma = np.where(noise.sigma > 0, noise.sigma, 1)
    slope = noise.gain / sigma / sigma
    line = 1 + slope[..., None] * (noise.brightness - noise.level[..., None])
    is_affine = np.isclose(noise.variance, line, rtol=0.02, atol=0.02).all(axis=2)
    max_rate = min(MAX_PHOTON_RATE, MAX_SUMMED_RATE / frame_count)
    is_sparse = (noise.sigma > 0) & (noise.sigma < max_rate**0.5 * noise.gain)
    return np.asarray(is_sparse & is_affine & ~noise.has_cross_channel_noise[:, None])


@dataclass(frozen=True, kw_only=True)
class SparseNormaliser(InstrumentNormaliser):
    """Spreads the photons of the channels for which `is_sparse`, of shape (items, channels)."""

    is_sparse: np.ndarray

    def forward(self, backend: Backend, image: Array) -> Array:
        return self._spread_normaliser.forward(backend, self._spread_photons(backend, image))

    def denoise(self, backend: Backend, image: Array, predict: NoisePredictor) -> Array:
        spread = self._spread_photons(backend, image)
        return self._spread_normaliser.denoise(backend, spread, predict)

    def compute_halos(self) -> tuple[list[int], list[int]]:
        before, after = self._spread_normaliser.compute_halos()
        radii = [round(GAUSSIAN_TRUNCATION * KERNEL_WIDTHS[-1] / step) for step in self.spacing]
        return [halo + 2 * radius for halo, radius in zip(before, radii, strict=True)], after

    @cached_property
    def _spread_normaliser(self) -> InstrumentNormaliser:
        """A spread image resembles one with more photons, but keeps its low-frequency noise."""
        noise, is_sparse = self.noise, self.is_sparse
        rate = (noise.sigma / np.where(is_sparse, noise.gain, math.inf)) ** 2
        multiple = ANSCOMBE_OFFSET / np.where(is_sparse, RELATIVE_OFFSET * rate, ANSCOMBE_OFFSET)
        factor = np.sqrt(multiple)
        shape = (*factor.shape, *[1] * noise.rank)
        sigma = noise.sigma / factor
        noise = replace(
            noise,
            sigma=sigma,
            gain=noise.gain / multiple,
            field=noise.field * factor.reshape(shape),
            spectrum=np.where(is_sparse.reshape(shape), 1, noise.spectrum),
            masked=noise.masked & ~is_sparse,
        )
        arguments = {f.name: getattr(self, f.name) for f in fields(InstrumentNormaliser)}
        return replace(InstrumentNormaliser(**arguments), noise=noise)

    def _spread_photons(self, backend: Backend, image: Array) -> Array:
        """Return `image` with the same flux, smoothed by a kernel that suits each pixel."""
        xp, noise = get_namespace(image), self.noise
        gain = np.where(self.is_sparse, noise.gain, 1)
        zero = broadcast_per_channel(noise.level - noise.sigma**2 / gain, image)
        is_known, unit = ~xp.isnan(image), broadcast_per_channel(gain, image)
        photons = xp.where(is_known, (image - zero) / unit, 0.0)

        def spread_values(values: Array, width: float) -> Array:
            widths = [width / step for step in self.spacing]
            support = smooth_gaussian_zero_padded(backend, xp.astype(is_known, image.dtype), widths)
            return smooth_gaussian_zero_padded(
                backend, values / xp.clip(support, 1e-6, None), widths
            )

        result, remaining, previous_width = 0.0, photons, 0.0
        for width in KERNEL_WIDTHS:
            widths = [width / step for step in self.spacing]
            area = math.prod(max(1, math.sqrt(2 * math.pi) * w) for w in widths)
            count = area * smooth_gaussian_zero_padded(backend, photons, widths)
            count = count - (1 - CENTRE_WEIGHT) * photons
            stopped = remaining * xp.clip(count / TARGET_COUNT - 0.5, 0.0, 1.0)
            result = result + spread_values(stopped, previous_width)
            remaining, previous_width = remaining - stopped, width
        result = zero + unit * (result + spread_values(remaining, previous_width))
        return xp.where(
            is_known & broadcast_per_channel(self.is_sparse, image, xp.bool), result, image
        )
