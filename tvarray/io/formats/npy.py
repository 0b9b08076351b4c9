"""NumPy's .npy format, which has no metadata."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from tvarray.io.axes import infer_axes_from_shape
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import filter_metadata
from tvarray.io.validation import SeriesSelector, select_series
from tvarray.storage import lazy_operations as lazy


def read_image(path: Path, series: SeriesSelector) -> Picture:
    select_series(path, [""], series)
    mapped = np.lib.format.open_memmap(path, mode="r")
    step = 1 if mapped.flags.c_contiguous else -1  # A Fortran-order array is read as its transpose.
    shape = mapped.shape[::step]
    values = lazy.from_raw_file(path.resolve(), mapped.offset, shape, mapped.dtype)
    values = lazy.transpose_axes(values, range(mapped.ndim)[::step])
    return Picture(values, infer_axes_from_shape(mapped.shape))


def prepare_image(image: Picture, path: Path) -> Picture:
    return filter_metadata(image.apply_scale())


def write_image(stream: BinaryIO, image: Picture, path: Path) -> None:
    descr = np.lib.format.dtype_to_descr(image.values.dtype)
    header = {"descr": descr, "fortran_order": False, "shape": image.values.shape}
    np.lib.format.write_array_header_1_0(stream, header)
    lazy.write_raw(stream, image.values)
