"""Single sources of noise at a given strength, including those that are far from Gaussian."""

import math

import numpy as np
from numpy.random import Generator

from tvarray.simulate import stages
from tvarray.simulate.random_fields import (
    Shape,
    choose_weighted,
    make_coordinates,
    sample_log_uniform,
    sample_sigma_map,
    sample_smooth_field,
    sample_white_noise,
)
from tvarray.simulate.stages import Stage

SOURCE_WEIGHTS = {
    "white": 34,
    "photons": 17,
    "sparse": 4,
    "coloured": 22,
    "heavy tails": 9,
    "dark tail": 8,
    "regions": 11,
}
#: The probability of row or column offsets, which may accompany any source. It doubles for white.
LINE_RATE = 0.12


def sample_noise_source(
    rng: Generator, scene: np.ndarray, sigma: float
) -> tuple[Stage, tuple[bool, bool]]:
    """Return noise of about `sigma` for `scene`, and whether it has a dark and a bright tail."""
    shape, mean = scene.shape, float(scene.mean()) + 1e-9
    match kind := choose_weighted(rng, SOURCE_WEIGHTS):
        case "white":
            stage = stages.make_gaussian_noise(shape, sigma)
        case "photons":
            stage = stages.make_shot_noise(min(mean / sigma**2, 1e7))
        case "sparse":
            stage = _make_pulses(rng, shape, sample_log_uniform(rng, 0.002, 0.3) / mean)
        case "coloured":
            sigma_map = sample_sigma_map(rng, shape[-2:]) if rng.random() < 0.25 else 1
            ndim = len(shape) - 1 if rng.random() < 0.6 else 2
            stage = stages.make_coloured_noise(rng, shape, sigma * sigma_map, ndim)
        case "heavy tails":
            degrees = sample_log_uniform(rng, 2.2, 5)
            stage = stages.make_additive_stage(lambda rng: sigma * rng.standard_t(degrees, shape))
        case "dark tail":
            stage = _make_dark_tail(rng, shape, sigma)
        case _:
            stage = stages.make_gaussian_noise(shape, sigma * _sample_region_map(rng, shape[-2:]))
    if kind != "sparse" and rng.random() < LINE_RATE * (1 + (kind == "white")):
        lines = stages.make_line_noise(rng, shape, sigma * sample_log_uniform(rng, 0.15, 1.5))
        stage = _chain_stages(stage, lines)
    return stage, (kind in ("heavy tails", "dark tail"), kind == "heavy tails")


def _chain_stages(first: Stage, second: Stage) -> Stage:
    return lambda image, rng: second(first(image, rng), rng)


def _make_pulses(rng: Generator, shape: Shape, peak: float) -> Stage:
    """Photon counts, or a photomultiplier's pulses of random height over its amplifier's noise."""
    if rng.random() < 0.4:
        return stages.make_shot_noise(peak)
    read_noise = stages.make_gaussian_noise(shape, sample_log_uniform(rng, 0.005, 0.15) / peak)
    return _chain_stages(stages.make_shot_noise(peak, rng.uniform(0.05, 1)), read_noise)


def _make_dark_tail(rng: Generator, shape: Shape, sigma: float) -> Stage:
    """Gaussian noise of mean zero in which a fraction of the pixels is much darker."""
    fraction, depth = sample_log_uniform(rng, 0.01, 0.12), sample_log_uniform(rng, 3, 8)
    spread = rng.uniform(0.1, 0.6)

    def sample_noise(rng: Generator) -> np.ndarray:
        drops = (rng.random(shape) < fraction) * rng.gamma(spread**-2, spread**2, shape)
        return np.asarray(sigma * (sample_white_noise(rng, shape) - depth * (drops - fraction)))

    return stages.make_additive_stage(sample_noise)


def _sample_region_map(rng: Generator, plane: Shape) -> np.ndarray:
    """Return a sigma map with a step, as between detector modules, and a mean square of 1."""
    if rng.random() < 0.7:
        angle = rng.choice([0, math.pi / 2, rng.uniform(0, math.pi)])
        rows, columns = make_coordinates(plane)
        position = rows * math.cos(angle) + columns * math.sin(angle)
    else:
        position = sample_smooth_field(rng, plane, max(plane) / 5)
    is_inside = position > np.quantile(position, rng.uniform(0.12, 0.88))
    sigma = sample_log_uniform(rng, 1.5, 8) ** (is_inside * rng.choice([-1, 1]))
    return np.asarray(sigma / np.sqrt(np.mean(sigma**2)), np.float32)
