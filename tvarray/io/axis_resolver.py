"""Resolution of declared dimensions to axis letters and steps, for files, xarray and napari."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tvarray.io.axes import (
    METRES_PER_UNIT,
    SECONDS_PER_UNIT,
    SPATIAL_LETTERS,
    infer_axes_from_shape,
    invert_aliases,
)

LETTER_BY_KIND = {"time": "T", "channel": "C", "colour": "S"}
#: Names that also identify an axis as one word of a longer name, such as "detector_x".
LETTER_BY_WORD: dict[str, str] = invert_aliases(
    {
        "T": "time times timepoint timepoints frame frames",
        "C": "ch chan channel channels band bands wavelength wavelengths",
        "Z": "z depth plane planes pln slice slices",
        "Y": "y row rows lat latitude",
        "X": "x col cols column columns lon longitude",
    }
)
LETTER_BY_NAME: dict[str, str] = LETTER_BY_WORD | invert_aliases(
    {
        "T": "t tp",
        "C": "c",
        "S": "s rgb rgba sample samples colour color",
        "Q": "q batch member ensemble realization trial subject station sensor electrode",
    }
)
#: These yield to other names, as in (height, lat, lon), and count only beside a spatial name.
LETTER_BY_EXTENT_NAME = {"height": "Y", "h": "Y", "width": "X", "w": "X"}
#: An angle indexes the images of a scan, but is an image axis of a sinogram.
ANGLE_WORDS = {"angle", "angles", "rotation", "tilt", "projection", "projections"}
#: A longer axis named "sample" is a batch or a signal, and not the colours of a pixel.
MAX_COLOUR_COUNT = 4
#: The names that NeXus, xarray, netCDF and napari give to a dimension that has none.
PLACEHOLDER_NAME = re.compile(r"\.?|((phony_)?dim_?|axis ?)?-?\d+")
#: The maximum deviation of an evenly spaced coordinate, as a fraction of its step.
MAX_COORDINATE_DEVIATION = 0.05


class Priority(IntEnum):
    """The source of a letter. Of two dimensions with the same letter, the higher keeps it."""

    UNIT = 0
    EXTENT = 1
    WORD = 2
    NAME = 3
    KIND = 4


class Dimension(NamedTuple):
    """The declaration of one axis. Every field is optional."""

    name: object = None
    #: "space", a key of `LETTER_BY_KIND`, or any other text for a batch.
    kind: str | None = None
    unit: str | None = None
    step: float = math.nan

    @property
    def is_unnamed(self) -> bool:
        return self.name is None or bool(PLACEHOLDER_NAME.fullmatch(str(self.name).strip()))

    @property
    def words(self) -> list[str]:
        """The lower-case words of the name, without a suffix in brackets such as "(ms)"."""
        name = re.split(r"[(\[]", "" if self.is_unnamed else str(self.name))[0]
        return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def resolve_dimensions(dimensions: Sequence[Dimension], shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the `axes`, `voxel`, `metric` and `interval` fields of `Picture`."""
    axes = resolve_letters(dimensions, shape)
    return {"axes": axes} | convert_steps(axes, dimensions)


def resolve_names(names: Sequence[object] | None, shape: tuple[int, ...]) -> str:
    """Return the letters for dimensions that have only `names`."""
    return resolve_letters([Dimension(name) for name in names or ()], shape)


def resolve_letters(dimensions: Sequence[Dimension], shape: tuple[int, ...]) -> str:
    """Return a letter for each dimension, or "?" for each if the spatial axes are ambiguous.

    A kind takes precedence over a name, and a name over a unit. Unidentified dimensions complete
    the image plane, and the rest are batch axes. Without a spatial axis, the data is 1-D signals.
    """
    if len(dimensions) != len(shape) or len(shape) < 2:
        return infer_axes_from_shape(shape)
    letters = _assign_declared_letters(dimensions, shape)
    if not any(letters) and len({_get_spatial_rank(d) for d in dimensions}) == 1:
        return infer_axes_from_shape(shape)
    _fill_image_plane(letters, dimensions)
    if not set(letters) & set(SPATIAL_LETTERS):
        signal_axis = _find_signal_axis(letters, dimensions)
        if signal_axis is None:
            return "?" * len(shape)
        letters[signal_axis] = "X"
    return "".join(letter or "Q" for letter in letters)


def identify_dimension(dimension: Dimension) -> tuple[str, Priority]:
    """Return the letter that `dimension` declares, or "", and its priority over duplicates."""
    name = " ".join(words := dimension.words)
    # In "slice_x", the Cartesian letter identifies the axis.
    matches = {LETTER_BY_WORD[word] for word in words if word in LETTER_BY_WORD}
    matches = {word.upper() for word in words if word in ("x", "y", "z")} or matches
    if name in LETTER_BY_NAME:
        letter, priority = LETTER_BY_NAME[name], Priority.NAME
    elif len(matches) == 1 and not any(word.isdigit() for word in words):  # Not x_1, x_2, x_3.
        letter, priority = matches.pop(), Priority.WORD
    elif name in LETTER_BY_EXTENT_NAME:
        letter, priority = LETTER_BY_EXTENT_NAME[name], Priority.EXTENT
    else:
        letter, priority = "T" * bool(get_seconds_per_unit(dimension.unit)), Priority.UNIT
    if dimension.kind == "space":
        return (letter if letter in SPATIAL_LETTERS else ""), Priority.KIND
    if dimension.kind and (dimension.kind, letter) != ("channel", "S"):
        return LETTER_BY_KIND.get(dimension.kind, "Q"), Priority.KIND
    return letter, priority


def convert_steps(axes: str, dimensions: Sequence[Dimension]) -> dict[str, Any]:
    """Return the `voxel`, `metric` and `interval` fields of `Picture` for the letters `axes`.

    If any spatial step is a length, the others are unknown. Otherwise the steps are kept as
    ratios, provided that they have the same unit.
    """
    pairs = zip(axes, dimensions, strict=False)
    known = {a: (abs(float(d.step)), d.unit or "") for a, d in pairs if 0 < abs(d.step) < math.inf}
    spatial = {axis: pair for axis, pair in known.items() if axis in SPATIAL_LETTERS}
    metres = {
        axis: step * factor
        for axis, (step, unit) in spatial.items()
        if (factor := get_metres_per_unit(unit))
    }
    has_one_unit = len({unit for _, unit in spatial.values()}) == 1
    time_step, time_unit = known.get("T", (0, ""))
    return {
        "voxel": metres or {axis: step for axis, (step, _) in spatial.items() if has_one_unit},
        "metric": bool(metres),
        "interval": time_step * get_seconds_per_unit(time_unit) or None,
    }


def convert_named_steps(axes: str, steps: Mapping[str, tuple[Any, str]]) -> dict[str, Any]:
    """Like `convert_steps`, for a (step, unit) by letter. A step of None or 0 is unknown."""
    pairs = (steps.get(axis, (None, "")) for axis in axes)
    return convert_steps(axes, [Dimension(unit=u, step=float(step or 0)) for step, u in pairs])


def measure_coordinate_step(coordinates: np.ndarray) -> float:
    """Return the step of evenly spaced numeric `coordinates`, or else NaN."""
    if coordinates.dtype.kind not in "iuf" or coordinates.size < 2:
        return math.nan
    if not np.isfinite(coordinates).all():
        return math.nan
    first, last = float(coordinates[0]), float(coordinates[-1])
    grid, step = np.linspace(first, last, coordinates.size, retstep=True)
    is_even = np.abs(coordinates - grid).max() <= MAX_COORDINATE_DEVIATION * abs(step)
    return float(step) if is_even else math.nan


def get_metres_per_unit(unit: str | None) -> float:
    """Return the size of `unit`, or 0 if it is not a length."""
    return _get_unit_size(unit, METRES_PER_UNIT)


def get_seconds_per_unit(unit: str | None) -> float:
    """Return the size of `unit`, which may have CF's "since <date>", or 0 if it is not a time."""
    return _get_unit_size((unit or "").partition(" since ")[0], SECONDS_PER_UNIT)


def _get_unit_size(unit: str | None, sizes: dict[str, float]) -> float:
    """Match symbols exactly, since "Mm" is not "mm", and names in any case or number."""
    symbol = unicodedata.normalize("NFC", unit or "").strip()
    name = symbol.lower().removesuffix("s").replace("metre", "meter")
    return sizes.get(symbol) or (sizes.get(name, 0.0) if len(name) > 2 else 0.0)


def _assign_declared_letters(dimensions: Sequence[Dimension], shape: tuple[int, ...]) -> list[str]:
    """Return the declared letters, with "" for an unidentified dimension and Q for a duplicate."""
    declared = [identify_dimension(dimension) for dimension in dimensions]
    has_plane = len({letter for letter, _ in declared} & set(SPATIAL_LETTERS)) > 1
    letters = [""] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda i: (declared[i][1], i), reverse=True):
        letter, priority = declared[axis]
        if priority < Priority.NAME and letter in letters:
            continue
        if priority == Priority.EXTENT and not has_plane:
            continue
        is_batch = _is_sample_axis(dimensions[axis]) and shape[axis] > MAX_COLOUR_COUNT
        letters[axis] = "Q" if letter and (letter in letters or is_batch) else letter
    for axis in reversed(range(len(shape))):
        if dimensions[axis].kind == "space" and not letters[axis]:
            letters[axis] = _get_free_spatial_letter(letters)
    return letters


def _fill_image_plane(letters: list[str], dimensions: Sequence[Dimension]) -> None:
    """Make unidentified dimensions spatial until there are two spatial axes, or three after Z."""
    candidates = [axis for axis, letter in enumerate(letters) if not letter]
    declared = set(letters) & set(SPATIAL_LETTERS)
    count = 2 - len(declared)
    if declared == {"Z"} and sum(axis > letters.index("Z") for axis in candidates) > 1:
        count = 2
    candidates.sort(key=lambda axis: (_get_spatial_rank(dimensions[axis]), axis), reverse=True)
    for axis in sorted(candidates[: max(count, 0)], reverse=True):
        letters[axis] = _get_free_spatial_letter(letters)


def _get_spatial_rank(dimension: Dimension) -> int:
    """Rank a length first, then an unnamed dimension, then other names, and an angle last."""
    if get_metres_per_unit(dimension.unit):
        return 3
    return 2 if dimension.is_unnamed else int(not ANGLE_WORDS & set(dimension.words))


def _get_free_spatial_letter(letters: list[str]) -> str:
    return next((letter for letter in "XYZ" if letter not in letters), "Q")


def _is_sample_axis(dimension: Dimension) -> bool:
    return not dimension.kind and dimension.words in (["sample"], ["samples"])


def _find_signal_axis(letters: list[str], dimensions: Sequence[Dimension]) -> int | None:
    """Return the axis of a 1-D signal: time, or else the last of wavelength and sample."""
    if "T" in letters:
        return letters.index("T")
    axes = [
        axis
        for axis, dimension in enumerate(dimensions)
        if _is_sample_axis(dimension) or {"wavelength", "wavelengths"} & set(dimension.words)
    ]
    return max(axes, default=None)
