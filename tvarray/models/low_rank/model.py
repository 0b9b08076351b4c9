"""The low-rank model, which splits an image into blocks and joins their results."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self, cast

import numpy as np

from tvarray.arrays.boxes import Box, to_slices
from tvarray.arrays.windows import Windows, crossfade_blocks
from tvarray.backend import Array, Backend, get_namespace
from tvarray.inputs import PackedSize
from tvarray.models.base import Model
from tvarray.models.denoiser import Denoiser, RelativeSpacing
from tvarray.models.low_rank.blending import NoisePredictor, compute_network_correction
from tvarray.models.low_rank.factorisation import SpatialNetworks
from tvarray.models.low_rank.noise_scale import estimate_noise_scale
from tvarray.models.low_rank.series import SeriesLayout, predict_series_noise
from tvarray.noise.model import PackedNoise
from tvarray.noise.normaliser import NORMALISER_COPY_COUNT, estimate_normaliser_bytes
from tvarray.progress import Progress, ProgressCallback
from tvarray.storage.atomic import PathLike
from tvarray.tiling.blended_stage import store_blended_stage
from tvarray.tiling.tile_shape import TileMemoryError
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage

#: Longer blocks estimate spatial factors better, but follow a drifting scene less well.
MAX_BLOCK_LENGTH = 800
#: The maximum size of a block, and the side below which it is not reduced to fit in memory.
MAX_BLOCK_VALUES, MIN_BLOCK_SIDE = 2**24, 48
#: The minimum crossfade between blocks, in frames and in pixels.
TEMPORAL_OVERLAP, SPATIAL_OVERLAP = 32, 12
#: The length and the crossfade of the fallback's segments, in frames. It needs far more memory per
#: value than a factorisation does.
SEGMENT_LENGTH, SEGMENT_OVERLAP = 48, 8
#: The peak memory of a block in copies of it, and the number held while `fallback` runs.
BLOCK_COPY_COUNT, HELD_COPY_COUNT = 12, 8


@dataclass(frozen=True, eq=False, kw_only=True)
class LowRankModel(Model):
    """Factorises patches along time or along the channels, and denoises the factors.

    Attributes
    ----------
    networks : the denoisers of the spatial factors
    fallback : if given, it is blended in wherever its estimated error is lower
    is_noise_estimated : whether the model may correct sigma locally
    noise : the noise of each item, for which `fallback` is selected
    is_memory_limited : whether `fallback` runs on short segments of a time series
    """

    networks: SpatialNetworks = field(repr=False)
    fallback: Denoiser | None = field(default=None, repr=False)
    is_noise_estimated: bool = field(default=False, repr=False)
    noise: PackedNoise | None = field(default=None, repr=False)
    is_memory_limited: bool = field(default=False, repr=False)

    @property
    def name(self) -> str:
        if self.fallback is None:
            return super().name
        return f"{super().name} or, where it is better, {self._select_fallback(slice(None)).name}"

    @property
    def restores_temporal_mean(self) -> bool:
        return True

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {}

    def save(self, path: PathLike) -> None:
        raise ValueError(f'{path} was not written: this model has no file. Use model="low-rank".')

    def render_parameters(self) -> dict[str, np.ndarray]:
        return cast(Model, self.networks.plane).render_parameters()

    def check_layout(self, channels: int, spacing: RelativeSpacing) -> None:
        rank = sum(map(math.isfinite, spacing))
        if rank < 2 or (channels == 1 and rank == len(spacing)):
            raise ValueError(
                "The low-rank model takes a time_axis or a channel_axis, and at least two spatial "
                f"axes, got {rank} spatial axes, {channels} channels and "
                f"{len(spacing) - rank} time axes."
            )

    def select_for_noise(self, noise: PackedNoise) -> Self:
        return replace(self, noise=noise)

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        return [SPATIAL_OVERLAP if math.isfinite(step) else TEMPORAL_OVERLAP for step in spacing]

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        values = math.prod(size.shape[1:])
        fraction = min(1, MAX_BLOCK_VALUES / max(values, 1)) ** (1 / len(size.shape[2:]))
        block = size.with_shape(
            1, size.shape[1], *(math.ceil(fraction * n) for n in size.shape[2:])
        )
        is_split = fraction < 1 or size.shape[0] > 1 or size.shape[2] > MAX_BLOCK_LENGTH
        return self._estimate_block_bytes(block) + 3 * size.nbytes * is_split

    def predict_noise(
        self,
        backend: Backend,
        image: Array,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None = None,
    ) -> Array:
        layout = SeriesLayout.from_shape(image.shape, spacing)
        windows = _split_grid(image.shape, layout, MAX_BLOCK_VALUES)
        total, done = image.shape[0] * math.prod(len(w.starts) for w in windows), 0

        def predict_block(item: int, box: Box) -> Array:
            nonlocal done
            block = image[item : item + 1, *to_slices(box)]
            noise = self._predict_block(backend, block, spacing, layout, item)
            done += 1
            if progress:
                progress(Progress(done, total))
            return noise

        items = [
            crossfade_blocks(partial(predict_block, i), windows) for i in range(image.shape[0])
        ]
        return items[0] if len(items) == 1 else get_namespace(image).concat(items)

    def build_tile_stage(
        self,
        image: TiledImage,
        sample: Tile,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None,
    ) -> TileStage:
        size = image.validated.size
        shape = (1, *size.shape[1:])
        layout, max_values = SeriesLayout.from_shape(shape, spacing), MAX_BLOCK_VALUES
        model = replace(self, is_memory_limited=layout.is_time and image.task_bytes is not None)
        windows = _split_grid(shape, layout, max_values)
        while image.task_bytes is not None:
            block_shape = tuple(w.side for w in windows)
            required = image.estimate_task_bytes(block_shape, model._estimate_task_bytes)
            if required <= image.task_bytes:
                break
            max_values = shape[1] * math.prod(block_shape) - 1
            if (smaller := _split_grid(shape, layout, max_values)) == windows:
                raise TileMemoryError(required, image.task_bytes)
            windows = smaller
        return store_blended_stage(
            image, partial(model._predict_tile_block, spacing, layout), windows
        )

    def _estimate_block_bytes(self, size: PackedSize) -> int:
        planes = size.with_shape(max(1, math.prod(size.shape) // 2**14), 1, 2**7, 2**7)
        peak = BLOCK_COPY_COUNT * size.nbytes + self.networks.plane.estimate_peak_bytes(planes) // 2
        if self.fallback is None:
            return peak
        item_count, channel_count, length, *rest = size.shape
        segment = size.with_shape(
            item_count, channel_count, self._split_segments(length).side, *rest
        )
        return max(peak, HELD_COPY_COUNT * size.nbytes + self.fallback.estimate_peak_bytes(segment))

    def _estimate_task_bytes(self, size: PackedSize) -> int:
        block_bytes = self._estimate_block_bytes(size) + NORMALISER_COPY_COUNT * size.nbytes
        return max(block_bytes, estimate_normaliser_bytes(size))

    def _split_segments(self, length: int) -> Windows:
        max_length = SEGMENT_LENGTH if self.is_memory_limited else length
        return Windows.from_max_side(length, max_length, SEGMENT_OVERLAP)

    def _predict_tile_block(
        self, spacing: RelativeSpacing, layout: SeriesLayout, tile: Tile
    ) -> Array:
        return self._predict_block(tile.backend, tile.image, spacing, layout, item=0)

    def _predict_block(
        self,
        backend: Backend,
        block: Array,
        spacing: RelativeSpacing,
        layout: SeriesLayout,
        item: int,
    ) -> Array:
        xp = get_namespace(block)
        series = layout.to_series(
            block - xp.mean(block, axis=tuple(range(2, block.ndim)), keepdims=True)
        )
        scale = estimate_noise_scale(series) if self.is_noise_estimated else None
        series = series if scale is None else series / scale

        def predict_low_rank(values: Array) -> Array:
            return predict_series_noise(backend, self.networks, values, layout)[0]

        def pack_series(values: Array) -> Array:
            return backend.asarray(layout.to_packed(values, block.shape))

        def fit_network(values: Array) -> NoisePredictor:
            model = self._select_fallback([item]).fit(backend, pack_series(values), spacing)

            def predict_segment(values: Array, box: Box) -> Array:
                segment = pack_series(values[to_slices(box)])
                return layout.to_series(model.predict_noise(backend, segment, spacing))

            return lambda x: crossfade_blocks(
                partial(predict_segment, x), [self._split_segments(x.shape[4])]
            )

        noise, weights = predict_series_noise(backend, self.networks, series, layout)
        if self.fallback and xp.any(weights > 0):
            noise = noise + compute_network_correction(
                backend, series, noise, weights, predict_low_rank, fit_network, layout.has_sources
            )
        return pack_series(noise if scale is None else noise * scale)

    def _select_fallback(self, items: list[int] | slice) -> Denoiser:
        fallback = cast(Denoiser, self.fallback)
        if self.noise is None:
            return fallback
        return fallback.select_for_noise(
            self.noise.select_items(np.arange(len(self.noise.sigma))[items])
        )


def _split_grid(shape: tuple[int, ...], layout: SeriesLayout, max_values: float) -> list[Windows]:
    """Split the grid into blocks of at most `max_values`, in space before doing so in time."""
    is_time = [axis == 2 and axis not in layout.order[-4:-1] for axis in range(2, len(shape))]
    overlaps = [TEMPORAL_OVERLAP if flag else SPATIAL_OVERLAP for flag in is_time]
    sides = [MAX_BLOCK_LENGTH if flag else n for flag, n in zip(is_time, shape[2:], strict=True)]
    while True:
        windows = list(map(Windows.from_max_side, shape[2:], sides, overlaps))
        sides = [w.side for w in windows]
        reducible = [
            a for a, side in enumerate(sides) if side > max(MIN_BLOCK_SIDE, 3 * overlaps[a])
        ]
        if shape[1] * math.prod(sides) <= max_values or not reducible:
            return windows
        sides[max(reducible, key=lambda a: (not is_time[a], sides[a]))] -= 1
