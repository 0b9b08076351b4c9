"""BigDataViewer's layout in HDF5: a pyramid for each time point and setup."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tvarray.io.formats.hdf5_links import get_node, read_strings

CELLS_NAME = re.compile(r"(?P<view>t\d{5,}/(?P<setup>s\d{2,}))/(?P<level>\d+)/cells")
TABLE_NAME = re.compile(r"s\d{2,}/(resolutions|subdivisions)")
#: The attribute of a setup's group. Without it, int16 cells contain the bits of uint16 values.
DTYPE_ATTRIBUTE = "dataType"


def is_auxiliary(name: str) -> bool:
    """Return whether the dataset `name` is a coarse pyramid level, or a table of the levels."""
    match = CELLS_NAME.fullmatch(name)
    return int(match["level"]) > 0 if match else bool(TABLE_NAME.fullmatch(name))


def get_value_dtype(file: Any, name: str) -> np.dtype:
    """Return the dtype of the values in the dataset `name`, which is unsigned for legacy cells."""
    dtype: np.dtype = file[name].dtype
    if not (match := CELLS_NAME.fullmatch(name)) or dtype.name != "int16":
        return dtype
    setup = get_node(file, match["setup"])
    is_signed = setup is not None and read_strings(setup, DTYPE_ATTRIBUTE) == ["int16"]
    return dtype if is_signed else np.dtype(np.uint16)


def mark_signed_cells(file: Any, name: str) -> None:
    """Mark the new dataset `name` as signed, if it would otherwise be read as legacy cells."""
    if (match := CELLS_NAME.fullmatch(name)) and file[name].dtype.name == "int16":
        file.require_group(match["setup"]).attrs[DTYPE_ATTRIBUTE] = np.bytes_("int16")


def is_view(file: Any, name: str) -> bool:
    """Return whether `name` is a pyramid level in a file that BigDataViewer can open."""
    match = CELLS_NAME.fullmatch(name)
    return bool(match and f"{match['setup']}/resolutions" in file)


def list_coarser_levels(name: str, names: Iterable[str]) -> list[str]:
    """Return those `names` that are downsampled from the dataset `name`, from fine to coarse."""
    if not (base := CELLS_NAME.fullmatch(name)):
        return []
    matches = [m for m in map(CELLS_NAME.fullmatch, names) if m and m["view"] == base["view"]]
    levels = sorted((int(match["level"]), match.string) for match in matches)
    return [level_name for level, level_name in levels if level > int(base["level"])]
