"""`deconvolve`."""

from typing import Any

import numpy as np

from tvarray.backend import Array, Backend, to_host
from tvarray.inputs import (
    Axes,
    AxisSpec,
    Layout,
    ParameterMaps,
    Spacing,
    ValidatedInput,
    as_array,
    is_complex,
    require_finite,
    validate_option,
)
from tvarray.inverse.deconvolution import DeconvolutionJob
from tvarray.inverse.diagnostics import DeconvolutionDiagnostics
from tvarray.inverse.options import SolverOptions
from tvarray.inverse.psf_extent import PsfExtent
from tvarray.noise.validation import validate_noise, validate_noise_tables
from tvarray.optics.kernels import clean_psf, stack_kernels
from tvarray.pipeline.execution import ExecutionPlan
from tvarray.pipeline.xarray_adapter import with_xarray_support
from tvarray.progress import ProcessLocalCallback, ProgressCallback


@with_xarray_support
def deconvolve(
    image: Any,
    psf: Any,
    *,
    mask: Any = None,
    sigma: Any = None,
    weight: Any = None,
    model: Any = None,
    boundary: str = "unknown",
    method: str = "admm",
    norm: str = "isotropic",
    channel_axis: int | None = None,
    time_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    bounds: tuple[float | None, float | None] | None = None,
    tol: float | None = 1e-3,
    max_iter: int | None = None,
    backend: str | Backend | None = None,
    progress: ProgressCallback | None = None,
    diagnostics: DeconvolutionDiagnostics | None = None,
) -> Array:
    """Deconvolve `image` with `psf` and remove its noise.

    With a `weight` the result is ``argmin_x ½‖psf * x − image‖² + weight·TV(x)``. Otherwise pixels
    are weighted by their inverse noise variance, and saturated, hot and padded ones are excluded.

    Parameters
    ----------
    image : array
        The blurred image, or a Dask array. Each image of a batch is solved independently.
        Missing pixels are omitted from the data term, and returned unchanged.
    psf : array
        The point spread function, with one axis for each of `axes`, in that order; or with all
        the image's axes, for one PSF per channel or image. It is normalised to sum 1, and centred
        as in `scipy.ndimage.convolve`.
    mask : array of bool or False, optional
        True marks a missing pixel, as for `denoise`.
    sigma : float, array or Noise, optional
        The noise, as for `denoise`. It sets the strength of the prior. Estimated by default.
    weight : float or array, optional
        The TV weight, as for `denoise_tv`. It cannot be combined with `sigma` or `model`.
    model : Model, str or path, optional
        A learned prior, or ``"tv"`` for TV with a weight chosen from `sigma`. Without `weight`,
        the default is Richardson–Lucy with a learned penalty for volumes and sparse images,
        ``"tv"`` for 1-D signals, and the pretrained filters otherwise.
    boundary : {"unknown", "wrap"}
        Whether the scene outside the image is unknown, and solved for too, or periodic.
    method : {"admm", "fista"}
        The solver. ADMM takes fewer steps, each of which costs more.
    norm : {"isotropic", "anisotropic"}
        Whether the gradient's norm is Euclidean over the axes, or a sum over them.
    channel_axis : int, optional
        The axis of channels with common edges, such as colours.
    time_axis : int, optional
        The time axis. The frames share one noise model, and 2-D ones are restored jointly.
    axes : int or sequence of int, optional
        The spatial axes, by default all but the channel and time axes. The others are
        batch axes.
    spacing : float or sequence of float, optional
        The grid spacing along each of `axes`.
    bounds : (lower, upper), optional
        Bounds on the result. Either may be None. Without a `weight`, they are by default
        ``(0, None)`` for an image with no negative value.
    tol : float or None
        With TV, stop when the RMS change per step is below `tol` times the image's standard
        deviation. None runs exactly `max_iter` steps.
    max_iter : int, optional
        With TV, the maximum step count (default 5000). With a learned prior, the exact count,
        where a step of the default Richardson–Lucy is a stage of four iterations.
    backend : str or Backend, optional
        By default, the kernels for the image's library and device, or else the portable code.
    progress : callable, optional
        Called with a `Progress` after each step.
    diagnostics : DeconvolutionDiagnostics, optional
        Receives the iteration count, the flux balance and the residual relative to the noise.

    Returns
    -------
    array
        With the library, device and shape of `image`, and a floating-point type.

    Raises
    ------
    ValueError
        If the image has infinite values, `psf` peaks at index 0, or an argument is invalid.
    MemoryError
        If the estimated peak memory exceeds the free memory.

    Warns
    -----
    ConvergenceWarning
        If a TV solve reaches `max_iter` before `tol`.
    UserWarning
        If a constant background was subtracted from `psf`, or an off-centre spot was recentred.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> blurred = np.convolve(np.repeat([0.0, 9.0], 5), [1 / 3] * 3, "valid")
    >>> abs(tva.deconvolve(blurred, [1, 1, 1], weight=0.01).round())
    array([0., 0., 0., 0., 9., 9., 9., 9.])
    """
    axis_spec = AxisSpec(channel_axis, axes, spacing, time_axis)
    validated = ValidatedInput.from_array(image, axis_spec, backend, mask=mask, allow_lazy=True)
    arguments = sigma, weight, model, boundary, method, norm, bounds, tol, max_iter
    plan = plan_deconvolution(validated, psf, *arguments, diagnostics=diagnostics)
    return plan.run_job(progress)


def plan_deconvolution(
    validated: ValidatedInput,
    psf: Any,
    sigma: Any,
    weight: Any,
    model: Any,
    boundary: str = "unknown",
    method: str = "admm",
    norm: str = "isotropic",
    bounds: Any = None,
    tol: float | None = 1e-3,
    max_iter: int | None = None,
    is_noise_estimated: bool = False,
    diagnostics: DeconvolutionDiagnostics | None = None,
) -> ExecutionPlan:
    """Validate the arguments of `deconvolve`, and return its execution plan."""
    validate_option(boundary, "boundary", ("unknown", "wrap"))
    options, validated = SolverOptions.from_arguments(
        validated,
        sigma=sigma,
        weight=weight,
        model=model,
        method=method,
        norm=norm,
        bounds=bounds,
        tol=tol,
        max_iter=max_iter,
    )
    kernels, index = _validate_psf(psf, validated.layout)
    validated = validated.with_maps(validate_noise(sigma, validated))
    validated = validated.with_maps(ParameterMaps(psf_index=index))
    job = DeconvolutionJob(
        options,
        validated.layout,
        kernels,
        PsfExtent.from_kernels(kernels),
        is_periodic=boundary == "wrap",
        has_weight=weight is not None,
        noise_tables=validate_noise_tables(sigma, validated.layout),
        is_noise_estimated=is_noise_estimated,
        has_default_prior=model is None and options.model is not None and method == "admm",
        report_fit=ProcessLocalCallback(diagnostics.add_record) if diagnostics else None,
    )
    return ExecutionPlan(validated, job)


def _validate_psf(psf: Any, layout: Layout) -> tuple[np.ndarray, float | np.ndarray]:
    """Return the cleaned kernels on the grid axes, and the map of each image's kernel index."""
    values, non_grid_axes = to_host(as_array(psf, "psf")), layout.batch_axes + layout.channel_axes
    if values.ndim == len(layout.spatial_axes):
        expanded = values[..., *[None] * (len(layout.shape) - values.ndim)]
        values = np.moveaxis(expanded, range(values.ndim), layout.spatial_axes)
    lengths = dict(enumerate(values.shape))
    is_compatible = values.ndim == len(layout.shape) and values.size and not is_complex(values)
    if not (
        is_compatible
        and all(lengths[axis] in (1, layout.shape[axis]) for axis in non_grid_axes)
        and all(lengths[axis] == 1 for axis in layout.time_axes)
    ):
        raise ValueError(
            f"psf must be real, with an axis for each of axes {layout.spatial_axes}, got "
            f"{values.dtype} of shape {np.shape(psf)}. For a 2-D PSF on a stack, select two axes "
            "with axes=."
        )
    require_finite(values, "psf")
    shape = [n if axis in non_grid_axes else 1 for axis, n in lengths.items()]
    index = np.arange(np.prod(shape)).reshape(shape)
    # The PSF is summed along spatial axes where the image has length 1.
    order = (*sorted(non_grid_axes), *layout.grid_axes)
    values = np.moveaxis(values.astype(float, copy=False), order, range(len(order)))
    kernel_shape = [lengths[axis] for axis in layout.grid_axes]
    values = values.reshape(index.size, *kernel_shape, -1)
    values = values[..., 0] if values.shape[-1] == 1 else values.sum(axis=-1)
    return stack_kernels([clean_psf(kernel) for kernel in values]), index if index.size > 1 else 0.0
