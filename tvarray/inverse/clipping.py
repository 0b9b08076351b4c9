"""Images from which too much background was subtracted before they were clipped at 0.

Their edges are sharper than the PSF allows, and their dark regions look free of noise. Replacing
each 0 by the expected value before clipping restores both, and the result is clipped instead.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tvarray.arrays import smooth_gaussian
from tvarray.backend import Array, Backend, convert_like, get_namespace, to_host
from tvarray.noise.model import PackedNoise, broadcast_per_channel
from tvarray.noise.variance_stabilisation import VarianceStabiliser

#: Gaussian width in pixels of the local fraction of positive values, and its maximum where dark.
WINDOW_WIDTH, MAX_DARK_FRACTION = 1.5, 0.6
SAMPLE_COUNT, MIN_POSITIVE_COUNT = 2**16, 20
#: Minimum ratio of the median positive value in the dark to the smallest. Counts give 1.
MIN_QUANTUM_RATIO = 2.5
#: The noise model is consulted at this many sigmas, or at the image's maximum if that is lower.
BRIGHT_LEVEL = 10
#: Detector pulses look like clipped noise, but their variance is 0.9·sigma·intensity throughout.
MAX_VARIANCE_SLOPE = 0.45


@dataclass(frozen=True)
class Clipping:
    """Tables of shape (items, channels). `sigma` is 0 where the image is not clipped.

    Attributes
    ----------
    sigma, gain : the noise before clipping, at intensity 0
    dark_fraction : the fraction of the background that is positive
    """

    sigma: np.ndarray
    gain: np.ndarray
    dark_fraction: np.ndarray

    @classmethod
    def from_image(cls, backend: Backend, image: Array, noise: PackedNoise) -> Self:
        xp, tables = get_namespace(image), np.zeros((3, *image.shape[:2]))
        channels = xp.reshape(image, (-1, 1, *image.shape[2:]))
        lowest, highest = to_host(backend.extremes(channels)).reshape(2, *image.shape[:2])
        if not (lowest == 0).any():
            return cls(*tables)
        maps = (
            xp.reshape(x, (*image.shape[:2], -1)) for x in (image, _smooth_positive(backend, image))
        )
        values, fractions = to_host(
            xp.stack([x[..., :: x.shape[2] // SAMPLE_COUNT | 1] for x in maps])
        )
        for index in zip(*np.nonzero(lowest == 0), strict=True):
            tables[::2, *index] = _fit_clipped_normal(values[index], fractions[index])
        sigma = tables[0]
        bright = np.maximum(np.minimum(BRIGHT_LEVEL * sigma, highest), 1e-30)
        variance = VarianceStabiliser.from_noise(noise).compute_std(bright[..., None])[..., 0] ** 2
        # The boundary of a mask gives a sigma far above the noise.
        is_clipped = (sigma**2 / 2 < variance) & (variance < MAX_VARIANCE_SLOPE * sigma * bright)
        gain = np.maximum(variance - sigma**2, 0) / bright
        return cls(sigma * is_clipped * (noise.sigma > 0), gain, tables[2])

    def correct_noise(self, noise: PackedNoise) -> PackedNoise:
        """Replace the estimated variance curve and sigma map, which describe the clipped values."""
        is_clipped = self.sigma > 0
        std = np.sqrt(self.sigma**2 + self.gain * noise.level.clip(0))
        sigma, gain = (
            np.where(is_clipped, std, noise.sigma),
            np.where(is_clipped, self.gain, noise.gain),
        )
        slope = (self.gain / np.where(is_clipped, std, 1) ** 2)[..., None]
        line = 1 + slope * (noise.brightness - noise.level[..., None])
        variance = np.where(is_clipped[..., None], line, noise.variance)
        field = np.where(is_clipped.T, 1, noise.field.T).T
        return replace(noise, sigma=sigma, gain=gain, variance=variance, field=field)

    def impute_zeros(self, backend: Backend, image: Array) -> Array:
        """Replace each clipped value by the mean of a normal distribution below 0."""
        if not self.sigma.any():
            return image
        xp, floor = get_namespace(image), np.maximum(self.dark_fraction, 1e-3)
        fraction = xp.maximum(_smooth_positive(backend, image), broadcast_per_channel(floor, image))
        # Approximations of the normal quantile, and of the mean below the threshold.
        score = xp.log(fraction / (1.001 - fraction)) / 1.7
        mean = (score - xp.sqrt(score * score + 8 / np.pi)) / 2
        return xp.where(image == 0, broadcast_per_channel(self.sigma, image) * mean, image)


def _smooth_positive(backend: Backend, image: Array) -> Array:
    return smooth_gaussian(
        backend, convert_like(image > 0, image), [WINDOW_WIDTH] * (image.ndim - 2)
    )


def _fit_clipped_normal(values: np.ndarray, fractions: np.ndarray) -> tuple[float, float]:
    """Return the sigma and the positive fraction of the background, or zeros."""
    from scipy.special import ndtri

    is_dark = fractions < MAX_DARK_FRACTION
    if not is_dark.any():
        return 0, 0
    # Narrow the selection to exclude the rims of objects.
    dark = values[fractions < min(MAX_DARK_FRACTION, 0.15 + 2 * np.median(fractions[is_dark]))]
    positive = dark[dark > 0]
    if (
        len(positive) < MIN_POSITIVE_COUNT
        or np.median(positive) < MIN_QUANTUM_RATIO * positive.min()
    ):
        return 0, 0
    fraction = len(positive) / len(dark)
    return float(np.median(positive) / (ndtri(fraction) - ndtri(fraction / 2))), fraction
