"""`restore`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvarray.backend import Array, Backend, convert_like, get_namespace
from tvarray.inputs import (
    Axes,
    AxisSpec,
    Spacing,
    ValidatedInput,
    as_array,
    is_complex,
    validate_integer,
    validate_map,
)
from tvarray.inputs.validation import require_finite
from tvarray.inverse.operators.user_defined import as_function_pair
from tvarray.inverse.options import SolverOptions
from tvarray.inverse.reconstruction import Measurements, reconstruct_image
from tvarray.models.base import Model
from tvarray.noise.validation import validate_noise, validate_noise_tables
from tvarray.progress import ProgressCallback


def restore(
    measured: Any,
    operator: Any,
    *,
    shape: int | Sequence[int],
    method: str = "admm",
    sigma: Any = None,
    weight: Any = None,
    model: Any = None,
    start: Any = None,
    data_weight: Any = None,
    norm: str = "isotropic",
    channel_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    bounds: tuple[float | None, float | None] | None = None,
    tol: float | None = 1e-4,
    max_iter: int | None = None,
    backend: str | Backend | None = None,
    progress: ProgressCallback | None = None,
) -> Array:
    """Reconstruct an image from linear measurements.

    With a `weight` the result is ``argmin_x ½‖H x − measured‖² + weight·TV(x)``.

    Parameters
    ----------
    measured : array
        The measurements, in any shape. NaN and masked values are ignored.
    operator : matrix, LinearOperator or pair of functions
        ``H``: a dense or sparse matrix or a ``LinearOperator`` of SciPy, CuPy or PyLops, on flat
        arrays; or a pair of functions (forward, adjoint) on shaped ones. The adjoint is tested.
    shape : tuple of int
        The image shape. The image is complex if the adjoint of `measured` is and `bounds` is None.
    method : {"admm", "fista"}
        The solver. ADMM takes fewer steps, and applies the operator six times in each.
    sigma : float, array or Noise, optional
        The noise in `measured` (per component, if complex), as for `denoise`. It sets the weight
        of each measurement and the strength of the prior. Estimated by default.
    weight : float or array, optional
        The TV weight, as for `denoise_tv`. It cannot be combined with `sigma` or `model`.
    model : Model, str, path or callable, optional
        A learned prior, or ``"tv"`` for TV with a weight chosen from `sigma`. Without `weight`,
        the default is ``"tv"`` for 1-D signals and the pretrained filters otherwise. A callable
        ``model(image, sigma)`` must return the image with white noise of that ``sigma`` removed.
    start : array, optional
        The initial image, by default an approximate least-squares solution.
    data_weight : array, optional
        A factor on the squared error of each measurement, which broadcasts to `measured`. A factor
        of 0 excludes a measurement. If it is ``1 / variance``, pass ``sigma=1``.
    norm : {"isotropic", "anisotropic"}
        Whether the gradient's norm is Euclidean over the axes, or a sum over them.
    channel_axis : int, optional
        The axis of channels with common edges, such as colours.
    axes : int or sequence of int, optional
        The spatial axes, by default all but `channel_axis`. The others are batch axes.
    spacing : float or sequence of float, optional
        The grid spacing along each of `axes`.
    bounds : (lower, upper), optional
        Bounds on the result. Either may be None.
    tol : float or None
        With TV, stop when the RMS change per step is below `tol` times the image's standard
        deviation. None runs exactly `max_iter` steps.
    max_iter : int, optional
        With TV, the maximum step count (default 5000). With a learned prior, the exact count.
    backend : str or Backend, optional
        By default, the kernels for the image's library and device, or else the portable code.
    progress : callable, optional
        Called with a `Progress` after each step.

    Returns
    -------
    array
        The image, in the library and on the device of the operator.

    Raises
    ------
    ValueError
        If `measured` is infinite, the adjoint is wrong, or the operator does not match the shapes.
    MemoryError
        If the estimated peak memory exceeds the free memory.

    Warns
    -----
    ConvergenceWarning
        If a TV solve reaches `max_iter` before `tol`.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> matrix = np.random.default_rng(0).normal(size=(10, 20))
    >>> tva.restore(matrix @ np.repeat([1.0, 3.0], 10), matrix, shape=20, weight=0.1)[8:12].round(1)
    array([1., 1., 3., 3.])
    """
    data = ValidatedInput.from_array(
        measured, AxisSpec(), "portable", name="measured", assume_volume=True
    )
    data = data.with_maps(validate_noise(sigma, data))
    shape = tuple(validate_integer(n, "shape", 1) for n in np.atleast_1d(shape).tolist())
    weights, values = _pack_measurements(data, data_weight)
    forward, adjoint = as_function_pair(operator, shape, data.layout.unpack_image(values))
    backprojection = adjoint(data.layout.unpack_image(values))
    if bounds is not None and is_complex(backprojection):
        backprojection = get_namespace(backprojection).real(backprojection)
    # The operator expects the input's array library, so the backend must not convert the arrays.
    validated = ValidatedInput.from_array(
        backprojection, AxisSpec(channel_axis, axes, spacing), backend, allow_dlpack=False
    )
    denoiser = model if callable(model) and not isinstance(model, Model) else None
    options, validated = SolverOptions.from_arguments(
        validated,
        sigma=sigma,
        weight=weight,
        model="tv" if denoiser else model,
        method=method,
        norm=norm,
        bounds=bounds,
        tol=tol,
        max_iter=max_iter,
        progress=progress,
    )

    measurements = Measurements(data, validate_noise_tables(sigma, data.layout), values, weights)

    def solve_packed(validated: ValidatedInput) -> Array:
        if get_namespace(validated.backend.asarray(validated.image)) is not get_namespace(
            validated.image
        ):
            raise ValueError(f"backend must use the operator's array library, got {backend!r}.")
        packed_start = None if start is None else _validate_start(start, validated)
        return reconstruct_image(
            validated, (forward, adjoint), measurements, options, packed_start, denoiser
        )

    return validated.run_packed(solve_packed, options.estimate_group_bytes)


def _pack_measurements(data: ValidatedInput, data_weight: Any) -> tuple[Array | None, Array]:
    """Return the packed weight of each measurement, if any, and the measurements without NaN."""
    values, weight = data.pack_image(), 1.0
    xp, known = get_namespace(values), ~get_namespace(values).isnan(values)
    if data_weight is None and xp.all(known):
        return None, values
    if data_weight is not None:
        array = as_array(data_weight, "data_weight")
        array = array[(None,) * (len(data.layout.shape) - array.ndim) + (...,)]
        weight = validate_map(array, "data_weight", data, (), "")
    if not isinstance(weight, float):
        weight = convert_like(data.layout.pack_map(weight), values)
    weights = weight * xp.astype(known, values.dtype)
    if not xp.any(weights > 0):
        raise ValueError("Every value of measured is missing or has data_weight 0.")
    return weights, xp.where(weights > 0, values, 0.0)


def _validate_start(start: Any, validated: ValidatedInput) -> Array:
    image, layout = as_array(start, "start"), validated.layout
    if tuple(image.shape) != layout.shape or is_complex(image) > layout.is_complex:
        raise ValueError(
            f"start must have shape {layout.shape}, and be real if the result is, got "
            f"{image.dtype} of shape {tuple(image.shape)}."
        )
    require_finite(image, "start")
    return layout.pack_image(convert_like(image, validated.image))
