"""A weighted mean of denoisers, with the weights that minimise SURE."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Self

import numpy as np

from tvarray.arrays import sample_run_indices, take_indices
from tvarray.backend import Array, Backend, convert_per_item
from tvarray.inputs import PackedSize
from tvarray.models.denoiser import Denoiser, RelativeSpacing
from tvarray.noise.model import PackedNoise
from tvarray.noise.sure import SureProbe
from tvarray.progress import ProgressCallback
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage

#: Pixels per item on which the members are evaluated, and the limit for large volumes.
SAMPLE_PIXELS, MAX_SAMPLE_PIXELS = 2**16, 2**18
#: Consecutive planes in each slab that is sampled from a volume.
SLAB_DEPTH = 16
#: Minimum relative MSE reduction (0.15 dB) for a member to be included for a stack.
MIN_MSE_REDUCTION = 0.035


@dataclass(frozen=True, eq=False)
class Blend(Denoiser):
    """A weighted mean of `members`.

    Attributes
    ----------
    drafts : a faster substitute for each member
    depth_axis : the grid axis that is the depth of the stack models, if there are any
    weights : (items, members), set by `fit`
    is_primary_only : (items,), whether the item uses only the first member
    """

    members: list[Denoiser]
    drafts: list[Denoiser]
    depth_axis: int | None = None
    weights: np.ndarray | None = None
    is_primary_only: np.ndarray | None = None

    @property
    def name(self) -> str:
        names = dict.fromkeys(member.name for member in self.members)
        return ("the best blend of " if len(names) > 1 else "") + ", ".join(names)

    @property
    def is_symmetric(self) -> bool:
        return all(member.is_symmetric for member in self.members)

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        halos = [member.compute_halo(spacing) for member in self.members]
        return list(map(max, zip(*halos, strict=True)))

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        if len(self.members) == 1:
            return self.members[0].estimate_peak_bytes(size)
        item_count, channel_count, *grid = size.shape
        fraction = min(1, self._count_sample_pixels(grid) / max(1, math.prod(grid)))
        probe_grid = [math.ceil(fraction ** (1 / len(grid)) * length) for length in grid]
        probe_size = size.with_shape(2 * item_count, channel_count, *probe_grid)
        return max(
            member.estimate_peak_bytes(input_size) + copy_count * input_size.nbytes
            for member in self.members
            for input_size, copy_count in ((size, 2), (probe_size, len(self.members)))
        )

    def fit(self, backend: Backend, image: Array, spacing: RelativeSpacing) -> Self:
        members = [member.fit(backend, image, spacing) for member in self.members]
        if len(members) == 1:
            return replace(self, members=members)
        probe = self._build_probe(image)
        noises = [member.predict_noise(backend, probe.images, spacing) for member in members]
        penalty = 0 if self.depth_axis is None else MIN_MSE_REDUCTION
        weights = probe.optimise_blend_weights(noises, penalty)
        if self.is_primary_only is not None:
            weights[self.is_primary_only] = np.arange(len(members)) == 0
        is_used = [bool(column.any()) for column in weights.T]
        triples = compress(zip(self.members, members, self.drafts, strict=True), is_used)
        drafts = [fitted if draft is member else draft for member, fitted, draft in triples]
        members = list(compress(members, is_used))
        return replace(self, members=members, drafts=drafts, weights=weights[:, is_used])

    def select_for_noise(self, noise: PackedNoise) -> Self:
        members = [member.select_for_noise(noise) for member in self.members]
        # Cross-channel noise in 2-D indicates a camera image. Its channels are correlated, and its
        # noise is too far from Gaussian for SURE to rank the members.
        is_camera = noise.has_cross_channel_noise & (noise.rank == 2)
        blend = replace(self, members=members, is_primary_only=is_camera)
        return blend.select_primary_model() if np.all(is_camera) else blend

    def select_primary_model(self) -> Self:
        return replace(self, members=self.members[:1], drafts=self.drafts[:1])

    def select_draft_model(self) -> Self:
        return replace(self, members=self.drafts)

    def predict_noise(
        self,
        backend: Backend,
        image: Array,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None = None,
    ) -> Array:
        return self._blend_noises(
            member.predict_noise(backend, image, spacing, progress) for member in self.members
        )

    def build_tile_stage(
        self,
        image: TiledImage,
        sample: Tile,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None,
    ) -> TileStage:
        stages = [m.build_tile_stage(image, sample, spacing, progress) for m in self.members]
        halo = np.max([stage.halo for stage in stages], axis=0).tolist()
        return TileStage(partial(self._blend_tile, stages), halo)

    def _blend_tile(self, stages: list[TileStage], tile: Tile) -> Array:
        return self._blend_noises(stage.function(tile) for stage in stages)

    def _blend_noises(self, noises: Iterator[Array]) -> Array:
        if self.weights is None or len(self.members) == 1:
            return next(noises)
        # np.resize repeats the weights for a SureProbe, which holds each item twice.
        return sum(
            convert_per_item(np.resize(weight, noise.shape[0]), noise) * noise
            for weight, noise in zip(self.weights.T, noises, strict=True)
        )

    def _count_sample_pixels(self, grid: Sequence[int]) -> int:
        if self.depth_axis is None:
            return SAMPLE_PIXELS if len(grid) == 2 else MAX_SAMPLE_PIXELS
        # The sample costs five network passes, so it grows only with the size of the volume.
        multiple = max(math.prod(grid) // (8 * SAMPLE_PIXELS), 1)
        return min(multiple * SAMPLE_PIXELS, MAX_SAMPLE_PIXELS)

    def _build_probe(self, image: Array) -> SureProbe:
        grid = image.shape[2:]
        pixel_count = self._count_sample_pixels(grid)
        if self.depth_axis is not None:
            # Thin slabs of wide planes have less boundary error than a cube.
            depth = grid[self.depth_axis]
            slab_pixels = min(SAMPLE_PIXELS, SLAB_DEPTH * math.prod(grid) // depth)
            slab_count = math.ceil(pixel_count / slab_pixels)
            if slab_count * SLAB_DEPTH < depth:
                indices = sample_run_indices(depth, slab_count, SLAB_DEPTH)
                image = take_indices(image, indices, 2 + self.depth_axis)
        return SureProbe.from_image(image, pixel_count)
