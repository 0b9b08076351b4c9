"""A joint Wiener filter for the spatial factors of a patch.

The network denoises each factor alone, but locally they are correlated: at an edge between two
materials, all change together. Their covariance is measured on the network's result, in small
windows of each frequency band.
"""

import math
from itertools import pairwise

import numpy as np

from tvarray.arrays import smooth_gaussian
from tvarray.arrays.windows import Windows
from tvarray.backend import Array, Backend, convert_like, get_namespace, get_widest_float
from tvarray.backend.arrays import pad_axis
from tvarray.models.low_rank.patches import PatchGrid

#: Gaussian widths, in pixels, of the low-pass filters that separate the bands.
BAND_WIDTHS = (0, 1, 4)
#: The side of the windows along depth, rows and columns. They overlap by half.
WINDOW_SHAPE = (4, 8, 8)
#: The filter's weight against the network, whose errors are partly independent of its own.
WIENER_WEIGHT = 0.5
#: Weaker factors gain little, and would make the covariances singular.
MAX_FACTOR_COUNT = 16


def refine_factors(backend: Backend, grid: PatchGrid, noisy: Array, pilot: Array) -> Array:
    """Return a better estimate than `pilot` of the factors `noisy`, (patches, pixels, rank)."""
    xp, rank = get_namespace(noisy), min(noisy.shape[2], MAX_FACTOR_COUNT)
    shape = (noisy.shape[0], *grid.patch_shape, rank)
    sides = zip(shape[:4], (1, *WINDOW_SHAPE), strict=True)
    windows = PatchGrid(tuple(Windows.from_max_side(n, side, side // 2) for n, side in sides))
    pair = backend.asarray(xp.stack([xp.reshape(x[..., :rank], shape) for x in (pilot, noisy)]))
    spatial_rank = 2 if shape[1] == 1 else 3
    low_passes = [
        smooth_gaussian(backend, pair, [width * (spatial_rank == 3), width, width])
        for width in BAND_WIDTHS
    ]
    result = low_passes[-1][0, ...]
    for (fine, coarse), widths in zip(pairwise(low_passes), pairwise(BAND_WIDTHS), strict=True):
        signal, values = (windows.extract_patches((fine - coarse)[i, ...]) for i in range(2))
        signal = xp.astype(signal, get_widest_float(signal))
        covariance = signal.mT @ signal / signal.shape[1]
        noise = convert_like(_compute_band_variance(*widths, spatial_rank) * np.eye(rank), signal)
        # The relative term keeps the matrix regular at any contrast.
        gain = xp.linalg.solve(covariance + noise * (1 + 1e-6 * covariance), covariance)
        result = result + windows.merge_patches(values @ convert_like(gain, values))
    change = xp.reshape(result, (*pilot.shape[:2], rank)) - pilot[..., :rank]
    return pilot + WIENER_WEIGHT * pad_axis(change, 2, 0, noisy.shape[2] - rank)


def _compute_band_variance(fine_width: float, coarse_width: float, spatial_rank: int) -> float:
    """Return the variance of white noise after a difference of two Gaussian filters."""

    def compute_inner_product(first: float, second: float) -> float:
        variance = first**2 + second**2
        return (2 * math.pi * variance) ** (-spatial_rank / 2) if variance else 1

    return (
        compute_inner_product(fine_width, fine_width)
        + compute_inner_product(coarse_width, coarse_width)
        - 2 * compute_inner_product(fine_width, coarse_width)
    )
