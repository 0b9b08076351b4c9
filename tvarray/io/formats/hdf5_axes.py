"""The axes of a dataset, by the conventions of HDF5, netCDF, ilastik, Data Exchange or NeXus."""

import json
import posixpath
import re
from typing import Any

import numpy as np

from tvarray.io.axis_resolver import Dimension, resolve_dimensions
from tvarray.io.formats import bigdataviewer, cf_attributes
from tvarray.io.formats.hdf5_links import get_node, read_strings

#: The Z, Y and X steps, as the Fiji and ilastik plugins store them.
VOXEL_ATTRIBUTE = "element_size_um"


def read_axis_fields(file: Any, name: str) -> dict[str, Any]:
    """Return the `Picture` fields that describe the axes of the dataset `name`."""
    dataset = file[name]
    fields = resolve_dimensions(_read_dimensions(file, name), dataset.shape)
    axes = fields["axes"]
    steps = zip("XYZ", np.ravel(dataset.attrs.get(VOXEL_ATTRIBUTE, []))[::-1], strict=False)
    voxel = {axis: float(step) * 1e-6 for axis, step in steps if axis in axes or "?" in axes}
    return fields | {"colour": "S" in axes} | ({"voxel": voxel, "metric": True} if voxel else {})


def _read_dimensions(file: Any, name: str) -> list[Dimension]:
    """The coordinates of an axis are its dimension scale, or else the sibling of the same name."""
    dataset, group = file[name], file[posixpath.dirname(name) or "/"]
    if len(labels := _read_axis_names(file, name)) != dataset.ndim:
        return []
    coordinates = [
        dimension[0] if len(dimension) else get_node(group, label or ".")
        for dimension, label in zip(dataset.dims, labels, strict=True)
    ]
    return list(map(cf_attributes.describe_dimension, labels, coordinates, dataset.shape))


def _read_axis_names(file: Any, name: str) -> list[str]:
    dataset = file[name]
    if any(labels := [dimension.label for dimension in dataset.dims]):
        return labels
    if all(len(dimension) for dimension in dataset.dims):
        return [posixpath.basename(dimension[0].name) for dimension in dataset.dims]
    if "axistags" in dataset.attrs:
        return [axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"]]
    if bigdataviewer.CELLS_NAME.fullmatch(name):
        return list("zyx")
    group = file[posixpath.dirname(name) or "/"]
    names = read_strings(dataset, "axes") or read_strings(group, "axes")
    if len(names) == 1 and dataset.ndim > 1:
        names = re.split(r"\s*[:,]\s*", names[0]) if re.search("[:,]", names[0]) else list(names[0])
    return names
