"""FITS: one image HDU, plain or tile-compressed, with its header and WCS."""

import math
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from astropy.io import fits  # type: ignore[import-untyped]

from tvarray.io import history
from tvarray.io.formats import fits_hdus, fits_wcs, gzip_stream
from tvarray.io.formats.fits_hdus import BLOCK_BYTES, FitsSource
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import PORTABLE_FIELDS, filter_metadata
from tvarray.io.validation import SeriesSelector, require_free_memory, select_series
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.lazy_array import LazyArray

#: The dtypes that FITS stores with the opposite signedness, and the BZERO that declares each.
OFFSET_BY_DTYPE = {"int8": -(2**7), "uint16": 2**15, "uint32": 2**31, "uint64": 2**63}
FALLBACK_DTYPES = {"bool": "uint8", "float16": "float32"}
#: Keywords that describe the source's values, and are not copied.
STALE_KEYWORDS = ("BLANK", "DATAMIN", "DATAMAX", "CHECKSUM", "DATASUM", "ZHECKSUM", "ZDATASUM")
HISTORY_KEYWORD = history.KEY.upper()
#: Tile compression holds the array, the compressed tiles, their heap and the encoded file.
COMPRESSION_COPY_COUNT = 4


def read_image(path: Path, series: SeriesSelector) -> Picture:
    hdus = fits_hdus.list_hdus(path)
    numbers = [number for number, hdu in enumerate(hdus) if hdu.shape]
    names = [hdus[number].name for number in numbers]
    if isinstance(series, str):  # EXTNAME is case-insensitive.
        series = next((name for name in names if name.upper() == series.upper()), series)
    source = FitsSource(path.resolve(), hdus, numbers[select_series(path, names, series)])
    header = source.hdu.header
    values, read_bytes = _open_values(source)
    scale, offset = (float(header.get("BSCALE", 1)), float(header.get("BZERO", 0))), 0
    if values.dtype.kind in "iu" and scale == (
        1,
        OFFSET_BY_DTYPE.get(_flip_dtype(values.dtype).name),
    ):
        values, scale, offset = lazy.map_values(_flip_sign_bit, values), (1.0, 0.0), int(scale[1])
    blank = header.get("BLANK") if values.dtype.kind in "iu" else None
    return Picture(
        values,
        scale=scale,
        nodata=(blank + offset,) if isinstance(blank, int) else (),
        history=history.decode_record(header.get(HISTORY_KEYWORD)),
        native={"fits": source},
        native_names=("the FITS header and WCS", *["the other HDUs"] * bool(hdus[1:])),
        read_bytes=read_bytes,
        in_blocks=bool(source.hdu.tile_shape),
        **fits_wcs.parse_axes(header, values.shape),
    )


def prepare_image(image: Picture, path: Path) -> Picture:
    dtype, source = image.values.dtype, image.native.get("fits")
    if dtype.kind == "c" or dtype.itemsize > 8 or (image.alpha and image.sample_count != 4):
        raise ValueError(f"FITS cannot hold this image ({image}). Write a .tif instead.")
    copied_hdus = fits_hdus.plan_output(source, path)
    if source is None:
        image = filter_metadata(image, "voxel", "interval", "nodata").reorder_axes("*SZYX")
    else:
        image = image.with_dropped(*_list_dropped(source, set(copied_hdus), path))
    if dtype.name in FALLBACK_DTYPES:
        image = replace(image, values=lazy.cast_array(image.values, FALLBACK_DTYPES[dtype.name]))
    return _encode_nodata(image)


def estimate_write_bytes(image: Picture, path: Path) -> int:
    return COMPRESSION_COPY_COUNT * image.nbytes * _is_tile_compressed(path)


def write_image(stream: BinaryIO, image: Picture, path: Path) -> None:
    source: FitsSource | None = image.native.get("fits")
    copied_hdus = fits_hdus.plan_output(source, path)
    image_number = source.number if source else 0
    is_primary = image_number == 0 and not _is_tile_compressed(path)
    with gzip_stream.open_output(stream, path) as target:
        if not is_primary and 0 not in copied_hdus:  # Extensions may inherit the primary keywords.
            cards: list[Any] = _copy_cards(source.hdus[0].header) if source and image_number else []
            _write_header(target, fits.PrimaryHDU().header + fits.Header(cards))
        for number in sorted([*copied_hdus, image_number]):
            if source and number != image_number:
                fits_hdus.copy_hdu(source.path, copied_hdus[number], target)
            else:
                _write_image_hdu(target, image, path, is_primary)


def _is_tile_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".fz"


def _flip_dtype(dtype: np.dtype) -> np.dtype:
    """Return the integer dtype of the same size and the opposite signedness."""
    return np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}")


def _flip_sign_bit(values: np.ndarray) -> np.ndarray:
    """Add or subtract the offset in OFFSET_BY_DTYPE, which is exact for 64-bit integers too."""
    dtype = _flip_dtype(values.dtype)
    return np.asarray(values.astype(dtype) ^ (np.ones((), dtype) << (8 * dtype.itemsize - 1)))


def _open_values(source: FitsSource) -> tuple[LazyArray, int]:
    """Return the stored values, and the bytes that reading a region allocates in addition."""
    path, hdu = source.path, source.hdu
    dtype = np.dtype(fits.BITPIX2DTYPE[hdu.header["BITPIX"]]).newbyteorder(">")
    nbytes, is_gzipped = math.prod(hdu.shape) * dtype.itemsize, fits_hdus.is_gzipped(path)
    if hdu.tile_shape:
        heap_bytes = (hdu.end_offset - hdu.data_offset) * is_gzipped
        read = partial(_read_tiles, path, source.number)
        return LazyArray(hdu.shape, dtype, read), 16 * math.prod(hdu.tile_shape) + heap_bytes
    if is_gzipped:
        decode = partial(gzip_stream.read_array, path, hdu.data_offset, nbytes, dtype)
        return lazy.from_decoder(hdu.shape, dtype, decode), nbytes
    return lazy.from_raw_file(path, hdu.data_offset, hdu.shape, dtype), 0


def _read_tiles(path: Path, number: int, key: lazy.SliceKey) -> np.ndarray:
    with fits_hdus.open_hdus(path) as hdus:
        return np.asarray(hdus[number].section[key])


def _list_dropped(source: FitsSource, copied_numbers: set[int], path: Path) -> list[str]:
    dropped = [
        f"the HDU {hdu.name or number}"
        for number, hdu in enumerate(source.hdus)
        if number not in (*copied_numbers, source.number) and (number or hdu.shape)
    ]
    if source.hdu.tile_shape and not _is_tile_compressed(path):
        dropped.append("the tile compression")
    return dropped


def _encode_nodata(image: Picture) -> Picture:
    """Reduce `nodata` to what FITS declares: one BLANK for integers, and NaN for floats."""
    source, fill_values = image.native.get("fits"), image.encoding.fill_values
    if image.values.dtype.kind in "iu":
        dropped = ["the declaration of all fill values but the first"] * bool(fill_values[1:])
        return replace(image, nodata=tuple(map(int, fill_values[:1]))).with_dropped(*dropped)
    if not fill_values:
        return image
    if source and source.hdu.header["BITPIX"] < 0:  # The source does not declare them either.
        return replace(image, nodata=()).with_dropped(PORTABLE_FIELDS["nodata"])
    return replace(image, mask=None).with_nan()


def _copy_cards(header: Any) -> list[Any]:
    """Return the cards of `header` that do not describe its data array."""
    cards = header.copy(strip=True).cards
    return [card for card in cards if card.keyword not in (*STALE_KEYWORDS, HISTORY_KEYWORD)]


def _build_value_cards(image: Picture, offset: int) -> list[tuple[Any, ...]]:
    """Return the cards for the scaling, the fill value and the provenance record."""
    cards: list[tuple[Any, ...]] = []
    slope, intercept = image.scale
    if image.scale != (1, 0):
        cards += [("BSCALE", slope), ("BZERO", intercept + slope * offset)]
    elif offset:
        cards += [("BSCALE", 1), ("BZERO", offset)]
    if image.nodata and image.values.dtype.kind in "iu":
        cards.append(("BLANK", int(image.nodata[0]) - offset))
    if image.history:
        # Quotes and ampersands have special meanings at the end of a continued card.
        text = history.encode_record(image.history).replace("'", r"\u0027").replace("&", r"\u0026")
        cards.append((HISTORY_KEYWORD, text))
    return cards


def _write_header(target: BinaryIO, header: Any) -> None:
    for card in header.cards:
        card.verify("silentfix+ignore")
    target.write(header.tostring().encode("ascii"))


def _write_image_hdu(target: BinaryIO, image: Picture, path: Path, is_primary: bool) -> None:
    source, offset = image.native.get("fits"), OFFSET_BY_DTYPE.get(image.values.dtype.name, 0)
    values = lazy.map_values(_flip_sign_bit, image.values) if offset else image.values
    cards: list[Any] = _copy_cards(source.hdu.header) if source else fits_wcs.build_cards(image)
    cards += _build_value_cards(image, offset)
    if image.history and not (source and "LONGSTRN" in source.hdu.header):
        cards.append(("LONGSTRN", "OGIP 1.0", "String values may have CONTINUE cards"))
    if _is_tile_compressed(path):
        require_free_memory(path, image.shape, estimate_write_bytes(image, path))
        _write_compressed_hdu(target, lazy.load_array(values), cards)
        return
    # Astropy builds the header for a placeholder, so that the values can be written slab by slab.
    placeholder = np.broadcast_to(np.zeros((), values.dtype), values.shape)
    header = (fits.PrimaryHDU if is_primary else fits.ImageHDU)(placeholder).header
    header.extend(cards, strip=False, end=True)
    _write_header(target, header)
    lazy.write_raw(target, values, values.dtype.newbyteorder(">"))
    target.write(bytes(-image.nbytes % BLOCK_BYTES))


def _write_compressed_hdu(target: BinaryIO, values: np.ndarray, cards: list[Any]) -> None:
    """Compress losslessly. Rice coding would quantise floats, and has no 64-bit integers."""
    supports_rice = values.dtype.kind in "iu" and values.dtype.itemsize <= 4
    hdu = fits.CompImageHDU(
        values, compression_type="RICE_1" if supports_rice else "GZIP_2", quantize_level=0
    )
    hdu.header.remove("EXTNAME", ignore_missing=True)
    hdu.header.extend(cards, strip=False, end=True)
    buffer = BytesIO()
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(buffer, output_verify="silentfix+ignore")
    target.write(buffer.getbuffer()[BLOCK_BYTES:])  # Skip the empty primary HDU.
