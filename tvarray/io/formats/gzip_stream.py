"""Raw arrays in gzip files."""

import gzip
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tvarray.storage import lazy_operations as lazy


def has_gzip_extension(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def open_output(stream: BinaryIO, path: Path) -> AbstractContextManager[Any]:
    """Return `stream`, or a compressor that writes to it if `path` ends in .gz."""
    if has_gzip_extension(path):
        return gzip.GzipFile("", "wb", 1, stream, mtime=0)
    return nullcontext(stream)


def read_array(path: Path, offset: int, nbytes: int, dtype: np.dtype) -> np.ndarray:
    """Return `nbytes` at `offset` as a flat array. The rest is decompressed to verify the CRC."""
    values = np.empty(nbytes, np.uint8)
    with gzip.open(path) as stream:
        stream.seek(offset)
        for key in lazy.split_into_slabs(values.shape):
            if stream.readinto(values[key].data) < values[key].size:
                raise ValueError("the data is shorter than the header declares")
        while stream.read(lazy.SLAB_VALUES):
            pass
    return values.view(dtype)
