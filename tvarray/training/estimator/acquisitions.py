"""Simulated acquisitions for training the noise estimator: a scene, an instrument, its noise."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from tvarray import simulate
from tvarray.noise.estimator.sampling import BLOCK, PATCH
from tvarray.simulate.noise_sources import sample_noise_source
from tvarray.simulate.random_fields import (
    Shape,
    choose_weighted,
    normalise_range,
    sample_log_uniform,
    sample_smooth_field,
)
from tvarray.simulate.stages import make_coloured_noise, make_noiseless_stage
from tvarray.simulate.textures import generate_texture

#: Relative probability of each kind of scene.
SCENE_WEIGHTS = {"specimen": 48, "grain": 4, "texture": 23, "photo": 20, "graphic": 3, "empty": 2}
#: For each kind, the probability of a single noise source instead of a complete instrument.
#: Grain always has one, since it would be identical to the noise of a CT scanner otherwise.
SINGLE_SOURCE_RATES = {"specimen": 0.2, "grain": 1, "texture": 0.65, "photo": 0.8}
#: Instruments whose noise resembles a texture, and the additional probability of drawing one.
TEXTURED_NOISE_KINDS, TEXTURED_NOISE_RATE = ("ct", "coherent"), 0.25
#: The probability of interpolation between the planes of a stack.
INTERPOLATION_RATE = 0.2
#: Probabilities that a photograph's shading is removed, and that a small region of it is tiled.
#: Both leave a stationary texture, which is the hardest scene to tell from noise.
FLATTENING_RATE, QUILTING_RATE = 0.4, 0.55
#: A photograph's own noise is about this fraction of its range, so added noise must exceed it.
MIN_PHOTO_SIGMA = 0.004


class Acquisition(NamedTuple):
    """Arrays of shape (channels, *grid), and whether the noise has each heavy tail.

    `noise` is an independent realisation. The image's own would bias the labels, since it
    correlates with the block intensities.
    """

    image: np.ndarray
    noise: np.ndarray
    signal: np.ndarray
    tails: tuple[bool, bool] = (False, False)


def simulate_acquisition(rng: Generator, grid: Shape, photos: Sequence[np.ndarray]) -> Acquisition:
    channels = 3 if rng.random() < 0.15 else 1
    # Cropping randomises the phase of JPEG blocks and of the colour filter array.
    shifts = [0] * (len(grid) - 2) + (rng.integers(BLOCK, size=2) * rng.integers(2)).tolist()
    padded = tuple(n + shift for n, shift in zip(grid, shifts, strict=True))
    crop = (slice(None), *(slice(shift, None) for shift in shifts))
    kind = choose_weighted(rng, SCENE_WEIGHTS)
    if kind == "graphic":
        graphic = _generate_graphic(rng, padded)[crop]
        return Acquisition(graphic, np.zeros_like(graphic), graphic)
    if kind == "empty":
        empty = np.zeros((1, *grid), np.float32)
        stage = make_coloured_noise(rng, empty.shape, 1.0, min(len(grid), rng.choice([2, 3])))
        return Acquisition(stage(empty, rng), stage(empty, rng), empty)
    min_side = 2 * PATCH if kind == "grain" else BLOCK
    if min(grid[-2:]) < min_side or (kind == "photo" and not len(photos)):
        kind = "specimen"
    photos = photos if kind == "photo" or (kind == "specimen" and rng.random() < 0.85) else ()
    if kind == "specimen":
        scene = _generate_specimen(rng, padded, channels, photos)
    elif kind == "grain":
        scene = _add_grain(rng, _generate_specimen(rng, padded, channels, photos))
    else:
        scene = _generate_textured_scene(rng, padded, channels, photos)

    tails, has_single_source = (False, False), rng.random() < SINGLE_SOURCE_RATES[kind]
    if has_single_source:
        sigma = max(scene.std() * sample_log_uniform(rng, 0.025, 2.5), 1e-4)
        stage, tails = sample_noise_source(rng, scene, max(sigma, MIN_PHOTO_SIGMA * bool(photos)))
        instrument = simulate.Instrument("single source", (stage,))
    else:
        is_textured = channels == 1 and rng.random() < TEXTURED_NOISE_RATE
        noise_kind = str(rng.choice(TEXTURED_NOISE_KINDS)) if is_textured else None
        instrument = simulate.sample_instrument(rng, scene.shape, noise_kind)
        if len(grid) == 3 and rng.random() < INTERPOLATION_RATE:
            width = sample_log_uniform(rng, 0.35, 1.1)
            blur = make_noiseless_stage(partial(ndimage.gaussian_filter1d, sigma=width, axis=1))
            instrument = replace(instrument, stages=(*instrument.stages, blur))
    image, second, third = (instrument.record_image(scene, rng) for _ in range(3))
    noise, signal = (second - third) / np.float32(math.sqrt(2)), instrument.record_noiseless(scene)
    if not (photos or has_single_source) and rng.random() < (0.6 if kind == "specimen" else 0.2):
        factor = sample_log_uniform(rng, 0.001, 0.3)
        image, noise = signal + factor * (image - signal), factor * noise
    return Acquisition(image[crop], noise[crop], signal[crop], tails)


def _generate_specimen(
    rng: Generator, grid: Shape, channels: int, photos: Sequence[np.ndarray]
) -> np.ndarray:
    if len(grid) == 3 and rng.random() < 0.1:  # Independent planes.
        generate_plane = partial(simulate.generate_scene, rng, grid[1:], channels, photos=photos)
        scene = np.stack([generate_plane() for _ in range(grid[0])], axis=1)
    elif len(grid) == 3 and rng.random() < 0.6:
        scene = simulate.generate_time_series(rng, grid, channels, photos=photos)
    else:
        scene = simulate.generate_scene(rng, grid, channels, photos=photos)
    if rng.random() < 0.07:  # Little or no contrast.
        scene = rng.uniform(0.05, 0.7) + rng.choice([0, 0.1]) * scene
    return scene


def _generate_textured_scene(
    rng: Generator, grid: Shape, channels: int, photos: Sequence[np.ndarray]
) -> np.ndarray:
    """Return a generated texture, or one from `photos`. In a stack it may drift or change."""
    plane = grid[-2:]
    sample_photo = _quilt_texture if rng.random() < QUILTING_RATE else _crop_texture
    generate = partial(sample_photo, photos=photos) if photos else _generate_binned_texture
    if len(grid) == 3 and rng.random() < 0.3:  # Two unrelated sections alternate.
        texture = np.resize([generate(rng, plane) for _ in range(2)], grid)
    elif len(grid) == 3:
        first, shift = generate(rng, plane), rng.integers(-2, 3, 2) * rng.integers(2)
        texture = np.stack([np.roll(first, index * shift, (0, 1)) for index in range(grid[0])])
    else:
        texture = generate(rng, plane)
    background = rng.choice([0, sample_log_uniform(rng, 0.02, 2)], p=[0.3, 0.7])
    scene = np.multiply.outer(rng.uniform(0.4, 1, channels), texture + background)
    return np.asarray(scene / scene.max(), np.float32)


def _generate_binned_texture(rng: Generator, plane: Shape) -> np.ndarray:
    """Return a generated texture. Binning some of them puts detail at the scale of a pixel."""
    binning = 2 if rng.random() < 0.3 and max(plane) <= 128 else 1
    return _bin_pixels(generate_texture(rng, tuple(binning * n for n in plane)), binning)


def _bin_pixels(image: np.ndarray, binning: int) -> np.ndarray:
    blocks = image.reshape(len(image) // binning, binning, -1, binning)
    return np.asarray(blocks.mean(axis=(1, 3), dtype=np.float32))


def _quilt_texture(rng: Generator, plane: Shape, photos: Sequence[np.ndarray]) -> np.ndarray:
    """Fill `plane` with random patches of one small, finely textured crop."""
    source = _crop_texture(rng, (2 * PATCH, 2 * PATCH), photos, candidate_count=24)
    windows = np.lib.stride_tricks.sliding_window_view(source, (PATCH, PATCH))
    tops, lefts = rng.integers(len(windows), size=(2, *(math.ceil(n / PATCH) for n in plane)))
    return np.block([list(row) for row in windows[tops, lefts]])[: plane[0], : plane[1]]


def _crop_texture(
    rng: Generator, plane: Shape, photos: Sequence[np.ndarray], candidate_count: int = 5
) -> np.ndarray:
    """Return the candidate crop that has the most fine detail relative to its contrast."""
    crops, binning = [], int(rng.integers(1, 3))
    rows, columns = (binning * n for n in plane)
    for index in rng.integers(len(photos), size=candidate_count):
        photo = np.rot90(np.atleast_3d(photos[index]), int(rng.integers(4)))
        top, left = rng.integers(np.maximum(np.subtract(photo.shape[:2], (rows, columns)), 0) + 1)
        crop = photo[top : top + rows, left : left + columns, photo.shape[2] // 2]
        crop = np.pad(crop, [(0, rows - crop.shape[0]), (0, columns - crop.shape[1])], "symmetric")
        crops.append(_bin_pixels(crop, binning) / max(float(photo[::8, ::8].max()), 1e-12))
    crop = max(crops, key=lambda x: np.quantile(np.abs(np.diff(x[::4])), 0.35) / (x.std() + 0.1))
    return _flatten_texture(rng, crop) if rng.random() < FLATTENING_RATE else crop


def _flatten_texture(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Equalise the local mean and contrast, which would otherwise distinguish it from noise.

    The contrast rises by a factor of 2 at most, so that the photograph's own noise stays small.
    """
    width = sample_log_uniform(rng, 2, 12)
    detail = image - ndimage.gaussian_filter(image, width)
    power = ndimage.uniform_filter(detail**2, round(6 * width)) + np.mean(detail**2) / 3 + 1e-12
    return normalise_range(detail / np.sqrt(power))


def _add_grain(rng: Generator, scene: np.ndarray) -> np.ndarray:
    """Add noise-like texture that is identifiable by its absence from dark regions or from gaps."""
    grid = scene.shape[1:]
    if rng.random() < 0.5:
        amplitude = np.maximum(scene - np.quantile(scene, rng.uniform(0.05, 0.3)), 0) ** 0.5
    else:
        amplitude = sample_smooth_field(rng, grid, max(grid) / 10) > rng.uniform(-2, -0.5)
    grain = sample_log_uniform(rng, 0.02, 0.25) * sample_smooth_field(
        rng, grid, sample_log_uniform(rng, 0.4, 1.2)
    )
    return np.asarray(np.abs(scene + amplitude * grain), np.float32)


def _generate_graphic(rng: Generator, grid: Shape) -> np.ndarray:
    """Return a noise-free, piecewise constant image, with sharp or anti-aliased edges."""
    scene = simulate.generate_scene(rng, grid)
    if rng.random() < 0.2:
        squares = sum(index // rng.integers(3, 30) for index in np.indices(grid, sparse=True))
        scene = np.array([squares % 2], np.float32)
    graphic = np.round(scene * rng.integers(1, 5))
    if rng.random() < 0.4:
        graphic = ndimage.gaussian_filter(graphic, rng.uniform(0.3, 0.8), radius=1, axes=(-2, -1))
    return np.asarray(graphic, np.float32)
