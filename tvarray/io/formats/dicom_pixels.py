"""The header and the pixel data of one DICOM file."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom.datadict import keyword_for_tag
from pydicom.filereader import read_file_meta_info
from pydicom.pixels import apply_color_lut, as_pixel_options
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian

from tvarray.io.formats.dicom_codecs import select_decoder
from tvarray.io.validation import UnsupportedFileError, require_free_memory

PALETTE = "PALETTE COLOR"
#: The photometric interpretations that are decoded to grey, and to RGB.
GREY_PREFIX, COLOUR_PREFIXES = "MONOCHROME", ("RGB", "YBR", PALETTE)
FLOAT_DTYPES = {"FloatPixelData": "float32", "DoubleFloatPixelData": "float64"}
PIXEL_DATA_VRS = (b"OB", b"OW", b"OF", b"OD", b"UN")
#: The offset at which FileMetaInformationGroupLength starts to count.
FILE_META_OFFSET = 144
#: Deflate expands by at most 1032, so a chunk inflates to at most 17 MB.
DEFLATED_CHUNK_BYTES = 2**14
#: A deflated file is inflated in full, and pydicom may copy the buffer.
INFLATED_COPY_COUNT = 2


@dataclass(frozen=True, eq=False)
class PixelSource:
    """The location and encoding of a file's pixel data. It is pickled, so it has no header."""

    path: Path
    syntax: UID
    #: The offset of the pixel data, in the inflated dataset if the file is deflated.
    offset: int
    #: The size of the inflated dataset, or 0 if the file is not deflated.
    inflated_bytes: int
    #: The keyword arguments of pydicom's decoder.
    options: dict[str, Any]
    #: The first mapped value and the (entry count, 3) table of a palette.
    palette: tuple[int, np.ndarray] | None

    @property
    def dtype(self) -> np.dtype:
        if self.palette:
            return self.palette[1].dtype
        kind = "i" if self.options.get("pixel_representation") else "u"
        integer_dtype = f"{kind}{max(self.options['bits_allocated'] // 8, 1)}"
        return np.dtype(FLOAT_DTYPES.get(self.options["pixel_keyword"], integer_dtype))

    def require_supported(self) -> None:
        photometric = self.options["photometric_interpretation"]
        if not photometric.startswith((GREY_PREFIX, *COLOUR_PREFIXES)):
            raise UnsupportedFileError(f"{self.path} is {photometric}. Convert it to grey or RGB.")
        try:
            select_decoder(self.syntax)
        except NotImplementedError as error:
            raise UnsupportedFileError(
                f"{self.path} has the unsupported transfer syntax {self.syntax.name}. Convert it "
                "to uncompressed DICOM."
            ) from error

    def read_frames(self, numbers: list[int]) -> Iterator[np.ndarray]:
        """Yield the stored values of the frames `numbers`, with any palette applied."""
        # Without an offset table, each access by index scans the fragments from the start.
        indices = None if numbers == list(range(len(numbers))) else numbers
        with self._open_dataset() as stream:
            stream.seek(self.offset)
            frames = select_decoder(self.syntax).iter_array(stream, indices=indices, **self.options)
            for plane, _ in islice(frames, len(numbers)):
                if self.palette:
                    first_value, table = self.palette
                    plane = table.take(plane.astype(np.intp) - first_value, axis=0, mode="clip")
                yield plane

    def _open_dataset(self) -> BinaryIO:
        if self.inflated_bytes:
            return BytesIO(b"".join(_read_inflated_chunks(self.path)))
        return self.path.open("rb")


def read_header(path: Path) -> tuple[Any, PixelSource | None]:
    """Return the attributes before the pixel data, and None as the source if there is no image."""
    syntax, inflated_bytes = read_file_meta_info(path).get("TransferSyntaxUID"), 0
    if syntax == DeflatedExplicitVRLittleEndian:
        inflated_bytes = sum(map(len, _read_inflated_chunks(path)))
        require_free_memory(path, (inflated_bytes,), INFLATED_COPY_COUNT * inflated_bytes)
    with path.open("rb") as file:
        header: Any = pydicom.dcmread(file, stop_before_pixels=True)
        stream = header.buffer if inflated_bytes else file
        header.buffer = None
        element_start, offset = stream.read(8), stream.tell()
    if not element_start:  # A report, a plan, a spectrum, or a truncated image.
        class_name = header.file_meta.MediaStorageSOPClassUID.name
        if "Image Storage" in class_name or (
            "BitsAllocated" in header and "Spectroscopy" not in class_name
        ):
            raise ValueError(f"{path.name} has no pixels")
        return header, None
    is_implicit, is_little_endian = header.original_encoding
    # Some files use implicit VR although their transfer syntax is explicit.
    has_vr = not is_implicit and element_start[4:6] in PIXEL_DATA_VRS
    offset += 4 * has_vr  # The length then follows in 4 further bytes.
    group, element = struct.unpack_from("<HH" if is_little_endian else ">HH", element_start)
    options = as_pixel_options(
        header,
        pixel_keyword=keyword_for_tag(group << 16 | element),
        pixel_vr=element_start[4:6].decode() if has_vr else None,
        as_rgb=True,
    )
    if options["number_of_frames"] > (inflated_bytes or path.stat().st_size):
        raise ValueError(f"{path.name} declares more frames than it has bytes")
    palette = _parse_palette(header) if header.PhotometricInterpretation == PALETTE else None
    return header, PixelSource(
        path.resolve(), UID(syntax), offset, inflated_bytes, options, palette
    )


def _read_inflated_chunks(path: Path) -> Iterator[bytes]:
    """Yield the dataset of a deflated file in chunks."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    with path.open("rb") as stream:
        stream.seek(FILE_META_OFFSET + read_file_meta_info(path).FileMetaInformationGroupLength)
        while chunk := stream.read(DEFLATED_CHUNK_BYTES):
            yield decompressor.decompress(chunk)


def _parse_palette(header: Any) -> tuple[int, np.ndarray]:
    entry_count, first_value, bit_depth = header.RedPaletteColorLookupTableDescriptor
    entry_count = entry_count or 2**16
    if "RedPaletteColorLookupTableData" not in header:  # A segmented table.
        return first_value, apply_color_lut(np.arange(entry_count) + first_value, header)[:, :3]
    # apply_color_lut would wrap indices above 255 if the entries have 8 bits.
    columns = [header[f"{c}PaletteColorLookupTableData"].value for c in ("Red", "Green", "Blue")]
    dtype = np.dtype(f"{'><'[header.original_encoding[1]]}u{len(columns[0]) // entry_count}")
    table = np.stack([np.frombuffer(column, dtype, entry_count) for column in columns], axis=1)
    # Some writers pad 8-bit entries to 16 bits.
    return first_value, table.astype("u1" if bit_depth == 8 and table.max() < 256 else "u2")
