"""Comparison of a trained model with a baseline, on images that were held out from training."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tvarray.arrays import limit_sample_counts
from tvarray.noise.sure import SureProbe

#: The most images that are compared, and the most pixels of each.
MAX_IMAGE_COUNT, MAX_PIXEL_COUNT = 16, 2**18
#: SURE gives the difference of two errors precisely, but each only to about this, in sigma².
MIN_RISK = 0.03

T = TypeVar("T")
#: Returns the denoised form of an image.
ImageDenoiser = Callable[[np.ndarray], np.ndarray]


def measure_gain(
    denoisers: tuple[ImageDenoiser, ImageDenoiser],
    noisy: Sequence[np.ndarray],
    targets: Sequence[np.ndarray],
) -> float:
    """Return the gain in dB of the first denoiser over the second, in error from `targets`."""
    pairs = select_evenly(list(zip(noisy, targets, strict=True)))
    error, baseline = (
        sum(np.sum((denoise(image) - target) ** 2, dtype=float) for image, target in pairs)
        for denoise in denoisers
    )
    return float(10 * np.log10((baseline + 1e-300) / (error + 1e-300)))


def estimate_gain(
    denoisers: tuple[ImageDenoiser, ImageDenoiser], noisy: Sequence[np.ndarray]
) -> float:
    """Estimate that gain by SURE, for images of shape (channels, *grid) with a sigma of 1."""
    images = select_evenly(noisy)
    probes = [SureProbe.from_image(image[None], MAX_PIXEL_COUNT) for image in images]

    def estimate_risk(denoise: ImageDenoiser) -> float:
        noises = [np.stack([x - denoise(x) for x in probe.images]) for probe in probes]
        risks = [probe.estimate_risk(noise)[0] for probe, noise in zip(probes, noises, strict=True)]
        return float(np.average(risks, weights=[noise.size for noise in noises]))

    risks = np.array([estimate_risk(denoise) for denoise in denoisers])
    risk, baseline = risks + max(MIN_RISK - risks.min(), 0)
    return float(10 * np.log10(baseline / risk))


def select_evenly(items: Sequence[T]) -> Sequence[T]:
    return items[:: math.ceil(len(items) / MAX_IMAGE_COUNT)]


def crop_centre(image: np.ndarray) -> np.ndarray:
    """Shorten the longest axes of `image` until it has at most `MAX_PIXEL_COUNT` values."""
    lengths = zip(image.shape, limit_sample_counts(list(image.shape), MAX_PIXEL_COUNT), strict=True)
    return image[tuple(slice((n - count) // 2, (n + count) // 2) for n, count in lengths)]
