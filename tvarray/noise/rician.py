"""Removal of the Rician bias of magnitude images, as in MRI."""

import math

import numpy as np

from tvarray.backend import Array, get_namespace
from tvarray.noise.model import PackedNoise


def estimate_complex_sigma(noise: PackedNoise) -> np.ndarray:
    """Return the sigma of the real and imaginary parts, given the noise of the magnitude.

    Without a variance curve, `noise.sigma` is returned unchanged.
    """
    if not noise.variance.size:
        return noise.sigma
    return np.where(noise.is_signal_dependent, correct_magnitude_sigma(noise), noise.sigma)


def correct_magnitude_sigma(noise: PackedNoise) -> np.ndarray:
    """Return the complex sigma that is implied by the median knot of the magnitude's curve.

    The magnitude's ratio of mean to standard deviation gives the correction factor (Koay and
    Basser, 2006).
    """
    from scipy.special import i0e, i1e

    snr_squared = np.linspace(0, 20, 201) ** 2
    mean = (1 + snr_squared / 2) * i0e(snr_squared / 4) + snr_squared / 2 * i1e(snr_squared / 4)
    mean *= math.sqrt(math.pi / 2)
    variance = 2 + snr_squared - mean**2
    std = noise.sigma[..., None] * np.sqrt(noise.variance)
    ratio = noise.brightness / np.maximum(std, 1e-300)
    sigma = std / np.sqrt(np.interp(ratio, mean / np.sqrt(variance), variance))
    return np.asarray(np.median(sigma, axis=2))


def invert_rician_mean(mean: Array, sigma: Array) -> Array:
    """Return the amplitude whose Rician distribution has this `mean`, to within 0.02 σ.

    ``mean² − amplitude²`` is interpolated between ``π/2·σ²`` at zero and ``σ²`` at high SNR.
    """
    xp, floor = get_namespace(mean), math.sqrt(math.pi / 2) * sigma
    mean = xp.maximum(mean, floor)
    ratio = (floor / xp.where(mean > 0, mean, 1.0)) ** 2
    excess = ratio * (2 / math.pi + (1 - 2 / math.pi) * ratio)
    return mean * xp.sqrt(xp.clip(1 - excess, 0.0, None))
