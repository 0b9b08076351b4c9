"""The validity mask: NaN, the mask of a masked array, the argument `mask`, and sentinel values.

The algorithms see all of these as NaN in the packed image.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from array_api_compat import is_array_api_obj, is_cupy_array, is_dask_array

from tvarray.backend import (
    Array,
    Backend,
    convert_like,
    get_library_name,
    get_namespace,
    get_widest_float,
    to_host,
)
from tvarray.inputs.layout import Layout
from tvarray.inputs.sentinels import ImageSummary, SentinelRule, Sentinels, detect_sentinels
from tvarray.inputs.validation import as_array
from tvarray.storage.lazy_array import LazyArray


@dataclass(frozen=True)
class MaskedImage:
    """A packed image whose missing pixels are NaN.

    Attributes
    ----------
    values : the image, with NaN at the missing pixels
    stored : the image as it was given, or None if it equals `values`
    extremes : (2, items), of the valid pixels, or (inf, -inf) if there are none. None if unread.
    sentinels : those that were detected in the image
    """

    values: Array
    stored: Array | None = None
    extremes: np.ndarray | None = None
    sentinels: Sentinels | None = None

    @classmethod
    def from_packed(
        cls,
        backend: Backend,
        stored: Array,
        mask: Array | None,
        rule: SentinelRule,
        is_complex: bool,
        find_extremes: Callable[[Array], Array] | None = None,
    ) -> Self:
        """Combine the NaN and the sentinels in `stored` with the packed `mask`.

        If a valid pixel is infinite, so is one of `extremes`, and no sentinel is detected.
        `find_extremes` replaces the Array API reductions in the first pass over the image.
        """
        xp, values, sentinels = get_namespace(stored), stored, None
        if mask is not None:
            mask = convert_like(mask, stored, xp.bool)
            if is_complex and mask.shape[1] > 1:
                mask = xp.concat([mask, mask], axis=1)
            values = xp.where(mask, math.nan, stored)
        summary = ImageSummary.from_image(values, (find_extremes or _reduce_extremes)(values))
        if has_nan := bool(np.isnan(summary.extremes).any()):
            summary = ImageSummary.from_known_values(backend, values)
        if _has_infinity(summary.extremes):
            return cls(values, stored, summary.extremes)
        unmasked, extremes = values, summary.extremes
        if rule.sentinels is not None:
            values = rule.sentinels.replace_with_nan(values, extremes)
            if values is not unmasked:
                summary = ImageSummary.from_known_values(backend, values)
        elif rule.is_enabled:
            sentinels, values, summary = detect_sentinels(backend, values, summary, rule)
        low, high = summary.extremes
        has_missing, half_range = has_nan or values is not unmasked, (high / 2 - low / 2).max()
        # Differences must not overflow, nor the sums with which missing pixels are filled.
        max_half_range = float(xp.finfo(values.dtype).max) / 2
        if half_range > max_half_range / (math.prod(values.shape[1:]) if has_missing else 1):
            values = xp.astype(values, get_widest_float(values), copy=False)
        if not has_missing and values is unmasked:
            return cls(stored, None, extremes, sentinels)
        if is_complex:  # A pixel is missing if either part is.
            is_nan = xp.isnan(values)
            is_nan = is_nan | xp.roll(is_nan, values.shape[1] // 2, axis=1)
            values = xp.where(is_nan, math.nan, values)
        return cls(values, stored, summary.extremes, sentinels)

    @property
    def has_missing(self) -> bool:
        return self.stored is not None

    @property
    def has_infinity(self) -> bool:
        return self.extremes is not None and _has_infinity(self.extremes)

    def drop_unless_missing(self) -> Self:
        """Release `values` if `restore_missing` does not need them."""
        return self if self.has_missing else replace(self, values=None)

    def crop_region(self, key: tuple[Any, ...]) -> Self:
        stored = None if self.stored is None else self.stored[key]
        return replace(self, values=self.values[key], stored=stored)

    def restore_missing(self, result: Array) -> Array:
        """Return the packed `result` with the stored values at the missing pixels."""
        if self.stored is None:
            return result
        xp = get_namespace(result)
        if self.values.dtype != self.stored.dtype:
            max_value = float(xp.finfo(self.stored.dtype).max)
            result = convert_like(xp.clip(result, -max_value, max_value), self.stored)
        return xp.where(xp.isnan(self.values), convert_like(self.stored, result), result)


def split_masked_array(image: Any) -> tuple[Any, Any]:
    """Return the values of `image`, and the masked array, Dask or NumPy, that it is, or None."""
    if type(image) is np.ndarray:
        return image, None
    if is_dask_array(image):
        return image, image if isinstance(image._meta, np.ma.MaskedArray) else None
    if hasattr(image, "__array__") and not is_array_api_obj(image):
        image = np.asanyarray(image)
    return (image.data, image) if isinstance(image, np.ma.MaskedArray) else (image, None)


def copy_array_mask(result: Array, masked_array: Any) -> Array:
    """Return `result` as a masked array with the mask and the fill value of `masked_array`."""
    if is_dask_array(masked_array):
        meta = np.ma.MaskedArray(result._meta)
        return result.map_blocks(copy_array_mask, masked_array.rechunk(result.chunks), meta=meta)
    fill_value = getattr(masked_array, "fill_value", None)
    return np.ma.MaskedArray(result, np.ma.getmask(masked_array).copy(), fill_value=fill_value)


def validate_mask(mask: Any, layout: Layout, prototype: Array, is_lazy: bool) -> Any:
    """Return `mask` with as many axes as the image. It stays lazy if the image `is_lazy`.

    It broadcasts as in NumPy, except that a mask with one axis fewer omits the channel axis.
    """
    if isinstance(mask, LazyArray) and not (is_lazy and mask.ndim == len(layout.shape)):
        mask = mask.read_all()
    elif is_dask_array(mask) and not is_lazy:
        mask = mask.compute()
    if not (isinstance(mask, LazyArray) or is_dask_array(mask)):
        mask = as_array(np.ma.filled(mask, True) if np.ma.isMaskedArray(mask) else mask, "mask")
        if get_library_name(mask) != get_library_name(prototype):
            mask = to_host(mask)
    shape = tuple(mask.shape)
    if layout.channel_axes and mask.ndim == len(layout.shape) - 1:
        mask = mask[(slice(None),) * layout.channel_axes[0] + (None, ...)]
    if mask.ndim < len(layout.shape):
        mask = mask[(None,) * (len(layout.shape) - mask.ndim) + (...,)]
    lengths = zip(mask.shape, layout.shape, strict=False)
    if mask.ndim > len(layout.shape) or any(n not in (1, length) for n, length in lengths):
        raise ValueError(
            f"mask must broadcast to the image's shape {layout.shape}, got shape {shape}."
        )
    return mask


def merge_masks(mask: Any, masked_array: Any) -> Any:
    """Add to `mask` that of a NumPy `masked_array`. Each chunk of a Dask array adds its own."""
    if not np.ma.isMaskedArray(masked_array) or not np.ma.is_masked(masked_array):
        return mask
    return masked_array.mask if mask is None else np.logical_or(mask, masked_array.mask)


def _reduce_extremes(image: Array) -> Array:
    xp, axes = get_namespace(image), tuple(range(1, image.ndim))
    low = high = image
    if is_cupy_array(image):  # CuPy uses one block per output, so reduce the rows first.
        low, high = xp.min(image, axis=-1, keepdims=True), xp.max(image, axis=-1, keepdims=True)
    return xp.stack([xp.min(low, axis=axes), xp.max(high, axis=axes)])


def _has_infinity(extremes: np.ndarray) -> bool:
    return bool((extremes[0] == -math.inf).any() or (extremes[1] == math.inf).any())
