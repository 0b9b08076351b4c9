"""HyperSpy files: HDF5 with a group for each signal, and a subgroup for each of its axes."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from tvarray.io.axes import SPATIAL_LETTERS, resolve_duplicate_axes
from tvarray.io.axis_resolver import Dimension, convert_steps, identify_dimension
from tvarray.io.formats import hdf5_links
from tvarray.io.picture import Picture
from tvarray.io.validation import SeriesSelector, select_series
from tvarray.storage.lazy_array import LazyArray


def read_image(path: Path, series: SeriesSelector) -> Picture:
    with h5py.File(path.resolve()) as file:
        titles = [title for title, group in file["Experiments"].items() if "data" in group]
        name = f"Experiments/{titles[select_series(path, titles, series)]}"
        dataset = file[f"{name}/data"]
        dependencies = hdf5_links.validate_storage(dataset)
        axes = [file[f"{name}/axis-{index}"] for index in range(dataset.ndim)]
        read_region = partial(hdf5_links.read_region, path.resolve(), f"{name}/data", dataset.dtype)
        return Picture(
            LazyArray(dataset.shape, dataset.dtype, read_region),
            dropped=("the rest of the HyperSpy file's metadata",),
            read_bytes=math.prod(dataset.chunks or [0]) * dataset.dtype.itemsize,
            in_blocks=True,
            linked_paths=hdf5_links.list_external_paths(dependencies, path),
            **_read_axis_fields(axes),
        )


def _read_axis_fields(axes: list[Any]) -> dict[str, Any]:
    """Return the `Picture` fields for the groups of a signal's `axes`."""
    dimensions = [
        Dimension(_read_text(a, "name"), None, _read_text(a, "units"), a.attrs.get("scale", 0))
        for a in axes
    ]
    letters = _select_axis_letters(axes, dimensions)
    fields = {"axes": letters} | convert_steps(letters, dimensions)
    # An uncalibrated axis has a scale of 1, so ratios without a length unit are not meaningful.
    return fields if fields["metric"] else fields | {"voxel": {}}


def _select_axis_letters(axes: list[Any], dimensions: list[Dimension]) -> str:
    """The image is the signal, or, for a map of spectra or scalars, the navigation space."""
    letters = [identify_dimension(dimension)[0] or "Q" for dimension in dimensions]
    navigation = [index for index, axis in enumerate(axes) if axis.attrs.get("navigate")]
    signal = [index for index in range(len(axes)) if index not in navigation]
    scan = [index for index in navigation if letters[index] not in "TC"]
    is_map = not signal or (len(signal) == 1 and len(scan) > 1)
    plane = (scan or navigation)[-2:] if is_map else signal[-3:]
    named = [letters[index] for index in plane]
    if len(set(named) & set(SPATIAL_LETTERS)) < len(plane):
        named = list(SPATIAL_LETTERS[-len(plane) :])
    for index in range(len(axes)):
        if index in plane:
            letters[index] = named[plane.index(index)]
        elif index in signal:
            letters[index] = "C" if is_map else "Q"
        elif letters[index] in (*named, "S") or (letters[index] in "YX" and not is_map):
            letters[index] = "Q"  # A scan position of a diffraction pattern is no image axis.
    return resolve_duplicate_axes(letters)


def _read_text(axis: Any, key: str) -> str:
    return "".join(hdf5_links.read_strings(axis, key))
