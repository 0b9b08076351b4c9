"""The public function `assess`."""

from dataclasses import replace
from typing import Any

import numpy as np

from tvarray.backend import Backend, convert_like
from tvarray.inputs import Axes, AxisSpec, Spacing, ValidatedInput
from tvarray.pipeline.assessment import Assessment, assess_result
from tvarray.pipeline.denoising import plan_denoising
from tvarray.pipeline.execution import ExecutionPlan
from tvarray.pipeline.xarray_adapter import with_xarray_support

#: Copies of the image in addition to the denoiser's.
EXTRA_COPY_COUNT = 8


@with_xarray_support
def assess(
    image: Any,
    result: Any,
    *,
    mask: Any = None,
    repeat: Any = None,
    sigma: Any = None,
    channel_axis: int | None = None,
    time_axis: int | None = None,
    axes: Axes = None,
    spacing: Spacing = None,
    backend: str | Backend | None = None,
) -> Assessment:
    """Estimate the quality of a denoised image, from any method, without ground truth.

    Parameters
    ----------
    image : array
        The noisy image.
    result : array
        The denoised image, with the same shape and scale.
    mask : array of bool or False, optional
        As for `denoise`. The image's missing pixels are ignored in all three arrays.
    repeat : array, optional
        A second acquisition of the same static scene, which the denoiser did not use.
    sigma : float, array or Noise, optional
        As for `denoise`. By default the noise is estimated.
    channel_axis, time_axis, axes, spacing, backend : optional
        As for `denoise`.

    Returns
    -------
    Assessment
        The verdict, the estimated error, and a map of lost structure.

    Raises
    ------
    ValueError
        If the arrays are empty, differ in shape or have infinite values.

    Notes
    -----
    Without `repeat`, the MSE is that of the default denoiser, by Tweedie's formula, plus the
    squared distance from its result. This overestimates the error of a result that is better than
    the default's, and depends on an accurate noise estimate. With `repeat`, the MSE is the squared
    distance from it minus the noise variance, which is unbiased for any noise distribution.

    `Assessment.is_worse_than_input` and the verdict "uncertain" use neither `sigma` nor the noise
    estimate. They come from `repeat` if it is given. Otherwise they come from the statistics of
    ``image - result``, bounded by the neighbouring planes of a volume or a time series. In a single
    plane, a texture that is a Gaussian random field cannot be distinguished from correlated noise.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> clean = np.tile(np.repeat([50.0, 150.0], 32), (64, 1))
    >>> noisy = np.random.default_rng(0).normal(clean, 20)
    >>> tva.assess(noisy, tva.denoise(noisy)).verdict
    'sound'
    >>> tva.assess(noisy, tva.denoise_tv(noisy, 1000)).verdict
    'over-smoothed'
    """
    axis_spec = AxisSpec(channel_axis, axes, spacing, time_axis)
    validated = ValidatedInput.from_array(image, axis_spec, backend, mask=mask)
    shape = validated.layout.shape
    if validated.layout.is_empty:
        raise ValueError(f"image must not be empty, got shape {shape}.")
    plan = plan_denoising(validated, sigma, None)
    validated = plan.validated

    def validate_argument(values: Any, name: str) -> ValidatedInput:
        if (actual := tuple(np.shape(values))) != shape:
            raise ValueError(f"{name} must have the image's shape, {shape}, got {actual}.")
        argument = ValidatedInput.from_array(values, axis_spec, None, mask=mask, name=name)
        return replace(argument, layout=validated.layout, backend=validated.backend)

    with validated.open_scope(lambda _: estimate_assessment_bytes(plan)):
        packed = validated.pack_image()
        if repeat is not None:
            repeat = convert_like(validate_argument(repeat, "repeat").pack_image(), packed)
        # A constant region of a result is not a fill value.
        result = validate_argument(result, "result").with_sentinel_rule(is_enabled=False)
        result = convert_like(result.pack_image(), packed)
        return assess_result(plan.job, validated, packed, result, repeat)


def estimate_assessment_bytes(plan: ExecutionPlan) -> int:
    """Return the peak memory of `assess`, given the `plan` of the default denoiser."""
    return plan.peak_bytes + EXTRA_COPY_COUNT * plan.validated.size.nbytes
