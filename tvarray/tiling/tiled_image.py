"""One item of a large array, split into tiles that Dask tasks read with a halo.

Dask is optional and slow to import, so it is imported inside the functions that use it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from array_api_compat import is_dask_array

from tvarray.arrays import take_indices
from tvarray.arrays.boxes import (
    Box,
    Shape,
    add_halo,
    get_box_shape,
    join_blocks,
    split_into_boxes,
    to_slices,
)
from tvarray.backend import Array, Backend, convert_like, get_namespace, to_host
from tvarray.inputs import (
    Layout,
    MaskedImage,
    MemoryEstimator,
    ParameterMaps,
    ValidatedInput,
    is_spatially_varying,
)
from tvarray.storage.lazy_array import LazyArray
from tvarray.tiling.sampling import choose_sample_indices, count_varying, get_block_shape
from tvarray.tiling.scratch import ScratchStore
from tvarray.tiling.tile_shape import align_length, choose_tile_shape

#: A sample with fewer varying pixels lies in a missing or constant region.
MIN_VARYING_COUNT = 2**10
#: Kernels are fastest on rows that fill their SIMD vectors.
ROW_MULTIPLE = 16


@dataclass(frozen=True)
class Tile:
    """The input of one task: the packed `image` and `maps` in `window`, which is `box` plus a halo.

    `indices` holds, for each grid axis, the indices of the tile's entries in the full grid.
    `masked` is the image as it was read, before any transform.
    """

    backend: Backend
    image: Array
    maps: ParameterMaps = field(default_factory=ParameterMaps)
    window: Box = ()
    box: Box = ()
    indices: tuple[np.ndarray, ...] = ()
    masked: MaskedImage | None = None

    @property
    def has_missing(self) -> bool:
        return self.masked is not None and self.masked.has_missing

    @property
    def box_slices(self) -> tuple[Any, ...]:
        return to_slices(self.box, self.window)


class TileStage(NamedTuple):
    """A function of a tile. Its result is valid inside the box if the window includes `halo`."""

    function: Callable[[Tile], Array]
    halo: Sequence[int]


@dataclass(frozen=True)
class TiledImage:
    """The item at `item_index` in the batch of `validated`.

    Attributes
    ----------
    task_bytes : the memory limit per task, or None to use the chunks of a Dask array as tiles
    scheduler : the Dask scheduler for eager computations, by default the current one
    tile_shape : set by `choose_tiling`
    transform : a stage that is applied to each tile when it is read
    sample : set by `with_sample`
    """

    validated: ValidatedInput
    item_index: tuple[int, ...]
    task_bytes: float | None = None
    scheduler: str | None = None
    tile_shape: Shape = ()
    transform: TileStage | None = None
    sample: Tile | None = None

    @classmethod
    def iterate_items(cls, validated: ValidatedInput, **fields: Any) -> Iterator[Self]:
        item_indices = np.ndindex(validated.layout.batch_shape)
        return (cls(validated, item_index, **fields) for item_index in item_indices)

    @property
    def grid_shape(self) -> Shape:
        return self.validated.layout.packed_shape[2:]

    def choose_tiling(self, halo: Sequence[int], estimate_bytes: MemoryEstimator) -> Self:
        """Return a copy whose `tile_shape` suits a computation with this halo and memory use."""
        if self.task_bytes is None:
            chunk_shape, axes = self.validated.image.chunksize, self.validated.layout.grid_axes
            return replace(self, tile_shape=tuple(align_length(chunk_shape[axis]) for axis in axes))
        estimate_task_bytes = partial(self.estimate_task_bytes, estimate_bytes=estimate_bytes)
        tile_shape = choose_tile_shape(self.grid_shape, halo, estimate_task_bytes, self.task_bytes)
        return replace(self, tile_shape=tile_shape)

    def estimate_task_bytes(self, window_shape: Shape, estimate_bytes: MemoryEstimator) -> int:
        """Return the peak memory of a task that reads a window, and the halo of `transform`."""
        size, window = self.validated.size, tuple((0, length) for length in window_shape)
        read_box = add_halo(window, self._get_transform_halo(side_count=2), self.grid_shape)
        read_size = size.with_shape(1, size.shape[1], *get_box_shape(read_box))
        return estimate_bytes(read_size) + read_size.nbytes  # The unpacked copy is held too.

    def with_sample(self) -> Self:
        """Read the sample. In each tile of the copy, the sentinels that it implies are missing."""
        sample, validated = self.read_sample(), self.validated
        is_partial = sample.image.shape[2:] != self.grid_shape
        if is_partial and count_varying(sample.image) < MIN_VARYING_COUNT:
            sample = self._read_varying_sample(sample)
        if (masked := sample.masked) and masked.sentinels and masked.extremes is not None:
            sentinels = masked.sentinels.extend_beyond_sample(*masked.extremes[:, 0].tolist())
            validated = validated.with_sentinel_rule(sentinels=sentinels)
        return replace(self, validated=validated, sample=sample)

    def read_sample(self) -> Tile:
        """Read a mosaic of a few evenly spaced blocks of the image and its maps."""
        if self.sample and not self.transform:
            return self.sample
        indices = self.sample.indices if self.sample else choose_sample_indices(self.grid_shape)
        return self.read_indices(indices)

    def read_indices(self, grid_indices: Sequence[np.ndarray]) -> Tile:
        """Read the image and its maps at the given indices along each grid axis."""
        unique_indices = [np.unique(indices) for indices in grid_indices]
        windows = {box: box for box in product(*map(_find_spans, unique_indices))}

        def assemble_blocks(blocks: Sequence[Array]) -> Array:
            joined = join_blocks(dict(zip(windows, blocks, strict=True)))
            pairs = zip(grid_indices, unique_indices, strict=True)
            for axis, (requested, unique) in enumerate(pairs, start=2):
                if not np.array_equal(requested, unique):
                    joined = take_indices(joined, np.searchsorted(unique, requested), axis)
            return joined

        image_blocks, *map_blocks = zip(*self.compute_windows(_list_arrays, windows), strict=True)
        maps = replace(self.validated.maps, mask=None).with_values(
            assemble_blocks(blocks) if is_spatially_varying(blocks[0]) else blocks[0]
            for blocks in map_blocks
        )
        validated, image = self.validated, assemble_blocks(image_blocks)
        rule, is_complex = validated.sentinel_rule, validated.layout.is_complex
        masked = MaskedImage.from_packed(validated.backend, image, None, rule, is_complex)
        indices = tuple(grid_indices)
        return Tile(validated.backend, masked.values, maps, indices=indices, masked=masked)

    def compute_tiles(self, function: Callable[[Tile], Any], halo: int) -> Sequence[Any]:
        """Eagerly compute `function` on every tile, with at least this `halo`."""
        windows = self._build_windows([halo] * len(self.grid_shape))
        extended = {box: self._extend_rows(window) for box, window in windows.items()}
        return self.compute_windows(function, extended)

    def store_stage(self, stage: TileStage, estimate_bytes: MemoryEstimator) -> TileStage:
        """Eagerly compute `stage` into scratch files, and return a stage that reads them."""
        image = self.choose_tiling(stage.halo, estimate_bytes)
        scratch = ScratchStore(image.grid_shape, image.tile_shape)
        write_tile = partial(_write_tile, scratch, stage.function)
        image.compute_windows(write_tile, image._build_windows(stage.halo))
        return TileStage(partial(_read_tile, scratch), [0] * len(self.grid_shape))

    def build_dask_blocks(
        self, stage: TileStage, estimate_bytes: MemoryEstimator
    ) -> dict[Box, Any]:
        """Return each tile of `stage` as a Dask array, keyed by its box in the user's layout."""
        import dask.array as da

        meta, blocks = self.validated.make_result_meta(), {}
        windows = self.choose_tiling(stage.halo, estimate_bytes)._build_windows(stage.halo)
        for box, window in windows.items():
            input_box = self._to_input_box(box)
            layout = self.validated.layout.with_shape(get_box_shape(input_box))
            function = partial(_compute_block, stage.function, layout, meta)
            task = self._build_task(function, box, window)
            blocks[input_box] = da.from_delayed(task, layout.shape, meta=meta)
        return blocks

    def _read_varying_sample(self, sample: Tile) -> Tile:
        """Scan the image, and move one block of `sample` to where most pixels vary."""
        blocks = split_into_boxes(self.grid_shape, get_block_shape(self.grid_shape))
        windows = {box: box for box in blocks}
        counts = self.compute_windows(_count_varying_in_tile, windows)
        if max(counts) <= count_varying(sample.image):
            return sample
        best_block = list(windows)[int(np.argmax(counts))]
        return self.read_indices(choose_sample_indices(self.grid_shape, best_block))

    def _build_windows(self, halo: Sequence[int]) -> dict[Box, Box]:
        boxes = split_into_boxes(self.grid_shape, self.tile_shape)
        return {box: add_halo(box, halo, self.grid_shape) for box in boxes}

    def _extend_rows(self, window: Box) -> Box:
        """Extend the last axis of `window` to a multiple of ROW_MULTIPLE, within the grid."""
        start, stop = window[-1]
        length = stop - start + (start - stop) % ROW_MULTIPLE
        stop = min(start + length, self.grid_shape[-1])
        return *window[:-1], (max(stop - length, 0), stop)

    def _to_input_box(self, box: Box) -> Box:
        """Convert a box of the grid to a box over all of the user's axes."""
        layout = self.validated.layout
        item_spans = [(index, index + 1) for index in self.item_index]
        spans = dict(zip(layout.batch_axes + layout.grid_axes, (*item_spans, *box), strict=True))
        return tuple(spans.get(axis, (0, length)) for axis, length in enumerate(layout.shape))

    def compute_windows(
        self, function: Callable[[Tile], Any], windows: dict[Box, Box]
    ) -> list[Any]:
        """Eagerly compute `function` on the tile of each box and its window."""
        from dask.base import compute

        tasks = (self._build_task(function, box, window) for box, window in windows.items())
        return list(compute(*tasks, scheduler=self.scheduler))

    def _build_task(self, function: Callable[[Tile], Any], box: Box, window: Box) -> Any:
        from dask.delayed import delayed

        input_box = self._to_input_box(self._get_read_box(window))

        def slice_source(source: Array) -> Any:
            pairs = zip(input_box, source.shape, strict=True)
            key = tuple(slice(*span) if length > 1 else slice(None) for span, length in pairs)
            if is_dask_array(source):
                return source[key].rechunk(-1).to_delayed().item()
            if isinstance(source, LazyArray):  # One read per task, so tasks stay independent.
                return delayed(source.__getitem__, pure=False)(key)
            return source[key]

        validated = self.validated.drop_arrays()
        if validated.sentinel_rule.sentinels is None:  # Tiles would detect different sentinels.
            validated = validated.with_sentinel_rule(is_enabled=False)
        template = replace(self, validated=validated, sample=None)
        task = delayed(partial(template._run_task, function, box, window), pure=False)
        maps = self.validated.maps.transform_arrays(slice_source).to_list()
        return task(slice_source(self.validated.image), *maps)

    def _run_task(
        self, function: Callable[[Tile], Any], box: Box, window: Box, *arrays: Any
    ) -> Any:
        read_box = self._get_read_box(window)
        chunk = self.validated.with_chunk(self._to_input_box(read_box), *arrays)
        backend, indices = chunk.backend, _to_indices(read_box)
        with backend.scope(chunk.image):
            masked = chunk.pack_masked_image()
            tile = Tile(backend, masked.values, chunk.pack_maps(), read_box, box, indices, masked)
            if self.transform:
                key = to_slices(window, read_box)
                image = backend.asarray(self.transform.function(tile)[key])
                maps = tile.maps.transform_arrays(
                    lambda x: x[key] if is_spatially_varying(x) else x
                )
                indices, masked = _to_indices(window), masked.crop_region(key)
                tile = Tile(backend, image, maps, window, box, indices, masked)
            return function(tile)

    def _get_read_box(self, window: Box) -> Box:
        return add_halo(window, self._get_transform_halo(), self.grid_shape)

    def _get_transform_halo(self, side_count: int = 1) -> list[int]:
        halo = self.transform.halo if self.transform else [0] * len(self.grid_shape)
        return [side_count * width for width in halo]


def _to_indices(box: Box) -> tuple[np.ndarray, ...]:
    return tuple(np.arange(*span) for span in box)


def _find_spans(indices: np.ndarray) -> list[tuple[int, int]]:
    """Return ``(start, stop)`` for each contiguous run of ascending `indices`."""
    runs = np.split(indices, 1 + np.flatnonzero(np.diff(indices) > 1))
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


def _count_varying_in_tile(tile: Tile) -> int:
    return count_varying(tile.image)


def _list_arrays(tile: Tile) -> list[Array]:
    return [tile.image, *tile.maps.to_list()]


def _write_tile(scratch: ScratchStore, function: Callable[[Tile], Array], tile: Tile) -> None:
    scratch.write_chunk("stage", tile.box, to_host(function(tile)[tile.box_slices]))


def _read_tile(scratch: ScratchStore, tile: Tile) -> Array:
    return convert_like(scratch.read_box("stage", tile.window), tile.image)


def _compute_block(
    function: Callable[[Tile], Array], layout: Layout, meta: Array, tile: Tile
) -> Array:
    result = tile.masked.restore_missing(function(tile)) if tile.masked else function(tile)
    block = layout.unpack_image(result[tile.box_slices])
    return (to_host(block) if get_namespace(meta) is np else block).astype(meta.dtype, copy=False)
