"""Fill values of Zarr arrays, encoded as xarray encodes them.

In Zarr 2, the ``fill_value`` of an array with dimension names is its ``_FillValue``. In Zarr 3,
``_FillValue`` is an attribute, and a float is the Base64 text of a little-endian double.
"""

import base64
import re
from typing import Any

import numpy as np

from tvarray.io.formats import cf_attributes
from tvarray.io.formats.cf_attributes import FILL_VALUE

#: The dimension names in Zarr 2.
DIMENSIONS = "_ARRAY_DIMENSIONS"
BASE64_DOUBLE = re.compile(r"[A-Za-z0-9+/]{11}=")


def read_attributes(array: Any, is_pyramid_level: bool) -> tuple[dict[str, Any], np.dtype]:
    """Return the decoded attributes of `array`, and the dtype of its values."""
    attributes = array.attrs.asdict()
    parts = np.ravel(np.array(attributes.get(FILL_VALUE, []), object))
    if parts.size in (1, 2) and all(BASE64_DOUBLE.fullmatch(str(part)) for part in parts):
        content = b"".join(map(base64.b64decode, parts))
        attributes[FILL_VALUE] = np.frombuffer(content, "<f8" if parts.size == 1 else "<c16")[0]
    if _uses_fill_value(array, is_pyramid_level) and array.fill_value is not None:
        attributes[FILL_VALUE] = array.fill_value
    return cf_attributes.decode_attributes(attributes, np.dtype(array.dtype))


def build_fill_options(
    array: Any, is_pyramid_level: bool, nodata: tuple[Any, ...], dtype: np.dtype
) -> dict[str, Any]:
    """Return the `attributes` and `fill_value` for a copy of `array` with `nodata` and `dtype`."""
    attributes = read_attributes(array, is_pyramid_level)[0]
    attributes = cf_attributes.encode_attributes(attributes, nodata, dtype)
    if _uses_fill_value(array, is_pyramid_level):
        fill_value = attributes.pop(FILL_VALUE, None)
    elif array.fill_value is None:
        fill_value = None
    else:
        fill_value = dtype.type([*cf_attributes.cast_numbers([array.fill_value], dtype), 0][0])
    attributes = _convert_to_json(attributes, array.metadata.zarr_format)
    return {"attributes": attributes, "fill_value": fill_value}


def write_nodata(array: Any, nodata: tuple[Any, ...]) -> None:
    """Add `nodata` to the attributes of a new `array`."""
    if attributes := cf_attributes.encode_attributes({}, nodata, np.dtype(array.dtype)):
        array.attrs.update(_convert_to_json(attributes, array.metadata.zarr_format))


def _uses_fill_value(array: Any, is_pyramid_level: bool) -> bool:
    """OME-Zarr writers also name dimensions, but their ``fill_value`` of 0 is a valid value."""
    return array.metadata.zarr_format == 2 and DIMENSIONS in array.attrs and not is_pyramid_level


def _convert_to_json(attributes: dict[str, Any], zarr_format: int) -> dict[str, Any]:
    converted = {
        key: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for key, value in attributes.items()
    }
    value = converted.get(FILL_VALUE)
    if isinstance(value, complex):
        converted[FILL_VALUE] = [_encode_double(value.real), _encode_double(value.imag)]
    elif isinstance(value, float) and zarr_format == 3:
        converted[FILL_VALUE] = _encode_double(value)
    return converted


def _encode_double(value: float) -> str:
    return base64.b64encode(np.array(value, "<f8").tobytes()).decode()
