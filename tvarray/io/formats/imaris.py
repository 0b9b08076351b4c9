"""Imaris 5.5 files: HDF5 with one padded volume for each time point and channel."""

import math
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tvarray.io.axes import METRES_PER_UNIT
from tvarray.io.formats import hdf5_links
from tvarray.io.optics_metadata import build_optics
from tvarray.io.picture import Picture
from tvarray.io.validation import SeriesSelector, UnsupportedFileError, select_series
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.lazy_array import LazyArray

AXES = "TCZYX"


def read_image(path: Path, series: SeriesSelector) -> Picture:
    with h5py.File(path.resolve()) as file:
        names = [name for name in file if name.rstrip("0123456789") == "DataSet"]
        names.sort(key=lambda name: (len(name), name))
        name = names[select_series(path, names, series)]
        level = f"{name}/ResolutionLevel 0"
        time_count = _count_members(file[level], "TimePoint")
        channel_count = _count_members(file[f"{level}/TimePoint 0"], "Channel")
        info_name = name.replace("DataSet", "DataSetInfo")
        info = _read_section(file, f"{info_name}/Image")
        times = _read_section(file, f"{info_name}/TimeInfo")
        channels = [_read_section(file, f"{info_name}/Channel {c}") for c in range(channel_count)]
        first_group = _read_section(file, f"{level}/TimePoint 0/Channel 0")
        sides = [int(first_group.get(f"ImageSize{axis}") or info[axis]) for axis in "ZYX"]
        shape = (time_count, channel_count, *sides)
        dtype, chunk_size, dependencies = _validate_volumes(path, file, level, shape)
    values = LazyArray(shape, dtype, partial(_read_region, path.resolve(), level, shape, dtype))
    axes = AXES
    for axis in reversed(range(3)):
        if shape[axis] == 1:
            values, axes = lazy.take_plane(values, axis, 0), axes.replace(AXES[axis], "")
    unit = METRES_PER_UNIT.get(info.get("Unit") or "um")
    steps = {a: _parse_extent(info, index) / sides[2 - index] for index, a in enumerate("XYZ")}
    channel_names = tuple(channel.get("Name", "") for channel in channels)
    return Picture(
        values,
        axes,
        voxel={a: step * (unit or 1) for a, step in steps.items() if a in axes and step > 0},
        metric=bool(unit),
        interval=_estimate_interval(
            [times.get(f"TimePoint{t + 1}", "") for t in range(time_count)]
        ),
        channels=channel_names * ("C" in axes and any(channel_names)),
        optics=tuple(_parse_optics(info, channel) for channel in channels),
        dropped=("the rest of the Imaris file's metadata",),
        read_bytes=chunk_size * dtype.itemsize,
        in_blocks=True,
        linked_paths=hdf5_links.list_external_paths(dependencies, path),
    )


def _count_members(group: Any, prefix: str) -> int:
    return sum(name.startswith(f"{prefix} ") for name in group)


def _read_section(file: Any, name: str) -> dict[str, str]:
    """Return the attributes of a group, each of which is stored as an array of characters."""
    group, texts = hdf5_links.get_node(file, name), {}
    for key, value in group.attrs.items() if group is not None else ():
        if (characters := np.asarray(value)).dtype.kind != "S":
            texts[key] = "".join(hdf5_links.read_strings(group, key)).strip()
            continue
        content = characters.tobytes().strip(b"\0 ")
        try:
            texts[key] = content.decode()
        except UnicodeDecodeError:
            texts[key] = content.decode("latin-1")
    return texts


def _format_volume_name(level: str, time_index: int, channel_index: int) -> str:
    return f"{level}/TimePoint {time_index}/Channel {channel_index}/Data"


def _validate_volumes(
    path: Path, file: Any, level: str, shape: tuple[int, ...]
) -> tuple[np.dtype, int, set[hdf5_links.DatasetPath]]:
    """Return the common dtype, the largest chunk size, and the datasets that are read."""
    dtypes, chunk_size, dependencies = set(), 0, set()
    for indices in np.ndindex(shape[:2]):
        name = _format_volume_name(level, *indices)
        dataset = hdf5_links.open_dataset(file, name)
        if dataset is None or dataset.ndim != 3 or np.less(dataset.shape, shape[2:]).any():
            raise UnsupportedFileError(
                f"{path} is incomplete: {name} is absent or smaller than the image {shape[2:]}."
            )
        dependencies |= hdf5_links.validate_storage(dataset)
        dtypes.add(dataset.dtype)
        chunk_size = max(chunk_size, math.prod(dataset.chunks or [0]))
    return np.result_type(*dtypes), chunk_size, dependencies


def _parse_extent(info: dict[str, str], index: int) -> float:
    """Return the distance between the outer faces of the image along X, Y or Z, or 0."""
    try:
        return abs(float(info[f"ExtMax{index}"]) - float(info[f"ExtMin{index}"]))
    except (KeyError, ValueError):
        return 0.0


def _estimate_interval(time_stamps: Sequence[str]) -> float | None:
    try:
        times = [datetime.fromisoformat(text) for text in time_stamps]
    except ValueError:
        return None
    seconds = [(time - times[0]).total_seconds() for time in times]
    interval = float(np.median(np.diff(seconds))) if seconds[1:] else 0.0
    return interval if interval > 0 else None


def _parse_optics(info: dict[str, str], channel: dict[str, str]) -> dict[str, Any]:
    """Writers disagree on the unit of the pinhole, so it is omitted."""
    settings = info | {key: text for key, text in channel.items() if text}
    wavelengths = [settings.get(f"LSM{kind}Wavelength", "") for kind in ("Emission", "Excitation")]
    emission, excitation = (text.removesuffix("nm") for text in wavelengths)
    return build_optics(
        settings.get("NumericalAperture"),
        settings.get("RefractionIndexImmersion"),
        mode=settings.get("MicroscopeMode"),
        wavelengths_nm=(emission, excitation),
    )


def _read_region(
    path: Path, level: str, shape: tuple[int, ...], dtype: np.dtype, key: lazy.SliceKey
) -> np.ndarray:
    # Explicit stops exclude the padding.
    ranges = [range(length)[span] for length, span in zip(shape, key, strict=True)]
    volume_key = tuple(slice(r.start, r.stop, r.step) for r in ranges[2:])
    values = np.empty([len(indices) for indices in ranges], dtype)
    with h5py.File(path) as file:
        for row, column in np.ndindex(values.shape[:2]):
            name = _format_volume_name(level, ranges[0][row], ranges[1][column])
            file[name].read_direct(values[row, column], volume_key)
    return values
