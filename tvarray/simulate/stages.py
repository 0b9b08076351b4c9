"""Stages of image formation. Each factory draws its settings once and returns a `Stage`."""

import io
import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import fft, ndimage

from tvarray.simulate import random_fields
from tvarray.simulate.random_fields import (
    Shape,
    apply_dct_filter,
    sample_log_uniform,
    sample_white_noise,
)

#: Maps an image and a generator (None for no noise) to an image. Full scale is about 1.
Stage = Callable[[np.ndarray, Generator | None], np.ndarray]


def make_noiseless_stage(function: Callable[[np.ndarray], np.ndarray]) -> Stage:
    return lambda image, _: function(image)


def make_additive_stage(sample_noise: Callable[[Generator], np.ndarray]) -> Stage:
    return lambda image, rng: image if rng is None else image + sample_noise(rng)


def make_gaussian_noise(shape: Shape, sigma: float | np.ndarray) -> Stage:
    return make_additive_stage(lambda rng: sigma * sample_white_noise(rng, shape))


def make_coloured_noise(
    rng: Generator, shape: Shape, sigma: float | np.ndarray, ndim: int
) -> Stage:
    """Noise with a random spectrum on the last `ndim` axes, and a random channel correlation."""
    amplitude = random_fields.sample_noise_spectrum(rng, shape[-ndim:])
    correlation = rng.choice([0, rng.random()])

    def sample_noise(rng: Generator) -> np.ndarray:
        noise = math.sqrt(1 - correlation) * sample_white_noise(rng, shape)
        noise += math.sqrt(correlation) * sample_white_noise(rng, shape[1:])
        return np.asarray(sigma * fft.idctn(noise * amplitude, axes=range(-ndim, 0), norm="ortho"))

    return make_additive_stage(sample_noise)


def make_line_noise(rng: Generator, shape: Shape, sigma: float) -> Stage:
    """An offset for each row, or for each column."""
    offset_shape = (*shape[:-2], *[(shape[-2], 1), (1, shape[-1])][rng.integers(2)])
    return make_gaussian_noise(offset_shape, sigma)


def make_shot_noise(peak: float, excess: float = 0) -> Stage:
    """Poisson noise with `peak` photons at full scale, and a random gain of variance `excess`."""

    def apply_stage(image: np.ndarray, rng: Generator | None) -> np.ndarray:
        if rng is None:
            return image
        counts = rng.poisson(peak * np.maximum(image, 0))
        return np.asarray((rng.gamma(counts / excess, excess) if excess else counts) / peak, "f4")

    return apply_stage


def make_speckle(rng: Generator, shape: Shape) -> Stage:
    """Multiplicative speckle, averaged over 1 to 5 looks."""
    look_count = int(rng.integers(1, 6))
    frequencies = random_fields.make_dct_frequencies(shape[-2:])
    stretched = [rng.uniform(0, 1.2) * rng.random() * f for f in frequencies]
    response = random_fields.compute_gaussian_response(random_fields.compute_norm(stretched), 1)
    response /= np.sqrt(np.mean(response**2))

    def apply_stage(image: np.ndarray, rng: Generator | None) -> np.ndarray:
        if rng is None:
            return image
        waves = apply_dct_filter(sample_white_noise(rng, (2 * look_count, *shape)), response)
        return image * np.mean(waves**2, axis=0)

    return apply_stage


def make_ct_noise(rng: Generator, shape: Shape, sigma: float) -> Stage:
    """Ramp-filtered noise in four fans of directions, each with its own sigma map."""
    plane, fan_count = shape[-2:], 4
    rows, columns = np.ix_(fft.fftfreq(plane[0]), fft.rfftfreq(plane[1]))
    frequency, cutoff = np.hypot(rows, columns), sample_log_uniform(rng, 0.3, 1.2)
    window = np.cos(np.pi / 2 * np.minimum(frequency / cutoff, 1)) ** rng.uniform(0.5, 3)
    amplitude = np.sqrt(frequency + sample_log_uniform(rng, 0.002, 0.1)) * window + 1e-3
    amplitude /= np.sqrt(np.mean(amplitude**2))
    angles = np.pi * (np.arange(fan_count) / fan_count + rng.random())
    responses = amplitude * np.cos(np.arctan2(rows, columns) - angles[:, None, None]) ** 4
    distance = random_fields.compute_norm(random_fields.make_coordinates(plane)) / max(plane)
    radial_sigma = sigma * sample_log_uniform(rng, 1, 5) ** (
        np.exp(-((distance / rng.uniform(0.3, 0.6)) ** 2)) - 1
    )
    streak_strength, attenuation = rng.uniform(0, 0.6), rng.choice([0, rng.uniform(0.5, 2.5)])
    sigma_maps = [
        radial_sigma * np.exp(streak_strength * random_fields.sample_smooth_field(rng, plane, 40))
        for _ in angles
    ]

    def apply_stage(image: np.ndarray, rng: Generator | None) -> np.ndarray:
        if rng is None:
            return image
        fan_noises = (
            fft.irfft2(fft.rfft2(sample_white_noise(rng, shape)) * fan, plane) for fan in responses
        )
        noise = sum(a * b for a, b in zip(sigma_maps, fan_noises, strict=True))
        # Dense regions attenuate the rays, which raises the noise.
        density = ndimage.uniform_filter(image, max(plane) // 3 + 1, axes=(-2, -1))
        return np.asarray(image + noise * np.exp(attenuation * (density - density.max())))

    return apply_stage


def make_rician_noise(noise: Stage) -> Stage:
    """The modulus of a complex image with `noise` in its real and imaginary parts."""
    return lambda image, rng: np.hypot(noise(image, rng), noise(np.zeros_like(image), rng))


def make_demosaicer(rng: Generator, plane: Shape) -> Stage:
    """Sample with a Bayer pattern, and interpolate the missing colours."""
    rows, columns = np.indices(plane) + rng.integers(2, size=(2, 1, 1))
    sites = (rows % 2 + columns % 2 == np.arange(3)[:, None, None]).astype(np.float32)
    cross = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
    box = np.outer([1, 2, 1], [1, 2, 1]) / 4
    guidance = rng.choice([0, 1, rng.random()])  # The weight of cross-colour detail.

    def interpolate_colour(values: np.ndarray, colour: int) -> np.ndarray:
        kernel = cross if colour == 1 else box
        return ndimage.convolve(values * sites[colour], kernel, mode="mirror", axes=(-2, -1))

    def apply_stage(image: np.ndarray) -> np.ndarray:
        green, red_blue = interpolate_colour(image[1], 1), image[0] * sites[0] + image[2] * sites[2]
        curvature_taps = np.array([1, 0, -2, 0, 1]) / 8
        curvature = sum(
            ndimage.convolve1d(red_blue, curvature_taps, axis, mode="mirror") for axis in (-2, -1)
        )
        green -= guidance * curvature
        red, blue = (
            interpolate_colour(image[c] - guidance * green, c) + guidance * green for c in (0, 2)
        )
        return np.stack([red, green, blue])

    return make_noiseless_stage(apply_stage)


def make_channel_mixer(matrix: np.ndarray) -> Stage:
    return make_noiseless_stage(lambda image: np.tensordot(matrix.astype(np.float32), image, 1))


def make_chroma_blur(width: float) -> Stage:
    def apply_stage(image: np.ndarray) -> np.ndarray:
        luma = image.mean(axis=0)
        return np.asarray(luma + ndimage.gaussian_filter(image - luma, width, axes=(-2, -1)))

    return make_noiseless_stage(apply_stage)


def make_blur(rng: Generator, plane: Shape) -> Stage:
    """Attenuate high frequencies, as a blur or a linear denoiser does."""
    frequency = random_fields.compute_norm(random_fields.make_dct_frequencies(plane))
    min_gain = rng.choice([0, rng.uniform(0, 0.4)])
    if rng.random() < 0.7:
        width = sample_log_uniform(rng, 0.35, 1.3)
        response = random_fields.compute_gaussian_response(frequency, width)
    else:  # A small kernel, whose response crosses zero.
        response = np.sinc(frequency * rng.uniform(1.2, 3))
    return make_noiseless_stage(lambda x: apply_dct_filter(x, min_gain + (1 - min_gain) * response))


def make_denoiser(rng: Generator) -> Stage:
    """Shrink weak detail at three scales, as cameras do. Textured regions keep their noise."""
    strength = sample_log_uniform(rng, 0.5, 8)
    decay = rng.uniform(0.2, 0.8)
    min_gain = rng.uniform(0, 0.4)

    def apply_stage(image: np.ndarray) -> np.ndarray:
        result = np.zeros_like(image)
        for scale in range(3):
            coarse = ndimage.gaussian_filter(image, 0.9 * 2**scale, axes=(-2, -1))
            detail, image = image - coarse, coarse
            energy = ndimage.uniform_filter(
                np.mean(detail**2, axis=0), 5 + 2 * scale, axes=(-2, -1)
            )
            threshold = strength * decay**scale * np.quantile(energy, 0.25) + 1e-12
            result += detail * (min_gain + (1 - min_gain) * energy / (energy + threshold))
        return np.asarray(result + image)

    return make_noiseless_stage(apply_stage)


def make_sharpener(rng: Generator) -> Stage:
    width, amount = sample_log_uniform(rng, 0.6, 2), sample_log_uniform(rng, 0.2, 2)
    return make_noiseless_stage(
        lambda x: x + amount * (x - ndimage.gaussian_filter(x, width, axes=(-2, -1)))
    )


def make_lag_filter(rng: Generator, axis: int) -> Stage:
    """Apply a causal exponential filter along `axis`, as a slow amplifier does."""
    decay = sample_log_uniform(rng, 0.03, 0.7) ** np.arange(9)
    taps = np.concatenate([np.zeros(8), decay / decay.sum()])
    return make_noiseless_stage(lambda image: ndimage.convolve1d(image, taps, axis))


def make_resampler(rng: Generator, plane: Shape) -> Stage:
    """Enlarge or rotate about the centre, as registration and export do."""
    choices = (2, 0), (sample_log_uniform(rng, 1.1, 3), 0), (1, rng.uniform(0, 0.8))
    zoom, angle = choices[rng.integers(3)]
    matrix = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    centre, order = (np.array(plane) - 1) / 2, rng.choice([1, 3, 0], p=[0.5, 0.4, 0.1])
    offset = centre - matrix / zoom @ centre

    def transform_plane(image: np.ndarray) -> np.ndarray:
        return ndimage.affine_transform(image, matrix / zoom, offset, order=order, mode="mirror")

    return make_noiseless_stage(lambda image: _map_planes(transform_plane, image))


def make_quantiser(step_count: int, low: float = 0, high: float = 1) -> Stage:
    """Clip to [`low`, `high`], and round to multiples of 1 / `step_count`."""
    return make_noiseless_stage(lambda x: np.round(np.clip(x, low, high) * step_count) / step_count)


def make_jpeg_codec(rng: Generator, channel_count: int) -> Stage:
    quality, subsampling = int(100 - sample_log_uniform(rng, 2, 35)), int(rng.integers(3))

    def compress_plane(pixels: np.ndarray) -> np.ndarray:
        stream = io.BytesIO()
        Image.fromarray(pixels).save(stream, "JPEG", quality=quality, subsampling=subsampling)
        return np.asarray(Image.open(stream))

    def apply_stage(image: np.ndarray) -> np.ndarray:
        pixels = np.round(255 * np.clip(image, 0, 1)).astype(np.uint8)
        if channel_count != 3:
            return _map_planes(compress_plane, pixels) / np.float32(255)
        rgb = np.moveaxis(pixels, 0, -1)
        decoded = np.stack([compress_plane(frame) for frame in rgb.reshape(-1, *rgb.shape[-3:])])
        return np.moveaxis(decoded.reshape(rgb.shape), -1, 0) / np.float32(255)

    return make_noiseless_stage(apply_stage)


def _map_planes(function: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    planes = image.reshape(-1, *image.shape[-2:])
    return np.stack([function(plane) for plane in planes]).reshape(image.shape)
