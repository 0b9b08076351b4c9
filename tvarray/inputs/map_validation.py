"""Validation of a parameter that is a number or an array that broadcasts to the image."""

import numbers
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from tvarray.backend import Array, get_library_name, get_namespace, to_host
from tvarray.inputs.parameter_maps import ParameterMap
from tvarray.inputs.validated_input import ValidatedInput
from tvarray.inputs.validation import as_array, is_complex, select_real_dtype, validate_number


def validate_map(
    value: Any,
    name: str,
    validated: ValidatedInput,
    constant_along: tuple[int, ...] = (),
    rule: str = "",
    minimum: float = 0,
) -> ParameterMap:
    """Return a number, or an array in the user's layout with length 1 on `constant_along`.

    `rule` is the error text for an array that varies along those axes. Values on a device are
    checked only if `validated.can_read_values`, and Dask values when they are computed.
    """
    if isinstance(value, numbers.Real) or value is None:
        return validate_number(value, name, minimum=minimum)
    is_lazy, shape = is_dask_array(value) and validated.is_lazy, validated.layout.shape
    array = value if is_lazy else as_array(value, name)
    prototype = value._meta if is_lazy else array
    if is_complex(prototype):
        raise TypeError(f"{name} must be real, got {array.dtype}.")
    library, image_library = get_library_name(prototype), get_library_name(validated.prototype)
    if library not in ("numpy", image_library):
        raise TypeError(
            f"{name} must be a number, a NumPy array or a {image_library} array like the image, "
            f"got a {library} array."
        )
    xp = get_namespace(array)
    if array.ndim == 0:
        if xp is np:
            return validate_number(array, name, minimum=minimum)
        array = xp.reshape(array, (1,) * len(shape))
    if array.ndim != len(shape) or any(
        length not in (1, expected) for length, expected in zip(array.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{name} must be a number, or an array with as many axes as the image that broadcasts "
            f"to its shape {shape}, got shape {tuple(array.shape)}."
        )
    array = xp.astype(array, select_real_dtype(prototype), copy=False)
    is_readable = xp is np or (validated.can_read_values and not is_lazy)
    if is_lazy:
        array = array.map_blocks(_validate_range, name, minimum, meta=array._meta)
    elif is_readable:
        _validate_range(array, name, minimum)
    key = tuple(slice(1 if axis in constant_along else None) for axis in range(array.ndim))
    reduced = array[key]
    if reduced.shape != array.shape and not (is_readable and xp.all(array == reduced)):
        raise ValueError(
            f"{name} {rule}, got shape {tuple(array.shape)}. Use length 1 on axes {constant_along}."
        )
    return reduced


def _validate_range(array: Array, name: str, minimum: float) -> Array:
    xp = get_namespace(array)
    if 0 not in array.shape:
        for extreme in (xp.min(array), xp.max(array)):
            validate_number(to_host(extreme).item(), name, minimum=minimum)
    return array
