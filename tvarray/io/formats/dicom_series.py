"""Grouping of DICOM frames into images, and the axes of each image."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvarray.io.formats.dicom_pixels import PixelSource, read_header
from tvarray.io.validation import UnsupportedFileError

#: Frames at one position that differ in one of these (functional group, attribute) pairs show
#: different quantities, such as magnitude and phase, and form separate images.
QUANTITY_ATTRIBUTES = (
    ("", "ImageType"),
    ("", "DoseType"),
    ("MRImageFrameTypeSequence", "ComplexImageComponent"),
    ("MRImageFrameTypeSequence", "FrameType"),
    ("CTImageFrameTypeSequence", "FrameType"),
)
#: GE stores magnitude, phase, real or imaginary in a private element, and not in ImageType.
GE_COMPONENT_ELEMENT = (0x0043, 0x2F, "GEMS_PARM_01")
#: Frames at one position that differ in one of these form a batch, and not a time series.
CONTRAST_ATTRIBUTES = (
    ("", "EchoNumbers"),
    ("", "EchoTime"),
    ("", "InversionTime"),
    ("", "ConvolutionKernel"),
    ("", "KVP"),
    ("MREchoSequence", "EffectiveEchoTime"),
    ("MRTimingAndRelatedParametersSequence", "FlipAngle"),
    ("MRDiffusionSequence", "DiffusionBValue"),
)
#: The files of these modalities and SOP classes are separate exposures, or separate dose grids.
UNORDERED_MODALITIES = ("CR", "DX", "MG", "IO", "PX", "RG", "RTIMAGE", "RTDOSE")
UNORDERED_CLASS_NAMES = ("Radiography", "X-Ray Image", "RT Image", "RT Dose")
#: The axis for each target of FrameIncrementPointer. Others, such as detectors, are batch axes.
LETTER_BY_FRAME_INCREMENT = {
    **dict.fromkeys(("FrameTime", "FrameTimeVector", "FrameReferenceTime"), "T"),
    **dict.fromkeys(("TimeSliceVector", "TimeSlotVector", "PhaseVector"), "T"),
    **dict.fromkeys(("GridFrameOffsetVector", "SliceVector", "SliceLocationVector"), "Z"),
}


@dataclass(frozen=True, eq=False)
class Frame:
    """One plane: the header and pixel data of its file, and its frame `number` in the file."""

    header: Any
    source: PixelSource
    number: int
    #: The axis along the frames of a multi-frame file without functional groups, or "".
    frame_axis: str

    def get_attribute(self, group: str, name: str, default: Any = None) -> Any:
        """Look up `name` in the functional `group` (enhanced DICOM), then in the header."""
        datasets = [
            *(item for g in self._groups if group for item in g.get(group, [])),
            self.header,
        ]
        values = (dataset.get(name) for dataset in datasets)
        return next((value for value in values if value not in (None, "")), default)

    def get_pixel_measure(self, name: str, default: Any = None) -> Any:
        return self.get_attribute("PixelMeasuresSequence", name, default)

    @cached_property
    def _groups(self) -> list[Any]:
        per_frame = self.header.get("PerFrameFunctionalGroupsSequence", [])
        shared = self.header.get("SharedFunctionalGroupsSequence", [])
        return [*per_frame[self.number : self.number + 1], *shared]

    @cached_property
    def position(self) -> np.ndarray | None:
        position = self.get_attribute("PlanePositionSequence", "ImagePositionPatient")
        if position is None or self.frame_axis != "Z":
            return None if position is None else np.array(position, float)
        if offsets := self.header.get("GridFrameOffsetVector"):
            offset = offsets[self.number] - offsets[0]  # They may be relative or absolute.
        elif step := self.header.get("SpacingBetweenSlices"):
            offset = self.number * step
        else:
            return None
        return np.asarray(np.array(position, float) + offset * self.directions[2])

    @cached_property
    def directions(self) -> np.ndarray:
        """The row direction, the column direction and the plane normal, as unit vectors."""
        cosines = self.get_attribute(
            "PlaneOrientationSequence", "ImageOrientationPatient", [1, 0, 0, 0, 1, 0]
        )
        x, y = np.array(cosines, float).reshape(2, 3)
        return np.array([x, y, np.cross(x, y)])

    @cached_property
    def pixel_spacing(self) -> tuple[float, ...]:
        """The row and column spacing in millimetres, or () if it is unknown."""
        spacing = self.get_pixel_measure("PixelSpacing") or self.header.get("ImagerPixelSpacing")
        return tuple(map(float, spacing or ()))

    @cached_property
    def scale(self) -> tuple[float, float]:
        get_attribute = partial(self.get_attribute, "PixelValueTransformationSequence")
        slope = get_attribute("DoseGridScaling") or get_attribute("RescaleSlope", 1)
        return float(slope), float(get_attribute("RescaleIntercept", 0))


class Series(NamedTuple):
    name: str
    frames: list[Frame]


def list_series(paths: Sequence[Path]) -> list[Series]:
    """Return the images in the files `paths`. Files that contain no image are skipped."""
    frames: list[Frame] = []
    for header, source in map(read_header, paths):
        if source:
            frame_count = int(source.options["number_of_frames"])
            frame_axis = _parse_frame_axis(header) if frame_count > 1 else ""
            frames += [Frame(header, source, n, frame_axis) for n in range(frame_count)]
    groups = _group_frames(frames, _get_series_key)
    return [series for key in sorted(groups) for series in _split_by_content(groups[key])]


def sort_frames(frames: list[Frame]) -> tuple[list[Frame], dict[str, int]]:
    """Return the frames in row-major order, and the lengths of the axes before Y."""
    frames = sorted(frames, key=lambda frame: int(frame.header.get("InstanceNumber") or 0))
    stacks = _group_by_depth(frames)
    if len(set(map(len, stacks))) > 1:
        raise UnsupportedFileError(
            f"The series of {frames[0].source.path} has more images at some positions than at "
            "others. Add the missing files, or remove the duplicates."
        )
    lengths = {"Z": len(stacks)}
    if len(stacks[0]) > 1:
        letter = _select_repeat_axis(stacks)
        lengths = {letter: len(frames)} if letter == "Z" else {letter: len(stacks[0]), **lengths}
    return [frame for volume in zip(*stacks, strict=True) for frame in volume], lengths


def _parse_frame_axis(header: Any) -> str:
    """Return the axis along the frames of a multi-frame file, or "" if it declares none."""
    if "PerFrameFunctionalGroupsSequence" in header:
        return ""
    tags = np.atleast_1d(header.get("FrameIncrementPointer") or []).tolist()
    elements = [header[tag] for tag in tags if tag in header]
    elements += [header[name] for name in ("FrameTime", "GridFrameOffsetVector") if name in header]
    # Nuclear medicine lists all of its index vectors, including constant ones.
    elements = [e for e in elements if e.VR != "US" or len(np.unique(e.value)) > 1]
    letters = {LETTER_BY_FRAME_INCREMENT.get(e.keyword, "Q") for e in elements if not e.is_empty}
    if not letters:
        return "Z" if header.get("SpacingBetweenSlices") or header.get("SliceThickness") else ""
    return letters.pop() if len(letters) == 1 else "Q"


def _group_frames(
    frames: Iterable[Frame], get_key: Callable[[Frame], Any]
) -> dict[Any, list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[get_key(frame)].append(frame)
    return groups


def _get_series_key(frame: Frame) -> tuple[Any, ...]:
    """Return what all frames of an image share. The orientation separates localisers."""
    header = frame.header
    return (
        int(header.get("SeriesNumber") or 0),
        header.get("SeriesInstanceUID") or "",
        (header.Rows, header.Columns, header.BitsAllocated, header.SamplesPerPixel),
        tuple(frame.directions.round(2).flat),
        (header.PhotometricInterpretation, frame.source.dtype.name),
    )


def _group_by_depth(frames: list[Frame]) -> list[list[Frame]]:
    """Return the frames at each position along the normal, or one group if any is unknown."""
    if any(frame.position is None for frame in frames):
        return [frames]
    normal = frames[0].directions[2]
    groups = _group_frames(frames, lambda frame: round(frame.position @ normal, 3))
    return [groups[depth] for depth in sorted(groups)]


def _has_varying_key(stacks: list[list[Frame]], get_key: Callable[[Frame], Hashable]) -> bool:
    """Return whether the frames at any one position differ in `get_key`."""
    return any(len(set(map(get_key, stack))) > 1 for stack in stacks if len(stack) > 1)


def _split_by_content(frames: list[Frame]) -> list[Series]:
    """Split a series whose frames at one position cannot be samples of the same array."""
    stacks, name = _group_by_depth(frames), str(frames[0].header.get("SeriesDescription") or "")
    describers = (_describe_quantity, _describe_pixel_spacing, _describe_multiframe_file)
    describers_used = [d for d in describers if _has_varying_key(stacks, d)]
    groups = _group_frames(frames, lambda frame: tuple(d(frame) for d in describers_used))
    return [Series(" ".join(filter(None, [name, *key])), groups[key]) for key in sorted(groups)]


def _describe_quantity(frame: Frame) -> str:
    values = [frame.get_attribute(*attribute, default=[]) for attribute in QUANTITY_ATTRIBUTES]
    group, offset, creator = GE_COMPONENT_ELEMENT
    if creator in frame.header.private_creators(group):
        block = frame.header.private_block(group, creator)
        values += [block[offset].value] if offset in block else []
    return "_".join(dict.fromkeys(str(term) for value in values for term in np.atleast_1d(value)))


def _describe_pixel_spacing(frame: Frame) -> str:
    return "×".join(f"{step:.3g}" for step in frame.pixel_spacing)


def _describe_multiframe_file(frame: Frame) -> str:
    """Return the file name of a self-contained clip or volume, such as a dose grid."""
    is_enhanced = "PerFrameFunctionalGroupsSequence" in frame.header
    is_multiframe = frame.source.options["number_of_frames"] > 1
    return frame.source.path.name if is_multiframe and not is_enhanced else ""


def _select_repeat_axis(stacks: list[list[Frame]]) -> str:
    """Return the axis of the frames that share a position, or that have none."""
    first = stacks[0][0]
    if first.frame_axis:
        return first.frame_axis
    if _has_varying_key(stacks, _get_contrast_key):
        return "Q"
    header, has_one_file = first.header, first.source is stacks[0][-1].source
    class_name = header.file_meta.MediaStorageSOPClassUID.name
    is_unordered = header.get("Modality") in UNORDERED_MODALITIES or any(
        name in class_name for name in UNORDERED_CLASS_NAMES
    )
    if is_unordered and not has_one_file:
        return "Q"
    if "FrameTime" in header or all(frame.position is not None for frame in stacks[0]):
        return "T"
    if any(map(first.get_pixel_measure, ("SliceThickness", "SpacingBetweenSlices"))):
        return "Z"
    # Files with no geometry are a time series only if they declare a temporal order.
    has_temporal_order = any(
        name in header for name in ("TemporalPositionIdentifier", "TriggerTime")
    )
    return "T" if has_one_file or has_temporal_order else "Q"


def _get_contrast_key(frame: Frame) -> tuple[Any, ...]:
    """Return the acquisition parameters, and the position, which differs between tiles."""
    position = () if frame.position is None else frame.position.round(2).tolist()
    return (*(str(frame.get_attribute(*attribute)) for attribute in CONTRAST_ATTRIBUTES), *position)
