"""The header and data units (HDUs) of a FITS file, and which of them an output copies."""

import gzip
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from astropy.io import fits  # type: ignore[import-untyped]

from tvarray.io.validation import require_file_size

BLOCK_BYTES, COPY_BUFFER_BYTES = 2880, 2**20
FITS_SIGNATURE, EXTENSION_SIGNATURE, GZIP_SIGNATURE = b"SIMPLE", b"XTENSION", b"\x1f\x8b"
#: Image extensions that are distortion tables of a WCS.
WCS_EXTENSION_NAMES = ("WCSDVARR", "D2IMARR")


class HduInfo(NamedTuple):
    """One HDU. The offsets are those of the decompressed file, if it is gzipped."""

    name: str
    header: Any
    #: The shape of the image, or () if the HDU is a table or is empty.
    shape: tuple[int, ...]
    #: The shape of a tile, or () if the image is not tile-compressed.
    tile_shape: tuple[int, ...]
    header_offset: int
    data_offset: int
    end_offset: int


class FitsSource(NamedTuple):
    """The file from which an image was read, its HDUs, and the number of the image's HDU."""

    path: Path
    hdus: list[HduInfo]
    number: int

    @property
    def hdu(self) -> HduInfo:
        return self.hdus[self.number]


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(GZIP_SIGNATURE)) == GZIP_SIGNATURE


@contextmanager
def open_hdus(path: Path) -> Iterator[Any]:
    """Yield Astropy's HDU list, whose data are the stored values."""
    with _open_bytes(path) as stream:
        if stream.read(len(FITS_SIGNATURE)) != FITS_SIGNATURE:  # Astropy would unpack an archive.
            raise ValueError("the first keyword is not SIMPLE")
    with path.open("rb") as file, fits.open(file, do_not_scale_image_data=True, uint=False) as hdus:
        yield hdus


def list_hdus(path: Path) -> list[HduInfo]:
    """Return all HDUs. Astropy only warns about a truncated file, so this raises."""
    with open_hdus(path) as hdus:
        infos = [_describe_hdu(hdu) for hdu in hdus]
        data_end = infos[-1].data_offset + (0 if infos[-1].tile_shape else hdus[-1].size)
    if not is_gzipped(path):
        require_file_size(path, data_end)  # Some writers omit the padding of the last block.
        with path.open("rb") as stream:
            stream.seek(infos[-1].end_offset)
            if (rest := stream.read(len(EXTENSION_SIGNATURE))) and EXTENSION_SIGNATURE.startswith(
                rest
            ):
                raise ValueError(f"the header of HDU {len(infos)} is incomplete")
    return infos


def plan_output(source: FitsSource | None, path: Path) -> dict[int, HduInfo]:
    """Return the other HDUs of `source` that the output `path` copies, by their numbers.

    A file that is rewritten in place keeps all of them. Any other output keeps all but the images.
    """
    current = _try_list_hdus(source.path) if source and source.hdus[1:] else []
    if source is None or _get_layout(current) != _get_layout(source.hdus):
        current = []  # The source has been deleted or replaced since it was read.
    is_in_place = bool(source and current and path.exists() and path.samefile(source.path))
    if not is_in_place and sum(bool(hdu.shape) for hdu in _try_list_hdus(path)) > 1:
        raise ValueError(
            f"{path} contains several images, which would be lost. Choose another name."
        )
    return {
        number: hdu
        for number, hdu in enumerate(current)
        if source and number != source.number and (is_in_place or not hdu.shape)
    }


def copy_hdu(path: Path, hdu: HduInfo, target: BinaryIO) -> None:
    """Copy the bytes of `hdu` from the file `path`, which keeps its checksums valid."""
    with _open_bytes(path) as stream:
        stream.seek(hdu.header_offset)
        for offset in range(hdu.header_offset, hdu.end_offset, COPY_BUFFER_BYTES):
            size = min(COPY_BUFFER_BYTES, hdu.end_offset - offset)
            target.write(stream.read(size).ljust(size, b"\0"))


def _open_bytes(path: Path) -> Any:
    return gzip.open(path) if is_gzipped(path) else path.open("rb")


def _describe_hdu(hdu: Any) -> HduInfo:
    if not hasattr(hdu, "fileinfo"):  # Astropy's classes for corrupt and non-standard HDUs.
        raise ValueError("a header does not conform to the FITS standard")
    is_image = hdu.is_image and hdu.name not in WCS_EXTENSION_NAMES and math.prod(hdu.shape) > 0
    location = hdu.fileinfo()
    return HduInfo(
        name=f"{hdu.name},{hdu.ver}" if hdu.ver != 1 else hdu.name,
        header=hdu.header,
        shape=tuple(hdu.shape) if is_image else (),
        tile_shape=tuple(map(int, hdu.tile_shape)) if isinstance(hdu, fits.CompImageHDU) else (),
        header_offset=location["hdrLoc"],
        data_offset=location["datLoc"],
        end_offset=location["datLoc"] + location["datSpan"],
    )


def _try_list_hdus(path: Path) -> list[HduInfo]:
    """Return the HDUs, or [] if the file is missing or is not valid FITS."""
    with suppress(OSError, EOFError, ValueError):
        return list_hdus(path)
    return []


def _get_layout(hdus: list[HduInfo]) -> list[tuple[Any, ...]]:
    return [(hdu.name, hdu.shape) for hdu in hdus]
