"""`inpaint`."""

from typing import Any

from tvarray.backend import Array, Backend, get_namespace
from tvarray.inputs import Axes, AxisSpec, Spacing, ValidatedInput
from tvarray.inverse.inpainting import inpaint_packed
from tvarray.inverse.options import SolverOptions
from tvarray.noise.validation import validate_noise, validate_noise_tables
from tvarray.pipeline.xarray_adapter import with_xarray_support
from tvarray.progress import ProgressCallback


@with_xarray_support
def inpaint(
    image: Any,
    mask: Any = None,
    *,
    sigma: Any = None,
    weight: Any = None,
    model: Any = None,
    norm: str = "isotropic",
    channel_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    bounds: tuple[float | None, float | None] | None = None,
    tol: float | None = 1e-3,
    max_iter: int | None = None,
    backend: str | Backend | None = None,
    progress: ProgressCallback | None = None,
) -> Array:
    """Fill in missing values. Known values are kept unless `sigma` or `weight` is given.

    Parameters
    ----------
    image : array
        Each image of a batch is solved independently.
    mask : array, optional
        True where values are missing. It must broadcast to the image's shape, with or without the
        channel axis. NaN, the masked values of a masked array, and conventional fill values
        such as -9999 and -3.4e38 are missing too. False keeps those fill values.
    sigma : float, array or Noise, optional
        Noise to remove from the known values, as for `denoise`. By default they are kept exactly.
    weight : float or array, optional
        The TV weight, as for `denoise_tv`. It cannot be combined with `sigma` or `model`.
    model : Model, str or path, optional
        A learned prior, or ``"tv"`` for TV with a weight chosen from `sigma`. Without `weight`,
        the default is ``"tv"`` for 1-D signals and the pretrained filters otherwise.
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
        With the library, device and shape of `image`, and a floating-point type.

    Raises
    ------
    ValueError
        If an image or a channel has no known value, or a known value is infinite.
    MemoryError
        If the estimated peak memory exceeds the free memory.

    Warns
    -----
    ConvergenceWarning
        If a TV solve reaches `max_iter` before `tol`.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> tva.inpaint([2, 2, np.nan, 2, 7]).round(1)
    array([2., 2., 2., 2., 7.])
    """
    axis_spec = AxisSpec(channel_axis, axes, spacing)
    validated = ValidatedInput.from_array(image, axis_spec, backend, mask=mask)
    # A region of zeros may be a valid background, which must not be filled.
    validated = validated.with_sentinel_rule(accepts_repeated=False)
    options, validated = SolverOptions.from_arguments(
        validated,
        sigma=sigma,
        weight=weight,
        model=model,
        method="admm",
        norm=norm,
        bounds=bounds,
        tol=tol,
        max_iter=max_iter,
        progress=progress,
    )
    if weight is None:
        validated = validated.with_maps(validate_noise(0 if sigma is None else sigma, validated))

    noise_tables = validate_noise_tables(sigma, validated.layout)

    def fill_missing(validated: ValidatedInput) -> Array:
        packed = validated.pack_image()
        xp = get_namespace(packed)
        is_missing = xp.isnan(packed)
        packed, known = xp.where(is_missing, 0.0, packed), xp.astype(~is_missing, packed.dtype)
        return inpaint_packed(validated, packed, known, options, noise_tables)

    return validated.run_packed(fill_missing, options.estimate_peak_bytes)
