"""OME-Zarr metadata, via ngff-zarr, and resolution pyramids."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvarray.io import history
from tvarray.io.axes import SPATIAL_LETTERS
from tvarray.io.axis_resolver import Dimension, resolve_dimensions
from tvarray.io.formats.pyramid import find_valid_values
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import filter_metadata
from tvarray.storage import lazy_operations as lazy

#: Pyramid levels are added until the longer of Y and X is at most this length.
MAX_COARSEST_SIDE = 1024
#: OME-Zarr has no sample axis, so samples become channels with these labels and display colours.
SAMPLE_COLOURS = {
    "RGB red": "FF0000",
    "RGB green": "00FF00",
    "RGB blue": "0000FF",
    "RGB alpha": "000000",
}


def get_multiscales(attributes: dict[str, Any]) -> list[Any]:
    """Return the multiscales entries of a group's attributes, in any OME-Zarr version."""
    return list(attributes.get("ome", attributes).get("multiscales") or [])


def get_display_channels(attributes: dict[str, Any]) -> list[Any]:
    """Return the display settings of each channel in a group's attributes, if it has any."""
    return list((attributes.get("ome", attributes).get("omero") or {}).get("channels") or [])


def parse_metadata(directory: Path, attributes: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the paths of the pyramid levels, and the `Picture` fields."""
    import ngff_zarr

    pyramid = ngff_zarr.from_ome_zarr(str(directory))
    metadata: Any = pyramid.metadata
    steps = np.array([pyramid.images[0].scale[axis.name] for axis in metadata.axes], float)
    for transform in get_multiscales(attributes)[0].get("coordinateTransformations") or []:
        if "output" not in transform:  # Before 0.6 it applies to every level. ngff-zarr drops it.
            steps *= transform.get("scale", 1)
    pairs = zip(metadata.axes, steps.tolist(), strict=True)
    dimensions = [Dimension(axis.name, axis.type, axis.unit, step) for axis, step in pairs]
    fields = resolve_dimensions(dimensions, pyramid.images[0].data.shape)
    names = [channel.label or "" for channel in metadata.omero.channels] if metadata.omero else []
    is_rgb = len(names) > 2 and names == list(SAMPLE_COLOURS)[: len(names)]
    letters = fields["axes"].replace("C", "S") if is_rgb else fields["axes"]
    return [level.path for level in metadata.datasets], fields | {
        "axes": letters,
        "alpha": (3,) * (is_rgb and len(names) == 4),
        "channels": tuple(names) * (any(names) and "C" in letters),
    }


def update_pyramid_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Keep only the first pyramid, and record that `downsample_by_mean` recomputes its levels."""
    attributes = copy.deepcopy(attributes)
    pyramids = attributes.get("ome", attributes)["multiscales"]
    del pyramids[1:]
    if pyramids[0].get("type") and len(pyramids[0]["datasets"]) > 1:
        pyramids[0] |= {"type": "local_mean", "metadata": {"method": history.KEY}}
    return attributes


def prepare_image(image: Picture) -> Picture:
    """Convert an image from another format to OME's axes: time, one channel axis, and space."""
    if len(image.spatial_axes) < 2:
        return filter_metadata(image, "nodata")
    image = filter_metadata(image, "voxel", "interval", "channels", "nodata").reorder_axes(
        "T*CSZYX"
    )
    start, stop = image.axes.count("T"), len(image.axes) - len(image.spatial_axes)
    if stop - start < 2:
        if image.colour and (image.sample_count, image.alpha) in ((3, ()), (4, (3,))):
            return replace(image, channels=tuple(SAMPLE_COLOURS)[: image.sample_count])
        return image.with_dropped(*["the roles of the samples"] * ("S" in image.axes))
    merged_axes = image.axes[start:stop]
    return replace(
        image,
        values=lazy.merge_axes(image.values, start, stop),
        axes=image.axes.replace(merged_axes, "C"),
        channels=(),
    ).with_dropped(f"the axes {merged_axes}, which are merged into one channel axis")


def create_pyramid(
    directory: Path, image: Picture, chunks: tuple[int, ...], zarr_format: int
) -> list[str]:
    """Write the metadata and empty pyramid levels, and return the paths of the levels."""
    import dask.array
    import ngff_zarr
    from ngff_zarr.v04 import zarr_metadata as ngff

    axes: list[Any] = []
    for letter in image.axes:
        kind: Any = "space" if letter in SPATIAL_LETTERS else "time" if letter == "T" else "channel"
        units: Any = {"space": image.metric and letter in image.voxel, "time": image.interval}
        unit: Any = {"space": "micrometer", "time": "second"}[kind] if units.get(kind) else None
        name: Any = "c" if kind == "channel" else letter.lower()
        axes.append(ngff.Axis(name, kind, unit))
    scaled_voxel = {a: step * 1e6**image.metric for a, step in image.voxel.items() if step > 0}
    steps = np.array([(scaled_voxel | {"T": image.interval or 1}).get(a, 1.0) for a in image.axes])
    names, is_in_plane = [axis.name for axis in axes], np.isin(list(image.axes), ("Y", "X"))
    longest = max(np.array(image.shape)[is_in_plane])

    level_images, datasets = [], []
    for level in range(1 + max(0, math.ceil(math.log2(longest / MAX_COARSEST_SIDE)))):
        factors = np.where(is_in_plane, 2**level, 1)
        shape = tuple((-(-np.array(image.shape) // factors)).tolist())
        scale, shift = (steps * factors).tolist(), (steps * (factors - 1) / 2).tolist()
        empty = dask.array.zeros(shape, dtype=image.values.dtype, chunks=chunks)
        scales, shifts = (dict(zip(names, numbers, strict=True)) for numbers in (scale, shift))
        level_images.append(ngff_zarr.NgffImage(empty, names, scales, shifts))
        datasets.append(ngff.Dataset(str(level), [ngff.Scale(scale), ngff.Translation(shift)]))
    low, high = image.value_range or (0, 1)  # `DisplayRanges` replaces the range of floats.
    window = ngff.OmeroWindow(low, high, low, high)
    channels = [
        ngff.OmeroChannel(SAMPLE_COLOURS.get(name, "FFFFFF"), window, name)
        for name in image.channels
    ]
    metadata = ngff.Metadata(axes, datasets, None, ngff.Omero(channels) if channels else None)
    ngff_zarr.to_ome_zarr(
        str(directory),
        ngff_zarr.NgffMultiscales(level_images, metadata),
        version="0.5" if zarr_format == 3 else "0.4",
        metadata_only=True,
        consolidate_metadata=False,
    )
    return [dataset.path for dataset in datasets]


class DisplayRanges:
    """The range of the valid values of each channel, accumulated from slabs of an image."""

    def __init__(self, image: Picture) -> None:
        self.image = image
        # The samples of a colour share one range, which keeps their balance.
        self.channel_axis = (
            None
            if image.colour
            else next(
                (axis for axis, letter in enumerate(image.axes) if letter not in "TZYX"), None
            )
        )
        count = 1 if self.channel_axis is None else image.shape[self.channel_axis]
        self.lows, self.highs = np.full(count, np.inf), np.full(count, -np.inf)

    def add_slab(self, key: lazy.SliceKey, slab: np.ndarray) -> None:
        is_valid = find_valid_values(slab, self.image.nodata)
        axes = tuple(axis for axis in range(slab.ndim) if axis != self.channel_axis)
        where: Any = True if is_valid.all() else is_valid
        span = slice(None) if self.channel_axis is None else key[self.channel_axis]
        self.lows[span] = np.minimum(self.lows[span], slab.min(axes, initial=np.inf, where=where))
        self.highs[span] = np.maximum(
            self.highs[span], slab.max(axes, initial=-np.inf, where=where)
        )

    def update_windows(self, attributes: dict[str, Any], is_new: bool) -> None:
        """Set the windows of a new image, and copied windows that exclude all of the values."""
        for index, channel in enumerate(get_display_channels(attributes)):
            low, high = (float(ends[index % len(ends)]) for ends in (self.lows, self.highs))
            window = channel.get("window", {})
            is_disjoint = window.get("end", high) < low or window.get("start", low) > high
            if low <= high and (is_new or is_disjoint):
                high = high if high > low else low + max(1.0, abs(low) * 1e-6)
                channel["window"] = {"min": low, "max": high, "start": low, "end": high}
