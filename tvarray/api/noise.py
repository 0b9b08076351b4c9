"""The public function `estimate_noise`."""

from typing import Any

from tvarray.inputs import Axes, AxisSpec, Spacing, ValidatedInput
from tvarray.noise.estimator.estimation import (
    estimate_noise_estimator_bytes,
    estimate_packed_noise,
    estimate_tiled_noise,
)
from tvarray.noise.model import Noise, PackedNoise
from tvarray.noise.validation import unpack_noise
from tvarray.pipeline.execution import require_dask
from tvarray.pipeline.xarray_adapter import with_xarray_support
from tvarray.tiling.tiled_image import TiledImage


@with_xarray_support
def estimate_noise(
    image: Any,
    *,
    mask: Any = None,
    channel_axis: int | None = None,
    time_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
) -> Noise:
    """Estimate the noise of each image and channel, by frequency, intensity and position.

    A small network, trained on simulated instruments, analyses a sample of the image. It ignores
    constant regions, saturation, hot pixels and missing pixels.

    Parameters
    ----------
    image : array
        Real or complex, of any rank. Only a sample of a Dask array is read.
    mask : array of bool or False, optional
        True marks a missing pixel, as for `denoise`.
    channel_axis : int, optional
        The channel axis. Each channel has its own estimate.
    time_axis : int, optional
        The frame axis of a time series. All frames share one estimate.
    axes : int or sequence of int, optional
        The spatial axes, by default all except those two. Any others are batch axes.
    spacing : float or sequence of float, optional
        The grid step of each of `axes`. A volume is analysed in the plane of its finest two axes.

    Returns
    -------
    Noise
        Its first four fields are numbers for a single grey image, and otherwise arrays like
        `image`, with length 1 in space and time. For a complex image they apply to each of the
        real and imaginary parts. For a clipped image they describe the noise after clipping.

    Raises
    ------
    ValueError
        If `image` has infinite values, or an argument is incompatible with its shape.
    MemoryError
        If there is not enough free memory.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> noise = np.random.default_rng(0).normal(0, 5, (256, 256))
    >>> round(tva.estimate_noise(100 + noise).sigma)
    5
    """
    axis_spec = AxisSpec(channel_axis, axes, spacing, time_axis)
    validated = ValidatedInput.from_array(image, axis_spec, None, mask=mask, allow_lazy=True)
    if validated.layout.is_empty:
        return Noise(0.0)
    if validated.is_lazy:
        require_dask()
        estimates = map(estimate_tiled_noise, TiledImage.iterate_items(validated))
        return unpack_noise(PackedNoise.from_batches(estimates), validated)
    with validated.open_scope(lambda size: estimate_noise_estimator_bytes(size) + 2 * size.nbytes):
        noise = estimate_packed_noise(validated.backend, validated.pack_image(), validated.layout)
        return unpack_noise(noise, validated)
