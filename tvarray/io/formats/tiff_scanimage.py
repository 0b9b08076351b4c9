"""The axes and calibration in the header of a ScanImage TIFF.

The pages are ordered by volume, slice, frame and channel, and the channel varies fastest. A fast
Z scan may append flyback frames to each volume.
"""

import math
import re
from typing import Any, NamedTuple

import numpy as np

#: Matches a header line. The key excludes the prefix, which depends on the version.
HEADER_LINE = re.compile(r"^(?:state\.acq\.|(?:scanimage\.)?SI\d?\.)?([\w.]+) *= *(.*)$", re.M)
NUMBER = re.compile(r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?", re.I)
#: The keys of each quantity, from the newest version of ScanImage to version 3.
SLICE_KEYS = "hStackManager.actualNumSlices hStackManager.numSlices stackNumSlices numberOfZSlices"
FRAME_KEYS = "hStackManager.framesPerSlice acqNumFrames numberOfFrames"
AVERAGING_KEYS = "hScan2D.logAverageFactor acqNumAveragedFrames numAvgFramesSave"
FRAME_RATE_KEYS = "hRoiManager.scanFrameRate scanFrameRate frameRate"
Z_STEP_KEYS = (
    "hStackManager.actualStackZStepSize hStackManager.stackZStepSize stackZStepSize zStepSize"
)


class ScanLayout(NamedTuple):
    """The page index of each plane, the `axes` of those indices, and other `Picture` fields."""

    page_indices: np.ndarray
    axes: str
    fields: dict[str, Any]


class Header(dict[str, str]):
    """The MATLAB expressions of a header, by key."""

    def get_numbers(self, keys: str) -> list[float]:
        """Return the finite numbers of the first of the space-separated `keys` that has any."""
        matches = (NUMBER.findall(self.get(key, "")) for key in keys.split())
        return [float(text) for text in next(filter(None, matches), [])]

    def get_number(self, keys: str, default: float = 0) -> float:
        return next(iter(self.get_numbers(keys)), default)

    def get_count(self, keys: str) -> int:
        return max(1, int(self.get_number(keys)))

    def is_enabled(self, key: str, default: bool = False) -> bool:
        return self[key].strip() in ("true", "1") if key in self else default


def is_scanimage_series(stack: Any) -> bool:
    """Return whether no other description, such as ImageJ's, defines the axes of `stack`."""
    return bool(stack.keyframe.is_scanimage and stack.kind in ("scanimage", "uniform", "generic"))


def read_header_text(page: Any) -> str:
    """Return the header, which is in the Software tag since 2016, and in the description before."""
    software = page.software if page.software.startswith("SI.") else ""
    return "\n".join(f"{software}\n{page.description}".strip().splitlines())


def parse_layout(page: Any, page_count: int) -> ScanLayout:
    """Return the layout of a file with `page_count` pages, whose first is `page`."""
    header = Header(HEADER_LINE.findall(read_header_text(page)))
    saved_channels = header.get_numbers("hChannels.channelSave channelsSave")
    channel_count = len(saved_channels) or header.get_count("numberOfChannelsSave")
    if page_count % channel_count:
        raise ValueError(f"its {page_count} pages are no multiple of its {channel_count} channels")
    indices, axes = _arrange_frames(header, np.arange(page_count).reshape(-1, channel_count))
    axes = "".join(a for a, length in zip(axes, indices.shape, strict=True) if length > 1)
    fields = _parse_calibration(header, page, axes) | {"optics": ({"kind": "two-photon"},)}
    names = re.findall(r"'([^']*)'", header.get("hChannels.channelName", ""))
    if "C" in axes and saved_channels and all(1 <= n <= len(names) for n in saved_channels):
        fields["channels"] = tuple(names[int(number) - 1] for number in saved_channels)
    if indices.size < page_count:
        fields["dropped"] = ("the flyback frames",)
    return ScanLayout(indices.squeeze(), axes, fields)


def _arrange_frames(header: Header, indices: np.ndarray) -> tuple[np.ndarray, str]:
    """Split the first axis of the page `indices`, of shape (frames, channels)."""
    slice_count, averaged_count = header.get_count(SLICE_KEYS), header.get_count(AVERAGING_KEYS)
    if slice_count == 1 or not header.is_enabled("hStackManager.enable", default=True):
        return indices, "TC"
    frames_per_slice = max(1, header.get_count(FRAME_KEYS) // averaged_count)
    frames_per_volume = slice_count * frames_per_slice
    period = frames_per_volume + _count_flyback_frames(header)
    # An acquisition that is split into several files may continue within a volume.
    first_frame = (header.get_count("frameNumberAcquisition") - 1) // averaged_count
    if len(indices) < frames_per_volume and not len(indices) % frames_per_slice:
        frames_per_volume = period = len(indices)  # The stack was aborted after a slice.
    if len(indices) % period or first_frame % period:
        return indices, "QC"
    volumes = indices.reshape(-1, period, indices.shape[1])[:, :frames_per_volume]
    volumes = volumes.reshape(len(volumes), -1, frames_per_slice, indices.shape[1])
    return volumes, "TZQC" if len(volumes) > 1 else "QZTC"


def _count_flyback_frames(header: Header) -> int:
    if total := header.get_number("hStackManager.numFramesPerVolumeWithFlyback"):
        return max(0, int(total - header.get_number("hStackManager.numFramesPerVolume", total)))
    if header.is_enabled("hFastZ.enable") and header.is_enabled("hFastZ.discardFlybackFrames"):
        return max(0, int(header.get_number("hFastZ.numDiscardFlybackFrames")))
    return 0


def _parse_calibration(header: Header, page: Any, axes: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    rate = header.get_number(FRAME_RATE_KEYS) / header.get_count(AVERAGING_KEYS)
    if axes.startswith("TZ"):  # The volume rate applies only to a fast Z scan.
        rate = header.get_number("hRoiManager.scanVolumeRate") * header.is_enabled("hFastZ.enable")
    if "T" in axes and rate > 0:
        fields["interval"] = 1 / rate
    steps_um = {}
    corners = header.get_numbers("hRoiManager.imagingFovUm")
    if len(corners) == 8 and not header.is_enabled("hRoiManager.mroiEnable"):
        steps_um["X"] = math.dist(corners[0:2], corners[2:4]) / page.imagewidth
        steps_um["Y"] = math.dist(corners[2:4], corners[4:6]) / page.imagelength
    if "Z" in axes and "arbitrary" not in header.get("hStackManager.stackDefinition", ""):
        steps_um["Z"] = abs(header.get_number(Z_STEP_KEYS))
    # Without a field of view, the resolution tags hold a constant 72 dpi.
    voxel = {axis: step * 1e-6 for axis, step in steps_um.items() if step}
    return fields | {"voxel": voxel, "metric": bool(voxel)}
