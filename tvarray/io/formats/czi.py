"""Zeiss CZI. Each scene is a series, and mosaic tiles are assembled into one image."""

import math
import re
import struct
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import czifile
import imagecodecs
import numpy as np

from tvarray.io.acquisition import Acquisition
from tvarray.io.axes import resolve_duplicate_axes
from tvarray.io.axis_resolver import convert_named_steps
from tvarray.io.optics_metadata import build_optics
from tvarray.io.picture import Picture
from tvarray.io.validation import (
    SeriesSelector,
    UnsupportedFileError,
    require_file_size,
    select_series,
)
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.lazy_array import LazyArray

#: The czifile releases of 2026 have a new API and need Python 3.12. Python 3.11 uses the old API.
HAS_NEW_API = hasattr(czifile, "CziImage")
#: Other axes precede AXIS_ORDER. Phase (H) and rotation (R) map to tifffile's letters.
AXIS_ORDER, TIFFFILE_LETTERS = "TCZYXS", {"H": "P", "R": "A"}
ZSTD, ZSTD_WITH_HEADER = 5, 6
CHANNEL_XPATH = ".//Image/Dimensions/Channels/Channel"
OBJECTIVE_XPATH = ".//Instrument/Objectives/Objective"
MODE_TAGS = ("AcquisitionMode", "ContrastMethod", "IlluminationType")
#: In Airy units: one detector element, which replaces the open physical pinhole.
AIRYSCAN_PINHOLE = 0.2
#: The bytes of an attachment segment that precede its data.
ATTACHMENT_HEADER_BYTES = 32 + 256


class Subblock(NamedTuple):
    """A subblock's directory index and scene, and its `start` and `size` along each axis."""

    entry_index: int
    scene: int
    start: dict[str, int]
    size: dict[str, int]


def read_image(path: Path, series: SeriesSelector) -> Picture:
    with czifile.CziFile(path) as file:
        require_file_size(path, max(file.header.directory_position, file.header.metadata_position))
        entries, xml = file.subblock_directory, ElementTree.fromstring(file.metadata() or "<a/>")
        seconds = _read_time_stamps(path, file)
    # Skip pyramid levels. Where tiles overlap, the higher mosaic index takes precedence.
    base_indices = [i for i, entry in enumerate(entries) if entry.stored_shape == entry.shape]
    base_indices.sort(key=lambda index: entries[index].mosaic_index or 0)
    if entries and not base_indices:
        raise UnsupportedFileError(
            f"{path} has no full-resolution level. Export it from ZEN as a TIFF."
        )
    blocks = [_parse_entry(index, entries[index]) for index in base_indices]
    scenes = sorted({block.scene for block in blocks})
    names = {int(e.get("Index", -1)): e.get("Name", "") for e in xml.iterfind(".//Scenes/Scene")}
    scene = scenes[select_series(path, [names.get(scene, "") for scene in scenes], series)]
    blocks = [block for block in blocks if block.scene == scene]
    if len({block.size["S"] for block in blocks}) > 1:
        raise UnsupportedFileError(f"{path} mixes grey and colour channels. Split them in ZEN.")

    origin = {a: min(block.start[a] for block in blocks) for a in blocks[0].start}
    sizes = {a: max(b.start[a] + b.size[a] for b in blocks) - origin[a] for a in origin}
    axes = sorted((a for a in sizes if sizes[a] > 1 or a in "YX"), key=AXIS_ORDER.find)
    dtype = np.result_type(*{np.dtype(entries[b.entry_index].dtype).base for b in blocks})
    spans = {axis: range(origin[axis], origin[axis] + sizes[axis]) for axis in axes}
    reader = partial(_read_region, path.resolve(), blocks, spans, dtype)
    steps = {
        e.get("Id", ""): (e.findtext("Value"), "m") for e in xml.iterfind(".//Scaling/*/Distance")
    }
    channels = [e.get("Name", "") for e in xml.iterfind(CHANNEL_XPATH)]
    steps["T"] = xml.findtext(".//Image/Dimensions/T/Positions/Interval/Increment"), "s"
    letters = resolve_duplicate_axes(
        a if a in AXIS_ORDER else TIFFFILE_LETTERS.get(a, "Q") for a in axes
    )
    return Picture(
        LazyArray(tuple(map(len, spans.values())), dtype, reader),
        letters,
        colour="S" in axes,
        alpha=(3,) * (sizes["S"] == 4),
        **convert_named_steps(letters, steps),
        channels=tuple(channels) * ("C" in axes and len(channels) == sizes["C"]),
        optics=tuple(_parse_optics(xml, e) for e in xml.iterfind(CHANNEL_XPATH)),
        acquisition=_parse_acquisition(xml, seconds, sizes.get("T", 1)),
        dropped=("the rest of the CZI's metadata",),
        read_bytes=2 * dtype.itemsize * max(math.prod(block.size.values()) for block in blocks),
    )


def _read_time_stamps(path: Path, file: Any) -> np.ndarray:
    """Return the seconds in the TimeStamps attachment, which has a size, a count and doubles."""
    if not getattr(file.header, "attachment_directory_position", 0):
        return np.empty(0)
    with suppress(ValueError, struct.error), path.open("rb") as stream:  # It is optional.
        for entry in file.attachment_directory:
            if entry.name == "TimeStamps":
                stream.seek(entry.file_position + ATTACHMENT_HEADER_BYTES)
                _, count = struct.unpack("<II", stream.read(8))
                return np.frombuffer(stream.read(min(8 * count, path.stat().st_size)), "<f8")
    return np.empty(0)


def _parse_acquisition(
    xml: ElementTree.Element, seconds: np.ndarray, frame_count: int
) -> Acquisition:
    channels = xml.findall(CHANNEL_XPATH)
    displayed = {e.get("Id"): e for e in xml.iterfind(".//DisplaySetting/Channels/Channel")}
    colours = [
        displayed.get(e.get("Id", ""), e).findtext("Color") or e.findtext("Color") for e in channels
    ]
    acquisition = Acquisition(colours=tuple(map(_parse_colour, colours)))
    with suppress(ValueError):
        start = datetime.fromisoformat(xml.findtext(".//Image/AcquisitionDateAndTime", ""))
        acquisition = replace(acquisition, start=start)
    with suppress(ValueError):
        offsets = xml.findtext(".//Image/Dimensions/T/Positions/List/Offsets", "").split()
        seconds = seconds if len(seconds) == frame_count else np.array(offsets, float)
    if len(seconds) != frame_count or frame_count == 1:
        return acquisition
    return replace(acquisition, time_axes="T", seconds=seconds - seconds[0])


def _parse_colour(text: str | None) -> tuple[int, ...] | None:
    """Parse #AARRGGBB or #RRGGBB."""
    match = re.fullmatch(r"#(?:[\da-f]{2})?([\da-f]{6})", (text or "").strip(), re.IGNORECASE)
    return tuple(bytes.fromhex(match[1])) if match else None


def _parse_optics(xml: ElementTree.Element, channel: ElementTree.Element) -> dict[str, Any]:
    is_airyscan = "airyscan" in channel.findtext("ChannelType", "").lower()
    return build_optics(
        xml.findtext(f"{OBJECTIVE_XPATH}/LensNA"),
        xml.findtext(".//Image/ObjectiveSettings/RefractiveIndex"),
        xml.findtext(f"{OBJECTIVE_XPATH}/Immersion"),
        " ".join(channel.findtext(tag, "") for tag in MODE_TAGS),
        (channel.findtext("EmissionWavelength"), channel.findtext("ExcitationWavelength")),
        AIRYSCAN_PINHOLE if is_airyscan else channel.findtext("PinholeSizeAiry"),
    )


def _parse_entry(index: int, entry: Any) -> Subblock:
    # The old API uses S for scenes and 0 for samples. The new API uses S for samples.
    names = entry.dims if HAS_NEW_API else entry.axes.replace("S", "#").replace("0", "S")
    start, size = (dict(zip(names, map(int, v), strict=True)) for v in (entry.start, entry.shape))
    size.pop("#", None)
    return Subblock(index, entry.scene_index if HAS_NEW_API else start.pop("#", 0), start, size)


def _read_region(
    path: Path, blocks: list[Subblock], spans: dict[str, range], dtype: np.dtype, key: lazy.SliceKey
) -> np.ndarray:
    requested = {a: np.array(spans[a][span]) for a, span in zip(spans, key, strict=True)}
    values = np.zeros([len(indices) for indices in requested.values()], dtype)
    with czifile.CziFile(path) as file:
        for block in blocks:
            overlap = {
                a: slice(*indices.searchsorted([block.start[a], block.start[a] + block.size[a]]))
                for a, indices in requested.items()
            }
            if all(selection.start < selection.stop for selection in overlap.values()):
                names = [axis for axis in block.size if axis in spans]
                tile = _decode_subblock(file, block).reshape([block.size[axis] for axis in names])
                tile_key = np.ix_(*(requested[a][overlap[a]] - block.start[a] for a in names))
                permutation = [names.index(axis) for axis in spans]
                values[tuple(overlap.values())] = tile[tile_key].transpose(permutation)
    return values


def _decode_subblock(file: Any, block: Subblock) -> np.ndarray:
    entry = file.subblock_directory[block.entry_index]
    if HAS_NEW_API:
        return np.asarray(entry.read_segment_data(file).data())
    if entry.compression not in (ZSTD, ZSTD_WITH_HEADER):
        return np.asarray(entry.data_segment().data())
    # The old API cannot decode Zstandard. The first header byte is the header length; the rest
    # flags whether all low bytes precede all high bytes.
    compressed = entry.data_segment().data(raw=True)
    header = compressed[: compressed[0]] if entry.compression == ZSTD_WITH_HEADER else b""
    raw_bytes = np.frombuffer(imagecodecs.zstd_decode(compressed[len(header) :]), np.uint8)
    if header[1:] == b"\1\1":
        raw_bytes = raw_bytes.reshape(2, -1).T.ravel()
    tile = raw_bytes.view(np.dtype(entry.dtype).base).reshape(entry.shape)
    return tile[..., [2, 1, 0, 3][: block.size["S"]]] if block.size["S"] > 1 else tile
