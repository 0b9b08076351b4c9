"""Selection and reading of an HDF5 dataset."""

import math
import posixpath
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from tvarray.io import history
from tvarray.io.extensions import split_hdf5_path
from tvarray.io.formats import bigdataviewer, cf_attributes, hdf5_links, nexus
from tvarray.io.formats.hdf5_axes import read_axis_fields
from tvarray.io.formats.hdf5_links import DatasetEntry, DatasetPath
from tvarray.io.picture import Picture
from tvarray.io.validation import SeriesSelector, UnsupportedFileError, format_names, select_series
from tvarray.storage.lazy_array import LazyArray
from tvarray.storage.lazy_operations import SliceKey


class NativeMetadata(NamedTuple):
    """The source dataset's location, attributes and `create_dataset` options."""

    file: Path
    name: str
    attributes: dict[str, Any]
    options: dict[str, Any]
    other_names: list[str]
    #: The attributes that contain references, which are valid only in `file`.
    reference_keys: list[str]
    #: The datasets that store the values and the mask.
    dependencies: set[DatasetPath]
    mask_names: list[str]


def read_image(path: Path, series: SeriesSelector) -> Picture:
    path, name = split_hdf5_path(path)
    resolved_path = path.resolve()
    with h5py.File(resolved_path) as file:
        datasets = hdf5_links.list_datasets(file)
        name = name or _select_dataset_name(path, file, datasets, series)
        if (dataset := hdf5_links.open_dataset(file, name)) is None:
            raise UnsupportedFileError(
                f"{path} has no dataset {name}. Choose one of "
                f"{format_names(list_image_names(datasets))}."
            )
        dependencies = hdf5_links.validate_storage(dataset)
        attributes, reference_keys = read_attributes(dataset)
        record = history.decode_record(attributes.pop(history.KEY, None))
        attributes, dtype = cf_attributes.decode_attributes(
            attributes, bigdataviewer.get_value_dtype(file, name)
        )
        mask_names = _select_mask_names(path, name, dataset.shape, datasets)
        masks = [hdf5_links.find_unmapped_pixels(dataset)]
        for mask_name in mask_names:
            mask_dataset = hdf5_links.open_dataset(file, mask_name)
            dependencies |= hdf5_links.validate_storage(mask_dataset)
            masks.append(nexus.open_mask(resolved_path, mask_dataset, mask_name, dataset.ndim))
        address = hdf5_links.get_address(dataset)
        native = NativeMetadata(
            resolved_path,
            name,
            attributes,
            _get_storage_options(dataset),
            other_names=[other for other, entry in datasets.items() if entry.address != address],
            reference_keys=reference_keys,
            dependencies=dependencies,
            mask_names=mask_names,
        )
        read_region = partial(hdf5_links.read_region, resolved_path, name, dtype)
        return Picture(
            LazyArray(dataset.shape, dtype, read_region),
            history=record,
            nodata=cf_attributes.parse_nodata(attributes, dtype),
            mask=_combine_masks([mask for mask in masks if mask is not None]),
            native={"hdf5": native},
            native_names=("the dataset's attributes",) * bool(attributes or reference_keys),
            read_bytes=math.prod(dataset.chunks or [0]) * dtype.itemsize,
            in_blocks=True,
            linked_paths=hdf5_links.list_external_paths(dependencies, path),
            **read_axis_fields(file, name),
        )


def list_image_names(datasets: dict[str, DatasetEntry]) -> list[str]:
    """Return one name for each numeric dataset, and the names of broken external links.

    Masks, coarse pyramid levels and 1-D datasets count only if there are no others.
    """
    names: dict[Any, str] = {}
    for name, entry in datasets.items():
        if entry.is_numeric and (entry.shape or entry.address is None):
            names.setdefault(entry.address or name, name)
    images = [name for name in names.values() if len(datasets[name].shape) != 1]
    primary = [n for n in images if not (nexus.is_calibration(n) or bigdataviewer.is_auxiliary(n))]
    return primary or images or list(names.values())


def read_attributes(dataset: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the attributes without references, and the keys of the others except the scales."""
    attributes, reference_keys = {}, []
    for key in dataset.attrs:
        if not hdf5_links.has_references(dataset.attrs.get_id(key).get_type()):
            attributes[key] = dataset.attrs[key]
        elif key != hdf5_links.SCALES_ATTRIBUTE:
            reference_keys.append(key)
    return attributes, reference_keys


def _select_dataset_name(
    path: Path, file: Any, datasets: dict[str, DatasetEntry], series: SeriesSelector
) -> str:
    names = list_image_names(datasets)
    if isinstance(series, str) and series.strip("/") in datasets:
        return series.strip("/")
    if series is None and len(datasets) > 1 and (signal := nexus.find_signal(file, datasets)):
        dataset = hdf5_links.open_dataset(file, signal)
        # The default plot of a file with images may be a 1-D summary of them.
        if dataset is not None and dataset.ndim > 1:
            return signal
    return names[select_series(path, names, series)]


def _select_mask_names(
    path: Path, name: str, shape: tuple[int, ...], datasets: dict[str, DatasetEntry]
) -> list[str]:
    detectors = nexus.find_mask_names(name, shape, datasets)
    if len(detectors) > 1:
        groups = [posixpath.dirname(names[0]) for names in detectors]
        raise UnsupportedFileError(
            f"The pixel_mask of {name} in {path} is ambiguous: {format_names(groups)} each have "
            "one of its shape. Link the dataset into the group of its detector."
        )
    return detectors[0] if detectors else []


def _get_storage_options(dataset: Any) -> dict[str, Any]:
    """Return the chunks and the compression. A chunk may exceed only an unlimited axis."""
    if not dataset.chunks:
        return {}
    sides = zip(dataset.chunks, dataset.shape, dataset.maxshape, strict=True)
    return {
        "chunks": tuple(side if limit is None else min(side, n) for side, n, limit in sides),
        "maxshape": dataset.maxshape,
        "shuffle": dataset.shuffle,
        "compression": "gzip" if dataset.compression else None,
    }


def _combine_masks(masks: list[LazyArray]) -> LazyArray | None:
    if len(masks) < 2:
        return masks[0] if masks else None
    shape = np.broadcast_shapes(*(mask.shape for mask in masks))
    return LazyArray(shape, np.dtype(bool), partial(_read_union, masks))


def _read_union(masks: list[LazyArray], key: SliceKey) -> np.ndarray:
    union = np.zeros((), bool)
    for mask in masks:
        spans = zip(key, mask.shape, strict=True)
        union = union | mask[tuple(span if n > 1 else slice(None) for span, n in spans)]
    return union
