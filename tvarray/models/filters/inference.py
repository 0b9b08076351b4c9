"""Inference in tiles that fit in memory. The halos make the result independent of the tiling."""

import math
from functools import partial
from itertools import product

from tvarray.arrays.boxes import Shape, add_halo, join_blocks, split_into_boxes, to_slices
from tvarray.backend import Array, Backend, get_namespace
from tvarray.inputs.memory import MIN_CHECKED_BYTES, PackedSize
from tvarray.models.filters.network import Network
from tvarray.models.filters.passes import NetworkFunction
from tvarray.progress import Progress, ProgressCallback
from tvarray.tiling.tile_shape import align_length, choose_tile_shape

#: Maximum working memory of a tile, per filter plane. At this size, halos add 10% to the time
#: for a large image and up to 50% for a large stack.
MAX_TILE_BYTES = 2**29


def predict_in_tiles(
    backend: Backend, network: Network, noisy: Array, progress: ProgressCallback | None = None
) -> Array:
    """Return the noise in `noisy`, of shape (items, colours, depth, height, width)."""
    xp, cells = get_namespace(noisy), network.cells
    item_count, colour_count, *grid = noisy.shape
    # The filters have zero mean, so subtracting an approximate mean only improves the precision.
    sample = noisy[..., *(slice(None, None, 1 + length // 32) for length in grid)]
    padded = cells.pad_stack(noisy - xp.mean(sample, axis=(2, 3, 4), keepdims=True), network.size)
    padded_shape = tuple(padded.shape[2:])
    size = PackedSize(tuple(noisy.shape), xp.finfo(noisy.dtype).bits // 8, backend)
    batch_size, tile_shape, _ = _plan_tiles(network, size)
    batches = split_into_boxes((item_count,), (batch_size,))
    tiles = list(product(batches, split_into_boxes(padded_shape, tile_shape)))
    blocks = {}
    for ((start, stop),), box in tiles:
        window = add_halo(box, _get_aligned_halo(network), padded_shape)
        slabs = backend.asarray(cells.split_cells(padded[start:stop, *to_slices(window)]))
        predict = partial(_predict_slabs, backend, network, stop - start)
        noise = backend.replayed((network, stop - start), predict, slabs)[0]
        noise = cells.merge_cells(noise, stop - start)
        blocks[(start, stop), (0, colour_count), *box] = noise[to_slices(box, window)]
        if progress:
            progress(Progress(len(blocks), len(tiles)))
    margins = zip(cells.get_margins(network.size), grid, strict=True)
    interior = tuple((margin, margin + length) for margin, length in margins)
    return join_blocks(blocks)[to_slices(interior)]


def estimate_inference_bytes(network: Network, size: PackedSize) -> int:
    """Return the peak of `predict_in_tiles`: a tile's state, and the padded input and result."""
    grid = network.cells.get_padded_shape(size.shape[2:], network.size)
    return _plan_tiles(network, size)[2] + 3 * size.with_shape(*size.shape[:2], *grid).nbytes


def _predict_slabs(backend: Backend, network: Network, count: int, slabs: Array) -> list[Array]:
    arrays = slabs, *network.arrays.values()
    return [backend.run_differentiable(NetworkFunction(network, count), arrays)]


def _get_aligned_halo(network: Network) -> list[int]:
    return list(map(align_length, network.halo))


def _plan_tiles(network: Network, size: PackedSize) -> tuple[int, Shape, int]:
    """Return the number of items in a tile, its shape, and its working memory in bytes."""
    backend, cells = size.backend, network.cells
    _, filter_count, channel_count, _, side = network.analysis.shape
    dual_planes = filter_count * (4 if network.momentum else 1)
    state_planes = dual_planes + 2 * network.gate_count + 3 * channel_count
    cell_pixels = math.prod(cells.steps)
    cell_bytes = size.itemsize * backend.layer_planes(state_planes, channel_count * side**2)
    pixel_bytes = cell_bytes / cell_pixels
    grid = cells.get_padded_shape(size.shape[2:], side)
    batch_size = max(1, min(size.shape[0], cell_pixels * backend.batch_pixels // math.prod(grid)))
    required_bytes = int(pixel_bytes * batch_size * math.prod(grid))
    if required_bytes < MIN_CHECKED_BYTES:
        return batch_size, grid, required_bytes
    budget = int(min(required_bytes + 1, MAX_TILE_BYTES * cells.planes, backend.free_memory() / 2))
    halo = _get_aligned_halo(network)
    tile_shape = choose_tile_shape(grid, halo, lambda shape: pixel_bytes * math.prod(shape), budget)
    return max(1, int(budget / (pixel_bytes * math.prod(grid)))), tile_shape, budget
