"""Patches for the noise estimator, from images with missing pixels."""

from functools import cache

import numpy as np

from tvarray.arrays import take_grid_indices
from tvarray.arrays.missing_values import compute_nanmean, fill_nan_boundary
from tvarray.backend import Array, convert_like, convert_per_item, get_namespace, to_host
from tvarray.noise.estimator.sampling import BLOCK, PATCH, PatchSampler

#: Minimum number of 2×2 squares of valid pixels, per valid pixel. With fewer, interpolating the
#: missing pixels would make the noise appear correlated.
MIN_SQUARE_FRACTION = 0.2
#: Blocks that a missing region cuts are dropped, unless a smaller fraction of the pixels remains.
MIN_KEPT_FRACTION = 0.3


def replace_nan(patches: Array) -> tuple[Array, np.ndarray]:
    """Interpolate isolated NaN, and make each block that overlaps a wider region constant.

    The network ignores constant blocks, but would take a partly constant one for weaker noise.
    Also return the fraction of non-constant pixels that are not interpolated, and so have noise.
    """
    xp, axes = get_namespace(patches), tuple(range(1, patches.ndim))
    if not xp.any(xp.isnan(patches)):
        return patches, np.ones(patches.shape[0])
    patches = compact_sparse_patches(patches)
    is_known, mean = ~xp.isnan(patches), convert_per_item(compute_nanmean(patches), patches)
    patches, boundary = fill_nan_boundary(patches, (3, 4))
    blocks = xp.reshape(xp.isnan(patches), (-1, BLOCK, PATCH // BLOCK, BLOCK))
    is_cut = xp.broadcast_to(xp.any(blocks, axis=(1, 3), keepdims=True), blocks.shape)
    is_cut = xp.reshape(is_cut, patches.shape)

    def count_pixels(mask: Array) -> np.ndarray:
        return to_host(xp.count_nonzero(mask, axis=axes))

    can_drop = count_pixels(is_known & ~is_cut) > MIN_KEPT_FRACTION * count_pixels(is_known)
    is_constant = xp.isnan(patches) | (is_cut & (convert_per_item(can_drop, patches) > 0))
    known, filled = (count_pixels(mask & ~is_constant) for mask in (is_known, boundary))
    return xp.where(is_constant, mean, patches), (known + 1) / (known + filled + 1)


def has_missing_item(sample: Array) -> bool:
    return bool(_find_missing_items(sample).any())


def _find_missing_items(sample: Array) -> np.ndarray:
    xp = get_namespace(sample)
    return to_host(xp.all(xp.isnan(sample), axis=tuple(range(1, sample.ndim))))


def resample_missing_items(sample: Array, packed: Array, sampler: PatchSampler) -> Array:
    """Sample again, within its valid pixels' bounding box, each item whose `sample` is all NaN.

    `packed` has the items of `sample`, on any grid. Return `sample` itself if no item changes.
    """
    xp, items = get_namespace(sample), {}
    is_missing = _find_missing_items(sample)
    for index in np.flatnonzero(is_missing).tolist():
        item = packed[index : index + 1, ...]
        if (is_valid := to_host(xp.any(~xp.isnan(item), axis=(0, 1)))).any():
            indices = [_move_runs(is_valid, axis, sampler) for axis in range(is_valid.ndim)]
            items[index] = take_grid_indices(item, indices)
    if not items:
        return sample
    return xp.concat([items.get(i, sample[i : i + 1, ...]) for i in range(len(is_missing))])


def compact_sparse_patches(patches: Array) -> Array:
    """Close up the valid pixels of each image that has few adjacent ones.

    `patches` is (images, planes, patches, rows, columns), with NaN at missing pixels. The valid
    pixels are read along a Hilbert curve, which keeps neighbours together, and each patch is
    rewritten along that curve from the pixels nearest to its own. White noise stays white.
    """
    host = to_host(patches)
    is_sparse = _find_sparse_images(~np.isnan(host[:, 0]))
    if not is_sparse.any():
        return patches
    ranks, compacted = _build_hilbert_ranks(PATCH), host.copy()
    for image in np.flatnonzero(is_sparse):
        for plane in compacted[image]:
            ordered = plane.reshape(len(plane), -1)[:, ranks.ravel().argsort()]
            is_valid = ~np.isnan(ordered)
            values, counts = ordered[is_valid], is_valid.sum(axis=1)
            if values.size:
                starts = counts.cumsum() - (counts + ranks.size) // 2
                starts = starts.clip(0, max(values.size - ranks.size, 0))
                plane[...] = values[(starts[:, None, None] + ranks) % values.size]
    return convert_like(compacted, patches)


def _move_runs(is_valid: np.ndarray, axis: int, sampler: PatchSampler) -> np.ndarray:
    """Return as many indices along `axis` as `sampler` has, in runs that start at valid pixels."""
    other_axes = tuple(other for other in range(is_valid.ndim) if other != axis)
    occupied, count = np.flatnonzero(is_valid.any(axis=other_axes)), len(sampler.indices[axis])
    run_length = PATCH if axis in sampler.plane_axes else 2 if axis == sampler.depth_axis else 1
    last_start = max(len(occupied) - run_length, 0)
    starts = np.linspace(0, last_start, -(-count // run_length)).astype(int)
    runs = starts[:, None] + np.arange(run_length)
    return np.asarray(occupied[runs.ravel()[:count] % len(occupied)])


def _find_sparse_images(is_valid: np.ndarray) -> np.ndarray:
    """`is_valid` is (images, patches, rows, columns)."""
    squares = is_valid[..., 1:, :] & is_valid[..., :-1, :]
    squares = squares[..., 1:] & squares[..., :-1]
    axes = (1, 2, 3)
    return np.asarray(squares.mean(axis=axes) < MIN_SQUARE_FRACTION * is_valid.mean(axis=axes))


@cache
def _build_hilbert_ranks(side: int) -> np.ndarray:
    """Return the position of each pixel on the Hilbert curve. `side` is a power of 2."""
    ranks = np.zeros((1, 1), int)
    while len(ranks) < side:
        size = ranks.size
        top = [ranks.T, ranks[::-1, ::-1].T + 3 * size]
        ranks = np.block([top, [ranks + size, ranks + 2 * size]])
    return ranks
