"""Seeded recordings of generated scenes, each with results that range from good to harmful."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

import tvarray as tva
from tvarray import simulate
from tvarray.simulate.noise_sources import sample_noise_source
from tvarray.simulate.random_fields import sample_log_uniform
from tvarray.simulate.textures import generate_texture

GRID = (96, 96)
REPEAT_COUNT = 4


class Case(NamedTuple):
    """Arrays are (channels, *GRID). `reference` is the mean of `REPEAT_COUNT` other recordings.

    `results` maps each method to its result, and to the arguments of `Noise` that it assumed.
    """

    image: np.ndarray
    repeat: np.ndarray
    reference: np.ndarray
    results: dict[str, tuple[np.ndarray, dict[str, float] | None]]

    def compute_gain(self, result):
        """Return the reduction of the MSE in dB, corrected for the noise of `reference`."""
        noise = np.mean((self.image - self.reference) ** 2) * REPEAT_COUNT / (REPEAT_COUNT + 1)
        error = np.mean((result - self.reference) ** 2) - noise / REPEAT_COUNT
        return 10 * np.log10(noise / max(error, 0.01 * noise))


def sample_recordings(rng):
    """Return `REPEAT_COUNT` + 1 recordings of a texture or a specimen."""
    is_texture = rng.random() < 0.55
    has_instrument = rng.random() < (0.4 if is_texture else 0.8)
    if is_texture:
        scene = generate_texture(rng, GRID)[None] * rng.uniform(0.5, 0.9) + rng.uniform(0, 0.1)
    else:
        scene = simulate.generate_scene(rng, GRID, 3 if rng.random() < 0.15 else 1)
    scene = scene.astype(np.float32)
    if has_instrument:
        record = simulate.sample_instrument(rng, scene.shape).record_image
    else:
        sigma = (scene.std() + 1e-3) * sample_log_uniform(rng, 0.03, 2)
        record, _ = sample_noise_source(rng, scene, sigma)
    return np.array([record(scene, rng) for _ in range(REPEAT_COUNT + 1)], np.float32)


def generate_case(seed):
    rng = np.random.default_rng(seed)
    while True:
        image, *repeats = sample_recordings(rng)
        sigma = float(np.std(image - repeats[0])) / 2**0.5
        if sigma > 1e-4 and image.std() > 1e-4:
            break
    results = {"`denoise`": (tva.denoise(image, channel_axis=0), None)}
    if rng.random() < 0.5:
        correlation = rng.choice([0, rng.uniform(0.2, 0.9)])
        noise = {"sigma": sigma * sample_log_uniform(rng, 1, 12), "correlation": correlation}
        result = tva.denoise(image, sigma=tva.Noise(**noise), channel_axis=0)
        results["`denoise`, overstated noise"] = result, noise
    width, weight = sample_log_uniform(rng, 0.4, 5), sigma * sample_log_uniform(rng, 0.3, 15)
    results["Gaussian blur"] = ndimage.gaussian_filter(image, (0, width, width)), None
    results["`denoise_tv`"] = tva.denoise_tv(image, weight, channel_axis=0), None
    return Case(image, repeats[0], np.mean(repeats, axis=0), results)
