"""DICOM: one file, or a series of slices sorted by position."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvarray.io.extensions import list_dicom_files
from tvarray.io.formats.dicom_pixels import COLOUR_PREFIXES, INFLATED_COPY_COUNT, PixelSource
from tvarray.io.formats.dicom_series import Frame, list_series, sort_frames
from tvarray.io.picture import Picture
from tvarray.io.validation import SeriesSelector, select_series
from tvarray.storage import lazy_operations as lazy

#: Maximum deviation from uniform slice spacing, as a fraction of the step. Positions are rounded.
POSITION_TOLERANCE = 0.05


class Plane(NamedTuple):
    """What a worker process needs to read one frame."""

    source: PixelSource
    number: int
    scale: tuple[float, float]
    #: The inclusive range of the stored values that are padding.
    padding: tuple[float, float] | None


def read_image(path: Path, series: SeriesSelector) -> Picture:
    return read_files(list_dicom_files(path) if path.is_dir() else [path], series)


def read_files(paths: Sequence[Path], series: SeriesSelector) -> Picture:
    candidates = list_series(paths)
    names = [candidate.name for candidate in candidates]
    index = select_series(paths[0].parent if paths[1:] else paths[0], names, series)
    frames, lengths = sort_frames(candidates[index].frames)
    lengths = {axis: n for axis, n in lengths.items() if n > 1}
    sources = list(dict.fromkeys(frame.source for frame in frames))
    for source in sources:
        source.require_supported()
    header, dtype = frames[0].header, sources[0].dtype
    colour = header.PhotometricInterpretation.startswith(COLOUR_PREFIXES)
    plane_shape = (header.Rows, header.Columns, *[3] * colour)
    planes = [
        Plane(f.source, f.number, (1.0, 0.0) if colour else f.scale, _parse_padding(f))
        for f in frames
    ]
    inflated_bytes = max(source.inflated_bytes for source in sources)
    return Picture(
        axes="".join(lengths) + "YXS"[: len(plane_shape)],
        colour=colour,
        inverted=header.PhotometricInterpretation == "MONOCHROME1",
        interval=(float(header.get("FrameTime") or 0) / 1e3 or None) if "T" in lengths else None,
        files=tuple(source.path for source in sources),
        read_bytes=2 * math.prod(plane_shape) * dtype.itemsize
        + INFLATED_COPY_COUNT * inflated_bytes,
        **_build_arrays(planes, tuple(lengths.values()), plane_shape),
        **_parse_calibration(frames[: lengths.get("Z", 1)]),
    ).with_dropped("the DICOM tags")


def _parse_padding(frame: Frame) -> tuple[float, float] | None:
    """Return the range from PixelPaddingValue to PixelPaddingRangeLimit, or None."""
    prefix, dtype = frame.source.options["pixel_keyword"].removesuffix("Data"), frame.source.dtype
    value = frame.header.get(f"{prefix}PaddingValue")
    if value is None or frame.header.PhotometricInterpretation.startswith(COLOUR_PREFIXES):
        return None
    limit = frame.header.get(f"{prefix}PaddingRangeLimit")
    bounds = np.array([value, value if limit is None else limit])
    if dtype.kind in "iu":  # Some writers use the VR US for signed pixels, or SS for unsigned ones.
        bounds = bounds.astype(f"{dtype.kind}2")
    return bounds.min().item(), bounds.max().item()


def _build_arrays(
    planes: list[Plane], leading_shape: tuple[int, ...], plane_shape: tuple[int, ...]
) -> dict[str, Any]:
    """Return the lazy `values`, with their `scale`, and `nodata` or a `mask` for any padding."""
    planes_by_index = dict(zip(np.ndindex(leading_shape), planes, strict=True))

    def build_array(dtype: Any, convert: Callable[..., np.ndarray] | None) -> Any:
        reader = partial(_read_planes, planes_by_index, convert)
        return lazy.from_plane_reader(
            leading_shape + plane_shape, dtype, len(leading_shape), reader
        )

    scale, padding, dtype = planes[0].scale, planes[0].padding, planes[0].source.dtype
    # PET and some MRI series have a scale per slice, so they are read as real values.
    if has_common_scale := all(plane.scale == scale for plane in planes):
        fields = {"values": build_array(dtype, None), "scale": scale}
    else:
        fields = {"values": build_array(np.result_type(dtype, np.float32), _apply_scale)}
    if padding and has_common_scale and {p.padding for p in planes} == {(padding[0], padding[0])}:
        fields["nodata"] = padding[:1]
    elif any(plane.padding for plane in planes):
        fields["mask"] = build_array(bool, _find_padding)
    return fields


def _parse_calibration(volume: list[Frame]) -> dict[str, Any]:
    """Return the voxel sizes and the affine of the slices of one `volume`."""
    first = volume[0]
    if not (spacing := first.pixel_spacing):
        return {}
    depth = first.get_pixel_measure("SpacingBetweenSlices")
    depth = depth or first.get_pixel_measure("SliceThickness", 0)
    steps = np.array([spacing[1], spacing[0], abs(depth)], float)
    fields: dict[str, Any] = {"metric": True}
    if all(frame.position is not None for frame in volume):
        positions = np.array([frame.position for frame in volume], float)
        columns = first.directions * np.where(steps, steps, 1)[:, None]
        displacements = np.diff(positions, axis=0)
        if len(displacements):  # With gantry tilt, this is not normal to the slices.
            columns[2] = displacements.mean(0)
            steps[2] = np.median(np.linalg.norm(displacements, axis=1))
        if np.abs(displacements - columns[2]).max(initial=0) <= POSITION_TOLERANCE * steps[2]:
            to_ras = np.vstack([columns, positions[0]]) * (-1, -1, 1)
            fields["affine"] = np.vstack([to_ras.T, [0, 0, 0, 1]])
        else:
            fields["dropped"] = ("the slice positions, which are unevenly spaced",)
    voxel = dict(zip("XYZ" if volume[1:] else "XY", (steps * 1e-3).tolist(), strict=False))
    return fields | {"voxel": voxel}


def _read_planes(
    planes_by_index: dict[tuple[int, ...], Plane],
    convert: Callable[[Plane, np.ndarray], np.ndarray] | None,
    indices: list[tuple[int, ...]],
) -> Iterator[np.ndarray]:
    for source, group in groupby(map(planes_by_index.__getitem__, indices), lambda p: p.source):
        planes = list(group)
        arrays = source.read_frames([plane.number for plane in planes])
        for plane, values in zip(planes, arrays, strict=True):
            yield convert(plane, values) if convert else values


def _apply_scale(plane: Plane, values: np.ndarray) -> np.ndarray:
    return values * plane.scale[0] + plane.scale[1]


def _find_padding(plane: Plane, values: np.ndarray) -> np.ndarray:
    low, high = plane.padding or (math.inf, -math.inf)
    return (values >= low) & (values <= high)
