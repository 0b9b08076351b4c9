"""Per-item statistics that ignore a few extreme values, such as stars."""

import math

import numpy as np

from tvarray.backend import Array, get_namespace, reshape_per_item
from tvarray.tv.scaling import Scaling

TAIL_FRACTION, SAMPLE_COUNT = 0.01, 2**14


def compute_robust_range(image: Array) -> tuple[Array, Array]:
    """Return the range without the tails, extended by its own width at each end."""
    xp = get_namespace(image)
    values = xp.reshape(image, (image.shape[0], -1))
    ranked = xp.sort(values[:, :: values.shape[1] // SAMPLE_COUNT | 1], axis=1, stable=False)
    tail_count = int(TAIL_FRACTION * ranked.shape[1])
    low, high = ranked[:, tail_count], ranked[:, -1 - tail_count]
    margin = xp.where(high > low, high - low, math.inf)
    return reshape_per_item(low - margin, image), reshape_per_item(high + margin, image)


def compute_robust_std(image: Array) -> np.ndarray:
    """Return each item's standard deviation after clipping to its robust range."""
    xp, (low, high) = get_namespace(image), compute_robust_range(image)
    return np.asarray(Scaling.from_moments(xp.minimum(xp.maximum(image, low), high)).scale)
