"""Arrays that exceed memory, stored in temporary files with one file per chunk.

No two processes write the same file: over NFS, their writes to a shared page would conflict.

A chunk file has one line of JSON with the dtype and shape, followed by the values. The .npy header
is not used because NumPy parses it with `ast`, which is not thread-safe before Python 3.11.8.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import numpy as np

from tvarray.arrays.boxes import Box, compute_intersection, get_box_shape, to_slices
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.atomic import open_atomic
from tvarray.storage.lazy_array import LazyArray


class ChunkStore:
    """Named arrays in `directory`, whose last axes are split at the indices in `chunk_starts`."""

    def __init__(self, directory: Path, chunk_starts: Sequence[Sequence[int]]) -> None:
        self.directory, self._chunk_starts = directory, chunk_starts

    def write_chunk(self, name: str, box: Box, values: np.ndarray) -> None:
        """Write the `values` of the chunk at `box`."""
        path = self._get_path(name, (start for start, _ in box))
        # A cluster may run a task twice, while another task reads the file.
        with open_atomic(path, durable=False) as stream:
            header = json.dumps([values.dtype.str, values.shape])
            stream.write(f"{header:127}\n".encode())  # The padding aligns the values.
            lazy.write_raw(stream, values)

    def read_box(self, name: str, box: Box) -> np.ndarray:
        """Return the values in `box`, which may span several chunks."""
        values: Any = None
        rank = len(box)
        for origin in product(*map(_select_starts, self._chunk_starts, box)):
            with self._get_path(name, origin).open("rb") as stream:
                dtype, shape = json.loads(stream.readline())
                chunk = np.memmap(stream, dtype, "r", stream.tell(), tuple(shape))
            if values is None:
                values = np.empty((*shape[:-rank], *get_box_shape(box)), dtype)
            chunk_box = tuple((i, i + n) for i, n in zip(origin, shape[-rank:], strict=True))
            overlap = compute_intersection(box, chunk_box)
            values[to_slices(overlap, box)] = chunk[to_slices(overlap, chunk_box)]
        return np.asarray(values)

    def remove_array(self, name: str) -> None:
        for path in self.directory.glob(f"{name}_*"):
            path.unlink()

    def _get_path(self, name: str, origin: Iterable[int]) -> Path:
        return self.directory / f"{name}_{'_'.join(map(str, origin))}"


def spill_input(values: LazyArray, slab_bytes: int, directory: Path) -> LazyArray:
    """Decode `values`, `slab_bytes` at a time, into a raw file that allows random access."""
    path, shape, dtype = directory / "input", values.shape, values.dtype
    with open_atomic(path, durable=False) as stream:
        for key in lazy.split_into_slabs(shape, max_values=slab_bytes // dtype.itemsize):
            lazy.write_raw(stream, values[key])
    return lazy.from_raw_file(path, 0, shape, dtype)


def spill_result(values: Any, directory: Path) -> LazyArray:
    """Compute the Dask array `values` into a `ChunkStore`."""
    chunk_starts = [list(accumulate(lengths[:-1], initial=0)) for lengths in values.chunks]
    result = _StoredResult(ChunkStore(directory, chunk_starts), values.shape, values.dtype)
    values.store(result, lock=False)
    return LazyArray(values.shape, values.dtype, result.read_region)


@dataclass(frozen=True, eq=False)
class _StoredResult:
    """Adapts a `ChunkStore` to the slice indexing of Dask and `LazyArray`."""

    store: ChunkStore
    shape: tuple[int, ...]
    dtype: np.dtype

    def __setitem__(self, key: lazy.SliceKey, values: np.ndarray) -> None:
        self.store.write_chunk("result", self._to_box(key), np.asarray(values, self.dtype))

    def read_region(self, key: lazy.SliceKey) -> np.ndarray:
        return self.store.read_box("result", self._to_box(key))

    def _to_box(self, key: lazy.SliceKey) -> Box:
        return tuple(span.indices(n)[:2] for span, n in zip(key, self.shape, strict=True))


def _select_starts(starts: Sequence[int], span: tuple[int, int]) -> Sequence[int]:
    """Return the starts of the chunks that `span` overlaps. An empty span selects one chunk."""
    first = bisect_right(starts, span[0]) - 1
    return starts[first : max(first + 1, bisect_left(starts, span[1]))]
