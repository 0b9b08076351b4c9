"""Options that describe individual pixels: --mask, --nodata and the file of --sigma-map."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import click
import numpy as np

from tvarray.cli import options
from tvarray.cli.memory_budget import MemoryBudget
from tvarray.io.axes import SPATIAL_LETTERS
from tvarray.io.dispatch import open_image
from tvarray.io.extensions import detect_format
from tvarray.io.picture import Picture
from tvarray.storage import lazy_operations as lazy

#: A map is loaded if it takes at most this fraction of the memory limit, and otherwise stays lazy.
MAX_MAP_FRACTION = 1 / 16
#: The maximum distance from --nodata to the real value of a scaled integer, in units of its step.
MAX_NODATA_ERROR = 0.25


def parse_number(text: str) -> float:
    """Parse an integer exactly, because a float cannot represent every 64-bit value."""
    try:
        return int(text)
    except ValueError:
        return float(text)


mask_options = options.combine_options(
    click.option(
        "--mask",
        type=options.PATH,
        metavar="FILE",
        help="An image that is nonzero at missing pixels. They are ignored and written unchanged.",
    ),
    click.option(
        "--nodata",
        type=parse_number,
        metavar="VALUE",
        multiple=True,
        help="A pixel value that means missing, in addition to any that the file declares.",
    ),
)


@dataclass(frozen=True)
class PixelMap:
    """The `image` that an `option` names, which has a value for each pixel of an input."""

    option: str
    image: Picture

    @classmethod
    def from_file(cls, option: str, path: Path, budget: MemoryBudget) -> Self:
        image = open_image(path)
        # Without small blocks, every tile would decode the whole file again.
        needs_decoding = bool(image.read_bytes) and not image.in_blocks
        if needs_decoding:
            budget.require_bytes(image.nbytes + image.read_bytes, f"Reading {path}")
        if needs_decoding or replace(budget, scheduler=None).can_fit(
            image.nbytes / MAX_MAP_FRACTION
        ):
            image = image.load_values(path)
        return cls(option, image)

    def align_values(self, values: Any, axes: str, target: Picture) -> Any:
        """Give `values`, whose axes are `axes`, one axis for each of the `target`'s data."""
        shape, original_shape = target.drop_values().data.shape, tuple(values.shape)
        has_names = self.image.path is not None and detect_format(self.image.path) != "npy"
        for index in reversed(range(len(axes))):
            if values.shape[index] == 1 and has_names and axes[index] not in target.axes:
                values, axes = lazy.take_plane(values, index, 0), axes[:index] + axes[index + 1 :]
        indices = _match_axes(axes, target.axes, has_names)
        if indices is None or any(
            length not in (1, shape[i]) for length, i in zip(values.shape, indices, strict=True)
        ):
            raise ValueError(
                f"{self.option} must broadcast to the image, but {self.image.path} has shape "
                f"{original_shape} and the image is {target}."
            )
        values = lazy.transpose_axes(values, np.argsort(indices).tolist())
        for index in sorted(set(range(len(shape))) - set(indices)):
            values = lazy.merge_axes(values, index, index)
        return values


def add_mask(image: Picture, mask_file: PixelMap | None) -> Picture:
    """Return `image` with the nonzero pixels of `mask_file` added to its mask."""
    if mask_file is None:
        return image
    # In a mask, a declared fill value is an ordinary value. It is often 0.
    source = replace(mask_file.image, nodata=(), mask=None)
    mask, axes = lazy.cast_array(source.data, bool), source.axes
    if "S" in axes:  # Any colour marks the whole pixel.
        axis = axes.index("S")
        reduce = partial(np.logical_or.reduce, axis=axis, keepdims=True)
        mask = lazy.map_values(reduce, mask, along=axis)
    mask = mask_file.align_values(mask, axes, image)
    if image.alpha and mask.shape[image.axes.index("S")] > 1:
        axis = image.axes.index("S")
        positions = [alpha - count for count, alpha in enumerate(sorted(image.alpha))]
        insert = partial(np.insert, obj=positions, values=False, axis=axis)
        mask = lazy.map_values(insert, mask, along=axis)
    if image.mask is not None:
        masks = (lazy.broadcast_like(part, image.values) for part in (mask, image.mask))
        mask = lazy.map_values(np.logical_or, *masks)
    return replace(image, mask=mask)


def add_nodata(image: Picture, real_values: tuple[float, ...]) -> Picture:
    """Return `image` with the stored equivalents of `real_values` added to its `nodata`."""
    slope, intercept = image.scale
    nodata = list(image.nodata)
    for value in real_values:
        if math.isnan(value):  # NaN always marks a missing pixel.
            continue
        stored = value if image.scale == (1, 0) else (value - intercept) / slope
        if image.scale != (1, 0) and image.value_range and math.isfinite(stored):
            stored = round(stored) if abs(stored - round(stored)) <= MAX_NODATA_ERROR else stored
        if not image.encoding.can_represent(stored):
            scaling = f" with the slope {slope:g} and the intercept {intercept:g}"
            raise ValueError(
                f"--nodata {value} is not a value of the image's type {image.values.dtype.name}"
                f"{scaling if image.scale != (1, 0) else ''}."
            )
        nodata.append(image.values.dtype.type(stored).real.item())
    return replace(image, nodata=tuple(dict.fromkeys(nodata))) if real_values else image


def _match_axes(axes: str, target_axes: str, has_names: bool) -> list[int] | None:
    """Return the index in `target_axes` of each of `axes`, by name or else by their number."""
    if has_names and len(set(axes)) == len(axes) and all(target_axes.count(a) == 1 for a in axes):
        return [target_axes.index(axis) for axis in axes]
    indices = list(range(len(target_axes)))
    spatial = [index for index in indices if target_axes[index] in SPATIAL_LETTERS]
    without_samples = [index for index in indices if target_axes[index] != "S"]
    for candidates in (spatial, without_samples, indices):
        if len(axes) <= len(candidates):
            return candidates[len(candidates) - len(axes) :]
    return None
