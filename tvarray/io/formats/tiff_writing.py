"""Writing ImageJ TIFF, OME-TIFF, or plain TIFF with tifffile's JSON description."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from tvarray.backend.resource_limits import count_usable_cpus
from tvarray.io import history
from tvarray.io.axes import METRES_PER_UNIT
from tvarray.io.formats.tiff_metadata import (
    HISTORY_PREFIX,
    LINEAR_CALIBRATION,
    ORIENTATION_TAG,
    NativeMetadata,
)
from tvarray.io.formats.tiff_nodata import build_nodata_tags, restrict_nodata
from tvarray.io.formats.tiff_reading import require_single_image
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import PORTABLE_FIELDS, compute_resolution, filter_metadata
from tvarray.storage import lazy_operations as lazy

#: Classic TIFF has 32-bit offsets. The margin covers tags and data that compression expands.
MAX_CLASSIC_BYTES = 2**32 - 2**27
IMAGEJ_DTYPES = ("uint8", "uint16", "int16", "float32")
AXIS_ORDER = "T*ZCYXS"
#: The `Picture` fields that every TIFF variant stores.
SUPPORTED_FIELDS = ("profile", "exif", "inverted", "premultiplied", "nodata")


def prepare_image(image: Picture, path: Path) -> Picture:
    """Select the TIFF variant, and store its `NativeMetadata` in ``image.native``."""
    if len(image.axes.replace("S", "")) < 2:
        raise ValueError(f"TIFF cannot hold this image ({image}). Write .npy or .zarr instead.")
    if path.exists():
        require_single_image(path)
    if image.mask is not None:
        image = image.with_dropped(PORTABLE_FIELDS["mask"])
    return restrict_nodata(_select_variant(image, path))


def _select_variant(image: Picture, path: Path) -> Picture:
    native, dtype = image.native.get("tiff"), image.values.dtype
    has_ome_extension = ".ome." in path.name.lower()
    if native and native.imagej is not None and not has_ome_extension:
        if dtype.name in IMAGEJ_DTYPES[: 1 if image.colour else None]:
            is_linear = native.imagej.get("cf", LINEAR_CALIBRATION) == LINEAR_CALIBRATION
            if not is_linear and not image.value_range:
                image = image.with_dropped("ImageJ's calibration function")
            return replace(image, axes=native.axes)
    elif native and native.ome and native.ome.has_same_layout:
        return _prepare_ome(replace(image, axes=native.axes), native)
    elif native and native.shaped is not None and not has_ome_extension:
        return image.apply_scale()

    image = _rebuild_metadata(image.apply_scale().reorder_axes(AXIS_ORDER), native)
    source = native and native.ome
    header = native and native.header
    needs_ome = "Z" in image.voxel or image.interval or image.channels or any(image.optics)
    if has_ome_extension or source or header or needs_ome:
        try:
            return _prepare_ome(image, replace(image.native["tiff"], ome=source, header=header))
        except ValueError:
            if has_ome_extension:
                raise
    dropped = filter_metadata(image, *SUPPORTED_FIELDS, "voxel").dropped
    return image.with_dropped(*dropped, *["the voxel size in Z"] * ("Z" in image.voxel))


def write_image(stream: BinaryIO, image: Picture, path: Path) -> None:
    if image.values.dtype == bool and not isinstance(image.values, np.ndarray):
        image = replace(image, values=lazy.cast_array(image.values, np.uint8))
    values, options = image.values, _build_write_options(image, image.native["tiff"])
    if isinstance(values, np.ndarray):
        tifffile.imwrite(stream, values, maxworkers=count_usable_cpus(), **options)
        return
    # Create empty uncompressed pages, then fill them slab by slab.
    dtype = values.dtype.newbyteorder("<")
    options |= {"compression": None, "bitspersample": None, "returnoffset": True}
    data_range: Any = tifffile.imwrite(stream, shape=values.shape, dtype=dtype, **options)
    stream.seek(data_range[0])
    lazy.write_raw(stream, values, dtype)


def _prepare_ome(image: Picture, native: NativeMetadata) -> Picture:
    from tvarray.io.formats import ome_xml

    source = native.ome
    if native.header:
        image = replace(image, native_names=())
    try:
        ome_xml.model.PixelType(ome_xml.get_pixel_type(image))
        if not (source and source.has_same_layout):
            ome_xml.build_layout_xml(image)
    except (ValueError, KeyError, tifffile.OmeXmlError) as error:
        raise ValueError(
            f"OME-TIFF cannot hold this image ({image}): {error}. Write .npy or .zarr instead."
        ) from error
    dropped = filter_metadata(image, *SUPPORTED_FIELDS, "voxel", "interval", "channels").dropped
    image = image.with_dropped(*(ome_xml.list_dropped_metadata(source) if source else dropped))
    return replace(image, native={"tiff": replace(native, shaped=None)})


def _rebuild_metadata(image: Picture, native: NativeMetadata | None) -> Picture:
    """Build the `NativeMetadata` for an image from another format or TIFF variant."""
    is_rgb = image.colour and image.sample_count >= 3
    grey = PHOTOMETRIC.MINISWHITE if image.inverted else PHOTOMETRIC.MINISBLACK
    alpha = EXTRASAMPLE.ASSOCALPHA if image.premultiplied else EXTRASAMPLE.UNASSALPHA
    extras = [alpha * (s in image.alpha) for s in range(3 if is_rgb else 1, image.sample_count)]
    options: dict[str, Any] = {
        "photometric": "rgb" if is_rgb else grey,
        "extrasamples": extras or None,
    }
    if native and ("S" in native.axes) == ("S" in image.axes):
        options = {k: v for k, v in native.options.items() if k != "description"}
    length = METRES_PER_UNIT["cm"] if image.metric else 1.0
    unit = RESUNIT.CENTIMETER if image.metric else RESUNIT.NONE
    if (resolution := compute_resolution(image, length)) and max(resolution) < 2**32:
        options |= {"resolution": resolution, "resolutionunit": unit}
    metadata = NativeMetadata(image.axes, options, native.tags if native else [], shaped={})
    # The first name describes the tags, which are kept.
    names = image.native_names[bool(native and native.tags) :]
    return replace(image, native={"tiff": metadata}, native_names=names)


def _build_write_options(image: Picture, native: NativeMetadata) -> dict[str, Any]:
    """Return the `imwrite` options for `image`, whose dtype may differ from the source's."""
    is_large = image.nbytes > MAX_CLASSIC_BYTES
    options: dict[str, Any] = {"ome": False, "bigtiff": is_large} | native.options
    if native.imagej is not None:
        options |= {"imagej": True, "metadata": _build_imagej_keys(image, native.imagej)}
        if is_large:  # ImageJ has no BigTIFF; it reads contiguous data from the first page.
            options |= {"bigtiff": False, "truncate": True, "compression": None}
    elif native.shaped is not None:
        record = {history.KEY: image.history} if image.history else {}
        options["metadata"] = native.shaped | {"axes": image.axes} | record
    else:
        from tvarray.io.formats import ome_xml

        xml = ome_xml.build_xml(image, native.ome, native.header)
        options |= {"description": xml, "metadata": None}
    if "colormap" in options and image.values.dtype.kind == "f":
        options |= {"colormap": None, "photometric": PHOTOMETRIC.MINISBLACK}
    if "S" in native.axes:
        options["planarconfig"] = "contig" if native.axes.endswith("S") else "separate"
    if image.bits:
        options |= {"bitspersample": image.bits, "compression": None}
    exif = Image.Exif()
    exif.load(image.exif or b"")
    orientation = exif.get(ORIENTATION_TAG)
    tags = [] if orientation is None else [(ORIENTATION_TAG, "H", 1, orientation, False)]
    tags += build_nodata_tags(image)
    options |= {"iccprofile": image.profile, "extratags": tags + native.tags}
    return options | {"byteorder": "<"}


def _build_imagej_keys(image: Picture, keys: dict[str, Any]) -> dict[str, Any]:
    keys = keys | {"axes": image.axes}
    if keys.get("cf") == LINEAR_CALIBRATION and not image.value_range:
        # Float output stores real values, so the display ranges are converted too.
        for name in {"min", "max", "Ranges"} & set(keys):
            keys[name] = (np.multiply(keys[name], keys.get("c1", 1)) + keys.get("c0", 0)).tolist()
        keys = {name: value for name, value in keys.items() if not re.fullmatch(r"c[f\d]", name)}
    lines = str(keys.pop("Info", "")).splitlines()
    lines = [line for line in lines if not line.startswith(HISTORY_PREFIX)]
    lines += [HISTORY_PREFIX + history.encode_record(image.history)] if image.history else []
    return keys | ({"Info": "\n".join(lines)} if lines else {})
