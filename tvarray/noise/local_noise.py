"""Evaluation of a noise model at the pixels of an image, a tile or a sample."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tvarray.arrays import smooth_gaussian
from tvarray.arrays.interpolation import interpolate_table
from tvarray.arrays.neighbourhood import get_neighbours
from tvarray.backend import Array, Backend, convert_like, get_namespace
from tvarray.inputs import ParameterMaps, is_spatially_varying
from tvarray.noise.estimator.sampling import PatchSampler
from tvarray.noise.invalid_pixels import find_flat_regions
from tvarray.noise.model import PackedNoise, broadcast_per_channel
from tvarray.noise.validation import expand_channel_map
from tvarray.noise.variance_stabilisation import VarianceStabiliser
from tvarray.noise.whitening import WhiteningFilter

#: Gaussian width of an image's low-pass band, in pixels.
LOW_PASS_WIDTH = 1.5
#: The flat pixels of one frame that can be due to chance: a count, plus a fraction of its area.
MAX_CHANCE_FLAT_COUNT, MAX_CHANCE_FLAT_FRACTION = 80, 0.001


@dataclass(frozen=True)
class LocalNoise:
    """A `noise` model on a region of a `grid`.

    Attributes
    ----------
    indices : the region's grid indices along each axis, or None for the whole grid
    sigma : the user's packed sigma map in the region, if it varies over the grid
    """

    noise: PackedNoise
    grid: tuple[int, ...]
    spacing: tuple[float, ...]
    _: KW_ONLY
    indices: Sequence[np.ndarray] | None = None
    sigma: Array | None = None

    def select_region(self, indices: Sequence[np.ndarray] | None, maps: ParameterMaps) -> Self:
        """Restrict the model to `indices`, where the packed maps are `maps`."""
        sigma = maps.sigma if is_spatially_varying(maps.sigma) else None
        return replace(self, indices=indices, sigma=sigma)

    @cached_property
    def plane_axes(self) -> list[int]:
        """The axes of the packed image along which the noise is estimated."""
        return [2 + axis for axis in PatchSampler.from_grid(self.grid, self.spacing).plane_axes]

    @cached_property
    def _stabiliser(self) -> VarianceStabiliser | None:
        is_needed = self.noise.is_signal_dependent.any()
        return VarianceStabiliser.from_noise(self.noise) if is_needed else None

    def stabilise_variance(self, backend: Backend, image: Array) -> tuple[Array, Array]:
        """Return the variance-stabilised `image`, and the sigma of its noise."""
        stable = self._apply_stabiliser(image)
        return stable, self._get_stable_sigma(image) * self.compute_sigma_factor(backend, image)

    def synthesise_noise(self, backend: Backend, image: Array, white: Array) -> Array:
        """Transform `white` noise of sigma 1 into noise with the statistics of that in `image`."""
        xp, noise, stabiliser = get_namespace(image), self.noise, self._stabiliser
        if noise.is_coloured:
            white = WhiteningFilter.from_noise(noise, floor=0).inverse(white)
        std = stabiliser.compute_std(image) if stabiliser else self._get_stable_sigma(image)
        white = white * std * self.compute_sigma_factor(backend, image)
        return xp.where(self.find_masked_pixels(image), 0.0, white) if noise.masked.any() else white

    def find_masked_pixels(self, image: Array) -> Array:
        """Return the mask of noise-free constant regions, such as padding."""
        xp, is_flat = get_namespace(image), find_flat_regions(image, self.plane_axes)
        has_frames = math.isinf(self.spacing[0]) and 2 not in self.plane_axes and image.shape[2] > 1
        if has_frames and xp.any(is_flat):
            # Among many frames of few photons, a small square of zeros occurs by chance.
            axes, (before, after) = tuple(self.plane_axes), get_neighbours(is_flat, 2)
            counts = xp.count_nonzero(is_flat, axis=axes, keepdims=True)
            area = math.prod(image.shape[axis] for axis in axes)
            is_large = counts > MAX_CHANCE_FLAT_COUNT + int(MAX_CHANCE_FLAT_FRACTION * area)
            is_flat = is_flat & (before | after | is_large)
        return broadcast_per_channel(self.noise.masked, image, xp.bool) & is_flat

    def compute_sigma_factor(self, backend: Backend, image: Array) -> Array:
        """Return the factor on sigma at each pixel, or the number 1 for uniform noise."""
        xp, noise, factor = get_namespace(image), self.noise, 1.0
        if noise.is_spatially_varying:
            indices = self.indices or [np.arange(n) for n in self.grid]
            positions = {2 + a: indices[a] / max(n - 1, 1) for a, n in enumerate(self.grid)}
            log_field = np.log(np.maximum(noise.field, 1e-6))
            factor = xp.exp(interpolate_table(log_field, positions, image))
        if self.sigma is None:
            return factor
        # The map's deviation from its mean variance adds to the signal-dependent variance.
        unit = broadcast_per_channel(np.where(noise.sigma > 0, noise.sigma, 1), image)
        local = (convert_like(expand_channel_map(self.sigma, image), image) / unit) ** 2
        baseline = 1.0
        if stabiliser := self._stabiliser:
            baseline = (stabiliser.compute_std(self._blur_image(backend, image)) / unit) ** 2 + 1e-6
        mean = (broadcast_per_channel(noise.map_sigma, image) / unit) ** 2
        return factor * xp.sqrt(xp.clip(1 + (local - mean) / baseline, 0.0, None))

    def _apply_stabiliser(self, image: Array) -> Array:
        return self._stabiliser.forward(image) if self._stabiliser else image

    def _get_stable_sigma(self, image: Array) -> Array:
        sigma = self._stabiliser.stabilised_sigma if self._stabiliser else self.noise.sigma
        return broadcast_per_channel(sigma, image)

    def _blur_image(self, backend: Backend, image: Array, width: float = LOW_PASS_WIDTH) -> Array:
        """Smooth within each plane, since the sigma of adjacent planes may be unrelated."""
        steps = enumerate(self.spacing, start=2)
        return smooth_gaussian(
            backend, image, [(a in self.plane_axes) * width / s for a, s in steps]
        )
