"""Validation and conversion of arrays and scalars."""

import math
import numbers
from typing import Any

import array_api_compat as compat
import numpy as np

from tvarray.backend import Array, get_namespace, get_widest_float, to_host


def as_array(value: Any, name: str) -> Array:
    """Return `value` as an array of numbers, in its own library if it has one."""
    if compat.is_dask_array(value):
        raise TypeError(
            f"{name} is a Dask array, which this function does not support. Pass {name}.compute()."
        )
    if compat.is_torch_array(value):  # Other libraries ignore its lazy conj and neg bits.
        return value.resolve_conj().resolve_neg()
    if compat.is_array_api_obj(value) and not isinstance(value, np.ndarray | np.generic):
        return value
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise make_invalid_values_error(name, "masked", np.ma.getmaskarray(value))
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"{name} must be an array of numbers, got {type(value).__name__} of {array.dtype}."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def is_complex(array: Array) -> bool:
    return bool(get_namespace(array).isdtype(array.dtype, "complex floating"))


def select_real_dtype(array: Array) -> Any:
    """Return the working dtype: float32 if it represents every value, and otherwise float64."""
    xp = get_namespace(array)
    if array.dtype == xp.float32 or array.dtype == xp.bool:
        return xp.float32
    if xp.isdtype(array.dtype, "integral"):
        fits_float32 = xp.iinfo(array.dtype).bits <= 16
    else:
        fits_float32 = xp.finfo(array.dtype).bits <= 32
    return xp.float32 if fits_float32 else get_widest_float(array)


def require_finite(array: Array, name: str) -> None:
    """Raise ValueError if `array` contains NaN or infinity."""
    xp = get_namespace(array)
    is_invalid = ~xp.isfinite(array)
    if xp.any(is_invalid):
        raise make_invalid_values_error(name, "NaN or infinite", to_host(is_invalid))


def validate_number(
    value: Any, name: str, *, minimum: float = 0.0, positive: bool = False
) -> float:
    """Return `value` as a finite float that is at least `minimum`, and non-zero if `positive`."""
    limit = ", above 0" if positive else f", at least {minimum:g}" if minimum > -math.inf else ""
    expected = f"{name} must be a finite number{limit}"
    if getattr(value, "shape", None) != () and not isinstance(value, numbers.Real):
        raise TypeError(f"{expected}, got {value!r}.")
    if not (math.isfinite(value) and float(value) >= minimum) or (positive and value == 0):
        raise ValueError(f"{expected}, got {value!r}.")
    return float(value)


def validate_integer(value: Any, name: str, minimum: int, maximum: float = math.inf) -> int:
    limits = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, {limits}, got {value!r}.")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be an integer, {limits}, got {value!r}.")
    return int(value)


def validate_option(value: Any, name: str, options: tuple[str | int, ...]) -> None:
    if not isinstance(value, str | numbers.Integral) or value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, got {value!r}.")


def make_invalid_values_error(name: str, kind: str, mask: np.ndarray) -> ValueError:
    first_index = tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape))
    return ValueError(
        f"{name} has {kind} values: {np.count_nonzero(mask)} of {mask.size}, the first at index "
        f"{first_index}. Fill them first, for example with tvarray.inpaint."
    )
