"""Opening of an HDF5 file for writing, such that a full disk raises `OSError`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py


@contextmanager
def open_unbuffered(path: str, is_update: bool) -> Iterator[Any]:
    """Yield the existing file at `path` if `is_update`, and otherwise a new one.

    The chunk cache and the sieve buffer are disabled: HDF5 flushes them when it closes a dataset,
    and the process crashes if that write fails.
    """
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_cache(0, 1, 0, 1.0)
    access.set_sieve_buf_size(0)
    access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
    try:
        if is_update:
            file_id = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDWR, fapl=access)
        else:
            creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
            creation.set_obj_track_times(False)
            file_id = h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_TRUNC, creation, access)
        with h5py.File(file_id) as file:
            yield file
    except RuntimeError as error:  # A failed close has its errno only in the message.
        if match := re.search(r"errno = (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise
