"""The job of `denoise_tv`, in memory or in tiles."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tvarray.arrays import take_grid_indices
from tvarray.arrays.missing_values import compute_fill_halo, compute_nanmean, fill_nan
from tvarray.backend import Array, Problem, convert_per_item, to_host
from tvarray.inputs import Layout, MaskedImage, MemoryEstimator, PackedSize, ValidatedInput
from tvarray.models.weights.sure_search import estimate_search_bytes, select_sure_weight
from tvarray.noise.estimator.estimation import (
    estimate_noise_estimator_bytes,
    estimate_packed_noise,
    estimate_tiled_noise,
)
from tvarray.noise.local_noise import LocalNoise
from tvarray.noise.model import PackedNoise
from tvarray.noise.normaliser import WhiteNoiseNormaliser
from tvarray.progress import ProgressCallback
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage
from tvarray.tv.memory_store import estimate_solver_bytes
from tvarray.tv.options import TVOptions
from tvarray.tv.prox import estimate_prox_bytes, solve_problem
from tvarray.tv.scaling import Scaling
from tvarray.tv.tiled_dual import RESULT_HALO, ProblemBuilder, TiledDual
from tvarray.tv.tiled_store import solve_in_tiles


@dataclass(frozen=True)
class TVJob:
    """TV denoising with the input's weight map or, if `is_automatic`, a weight chosen by SURE."""

    options: TVOptions
    is_automatic: bool = False
    name = "TV"

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        if not self.is_automatic:
            return estimate_prox_bytes(size)
        selection_bytes = max(estimate_search_bytes(size), estimate_noise_estimator_bytes(size))
        return max(estimate_prox_bytes(size), selection_bytes + 2 * size.nbytes)

    def build_problem(
        self, validated: ValidatedInput, masked: MaskedImage
    ) -> tuple[Problem, Scaling]:
        """Return the problem for the image in which the missing pixels are interpolated."""
        backend, layout, weight = validated.backend, validated.layout, validated.pack_maps().weight
        tile = Tile(backend, masked.values, masked=masked)
        image = self._fill_missing(None, tile)
        extremes = masked.extremes if validated.can_read_values else None
        if masked.has_missing:
            extremes = to_host(backend.extremes(image))
        if weight is None:
            noise = estimate_packed_noise(backend, masked.values, layout)
            weight = self._select_weight(replace(tile, image=image), noise, layout)
        scaling = self.options.choose_scaling(backend, image, weight, extremes)
        return self.options.build_problem(scaling.forward(image), weight, scaling), scaling

    def run_in_memory(self, validated: ValidatedInput, progress: ProgressCallback | None) -> Array:
        masked = validated.pack_masked_image(validated.backend.extremes)
        problem, scaling = self.build_problem(validated, masked)
        masked = masked.drop_unless_missing()
        result = solve_problem(validated.backend, problem, self.options, scaling, None, progress)[0]
        return masked.restore_missing(self.options.unscale_result(result, scaling))

    def run_in_tiles(
        self, image: TiledImage, progress: ProgressCallback | None
    ) -> tuple[TileStage, MemoryEstimator]:
        if self.options.tol is None:
            raise ValueError("tol=None cannot be used when chunks split an image. Pass a tol.")
        sample = image.read_sample()
        fill = partial(self._fill_missing, compute_nanmean(sample.image))
        sample, weight = replace(sample, image=fill(sample)), None
        if self.is_automatic:
            noise = estimate_tiled_noise(image)
            weight = self._select_weight(sample, noise, image.validated.layout).item()
        # Include zero in the range: subtracting a centre is exact only within the sample's range.
        low, high = to_host(sample.backend.extremes(sample.image))
        extremes = np.stack([np.minimum(low, 0), np.maximum(high, 0)])
        scaling = self.options.choose_scaling(sample.backend, sample.image, weight, extremes)
        build_problem = partial(self._build_tile_problem, weight, scaling)
        solve = partial(
            solve_in_tiles,
            sample=build_problem(sample),
            tol=self.options.tol,
            max_iter=self.options.max_iter,
            progress=progress,
        )
        dual, halo = None, [RESULT_HALO] * len(image.grid_shape)
        if not sample.has_missing:
            # Filling needs a wider halo, so it is omitted until a tile finds a missing pixel.
            with suppress(_MissingPixelError):
                dual = solve(image, partial(_require_complete, build_problem))
        if dual is None:
            fill_halo = compute_fill_halo(self._spacing)
            dual = solve(replace(image, transform=TileStage(fill, fill_halo)), build_problem)
            halo = [RESULT_HALO + width for width in fill_halo]
        stage = TileStage(partial(self._compute_tile_result, dual, scaling, fill), halo)
        return stage, lambda size: estimate_solver_bytes(size) + 2 * size.nbytes

    @property
    def _spacing(self) -> list[float]:
        return [step / self.options.min_spacing for step in self.options.spacing]

    def _fill_missing(self, mean: np.ndarray | None, tile: Tile) -> Array:
        """Interpolate the missing pixels. Far from valid ones use `mean`, by default the tile's."""
        if not tile.has_missing:
            return tile.image
        fallback = convert_per_item(
            compute_nanmean(tile.image) if mean is None else mean, tile.image
        )
        return fill_nan(tile.backend, tile.image, fallback, self._spacing)

    def _build_tile_problem(self, weight: float | None, scaling: Scaling, tile: Tile) -> Problem:
        tile_weight = tile.maps.weight if weight is None else weight
        return self.options.build_problem(scaling.forward(tile.image), tile_weight, scaling)

    def _compute_tile_result(
        self, dual: TiledDual, scaling: Scaling, fill: Callable[[Tile], Array], tile: Tile
    ) -> Array:
        result = dual.compute_result(replace(tile, image=fill(tile)))
        return self.options.unscale_result(result, scaling)

    def _select_weight(self, sample: Tile, noise: PackedNoise, layout: Layout) -> Array:
        """Return the weight that minimises SURE on an image or its `sample`, in user units."""
        backend, image, spacing = sample.backend, sample.image, layout.relative_spacing
        sigma = noise.compute_equivalent_sigma(image)
        scaler, grid_shape = WhiteNoiseNormaliser(sigma), layout.packed_shape[2:]

        def make_noise(indices: list[np.ndarray], white_noise: Array) -> Array:
            region = take_grid_indices(image, indices)
            if sample.indices:
                indices = [
                    outer[inner] for outer, inner in zip(sample.indices, indices, strict=True)
                ]
            local_noise = LocalNoise(noise, grid_shape, spacing, indices=indices)
            return scaler.forward(
                backend, local_noise.synthesise_noise(backend, region, white_noise)
            )

        scaled = scaler.forward(backend, image)
        weight = select_sure_weight(backend, scaled, spacing, self.options.isotropic, make_noise)
        return weight * sigma * self.options.min_spacing


class _MissingPixelError(Exception):
    """A tile has a missing pixel, and was read without the halo that filling it needs."""


def _require_complete(build_problem: ProblemBuilder, tile: Tile) -> Problem:
    if tile.has_missing:
        raise _MissingPixelError
    return build_problem(tile)
