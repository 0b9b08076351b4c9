"""PSNR of a denoiser on clean images with added noise."""

import numpy as np

from tvarray.io.picture import Picture


def get_data_range(image: Picture) -> tuple[float, float]:
    """Return the range of the image's dtype if it is an unscaled integer, else of its values."""
    if image.value_range and image.scale == (1, 0):
        return image.value_range
    return float(image.data.min()), float(image.data.max())


def add_gaussian_noise(image: Picture, sigma: float, seed: int, index: int) -> np.ndarray:
    """Return float32 values, not clipped. The noise is independent for each `index`."""
    clean = np.asarray(image.data, np.float32)
    rng = np.random.default_rng([seed, index])
    return clean + sigma * rng.standard_normal(clean.shape, np.float32)


def compute_psnr(image: Picture, result: np.ndarray, clip: bool = True) -> float:
    low, high = get_data_range(image)
    error = (result.clip(low, high) if clip else result) - np.asarray(image.data, float)
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(float(high - low) ** 2 / np.mean(error**2)))
