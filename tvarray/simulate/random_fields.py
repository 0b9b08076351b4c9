"""Random numbers, spectra and smooth random fields for scenes and instruments."""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from numpy.random import Generator
from scipy import fft

Shape = tuple[int, ...]
Key = TypeVar("Key")


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def choose_weighted(rng: Generator, options: Mapping[Key, float]) -> Key:
    """Draw a key of `options` with probability proportional to its value."""
    weights = np.array(list(options.values()), float)
    return list(options)[rng.choice(len(options), p=weights / weights.sum())]


def sample_white_noise(rng: Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def make_coordinates(grid: Shape) -> list[np.ndarray]:
    """Return each axis's pixel positions relative to the centre, shaped to broadcast."""
    return list(np.ix_(*(np.arange(n, dtype=np.float32) - (n - 1) / 2 for n in grid)))


def make_dct_frequencies(grid: Shape) -> list[np.ndarray]:
    """Return each axis's DCT frequencies in cycles per pixel, shaped to broadcast."""
    return list(np.ix_(*(np.arange(n, dtype=np.float32) / (2 * n) for n in grid)))


def compute_norm(components: list[np.ndarray]) -> np.ndarray:
    return np.asarray(np.sqrt(sum(component * component for component in components)))


def apply_dct_filter(image: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Multiply the DCT of the last axes of `image` by `response`, which mirrors the edges."""
    axes = range(-response.ndim, 0)
    return np.asarray(fft.idctn(fft.dctn(image, axes=axes) * np.float32(response), axes=axes))


def compute_gaussian_response(frequency: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-2 * (math.pi * width * frequency) ** 2)


def normalise_variance(values: np.ndarray) -> np.ndarray:
    return np.asarray((values - values.mean()) / (values.std() + 1e-12))


def normalise_range(values: np.ndarray) -> np.ndarray:
    return np.asarray((values - values.min()) / (np.ptp(values) + 1e-12), np.float32)


def sample_smooth_field(rng: Generator, grid: Shape, width: float) -> np.ndarray:
    """Return a Gaussian field of variance 1, with features about `width` pixels across."""
    frequency = compute_norm(make_dct_frequencies(grid))
    response = compute_gaussian_response(frequency, min(width, max(grid) / 2))
    return normalise_variance(fft.idctn(sample_white_noise(rng, grid) * response))


def sample_fractal_field(rng: Generator, grid: Shape, slope: float) -> np.ndarray:
    """Return a Gaussian field of variance 1, with amplitude proportional to frequency^-`slope`."""
    min_frequency = sample_log_uniform(rng, 0.5 / max(*grid, 16), 0.05)
    response = (compute_norm(make_dct_frequencies(grid)) + min_frequency) ** -slope
    return normalise_variance(fft.idctn(sample_white_noise(rng, grid) * response))


def sample_sigma_map(rng: Generator, grid: Shape) -> np.ndarray:
    """Return a smooth sigma map with a mean square of 1."""
    positions, size = make_coordinates(grid), max(grid)
    ratio = sample_log_uniform(rng, 1.5, 15)
    match choose_weighted(rng, {"ramp": 1, "centre": 1, "patches": 1}):
        case "ramp":
            ramp = sum(rng.normal() * position for position in positions)
            sigma = 1 + (ratio - 1) * normalise_range(np.asarray(ramp))
        case "centre":
            distance = compute_norm([position - rng.normal(0, size / 8) for position in positions])
            bump = np.exp(-((distance / (size * rng.uniform(0.2, 0.6))) ** 2))
            sigma = math.sqrt(ratio) ** (bump * rng.choice([-1, 1, 1]))
        case _:
            sigma = math.sqrt(ratio) ** normalise_range(sample_smooth_field(rng, grid, size / 6))
    return np.asarray(sigma / np.sqrt(np.mean(sigma**2)), np.float32)


def sample_noise_spectrum(rng: Generator, grid: Shape) -> np.ndarray:
    """Return an amplitude for each DCT frequency, with a mean square of 1."""
    count = choose_weighted(rng, {1: 5, 2: 2, 3: 1})
    spectra = (_sample_power_spectrum(rng, grid) for _ in range(count))
    power = sum(sample_log_uniform(rng, 0.05, 1) * term / term.mean() for term in spectra)
    return np.asarray(np.sqrt(power / np.mean(power)), np.float32)


def _sample_power_spectrum(rng: Generator, grid: Shape) -> np.ndarray:
    stretch = np.ones(len(grid))
    if rng.random() < 0.45:  # The noise of a scanner is anisotropic.
        stretch[rng.integers(len(grid))] = rng.choice([0, rng.uniform(0.3, 1)])
    frequencies = [
        np.float32(s) * f for s, f in zip(stretch, make_dct_frequencies(grid), strict=True)
    ]
    frequency, width = compute_norm(frequencies), sample_log_uniform(rng, 0.3, 2.8)
    blurred = compute_gaussian_response(frequency, width) ** 2
    kinds = {"white": 1, "blurred": 4, "ramp": 1.5, "pink": 1, "lag": 1, "band": 1.5, "sharp": 1}
    match choose_weighted(rng, kinds):
        case "white":
            return np.ones_like(frequency)
        case "blurred":
            return blurred
        case "ramp":  # Filtered back-projection.
            offset = sample_log_uniform(rng, 0.002, 0.06)
            return (frequency + offset) * blurred ** rng.uniform(0.1, 1)
        case "pink":
            min_frequency = sample_log_uniform(rng, 0.008, 0.08)
            return np.maximum(frequency, min_frequency) ** -rng.uniform(0.2, 1.4)
        case "lag":  # An amplifier of limited bandwidth.
            return (1 + (2 * math.pi * width * frequency) ** 2) ** -rng.uniform(1, 3)
        case "band":  # Zero-filled or upsampled.
            max_norm = np.max(np.broadcast_arrays(*frequencies), axis=0)
            edge = frequency if rng.random() < 0.4 else max_norm
            steepness = sample_log_uniform(rng, 10, 200)
            return 1 + 1e-6 - np.tanh(steepness * (edge - rng.uniform(0.12, 0.48)))
        case _:
            detail = 1 - compute_gaussian_response(frequency, 2 * width)
            return blurred ** rng.random() * (1 + rng.uniform(0, 3) * detail) ** 2
