"""Validation of the axes and the spacing that a user states instead of a file's own."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from tvarray.io.axes import AXIS_LETTERS, SPATIAL_LETTERS

if TYPE_CHECKING:
    from tvarray.io.picture import Picture


def apply_overrides(
    image: "Picture", axes: str | None, spacing: tuple[float, ...] | None
) -> "Picture":
    """Override `axes` and `spacing`, and check that no axis remains unknown."""
    image = image if axes is None else _rename_axes(image, axes)
    if "?" in image.axes:
        examples_3d = "YXS or SYX for colour, ZYX for a volume, TYX for frames"
        raise ValueError(
            f"The file does not name the axes of its shape {image.shape}. "
            f"Name them with axes=: {examples_3d if len(image.axes) == 3 else 'such as TZYX'}."
        )
    if spacing is None:
        return image
    if len(spacing) != len(image.spatial_axes) or not all(0 < h < math.inf for h in spacing):
        raise ValueError(
            f"spacing= must give a step above 0 for each of {image.spatial_axes}, got {spacing}."
        )
    voxel = dict(zip(image.spatial_axes, spacing, strict=True))
    return replace(image, voxel=voxel, metric=False)


def _rename_axes(image: "Picture", axes: str) -> "Picture":
    """Return `image` with `axes`, and without the metadata of each axis whose role changes."""
    distinct_count = len(set(axes) & set(AXIS_LETTERS)) + axes.count("Q")
    if not (len(axes) == distinct_count == len(image.axes) and set(axes) & set(SPATIAL_LETTERS)):
        raise ValueError(
            f"axes= must give a different letter of {AXIS_LETTERS} for each axis of shape "
            f"{image.shape}, or Q for a batch, with at least one of {SPATIAL_LETTERS}, got "
            f"{axes}."
        )
    renamed = dict(zip(axes if set(image.axes) == {"?"} else image.axes, axes, strict=True))
    changed = {old for old, new in renamed.items() if old != new}
    return replace(
        image,
        axes=axes,
        colour="S" in axes,
        alpha=() if "S" in changed else image.alpha,
        channels=() if "C" in changed else image.channels,
        optics=() if "C" in changed else image.optics,
        acquisition=image.acquisition and image.acquisition.rename_axes(renamed),
        interval=None if "T" in changed else image.interval,
        affine=None if changed & set(SPATIAL_LETTERS) else image.affine,
        voxel={
            renamed[a]: h for a, h in image.voxel.items() if renamed.get(a, "?") in SPATIAL_LETTERS
        },
    )
