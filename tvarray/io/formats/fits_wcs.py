"""The axes and steps that the world coordinate system (WCS) of a FITS header declares."""

import math
from functools import partial
from typing import Any

import numpy as np

from tvarray.io.axes import (
    METRES_PER_UNIT,
    SPATIAL_LETTERS,
    infer_axes_from_shape,
    resolve_duplicate_axes,
)
from tvarray.io.axis_resolver import Dimension, convert_steps
from tvarray.io.picture import Picture

#: The coordinate types of the FITS standard, sections 8 and 9, and those that `build_cards` writes.
LETTER_BY_COORDINATE_TYPE = {
    name: letter
    for letter, names in {
        "C": "FREQ ENER WAVN VRAD WAVE VOPT ZOPT AWAV VELO BETA FELO VELOCITY LAMBDA "
        "WAVELENGTH FREQUENCY ENERGY CHANNEL",
        "T": "TIME TAI TT TDT ET IAT UT1 UTC GMT GPS TCG TCB TDB LOCAL MJD JD",
        "Q": "STOKES COMPLEX PHASE BATCH",
        "S": "RGB RGBA",
        "Z": "Z",
    }.items()
    for name in names.split()
}
COORDINATE_TYPE_BY_LETTER = {"X": "X", "Y": "Y", "Z": "Z", "T": "TIME", "C": "CHANNEL"}


def parse_axes(header: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the `Picture` fields for the axes of `shape`, whose last axis is NAXIS1."""
    numbers = range(len(shape), 0, -1)
    types = [str(header.get(f"CTYPE{n}") or "").upper().split("-")[0].strip() for n in numbers]
    axes = _select_letters(types, shape)
    units = [str(header.get(f"CUNIT{n}") or "") for n in numbers]
    units = [unit or "s" * (axis == "T") for axis, unit in zip(axes, units, strict=True)]
    steps = [_parse_step(header, number, len(shape)) for number in numbers]
    # The dispersion axis of a spectrum is a spatial letter, but its wavelength is not a voxel size.
    is_dispersion = [LETTER_BY_COORDINATE_TYPE.get(name) == "C" for name in types]
    steps = np.where(is_dispersion, math.nan, steps).tolist()
    fields = {
        "axes": axes,
        "colour": "S" in axes,
        "alpha": (3,) * ("RGBA" in types and "S" in axes),
    }
    dimensions = [Dimension(unit=unit, step=step) for unit, step in zip(units, steps, strict=True)]
    return fields | convert_steps(axes, dimensions)


def build_cards(image: Picture) -> list[tuple[str, Any]]:
    """Return a linear WCS for an image from another format."""
    cards: list[tuple[str, Any]] = []
    colour_type = "RGBA" if image.alpha else "RGB" if image.colour else "CHANNEL"
    types = COORDINATE_TYPE_BY_LETTER | {"S": colour_type}
    for number, axis in enumerate(reversed(image.axes), start=1):
        step, unit = (image.interval, "s") if axis == "T" else (image.voxel.get(axis), "")
        if step and image.metric and axis in SPATIAL_LETTERS:
            step, unit = step / METRES_PER_UNIT["um"], "um"
        cards.append((f"CTYPE{number}", types.get(axis, "BATCH")))
        if step:
            values = {"CRPIX": 1.0, "CRVAL": 0.0, "CDELT": step, "CUNIT": unit}
            cards += [(f"{key}{number}", value) for key, value in values.items() if value != ""]
    return cards


def _select_letters(types: list[str], shape: tuple[int, ...]) -> str:
    """Return the letters for coordinate `types`. The first two unlisted FITS axes are X and Y."""
    if not any(types):
        return _infer_untyped_letters(shape)
    letters = [LETTER_BY_COORDINATE_TYPE.get(name, "") for name in types]
    unlisted = [index for index, letter in enumerate(letters) if not letter]
    # A spectrum, a long-slit image or a position-velocity diagram has no plane of two such axes.
    if len(unlisted) < 2 and "X" not in types:
        unlisted = list(range(len(shape)))
    spatial_letters = dict(zip(reversed(unlisted), "XY", strict=False))
    return resolve_duplicate_axes(spatial_letters.get(i, c or "Q") for i, c in enumerate(letters))


def _infer_untyped_letters(shape: tuple[int, ...]) -> str:
    """Infer the letters from `shape`. Leading axes of length 1 are common, and are batch axes."""
    batch_count = next((i for i, n in enumerate(shape[:-2]) if n > 1), len(shape[:-2]))
    axes = infer_axes_from_shape(shape[batch_count:])
    return "?" * len(shape) if "?" in axes else "Q" * batch_count + axes


def _parse_step(header: Any, number: int, rank: int) -> float:
    """Return the world distance per pixel along FITS axis `number`, or NaN if it has none."""
    rows = range(1, rank + 1)
    get_number = partial(_get_number, header)
    if any(f"CD{row}_{number}" in header for row in rows):
        column = [get_number(f"CD{row}_{number}", 0) for row in rows]
    elif f"CDELT{number}" in header or f"PC{number}_{number}" in header:
        column = [
            get_number(f"CDELT{r}", 1) * get_number(f"PC{r}_{number}", r == number) for r in rows
        ]
    else:
        return math.nan
    return math.hypot(*column)


def _get_number(header: Any, keyword: str, default: float) -> float:
    """Return the value of `keyword`, or NaN if it is not a number."""
    value = header.get(keyword, default)
    return value if isinstance(value, int | float) else math.nan
