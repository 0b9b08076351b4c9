"""Images for tests: generated, or bundled with scikit-image under CC0 or in the public domain."""

import numpy as np
from scipy import ndimage
from skimage import data

#: With weight 0.4, the exact result is 0.1 then 0.9.
STEP = np.repeat(np.float32([0, 1]), 4)


def load_camera(side=128):
    """By Lav Varshney."""
    return data.camera()[60 : 60 + side, 180 : 180 + side].astype(np.float32)


def load_astronaut(side=96):
    """By NASA."""
    return data.astronaut()[50 : 50 + side, 170 : 170 + side].astype(np.float32)


def make_blobs(shape, seed=0, size=4):
    """Flat shapes, from 50 to 200."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), size)
    return 50 + 75 * np.digitize(field, [-field.std() / 2, field.std() / 2]).astype(np.float32)


def make_cells(shape, seed=0):
    """Soft, textured objects on a dim ground, with a mean of about 1."""
    rng = np.random.default_rng(seed)
    mask, grain = (ndimage.gaussian_filter(rng.normal(size=shape), width) for width in (7, 2))
    image = ndimage.gaussian_filter((mask > mask.std() / 2) * np.exp(grain / grain.std() / 3), 1.2)
    return (image / image.mean() + 0.1).astype(np.float32)


def add_noise(clean, sigma, seed=1):
    return np.random.default_rng(seed).normal(clean, sigma).astype(np.float32)


def compute_rms(values):
    return float(np.sqrt(np.mean(np.abs(values).astype(float) ** 2)))


def compute_gain_db(error, other):
    """How much smaller `error` is than the `other`."""
    return 20 * np.log10(compute_rms(other) / compute_rms(error))


def build_difference_matrices(shape, spacing):
    """Dense forward differences, built without the library."""
    identity = np.eye(np.prod(shape)).reshape(-1, *shape)
    return [
        np.diff(identity, axis=a, append=identity.take([-1], a)).reshape(len(identity), -1).T / h
        for a, h in enumerate(spacing, start=1)
    ]
