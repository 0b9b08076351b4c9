"""The netCDF (CF) attributes of arrays and their coordinates, in HDF5 and Zarr."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tvarray.io.axis_resolver import (
    Dimension,
    get_metres_per_unit,
    get_seconds_per_unit,
    measure_coordinate_step,
)

FILL_VALUE, MISSING_VALUE, UNSIGNED = "_FillValue", "missing_value", "_Unsigned"
NODATA_KEYS = (FILL_VALUE, MISSING_VALUE)
RANGE_KEYS = ("valid_min", "valid_max", "valid_range", "actual_range")


def describe_dimension(name: str | None, coordinates: Any, length: int) -> Dimension:
    """Return a dimension of `length`, with the step of `coordinates` if they are lengths or times.

    `coordinates` is an HDF5 dataset, a Zarr array, or any other node, which is ignored.
    """
    # NeXus may store the edges of the bins.
    if getattr(coordinates, "shape", None) not in ((length,), (length + 1,)):
        return Dimension(name)
    attributes = coordinates.attrs
    texts = np.ravel(attributes.get("units", attributes.get("unit", ""))).tolist()
    unit = "".join(t.decode(errors="replace") if isinstance(t, bytes) else str(t) for t in texts)
    if not (get_metres_per_unit(unit) or get_seconds_per_unit(unit)):
        return Dimension(name)
    scale = next(iter(_parse_numbers(attributes.get("scale_factor", ()))), 1)
    return Dimension(name, unit=unit, step=scale * measure_coordinate_step(coordinates[:]))


def decode_attributes(
    attributes: Mapping[str, Any], stored_dtype: np.dtype
) -> tuple[dict[str, Any], np.dtype]:
    """Apply ``_Unsigned``, and return the remaining attributes and the dtype of the values."""
    decoded = dict(attributes)
    flags = np.ravel(decoded.get(UNSIGNED, "")).astype(str)
    kind = {"true": "u", "false": "i"}.get("".join(flags).lower())
    if not kind or stored_dtype.kind not in "iu":
        return decoded, stored_dtype
    del decoded[UNSIGNED]
    dtype = np.dtype(f"{kind}{stored_dtype.itemsize}")
    for key in decoded.keys() & {*NODATA_KEYS, *RANGE_KEYS}:
        if (numbers := np.asarray(decoded[key])).dtype.kind in "iu":
            decoded[key] = numbers.astype(dtype)
    return decoded, dtype


def parse_nodata(attributes: Mapping[str, Any], dtype: np.dtype) -> tuple[Any, ...]:
    """Return the declared fill values that `dtype` can store, except NaN, which is implicit."""
    numbers = [n for key in NODATA_KEYS for n in _parse_numbers(attributes.get(key, ()))]
    return _cast_nodata(numbers, dtype)


def encode_attributes(
    attributes: Mapping[str, Any], nodata: Iterable[Any], dtype: np.dtype
) -> dict[str, Any]:
    """Return `attributes` for an array of `dtype` whose fill values are `nodata`."""
    encoded, nodata = dict(attributes), _cast_nodata(nodata, dtype)
    if set(nodata) != set(parse_nodata(attributes, dtype)):
        encoded = {key: value for key, value in encoded.items() if key not in NODATA_KEYS}
        encoded |= {FILL_VALUE: nodata[0]} if nodata else {}
        encoded |= {MISSING_VALUE: nodata[1:]} if nodata[1:] else {}
    for key in encoded.keys() & set(NODATA_KEYS):
        if numbers := _parse_numbers(encoded[key]):
            values = np.array(cast_numbers(numbers, dtype), dtype)
            is_scalar = np.ndim(encoded.pop(key)) == 0
            if values.size:
                encoded[key] = values[0] if is_scalar else values
    return encoded


def cast_numbers(numbers: Iterable[Any], dtype: np.dtype) -> list[Any]:
    """Return `numbers` as `dtype` stores them, omitting those that it cannot represent."""
    results = []
    for number in (np.asarray(number).item() for number in numbers):
        if dtype.kind != "c" and number.imag:
            continue
        if dtype.kind in "fc":
            with np.errstate(over="ignore"):
                value = dtype.type(number if dtype.kind == "c" else number.real)
            if np.isfinite(value) or not np.isfinite(complex(number)):
                results.append(value.item())
        elif float(number.real).is_integer():
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if low <= number.real <= high:
                results.append(int(number.real))
    return results


def _cast_nodata(numbers: Iterable[Any], dtype: np.dtype) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(n for n in cast_numbers(numbers, dtype) if not np.isnan(n)))


def _parse_numbers(value: Any) -> list[Any]:
    """Return the numbers in an attribute, which may be decimal text, or [] if it has none."""
    numbers = np.ravel(value)
    if numbers.dtype.kind in "biufc":
        return list(numbers.tolist())
    try:
        return [float(text) for text in numbers.tolist()]
    except (TypeError, ValueError):
        return []
