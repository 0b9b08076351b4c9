"""Instruments as sequences of stages, from scene intensity to stored values."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from tvarray.simulate import stages
from tvarray.simulate.random_fields import (
    Shape,
    choose_weighted,
    sample_log_uniform,
    sample_sigma_map,
)
from tvarray.simulate.stages import Stage, make_noiseless_stage


@dataclass(frozen=True)
class Instrument:
    """One instrument with fixed settings, for scenes of one shape. Full scale is about 1."""

    kind: str
    stages: tuple[Stage, ...]

    def record_image(self, scene: np.ndarray, rng: Generator | None) -> np.ndarray:
        """Return a recording of `scene`, with independent noise on each call."""
        for stage in self.stages:
            scene = stage(scene, rng)
        return np.asarray(scene, np.float32)

    def record_noiseless(self, scene: np.ndarray) -> np.ndarray:
        """Apply only the deterministic stages, such as blur, warping and clipping."""
        return self.record_image(scene, None)


def sample_instrument(rng: Generator, shape: Shape, kind: str | None = None) -> Instrument:
    """Draw one of the `INSTRUMENTS`, for scenes of `shape`, (channels, *grid)."""
    if kind is None:
        weights = COLOUR_KIND_WEIGHTS if shape[0] == 3 else GREY_KIND_WEIGHTS
        kind = choose_weighted(rng, weights)
    return Instrument(kind, tuple(INSTRUMENTS[kind](rng, shape)))


def _sample_white(rng: Generator, shape: Shape) -> Iterator[Stage]:
    """White Gaussian noise of constant sigma, optionally quantised to 8 bits."""
    yield stages.make_gaussian_noise(shape, sample_log_uniform(rng, 0.003, 0.35))
    if rng.random() < 0.25:
        yield stages.make_quantiser(255)


def _sample_uneven(rng: Generator, shape: Shape) -> Iterator[Stage]:
    """White Gaussian noise with a smooth sigma map."""
    sigma = sample_log_uniform(rng, 0.008, 0.25)
    yield stages.make_gaussian_noise(shape, sigma * sample_sigma_map(rng, shape[-2:]))


def _sample_coloured(rng: Generator, shape: Shape) -> Iterator[Stage]:
    """Gaussian noise of any spectrum, optionally with a sigma map or stripes."""
    sigma = sample_log_uniform(rng, 0.008, 0.25)
    if has_stripes := rng.random() < 0.15:
        yield stages.make_line_noise(rng, shape, sigma * sample_log_uniform(rng, 0.08, 0.7))
    if has_stripes and rng.random() < 0.6:
        yield stages.make_gaussian_noise(shape, sigma)
        return
    sigma_map = sigma * sample_sigma_map(rng, shape[-2:]) if rng.random() < 0.3 else sigma
    ndim = len(shape) - 1 if rng.random() < 0.4 else 2
    yield stages.make_coloured_noise(rng, shape, sigma_map, ndim)


def _sample_scanner(rng: Generator, shape: Shape) -> Iterator[Stage]:
    """A confocal or two-photon microscope: few photons, a multiplier, and an amplifier."""
    peak = sample_log_uniform(rng, 0.5, rng.choice([100, 300, 10_000]))
    background = rng.choice([0, sample_log_uniform(rng, 0.003, 0.2)])
    yield make_noiseless_stage(lambda image: image + background)
    yield stages.make_shot_noise(peak, rng.choice([0, rng.uniform(0.05, 1)], p=[0.45, 0.55]))
    if rng.random() < 0.25:  # A photon counter has no analogue stages.
        return
    if rng.random() < 0.4:
        yield stages.make_lag_filter(rng, -1)
    if rng.random() < 0.85:
        yield stages.make_gaussian_noise(shape, sample_log_uniform(rng, 0.02, 0.5) / peak)
    if rng.random() < 0.6:
        black_level = rng.uniform(-0.5, 1) * min(1 / peak, 0.05)
        step_count = rng.choice([255, 4095])
        yield stages.make_quantiser(step_count, -black_level, sample_log_uniform(rng, 0.7, 3))


def _sample_sensor(rng: Generator, shape: Shape) -> Iterator[Stage]:
    """A scientific camera: shot noise on a background, read noise, row noise and postprocessing."""
    peak, background = sample_log_uniform(rng, 5, 10_000), sample_log_uniform(rng, 0.003, 1)
    read_sigma = min(sample_log_uniform(rng, 0.5, 10), peak / 5) / peak
    yield make_noiseless_stage(lambda image: (image + background) / (1 + background))
    yield stages.make_shot_noise(peak, rng.choice([0, 0, 1]))
    yield stages.make_gaussian_noise(shape, read_sigma)
    if rng.random() < 0.15:
        yield stages.make_line_noise(rng, shape, read_sigma * sample_log_uniform(rng, 0.1, 1))
    if rng.random() < 0.1:  # Flat-field correction.
        shading = sample_sigma_map(rng, shape[-2:]) ** 0.5
        yield make_noiseless_stage(lambda image: image * shading)
    if rng.random() < 0.4:
        yield from _sample_postprocessing(rng, shape)
    if rng.random() < 0.5:
        yield stages.make_quantiser(rng.choice([255, 4095]), high=sample_log_uniform(rng, 0.7, 2))


def _sample_camera(rng: Generator, shape: Shape) -> Iterator[Stage]:
    """A colour camera, from the Bayer mosaic to JPEG. Grey output is a mix of the colours."""
    channel_count, plane = shape[0], shape[-2:]
    gamma = rng.choice([1, 2.2], p=[0.2, 0.8])
    peak, exposure = sample_log_uniform(rng, 8, 4000), sample_log_uniform(rng, 0.15, 1.2)
    contrast = rng.choice([1, sample_log_uniform(rng, 0.1, 1)])
    balance = np.diag([rng.uniform(1.2, 2.5), 1, rng.uniform(1.2, 2.5)])
    saturation = rng.uniform(1, 2)
    to_rgb = np.eye(3) if channel_count == 3 else rng.dirichlet(np.ones(channel_count), 3)
    yield stages.make_channel_mixer(to_rgb)
    yield make_noiseless_stage(lambda x: exposure * (contrast * x + (1 - contrast) * 0.6) ** gamma)
    yield stages.make_channel_mixer(np.linalg.inv(balance))
    yield stages.make_shot_noise(peak / exposure)
    read_sigma = exposure * sample_log_uniform(rng, 0.5, 4) / peak
    yield stages.make_gaussian_noise((3, *shape[1:]), read_sigma)
    yield stages.make_channel_mixer(balance)
    yield stages.make_demosaicer(rng, plane)
    luma_weights = rng.dirichlet([3, 6, 2])
    yield stages.make_channel_mixer(saturation * np.eye(3) + (1 - saturation) * luma_weights)
    # The offset keeps the slope finite at zero, like the toe of the sRGB curve.
    offset, power = 0.004, 1 / gamma
    yield make_noiseless_stage(lambda x: (np.clip(x, 0, 1) + offset) ** power - offset**power)
    if is_processed := rng.random() < 0.55:
        yield stages.make_chroma_blur(sample_log_uniform(rng, 0.5, 4))
        yield stages.make_blur(rng, plane) if rng.random() < 0.4 else stages.make_denoiser(rng)
        if rng.random() < 0.6:
            yield stages.make_sharpener(rng)
    if channel_count != 3:
        yield stages.make_channel_mixer(rng.dirichlet([0.5, 1, 0.5], channel_count))
    is_jpeg = is_processed and rng.random() < 0.6
    yield stages.make_jpeg_codec(rng, channel_count) if is_jpeg else stages.make_quantiser(255)


def _sample_ct(rng: Generator, shape: Shape) -> Iterator[Stage]:
    """Filtered back-projection, optionally clipped at the value of air."""
    yield stages.make_ct_noise(rng, shape, sample_log_uniform(rng, 0.006, 0.2))
    if len(shape) > 3 and rng.random() < 0.5:  # Slices overlap.
        yield stages.make_lag_filter(rng, 1)
    if rng.random() < 0.5:
        air = rng.choice([0, sample_log_uniform(rng, 0.003, 0.05)])
        yield make_noiseless_stage(lambda image: image + air)
        yield stages.make_quantiser(4095, high=math.inf)


def _sample_mri(rng: Generator, shape: Shape) -> Iterator[Stage]:
    """A magnitude image, with the sigma map of parallel imaging and the spectrum of its filters."""
    sigma = sample_log_uniform(rng, 0.004, 0.15)
    sigma_map = sigma * sample_sigma_map(rng, shape[-2:]) ** 0.7 if rng.random() < 0.6 else sigma
    if rng.random() < 0.5:
        yield stages.make_rician_noise(stages.make_gaussian_noise(shape, sigma_map))
    else:
        yield stages.make_rician_noise(stages.make_coloured_noise(rng, shape, sigma_map, 2))
    if rng.random() < 0.25:
        yield stages.make_resampler(rng, shape[-2:])


def _sample_coherent(rng: Generator, shape: Shape) -> Iterator[Stage]:
    """Optical coherence tomography, ultrasound or radar: speckle with dynamic range compression."""
    floor, power = sample_log_uniform(rng, 0.003, 0.3), rng.choice([0.1, 0.25, 0.5])
    steepness = rng.uniform(1, 3)
    yield make_noiseless_stage(lambda image: image**steepness + floor)
    yield stages.make_speckle(rng, shape)
    black_level = (floor * sample_log_uniform(rng, 0.01, 0.4)) ** power
    yield make_noiseless_stage(lambda x: (x**power - black_level) / (2**power - black_level))
    if rng.random() < 0.6:
        yield stages.make_quantiser(255)


def _sample_postprocessing(rng: Generator, shape: Shape) -> Iterator[Stage]:
    match choose_weighted(rng, {"soften": 3, "resample": 3, "sharpen": 1, "jpeg": 1}):
        case "soften":
            yield stages.make_blur(rng, shape[-2:])
        case "resample":
            yield stages.make_resampler(rng, shape[-2:])
        case "sharpen":
            yield stages.make_sharpener(rng)
        case _:
            yield stages.make_jpeg_codec(rng, shape[0])


INSTRUMENTS: dict[str, Callable[[Generator, Shape], Iterator[Stage]]] = {
    "white": _sample_white,
    "uneven": _sample_uneven,
    "coloured": _sample_coloured,
    "scanner": _sample_scanner,
    "sensor": _sample_sensor,
    "camera": _sample_camera,
    "ct": _sample_ct,
    "mri": _sample_mri,
    "coherent": _sample_coherent,
}
#: The relative probability of each kind, in the order of `INSTRUMENTS`.
GREY_KIND_WEIGHTS = dict(zip(INSTRUMENTS, (14, 4, 22, 18, 16, 9, 8, 5, 4), strict=True))
COLOUR_KIND_WEIGHTS = dict(zip(INSTRUMENTS, (18, 3, 12, 5, 7, 55, 0, 0, 0), strict=True))
