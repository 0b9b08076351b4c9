"""The datasets that an HDF5 file reaches through links, virtual sources and references."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from tvarray.io.extensions import split_hdf5_path
from tvarray.io.validation import UnsupportedFileError
from tvarray.storage.lazy_array import LazyArray
from tvarray.storage.lazy_operations import SliceKey

#: The attributes that link a dataset to its dimension scales, and a scale to its datasets.
SCALES_ATTRIBUTE, SCALE_USERS_ATTRIBUTE = "DIMENSION_LIST", "REFERENCE_LIST"
#: The resolved path of a file, and the name of a dataset in it.
DatasetPath: TypeAlias = tuple[Path, str]


class ObjectAddress(NamedTuple):
    """Identifies an object under any of its names."""

    file: Path
    number: Any


class DatasetEntry(NamedTuple):
    """A name of a dataset. `address` is None if the name is a broken external link."""

    address: ObjectAddress | None
    shape: tuple[int, ...]
    is_numeric: bool
    is_hard_link: bool


def list_datasets(file: Any) -> dict[str, DatasetEntry]:
    """Return every name of a dataset, with hard links before soft and external links."""
    entries: dict[str, DatasetEntry] = {}
    path, visited = Path(file.filename).resolve(), {get_address(file)}
    pending = [("", file)]
    for prefix, group in pending:
        for name, link_type in _list_links(group):
            is_hard_link = link_type == h5py.h5l.TYPE_HARD and not prefix
            node = get_node(group, name)
            if isinstance(node, h5py.Dataset):
                address = get_address(node, path if is_hard_link else None)
                is_numeric = node.id.dtype.kind in "biufc"
                entry = DatasetEntry(address, node.shape or (), is_numeric, is_hard_link)
                entries[prefix + name] = entry
            elif link_type == h5py.h5l.TYPE_EXTERNAL:
                if node is None:
                    entries[prefix + name] = DatasetEntry(None, (), True, False)
                elif isinstance(node, h5py.Group) and get_address(node) not in visited:
                    visited.add(get_address(node))
                    pending.append((f"{prefix}{name}/", node))
    return dict(sorted(entries.items(), key=lambda item: not item[1].is_hard_link))


def get_node(group: Any, name: str) -> Any:
    """Return the object at `name`, or None if it is absent or a link is broken or cyclic."""
    try:
        return group[name]
    except (KeyError, RuntimeError):
        return None


def get_address(node: Any, path: Path | None = None) -> ObjectAddress:
    """Return the address of `node`. `path` is the resolved path of its file, if known."""
    path = path or Path(os.fsdecode(h5py.h5f.get_name(node.id))).resolve()
    return ObjectAddress(path, h5py.h5g.get_objinfo(node.id).objno)


def find_link(file: Any, name: str) -> Any:
    """Return the first soft or external link on the path `name`, or None."""
    parts = name.split("/")
    for count in range(1, len(parts) + 1):
        link = file.get("/".join(parts[:count]), getlink=True)
        if not isinstance(link, h5py.HardLink):
            return link
    return None


def open_dataset(file: Any, name: str) -> Any:
    """Return the dataset at `name`, or None. Raise if a link to it is broken."""
    node = get_node(file, name)
    if node is None and (link := find_link(file, name)):
        target = f"{link.path} in {getattr(link, 'filename', 'the same file')}"
        raise UnsupportedFileError(
            f"{name} in {file.filename} is behind a link to {target}, which cannot be opened. "
            "Restore the target of the link."
        )
    return node if isinstance(node, h5py.Dataset) else None


def validate_storage(dataset: Any, ancestors: tuple[ObjectAddress, ...] = ()) -> set[DatasetPath]:
    """Return the paths of `dataset` and of its virtual sources. Raise if any is unreadable.

    HDF5 itself reads an absent source as the fill value, without an error.
    """
    address = get_address(dataset)
    description = f"{dataset.name} in {dataset.file.filename}"
    if address in ancestors:
        raise UnsupportedFileError(f"The virtual dataset {description} is its own source.")
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise UnsupportedFileError(
                f"{dataset.file.filename} needs the HDF5 filter {code} "
                f"({name.decode(errors='replace')}). "
                "Put it on HDF5_PLUGIN_PATH, or convert the file with h5repack."
            )
    paths = {(address.file, dataset.name)}
    for (file_name, name), min_shape in _list_virtual_sources(dataset).items():
        source_path = _locate_source_file(Path(dataset.file.filename), file_name)
        problem = f"The virtual dataset {description} needs {name} in {file_name}, which"
        if not source_path:
            raise UnsupportedFileError(f"{problem} is missing. Restore that file.")
        with h5py.File(source_path) as file:
            if (source := open_dataset(file, name)) is None:
                raise UnsupportedFileError(f"{problem} has no such dataset.")
            if any(n < minimum for n, minimum in zip(source.shape, min_shape, strict=False)):
                raise UnsupportedFileError(
                    f"{problem} has shape {source.shape}; expected at least {min_shape}."
                )
            paths |= validate_storage(source, (*ancestors, address))
    return paths


def list_external_paths(dependencies: set[DatasetPath], path: Path) -> tuple[Path, ...]:
    """Return those `dependencies` outside the file `path`, as file/dataset paths if possible."""
    own_file, paths = path.resolve(), set()
    for file, name in dependencies:
        if file != own_file:
            dataset_path = file / name.lstrip("/")
            paths.add(dataset_path if split_hdf5_path(dataset_path)[0] == file else file)
    return tuple(sorted(paths))


def find_unmapped_pixels(dataset: Any) -> LazyArray | None:
    """Return the mask of the pixels of a virtual `dataset` that have no source, if any."""
    if not dataset.is_virtual:
        return None
    hyperslabs = []
    for space in (mapping.vspace for mapping in dataset.virtual_sources()):
        if space.get_select_type() == h5py.h5s.SEL_ALL:
            return None
        if space.is_regular_hyperslab():
            hyperslabs.append(space.get_regular_hyperslab())
        else:
            for first, last in space.get_select_hyper_blocklist().astype(np.int64):
                hyperslabs.append((first, last - first + 1, [1] * len(first), last - first + 1))
    table = np.array(hyperslabs, np.uint64).reshape(-1, 4, dataset.ndim)
    # An unlimited count or block is the largest uint64.
    table = np.minimum(table, np.array(dataset.shape, np.uint64)).astype(np.int64)
    _, _, counts, blocks = table.transpose(1, 0, 2)
    if np.minimum(counts * blocks, dataset.shape).prod(axis=1).sum() >= dataset.size:
        return None
    return LazyArray(dataset.shape, np.dtype(bool), partial(_read_unmapped, dataset.shape, table))


def read_region(path: Path, name: str, dtype: np.dtype, key: SliceKey) -> np.ndarray:
    """Read a region as `dtype`, which may differ from the stored dtype in its signedness."""
    with h5py.File(path) as file:
        return np.asarray(file[name][key]).astype(dtype, copy=False)


def read_strings(node: Any, key: str) -> list[str]:
    """Return the elements of the attribute `key` as text, or [] if it is absent."""
    elements = np.ravel(node.attrs.get(key, [])).tolist()
    return [e.decode(errors="replace") if isinstance(e, bytes) else str(e) for e in elements]


def has_references(type_id: Any) -> bool:
    """Return whether an HDF5 datatype contains object or region references, at any depth."""
    return bool(type_id.detect_class(h5py.h5t.REFERENCE))


def find_referrer(file: Any, dataset: Any) -> str | None:
    """Return the name of an object with a reference to `dataset`, other than its scales."""
    names = [name for name, link_type in _list_links(file) if link_type == h5py.h5l.TYPE_HARD]
    for name in ["/", *names]:
        if (node := get_node(file, name)) is None:
            continue
        keys = [key for key in node.attrs if has_references(node.attrs.get_id(key).get_type())]
        values = [node.attrs[key] for key in keys if key != SCALE_USERS_ATTRIBUTE]
        if isinstance(node, h5py.Dataset) and has_references(node.id.get_type()):
            values.append(node[()])
        for reference in _iterate_references(values):
            try:
                if file[reference] == dataset:
                    return name
            except (KeyError, ValueError):  # The reference is null or dangling.
                continue
    return None


def _list_links(group: Any) -> list[tuple[Any, int]]:
    """Return the names and types of the links below `group`, following only hard links."""
    links: list[tuple[Any, int]] = []
    group.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    return [(name.decode(errors="replace"), link_type) for name, link_type in links]


def _iterate_references(value: Any) -> Iterator[Any]:
    if isinstance(value, h5py.Reference):
        yield value
    elif isinstance(value, np.ndarray | np.void):
        yield from _iterate_references(value.tolist())
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_references(item)


def _list_virtual_sources(dataset: Any) -> dict[tuple[str, str], tuple[int, ...]]:
    """Return the minimum shape, or () if unknown, for each source's file and dataset name."""
    sources: dict[tuple[str, str], tuple[int, ...]] = {}
    for mapping in dataset.virtual_sources() if dataset.is_virtual else ():
        # %b is the block number of an unlimited mapping, which ends at the first absent source.
        file_name, name = (
            "%".join(part.replace("%b", "0") for part in text.split("%%"))
            for text in (mapping.file_name, mapping.dset_name)
        )
        shape, space = sources.get((file_name, name), ()), mapping.src_space
        if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and not _is_unlimited(space):
            stops = np.add(space.get_select_bounds()[1], 1)
            shape = tuple(np.maximum(stops, shape or 0).tolist())
        sources[file_name, name] = shape
    return sources


def _is_unlimited(space: Any) -> bool:
    hyperslab = space.get_regular_hyperslab() if space.is_regular_hyperslab() else ()
    return any(h5py.h5s.UNLIMITED in numbers for numbers in hyperslab)


def _locate_source_file(virtual_path: Path, file_name: str) -> Path | None:
    """Return the source file that HDF5 opens, by its search order, or None."""
    if file_name == ".":
        return virtual_path
    path, origin = Path(file_name), virtual_path.absolute().parent
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(origin))
    directories: list[str | Path] = [*filter(None, prefixes.split(os.pathsep)), origin, Path()]
    candidates = [path] if path.is_absolute() else []
    relative_path = path.name if path.is_absolute() else file_name
    candidates += [Path(directory, relative_path) for directory in directories]
    return next(filter(Path.is_file, candidates), None)


def _read_unmapped(shape: tuple[int, ...], table: np.ndarray, key: SliceKey) -> np.ndarray:
    """`table` has the start, stride, count and block of each mapping along each axis."""
    indices = [np.arange(*span.indices(length)) for span, length in zip(key, shape, strict=True)]
    mask = np.ones([len(index) for index in indices], bool)
    starts, strides, counts, blocks = table.transpose(1, 0, 2)
    stops = starts + (counts - 1) * strides + blocks
    is_near = (starts <= [i.max() for i in indices]) & (stops > [i.min() for i in indices])
    for hyperslab in table[is_near.all(axis=1)]:
        selections = []
        for index, (start, stride, count, block) in zip(indices, hyperslab.T, strict=True):
            offsets = index - start - np.clip((index - start) // stride, 0, count - 1) * stride
            selections.append((offsets >= 0) & (offsets < block))
        mask[np.ix_(*selections)] = False
    return mask
