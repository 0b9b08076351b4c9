"""Validation of a result, and selection of its dtype from the loss that rounding causes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tvarray.io.axes import SPATIAL_LETTERS
from tvarray.io.picture import Picture
from tvarray.noise.wiener import estimate_wiener_mse
from tvarray.storage import lazy_operations as lazy

#: The input dtype is kept if the PSNR loss and the relative flux error are below these limits.
MAX_LOSS_DB, MAX_FLUX_ERROR = 0.5, 0.005
#: Side length of the DCT blocks for the error estimate, by the number of spatial axes.
BLOCK_SIDES = {1: 256, 2: 16, 3: 8}
#: Slabs per channel on which the error is estimated.
SAMPLED_SLAB_COUNT = 8
#: A block is used if it has this many valid pixels, relative to the most complete block.
MIN_VALID_RATIO = 0.9


class RoundingLoss(NamedTuple):
    """The PSNR loss in `decibels`, and the relative change in total flux."""

    decibels: float
    flux_error: float

    @property
    def is_acceptable(self) -> bool:
        return self.decibels < MAX_LOSS_DB and self.flux_error < MAX_FLUX_ERROR

    def __str__(self) -> str:
        if self.flux_error >= MAX_FLUX_ERROR:
            return f"{100 * self.flux_error:.3g}% of the signal"
        return f"about {self.decibels:.1f} dB"


def require_finite_result(data: Any, result: Any) -> None:
    """Raise ValueError if `result` is NaN or infinite at a pixel where its input `data` is not."""
    if result.dtype.kind not in "fc":
        return
    for key in lazy.split_into_slabs(result.shape):
        is_finite = np.isfinite(slab := result[key])
        if not is_finite.all() and (is_invalid := ~is_finite & np.isfinite(data[key])).any():
            offsets = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            index = tuple(int(i + span.start) for i, span in zip(offsets, key, strict=True))
            raise ValueError(
                f"The result is {slab[offsets]} at index {index}, where the input is finite. "
                "Nothing was written."
            )


def select_output_dtype(
    image: Picture, result: Any, can_store: Callable[[Picture], bool]
) -> tuple[Picture, str]:
    """Return `image` with `result` in a dtype that preserves it, and a status message.

    `can_store` returns whether the output format supports an image.
    """
    rounded, dtype_name = image.with_data(result), image.values.dtype.name
    if np.can_cast(result.dtype, dtype_name):
        return rounded, ""
    loss = measure_rounding_loss(image, result, rounded.data_with_nan)
    if loss.is_acceptable:
        return rounded, ""
    wider = image.to_float(np.float32).with_data(result)
    if image.values.dtype.itemsize > 2 and not (
        _are_masked_values_float32(image, result)
        and measure_rounding_loss(image, result, wider.data_with_nan).is_acceptable
    ):
        wider = image.to_float(np.float64).with_data(result)
    if can_store(wider.drop_values()):
        return wider, f"written as {wider.values.dtype}, since {dtype_name} would cost {loss}"
    if loss.flux_error >= MAX_FLUX_ERROR:
        raise ValueError(
            "The output format has no floating-point type, and rounding and clipping to "
            f"{dtype_name} would cost {loss}. Write a .tif instead, or pass keep_type=True."
        )
    return rounded, f"rounding to {dtype_name} costs {loss}, which a .tif would avoid"


def measure_rounding_loss(image: Picture, result: Any, rounded: Any) -> RoundingLoss:
    """Return the loss from replacing `result` with `rounded`, in the worst channel.

    The PSNR loss is relative to an estimate of the error of `result` against the clean image.
    """
    # Unnamed axes count as spatial. Without any spatial axis, blocks lie along the last axis.
    block_axes = [i for i, axis in enumerate(image.axes) if axis in SPATIAL_LETTERS + "?"]
    block_axes = block_axes[-len(BLOCK_SIDES) :] or [result.ndim - 1]
    side, lengths = BLOCK_SIDES[len(block_axes)], list(zip(image.axes, result.shape, strict=True))
    block_shape = [min(side, n) if i in block_axes else 1 for i, n in enumerate(result.shape)]
    channel_shape = [1 if axis == "C" else n for axis, n in lengths]
    noisy, pixel_count, losses = image.data_with_nan, math.prod(channel_shape), []
    for channel in range(math.prod(result.shape) // pixel_count):
        channel_span = slice(channel, channel + 1)
        keys = [
            tuple(channel_span if a == "C" else s for a, s in zip(image.axes, key, strict=True))
            for key in lazy.split_into_slabs(channel_shape, block_shape)
        ]
        sums = np.array([_sum_rounding_errors(result[key], rounded[key]) for key in keys])
        error_sum, squared_error_sum, flux, valid_count = sums.sum(axis=0)
        rounding_mse, mse_ratio = squared_error_sum / max(valid_count, 1), 0
        if rounding_mse:
            keys = [key for key, count in zip(keys, sums[:, -1], strict=True) if count]
            sampled = keys[:: math.ceil(len(keys) / SAMPLED_SLAB_COUNT)]
            mse = np.mean([_estimate_mse(noisy[k], result[k], block_shape) for k in sampled])
            mse_ratio = rounding_mse / max(mse, rounding_mse * 1e-6)  # At most 60 dB.
        losses.append((10 * math.log10(1 + mse_ratio), abs(error_sum) / flux if flux else 0))
    return RoundingLoss(*np.max(losses, axis=0).tolist())


def _are_masked_values_float32(image: Picture, result: Any) -> bool:
    """Return whether float32 represents the values of `image` at which `result` is NaN."""
    data = replace(image, mask=None).data_with_nan  # Fill values are re-encoded instead.
    for key in lazy.split_into_slabs(result.shape):
        if (is_missing := np.isnan(result[key])).any():
            values = data[key][is_missing]
            with np.errstate(over="ignore"):
                if not np.array_equal(values, values.astype(np.float32), equal_nan=True):
                    return False
    return True


def _sum_rounding_errors(result: np.ndarray, rounded: np.ndarray) -> list[float]:
    """Return the sums of the rounding error, its square and the flux, and the valid pixel count."""
    if (is_missing := np.isnan(result)).any():
        result, rounded = result[~is_missing], rounded[~is_missing]
    error = rounded - result
    # An undeclared sentinel value has no rounding error, and would dominate the flux.
    terms = error, error * error, abs(result) * (error != 0)
    return [*(term.sum(dtype=np.float64) for term in terms), result.size]


def _estimate_mse(noisy: np.ndarray, result: np.ndarray, block_shape: list[int]) -> float:
    """Estimate the MSE of `result` on the blocks that have the fewest missing pixels."""
    if not np.isnan(result).any():
        return estimate_wiener_mse(noisy, result, block_shape)
    from scipy.ndimage import distance_transform_edt, uniform_filter

    is_missing, block_shape = np.isnan(result), np.minimum(block_shape, result.shape).tolist()
    # A constant fill would add edges. Interpolate the result, and copy the nearest residual.
    nearest = tuple(distance_transform_edt(is_missing, return_distances=False, return_indices=True))
    filled = result[nearest].astype(float)
    filled = np.where(is_missing, uniform_filter(filled, np.minimum(block_shape, 3)), filled)
    strides = tuple(slice(None, None, side) for side in block_shape)
    noisy, result, is_valid = (
        sliding_window_view(array, block_shape)[strides].reshape(-1, *block_shape)
        for array in (filled + (noisy - result)[nearest], filled, ~is_missing)
    )
    valid_counts = is_valid.reshape(len(is_valid), -1).sum(axis=1)
    is_selected = valid_counts >= MIN_VALID_RATIO * valid_counts.max()
    noisy, result = (np.concatenate(blocks[is_selected]) for blocks in (noisy, result))
    return estimate_wiener_mse(noisy, result, block_shape)
