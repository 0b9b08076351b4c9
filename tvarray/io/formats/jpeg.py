"""JPEG. Pixels are not rotated; the EXIF block keeps the orientation."""

import io
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, JpegImagePlugin

from tvarray.io import history
from tvarray.io.axes import METRES_PER_UNIT, convert_resolution_to_voxel
from tvarray.io.formats.raster import EXIF_MARKER, prepare_raster
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import compute_resolution
from tvarray.io.validation import SeriesSelector, UnsupportedFileError, select_series
from tvarray.storage import lazy_operations as lazy

#: Pillow stores 4 bytes per pixel, and conversion to NumPy makes two 3-byte copies.
BYTES_PER_PIXEL = 10


def read_image(path: Path, series: SeriesSelector) -> Picture:
    select_series(path, [""], series)
    with JpegImagePlugin.JpegImageFile(path) as jpeg:
        if jpeg.mode not in ("L", "RGB"):
            raise UnsupportedFileError(
                f"{path} is {jpeg.mode}. Save it as grey or RGB, or as a TIFF."
            )
        shape = (jpeg.height, jpeg.width, 3)[: 2 + (jpeg.mode == "RGB")]
        record = history.decode_record(jpeg.info.get("comment"))
        dropped_names = {
            "comment": None if record else "the comment",
            "photoshop": "the IPTC block",
        }
        return Picture.from_raster(
            lazy.from_decoder(shape, np.uint8, lambda: _decode_jpeg(path.read_bytes())),
            voxel=convert_resolution_to_voxel(
                jpeg.info.get("dpi", (0, 0)), METRES_PER_UNIT["inch"]
            ),
            metric="dpi" in jpeg.info,
            history=record,
            dropped=tuple(name for key, name in dropped_names.items() if name and key in jpeg.info),
            profile=jpeg.info.get("icc_profile"),
            exif=jpeg.info.get("exif", b"").removeprefix(EXIF_MARKER) or None,
            native={"jpeg": (path.resolve(), jpeg.info.get("xmp"))},
            native_names=("the XMP block",) * ("xmp" in jpeg.info),
            read_bytes=jpeg.height * jpeg.width * BYTES_PER_PIXEL,
        )


def prepare_image(image: Picture, path: Path) -> Picture:
    min_step = METRES_PER_UNIT["inch"] / (2**16 - 1)
    return prepare_raster(image, "JPEG", ("uint8",), supports_alpha=False, min_step=min_step)


def write_image(stream: BinaryIO, image: Picture, path: Path) -> None:
    values = lazy.load_array(image.values)
    source, xmp = image.native.get("jpeg", (None, None))
    encoded = source and source.exists() and source.read_bytes()
    if encoded and np.array_equal(_decode_jpeg(encoded), values):
        stream.write(encoded)  # Re-encoding unchanged pixels would only lose detail.
        return
    options: dict[str, Any] = {"quality": 97, "subsampling": 0, "icc_profile": image.profile}
    if image.exif:
        options["exif"] = EXIF_MARKER + image.exif
    if image.history:
        options["comment"] = history.encode_record(image.history)
    if (
        image.metric
        and (resolution := compute_resolution(image, METRES_PER_UNIT["inch"]))
        and max(resolution) < 2**16
    ):
        options["dpi"] = resolution
    Image.fromarray(values).save(stream, "JPEG", xmp=xmp, **options)


def _decode_jpeg(encoded: bytes) -> np.ndarray:
    with JpegImagePlugin.JpegImageFile(io.BytesIO(encoded)) as jpeg:
        return np.asarray(jpeg)
