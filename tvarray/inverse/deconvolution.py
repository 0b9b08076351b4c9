"""The deconvolution job, in memory or in tiles."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from tvarray.arrays import merge_groups, take_grid_indices
from tvarray.backend import Array, get_namespace, to_host
from tvarray.inputs import Layout, MemoryEstimator, PackedSize, ValidatedInput, is_spatially_varying
from tvarray.inverse.adaptive_solver import (
    AdaptiveSolver,
    detect_sparse_scene,
    estimate_adaptive_bytes,
)
from tvarray.inverse.algorithms import Restoration
from tvarray.inverse.clipping import Clipping
from tvarray.inverse.data_term import DataTerm
from tvarray.inverse.diagnostics import FitSums, sum_fit
from tvarray.inverse.invalid_pixels import InvalidPixels, fill_masked
from tvarray.inverse.likelihood import Likelihood, classify_noise, drop_weak_correlation
from tvarray.inverse.operators.blur import BlurOperator, pad_edges
from tvarray.inverse.options import PriorStrength, SolverOptions, select_items
from tvarray.inverse.priors import AnscombeTransform
from tvarray.inverse.psf_extent import PsfExtent, choose_domain
from tvarray.inverse.robust_statistics import compute_robust_std
from tvarray.inverse.solver import Solver
from tvarray.inverse.stop_band import apply_stop_band_bound
from tvarray.noise.estimator.estimation import (
    estimate_noise_estimator_bytes,
    estimate_packed_noise,
    estimate_tiled_noise,
)
from tvarray.noise.model import PackedNoise
from tvarray.noise.normaliser import InstrumentNormaliser, estimate_normaliser_bytes
from tvarray.noise.validation import NoiseTables, expand_channel_map, pack_noise
from tvarray.progress import ProcessLocalCallback, ProgressCallback
from tvarray.tiling.sampling import SAMPLE_PIXELS, choose_sample_indices
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage
from tvarray.tv.scaling import Scaling

#: Variance floor in the Anscombe domain, whose steps shrink at low intensity to compensate.
ANSCOMBE_MIN_VARIANCE = 1e-4
#: A prior acts in that domain if the variance extrapolates to 0 within this many of the image's
#: standard deviations below its mean. On a brighter background the image's own domain is better.
ANSCOMBE_STD_COUNT = 2
ADAPTIVE_NAME = "regularised Richardson-Lucy"


class ImageScale(NamedTuple):
    """Per-item statistics, shared by all tiles of an image."""

    scaling: Scaling
    robust_std: np.ndarray

    @classmethod
    def from_image(cls, image: Array) -> Self:
        scaling = Scaling.from_moments(image)
        return cls(scaling, compute_robust_std(scaling.forward(image)))


class ImageAnalysis(NamedTuple):
    """What the solver measures on a whole image, or on a sample of a tiled one.

    `scale` and `is_adaptive` are None if each item is solved whole, and then measured by itself.
    """

    noise: PackedNoise
    clipping: Clipping
    scale: ImageScale | None = None
    is_adaptive: np.ndarray | None = None


@dataclass(frozen=True)
class DeconvolutionJob:
    """The input's `psf_index` map indexes `kernels`, (count, *grid), per item and channel.

    Unless `has_weight`, the noise comes from the input's maps and `noise_tables`, or is estimated.
    If `is_noise_estimated`, those maps are an estimate too, which the stop band may raise.
    """

    options: SolverOptions
    layout: Layout
    kernels: np.ndarray
    extent: PsfExtent
    is_periodic: bool
    has_weight: bool
    noise_tables: NoiseTables
    is_noise_estimated: bool = False
    has_default_prior: bool = False
    report_fit: Callable[[FitSums], None] | None = None

    @property
    def name(self) -> str:
        prior_name = self.options.model.name if self.options.model else "TV"
        if self._is_always_adaptive:
            return ADAPTIVE_NAME
        return f"{prior_name} or {ADAPTIVE_NAME}" if self._can_be_adaptive else prior_name

    @property
    def _can_be_adaptive(self) -> bool:
        """A denoiser restores the frames of a 2-D series jointly, which the penalty cannot."""
        rank, layout = sum(map(math.isfinite, self.options.spacing)), self.layout
        is_supported = rank == 3 or (rank == 2 and not layout.time_axes)
        return self.has_default_prior and is_supported and not layout.is_complex

    @property
    def _is_always_adaptive(self) -> bool:
        """On an image, a denoiser is affordable, and better unless the scene is sparse."""
        return self._can_be_adaptive and len(self.options.spacing) > 2

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        padded = self._pad_size(size)
        solver_bytes = 0 if self._is_always_adaptive else self.options.estimate_peak_bytes(padded)
        if self._can_be_adaptive:
            solver_bytes = max(
                solver_bytes, self.options.estimate_peak_bytes(padded, estimate_adaptive_bytes)
            )
        noise_bytes = max(estimate_noise_estimator_bytes(size), estimate_normaliser_bytes(size))
        return max(solver_bytes, noise_bytes) + 2 * size.nbytes

    def run_in_memory(self, validated: ValidatedInput, progress: ProgressCallback | None) -> Array:
        job = replace(self, options=replace(self.options, progress=progress))
        masked = validated.pack_masked_image()
        tile = Tile(validated.backend, masked.values, validated.pack_maps(), masked=masked)
        if self.has_weight:
            return masked.restore_missing(job._solve_with_weight(None, tile))
        estimate = partial(estimate_packed_noise, tile.backend, tile.image, validated.layout)
        return masked.restore_missing(
            job._solve_with_noise(self._analyse_noise(tile, estimate), tile)
        )

    def run_in_tiles(
        self, image: TiledImage, progress: ProgressCallback | None
    ) -> tuple[TileStage, MemoryEstimator]:
        if self.is_periodic:
            raise ValueError(
                "boundary='wrap' does not support tiling. Use boundary='unknown' or larger chunks."
            )
        options = replace(self.options, progress=progress and ProcessLocalCallback(progress))
        job, sample = replace(self, options=options), image.read_sample()
        if self.has_weight:
            solve = partial(job._solve_with_weight, ImageScale.from_image(_fill_missing(sample)))
        else:
            noise, clipping, *_ = self._analyse_noise(sample, lambda: estimate_tiled_noise(image))
            sample = replace(sample, image=self._find_invalid(sample, noise).filled)
            scale = ImageScale.from_image(sample.image)
            analysis = ImageAnalysis(noise, clipping, scale, self._select_adaptive(sample, noise))
            solve = partial(job._solve_with_noise, analysis)
        return TileStage(solve, self.extent.halo), self.estimate_peak_bytes

    def _solve_with_weight(self, scale: ImageScale | None, tile: Tile) -> Array:
        xp, has_missing = get_namespace(tile.image), np.zeros(tile.image.shape[0], bool)
        if tile.has_missing:
            has_missing = np.isnan(to_host(tile.backend.extremes(tile.image))[0])

        def solve_group(group: Tile, items: np.ndarray) -> Array:
            scaling = (scale or ImageScale.from_image(group.image)).scaling
            weight: Array = group.maps.weight
            blur, image = self._build_operator(group), scaling.forward(group.image)
            weight = pad_edges(weight, blur.domain) if is_spatially_varying(weight) else weight
            likelihood = Likelihood(image)
            if has_missing[items].any():
                known = ~xp.isnan(select_items(tile.image, items))
                likelihood = likelihood.multiply_weight(xp.astype(known, image.dtype))
            solver = Solver(group.backend, DataTerm(blur, likelihood), scaling, self.options)
            strength = PriorStrength.from_weight(weight, image)
            solved = solver.solve_problem(pad_edges(image, blur.domain), strength)
            if self.report_fit:
                self.report_fit(sum_fit(group, solved, blur, likelihood, scaling))
            return solved.image

        filled = replace(tile, image=_fill_missing(tile))
        return self._solve_in_groups(solve_group, filled, has_missing[:, None])

    def _solve_with_noise(self, analysis: ImageAnalysis, tile: Tile) -> Array:
        xp, (noise, clipping, scale, is_adaptive) = get_namespace(tile.image), analysis
        invalid = self._find_invalid(tile, noise)
        filled = replace(tile, image=clipping.impute_zeros(tile.backend, invalid.filled))
        if is_adaptive is None:
            is_adaptive = self._select_adaptive(filled, noise)
        scale, is_clipped = scale or ImageScale.from_image(filled.image), clipping.sigma.any(axis=1)
        variance_change = noise.gain * ANSCOMBE_STD_COUNT * scale.scaling.scale[:, None]
        uses_anscombe = (variance_change > noise.sigma**2).any(axis=1)
        is_nonnegative = invalid.is_nonnegative & ~is_clipped & (not self.layout.is_complex)

        def solve_group(group: Tile, items: np.ndarray) -> Array:
            backend, options, blur = group.backend, self.options, self._build_operator(group)
            scaling = Scaling(*(values[items] for values in scale.scaling))
            normaliser = self._build_normaliser(group, noise.select_items(items))
            known = select_items(invalid.known, items)
            if is_nonnegative[items].all() and options.tv.bounds is None:
                options = replace(options, tv=replace(options.tv, bounds=(0, math.inf)))

            def build_likelihood() -> Likelihood:
                weight = known if invalid.has_invalid[items].any() else None
                likelihood = Likelihood.from_noise(backend, group.image, normaliser, scaling)
                return likelihood.multiply_weight(weight)

            if is_adaptive[items].all():
                adaptive = AdaptiveSolver(backend, blur, normaliser, scaling, options)
                statistics = self._pack_psf(group, self.extent.statistics)
                solved = adaptive.solve_problem(group.image, known, statistics)
            else:
                data = DataTerm(blur, build_likelihood())
                solver = Solver(backend, data, scaling, options, scale.robust_std[items])
                if uses_anscombe[items].all():
                    solver = _add_anscombe_transform(solver, normaliser.noise)
                solved = _run_plug_and_play(solver, blur.domain)
            if np.asarray(is_clipped)[items].all() and options.tv.bounds is None:
                solved = solved._replace(image=xp.clip(solved.image, 0.0, None))
            if self.report_fit:
                original = replace(group, image=select_items(invalid.filled, items))
                self.report_fit(sum_fit(original, solved, blur, build_likelihood(), scaling))
            return solved.image

        flags = is_nonnegative, is_clipped, is_adaptive, uses_anscombe, invalid.has_invalid
        keys = np.column_stack([*classify_noise(noise), *flags])
        result = self._solve_in_groups(solve_group, filled, keys)
        return invalid.restore_input(result, tile.image)

    def _select_adaptive(self, tile: Tile, noise: PackedNoise) -> np.ndarray:
        """Return whether each item of a tile without invalid pixels uses `AdaptiveSolver`."""
        if self._is_always_adaptive or not self._can_be_adaptive:
            return np.full(tile.image.shape[0], self._can_be_adaptive)
        return detect_sparse_scene(tile.backend, tile.image, self._build_normaliser(tile, noise))

    def _solve_in_groups(
        self, solve: Callable[[Tile, np.ndarray], Array], tile: Tile, keys: np.ndarray
    ) -> Array:
        xp, image = get_namespace(tile.image), tile.image
        itemsize = xp.finfo(image.dtype).bits // 8
        size = self._pad_size(PackedSize(tuple(image.shape), itemsize, tile.backend))
        groups, results = self.options.group_items(np.arange(len(keys)), size, keys), []
        for items in groups:
            maps = tile.maps.transform_arrays(partial(select_items, items=items))
            results.append(solve(replace(tile, image=select_items(image, items), maps=maps), items))
        return merge_groups(results, groups)

    def _analyse_noise(self, tile: Tile, estimate: Callable[[], PackedNoise]) -> ImageAnalysis:
        has_sigma = tile.maps.sigma is not None
        noise = pack_noise(tile.maps, tile.image, self.noise_tables) if has_sigma else estimate()
        clipping = Clipping.from_image(tile.backend, _fill_missing(tile), noise)
        if has_sigma and not self.is_noise_estimated:
            return ImageAnalysis(noise, clipping)
        noise, tile = clipping.correct_noise(drop_weak_correlation(noise)), _sample_tile(tile)
        invalid, normaliser = self._find_invalid(tile, noise), self._build_normaliser(tile, noise)
        psf = self._pack_psf(tile, self.extent.core)
        noise = apply_stop_band_bound(tile.backend, invalid.filled, invalid.known, normaliser, psf)
        return ImageAnalysis(noise, clipping)

    def _find_invalid(self, tile: Tile, noise: PackedNoise) -> InvalidPixels:
        normaliser = self._build_normaliser(tile, noise)
        return InvalidPixels.from_image(tile.backend, tile.image, normaliser, self.extent.core)

    def _build_normaliser(self, tile: Tile, noise: PackedNoise) -> InstrumentNormaliser:
        normaliser = InstrumentNormaliser(noise, self.layout.packed_shape[2:], self.options.spacing)
        return normaliser.select_region(tile.indices or None, tile.maps)

    def _pad_size(self, size: PackedSize) -> PackedSize:
        return size.with_shape(*size.shape[:2], *self._choose_domain(size.shape[2:]))

    def _choose_domain(self, grid: tuple[int, ...]) -> tuple[int, ...]:
        """With a weight, pad by all of a compact PSF so that the problem is exact."""
        if self.is_periodic:
            return grid
        return choose_domain(
            grid, self.kernels.shape[1:] if self.has_weight else self.extent.widths
        )

    def _build_operator(self, tile: Tile) -> BlurOperator:
        domain = self._choose_domain(tile.image.shape[2:])
        return BlurOperator(tile.backend, self._pack_psf(tile, self.kernels), domain, tile.image)

    def _pack_psf(self, tile: Tile, kernels: np.ndarray) -> np.ndarray:
        """Return the entry of `kernels` for each item and channel, or one that broadcasts."""
        if len(kernels) == 1:
            return kernels[None]
        index = to_host(expand_channel_map(tile.maps.psf_index, tile.image))
        return np.asarray(kernels[index.reshape(index.shape[:2]).astype(int)])


def _add_anscombe_transform(solver: Solver, noise: PackedNoise) -> Solver:
    data, options = solver.data, solver.options
    if options.model and options.method == "admm":
        data = replace(
            data, likelihood=replace(data.likelihood, min_variance=ANSCOMBE_MIN_VARIANCE)
        )
    return replace(solver, data=data, anscombe=AnscombeTransform.from_noise(noise, solver.scaling))


def _run_plug_and_play(solver: Solver, domain: tuple[int, ...]) -> Restoration:
    blur, likelihood = solver.data.operator, solver.data.likelihood
    start = pad_edges(likelihood.measured, domain)
    if likelihood.noise_curve:  # The variance is evaluated at `start`, so smooth it.
        start = pad_edges(blur.forward(start), domain)
    return solver.solve_problem(start, PriorStrength(likelihood.sigma))


def _sample_tile(tile: Tile) -> Tile:
    """Reduce a large image in memory to the blocks that a tiled one would sample."""
    if tile.indices or math.prod(tile.image.shape[2:]) <= SAMPLE_PIXELS:
        return tile
    indices = tuple(choose_sample_indices(tile.image.shape[2:]))
    take = partial(take_grid_indices, grid_indices=indices)
    return replace(
        tile, image=take(tile.image), maps=tile.maps.transform_arrays(take), indices=indices
    )


def _fill_missing(tile: Tile) -> Array:
    if not tile.has_missing:
        return tile.image
    return fill_masked(tile.backend, tile.image, get_namespace(tile.image).isnan(tile.image))
