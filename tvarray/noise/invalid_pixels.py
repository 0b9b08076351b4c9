"""Detection of pixels that the noise model does not describe: constant regions and outliers."""

from collections.abc import Sequence

from tvarray.arrays.neighbourhood import compute_trimmed_range, get_neighbours, reduce_neighbourhood
from tvarray.backend import Array, Backend, get_namespace

#: Radius of the smallest constant square that counts as a flat region.
FLAT_RADIUS = 2
#: A spike lies outside the trimmed range of its neighbours by these multiples of sigma and of that
#: range. A line, or a spot as wide as the blur of a pixel, does not.
SPIKE_SIGMAS, SPIKE_RANGES = 3.5, 2
#: Minimum ratio of a spike's median-filter residual to the upper quartile in its block. Gaussian
#: noise never reaches it, and it is not round so that integer data cannot tie with it.
MIN_SPIKE_RATIO = 7.013


def find_flat_regions(image: Array, axes: Sequence[int]) -> Array:
    """Return the mask of pixels that lie in a constant square along `axes`."""
    xp = get_namespace(image)
    centres = xp.ones_like(image, dtype=xp.bool)
    for axis in axes:
        before, after = get_neighbours(image, axis)
        centres = centres & (before == image) & (after == image)
    for _ in range(FLAT_RADIUS - 1):
        centres = reduce_neighbourhood(xp.logical_and, centres, axes)
    for _ in range(FLAT_RADIUS):
        centres = reduce_neighbourhood(xp.logical_or, centres, axes)
    return centres


def detect_spikes(image: Array, sigma: Array, axes: Sequence[int]) -> Array:
    """Return the mask of hot and dead pixels, given the noise's `sigma`."""
    low, high = compute_trimmed_range(image, axes)
    margin = SPIKE_SIGMAS * sigma + SPIKE_RANGES * get_namespace(image).abs(high - low)
    return (image > high + margin) | (image < low - margin)


def detect_block_spikes(backend: Backend, residual: Array) -> Array:
    """Detect spikes before sigma is known, in a median-filter `residual` of shape (..., pixels).

    The noise estimator was trained with this rule, so changing it requires retraining.
    """
    magnitude = get_namespace(residual).abs(residual)
    quartile = backend.sort(magnitude)[..., 3 * residual.shape[-1] // 4, None]
    return (magnitude > MIN_SPIKE_RATIO * quartile) & (quartile > 0)


def clip_tails(image: Array, sigma: Array, sides: Sequence[Array], axes: Sequence[int]) -> Array:
    """Clip each pixel to `sigma` outside its neighbours' range, on the dark and bright `sides`.

    A denoiser for Gaussian noise would keep the outliers of a heavy tail as spots.
    """
    xp, (low, high) = get_namespace(image), compute_trimmed_range(image, axes)
    image = xp.where(sides[0], xp.maximum(image, low - sigma), image)
    return xp.where(sides[1], xp.minimum(image, high + sigma), image)
