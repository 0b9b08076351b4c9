"""Detection of the pixels that deconvolution excludes from the data term."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tvarray.arrays.missing_values import fill_multiscale, fill_nan_boundary
from tvarray.backend import Array, Backend, get_namespace, to_host
from tvarray.noise.invalid_pixels import detect_spikes, find_flat_regions
from tvarray.noise.local_noise import LocalNoise
from tvarray.noise.model import broadcast_per_channel

#: Minimum median step, in sigmas, at the boundary of a flat region for it to count as padding.
#: A region without photons has almost no step.
MIN_PADDING_STEP = 3
#: Minimum number of pixels at the maximum value that indicates saturation.
MIN_SATURATED_COUNT = 3


@dataclass(frozen=True)
class InvalidPixels:
    """The NaN, padded, saturated and outlier pixels of a packed image.

    Attributes
    ----------
    missing : mask of NaN and padding, which are returned unchanged
    saturated : mask of the pixels where the input is a lower bound on the result
    known : 0 at missing, saturated and outlier pixels; 1 elsewhere
    filled : the image with those pixels interpolated
    has_invalid : (items,)
    is_nonnegative : (items,), over the known pixels
    """

    missing: Array
    saturated: Array
    known: Array
    filled: Array
    has_invalid: np.ndarray
    is_nonnegative: np.ndarray

    @classmethod
    def from_image(
        cls, backend: Backend, image: Array, local_noise: LocalNoise, kernels: np.ndarray
    ) -> Self:
        xp, noise, plane_axes = get_namespace(image), local_noise.noise, local_noise.plane_axes
        missing = xp.isnan(image)
        noisy = broadcast_per_channel(noise.sigma + noise.gain > 0, image, xp.bool)
        image = fill_masked(backend, image, missing)
        stabilised, sigma = local_noise.stabilise_variance(backend, image)
        saturated = noisy & _detect_saturation(image, stabilised, sigma, missing)
        flat = noisy & ~saturated & find_flat_regions(image, plane_axes)
        if xp.any(flat):
            has_step = _has_boundary_step(
                stabilised / xp.where(noisy, sigma, 1.0), flat, plane_axes
            )
            missing = missing | (flat & has_step)
        invalid = missing | saturated
        # An isolated bright pixel is an outlier only if the PSF is too wide to produce it.
        if not detect_spikes(kernels[:, None], 1e-3 * kernels.max(), plane_axes).any():
            spikes = noisy & detect_spikes(stabilised, sigma, plane_axes)
            invalid, saturated = invalid | spikes, saturated & ~spikes
        axes, known = tuple(range(1, image.ndim)), xp.astype(~invalid, image.dtype)
        has_invalid = to_host(xp.any(invalid, axis=axes))
        is_nonnegative = ~to_host(xp.any(known * image < 0, axis=axes))
        filled = fill_masked(backend, image, invalid)
        return cls(missing, saturated, known, filled, has_invalid, is_nonnegative)

    def restore_input(self, result: Array, image: Array) -> Array:
        xp = get_namespace(image)
        return xp.where(self.missing | (self.saturated & (result < image)), image, result)


def fill_masked(backend: Backend, image: Array, mask: Array) -> Array:
    """Interpolate `image` where `mask` is true."""
    xp = get_namespace(image)
    if not xp.any(mask):
        return image
    # A fully masked channel is filled with zeros.
    mask, image = mask & ~xp.all(mask, **_get_grid_reduction(image)), xp.where(mask, 0.0, image)
    return fill_multiscale(backend, image, xp.astype(~mask, image.dtype))


def _detect_saturation(image: Array, stabilised: Array, sigma: Array, nan_mask: Array) -> Array:
    """Mask the pixels at the maximum if they outnumber those within 1.5 sigma below it."""
    xp, over_grid = get_namespace(image), _get_grid_reduction(image)
    at_max = (image == xp.max(image, **over_grid)) & ~nan_mask
    near_max = stabilised >= xp.max(stabilised, **over_grid) - 1.5 * sigma
    max_count, near_count = (xp.count_nonzero(m, **over_grid) for m in (at_max, near_max & ~at_max))
    is_clipped = (max_count >= MIN_SATURATED_COUNT) & (max_count > near_count)
    return at_max & is_clipped & (max_count < math.prod(image.shape[2:]))


def _has_boundary_step(normalised: Array, flat: Array, plane_axes: list[int]) -> Array:
    """Return, per channel, whether the `flat` regions are bounded by a step.

    An object that is clipped at 0 is bounded by a ramp instead, which continues past the boundary.
    """
    xp, over_grid = get_namespace(normalised), _get_grid_reduction(normalised)
    dilated, boundary = fill_nan_boundary(xp.where(flat, normalised, math.nan), plane_axes)
    interior, _ = fill_nan_boundary(xp.where(flat | boundary, math.nan, normalised), plane_axes)
    slope = xp.where(xp.isnan(interior), 0.0, xp.abs(interior - normalised))
    votes = xp.sign(xp.abs(normalised - dilated) - 2 * slope - MIN_PADDING_STEP)
    return xp.sum(xp.where(boundary, votes, 0.0), **over_grid) > 0


def _get_grid_reduction(image: Array) -> dict[str, object]:
    return {"axis": tuple(range(2, image.ndim)), "keepdims": True}
