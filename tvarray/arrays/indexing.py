"""Index selection and sampling along the axes of a packed array."""

from collections.abc import Sequence

import numpy as np

from tvarray.backend import Array, convert_like, get_namespace


def take_indices(array: Array, indices: np.ndarray, axis: int) -> Array:
    """Return the entries at `indices`, a host array, along `axis`."""
    xp = get_namespace(array)
    return xp.take(array, convert_like(indices, array, xp.int32), axis=axis)


def take_grid_indices(packed: Array, grid_indices: Sequence[np.ndarray]) -> Array:
    """Return the entries at distinct, ascending indices along each grid axis."""
    for axis, indices in enumerate(grid_indices, start=2):
        if len(indices) < packed.shape[axis]:
            packed = take_indices(packed, indices, axis)
    return packed


def merge_groups(batches: Sequence[Array], groups: Sequence[np.ndarray]) -> Array:
    """Concatenate `batches` in item order. ``batches[i]`` holds the items ``groups[i]``."""
    merged = batches[0] if len(batches) == 1 else get_namespace(batches[0]).concat(list(batches))
    order = np.argsort(np.concatenate(groups))
    return merged if (np.diff(order) > 0).all() else take_indices(merged, order, 0)


def limit_sample_counts(available: list[int], max_total: int) -> list[int]:
    """Reduce the largest per-axis counts until their product is at most `max_total`."""
    counts = list(available)
    for position, axis in enumerate(np.argsort(available).tolist()):
        equal_count = int(max_total ** (1 / (len(counts) - position)) + 1e-6)
        counts[axis] = max(1, min(available[axis], equal_count))
        max_total //= counts[axis]
    return counts


def sample_run_indices(length: int, run_count: int, run_length: int) -> np.ndarray:
    """Return the indices of evenly spaced contiguous runs in an axis of `length`.

    Runs that are longer than the axis are mirrored at its end.
    """
    last_start = max(length - run_length, 0)
    starts = np.linspace(0, last_start, run_count) if run_count > 1 else np.array([last_start / 2])
    indices = starts.round().astype(int)[:, None] + np.arange(run_length)
    return mirror_indices(indices.ravel(), length)


def mirror_indices(indices: np.ndarray, length: int) -> np.ndarray:
    """Map `indices` into ``range(length)``, as `numpy.pad` does in "symmetric" mode."""
    wrapped = indices % (2 * length)
    return np.asarray(np.minimum(wrapped, 2 * length - 1 - wrapped))
