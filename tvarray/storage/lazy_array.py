"""File-backed arrays, of which any process can read a region."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MAX_SLAB_VALUES = 2**22


@dataclass(frozen=True)
class LazyArray:
    """An array whose regions are returned by the picklable function `read`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[tuple[slice, ...]], np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return self.read(key).astype(self.dtype, copy=False)

    def read_all(self) -> np.ndarray:
        return self[(slice(None),) * self.ndim]


@dataclass(frozen=True)
class RawFileReader:
    """Reads regions of a row-major array that starts at byte `offset` of a file.

    The file is remapped for each slab, because mapped pages count as resident memory.
    """

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, key: tuple[slice, ...]) -> np.ndarray:
        values = np.empty_like(self._map_file()[key], subok=False)
        for file_key, output_rows in self._iterate_slabs(key):
            values[output_rows] = self._map_file()[file_key]
        return values

    def _iterate_slabs(self, key: tuple[slice, ...]) -> Iterator[tuple[tuple[slice, ...], slice]]:
        start, stop, _ = key[0].indices(self.shape[0])
        row_count = max(1, MAX_SLAB_VALUES // math.prod(self.shape[1:]))
        for row in range(start, stop, row_count):
            end = min(row + row_count, stop)
            yield (slice(row, end), *key[1:]), slice(row - start, end - start)

    def _map_file(self) -> np.memmap:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
