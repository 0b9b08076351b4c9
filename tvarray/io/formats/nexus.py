"""NeXus conventions in HDF5: the default signal, and detector masks."""

import posixpath
import re
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from tvarray.io.formats.hdf5_links import DatasetEntry, get_node, read_strings
from tvarray.storage.lazy_array import LazyArray
from tvarray.storage.lazy_operations import SliceKey

MASK_NAME = re.compile(r"(.*/)?pixel_mask(_\d+)?")
FLAT_FIELD_NAME = re.compile(r".*/instrument/.*/flatfield(_errors?)?")
#: NXdetector: the upper 16 bits of a mask are tags that do not invalidate a pixel.
INVALID_PIXEL_BITS = 0xFFFF


def is_calibration(name: str) -> bool:
    """Return whether the dataset `name` describes the detector, and is not a measured image."""
    return bool(MASK_NAME.fullmatch(name) or FLAT_FIELD_NAME.fullmatch(name))


def find_signal(file: Any, datasets: dict[str, DatasetEntry]) -> str | None:
    """Return the name of the only signal below the group that ``@default`` selects, or None."""
    group, prefix, visited = file, "", []
    while (keys := read_strings(group, "default")) and group not in visited:
        if not isinstance(child := get_node(group, keys[0]), h5py.Group):
            break
        visited.append(group)
        group, prefix = child, posixpath.join("/", prefix, keys[0]).strip("/")
    if keys := read_strings(group, "signal"):
        return posixpath.join(prefix, keys[0]).strip("/")
    names = [name for name in datasets if not prefix or name.startswith(f"{prefix}/")]
    signals = []
    for parent in dict.fromkeys(map(posixpath.dirname, names)):
        node = file[parent or "/"]
        if keys := read_strings(node, "signal"):
            signals.append(posixpath.join(parent, keys[0]))
        elif read_strings(node, "NX_class") == ["NXdata"]:  # Before 2014, the field was marked.
            members = {posixpath.join(parent, key): get_node(node, key) for key in node}
            signals += [name for name, member in members.items() if _is_marked_signal(member)]
    return signals[0] if len(signals) == 1 else None


def find_mask_names(name: str, shape: tuple[int, ...], datasets: dict[str, Any]) -> list[list[str]]:
    """Return the mask names of each detector that is nearest to the dataset `name`.

    A mask applies if it has the trailing axes of `shape`, and is not in another entry.
    """
    if is_calibration(name):
        return []
    address = datasets[name].address if name in datasets else None
    aliases = [name, *(n for n, entry in datasets.items() if address and entry.address == address)]
    ranks = {}
    for mask_name in filter(MASK_NAME.fullmatch, datasets):
        entry = datasets[mask_name]
        has_image_shape = entry.is_numeric and entry.shape == shape[-len(entry.shape) :]
        if has_image_shape or entry.address is None:  # A broken link has no known shape.
            ranks[mask_name] = max(_measure_proximity(mask_name, alias) for alias in aliases)
    best_rank = max([(0, 0), *ranks.values()])
    detectors: dict[str, dict[Any, str]] = {}
    for mask_name in (n for n, rank in ranks.items() if rank == best_rank):
        masks = detectors.setdefault(posixpath.dirname(mask_name), {})
        masks[datasets[mask_name].address] = mask_name
    # Several groups may link to the same masks.
    return list({frozenset(masks): list(masks.values()) for masks in detectors.values()}.values())


def open_mask(path: Path, dataset: Any, name: str, ndim: int) -> LazyArray:
    """Return the mask `dataset`, which is `name` in `path`, with `ndim` axes."""
    shape = (1,) * (ndim - dataset.ndim) + dataset.shape
    return LazyArray(shape, np.dtype(bool), partial(_read_mask, path, name))


def _is_marked_signal(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and read_strings(node, "signal") == ["1"]


def _measure_proximity(mask_name: str, name: str) -> tuple[int, int]:
    """Return the count of common groups, or -1 for different entries, and 1 for siblings."""
    mask_groups, groups = (PurePosixPath(n).parent.parts for n in (mask_name, name))
    common_count = len(posixpath.commonprefix([mask_groups, groups]))
    is_other_entry = mask_groups and groups and not common_count
    return -1 if is_other_entry else common_count, int(mask_groups == groups)


def _read_mask(path: Path, name: str, key: SliceKey) -> np.ndarray:
    with h5py.File(path) as file:
        dataset = file[name]
        flags = dataset[key[-dataset.ndim :]]
    if flags.dtype.kind in "iu" and flags.dtype.itemsize > 2:
        flags = flags & INVALID_PIXEL_BITS
    return np.asarray(flags != 0)[(np.newaxis,) * (len(key) - flags.ndim)]
