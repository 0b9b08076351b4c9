"""`gradient`, `divergence` and `total_variation`."""

from dataclasses import replace
from typing import Any

from tvarray.backend import Array, Backend, get_dtype_and_device, get_namespace
from tvarray.inputs import Axes, AxisSpec, PackedSize, Spacing, ValidatedInput, as_array
from tvarray.pipeline.xarray_adapter import with_xarray_axes, with_xarray_support
from tvarray.tv.memory_store import estimate_solver_bytes
from tvarray.tv.options import TVOptions
from tvarray.tv.prox import compute_total_variation


@with_xarray_axes
def gradient(
    u: Any,
    *,
    channel_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    backend: str | Backend | None = None,
) -> Array:
    """Return ``∇u``: forward differences over `spacing`, zero at the far edge.

    Parameters
    ----------
    u : array
        Real or complex, of any rank.
    channel_axis : int, optional
        The axis of coupled channels, such as colours, which get common edges.
    axes : int or sequence of int, optional
        The spatial axes, by default all except `channel_axis`. Other axes are batch axes.
    spacing : float or sequence of float, optional
        The grid step of each of `axes`.
    backend : str or Backend, optional
        By default, the backend for the image's library and device, or else the portable one.

    Returns
    -------
    array
        The components on a new first axis, in the order of `axes`.

    Examples
    --------
    >>> import tvarray as tva
    >>> tva.gradient([1.0, 4.0, 9.0], spacing=2)
    array([[1.5, 2.5, 0. ]])
    """
    validated = _validate_operand(u, "u", AxisSpec(channel_axis, axes, spacing), backend)
    layout = validated.layout
    with validated.open_scope(_estimate_field_bytes):
        if layout.is_empty:
            components = [validated.make_empty_result()] * len(layout.spatial_axes)
            return get_namespace(validated.image).stack(components)
        field = validated.backend.gradient(validated.pack_stored_image(), layout.spacing)
        return validated.to_input_namespace(layout.unpack_field(field))


def divergence(
    v: Any,
    *,
    channel_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    backend: str | Backend | None = None,
) -> Array:
    """Return ``div v = −∇ᵀv``, for a field laid out as `gradient` returns it.

    Parameters
    ----------
    v : array
        A component for each of `axes`, on its first axis. Axis arguments refer to the axes of
        the image, not those of the field.
    channel_axis : int, optional
        The axis of coupled channels, such as colours, which get common edges.
    axes : int or sequence of int, optional
        The spatial axes, by default all except `channel_axis`. Other axes are batch axes.
    spacing : float or sequence of float, optional
        The grid step of each of `axes`.
    backend : str or Backend, optional
        By default, the backend for the image's library and device, or else the portable one.

    Returns
    -------
    array
        With the shape of one component.

    Raises
    ------
    ValueError
        If the components do not match `axes`.

    Examples
    --------
    >>> import tvarray as tva
    >>> tva.divergence([[1.0, 3.0, 0.0]])
    array([ 1.,  2., -3.])
    """
    axis_spec = AxisSpec(channel_axis, axes, spacing)
    validated = _validate_operand(v, "v", axis_spec, backend, leading_ndim=1)
    v, layout = validated.image, validated.layout
    if v.shape[0] != len(layout.spatial_axes):
        raise ValueError(
            f"v must have one component for each of axes {layout.spatial_axes} on its first axis, "
            f"got shape {tuple(v.shape)}."
        )
    with validated.open_scope(_estimate_field_bytes):
        if layout.is_empty:
            return validated.make_empty_result()[0, ...]
        field = layout.pack_field(validated.backend.asarray(v))
        result = validated.backend.divergence(field, layout.spacing)
        return validated.to_input_namespace(layout.unpack_image(result))


@with_xarray_support
def total_variation(
    u: Any,
    *,
    norm: str = "isotropic",
    channel_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    backend: str | Backend | None = None,
) -> Array:
    """Return ``TV(u) = Σ |∇u|`` for each image of a batch.

    Parameters
    ----------
    u : array
        Real or complex, of any rank.
    norm : {"isotropic", "anisotropic"}
        Whether the gradient's norm is Euclidean over the axes, or a sum over them.
    channel_axis : int, optional
        The axis of coupled channels, such as colours, which get common edges.
    axes : int or sequence of int, optional
        The spatial axes, by default all except `channel_axis`. Other axes are batch axes.
    spacing : float or sequence of float, optional
        The grid step of each of `axes`.
    backend : str or Backend, optional
        By default, the backend for the image's library and device, or else the portable one.

    Returns
    -------
    array
        With the shape of the batch axes, so 0-D for a single image.

    Examples
    --------
    >>> import tvarray as tva
    >>> tva.total_variation([[0.0, 3.0, 1.0], [0.0, 0.0, 1.0]], axes=1)
    array([5., 1.])
    """
    validated = _validate_operand(u, "u", AxisSpec(channel_axis, axes, spacing), backend)
    options, shape = TVOptions.from_arguments(validated, norm), validated.layout.batch_shape
    with validated.open_scope(lambda size: estimate_solver_bytes(size) + size.nbytes):
        if validated.layout.is_empty:
            like = get_dtype_and_device(validated.layout.pack_image(validated.image))
            return get_namespace(validated.image).zeros(shape, **like)
        total = compute_total_variation(validated.backend, validated.pack_stored_image(), options)
        return validated.to_input_namespace(get_namespace(total).reshape(total, shape))


def _validate_operand(
    array: Any, name: str, axis_spec: AxisSpec, backend: str | Backend | None, leading_ndim: int = 0
) -> ValidatedInput:
    validated = ValidatedInput.from_array(
        as_array(array, name),
        axis_spec,
        backend,
        name=name,
        leading_ndim=leading_ndim,
        assume_volume=True,
    )
    return replace(validated, can_read_values=False)


def _estimate_field_bytes(size: PackedSize) -> int:
    """Return the bytes of an image, and of a field in the packed and in the user's layout."""
    return (1 + 2 * (len(size.shape) - 2)) * size.nbytes
