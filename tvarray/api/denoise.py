"""`denoise`."""

from typing import Any

from tvarray.backend import Array, Backend
from tvarray.inputs import Axes, AxisSpec, Spacing, ValidatedInput
from tvarray.models.base import Model
from tvarray.pipeline.denoising import plan_denoising
from tvarray.pipeline.xarray_adapter import with_xarray_support
from tvarray.progress import ProgressCallback
from tvarray.storage.atomic import PathLike


@with_xarray_support
def denoise(
    image: Any,
    *,
    mask: Any = None,
    sigma: Any = None,
    model: Model | PathLike | None = None,
    channel_axis: int | None = None,
    time_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    outliers: bool = False,
    rician: bool = False,
    backend: str | Backend | None = None,
    progress: ProgressCallback | None = None,
) -> Array:
    """Remove the noise from `image`, preserving its mean.

    Parameters
    ----------
    image : array
        Real or complex, of any rank, or a Dask array. It is neither rescaled nor modified.
        Missing pixels affect no other pixel, and are returned unchanged.
    mask : array of bool or False, optional
        True marks a missing pixel. It broadcasts to the image. NaN, masked values and detected
        fill values, such as -9999, are missing too. False disables that detection.
    sigma : float, array or Noise, optional
        The noise's standard deviation, in the image's units: a number, or an array that
        broadcasts to the image. By default `estimate_noise` measures the noise.
    model : Model, str or path, optional
        A model, the name of a pretrained one, or a file. By default it is selected for the data:
        with 16 or more frames or channels, ``"low-rank"`` wherever that is better.
    channel_axis : int, optional
        The axis of channels that share their edges, such as colours or spectral bands.
    time_axis : int, optional
        The frame axis of a time series. All frames share one noise model.
    axes : int or sequence of int, optional
        The spatial axes, by default all but those two. The others are batch axes.
    spacing : float or sequence of float, optional
        The grid step of each of `axes`.
    outliers : bool
        Whether to replace hot and dead pixels. Otherwise they are kept, and affect no other pixel.
    rician : bool
        Whether to remove the Rician bias of a magnitude image, as in MRI, which lowers the mean.
        `sigma` then refers to the real and imaginary parts of the complex image.
    backend : str or Backend, optional
        By default, the kernels for the image's library and device, or else the portable code.
    progress : callable, optional
        Called with a `Progress` after each tile of a network, or each check of TV's duality gap.

    Returns
    -------
    array
        With the library, device and shape of `image`, and a floating-point type.

    Raises
    ------
    ValueError
        If the image has infinite values, or an argument is incompatible with it.
    MemoryError
        If the estimated peak memory exceeds the free memory.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> clean = np.tile(np.repeat([50.0, 150.0], 32), (64, 1))
    >>> noisy = np.random.default_rng(0).normal(clean, 20)
    >>> bool(np.std(tva.denoise(noisy) - clean) < 4)
    True
    """
    axis_spec = AxisSpec(channel_axis, axes, spacing, time_axis)
    validated = ValidatedInput.from_array(image, axis_spec, backend, mask=mask, allow_lazy=True)
    plan = plan_denoising(validated, sigma, model, outliers=outliers, rician=rician)
    return plan.run_job(progress)
