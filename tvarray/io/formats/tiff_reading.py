"""Reading one series of a TIFF file or a multi-file TIFF dataset."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from tvarray.backend.resource_limits import count_usable_cpus
from tvarray.io.formats import tiff_scanimage
from tvarray.io.formats.tiff_errors import raise_logged_errors
from tvarray.io.formats.tiff_metadata import add_metadata
from tvarray.io.formats.tiff_nodata import parse_nodata
from tvarray.io.picture import Picture
from tvarray.io.validation import (
    SeriesSelector,
    UnsupportedFileError,
    require_file_size,
    select_series,
)
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.lazy_array import LazyArray

#: The JPEG variants, whose decoder converts YCbCr to RGB.
JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
#: These are neither grey nor RGB, and must not be denoised as such.
UNSUPPORTED_PHOTOMETRICS = {
    **dict.fromkeys((PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB), "in CIELab"),
    **dict.fromkeys((PHOTOMETRIC.LOGL, PHOTOMETRIC.LOGLUV), "in LogLuv"),
    PHOTOMETRIC.CFA: "a Bayer mosaic",
}


class Dataset(NamedTuple):
    """A TIFF file, and the `companion` file that contains its OME-XML, if any."""

    path: Path
    companion: Path | None = None

    @contextmanager
    def open_tiff(self) -> Iterator[tifffile.TiffFile]:
        xml = self.companion.read_text(encoding="utf-8") if self.companion else None
        # For ScanImage, tifffile extrapolates the page offsets from the file size, which hides
        # truncation. Only a classic TIFF whose offsets overflow needs that.
        flags: dict[str, Any] = {} if _has_offset_overflow(self.path) else {"is_scanimage": False}
        with raise_logged_errors(), tifffile.TiffFile(self.path, omexml=xml, **flags) as tiff:
            yield tiff


def read_image(path: Path, series: SeriesSelector) -> Picture:
    dataset = _resolve_dataset(path.parent.resolve() / path.name)
    with dataset.open_tiff() as tiff:
        if not tiff.series:
            raise ValueError("it has no pages")
        index = select_series(path, [stack.name for stack in tiff.series], series)
        stack = tiff.series[index]
        files = _list_series_files(stack)
        page = stack.keyframe
        values, read_bytes = _open_values(dataset, stack, index, files)
        extras = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
        is_bit_packed = stack.dtype.kind == "u" and page.bitspersample % 8
        image = Picture(
            values,
            _parse_axes(tiff, index),
            colour="S" in stack.axes and page.photometric > PHOTOMETRIC.MINISBLACK,
            alpha=tuple(sample for sample, kind in extras if kind != EXTRASAMPLE.UNSPECIFIED),
            bits=page.bitspersample if is_bit_packed else None,
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
            files=(*files, dataset.path, *filter(None, [dataset.companion])),
            read_bytes=read_bytes,
            nodata=parse_nodata(page),
        )
        if tiff_scanimage.is_scanimage_series(stack):
            image = _apply_scan_layout(image, dataset, stack, index)
        image = add_metadata(_convert_to_rgb(image, path, stack), tiff, index)
    members = sorted(
        {file.resolve() for file in image.files}, key=lambda f: (f.suffix == ".ome", f)
    )
    return replace(image, files=tuple(members))


def require_single_image(path: Path) -> None:
    """Raise if `path` contains planes outside one image, or belongs to a multi-file dataset."""
    try:
        with _resolve_dataset(path.resolve()).open_tiff() as tiff:
            reason = _describe_other_planes(tiff, path)
    except Exception:  # An unreadable file may be overwritten.
        return
    if reason:
        raise ValueError(f"{path} {reason}, which replacing it would destroy. Choose another name.")


def _describe_other_planes(tiff: tifffile.TiffFile, path: Path) -> str | None:
    if any(_list_series_files(stack) != [path.resolve()] for stack in tiff.series):
        return "belongs to a multi-file dataset"
    if len(tiff.series) > 1:
        return f"contains {len(tiff.series)} series"
    if tiff_scanimage.is_scanimage_series(stack := tiff.series[0]):
        page_count = stack.size // stack.keyframe.size
        if tiff_scanimage.parse_layout(stack.keyframe, page_count).page_indices.size < page_count:
            return "contains flyback frames"
    return None


def _has_offset_overflow(path: Path) -> bool:
    """Return whether `path` is a classic TIFF that is too large for signed 32-bit offsets."""
    with path.open("rb") as stream:
        return b"*" in stream.read(4) and path.stat().st_size >= 2**31


def _apply_scan_layout(image: Picture, dataset: Dataset, stack: Any, index: int) -> Picture:
    page = stack.keyframe
    indices, axes, fields = tiff_scanimage.parse_layout(page, stack.size // page.size)
    read = partial(_read_pages, dataset, index, indices)
    values = lazy.from_plane_reader(indices.shape + page.shape, stack.dtype, indices.ndim, read)
    return replace(image, values=values, axes=axes + page.axes, read_bytes=page.nbytes, **fields)


def _read_pages(
    dataset: Dataset, index: int, page_indices: np.ndarray, keys: list[tuple[int, ...]]
) -> Iterator[np.ndarray]:
    with dataset.open_tiff() as tiff:
        stack: Any = tiff.series[index]
        for key in keys:
            yield stack[int(page_indices[key])].asarray()


def _resolve_dataset(path: Path) -> Dataset:
    """Resolve a member of a multi-file OME dataset to the file with the full OME-XML."""
    if path.suffix.lower() == ".ome":
        from tvarray.io.formats import ome_xml

        document, _ = ome_xml.parse_document(path.read_text(encoding="utf-8"))
        files = [f for i in document.images for f in ome_xml.list_image_files(document, i, path)]
        return Dataset(files[0], path)
    with Dataset(path).open_tiff() as tiff:
        xml = tiff.ome_metadata
    if xml and "BinaryOnly" in xml:
        from tvarray.io.formats import ome_xml

        link = ome_xml.parse_document(xml)[0].binary_only
        if link and (metadata_path := path.with_name(Path(link.metadata_file).name)).exists():
            is_companion = metadata_path.suffix.lower() == ".ome"
            dataset = Dataset(path, metadata_path) if is_companion else Dataset(metadata_path)
            with dataset.open_tiff() as tiff:
                if path.name in (tiff.ome_metadata or ""):  # A renamed copy is not a member.
                    return dataset
    return Dataset(path)


def _list_series_files(stack: Any) -> list[Path]:
    """Return the files of a series. Raise for missing data, which tifffile would read as 0."""
    files: dict[str, None] = {}
    for page in stack:
        if page is None:
            raise ValueError("a plane or a file of the dataset is missing")
        handle = page.parent.filehandle
        if np.add(page.dataoffsets, page.databytecounts).max() > handle.size:
            raise ValueError("a plane extends past the end of the file")
        files[handle.path] = None
    return [Path(name).resolve() for name in files]


def _open_values(
    dataset: Dataset, stack: Any, index: int, files: list[Path]
) -> tuple[LazyArray, int]:
    """Return the lazy values of a series, and their `Picture.read_bytes`."""
    page = stack.keyframe
    if stack.dataoffset is None or len(files) > 1:
        segment_bytes = math.prod(page.chunks) * stack.dtype.itemsize + max(page.databytecounts)
        read = partial(_decode_region, dataset, index)
        return LazyArray(stack.shape, stack.dtype, read), segment_bytes
    require_file_size(files[0], stack.dataoffset + stack.nbytes)
    dtype = stack.dtype.newbyteorder(page.parent.byteorder)
    return lazy.from_raw_file(files[0], stack.dataoffset, stack.shape, dtype), 0


def _decode_region(dataset: Dataset, index: int, key: lazy.SliceKey) -> np.ndarray:
    with dataset.open_tiff() as tiff:
        stack = tiff.series[index]
        if all(len(range(n)[span]) == n for n, span in zip(stack.shape, key, strict=True)):
            return stack.asarray(maxworkers=count_usable_cpus())
        from tvarray.io.formats.zarr_store import read_store_region

        with stack.aszarr(level=0) as store:
            return read_store_region(store, key)


def _parse_axes(tiff: Any, index: int) -> str:
    """Return the axis letters. Without a Z axis, the innermost unnamed axis becomes Z."""
    stack = tiff.series[index]
    axes: str = stack.axes
    unnamed_axis = max(axes.rfind("Q"), axes.rfind("I"))
    has_explicit_axes = stack.kind == "ome" or (
        stack.kind == "shaped" and "axes" in tiff.shaped_metadata[index]
    )
    if "Z" in axes or unnamed_axis < 0 or has_explicit_axes:
        return axes
    # In an OME file without its description, the pages may also be channels.
    return f"{axes[:unnamed_axis]}{'?' if tiff.is_ome else 'Z'}{axes[unnamed_axis + 1 :]}"


def _convert_to_rgb(image: Picture, path: Path, stack: Any) -> Picture:
    """Expand a palette or convert YCbCr. Raise for colour spaces other than grey, RGB or CMYK."""
    page, values = stack.keyframe, image.values
    unsupported = UNSUPPORTED_PHOTOMETRICS.get(page.photometric)
    is_decoded_to_rgb = (
        page.compression in JPEG_COMPRESSIONS and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
    )
    if page.photometric == PHOTOMETRIC.YCBCR and not is_decoded_to_rgb:
        if page.is_subsampled or values.dtype != np.uint8 or image.sample_count != 3:
            unsupported = "in YCbCr that is subsampled or not of three 8-bit samples"
        else:
            axis = image.axes.index("S")
            luma = _read_rationals(page, "YCbCrCoefficients", (0.299, 0.587, 0.114))
            reference = _read_rationals(page, "ReferenceBlackWhite", (0, 255, 128, 255, 128, 255))
            convert = partial(_convert_ycbcr, axis, luma, reference)
            image = replace(image, values=lazy.map_values(convert, values, along=axis))
    if unsupported:
        raise UnsupportedFileError(
            f"{path} is {unsupported}. Convert it to RGB, and save it again."
        )
    # In ImageJ and OME files the palette is only for display; the indices are the data.
    if page.photometric != PHOTOMETRIC.PALETTE or stack.kind in ("imagej", "ome"):
        return image
    palette = np.asarray(page.colormap).T
    # Some files store 8-bit entries.
    palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
    indices = lazy.merge_axes(values, values.ndim, values.ndim)
    colours = lazy.map_values(partial(_apply_palette, palette), indices, along=values.ndim)
    if image.nodata:  # It is a palette index, and valid pixels may have the same colour.
        mask = lazy.map_values(image.encoding.find_missing, indices)
        image = replace(image, nodata=(), mask=mask)
    return replace(image, values=colours, axes=image.axes + "S", colour=True, bits=None)


def _read_rationals(page: Any, tag: str, default: tuple[float, ...]) -> np.ndarray:
    pairs = page.tags.valueof(tag)
    return np.array(default) if pairs is None else np.divide(pairs[::2], pairs[1::2])


def _convert_ycbcr(
    axis: int, luma: np.ndarray, reference: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Convert YCbCr to RGB, as in section 21 of the TIFF specification."""
    scale = ((255, 127, 127) / (reference[1::2] - reference[::2])).astype(np.float32)
    samples = (np.moveaxis(values, axis, -1) - reference[::2].astype(np.float32)) * scale
    y, cb, cr = np.moveaxis(samples, -1, 0)
    red, blue = y + cr * float(2 - 2 * luma[0]), y + cb * float(2 - 2 * luma[2])
    green = (y - float(luma[0]) * red - float(luma[2]) * blue) / float(luma[1])
    return np.stack([red, green, blue], axis).round().clip(0, 255).astype(np.uint8)


def _apply_palette(palette: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return palette.take(indices[..., 0], axis=0)
