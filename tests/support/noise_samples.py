"""Structured noise for tests, and the mark for accuracy limits that are not yet met."""

import numpy as np
import pytest
from scipy import ndimage

from tests.support.samples import add_noise, load_camera, make_cells


def mark_known_failure(reason):
    """`reason` states the measured value and the limit."""
    return pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)


def make_failing_case(*values, reason):
    return pytest.param(*values, marks=mark_known_failure(reason))


def make_texture(rng, shape, width):
    """Return Gaussian-filtered white noise with a standard deviation of 1."""
    texture = ndimage.gaussian_filter(rng.normal(size=shape), width)
    return texture / texture.std()


def make_coloured_noise(rng, shape, widths):
    """Return a texture of sigma 10, and its power at 17 frequencies along each filtered axis."""
    frequencies = np.ix_(*[np.linspace(0, np.pi, 17 if w else 1) for w in widths])
    power = np.exp(-sum((w * f) ** 2 for w, f in zip(widths, frequencies, strict=True)))
    scale = np.prod([2 * np.sqrt(np.pi) * w or 1 for w in widths])
    return 10 * make_texture(rng, shape, widths), power * scale


def make_mixed_noise_batch(rng):
    """Return images that together have a spectrum, a curve, a sigma map, a mask and hot pixels."""
    clean = load_camera(128)
    coloured = clean + make_coloured_noise(rng, clean.shape, (1, 0.7))[0] * np.linspace(0.4, 2, 128)
    counts = rng.poisson(20 * make_cells(clean.shape)) + 5000.0 * (rng.random(clean.shape) < 0.01)
    counts[:30] = 0
    return np.float32([coloured, counts, add_noise(clean, np.linspace(4, 25, 128))])
