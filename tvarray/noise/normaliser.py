"""Normalisation of an image so that its noise is white with sigma 1, as denoisers expect."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tvarray.arrays import GAUSSIAN_TRUNCATION, smooth_gaussian
from tvarray.arrays.missing_values import FILL_WIDTHS, fill_nan
from tvarray.arrays.neighbourhood import apply_median_filter
from tvarray.backend import Array, Backend, convert_like, get_namespace
from tvarray.inputs import PackedSize
from tvarray.noise.flux_correction import distribute_residual
from tvarray.noise.invalid_pixels import (
    FLAT_RADIUS,
    clip_tails,
    detect_spikes,
)
from tvarray.noise.local_noise import LOW_PASS_WIDTH, LocalNoise
from tvarray.noise.model import broadcast_per_channel
from tvarray.noise.rician import estimate_complex_sigma, invert_rician_mean
from tvarray.noise.whitening import WhiteningFilter

#: Size of the window that conserves flux: its Gaussian width to the power of the spatial rank.
FLUX_WINDOW_SIZE = 144
#: Gaussian width, in pixels, of the sigma map that divides the image's low-pass band.
SIGMA_MAP_WIDTH = 20
#: Lower bound on the sigma map, relative to its mean, when it is a divisor.
MIN_SIGMA_FACTOR = 0.03
#: Detail of this multiple of sigma is as likely an edge as noise.
EDGE_SIGMAS = 4
#: Passes of the median filter that finds the typical sigma around a pixel, and keeps steps.
MEDIAN_PASS_COUNT = 2
#: Gaussian width of the mean towards which a pixel is shrunk. A wider one would blur the signal.
NEIGHBOUR_WIDTH = 0.7
#: A denoiser's error relative to sigma. A pixel that is quieter than that must change less.
DENOISED_ERROR_RATIO = 0.3
#: A spike between two others is detected only after they have been removed.
SPIKE_PASS_COUNT = 2
#: The sigma of heavy-tailed noise after its tails are clipped, relative to that before.
TAIL_CORE_RATIO = 0.9
#: Copies of the image that exist while the denoiser runs: packed, stabilised and scaled.
NORMALISER_COPY_COUNT = 3

NoisePredictor = Callable[[Array], Array]


@dataclass(frozen=True)
class WhiteNoiseNormaliser:
    """For white noise whose `sigma`, on any device, broadcasts against the packed image."""

    sigma: Array

    def forward(self, backend: Backend, image: Array) -> Array:
        """Divide `image` by `sigma`, which is bounded below to prevent overflow."""
        xp, (items, channels, *grid) = get_namespace(image), image.shape
        extremes = backend.extremes(xp.reshape(image, (items * channels, 1, *grid)))
        largest = xp.reshape(xp.max(xp.abs(extremes), axis=0), (items, channels, *[1] * len(grid)))
        min_ratio = min(1e-12, float(xp.finfo(image.dtype).eps))
        divisor = xp.maximum(convert_like(self.sigma, image), min_ratio * largest)
        return image / xp.where(divisor > 0, divisor, 1.0)

    def denoise(self, backend: Backend, image: Array, predict: NoisePredictor) -> Array:
        """Subtract from `image` the noise that `predict` returns for its normalised form."""
        return image - convert_like(self.sigma, image) * predict(self.forward(backend, image))


@dataclass(frozen=True)
class InstrumentNormaliser(LocalNoise):
    """The sequence of transforms for general noise. Those that `noise` does not need are skipped.

    It fills NaN and masks, stabilises the variance, removes spikes, divides by the sigma map and
    whitens. Spikes are restored in the result, unless `remove_outliers` is set.
    """

    remove_outliers: bool = False
    remove_rician_bias: bool = False
    allow_nan: bool = False

    def forward(self, backend: Backend, image: Array) -> Array:
        """Return `image` with white noise of sigma 1."""
        _, stable, factor, _ = self._prepare_image(backend, image)
        return self._whiten_image(backend, stable, factor)

    def denoise(self, backend: Backend, image: Array, predict: NoisePredictor) -> Array:
        """Subtract from `image` the noise that `predict` returns for its normalised form."""
        xp, noise = get_namespace(image), self.noise
        repaired, stable, factor, spikes = self._prepare_image(backend, image)
        result = predict(self._whiten_image(backend, stable, factor))
        if self._whitening:
            result = self._whitening.inverse(result)
        result = stable - self._get_stable_sigma(image) * factor * result
        del stable
        if self._stabiliser:
            result = self._correct_local_flux(backend, repaired, *self._stabiliser.inverse(result))
        if self.remove_rician_bias:
            sigma = broadcast_per_channel(estimate_complex_sigma(noise), image)
            result = invert_rician_mean(result, sigma * factor)
        if spikes is not None and not self.remove_outliers:
            result = xp.where(spikes, image, result)
        if noise.masked.any():
            result = xp.where(self.find_masked_pixels(image), image, result)
        return xp.where(xp.isnan(image), image, result) if self.allow_nan else result

    def compute_halos(self) -> tuple[list[int], list[int]]:
        """Return the halo along each axis of the steps before the denoiser, and of those after."""
        before, after = [], []
        for axis, step in enumerate(self.spacing):
            whitening = self._whitening.get_halo(axis) if self._whitening else 0
            width = LOW_PASS_WIDTH if self.sigma is None else SIGMA_MAP_WIDTH + 2 * LOW_PASS_WIDTH
            in_plane = 2 + axis in self.plane_axes
            blur = in_plane * self._has_sigma_map * round(GAUSSIAN_TRUNCATION * width / step)
            flux = bool(self._stabiliser) * 2 * round(GAUSSIAN_TRUNCATION * self._flux_widths[axis])
            flat = bool(in_plane and self.noise.masked.any()) * 2 * FLAT_RADIUS
            passes = SPIKE_PASS_COUNT * self._needs_spike_removal
            tails = int(self.noise.tails.any())
            bias = tails * round(GAUSSIAN_TRUNCATION * self._flux_widths[axis])
            fill = flat + bool(flat) * round(GAUSSIAN_TRUNCATION * max(FILL_WIDTHS) / step)
            before.append(whitening + blur + fill + bias + (passes + tails) * in_plane)
            after.append(max(whitening + flux, flat))
        return before, after

    @cached_property
    def _whitening(self) -> WhiteningFilter | None:
        return WhiteningFilter.from_noise(self.noise) if self.noise.is_coloured else None

    @property
    def _has_sigma_map(self) -> bool:
        """Whether sigma varies within a plane."""
        in_plane = (np.diff(self.noise.field, axis=axis).any() for axis in self.plane_axes)
        return self.sigma is not None or any(in_plane)

    @property
    def _needs_spike_removal(self) -> bool:
        return self.remove_outliers or bool(self.noise.spiky.any())

    @property
    def _flux_widths(self) -> list[float]:
        width = FLUX_WINDOW_SIZE ** (1 / sum(map(math.isfinite, self.spacing)))
        return [width / step for step in self.spacing]

    def _prepare_image(self, backend: Backend, image: Array) -> tuple[Array, ...]:
        """Return the repaired image, its stabilised form, the sigma factor and any spike mask."""
        xp, noise, spikes = get_namespace(image), self.noise, None
        if noise.masked.any():  # A denoiser would ring at the mask's edge.
            image = xp.where(self.find_masked_pixels(image), math.nan, image)
        if (self.allow_nan or noise.masked.any()) and xp.any(xp.isnan(image)):
            mean = broadcast_per_channel(noise.level, image)
            image = fill_nan(backend, image, mean, self.spacing)
        stable, factor = self._apply_stabiliser(image), self.compute_sigma_factor(backend, image)
        if self._needs_spike_removal:
            is_spiky = (noise.spiky & ~noise.tails.any(axis=2)) | self.remove_outliers
            enabled = broadcast_per_channel(is_spiky, image, xp.bool)
            spikes, sigma = xp.zeros_like(enabled), self._get_stable_sigma(image)
            for _ in range(SPIKE_PASS_COUNT):
                detected = enabled & detect_spikes(stable, sigma * factor, self.plane_axes)
                image = xp.where(detected, apply_median_filter(image, self.plane_axes), image)
                stable, spikes = self._apply_stabiliser(image), spikes | detected
        if self.sigma is not None:
            stable, factor = self._equalise_noise(backend, stable, factor)
        if noise.tails.any():
            core_ratio = np.where(noise.tails.any(axis=2), TAIL_CORE_RATIO, 1)
            factor = factor * broadcast_per_channel(core_ratio, image)
            stable = self._clip_tails(backend, stable, factor)
        return image, stable, factor, spikes

    def _equalise_noise(
        self, backend: Backend, stable: Array, factor: Array
    ) -> tuple[Array, Array]:
        """Shrink each pixel that is noisier than its neighbours towards their weighted mean.

        Return the image and its new sigma factor. If the factor varied from pixel to pixel,
        dividing by it would leave the low frequencies with the wrong power.
        """
        xp, sigma = get_namespace(stable), self._get_stable_sigma(stable)
        typical = factor
        for _ in range(MEDIAN_PASS_COUNT):
            typical = apply_median_filter(typical, self.plane_axes)
        weights = 1 / xp.clip(factor, MIN_SIGMA_FACTOR, None)
        total, weight_sum = (
            self._blur_image(backend, x, NEIGHBOUR_WIDTH) for x in (weights * stable, weights)
        )
        mean = total / weight_sum
        excess = xp.clip(factor - typical, 0.0, None) * weights
        stable = stable - excess * _suppress_edges(stable - mean, sigma * factor)
        return stable, xp.minimum(typical, factor / DENOISED_ERROR_RATIO)

    def _clip_tails(self, backend: Backend, stable: Array, factor: Array) -> Array:
        xp, tails = get_namespace(stable), self.noise.tails > 0
        sides = [broadcast_per_channel(tails[..., side], stable, xp.bool) for side in range(2)]
        clipped = clip_tails(
            stable, self._get_stable_sigma(stable) * factor, sides, self.plane_axes
        )
        # Clipping only one side would shift the local mean.
        bias = smooth_gaussian(backend, clipped - stable, self._flux_widths)
        return xp.where(sides[0] == sides[1], clipped, clipped - bias)

    def _whiten_image(self, backend: Backend, stable: Array, factor: Array) -> Array:
        xp, is_uniform = get_namespace(stable), isinstance(factor, float)
        if not self._stabiliser and (self._whitening or not is_uniform):
            stable = stable - broadcast_per_channel(self.noise.level, stable)
        scaled = WhiteNoiseNormaliser(self._get_stable_sigma(stable)).forward(backend, stable)
        if self._has_sigma_map:
            # Divide only the high-pass band by the sigma map; otherwise its edges reach the result.
            factor = xp.clip(factor, MIN_SIGMA_FACTOR, None)
            detail = _suppress_edges(scaled - self._blur_image(backend, scaled), factor)
            smooth_factor = xp.clip(
                self._smooth_factor(backend, stable, factor), MIN_SIGMA_FACTOR, None
            )
            scaled = detail / factor + (scaled - detail) / smooth_factor
        elif not is_uniform:
            scaled = scaled / xp.clip(factor, MIN_SIGMA_FACTOR, None)
        return self._whitening.forward(scaled) if self._whitening else scaled

    def _smooth_factor(self, backend: Backend, image: Array, factor: Array) -> Array:
        """Return the RMS of `factor` over `SIGMA_MAP_WIDTH`. Smoothing a table needs no halo."""
        if self.sigma is not None:
            power = self._blur_image(backend, factor * factor, SIGMA_MAP_WIDTH)
            return get_namespace(image).sqrt(power)
        power = self.noise.field**2
        for axis in self.plane_axes:
            knots = np.linspace(0, self.grid[axis - 2] - 1, power.shape[axis]) / SIGMA_MAP_WIDTH
            weights = np.exp(-0.5 * np.subtract.outer(knots, knots) ** 2)
            power = np.moveaxis(
                np.moveaxis(power, axis, -1) @ (weights / weights.sum(axis=0)), -1, axis
            )
        smooth = replace(self, noise=replace(self.noise, field=np.sqrt(power)))
        return smooth.compute_sigma_factor(backend, image)

    def _correct_local_flux(
        self, backend: Backend, image: Array, result: Array, variance: Array
    ) -> Array:
        """Restore the flux of `image`; only an ideal result has an unbiased inverse transform."""
        xp, noise = get_namespace(image), self.noise
        result = xp.where(broadcast_per_channel(noise.sigma > 0, image, xp.bool), result, image)
        variance = xp.clip(variance, 0.01, None)
        correction = distribute_residual(backend, image - result, variance, self._flux_widths)
        return result + correction * broadcast_per_channel(noise.is_signal_dependent, image)


def _suppress_edges(detail: Array, sigma: Array) -> Array:
    """Return `detail` where it may be noise of this `sigma`, and 0 where it is far larger."""
    xp = get_namespace(detail)
    limit = EDGE_SIGMAS * sigma
    ratio = xp.minimum(xp.abs(detail), 1e4 * limit) / xp.where(limit > 0, limit, 1.0)
    return detail / (1 + (ratio * ratio) ** 2)


def estimate_normaliser_bytes(size: PackedSize) -> int:
    """Return the peak memory of `InstrumentNormaliser.denoise` outside the denoiser."""
    return 14 * size.nbytes
