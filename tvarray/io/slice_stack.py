"""Stacks of slices that are stored as one file each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvarray.io.dispatch import open_dicom, open_image
from tvarray.io.extensions import build_output_name, detect_format, split_extension
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import filter_metadata
from tvarray.io.slice_order import sort_slices
from tvarray.io.validation import SeriesSelector
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.lazy_array import LazyArray


class SliceFile(NamedTuple):
    """The output file name of a slice, and the source image that supplies its metadata."""

    name: str
    image: Picture | None


def open_stack(paths: Sequence[Path], series: SeriesSelector = None) -> Picture:
    """Stack files along a new first axis, in the numeric order of their names.

    DICOM files are ordered by their positions instead.
    """
    if any(dicom_paths := [path for path in paths if detect_format(path) == "dicom"]):
        volume = open_dicom(dicom_paths, series)
        names = [split_extension(path)[0] + ".tif" for path in volume.files]
        return replace(volume, native={"slices": [SliceFile(name, None) for name in names]})
    paths = sort_slices(paths)
    images = [open_image(path, series) for path in paths]
    first = images[0]
    if first.files[1:] and {path.resolve() for path in paths} <= set(first.files):
        return first  # A multi-file dataset, whose metadata already defines the layout.
    for path, image in zip(paths, images, strict=True):
        if _get_signature(image) != _get_signature(first):
            raise ValueError(
                "The slices of a stack must have the same shape, dtype, axes and scale, but "
                f"{paths[0]} is {first} and {path} is {image}. Move other images out of the "
                "directory."
            )
        if image.encoding.fill_values != first.encoding.fill_values:
            raise ValueError(
                f"The slices of a stack must have the same fill values, but {paths[0]} declares "
                f"{first.nodata} and {path} declares {image.nodata}. Process them separately."
            )
    shape, arrays = (len(paths), *first.shape), [image.values for image in images]
    slices = list(map(SliceFile, map(build_output_name, paths), images))
    stack_axis = next((letter for letter in "ZT" if letter not in first.axes), "Q")
    return replace(
        first,
        values=LazyArray(shape, first.values.dtype, partial(_read_stacked, arrays)),
        axes=stack_axis + first.axes,
        mask=_stack_masks(images),
        path=None,
        affine=None,
        native={"slices": slices},
        files=tuple(path.resolve() for path in paths),
    )


def split_into_slices(directory: Path, stack: Picture) -> Iterator[tuple[Path, Picture]]:
    """Yield the path in `directory` and the image of each slice of an `open_stack` result."""
    slices = stack.native.get("slices", [])
    if len(stack.axes) < 3 or len({name for name, _ in slices}) != stack.shape[0]:
        raise ValueError(
            f"This image ({stack}) does not have a unique file name for each slice. Write it to "
            f"one file, such as {directory}.tif."
        )
    for index, (name, source) in enumerate(slices):
        voxel = {axis: step for axis, step in stack.voxel.items() if axis != stack.axes[0]}
        plane = source or replace(
            filter_metadata(stack, "voxel", "inverted"), voxel=voxel, affine=None
        )
        plane = replace(plane, scale=stack.scale, bits=stack.bits, history=stack.history)
        plane = replace(plane, nodata=stack.nodata)
        values = lazy.take_plane(stack.values, 0, index)
        yield directory / name, replace(plane, values=values, axes=stack.axes[1:])


def _stack_masks(images: Sequence[Picture]) -> LazyArray | None:
    if all(image.mask is None for image in images):
        return None
    masks = [
        lazy.broadcast_like(np.False_ if image.mask is None else image.mask, image.values)
        for image in images
    ]
    return LazyArray((len(masks), *masks[0].shape), np.dtype(bool), partial(_read_stacked, masks))


def _get_signature(image: Picture) -> tuple[Any, ...]:
    return image.shape, image.values.dtype, image.axes, image.scale, image.inverted


def _read_stacked(arrays: list[Any], key: lazy.SliceKey) -> np.ndarray:
    selected = arrays[key[0]]
    shape = [len(range(n)[span]) for n, span in zip(arrays[0].shape, key[1:], strict=True)]
    values = np.empty((len(selected), *shape), arrays[0].dtype)
    for index, array in enumerate(selected):
        values[index] = array[key[1:]]
    return values
