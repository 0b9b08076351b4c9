"""Dispatch of reads and writes to the module of a file's format."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tvarray.io import extensions
from tvarray.io.extensions import detect_format, split_extension, split_hdf5_path
from tvarray.io.picture import Picture
from tvarray.io.validation import SeriesSelector, UnsupportedFileError, require_free_memory
from tvarray.storage.atomic import open_atomic, require_writable
from tvarray.storage.lazy_array import LazyArray
from tvarray.storage.lazy_operations import split_into_slabs

#: In-memory copies of the output that each writer holds. Other writers work slab by slab.
WRITE_COPY_COUNTS = {"png": 3, "jpeg": 5, "nrrd": 3}


def read_image(path: Path, series: SeriesSelector = None) -> Picture:
    return open_image(path, series).load_values(path)


def open_image(path: Path, series: SeriesSelector = None) -> Picture:
    """Read the metadata of a file or a DICOM directory. The values are a `LazyArray`."""
    if not path.is_dir():  # Let a missing or unreadable file raise its own OSError.
        split_hdf5_path(path)[0].open("rb").close()
    format_name = detect_format(path)
    if not format_name and path.is_dir() and extensions.list_dicom_files(path):
        format_name = "dicom"
    if not format_name:
        raise UnsupportedFileError(
            f"{path} has no known format. Convert it to OME-TIFF, for example with Bio-Formats' "
            f"bfconvert, or use the extension of its format: {extensions.READABLE_EXTENSIONS}."
        )
    image = _open_with_reader(path, _import_format(format_name, path).read_image, path, series)
    return replace(image, path=path.absolute())


def open_dicom(paths: Sequence[Path], series: SeriesSelector) -> Picture:
    read_files = _import_format("dicom", paths[0]).read_files
    return _open_with_reader(paths[0].parent, read_files, paths, series)


def prepare_image(path: Path, image: Picture) -> Picture:
    """Convert `image` for the format of `path`, recording dropped metadata. Raise if impossible."""
    module = _import_writer(path)
    require_writable(split_hdf5_path(path)[0], allow_directory=detect_format(path) == "zarr_store")
    result: Picture = module.prepare_image(image, path)
    return result


def write_image(path: Path, image: Picture, overwrite: bool = True) -> Picture:
    """Write `image`, and return it as converted for the format."""
    module, original = _import_writer(path), image
    with np.errstate(over="ignore"):  # An overflow is rejected below.
        image = prepare_image(path, image)
    _require_float_range(path, original, image.values.dtype)
    if hasattr(module, "save_image"):
        module.save_image(path, image, overwrite)
    else:
        with open_atomic(path, overwrite=overwrite) as stream:
            module.write_image(stream, image, path)
    return image


def estimate_write_bytes(path: Path, image: Picture) -> int:
    """Return the bytes that writing allocates, excluding a few slabs."""
    if estimate_bytes := getattr(_import_writer(path), "estimate_write_bytes", None):
        return int(estimate_bytes(image, path))
    return WRITE_COPY_COUNTS.get(detect_format(path) or "", 0) * image.nbytes


def image_exists(path: Path) -> bool:
    """Return whether the file, or the HDF5 dataset, at `path` exists."""
    if split_hdf5_path(path)[1]:
        return bool(_import_format("hdf5", path).has_dataset(path))
    return path.exists()


def is_image_path(path: Path) -> bool:
    """Return whether `path`, which need not exist, has a known image format."""
    return detect_format(path) is not None


def list_images(directory: Path) -> list[Path]:
    """Return the sorted paths of the images in `directory`."""
    if not (paths := list(filter(is_image_path, extensions.list_visible_entries(directory)))):
        raise ValueError(f"{directory} contains no image files ({extensions.READABLE_EXTENSIONS}).")
    return paths


def _open_with_reader(path: Path, read: Callable[..., Picture], *args: Any) -> Picture:
    image: Picture = _call_reader(path, read, *args)
    values = image.values
    if values.dtype.kind not in "biufc" or min(values.shape, default=0) < 1:
        raise ValueError(
            f"{path} must contain a non-empty numeric array, got {values.dtype} {values.shape}."
        )
    require_free_memory(path, values.shape, image.read_bytes)
    guarded_read = partial(_call_reader, path, values.read)
    dtype = values.dtype.newbyteorder("=")
    if isinstance(mask := image.mask, LazyArray):
        mask = replace(mask, read=partial(_call_reader, path, mask.read))
    return replace(image, values=LazyArray(values.shape, dtype, guarded_read), mask=mask)


def _require_float_range(path: Path, image: Picture, dtype: np.dtype) -> None:
    """Raise if a finite value of `image` overflows the narrower float `dtype` of the format."""
    if image.values.dtype.kind not in "fc" or dtype.kind not in "fc":
        return
    if np.can_cast(image.values.dtype, dtype):
        return
    for key in split_into_slabs(image.shape):
        slab = image.values[key]
        with np.errstate(over="ignore"):
            overflowing = slab[np.isfinite(slab) & ~np.isfinite(slab.astype(dtype))]
        if overflowing.size:
            raise ValueError(
                f"{path} stores {dtype.name}, which cannot represent {overflowing[0]:g}. "
                "Write a .tif instead."
            )


def _call_reader(path: Path, read: Callable[..., Any], *args: Any) -> Any:
    try:
        return read(*args)
    except (ImportError, MemoryError, UnsupportedFileError):
        raise
    except Exception as error:  # Each library raises its own exception types for corrupt files.
        raise UnsupportedFileError(
            f"{path} is truncated, damaged or not in the format of its extension "
            f"({str(error) or type(error).__name__}). Check the extension, or export the file "
            "again."
        ) from error


def _import_writer(path: Path) -> ModuleType:
    format_name, extension = detect_format(path), split_extension(path)[1].lower()
    if format_name is None:
        raise ValueError(
            f"{path} has no known format. Use one of the extensions "
            f"{extensions.WRITABLE_EXTENSIONS}."
        )
    if alternative := extensions.OUTPUT_EXTENSIONS.get(
        ".dcm" if format_name == "dicom" else extension
    ):
        raise ValueError(f"{path} has a read-only format. Write a {alternative} instead.")
    return _import_format(format_name, path)


def _import_format(format_name: str, path: Path) -> ModuleType:
    try:
        return import_module(f"{__package__}.formats.{format_name}")
    except ModuleNotFoundError as error:
        extra = "dask" if format_name == "zarr_store" else "formats"
        raise UnsupportedFileError(
            f"{path} needs the package {error.name}. Install tvarray's '{extra}' extra, as in "
            f'pip install "tvarray[{extra}]".'
        ) from error
