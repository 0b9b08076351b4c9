"""NRRD. The axes are in header order, with X first."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import nrrd
import numpy as np
from nrrd.reader import _determine_datatype

from tvarray.io import history
from tvarray.io.axes import SPATIAL_LETTERS
from tvarray.io.axis_resolver import (
    Dimension,
    convert_steps,
    get_metres_per_unit,
    get_seconds_per_unit,
    resolve_letters,
)
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import filter_metadata
from tvarray.io.validation import SeriesSelector, select_series
from tvarray.storage import lazy_operations as lazy

#: Kinds that are not colours, spatial or "time" are channels.
COLOUR_KINDS = ("rgb-color", "rgba-color", "3-color")
SPATIAL_KINDS = ("domain", "space", "???", "none")
#: The signs that convert each anatomical frame to right-anterior-superior.
RAS_SIGNS = {
    name: signs
    for signs, names in {
        (1, 1, 1): "right-anterior-superior ras rast",
        (-1, 1, 1): "left-anterior-superior las last",
        (-1, -1, 1): "left-posterior-superior lps lpst",
    }.items()
    for name in names.split()
}
#: Header fields that describe the source's encoding or values, and are not copied.
STALE_FIELDS = ("encoding", "line skip", "lineskip", "byte skip", "byteskip", "min", "max")
#: pynrrd holds the compressed bytes, the decompressed bytes and the array.
READ_COPY_COUNT = 3


def read_image(path: Path, series: SeriesSelector) -> Picture:
    select_series(path, [""], series)
    header = nrrd.read_header(str(path))
    shape, dtype = tuple(map(int, header["sizes"])), _determine_datatype(header)
    dimensions = _parse_dimensions(header)
    axes = resolve_letters(dimensions[::-1], shape[::-1])[::-1]
    data_file = header.get("data file") or header.get("datafile")
    return Picture(
        lazy.from_decoder(shape, dtype, lambda: nrrd.read(str(path))[0]),
        axes,
        colour="S" in axes,
        alpha=(3,) * ("rgba-color" in map(str.lower, header.get("kinds", ()))),
        affine=_parse_affine(header, axes),
        history=history.decode_record(header.get(history.KEY)),
        native={"nrrd": header},
        native_names=("the rest of the NRRD header",),
        linked_paths=(path.absolute().parent / data_file,) if data_file else (),
        read_bytes=READ_COPY_COUNT * math.prod(shape) * dtype.itemsize,
        **convert_steps(axes, dimensions),
    )


def prepare_image(image: Picture, path: Path) -> Picture:
    if image.values.dtype.kind == "c":
        raise ValueError(f"NRRD cannot hold this image ({image}). Write a .tif instead.")
    image = image.apply_scale()
    if "nrrd" not in image.native:
        image = _match_world_axes(filter_metadata(image, "voxel", "affine", "interval"))
        image = image.reorder_axes("SXYZT*")
    dtype = {"bool": "uint8", "float16": "float32"}.get(image.values.dtype.name)
    return replace(image, values=lazy.cast_array(image.values, dtype)) if dtype else image


def write_image(stream: BinaryIO, image: Picture, path: Path) -> None:
    source = image.native.get("nrrd") or _build_header(image)
    header = {name: value for name, value in source.items() if name not in STALE_FIELDS}
    header.pop(history.KEY, None)
    header["encoding"] = "raw" if source.get("encoding", "raw") == "raw" else "gzip"
    if image.history:
        header[history.KEY] = history.encode_record(image.history)
    nrrd.write(stream, lazy.load_array(image.values), header, compression_level=1)


def _parse_dimensions(header: dict[str, Any]) -> list[Dimension]:
    rank, directions = header["dimension"], header.get("space directions")
    kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * rank)]
    dimensions = []
    for axis, (kind, step, unit) in enumerate(zip(kinds, *_parse_steps(header), strict=True)):
        has_direction = directions is None or not np.isnan(directions[axis]).any()
        if kind == "time" or get_seconds_per_unit(unit):
            role = "time"
        elif kind in SPATIAL_KINDS and has_direction:
            role = "space"
        else:
            role = "colour" if kind in COLOUR_KINDS else "channel"
        dimensions.append(Dimension(kind=role, unit=unit, step=step))
    return dimensions


def _parse_space(header: dict[str, Any]) -> tuple[tuple[int, ...] | None, list[str]]:
    """Return the RAS signs of the world frame, if any, and the unit of each world coordinate."""
    signs = RAS_SIGNS.get(header.get("space", "").lower().removesuffix("-time"))
    coordinate_count = np.shape(header.get("space directions", [[]]))[1]
    units = [*header.get("space units", []), *[""] * coordinate_count][:coordinate_count]
    # As in ITK and Slicer, the default unit of an anatomical frame is the millimetre.
    default = next(filter(get_metres_per_unit, header.get("units", [])), "mm" * bool(signs))
    return signs, [unit or default * (index < 3) for index, unit in enumerate(units)]


def _parse_steps(header: dict[str, Any]) -> tuple[list[float], list[str]]:
    """Return the step and the unit of each axis. A step that is not declared is NaN."""
    rank, space_units = header["dimension"], np.array(_parse_space(header)[1], object)
    steps = list(header.get("spacings", [math.nan] * rank))
    units = [*header.get("units", []), *[""] * rank][:rank]
    for axis, direction in enumerate(header.get("space directions", [])):
        if np.isnan(direction).any() or not direction.any():
            continue
        components, names = direction[direction != 0], space_units[direction != 0]
        if all(factors := [get_metres_per_unit(name) for name in names]):
            components, names = components * factors, ["m"]
        steps[axis], units[axis] = math.hypot(*components), names[0] * (len(set(names)) == 1)
    return steps, units


def _parse_affine(header: dict[str, Any], axes: str) -> np.ndarray | None:
    signs, units = _parse_space(header)
    if not (signs and units and set(axes) >= set(SPATIAL_LETTERS)):
        return None
    directions = [header["space directions"][axes.index(axis)] for axis in "XYZ"]
    columns = np.array([*directions, header.get("space origin", [0] * len(units))])[:, :3]
    to_millimetres = [1e3 * (get_metres_per_unit(unit) or 1e-3) for unit in units[:3]]
    return np.vstack([(columns * signs * to_millimetres).T, [0, 0, 0, 1]])


def _match_world_axes(image: Picture) -> Picture:
    """Give an oriented image one axis for each world coordinate, which ITK requires."""
    if image.affine is None:
        return image
    if "T" in image.axes and image.shape[image.axes.index("T")] == 1:  # NIfTI's axis before C.
        values = lazy.take_plane(image.values, image.axes.index("T"), 0)
        image = replace(image, values=values, axes=image.axes.replace("T", ""))
    for axis in "XYZ":
        if axis not in image.axes:
            values = lazy.merge_axes(image.values, 0, 0)
            image = replace(image, values=values, axes=axis + image.axes)
    return image


def _build_header(image: Picture) -> dict[str, Any]:
    """Return the header for an image from another format."""
    colour_kinds = {3: "RGB-color", 4: "RGBA-color"} if image.colour else {}
    kinds = dict.fromkeys(SPATIAL_LETTERS, "domain")
    kinds |= {"T": "time", "S": colour_kinds.get(image.sample_count, "list")}
    header: dict[str, Any] = {"kinds": [kinds.get(axis, "list") for axis in image.axes]}
    if image.affine is not None:
        return header | _build_space_fields(image, image.affine)
    steps = {axis: step * 1e3**image.metric for axis, step in image.voxel.items()}
    units = dict.fromkeys(steps, "mm") if image.metric else {}
    if image.interval:
        steps["T"], units["T"] = image.interval, "s"
    if steps:
        header["spacings"] = [steps.get(axis, np.nan) for axis in image.axes]
    if units:
        header["units"] = [units.get(axis, "") for axis in image.axes]
    return header


def _build_space_fields(image: Picture, affine: np.ndarray) -> dict[str, Any]:
    """Return the orientation. ITK counts time as a domain axis, so it needs a world coordinate."""
    has_time = "T" in image.axes
    matrix = np.zeros((5, 3 + has_time))  # The directions of X, Y, Z and T, and the origin.
    matrix[[0, 1, 2, 4], :3] = affine[:3].T * RAS_SIGNS["lps"]
    matrix[3, 3:] = image.interval or 1
    directions, no_direction = dict(zip("XYZT", matrix, strict=False)), matrix[0] * np.nan
    return {
        "space": "left-posterior-superior" + "-time" * has_time,
        "space directions": np.array([directions.get(a, no_direction) for a in image.axes]),
        "space units": ["mm"] * 3 + ["s" if image.interval else ""] * has_time,
        "space origin": matrix[4],
    }
