"""Denoising of an image without its repeats, in memory or in tiles."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tvarray.backend import Array, get_namespace
from tvarray.inputs import ValidatedInput
from tvarray.inputs.repeats import Repeats
from tvarray.noise.deduplication import remove_repeats, select_indices
from tvarray.tiling.tiled_image import Tile, TileStage

#: Returns the packed result for an input from which the given repeats have been removed.
DistinctDenoiser = Callable[[ValidatedInput, Repeats | None], Array]


def denoise_distinct_slices(
    validated: ValidatedInput, repeats: list[Repeats | None], denoise: DistinctDenoiser
) -> Array:
    """Return the packed result, given the `repeats` of each item."""

    def denoise_items(items: ValidatedInput, shared: Repeats | None) -> Array:
        if shared is None:
            return denoise(items, None)
        return shared.restore_repeats(denoise(remove_repeats(items, shared), shared))

    if len(set(repeats)) == 1:
        return denoise_items(validated, repeats[0])
    results, layout = [], validated.layout
    for index, item_repeats in zip(np.ndindex(layout.batch_shape), repeats, strict=True):
        indices = dict(zip(layout.batch_axes, np.array(index)[:, None], strict=True))
        results.append(denoise_items(select_indices(validated, indices), item_repeats))
    return get_namespace(results[0]).concat(results)


def build_repeating_stage(stored: TileStage, repeats: Repeats) -> TileStage:
    """Return the stage that restores `repeats` in the result of `TiledImage.store_stage`."""
    return TileStage(partial(_repeat_tile, stored, repeats), stored.halo)


def _repeat_tile(stored: TileStage, repeats: Repeats, tile: Tile) -> Array:
    pairs = zip(repeats.run_indices[1:], tile.indices, strict=True)
    grid_runs = [runs[indices] for runs, indices in pairs]
    window = tuple((int(runs[0]), int(runs[-1]) + 1) for runs in grid_runs)
    distinct = stored.function(replace(tile, window=window))
    return repeats.restore_repeats(distinct, [runs - runs[0] for runs in grid_runs])
