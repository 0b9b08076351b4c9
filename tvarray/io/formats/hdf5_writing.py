"""Writing of an HDF5 dataset, without changes to the other contents of its file."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from tvarray.io import history
from tvarray.io.extensions import split_hdf5_path
from tvarray.io.formats import bigdataviewer, cf_attributes, hdf5_links, nexus
from tvarray.io.formats.hdf5_axes import VOXEL_ATTRIBUTE, read_axis_fields
from tvarray.io.formats.hdf5_links import DatasetEntry
from tvarray.io.formats.hdf5_output_file import open_unbuffered
from tvarray.io.formats.hdf5_reading import NativeMetadata, list_image_names, read_attributes
from tvarray.io.formats.pyramid import downsample_by_mean
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import PORTABLE_FIELDS, filter_metadata
from tvarray.io.validation import format_names
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.atomic import make_exists_error, open_atomic
from tvarray.storage.lazy_array import LazyArray

#: Larger attributes fit in an object header only if it tracks their order.
MAX_COMPACT_ATTRIBUTE_BYTES = 2**15
#: netCDF's identifiers of dimensions, which are valid only in their file.
NETCDF_KEYS = ("_Netcdf4Dimid", "_Netcdf4Coordinates")


class WritePlan(NamedTuple):
    """How to write the dataset `name`."""

    name: str
    #: Whether `name` is the dataset that the image was read from.
    is_in_place: bool = False
    #: Whether to write into the existing dataset, which keeps links and references to it valid.
    reuses_dataset: bool = False
    #: The hard links to the existing dataset.
    hard_links: tuple[str, ...] = ()
    coarser_levels: tuple[str, ...] = ()
    #: Whether the masks of the source also apply to `name`.
    keeps_masks: bool = False
    #: The dataset whose dimension scales `name` receives.
    scale_owner: str | None = None


def has_dataset(path: Path) -> bool:
    path, name = split_hdf5_path(path)
    if not (name and h5py.is_hdf5(path)):
        return path.exists()
    with h5py.File(path) as file:
        return name in file


def prepare_image(image: Picture, path: Path) -> Picture:
    plan = _plan_write(image, path)
    if not (source := image.native.get("hdf5")):
        is_calibrated = _is_calibrated(image)
        image = filter_metadata(image.apply_scale(), "nodata", *["voxel"] * is_calibrated)
        return image if is_calibrated else replace(image, voxel={})
    dropped = []
    if source.other_names and split_hdf5_path(path)[0].resolve() != source.file:
        dropped.append(f"the other datasets ({format_names(source.other_names)})")
    if source.reference_keys and not plan.is_in_place:
        dropped.append(f"the object references ({format_names(source.reference_keys)})")
    if image.mask is not None and not plan.keeps_masks:
        dropped.append(PORTABLE_FIELDS["mask"])
    return image.with_dropped(*dropped)


def save_image(path: Path, image: Picture, overwrite: bool) -> None:
    """Write one dataset atomically, via a copy of the file that keeps its other contents."""
    target, dataset_path = split_hdf5_path(path)
    is_update = bool(overwrite or dataset_path) and h5py.is_hdf5(target)
    if not overwrite and has_dataset(path):
        raise make_exists_error(path)
    initial_version = _get_file_version(target) if is_update else None
    plan, source = _plan_write(image, path), image.native.get("hdf5")
    is_source_file = bool(is_update and source and source.file == target.resolve())
    with open_atomic(target, overwrite=overwrite or is_update) as stream:
        if is_update:
            with target.open("rb") as original:
                shutil.copyfileobj(original, stream)
            stream.flush()
        with open_unbuffered(stream.name, is_update) as file:
            _write_dataset(file, plan, image, is_source_file)
        if is_update and _get_file_version(target) != initial_version:
            raise ValueError(
                f"{target} was modified by another program during the write. Try again."
            )


def _plan_write(image: Picture, path: Path) -> WritePlan:
    """Return the plan for writing to `path`. Raise if that would destroy other data."""
    (target, name), source = split_hdf5_path(path), image.native.get("hdf5")
    if not h5py.is_hdf5(target):
        return WritePlan(name or (source.name if source else "data"))
    with h5py.File(target.resolve()) as file:
        datasets = hdf5_links.list_datasets(file)
        is_source_file = bool(source and source.file == target.resolve())
        name = name or _select_output_name(target, datasets, source, is_source_file)
        node, description = hdf5_links.get_node(file, name), f"{name} in {target}"
        is_in_place = bool(source and is_source_file and source.name == name and node is not None)
        hard_links = _list_hard_links(datasets, name)
        if hdf5_links.find_link(file, name) and not (is_in_place and hard_links):
            raise ValueError(f"{description} is behind a link. Choose another name.")
        if isinstance(node, h5py.Group):
            raise ValueError(f"{description} is a group. Name a dataset in it.")
        mask_names = nexus.find_mask_names(name, image.shape, datasets)
        keeps_masks = bool(source and is_source_file and mask_names == [source.mask_names])
        source_links = _list_hard_links(datasets, source.name) if source and is_source_file else []
        owners = [n for n in source_links + hard_links if datasets[n].shape == image.shape]
        plan = WritePlan(name, keeps_masks=keeps_masks, scale_owner=next(iter(owners), None))
        if node is None:
            return plan
        if not is_in_place:
            _require_unshared(file, node, description, source, hard_links)
        coarser_levels = bigdataviewer.list_coarser_levels(name, datasets)
        is_view = bigdataviewer.is_view(file, name)
        is_reusable = (is_in_place or is_view) and _can_store(file, name, image)
        if is_view and not (is_reusable and all(datasets[n].is_hard_link for n in coarser_levels)):
            raise ValueError(
                f"{description} is a BigDataViewer view, which must keep its shape {node.shape} "
                f"and dtype {bigdataviewer.get_value_dtype(file, name)}, got {image.shape} and "
                f"{image.values.dtype}. Pass keep_type=True, or choose another name."
            )
        if not is_reusable and (referrer := hdf5_links.find_referrer(file, node)):
            raise ValueError(
                f"Replacing {description} would invalidate the reference to it in {referrer}. "
                "Choose another name" + ", or pass keep_type=True." * is_in_place
            )
    return plan._replace(
        is_in_place=is_in_place,
        reuses_dataset=is_reusable,
        hard_links=tuple(hard_links),
        coarser_levels=tuple(coarser_levels) * is_view,
    )


def _list_hard_links(datasets: dict[str, DatasetEntry], name: str) -> list[str]:
    address = datasets[name].address if name in datasets else None
    return [n for n, entry in datasets.items() if entry.is_hard_link and entry.address == address]


def _select_output_name(
    target: Path,
    datasets: dict[str, DatasetEntry],
    source: NativeMetadata | None,
    is_source_file: bool,
) -> str:
    names = list_image_names(datasets)
    if source and (not names or source.name in (datasets if is_source_file else names)):
        return source.name
    if len(names) > 1:
        raise ValueError(
            f"{target} contains several images ({format_names(names)}). "
            f"Name the one to write, as in {target}/{names[0]} or {target}/denoised."
        )
    return names[0] if names else "data"


def _require_unshared(
    file: Any, dataset: Any, description: str, source: NativeMetadata | None, hard_links: list[str]
) -> None:
    """Raise if `dataset` stores the input, or has other names."""
    target = Path(file.filename)
    if source and any(
        path == target and hdf5_links.get_node(file, name) == dataset
        for path, name in source.dependencies
    ):
        raise ValueError(
            f"{description} is read as a part of the input {source.file / source.name}. "
            "Choose another name."
        )
    if len(hard_links) > 1:
        raise ValueError(
            f"{description} has several hard links ({format_names(hard_links)}), which would all "
            "be replaced. Choose another name."
        )


def _can_store(file: Any, name: str, image: Picture) -> bool:
    """Return whether the existing dataset `name` stores `image` in its own file, without loss."""
    dataset = file[name]
    properties = dataset.id.get_create_plist()
    filters = {properties.get_filter(index)[0] for index in range(properties.get_nfilters())}
    h5z = h5py.h5z
    lossless_filters = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
    return bool(
        dataset.shape == image.shape
        and bigdataviewer.get_value_dtype(file, name).name == image.values.dtype.name
        and filters <= lossless_filters | {h5z.FILTER_LZF}
        and not (dataset.is_virtual or dataset.external)
    )


def _write_dataset(file: Any, plan: WritePlan, image: Picture, is_source_file: bool) -> None:
    source = image.native.get("hdf5")
    attributes = dict(source.attributes) if source else {}
    if not is_source_file:
        attributes = {key: value for key, value in attributes.items() if key not in NETCDF_KEYS}
    target_attribute = "".join(np.ravel(attributes.get("target", "")).astype(str))
    if source and not plan.is_in_place and target_attribute.startswith("/"):
        del attributes["target"]  # NeXus readers would follow it to the source.
    attributes = cf_attributes.encode_attributes(attributes, image.nodata, image.values.dtype)
    if image.history:
        attributes[history.KEY] = history.encode_record(image.history)
    if plan.reuses_dataset:
        dataset = file[plan.name]
        for key in read_attributes(dataset)[0]:
            del dataset.attrs[key]
    else:
        dataset = _create_dataset(file, plan, image, attributes)
    dataset.attrs.update(attributes)
    _write_values(dataset, image.values)
    for name in plan.coarser_levels:
        finer = LazyArray(dataset.shape, image.values.dtype, dataset.__getitem__)
        dataset = file[name]
        _write_values(dataset, downsample_by_mean(finer, dataset.shape, image.nodata))
    _write_axes(file, plan, image)


def _create_dataset(file: Any, plan: WritePlan, image: Picture, attributes: dict[str, Any]) -> Any:
    """Create an empty dataset under all names of the existing one."""
    source = image.native.get("hdf5")
    scales = _list_scales(file[plan.scale_owner]) if plan.scale_owner else []
    references = {}
    if plan.hard_links:
        existing = file[plan.name]
        references = {key: existing.attrs[key] for key in read_attributes(existing)[1]}
        for axis, scale in _list_scales(existing):
            existing.dims[axis].detach_scale(scale)
        del existing  # An open dataset keeps its storage allocated.
        for name in plan.hard_links:
            del file[name]
    options = dict(source.options) if source else {}
    if any(np.asarray(value).nbytes > MAX_COMPACT_ATTRIBUTE_BYTES for value in attributes.values()):
        options["track_order"] = True
    if isinstance(fill_value := attributes.get(cf_attributes.FILL_VALUE), np.generic | np.ndarray):
        options["fillvalue"] = fill_value.flat[0]
    first_name, *other_names = plan.hard_links or [plan.name]
    dataset = file.create_dataset(first_name, image.shape, image.values.dtype, **options)
    for name in other_names:
        file[name] = dataset
    for axis, scale in scales:
        dataset.dims[axis].attach_scale(scale)
    dataset.attrs.update(references if plan.is_in_place else {})
    bigdataviewer.mark_signed_cells(file, plan.name)
    return dataset


def _list_scales(dataset: Any) -> list[tuple[int, Any]]:
    return [(axis, scale) for axis, scales in enumerate(dataset.dims) for scale in scales.values()]


def _write_values(dataset: Any, values: Any) -> None:
    for key in lazy.split_into_slabs(dataset.shape, dataset.chunks):
        # NumPy's cast keeps the bits of unsigned values in a signed dataset; HDF5's would clip.
        dataset[key] = values[key].astype(dataset.dtype, copy=False)


def _write_axes(file: Any, plan: WritePlan, image: Picture) -> None:
    """Add labels and a voxel size, unless the dataset already declares those of `image`."""
    dataset, source = file[plan.name], image.native.get("hdf5")
    if not source or read_axis_fields(file, plan.name)["axes"] != image.axes:
        for dimension, letter in zip(dataset.dims, image.axes, strict=True):
            dimension.label = letter.lower()
    if _is_calibrated(image) and not read_axis_fields(file, plan.name)["voxel"]:
        dataset.attrs[VOXEL_ATTRIBUTE] = [image.voxel.get(axis, 1e-6) * 1e6 for axis in "ZYX"]


def _is_calibrated(image: Picture) -> bool:
    return image.metric and set(image.voxel) >= set(image.spatial_axes)


def _get_file_version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
