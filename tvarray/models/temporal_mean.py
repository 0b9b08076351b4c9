"""Restoring the temporal mean of a denoised time series.

A model's bias, and that of the inverse variance-stabilising transform, recur in every frame. In the
mean of many frames they would exceed the noise. The mean residual is therefore added back, after
smoothing over a window that narrows as the series grows.
"""

import math
from functools import partial

import numpy as np

from tvarray.arrays import smooth_gaussian
from tvarray.arrays.boxes import Box, to_slices
from tvarray.backend import Array, Backend, convert_like, get_namespace, to_host
from tvarray.inputs import MemoryEstimator, PackedSize
from tvarray.tiling.scratch import ScratchStore
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage

#: The frame count times the Gaussian width of the window to the power of the spatial rank.
WINDOW_SIZE = 400


def restore_temporal_mean(backend: Backend, image: Array, result: Array) -> Array:
    """Correct `result`, a packed time series. The pixels that it left unchanged stay so."""
    correction = _compute_correction(backend, _sum_residual(image, result), image.shape[2])
    return _apply_correction(image, result, correction)


def build_temporal_mean_stage(
    image: TiledImage, stage: TileStage, estimate_bytes: MemoryEstimator
) -> tuple[TileStage, MemoryEstimator]:
    """Eagerly compute `stage`, and return a stage that applies `restore_temporal_mean` to it."""
    stored = image.store_stage(stage, estimate_bytes)
    length, *frame_shape = image.grid_shape
    tiled = image.choose_tiling(stored.halo, _estimate_correction_bytes)
    sums = np.zeros((2, 1, image.validated.size.shape[1], 1, *frame_shape))
    for box, tile_sums in tiled.compute_tiles(partial(_sum_tile_residual, stored), 0):
        sums[to_slices(box[1:])] += tile_sums
    scratch = ScratchStore(tuple(frame_shape), tuple(frame_shape))
    correction = _compute_correction(Backend(), sums, length)
    scratch.write_chunk("correction", tuple((0, n) for n in frame_shape), correction)
    function = partial(_correct_tile, stored, scratch)
    return TileStage(function, stored.halo), _estimate_correction_bytes


def _sum_residual(image: Array, result: Array) -> Array:
    """Return the sum of the nonzero residuals of each pixel, stacked on their count."""
    xp, residual = get_namespace(image), image - result
    is_changed = xp.abs(residual) > 0  # False for NaN.
    terms = xp.where(is_changed, residual, 0.0), xp.astype(is_changed, image.dtype)
    return xp.stack([xp.sum(term, axis=2, keepdims=True) for term in terms])


def _compute_correction(backend: Backend, sums: Array, length: int) -> Array:
    xp, rank = get_namespace(sums), sums.ndim - 4
    widths = [0, *[math.pow(WINDOW_SIZE / length, 1 / rank)] * rank]
    total, count = (smooth_gaussian(backend, backend.asarray(sums[i, ...]), widths) for i in (0, 1))
    # A pixel that is mostly missing has a noisier mean, so it is corrected less.
    return total / xp.clip(count, length / 2, None)


def _apply_correction(image: Array, result: Array, correction: Array) -> Array:
    return get_namespace(image).where(result == image, image, result + correction)


def _estimate_correction_bytes(size: PackedSize) -> int:
    return 7 * size.nbytes


def _sum_tile_residual(stored: TileStage, tile: Tile) -> tuple[Box, np.ndarray]:
    key = tile.box_slices
    return tile.box, to_host(_sum_residual(tile.image[key], stored.function(tile)[key]))


def _correct_tile(stored: TileStage, scratch: ScratchStore, tile: Tile) -> Array:
    correction = convert_like(scratch.read_box("correction", tile.window[1:]), tile.image)
    return _apply_correction(tile.image, stored.function(tile), correction)
