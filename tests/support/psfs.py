"""Point spread functions and bead images for tests."""

import numpy as np
from scipy import ndimage


def make_gaussian_psf(shape, width):
    point = np.zeros(shape)
    point[tuple(n // 2 for n in shape)] = 1
    spot = ndimage.gaussian_filter(point, width, mode="constant")
    return spot / spot.sum()


VOLUME_PSF = make_gaussian_psf((11, 9, 9), (2, 1.3, 1.3))
PLANE_PSF = make_gaussian_psf((11, 11), 1.5)
ASYMMETRIC_PSF = np.array([[0, 1, 2, 0], [1, 4, 9, 0], [0, 2, 3, 3]]) / 25
OIL = {"na": 1.4, "wavelength": 0.52, "index": 1.515}


def make_bead_image(rng, shape, width):
    """Twelve off-grid beads, plus a cluster, a bead at the border, a hot pixel and an offset."""
    grid = np.indices(shape, sparse=True)
    positions = [
        (shape[0] / 2, y, x)[-len(shape) :] for y in (20, 60, 100) for x in (20, 55, 90, 125)
    ]
    positions = np.array(positions) + rng.uniform(-1.5, 1.5, (12, len(shape)))
    positions = [
        *positions,
        positions[0] + np.eye(len(shape))[-1] * 3,
        positions[1] * np.arange(len(shape)).clip(0, 1),
    ]
    spots = (
        sum(((g - c) / w) ** 2 for g, c, w in zip(grid, p, width, strict=True)) for p in positions
    )
    image = 100 + rng.poisson(5 + sum(rng.uniform(200, 600) * np.exp(-s / 2) for s in spots))
    image.flat[image.size // 3] = 60_000
    return image.astype(np.uint16)
