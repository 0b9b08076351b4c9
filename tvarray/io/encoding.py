"""Conversion between the stored values of a file and real values, with its fill values."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

#: The relative distance of a valid float from a fill value, in machine epsilons. GDAL treats
#: values within 4 epsilons as equal.
FILL_MARGIN = 8


@dataclass(frozen=True)
class Encoding:
    """The `dtype` of a `Picture`'s values, with its `scale`, `value_range` and `nodata`."""

    dtype: np.dtype
    scale: tuple[float, float]
    value_range: tuple[float, float] | None
    nodata: tuple[float, ...]

    @property
    def fill_values(self) -> list[Any]:
        """The values of `nodata` that a stored value can equal, as scalars of `dtype`."""
        return [self.dtype.type(value) for value in self.nodata if self.can_represent(value)]

    def can_represent(self, value: float) -> bool:
        """Return whether `value` is not NaN, and is in the range of `dtype`."""
        if self.dtype.kind in "fc":
            with np.errstate(over="ignore"):
                return bool(np.isinf(value) or np.isfinite(self.dtype.type(value)))
        limits = np.iinfo(self.dtype) if self.dtype.kind != "b" else None
        low, high = (limits.min, limits.max) if limits else (0, 1)
        return math.isfinite(value) and value == int(value) and low <= int(value) <= high

    def find_missing(self, stored: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Return where `stored` is a fill value or `mask` is true."""
        is_missing = np.zeros(stored.shape, bool) if mask is None else np.array(mask, bool)
        for fill_value in self.fill_values:
            is_missing |= stored == fill_value
        return is_missing

    def decode_with_nan(self, stored: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the real values as floats of a lossless dtype, with NaN at missing pixels."""
        values = stored.astype(np.result_type(self.dtype, np.float32))
        np.copyto(values, np.nan, where=self.find_missing(stored, mask))
        return self._apply_scale(values)

    def to_float(self, dtype: Any) -> Self:
        """Return the encoding of the real values as floats of `dtype`."""
        nodata = tuple(self._convert_fill_value(value, dtype) for value in self.nodata)
        return replace(
            self, dtype=np.dtype(dtype), scale=(1.0, 0.0), value_range=None, nodata=nodata
        )

    def convert_to_float(self, dtype: Any, stored: np.ndarray) -> np.ndarray:
        """Return `stored` in the encoding `to_float(dtype)`, with the same pixels missing."""
        values = self._apply_scale(_cast_float(stored, dtype))
        values = self.to_float(dtype)._replace_collisions(values, values)
        for fill_value in self.fill_values:
            converted = values.dtype.type(self._convert_fill_value(fill_value, dtype))
            values = np.where(stored == fill_value, converted, values)
        return values

    def encode_region(self, data: Any, stored: Any, key: Any) -> np.ndarray:
        """Round and clip the real ``data[key]``. Where it is NaN, return the `stored` value.

        A float is never rounded to a fill value, except at a pixel that already has that value.
        `stored` may be lazy, so it is read only for a region that needs it.
        """
        region = np.asarray(data[key])
        is_float = region.dtype.kind in "fc"
        is_kept = np.isnan(region) if is_float else np.False_
        unrounded = np.where(is_kept, 0, region) if is_kept.any() else region
        if self.scale != (1, 0):
            unrounded = (unrounded - self.scale[1]) / self.scale[0]
        values = self._round_values(unrounded)
        may_collide = is_float and self.fill_values
        valid = self._replace_collisions(values, unrounded) if may_collide else values
        if valid is values and not is_kept.any():
            return values
        original = stored[key]
        return np.where(is_kept | (values == original), original, valid)

    def _apply_scale(self, values: np.ndarray) -> np.ndarray:
        return values if self.scale == (1, 0) else values * self.scale[0] + self.scale[1]

    def _convert_fill_value(self, value: float, dtype: Any) -> float:
        if not self.can_represent(value):
            return value
        real = self._apply_scale(_cast_float(np.array([self.dtype.type(value)]), dtype))
        return float(real[0].real)

    def _round_values(self, values: np.ndarray) -> np.ndarray:
        if not self.value_range:
            return _cast_float(values, self.dtype)
        if values.dtype == self.dtype:
            return values
        values = values if values.dtype.kind == "f" else values.astype(np.float64)
        if self.value_range[1] > float(np.finfo(values.dtype).max):
            values = values.astype(np.float64)
        low, high = map(values.dtype.type, self.value_range)
        # The maximum integer may round up as a float, and would then overflow the cast.
        high = high if int(high) <= self.value_range[1] else np.nextafter(high, low)
        return values.round().clip(low, high).astype(self.dtype)

    def _replace_collisions(self, values: np.ndarray, unrounded: np.ndarray) -> np.ndarray:
        """Move each of `values` that is a fill value to the nearest valid value."""
        for fill_value in self.fill_values:
            if not (np.isfinite(fill_value) and (is_colliding := values == fill_value).any()):
                continue
            candidates = [self._find_valid_neighbour(fill_value, sign) for sign in (-1, 1)]
            if neighbours := [value for value in candidates if value is not None]:
                below, above = neighbours[0], neighbours[-1]
                midpoint = np.float64(below.real) / 2 + np.float64(above.real) / 2
                nearest = np.where(unrounded.real < midpoint, below, above)
                values = np.where(is_colliding, nearest, values)
        return values

    def _find_valid_neighbour(self, fill_value: Any, sign: int) -> Any:
        """Return the next value in the direction `sign` that is not a fill value, or None."""
        value, step = fill_value.real.item(), 1.0
        if self.value_range:
            (low, high), step = self.value_range, 1
        else:
            limits = np.finfo(self.dtype)
            low, high = float(limits.min), float(limits.max)
            step = max(FILL_MARGIN * float(limits.eps) * abs(value), float(limits.smallest_normal))
        while self.dtype.type(value) in self.fill_values:
            if not low <= (value := value + sign * step) <= high:
                return None
        return self.dtype.type(value)


def _cast_float(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Cast `values` to the float `dtype`, clipping finite values that would overflow."""
    if values.dtype.kind in "iuf" and not np.can_cast(values.dtype, dtype):
        limit = np.float64(np.finfo(dtype).max)
        if np.fmax.reduce(np.abs(values), axis=None, initial=0) > limit:
            values = np.where(np.isfinite(values), values.clip(-limit, limit), values)
    return values.astype(dtype, copy=False)
