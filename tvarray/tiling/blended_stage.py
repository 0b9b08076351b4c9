"""A stage whose blocks are crossfaded, for results that depend on the whole of a block."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from tvarray.arrays.boxes import Box, compute_intersection, get_box_shape
from tvarray.arrays.windows import Windows, crossfade_blocks
from tvarray.backend import Array, convert_like, to_host
from tvarray.tiling.scratch import ScratchStore
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage


def store_blended_stage(
    image: TiledImage, function: Callable[[Tile], Array], windows: Sequence[Windows]
) -> TileStage:
    """Eagerly compute `function` on the overlapping blocks, and return a stage that reads them."""
    boxes = list(product(*(axis_windows.spans for axis_windows in windows)))
    block_shape = get_box_shape(boxes[0])
    scratch = ScratchStore(block_shape, block_shape)  # Each block is an array with one chunk.
    image.compute_windows(partial(_write_block, scratch, function), {box: box for box in boxes})
    return TileStage(partial(_read_blocks, scratch, windows), [0] * len(windows))


def _write_block(scratch: ScratchStore, function: Callable[[Tile], Array], tile: Tile) -> None:
    scratch.write_chunk(
        _get_name(tile.box), _shift_box(tile.box, tile.box), to_host(function(tile))
    )


def _read_blocks(scratch: ScratchStore, windows: Sequence[Windows], tile: Tile) -> Array:
    def read_block(box: Box) -> Array:
        overlap = _shift_box(compute_intersection(box, tile.window), box)
        return convert_like(scratch.read_box(_get_name(box), overlap), tile.image)

    return crossfade_blocks(read_block, windows, tile.window)


def _get_name(box: Box) -> str:
    return "-".join(str(start) for start, _ in box)


def _shift_box(box: Box, within: Box) -> Box:
    return tuple(
        (start - origin, stop - origin)
        for (start, stop), (origin, _) in zip(box, within, strict=True)
    )
