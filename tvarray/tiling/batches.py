"""Dask chunks that hold complete items, and therefore need no halo."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from tvarray.backend import Array
from tvarray.inputs import ValidatedInput

#: Small items are grouped up to this many values, to amortise the overhead of a task.
MAX_BATCH_VALUES = 2**21


def split_by_items(validated: ValidatedInput, max_item_count: int) -> da.Array:
    """Return the image as a Dask array with at most `max_item_count` complete items per chunk."""
    source, layout = validated.image, validated.layout
    item_values = math.prod(layout.shape) // layout.packed_shape[0]
    max_bytes = min(max_item_count * item_values, MAX_BATCH_VALUES) * source.dtype.itemsize
    requested = tuple("auto" if axis in layout.batch_axes else -1 for axis in range(source.ndim))
    chunks = da.core.normalize_chunks(requested, source.shape, max_bytes, source.dtype)
    return _to_dask(source, chunks, validated.prototype[(slice(0),) * source.ndim])


def map_batches(
    function: Callable[[ValidatedInput], Array], validated: ValidatedInput, batches: da.Array
) -> da.Array:
    """Lazily apply `function` to each chunk of `batches`, with the same chunk of each map."""

    def align_chunks(values: Array) -> da.Array:
        pairs = zip(batches.chunks, values.shape, strict=True)
        return _to_dask(values, tuple(chunks if length > 1 else 1 for chunks, length in pairs))

    maps = validated.maps.transform_arrays(align_chunks).to_list()
    task = partial(_run_batch, function, validated.drop_arrays(), batches.npartitions == 1)
    name, meta = f"tvarray-{uuid.uuid4().hex}", validated.make_result_meta()
    return da.map_blocks(task, batches, *maps, name=name, meta=meta)


def _to_dask(source: Any, chunks: Any, meta: np.ndarray | None = None) -> da.Array:
    if isinstance(source, da.Array):
        return source.rechunk(chunks)
    options = {"fancy": False, "asarray": False, "inline_array": True}
    return da.from_array(source, chunks, name=False, meta=meta, **options)


def _run_batch(
    function: Callable[[ValidatedInput], Array],
    validated: ValidatedInput,
    is_only_chunk: bool,
    *arrays: Any,
    block_info: Any,
) -> Array:
    box = tuple((int(start), int(stop)) for start, stop in block_info[0]["array-location"])
    return function(validated.with_chunk(box, *arrays, is_only_chunk=is_only_chunk))
