"""Zarr arrays and OME-Zarr images. Each image in a group or plate is a series."""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr
from natsort import natsorted

from tvarray.arrays.boxes import split_into_boxes, to_slices
from tvarray.backend.resource_limits import count_usable_cpus
from tvarray.io import history
from tvarray.io.axes import SPATIAL_LETTERS
from tvarray.io.axis_resolver import Dimension, resolve_dimensions
from tvarray.io.extensions import is_zarr, list_visible_entries
from tvarray.io.formats import cf_attributes, ome_zarr, zarr_attributes
from tvarray.io.formats.pyramid import downsample_by_mean
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import PORTABLE_FIELDS
from tvarray.io.validation import SeriesSelector, format_names, select_series
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.atomic import create_directory_atomic
from tvarray.storage.lazy_array import LazyArray

METADATA_FILES = ("zarr.json", ".zgroup", ".zattrs", ".zarray", ".zmetadata")


class NativeMetadata(NamedTuple):
    """The source `node`, its `directory`, and its arrays from finest to coarsest."""

    directory: Path
    node: Any
    levels: dict[str, Any]
    #: Whether the arrays are levels of an OME image.
    is_pyramid: bool


class _ByteRangeStore(zarr.storage.WrapperStore):
    """Zarr 3.5 requests byte ranges of a chunk, which tifffile's store does not support."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        chunk = await super().get(key, prototype)
        return chunk[byte_range.start : byte_range.end] if chunk and byte_range else chunk


def read_store_region(store: Any, key: lazy.SliceKey) -> np.ndarray:
    """Read a region of the array in a `store` that returns only whole chunks."""
    return np.asarray(zarr.open_array(_ByteRangeStore(store), mode="r")[key])


def read_image(path: Path, series: SeriesSelector) -> Picture:
    names = _list_image_names(_open_node(path))
    directory = (path / names[select_series(path, names, series)]).resolve()
    node = _open_node(directory)
    attributes = node.attrs.asdict()
    levels: dict[str, Any]
    fields: dict[str, Any]
    if isinstance(node, zarr.Array):
        levels, fields = (
            {"": node},
            resolve_dimensions(_read_dimensions(node, directory), node.shape),
        )
        has_attributes = set(attributes) - {history.KEY, zarr_attributes.DIMENSIONS}
        native_names = ["the Zarr's attributes"] if has_attributes else []
    else:
        paths, fields = ome_zarr.parse_metadata(directory, attributes)
        levels = {name: node[name] for name in paths}
        native_names = ["the rest of the OME-Zarr's metadata"]
        native_names += _list_extra_members(directory, paths)
    array = next(iter(levels.values()))
    is_pyramid = array is not node or _find_parent_image(directory) is not None
    array_attributes, dtype = zarr_attributes.read_attributes(array, is_pyramid)
    image = Picture(
        LazyArray(array.shape, dtype, partial(_read_region, array, dtype)),
        nodata=cf_attributes.parse_nodata(array_attributes, dtype),
        colour="S" in fields["axes"],
        history=history.decode_record(attributes.get(history.KEY)),
        native={"zarr": NativeMetadata(directory, node, levels, is_pyramid)},
        native_names=tuple(native_names),
        read_bytes=2 * math.prod(array.shards or array.chunks) * array.dtype.itemsize,
        in_blocks=True,
        linked_paths=tuple({directory / name for name in levels} - {path.resolve()}),
        **fields,
    )
    return image.with_dropped(*["the metadata of the parent group"] * (directory != path.resolve()))


def prepare_image(image: Picture, path: Path) -> Picture:
    source = image.native.get("zarr")
    if source and (source.node.metadata.zarr_format != _select_zarr_format(path, source)):
        source = None
    if source and isinstance(source.node, zarr.Array) and ".ome." in path.name.lower():
        source = None
    if path.exists():
        _require_single_image(path, source)
    if not source:
        return ome_zarr.prepare_image(image.apply_scale())
    other_pyramids = ome_zarr.get_multiscales(source.node.attrs.asdict())[1:]
    dropped = ["the image's other pyramids"] * bool(other_pyramids)
    return image.with_dropped(*dropped, *[PORTABLE_FIELDS["mask"]] * (image.mask is not None))


def save_image(path: Path, image: Picture, overwrite: bool) -> None:
    with create_directory_atomic(path, overwrite) as directory:
        if source := image.native.get("zarr"):
            node, arrays = _create_from_source(directory, image, source, path.resolve())
        else:
            node, arrays = _create_from_image(directory, image, _select_zarr_format(path, None))
        node.attrs.pop(history.KEY, None)
        if image.history:
            node.attrs[history.KEY] = image.history
        attributes = node.attrs.asdict()
        if image.values.dtype.kind == "f" and ome_zarr.get_display_channels(attributes):
            ranges = ome_zarr.DisplayRanges(image)
            _write_chunks(arrays[0], image.values, ranges.add_slab)
            ranges.update_windows(attributes, is_new=not source)
            node.attrs.put(attributes)
        else:
            _write_chunks(arrays[0], image.values)
        for finer, array in pairwise(arrays):
            values = LazyArray(finer.shape, finer.dtype, finer.__getitem__)
            _write_chunks(array, downsample_by_mean(values, array.shape, image.nodata))
    # Stale consolidated metadata would report the old dtype.
    for group in _iterate_parent_groups(path):
        if zarr.open_group(group, mode="r").metadata.consolidated_metadata:
            zarr.consolidate_metadata(group)


def _open_node(path: Path) -> Any:
    """Open an array or a group, ignoring consolidated metadata, which may be stale."""
    node = zarr.open(path.resolve(), mode="r")
    if isinstance(node, zarr.Array):
        return node
    return zarr.open_group(path.resolve(), mode="r", use_consolidated=False)


def _read_dimensions(array: Any, directory: Path) -> list[Dimension]:
    """The coordinates of a dimension are the array of the same name in the parent group."""
    # xarray keeps the names in an attribute under Zarr 2.
    names = getattr(array.metadata, "dimension_names", array.attrs.get(zarr_attributes.DIMENSIONS))
    if not names or len(names) != array.ndim:
        return []
    parent = next(_iterate_parent_groups(directory), None)
    siblings = {entry.name: entry for entry in list_visible_entries(parent)} if parent else {}
    paths = [siblings.get(name) for name in names]
    coordinates = [_open_node(path) if path and is_zarr(path) else None for path in paths]
    return list(map(cf_attributes.describe_dimension, names, coordinates, array.shape))


def _read_region(array: Any, dtype: np.dtype, key: lazy.SliceKey) -> np.ndarray:
    return np.asarray(array[key]).astype(dtype, copy=False)


def _find_parent_image(path: Path) -> tuple[Path, list[Path]] | None:
    """Return the directory and the level paths of the nearest OME image that contains `path`."""
    for group in _iterate_parent_groups(path):
        if pyramids := ome_zarr.get_multiscales(_open_node(group).attrs.asdict()):
            return group, [group / level["path"] for level in pyramids[0]["datasets"]]
    return None


def _list_image_names(node: Any, name: str = "") -> list[str]:
    """Return the relative names of the OME images and other arrays at or below `node`."""
    if isinstance(node, zarr.Array) or ome_zarr.get_multiscales(node.attrs.asdict()):
        return [name]
    names = []
    for key, member in natsorted(node.members(), key=lambda pair: pair[0]):
        # Skip xarray's 1-D coordinate arrays.
        if not (isinstance(member, zarr.Array) and member.ndim < 2):
            names += _list_image_names(member, f"{name}/{key}".lstrip("/"))
    return names


def _list_extra_members(directory: Path, levels: Any) -> list[str]:
    """Return the members of an image group other than its `levels`, such as labels."""
    level_entries = {*METADATA_FILES, *(Path(level).parts[0] for level in levels)}
    names = [path.name for path in list_visible_entries(directory)]
    return [name for name in names if name not in level_entries]


def _require_single_image(path: Path, source: NativeMetadata | None) -> None:
    """Raise if replacing `path` would destroy members that are not copied to the output."""
    if not is_zarr(path):
        if not path.is_dir() or any(path.iterdir()):
            raise ValueError(f"{path} exists, and is not a Zarr store. Choose another name.")
        return
    node = _open_node(path)
    if isinstance(node, zarr.Array):
        group, levels = _find_parent_image(path) or (None, [])
        if len(levels) > 1 and path.resolve() in levels:
            raise ValueError(
                f"{path} is one level of a pyramid, whose other levels would keep the old values. "
                f"Read and write {group} instead."
            )
        return
    pyramids = ome_zarr.get_multiscales(node.attrs.asdict())
    level_paths = [level["path"] for level in pyramids[0]["datasets"]] if pyramids else []
    others = _list_extra_members(path, level_paths)
    is_copied = source and source.directory == path.resolve()
    if (others and not is_copied) or pyramids[1:]:
        raise ValueError(
            f"{path} also contains {format_names(others) or 'other pyramids'}, which replacing it "
            f"would destroy. Choose another name, such as {path / 'denoised'}."
        )


def _iterate_parent_groups(path: Path) -> Iterator[Path]:
    for directory in path.resolve().parents:
        if not is_zarr(directory):
            return
        yield directory


def _select_zarr_format(path: Path, source: NativeMetadata | None) -> int:
    """Return the Zarr format of the parent group of `path`, or else of `source`, or else 3."""
    group = next(_iterate_parent_groups(path), None)
    if group and isinstance(_open_node(group), zarr.Array):
        raise ValueError(f"{path} is inside an array. Choose a path outside {group}.")
    node = _open_node(group) if group else source and source.node
    return node.metadata.zarr_format if node is not None else 3


def _create_from_image(directory: Path, image: Picture, zarr_format: Any) -> tuple[Any, list[Any]]:
    """Create an empty OME image, or a plain array if there are fewer than two spatial axes."""
    side = {1: 2**20, 2: 1024}.get(len(image.spatial_axes), 128)
    lengths = zip(image.axes, image.shape, strict=True)
    chunks = tuple(min(side, n) if axis in SPATIAL_LETTERS else 1 for axis, n in lengths)
    if len(image.spatial_axes) < 2:
        names = list(image.axes.lower()) if zarr_format == 3 else None
        options: dict[str, Any] = {"dimension_names": names, "zarr_format": zarr_format}
        array = zarr.create_array(
            directory, shape=image.shape, dtype=image.values.dtype, chunks=chunks, **options
        )
        zarr_attributes.write_nodata(array, image.nodata)
        return array, [array]
    paths = ome_zarr.create_pyramid(directory, image, chunks, zarr_format)
    group = zarr.open_group(directory, mode="r+")
    arrays = [group[path] for path in paths]
    for level in arrays:
        zarr_attributes.write_nodata(level, image.nodata)
    return group, arrays


def _create_from_source(
    directory: Path, image: Picture, source: NativeMetadata, target: Path
) -> Any:
    """Create empty arrays with the layout of `source`, and copy its other members."""
    node = source.node
    if isinstance(node, zarr.Array):
        array = zarr.create_array(directory, **_get_storage_options(node, image, source))
        return array, [array]
    attributes, zarr_format = node.attrs.asdict(), node.metadata.zarr_format
    pyramids = ome_zarr.get_multiscales(attributes)
    level_paths = [source.directory / level["path"] for p in pyramids for level in p["datasets"]]
    attributes = ome_zarr.update_pyramid_attributes(attributes)
    group = zarr.create_group(directory, zarr_format=zarr_format, attributes=attributes)
    _copy_members(source.directory, directory, skipped={directory, target, *level_paths})
    levels = source.levels.items()
    return group, [
        zarr.create_array(directory, name=name, **_get_storage_options(level, image, source))
        for name, level in levels
    ]


def _get_storage_options(array: Any, image: Picture, source: NativeMetadata) -> dict[str, Any]:
    """Return the storage options of `array`, except its filters, which may be lossy."""
    metadata, dtype = array.metadata, image.values.dtype
    options = {name: getattr(array, name) for name in ("shape", "chunks", "shards", "compressors")}
    options |= {"dtype": dtype, "zarr_format": metadata.zarr_format}
    options |= zarr_attributes.build_fill_options(array, source.is_pyramid, image.nodata, dtype)
    if metadata.zarr_format == 2:
        encoding = {"name": "v2", "separator": metadata.dimension_separator}
        return options | {"chunk_key_encoding": encoding}
    options["dimension_names"] = metadata.dimension_names
    return options | {"chunk_key_encoding": metadata.chunk_key_encoding}


def _copy_members(source: Path, target: Path, skipped: set[Path]) -> None:
    """Copy a group's members without their permissions, since the source may be read-only."""
    for name, directories, files in os.walk(source):
        directory = Path(name)
        directories[:] = [child for child in directories if directory / child not in skipped]
        (copy := target / directory.relative_to(source)).mkdir(exist_ok=True)
        for file in set(files) - set(METADATA_FILES if directory == source else ()):
            shutil.copyfile(directory / file, copy / file)


def _write_chunks(array: Any, values: Any, on_slab: Callable[..., None] | None = None) -> None:
    """Write each chunk or shard in a separate call, and pass each key and slab to `on_slab`.

    If one chunk of a call fails, zarr keeps writing the others while the directory is removed.
    """
    chunk_shape = array.shards or array.chunks
    pool = ThreadPoolExecutor(count_usable_cpus())
    try:
        for key in lazy.split_into_slabs(array.shape, chunk_shape):
            slab = np.asarray(values[key])
            if on_slab:
                on_slab(key, slab)
            boxes = list(split_into_boxes(slab.shape, chunk_shape))
            array_keys = [
                tuple(slice(k.start + a, k.start + b) for k, (a, b) in zip(key, box, strict=True))
                for box in boxes
            ]
            list(pool.map(array.__setitem__, array_keys, [slab[to_slices(box)] for box in boxes]))
    finally:
        pool.shutdown(cancel_futures=True)
