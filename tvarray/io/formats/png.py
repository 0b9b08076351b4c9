"""PNG. imagecodecs decodes the pixels, because Pillow reduces 16-bit colour to 8 bits."""

import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import PngImagePlugin

from tvarray.io import history
from tvarray.io.axes import METRES_PER_UNIT, convert_resolution_to_voxel
from tvarray.io.formats.raster import prepare_raster
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import compute_resolution
from tvarray.io.validation import SeriesSelector, UnsupportedFileError, select_series
from tvarray.storage import lazy_operations as lazy

#: Chunks that remain valid after denoising. PNG-specific ones have a description for `dropped`.
COPIED_CHUNKS = {
    **dict.fromkeys((b"iCCP", b"pHYs", b"eXIf"), ""),
    **dict.fromkeys((b"gAMA", b"cHRM", b"sRGB", b"cICP"), "the PNG's colour chunks"),
    **dict.fromkeys((b"tEXt", b"zTXt", b"iTXt"), "the PNG's text"),
}
SIGNATURE_BYTES, IHDR_BYTES = 8, 25
#: Samples per pixel by colour type, after palette expansion.
SAMPLE_COUNTS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
#: On photographs, this is four times as fast as libpng's default, and the file is smaller.
ENCODER_OPTIONS: dict[str, int] = {
    "strategy": imagecodecs.PNG.STRATEGY.RLE,
    "filter": imagecodecs.PNG.FILTER.PAETH,
}
HISTORY_PREFIX = history.KEY.encode() + b"\0"


def read_image(path: Path, series: SeriesSelector) -> Picture:
    select_series(path, [""], series)
    chunks = []
    with path.open("rb") as stream:
        header = PngImagePlugin.PngImageFile(stream)
        stream.seek(SIGNATURE_BYTES)
        reader = PngImagePlugin.ChunkStream(stream)
        while (chunk := reader.read())[0] != b"IEND":
            kind, content = chunk[0], stream.read(chunk[2])
            reader.crc(kind, content)
            chunks += [(kind, content)] * (kind != b"IDAT")
    if header.n_frames > 1:
        raise UnsupportedFileError(f"{path} is animated. Save its frames as a TIFF stack.")
    content_by_kind = dict(chunks)
    depth, colour_type = content_by_kind[b"IHDR"][8:10]
    sample_count = SAMPLE_COUNTS[colour_type]
    if b"tRNS" in content_by_kind and sample_count % 2:  # The decoder adds an alpha sample.
        sample_count += 1
    shape = (header.height, header.width, sample_count)[: 2 + (sample_count > 1)]
    dtype = np.dtype(np.uint16 if depth > 8 else np.uint8)
    copied = [c for c in chunks if c[0] in COPIED_CHUNKS and not c[1].startswith(HISTORY_PREFIX)]
    resolution = header.info.get("dpi") or header.info.get("aspect") or (0, 0)
    return Picture.from_raster(
        lazy.from_decoder(shape, dtype, lambda: imagecodecs.png_decode(path.read_bytes())),
        voxel=convert_resolution_to_voxel(resolution, METRES_PER_UNIT["inch"]),
        metric="dpi" in header.info,
        history=history.decode_record(header.info.get(history.KEY)),
        profile=header.info.get("icc_profile"),
        exif=content_by_kind.get(b"eXIf"),
        native={"png": copied},
        native_names=tuple(COPIED_CHUNKS[kind] for kind, _ in copied if COPIED_CHUNKS[kind]),
        read_bytes=header.height * header.width * sample_count * dtype.itemsize
        + path.stat().st_size,
    )


def prepare_image(image: Picture, path: Path) -> Picture:
    return prepare_raster(
        image, "PNG", ("uint8", "uint16", "bool"), supports_alpha=True, min_step=1 / (2**31 - 1)
    )


def write_image(stream: BinaryIO, image: Picture, path: Path) -> None:
    values = lazy.load_array(image.values)
    values = values * np.uint8(255) if values.dtype == bool else values
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    encoded = imagecodecs.png_encode(values, **ENCODER_OPTIONS)
    stream.write(encoded[: SIGNATURE_BYTES + IHDR_BYTES])
    for kind, content in image.native["png"] if "png" in image.native else _build_chunks(image):
        PngImagePlugin.putchunk(stream, kind, content)
    if image.history:
        text = HISTORY_PREFIX + history.encode_record(image.history).encode()
        PngImagePlugin.putchunk(stream, b"tEXt", text)
    stream.write(memoryview(encoded)[SIGNATURE_BYTES + IHDR_BYTES :])


def _build_chunks(image: Picture) -> list[tuple[bytes, bytes]]:
    chunks = [(b"iCCP", b"ICC\0\0" + zlib.compress(image.profile))] if image.profile else []
    if image.exif:
        chunks.append((b"eXIf", image.exif))
    if per_metre := [round(count) for count in compute_resolution(image, 1.0)]:
        chunks.append((b"pHYs", struct.pack(">IIB", *per_metre, 1)))
    return chunks
