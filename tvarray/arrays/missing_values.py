"""Averaging and filling packed arrays that have missing values.

Each fill is a normalised convolution. They differ in radius: tiles need a bounded one, and
inpainting an unbounded one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tvarray.arrays import GAUSSIAN_TRUNCATION, smooth_gaussian, take_indices
from tvarray.arrays.neighbourhood import reduce_neighbourhood
from tvarray.backend import (
    Array,
    Backend,
    get_dtype_and_device,
    get_namespace,
    sum_per_item,
    to_host,
)
from tvarray.backend.stencil import slice_axis

#: Gaussian widths of `fill_nan`, in pixels, from coarse to fine.
FILL_WIDTHS = (4, 0.8)
#: Weight of the prior in a normalised convolution. The kernel's weights sum to 1.
PRIOR_WEIGHT = 1e-5
#: The depth to which `fill_nan` reflects, and the minimum width of a region for that.
RIM_WIDTH, MIN_REFLECTED_WIDTH = 5, 4
#: Along a coarser axis, such as time, `fill_nan` averages as at this step, and does not reflect.
MAX_STEP_RATIO = 2


def compute_nanmean(values: Array) -> np.ndarray:
    """Return the mean of each item on the host, ignoring NaN; 0 if all its values are NaN."""
    xp = get_namespace(values)
    nan_mask = xp.isnan(values)
    total = to_host(sum_per_item(xp.where(nan_mask, 0.0, values))).astype(float)
    nan_count = to_host(sum_per_item(xp.astype(nan_mask, values.dtype))).astype(float)
    return np.asarray(total / np.maximum(math.prod(values.shape[1:]) - nan_count, 1))


def fill_nan(backend: Backend, image: Array, fallback: Array, spacing: Sequence[float]) -> Array:
    """Fill NaN with a local mean, which tends to `fallback` far from all finite values.

    The rim of a wide region is instead a reflection of the finite values, so that a denoiser
    treats its boundary like that of the image.
    """
    xp = get_namespace(image)
    nan_mask = xp.isnan(image)
    known, values = xp.astype(~nan_mask, image.dtype), xp.where(nan_mask, 0.0, image - fallback)
    mean = 0.0
    for width in FILL_WIDTHS:
        convolve = partial(smooth_gaussian, backend, widths=_scale_width(width, spacing))
        mean, _ = _convolve_normalised(convolve, values, known, prior=mean)
    del known, values
    axes = [2 + axis for axis, step in enumerate(spacing) if step <= MAX_STEP_RATIO]
    reflected = _reflect_into_nan(image, nan_mask, axes)
    return xp.where(xp.isnan(reflected), fallback + mean, reflected)


def compute_fill_halo(spacing: Sequence[float]) -> list[int]:
    """Return the radius of `fill_nan` along each axis."""
    radii = (round(GAUSSIAN_TRUNCATION * w) for w in _scale_width(max(FILL_WIDTHS), spacing))
    pairs = zip(radii, spacing, strict=True)
    return [max(radius, 2 * RIM_WIDTH * (step <= MAX_STEP_RATIO)) for radius, step in pairs]


def _scale_width(width: float, spacing: Sequence[float]) -> list[float]:
    return [width / min(step, MAX_STEP_RATIO) for step in spacing]


def _reflect_into_nan(image: Array, nan_mask: Array, axes: Sequence[int]) -> Array:
    """Reflect `image` about the nearest finite pixel along `axes`, in the rim of wide regions."""
    xp = get_namespace(image)
    result, nearest, is_wide = image, RIM_WIDTH + 1, nan_mask
    for axis in axes:
        if (length := image.shape[axis]) == 1:
            continue
        before, after = (_measure_distance(nan_mask, axis, sign) for sign in (-1, 1))
        is_wide = is_wide & (before + after > MIN_REFLECTED_WIDTH)
        distance = xp.minimum(before, after)
        indices = xp.arange(length, device=get_dtype_and_device(image)["device"])
        indices = xp.reshape(indices, (length,) + (1,) * (image.ndim - 1 - axis))
        indices = xp.clip(indices + 2 * xp.where(before < after, -before, after), 0, length - 1)
        is_nearest = distance < nearest
        result = xp.where(is_nearest, xp.take_along_axis(image, indices, axis=axis), result)
        nearest = xp.where(is_nearest, distance, nearest)
    return xp.where(is_wide, result, image)


def _measure_distance(nan_mask: Array, axis: int, sign: int) -> Array:
    """Return the distance to the next finite pixel in one direction, up to ``RIM_WIDTH + 1``."""
    xp = get_namespace(nan_mask)
    distance = run = xp.astype(nan_mask, xp.int8)
    for _ in range(RIM_WIDTH):  # `run` is 1 where this many consecutive pixels are NaN.
        if sign > 0:
            shifted = [slice_axis(run, axis, 1, None), slice_axis(run, axis, -1, None)]
        else:
            shifted = [slice_axis(run, axis, 0, 1), slice_axis(run, axis, 0, -1)]
        run = run * xp.concat(shifted, axis=axis)
        distance = distance + run
    return distance


def fill_nan_boundary(image: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """Fill each NaN that has finite neighbours with their mean. Also return the mask of those."""
    xp = get_namespace(image)
    nan_mask = xp.isnan(image)
    known, values = xp.astype(~nan_mask, image.dtype), xp.where(nan_mask, 0.0, image)
    convolve = partial(reduce_neighbourhood, xp.add, axes=axes)
    mean, is_supported = _convolve_normalised(convolve, values, known)
    boundary = nan_mask & is_supported
    return xp.where(boundary, mean, image), boundary


def fill_multiscale(backend: Backend, image: Array, known: Array) -> Array:
    """Fill regions of any size where `known` is 0, from a Gaussian pyramid of the other pixels."""
    xp, rank = get_namespace(image), image.ndim - 2
    if xp.all(known > 0):
        return image
    convolve = partial(smooth_gaussian, backend, widths=[1.0] * rank)
    mean, is_supported = _convolve_normalised(convolve, image * known, known)
    # The kernel's radius is 2, so decimation loses no known pixel.
    decimate = (..., *[slice(None, None, 2)] * rank)
    coarse_known = xp.astype(is_supported[decimate], image.dtype)
    coarse = fill_multiscale(backend, mean[decimate], coarse_known)
    for axis in range(2, image.ndim):
        coarse = take_indices(coarse, np.arange(image.shape[axis]) // 2, axis)
    return xp.where(known > 0, image, convolve(coarse))


def _convolve_normalised(
    convolve: Callable[[Array], Array], values: Array, known: Array, prior: Array = None
) -> tuple[Array, Array]:
    """Return the local mean of `values`, which are 0 where `known` is, and where it is defined."""
    total, support = convolve(values), convolve(known)
    if prior is not None:
        total, support = total + PRIOR_WEIGHT * prior, support + PRIOR_WEIGHT
    is_supported = support > 0
    return total / get_namespace(values).where(is_supported, support, 1.0), is_supported
