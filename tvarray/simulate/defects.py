"""Defects other than noise: masks, saturated regions, scale bars and bad pixels."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from tvarray.simulate.random_fields import (
    Shape,
    choose_weighted,
    compute_norm,
    make_coordinates,
    sample_log_uniform,
    sample_smooth_field,
)


def add_overlay(rng: Generator, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cover a region of `image` with noise-free values. Return the result and the 2-D mask."""
    plane, low, span = image.shape[-2:], image.min(), np.ptp(image)
    mask = _sample_region(rng, plane)
    kinds = {"zero": 4, "minimum": 1, "below": 1, "above": 1.5, "ramp": 1.5, "text": 0.5}
    match choose_weighted(rng, kinds):
        case "zero":
            fill = np.zeros(())
        case "minimum":
            fill = low
        case "below":
            fill = low - span * sample_log_uniform(rng, 0.05, 100)
        case "above":
            fill = low + span * sample_log_uniform(rng, 1, 300)
        case "ramp":
            axis = rng.integers(2)
            fill = make_coordinates(plane)[axis] / plane[axis] + 0.5
            fill = low + span * (np.round(255 * fill) / 255 if rng.random() < 0.5 else fill)
        case _:
            fill = low + span * (sample_smooth_field(rng, plane, 1.5) > 1)
    # Resampling or fading blurs the edge.
    alpha = ndimage.gaussian_filter(np.float32(mask), rng.choice([0, 0, rng.uniform(0.3, 2)]))
    blended = np.where(alpha > 0.9999, fill, image + alpha * (fill - image))
    return blended.astype(np.float32), alpha > 0


def add_hot_pixels(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Add hot pixels and, with probability 0.5, dead pixels."""
    shape = image.shape[-2:] if rng.random() < 0.5 else image.shape
    uniform, fraction = rng.random(shape), sample_log_uniform(rng, 2e-4, 0.04)
    amplitude = (
        np.ptp(image)
        * sample_log_uniform(rng, 0.5, rng.choice([300, 300, 1e7]))
        * rng.lognormal(0, rng.random(), shape)
    )
    corrupted = np.where(uniform < fraction, image + amplitude, image)
    return np.where(uniform > 1 - fraction * rng.integers(2), 0, corrupted).astype(np.float32)


def _sample_region(rng: Generator, plane: Shape) -> np.ndarray:
    rows, columns = (x / n for x, n in zip(make_coordinates(plane), plane, strict=True))
    match choose_weighted(rng, {"outside": 4, "disc": 1, "frame": 2, "side": 2, "blobs": 1}):
        case "outside":
            return compute_norm([rows, columns]) > rng.uniform(0.25, 0.7)
        case "disc":
            distance = compute_norm([x - rng.uniform(-0.4, 0.4) for x in (rows, columns)])
            return distance < rng.random() / 3
        case "frame":  # Padding, or the corners that a rotation leaves.
            tilt = rng.choice([0, rng.uniform(-0.4, 0.4)])
            distance = np.maximum(np.abs(rows + tilt * columns), np.abs(columns - tilt * rows))
            return np.asarray(distance > 0.5 - sample_log_uniform(rng, 0.01, 0.25))
        case "side":
            position = rng.choice([-1, 1]) * (rows, columns)[rng.integers(2)]
            return np.broadcast_to(position > 0.5 - sample_log_uniform(rng, 0.04, 0.7), plane)
        case _:
            return sample_smooth_field(rng, plane, max(plane) / 10) > rng.uniform(-0.5, 1)
