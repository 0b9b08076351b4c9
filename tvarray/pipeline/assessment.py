"""Assessment of a denoised image without ground truth.

The expected MSE of any result is the posterior variance plus its squared distance from the
posterior mean. The default denoiser approximates the mean, and its response to a noise-like probe
gives the variance (Tweedie's formula). This is exact only for an ideal denoiser, so a parametric
bootstrap calibrates it: new noise is added to the mean, which then serves as ground truth.

All of that depends on the noise estimate. Whether the result is worse than the input is decided
without it, in `noise_fraction`.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tvarray.arrays import sample_run_indices, smooth_gaussian_zero_padded, take_grid_indices
from tvarray.arrays.missing_values import compute_nanmean
from tvarray.backend import Array, convert_like, convert_per_item, get_namespace
from tvarray.inputs import ValidatedInput
from tvarray.models.denoising_job import DenoisingJob
from tvarray.models.low_rank.model import MAX_BLOCK_LENGTH
from tvarray.models.low_rank.series import MIN_SOURCE_LENGTH
from tvarray.noise.normaliser import InstrumentNormaliser
from tvarray.noise.sure import sample_grid_indices
from tvarray.pipeline.noise_fraction import estimate_noise_fraction, measure_noise_fraction
from tvarray.pipeline.temporal_checks import (
    MIN_FRAME_COUNT,
    measure_lost_traces,
    measure_mean_shift,
)

SAMPLE_PIXEL_COUNT, FINITE_DIFFERENCE_STEP = 2**17, 0.1
#: The sample of a long time series has more values, since the default needs all frames of a block.
SERIES_SAMPLE_COUNT = 2**20
#: Damps the bootstrap's correction, since its ground truth is smoother than the real one.
BOOTSTRAP_EXPONENT = 0.7
#: Gaussian widths, in pixels, of the tests on the residual's local mean and local magnitude.
MEAN_WIDTHS, MAGNITUDE_WIDTH = (1.2, 3), 3
#: The z-score above which the residual is attributed to structure rather than to noise.
LOST_STRUCTURE_THRESHOLD = 5
#: Limits for a sound result: its MSE over the minimum MSE, the fraction of pixels with lost
#: structure, and the RMS of its residual over that of the default denoiser.
MAX_MSE_RATIO, MAX_LOST_FRACTION, MIN_REMOVED_RATIO = 2, 0.02, 0.5
#: A result is worse than its input if the noise fraction of its residual is below one half. A
#: predicted fraction between that and this limit makes the verdict uncertain.
MIN_SOUND_NOISE_FRACTION = 0.75
#: Limits for a time series. Above a mean shift of √2, the temporal mean is worse than the input's.
MAX_MEAN_SHIFT, MAX_LOST_TRACE_FRACTION = 1.5, 0.05


@dataclass(frozen=True, eq=False)
class Assessment:
    """The estimated quality of a result. Each metric is a number, or a NumPy array for a batch.

    Parameters
    ----------
    error : float
        The estimated RMS error of the result, in the image's units.
    noise : float
        The RMS of the noise, which is the error of the input.
    removed : float
        The RMS of ``image - result`` divided by `noise`. For a good result it is just below 1.
    lost_share : float
        The fraction of pixels at which structure was lost.
    mean_shift : float
        For a time series, the RMS of the temporal mean of ``image - result``, in standard errors.
        Above 1.5, static detail was lost. It is 0 with fewer than 16 frames.
    lost_trace_share : float
        For a time series, the fraction of 6×6 regions in whose trace an event was attenuated.
    over_smoothed : bool
        Whether much more than the noise was removed.
    under_smoothed : bool
        Whether much of the noise remains.
    is_worse_than_input : bool
        Whether the error exceeds the noise. It is decided without the noise estimate, and implies
        `over_smoothed`.
    is_uncertain : bool
        Whether the residual may be largely signal, or the image or the result is constant.
    unbiased : bool
        Whether `error` was measured against a repeat acquisition.
    lost : array
        The local z-score of ``image - result`` relative to noise, in the image's shape. Above 5,
        structure was lost.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> image = np.random.default_rng(0).normal(100, 10, (64, 64))
    >>> tva.assess(image, image).verdict
    'under-smoothed'
    """

    error: Any
    noise: Any
    removed: Any
    lost_share: Any
    mean_shift: Any
    lost_trace_share: Any
    over_smoothed: Any
    under_smoothed: Any
    is_worse_than_input: Any
    is_uncertain: Any
    unbiased: bool
    lost: Array = field(repr=False)

    @property
    def looks_like_noise(self) -> Any:
        """Whether the result is sound: not over-smoothed, under-smoothed or uncertain."""
        return np.logical_not(self.over_smoothed | self.under_smoothed | self.is_uncertain)[()]

    @property
    def verdict(self) -> str:
        """The first of "over-smoothed", "uncertain" and "under-smoothed" that applies to any image.

        It is "sound" if none does.
        """
        if np.any(self.over_smoothed):
            return "over-smoothed"
        if np.any(self.is_uncertain):
            return "uncertain"
        return "under-smoothed" if np.any(self.under_smoothed) else "sound"

    def __str__(self) -> str:
        error, noise, removed = (_compute_rms(x) for x in (self.error, self.noise, self.removed))
        suffix = ", and worse than the input" if np.any(self.is_worse_than_input) else ""
        text = (
            f"{self.verdict}{suffix}: error {'' if self.unbiased else 'about '}{error:.3g} (noise "
            f"{noise:.3g}); removed {removed:.2f} times the noise; structure lost at "
            f"{np.mean(self.lost_share):.1%} of the pixels"
        )
        if np.any(self.mean_shift):
            text += (
                f"; temporal mean shifted by {_compute_rms(self.mean_shift):.1f} standard errors; "
                f"events attenuated in {np.mean(self.lost_trace_share):.0%} of the traces"
            )
        return text


class _MeanSquares(NamedTuple):
    """One value per item. A residual is the image minus the result, or minus the default's."""

    noise: np.ndarray
    error: np.ndarray
    min_error: np.ndarray
    residual: np.ndarray
    default_residual: np.ndarray


def assess_result(
    job: DenoisingJob, validated: ValidatedInput, image: Array, result: Array, repeat: Array | None
) -> Assessment:
    """Assess `result` as a denoised `image`. All arrays are packed."""
    xp, layout = get_namespace(image), validated.layout
    normaliser = job.build_normaliser(validated, image)
    is_constant = _is_constant(image) | _is_constant(result + 0 * image)
    # Exclude the image's masks once, so that constant regions of `result` are not treated as masks.
    image = xp.where(normaliser.find_masked_pixels(image), math.nan, image)
    unmasked = replace(normaliser.noise, masked=np.zeros_like(normaliser.noise.masked))
    normaliser = replace(normaliser, noise=unmasked)
    result = xp.where(xp.isnan(image) | xp.isnan(result), image, result)
    simulated = _simulate_noise(validated, normaliser, result)
    sample = _estimate_mean_squares(job, validated, normaliser, image, result, simulated)
    noise, residual = _compute_mean_square(simulated), _compute_mean_square(image - result)
    # Rescale, since the sample may have missed bright regions, which have more noise.
    error = sample.error * (noise + 1e-300) / (sample.noise + 1e-300)
    if repeat is not None:  # Its noise is independent of `result`, so the variances add.
        noise = _compute_mean_square(image - repeat) / 2
        error = np.maximum(_compute_mean_square(result - repeat) - noise, 0)
        noise_fraction = measure_noise_fraction(image, result, repeat)
        is_uncertain = np.zeros_like(noise_fraction, bool)
    else:
        noise_fraction = estimate_noise_fraction(image, result, normaliser.plane_axes)
        is_uncertain = noise_fraction < MIN_SOUND_NOISE_FRACTION
    is_worse = noise_fraction < 0.5
    is_uncertain = is_uncertain | is_constant
    baseline = normaliser.forward(validated.backend, result)
    residuals = [
        normaliser.forward(validated.backend, x) - baseline for x in (image, result + simulated)
    ]
    del baseline
    lost = xp.where(xp.isnan(image), 0.0, _score_lost_structure(validated, residuals))
    mean_shift = lost_traces = np.zeros_like(noise)
    if _count_frames(validated) >= MIN_FRAME_COUNT:
        mean_shift = measure_mean_shift(image - result, simulated)
        lost_traces = measure_lost_traces(*(x + 0 * image for x in residuals))
    lost_fraction = _compute_mean_square(xp.astype(lost > LOST_STRUCTURE_THRESHOLD, lost.dtype))
    is_inaccurate = sample.error > MAX_MSE_RATIO * sample.min_error
    is_stronger = sample.residual > sample.default_residual
    is_lossy = lost_fraction > MAX_LOST_FRACTION
    is_blurred = (mean_shift > MAX_MEAN_SHIFT) | (lost_traces > MAX_LOST_TRACE_FRACTION)
    is_weak = sample.residual < MIN_REMOVED_RATIO**2 * sample.default_residual

    def unpack_metric(values: np.ndarray) -> Any:
        return values.reshape(layout.batch_shape) if layout.batch_axes else values.item()

    return Assessment(
        error=unpack_metric(error**0.5),
        noise=unpack_metric(noise**0.5),
        removed=unpack_metric(np.sqrt(residual / (noise + 1e-300))),
        lost_share=unpack_metric(lost_fraction),
        mean_shift=unpack_metric(mean_shift),
        lost_trace_share=unpack_metric(lost_traces),
        over_smoothed=unpack_metric(
            is_worse | is_blurred | is_stronger & (is_inaccurate | is_lossy)
        ),
        under_smoothed=unpack_metric(
            ~(is_worse | is_blurred | is_stronger) & (is_inaccurate | is_weak)
        ),
        is_worse_than_input=unpack_metric(is_worse),
        is_uncertain=unpack_metric(is_uncertain & ~is_worse),
        unbiased=repeat is not None,
        lost=validated.to_input_namespace(xp.abs(layout.unpack_image(lost))),
    )


def _estimate_mean_squares(
    job: DenoisingJob,
    validated: ValidatedInput,
    normaliser: InstrumentNormaliser,
    image: Array,
    result: Array,
    simulated: Array,
) -> _MeanSquares:
    indices, backend = sample_grid_indices(image, SAMPLE_PIXEL_COUNT), validated.backend
    if (frame_count := _count_frames(validated)) >= MIN_SOURCE_LENGTH:
        frames = sample_run_indices(frame_count, 1, min(frame_count, MAX_BLOCK_LENGTH))
        indices = [
            frames,
            *sample_grid_indices(image[:, :, 0, ...], SERIES_SAMPLE_COUNT // len(frames)),
        ]
    image, result, simulated = (take_grid_indices(x, indices) for x in (image, result, simulated))
    sigma = None if normaliser.sigma is None else take_grid_indices(normaliser.sigma, indices)
    normaliser = replace(normaliser, indices=indices, sigma=sigma)
    spacing = validated.layout.relative_spacing
    model = job.fit_model(validated, normaliser.noise, normaliser.forward(backend, image))

    def denoise(values: Array) -> Array:
        return normaliser.denoise(
            backend, values, lambda x: model.predict_noise(backend, x, spacing)
        )

    def estimate_variance(noisy: Array, denoised: Array) -> np.ndarray:
        change = denoise(noisy + FINITE_DIFFERENCE_STEP * probe) - denoised
        return np.maximum(compute_nanmean(change / FINITE_DIFFERENCE_STEP * probe), 1e-300)

    default = denoise(image)
    probe = _simulate_noise(validated, normaliser, default)
    bootstrap = default + _simulate_noise(validated, normaliser, default, seed=1)
    bootstrap_result = denoise(bootstrap)
    bootstrap_mse = _compute_mean_square(bootstrap_result - default)
    correction = np.clip(bootstrap_mse / estimate_variance(bootstrap, bootstrap_result), 0.1, 10)
    min_error = estimate_variance(image, default) * correction**BOOTSTRAP_EXPONENT
    return _MeanSquares(
        noise=_compute_mean_square(simulated),
        error=min_error + _compute_mean_square(result - default),
        min_error=min_error,
        residual=_compute_mean_square(image - result),
        default_residual=_compute_mean_square(image - default),
    )


def _count_frames(validated: ValidatedInput) -> int:
    layout = validated.layout
    return math.prod(layout.shape[axis] for axis in layout.time_axes)


def _score_lost_structure(validated: ValidatedInput, residuals: list[Array]) -> Array:
    """Return the largest z-score of the first normalised residual, with the second as the null."""
    backend, xp = validated.backend, get_namespace(residuals[0])

    def compute_z_score(pair: list[Array], width: float) -> Array:
        mean = convert_per_item(compute_nanmean(pair[1]), pair[1])
        widths = [width / step for step in validated.layout.relative_spacing]
        observed, null = (smooth_gaussian_zero_padded(backend, x - mean, widths) for x in pair)
        std = np.sqrt(np.maximum(_compute_mean_square(null), 1e-12))
        return observed / convert_per_item(std, observed)

    score = xp.clip(compute_z_score([xp.abs(r) for r in residuals], MAGNITUDE_WIDTH), 0.0, None)
    for width in MEAN_WIDTHS:
        score = xp.maximum(score, xp.abs(compute_z_score(residuals, width)))
    return score


def _simulate_noise(
    validated: ValidatedInput, normaliser: InstrumentNormaliser, image: Array, seed: int = 0
) -> Array:
    xp = get_namespace(image)
    # A small integer seed could reproduce the noise of a synthetic input.
    rng = np.random.default_rng([seed, SAMPLE_PIXEL_COUNT])
    white = rng.standard_normal((1, *image.shape[1:]), np.float32)
    finite = xp.where(xp.isnan(image), 0.0, image)
    white = xp.broadcast_to(convert_like(white, image), image.shape)
    return normaliser.synthesise_noise(validated.backend, finite, white) + 0 * image  # Keep NaN.


def _is_constant(packed: Array) -> np.ndarray:
    """Return whether each channel of each item has at most one value other than NaN."""
    xp, grid_axes = get_namespace(packed), tuple(range(2, packed.ndim))
    maximum = xp.max(xp.where(xp.isnan(packed), -math.inf, packed), axis=grid_axes, keepdims=True)
    return compute_nanmean(xp.astype(packed < maximum, packed.dtype)) == 0


def _compute_mean_square(values: Array) -> np.ndarray:
    return compute_nanmean(values * values)


def _compute_rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
