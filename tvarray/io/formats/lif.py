"""Leica LIF. Each image of a project is a series."""

import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import Any

import liffile
import numpy as np
from PIL import ImageColor

from tvarray.io.acquisition import Acquisition
from tvarray.io.axes import AXIS_LETTERS, resolve_duplicate_axes
from tvarray.io.axis_resolver import convert_named_steps, measure_coordinate_step
from tvarray.io.optics_metadata import build_optics
from tvarray.io.picture import Picture
from tvarray.io.validation import SeriesSelector, UnsupportedFileError, select_series
from tvarray.storage import lazy_operations as lazy

#: Emission and excitation sweeps map to channels; angles and tiles map to tifffile's letters.
EXTRA_AXIS_LETTERS = {"λ": "C", "Λ": "C", "A": "A", "M": "R"}
#: The `psf` argument that the coordinates of each sweep give.
SWEPT_OPTICS = {"λ": "wavelength", "Λ": "excitation"}
#: The lookup tables whose brightest colour has another name in CSS.
CSS_NAME_BY_LUT = {"green": "lime", "gray": "white", "grey": "white"}


def read_image(path: Path, series: SeriesSelector) -> Picture:
    with liffile.LifFile(path) as file:
        index = select_series(path, [image.path for image in file.images], series)
        image = file.images[index]
        if image.is_flim:
            raise UnsupportedFileError(
                f"Series {index} of {path} contains photon arrival times, not an image. "
                "Choose another with series=."
            )
        shape, dtype, dims = image.shape, image.dtype, image.dims
        leading_ndim = len(dims) - len(image.frames.frame_dims)
        steps = {
            axis: (measure_coordinate_step(image.coords[axis]), "s" if axis == "T" else "m")
            for axis in image.coords.keys() & set("TZYX")
        }
        if image.memory_block.size < image.nbytes:
            raise ValueError("the image has fewer values than its header declares")
        axes = resolve_duplicate_axes(
            axis if axis in set(AXIS_LETTERS) else EXTRA_AXIS_LETTERS.get(axis, "Q")
            for axis in dims
        )
        acquisition, optics = _parse_acquisition(image, axes), _parse_optics(image, axes)
    reader = partial(_read_frames, path.resolve(), index, dims[:leading_ndim])
    return Picture(
        lazy.from_plane_reader(shape, dtype, leading_ndim, reader),
        axes,
        colour="S" in dims,
        **convert_named_steps(axes, steps),
        optics=optics,
        acquisition=acquisition,
        dropped=("the rest of the LIF's metadata",),
        read_bytes=math.prod(shape[leading_ndim:]) * dtype.itemsize,
    )


def _parse_acquisition(image: Any, axes: str) -> Acquisition:
    channels = image.xml_element.findall("./Data/Image/ImageDescription/Channels/*")
    channels.sort(key=lambda channel: int(channel.get("BytesInc", 0)))
    colours = tuple(_parse_colour(channel.get("LUTName", "")) for channel in channels)
    acquisition = Acquisition(colours=colours * ("S" not in axes))
    try:
        times = image.timestamps
    except (KeyError, OverflowError, ValueError):  # They are optional.
        return acquisition
    sizes = {a: n for a, n in zip(axes, image.shape, strict=True) if a not in "YXS"}
    if times is None or len(times) != math.prod(sizes.values()):
        return acquisition
    seconds = ((times - times[0]) / np.timedelta64(1, "s")).reshape([*sizes.values()])
    is_dated = times[0] < np.datetime64("9999")  # An unset time stamp wraps around.
    start = times[0].item().replace(tzinfo=UTC) if is_dated else None
    return replace(acquisition, start=start, time_axes="".join(sizes), seconds=seconds)


def _parse_colour(lut_name: str) -> tuple[int, ...] | None:
    name = CSS_NAME_BY_LUT.get(lut_name.lower(), lut_name.lower())
    return ImageColor.getrgb(name) if name in ImageColor.colormap else None


def _parse_optics(image: Any, axes: str) -> tuple[dict[str, Any], ...]:
    """A scanner stores detector bands instead of wavelengths, so only a sweep gives those."""
    setting = next((e for e in image.xml_element.iter() if e.get("NumericalAperture")), None)
    if setting is None:
        return ()
    na, index = setting.get("NumericalAperture"), setting.get("RefractionIndex")
    build = partial(build_optics, na, index, pinhole=setting.get("PinholeAiry"))
    channel_axis = image.dims[axes.index("C")] if "C" in axes else None
    if channel_axis in SWEPT_OPTICS:
        lengths_um = [1e6 * float(length) for length in image.coords.get(channel_axis, [])]
        if min(lengths_um, default=0) > 0:
            return tuple(
                build(mode=setting.tag) | {SWEPT_OPTICS[channel_axis]: n} for n in lengths_um
            )
    methods = [e.get("ContrastingMethodName") for e in setting.iter("WideFieldChannelInfo")]
    if len(methods) == image.sizes.get(channel_axis, 1):
        return tuple(build(mode=method) for method in methods)
    return (build(mode=setting.tag),)


def _read_frames(
    path: Path, series: int, dims: tuple[str, ...], indices: list[tuple[int, ...]]
) -> Iterator[np.ndarray]:
    with liffile.LifFile(path) as file:
        image: Any = file.images[series]
        for index in indices:
            yield image.frame(**dict(zip(dims, index, strict=True)))
