"""Code shared by PNG and JPEG, which store one 2-D image with display-ready values."""

from dataclasses import replace
from functools import partial

import numpy as np

from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import filter_metadata
from tvarray.storage import lazy_operations as lazy

#: The prefix of an EXIF block in Pillow and in JPEG files.
EXIF_MARKER = b"Exif\0\0"


def prepare_raster(
    image: Picture,
    format_name: str,
    dtype_names: tuple[str, ...],
    supports_alpha: bool,
    min_step: float,
) -> Picture:
    """Convert `image` for PNG or JPEG, or raise `ValueError`.

    `min_step` is the smallest pixel size, in metres, that the format's resolution field can encode.
    """
    sample_count = (3 if image.colour else 1) + (bool(image.alpha) and supports_alpha)
    is_raster = len(image.axes.replace("S", "")) == 2 and image.sample_count == sample_count
    if not (is_raster and image.values.dtype.name in dtype_names and image.scale == (1, 0)):
        raise ValueError(
            f"{format_name} cannot hold this image ({image}): it supports one 2-D grey or RGB "
            f"image of {' or '.join(dtype_names)}{'' if supports_alpha else ', without alpha'}. "
            "Write a .tif instead."
        )
    image = image.reorder_axes("ZYXS")
    if image.value_range and (image.inverted or image.premultiplied):
        convert = partial(
            _convert_for_display, image.value_range[1], image.inverted, image.premultiplied
        )
        values = lazy.map_values(convert, image.values, along=2)
        image = replace(image, values=values, inverted=False, premultiplied=False)
    if format_name.lower() in image.native:
        return image
    if image.metric and min(image.voxel.values(), default=0) >= min_step:
        return filter_metadata(image, "profile", "exif", "voxel")
    return replace(filter_metadata(image, "profile", "exif"), voxel={})


def _convert_for_display(
    white: float, inverted: bool, premultiplied: bool, values: np.ndarray
) -> np.ndarray:
    display = values.astype(np.float32)
    colours = display[..., :-1] if values.shape[2:] in ((2,), (4,)) else display
    if premultiplied:
        colours *= white / np.maximum(display[..., -1:], 1)
    if inverted:
        colours[...] = white - colours
    return display.round().clip(0, white).astype(values.dtype)
