"""Nikon ND2. Each stage position is a series."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import nd2
import numpy as np

from tvarray.io.acquisition import Acquisition
from tvarray.io.axes import AXIS_LETTERS
from tvarray.io.axis_resolver import convert_named_steps
from tvarray.io.optics_metadata import build_optics, convert_to_airy_units
from tvarray.io.picture import Picture
from tvarray.io.validation import SeriesSelector, select_series
from tvarray.storage import lazy_operations as lazy

#: The axes within one frame. The frames are numbered along all the others, in row-major order.
FRAME_AXES = "CYXS"
J2000, J2000_JULIAN_DAY = datetime(2000, 1, 1, 12, tzinfo=UTC), 2451545.0
#: The Julian days of 1970 to 2100. A file without a date holds another number.
MIN_JULIAN_DAY, MAX_JULIAN_DAY = 2440588, 2488070


def read_image(path: Path, series: SeriesSelector) -> Picture:
    with nd2.ND2File(path) as file:
        sizes, dtype, loops = dict(file.sizes), file.dtype, file.experiment
        voxel_um = file.voxel_size()
        channels = getattr(file.metadata, "channels", None) or []
        start, seconds = _read_times(file) if channels else (None, [])
    position = select_series(path, [""] * sizes.get("P", 1), series)
    loop_sizes = {axis: length for axis, length in sizes.items() if axis not in FRAME_AXES}
    frame_indices = np.arange(math.prod(loop_sizes.values())).reshape([*loop_sizes.values()])
    if sizes.pop("P", None):
        frame_indices = np.asarray(frame_indices.take(position, list(loop_sizes).index("P")))
    shape = tuple(sizes.values())
    # nd2 reports a step of 1 µm for an uncalibrated axis.
    flags = channels[0].volume.axesCalibrated if channels else [h != 1 for h in voxel_um]
    steps = {a: (h, "µm") for a, h, is_set in zip("XYZ", voxel_um, flags, strict=True) if is_set}
    periods = (loop.parameters.periodMs for loop in loops if loop.type == "TimeLoop")
    steps["T"] = next(periods, 0), "ms"
    axes = "".join(axis if axis in AXIS_LETTERS else "Q" for axis in sizes)
    # An aborted acquisition has fewer time stamps than frames.
    padded_seconds = np.array([*seconds, np.nan])
    acquisition = Acquisition(
        colours=tuple(tuple(c.channel.color[:3]) for c in channels) * ("S" not in sizes),
        start=start,
        time_axes=axes[: frame_indices.ndim],
        seconds=np.asarray(padded_seconds.take(frame_indices, mode="clip")),
    )
    return Picture(
        lazy.from_plane_reader(
            shape, dtype, frame_indices.ndim, partial(_read_frames, path.resolve(), frame_indices)
        ),
        axes,
        colour="S" in sizes,
        alpha=(3,) * (sizes.get("S") == 4),
        **convert_named_steps(axes, steps),
        channels=tuple(channel.channel.name for channel in channels) * ("C" in sizes),
        optics=tuple(map(_parse_optics, channels)),
        acquisition=acquisition,
        dropped=("the rest of the ND2's metadata",),
        read_bytes=2 * math.prod(shape[frame_indices.ndim :]) * dtype.itemsize,
    )


def _read_times(file: Any) -> tuple[datetime | None, list[float]]:
    """Return the start of the acquisition, and the seconds from then to each frame."""
    try:
        # Events without an index, such as stimulations, are not frames.
        seconds = [event["Time [s]"] for event in file.events() if "Index" in event]
        time = file.frame_metadata(0).channels[0].time
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # They are optional.
        return None, []
    if not MIN_JULIAN_DAY < time.absoluteJulianDayNumber < MAX_JULIAN_DAY:
        return None, seconds
    days = time.absoluteJulianDayNumber - J2000_JULIAN_DAY
    return J2000 + timedelta(days, milliseconds=-time.relativeTimeMs), seconds


def _parse_optics(channel: Any) -> dict[str, Any]:
    microscope, spectrum = channel.microscope, channel.channel
    optics = build_optics(
        microscope.objectiveNumericalAperture,
        microscope.immersionRefractiveIndex,
        mode=" ".join(microscope.modalityFlags),
        wavelengths_nm=(spectrum.emissionLambdaNm, spectrum.excitationLambdaNm),
    )
    if optics.get("kind") not in ("confocal", "spinning-disk"):
        return optics
    # The zoom of a scanner does not magnify the image on its pinhole.
    diameter, magnification = microscope.pinholeDiameterUm, microscope.objectiveMagnification
    return optics | convert_to_airy_units(diameter, magnification, optics)


def _read_frames(
    path: Path, frame_indices: np.ndarray, indices: list[tuple[int, ...]]
) -> Iterator[np.ndarray]:
    with nd2.ND2File(path) as file:
        # Colour samples are stored in BGR order.
        sample_order = [2, 1, 0, 3][: file.sizes["S"]] if file.is_rgb else slice(None)
        for index in indices:
            # read_frame returns a view of the open file.
            yield file.read_frame(frame_indices[index])[..., sample_order].copy()
