"""Support for `xarray.DataArray` arguments and results, without importing xarray."""

import inspect
import sys
from collections.abc import Callable, Container, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import wraps
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tvarray.io.axes import SPATIAL_LETTERS
from tvarray.io.axis_resolver import (
    Dimension,
    convert_steps,
    get_metres_per_unit,
    identify_dimension,
    measure_coordinate_step,
    resolve_letters,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

AXIS_ARGUMENTS = ("channel_axis", "time_axis", "axes")
#: Steps that differ by less than this fraction are equal but for the rounding of coordinates.
STEP_TOLERANCE = 1e-3


def with_xarray_support(
    function: Callable[Arguments, Result], *, infer_spacing: bool = True
) -> Callable[Arguments, Result]:
    """Accept a ``DataArray`` as the first argument, and label each result of the same shape."""
    signature = inspect.signature(function)
    image_parameter = next(iter(signature.parameters))
    inferable = set(signature.parameters) - (set() if infer_spacing else {"spacing"})

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        image: Any = args[0] if args else kwargs.get(image_parameter)
        if not _is_data_array(image):
            return function(*args, **kwargs)
        arguments = signature.bind(*args, **kwargs).arguments
        unlabelled = {name: _align_values(value, name, image) for name, value in arguments.items()}
        unlabelled |= _resolve_axes(arguments, image, inferable)
        return _attach_labels(function(**unlabelled), image)  # type: ignore[call-arg]

    return wrapper


def with_xarray_axes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `with_xarray_support`, for an operator whose adjoint gets no coordinates."""
    return with_xarray_support(function, infer_spacing=False)


def _is_data_array(value: Any) -> bool:
    return "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray)


def _align_values(value: Any, name: str, image: Any) -> Any:
    """Return the values of a ``DataArray`` argument, in the dimension order of `image`."""
    if not _is_data_array(value):
        return value
    if name == "psf":  # It has its own lengths and coordinates.
        common = [dim for dim in image.dims if dim in value.dims]
        return (value.transpose(*common) if len(common) == value.ndim else value).values
    if unknown := [dim for dim in value.dims if dim not in image.dims]:
        raise ValueError(f"{name} has the dimensions {unknown}, and the image has {image.dims}.")
    sys.modules["xarray"].align(image, value, join="exact", copy=False)
    missing = [dim for dim in image.dims if dim not in value.dims]
    return value.expand_dims(missing).transpose(*image.dims).data


def _resolve_axes(
    arguments: Mapping[str, Any], image: Any, parameters: Container[str]
) -> dict[str, Any]:
    """Convert dimension names to indices, and infer the omitted roles and `spacing`."""
    names = [name for name in AXIS_ARGUMENTS if name in arguments]
    resolved = {name: _to_axis_index(arguments[name], name, image) for name in names}
    dimensions = [_describe_dimension(image, dim) for dim in image.dims]
    if resolved.get("axes") is None:
        resolved |= _infer_roles(resolved, dimensions, image.shape, "time_axis" in parameters)
    axes = resolved.get("axes")
    if axes is None:
        axes = sorted(set(range(image.ndim)) - _get_assigned_axes(resolved, image.ndim))
    axes = np.ravel(axes).tolist()
    if not all(isinstance(axis, int) and -image.ndim <= axis < image.ndim for axis in axes):
        return resolved  # The function reports the invalid `axes`.
    if isinstance(spacing := arguments.get("spacing"), Mapping):
        dims = [image.dims[axis] for axis in axes]
        if set(spacing) != set(dims):
            raise ValueError(f"spacing must give a step for each of {dims}, got {list(spacing)}.")
        resolved["spacing"] = [spacing[dim] for dim in dims]
    elif spacing is None and "spacing" in parameters:
        resolved["spacing"] = _infer_spacing([dimensions[axis] for axis in axes])
    return resolved


def _describe_dimension(image: Any, dim: Any) -> Dimension:
    """Return the name of `dim`, with the unit and the step of its coordinate."""
    if dim not in image.coords:
        return Dimension(dim)
    coordinate = image.coords.variables[dim]
    unit = str(coordinate.attrs.get("units", coordinate.attrs.get("unit", "")))
    if coordinate.dtype.kind in "mM":  # xarray removes the unit when it decodes times.
        return Dimension(dim, unit="s")
    if not get_metres_per_unit(unit):
        return Dimension(dim, unit=unit)
    return Dimension(dim, unit=unit, step=measure_coordinate_step(coordinate.values))


def _get_assigned_axes(roles: Mapping[str, Any], ndim: int) -> set[int]:
    return {int(axis) % ndim for axis in roles.values() if isinstance(axis, Integral)}


def _infer_roles(
    explicit: Mapping[str, Any],
    dimensions: list[Dimension],
    shape: tuple[int, ...],
    supports_time: bool,
) -> dict[str, Any]:
    """Return the axis arguments that `dimensions` declare, given the `explicit` ones."""
    letters, assigned = resolve_letters(dimensions, shape), _get_assigned_axes(explicit, len(shape))
    if "?" in letters and not assigned and any(identify_dimension(d)[0] for d in dimensions):
        raise ValueError(
            f"None of the dimensions {tuple(d.name for d in dimensions)} is space or time. "
            "Pass the dimensions to process as axes=."
        )
    if set(letters) <= set(SPATIAL_LETTERS + "?"):
        return {}
    unassigned = {letter: axis for axis, letter in enumerate(letters) if axis not in assigned}
    axes = sorted(axis for letter, axis in unassigned.items() if letter in SPATIAL_LETTERS)
    roles: dict[str, Any] = {"axes": axes or None}
    time_axis = explicit.get("time_axis")
    if not axes and isinstance(time_axis, Integral) and letters[int(time_axis) % len(shape)] == "X":
        roles = {"axes": [time_axis], "time_axis": None}  # Time is the axis of 1-D signals.
    for name, letter in [("channel_axis", "S"), ("time_axis", "T")][: 1 + supports_time]:
        if explicit.get(name) is None and letter in unassigned:
            roles[name] = unassigned[letter]
    return roles


def _infer_spacing(dimensions: list[Dimension]) -> list[float] | None:
    """Return the steps relative to the smallest, or None unless all are lengths and they differ."""
    steps = list(convert_steps(SPATIAL_LETTERS, dimensions)["voxel"].values())
    if len(steps) < max(len(dimensions), 2) or max(steps) < (1 + STEP_TOLERANCE) * min(steps):
        return None
    return [step / min(steps) for step in steps]


def _to_axis_index(axis: Any, name: str, image: Any) -> Any:
    if isinstance(axis, list | tuple):
        return [_to_axis_index(element, name, image) for element in axis]
    if isinstance(axis, str) and axis not in image.dims:
        raise ValueError(f"{name} must name one of the dimensions {image.dims}, got {axis!r}.")
    return image.dims.index(axis) if isinstance(axis, str) else axis


def _attach_labels(result: Any, image: Any) -> Any:
    if is_dataclass(result) and not isinstance(result, type):
        names = [field.name for field in fields(result) if field.name in ("image", "lost")]
        labelled = {name: _attach_labels(getattr(result, name), image) for name in names}
        return replace(result, **labelled)
    if tuple(result.shape) != image.shape:
        return result
    # `encoding` is not copied: saving would otherwise round the result to the input's integers.
    return type(image)(result, image.coords, image.dims, image.name, dict(image.attrs))
