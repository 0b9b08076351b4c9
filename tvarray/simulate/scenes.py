"""Noise-free images, volumes and time series, with values from 0 to 1."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from tvarray.simulate.random_fields import (
    Shape,
    make_coordinates,
    normalise_range,
    sample_log_uniform,
    sample_smooth_field,
)
from tvarray.simulate.specimens import SPECIMENS, render_points

#: The probability that a 2-D scene is cropped from `photos`, if any are given.
PHOTO_PROBABILITY = 0.5


def generate_scene(
    rng: Generator,
    grid: Shape,
    channel_count: int = 1,
    *,
    kind: str | None = None,
    photos: Sequence[np.ndarray] = (),
) -> np.ndarray:
    """Return an image or a volume, (channels, *grid).

    `kind` is a key of `SPECIMENS`. None selects a random mixture of them, or a crop of one of the
    `photos`, which are (rows, columns) or (rows, columns, 3) on any scale.
    """
    if kind is None and len(photos) and len(grid) == 2 and rng.random() < PHOTO_PROBABILITY:
        return sample_photo_crop(rng, photos[int(rng.integers(len(photos)))], grid, channel_count)
    count = 1 if kind else rng.choice([1, 1, 2, 3])
    image = np.zeros((channel_count, *grid), np.float32)
    for name in [kind] if kind else rng.choice(list(SPECIMENS), count):
        colour = sample_log_uniform(rng, 0.1, 1) * rng.uniform(rng.random(), 1, channel_count)
        image += np.multiply.outer(colour, normalise_range(SPECIMENS[name](rng, grid)))
    if rng.random() < 0.6:  # Optical blur, with its own width in depth.
        width = sample_log_uniform(rng, 0.4, 2)
        depth_width = [width * sample_log_uniform(rng, 0.3, 3)] * (len(grid) - 2)
        image = ndimage.gaussian_filter(image, (0, *depth_width, width, width))
    if rng.random() < 0.4:  # Out-of-focus background.
        haze = ndimage.uniform_filter(image, (1, *[rng.integers(8, 40)] * len(grid)))
        haze = ndimage.uniform_filter(haze, (1, *[9] * len(grid)))
        image += sample_log_uniform(rng, 0.2, 3) * haze
    return _normalise_peak(image)


def generate_time_series(
    rng: Generator,
    grid: Shape,
    channel_count: int = 1,
    *,
    kind: str | None = None,
    photos: Sequence[np.ndarray] = (),
) -> np.ndarray:
    """Return (channels, frames, rows, columns): a scene with drift, flow and bleaching.

    Some series also have particles that move and blink independently, or a scene cut.
    """
    frame_count, *plane = grid
    speed = rng.choice([0, sample_log_uniform(rng, 0.05, 3)], p=[0.2, 0.8])
    margin = math.ceil(min(speed * frame_count, 32))
    padded_plane = tuple(n + 2 * margin for n in plane)
    scene = generate_scene(rng, padded_plane, channel_count, kind=kind, photos=photos)
    flow_scale = rng.choice([0, 0.5])
    flow = flow_scale * np.stack([sample_smooth_field(rng, tuple(plane), 20) for _ in plane])
    velocity = speed * (rng.normal(0, 0.7, (2, 1, 1)) + flow)
    jitter = rng.choice([0, 0, speed]) * rng.normal(0, 0.5, (frame_count, 2, 1, 1))
    times, start = make_coordinates((frame_count,))[0], np.indices(plane) + margin
    positions = np.moveaxis(start + times[:, None, None, None] * velocity + jitter, 1, 0)
    image = np.stack([ndimage.map_coordinates(c, positions, order=3, mode="mirror") for c in scene])
    image *= np.exp(rng.choice([0, -0.5]) * rng.random() * times / frame_count)[:, None, None]
    if rng.random() < 0.4:
        image += np.multiply.outer(rng.uniform(0.2, 1, channel_count), _render_particles(rng, grid))
    if frame_count > 1 and rng.random() < 0.1:
        cut = int(rng.integers(1, frame_count))
        image[:, cut:] = generate_time_series(
            rng, (frame_count - cut, *plane), channel_count, kind=kind, photos=photos
        )
    return _normalise_peak(image)


def _render_particles(rng: Generator, grid: Shape) -> np.ndarray:
    frame_count, *plane = grid
    count = 1 + int(math.prod(plane) * sample_log_uniform(rng, 2e-4, 4e-3))
    steps = rng.normal(size=(count, 2)) * rng.random() + rng.normal(size=(frame_count, count, 2))
    starts = rng.uniform(0, plane, (count, 2))
    paths = starts + sample_log_uniform(rng, 0.1, 3) * steps.cumsum(axis=0)
    is_on = rng.random((frame_count, count)) < rng.choice([1, 1, 0.7, 0.15])
    amplitudes, width = is_on * rng.lognormal(0, 0.5, count), sample_log_uniform(rng, 0.8, 2.5)
    frames = zip(paths, amplitudes, strict=True)
    return normalise_range(np.stack([render_points(tuple(plane), *f, width) for f in frames]))


def sample_photo_crop(
    rng: Generator, photo: np.ndarray, grid: Shape, channel_count: int
) -> np.ndarray:
    """Crop `photo` at random. Half of the crops are enlarged, to simulate oversampling."""
    photo = np.moveaxis(np.rot90(np.atleast_3d(photo), int(rng.integers(4))), 2, 0)
    zoom = 1 if rng.random() < 0.5 else sample_log_uniform(rng, 1, 4)
    zoom = max(zoom, *(n / length for n, length in zip(grid, photo.shape[1:], strict=True)))
    sides = np.minimum(np.ceil(np.divide(grid, zoom)).astype(int), photo.shape[1:])
    top, left = rng.integers(photo.shape[1:] - sides + 1)
    crop: np.ndarray = photo[:, top : top + sides[0], left : left + sides[1]].astype(np.float32)
    if channel_count != len(crop):
        crop = np.tensordot(rng.dirichlet(np.full(len(crop), 3), channel_count), crop, 1)
    if zoom > 1:
        crop = np.stack([ndimage.zoom(c, np.divide(grid, sides), mode="mirror") for c in crop])
    return _normalise_peak(crop)


def _normalise_peak(image: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(image, 0) / max(image.max(), 1e-12), np.float32)
