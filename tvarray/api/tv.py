"""`denoise_tv` and `solve_tv`."""

from typing import Any

from tvarray.backend import Array, Backend, get_namespace, warn_at_caller
from tvarray.inputs import Axes, AxisSpec, Spacing, ValidatedInput
from tvarray.pipeline.execution import ExecutionPlan
from tvarray.pipeline.tv_denoising import TVJob
from tvarray.pipeline.tv_solution import Solution, compute_solution, validate_start
from tvarray.pipeline.xarray_adapter import with_xarray_support
from tvarray.progress import ProgressCallback
from tvarray.tv.options import DEFAULT_MAX_ITER, DEFAULT_TOL, TVOptions, validate_weight


@with_xarray_support
def denoise_tv(
    image: Any,
    weight: Any = None,
    *,
    mask: Any = None,
    norm: str = "isotropic",
    channel_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    bounds: tuple[float | None, float | None] | None = None,
    tol: float | None = DEFAULT_TOL,
    max_iter: int = DEFAULT_MAX_ITER,
    backend: str | Backend | None = None,
    progress: ProgressCallback | None = None,
) -> Array:
    """Return ``argmin_u ½‖u − image‖² + weight·TV(u)``.

    Parameters
    ----------
    image : array
        Real or complex, of any rank, or a Dask array. It is neither rescaled nor modified.
    weight : float or array, optional
        In the image's units. An array has as many axes as the image and broadcasts to it. By
        default, each image gets the weight with the lowest estimated error for its estimated noise.
    mask : array of bool or False, optional
        True marks a missing pixel, as for `denoise`. In the problem, `image` then has at each
        missing pixel a weighted mean of the valid ones. The result has the stored value there.
    norm : {"isotropic", "anisotropic"}
        Whether the gradient's norm is Euclidean over the axes, or a sum over them.
    channel_axis : int, optional
        The axis of coupled channels, such as colours, which get common edges.
    axes : int or sequence of int, optional
        The spatial axes, by default all except `channel_axis`. Other axes are batch axes.
    spacing : float or sequence of float, optional
        The grid step of each of `axes`.
    bounds : (lower, upper), optional
        Limits on the result. Either may be None.
    tol : float or None
        Stop once the duality gap proves ``‖u − exact‖ <= tol·‖image − u‖``. None takes exactly
        `max_iter` steps and copies no value from the device, so only in a NumPy array, or with
        `mask`, are missing pixels detected.
    max_iter : int
        The maximum number of steps.
    backend : str or Backend, optional
        By default, the backend for the image's library and device, or else the portable one.
    progress : callable, optional
        Called with a `Progress` after each check of the gap.

    Returns
    -------
    array
        With the library, device and shape of `image`, and a floating-point dtype.

    Raises
    ------
    ValueError
        If the image has infinite values, or an argument is invalid.
    MemoryError
        If the computation needs more than the free memory.

    Warns
    -----
    ConvergenceWarning
        If `max_iter` or the floating-point precision prevents reaching `tol`.

    Notes
    -----
    ``TV(u) = Σ |∇u|``, where ``∇`` takes forward differences over `spacing` and is zero at the far
    edge. The solver is a primal-dual hybrid gradient method, which falls back to FISTA.

    References
    ----------
    M. Zhu and T. Chan, "An efficient primal-dual hybrid gradient algorithm for total variation
    image restoration", UCLA CAM Report 08-34 (2008).

    A. Beck and M. Teboulle, "Fast gradient-based algorithms for constrained total variation image
    denoising and deblurring problems", IEEE Trans. Image Process. 18 (2009).
    https://doi.org/10.1109/TIP.2009.2028250

    Examples
    --------
    >>> import tvarray as tva
    >>> tva.denoise_tv([[0.0, 0.0, 1.0, 1.0]], 0.2).round(2)
    array([[0.1, 0.1, 0.9, 0.9]])
    """
    axis_spec = AxisSpec(channel_axis, axes, spacing)
    validated = ValidatedInput.from_array(
        image,
        axis_spec,
        backend,
        weight,
        mask=mask,
        allow_lazy=True,
        can_read_values=tol is not None,
    )
    plan = plan_tv_denoising(validated, weight, norm, bounds, tol, max_iter)
    _warn_on_unit_range_weight(plan.validated)
    return plan.run_job(progress)


@with_xarray_support
def solve_tv(
    image: Any,
    weight: Any,
    *,
    start: Solution | None = None,
    mask: Any = None,
    norm: str = "isotropic",
    channel_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    bounds: tuple[float | None, float | None] | None = None,
    tol: float | None = DEFAULT_TOL,
    max_iter: int = DEFAULT_MAX_ITER,
    backend: str | Backend | None = None,
    progress: ProgressCallback | None = None,
) -> Solution:
    """Solve ``argmin_u ½‖u − image‖² + weight·TV(u)``, with a proven error bound.

    Parameters
    ----------
    image : array
        Real or complex, of any rank. It is neither rescaled nor modified.
    weight : float or array
        In the image's units. An array has as many axes as the image and broadcasts to it.
    start : Solution, optional
        A warm start: an earlier solution of the same shape, for any image or weight.
    mask : array of bool or False, optional
        True marks a missing pixel, as for `denoise`. In the problem, `image` then has at each
        missing pixel a weighted mean of the valid ones. The result has the stored value there.
    norm : {"isotropic", "anisotropic"}
        Whether the gradient's norm is Euclidean over the axes, or a sum over them.
    channel_axis : int, optional
        The axis of coupled channels, such as colours, which get common edges.
    axes : int or sequence of int, optional
        The spatial axes, by default all except `channel_axis`. Other axes are batch axes.
    spacing : float or sequence of float, optional
        The grid step of each of `axes`.
    bounds : (lower, upper), optional
        Limits on the result. Either may be None.
    tol : float or None
        Stop once the duality gap proves ``‖u − exact‖ <= tol·‖image − u‖``. None takes exactly
        `max_iter` steps and copies no value from the device, so only in a NumPy array, or with
        `mask`, are missing pixels detected.
    max_iter : int
        The maximum number of steps.
    backend : str or Backend, optional
        By default, the backend for the image's library and device, or else the portable one.
    progress : callable, optional
        Called with a `Progress` after each check of the gap.

    Returns
    -------
    Solution
        The result, with its dual and a proven bound on its distance to the exact minimiser.

    Raises
    ------
    ValueError
        If the image has infinite values, or an argument is invalid.
    MemoryError
        If the computation needs more than the free memory.

    Warns
    -----
    ConvergenceWarning
        If `max_iter` or the floating-point precision prevents reaching `tol`.

    Examples
    --------
    >>> import tvarray as tva
    >>> solution = tva.solve_tv([0.0, 0.0, 1.0, 1.0], 0.2)
    >>> solution.image.round(2), bool(solution.converged)
    (array([0.1, 0.1, 0.9, 0.9]), True)
    >>> int(tva.solve_tv([0.0, 0.0, 1.0, 1.0], 0.2, start=solution).iterations)
    0
    """
    axis_spec, start_dual = AxisSpec(channel_axis, axes, spacing), getattr(start, "dual", None)
    validated = ValidatedInput.from_array(
        image, axis_spec, backend, weight, start_dual, mask=mask, can_read_values=tol is not None
    ).with_long_rows()
    validated = validated.with_maps(validate_weight(weight, validated))
    job = TVJob(TVOptions.from_arguments(validated, norm, bounds, tol, max_iter))
    _warn_on_unit_range_weight(validated)
    with validated.open_scope(job.estimate_peak_bytes):
        return compute_solution(validated, job, validate_start(start, validated), progress)


def plan_tv_denoising(
    validated: ValidatedInput,
    weight: Any,
    norm: str = "isotropic",
    bounds: Any = None,
    tol: float | None = DEFAULT_TOL,
    max_iter: int = DEFAULT_MAX_ITER,
) -> ExecutionPlan:
    """Validate the arguments of `denoise_tv`, and return its plan."""
    if weight is None and tol is None:
        raise ValueError("weight is required with tol=None, which cannot estimate the noise.")
    if weight is not None:
        validated = validated.with_maps(validate_weight(weight, validated))
    validated = validated.with_long_rows()
    options = TVOptions.from_arguments(validated, norm, bounds, tol, max_iter)
    return ExecutionPlan(validated, TVJob(options, is_automatic=weight is None))


def _warn_on_unit_range_weight(validated: ValidatedInput) -> None:
    """Warn if the weight appears to assume that integer images are rescaled to [0, 1]."""
    prototype, weight = validated.prototype, validated.maps.weight
    xp, dtype = get_namespace(prototype), prototype.dtype
    is_small = isinstance(weight, float) and 0 < weight < min(1, *validated.layout.spacing)
    if is_small and dtype in (xp.uint8, xp.uint16):
        warn_at_caller(
            f"weight={weight:g} is less than one grey level of this {dtype} image, which is not "
            f"rescaled. The equivalent of that weight in scikit-image is "
            f"{weight * xp.iinfo(dtype).max:g}."
        )
