"""MRC and CCP4 maps."""

import math
import textwrap
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import mrcfile
import numpy as np
from mrcfile import utils

from tvarray.io import history
from tvarray.io.axes import METRES_PER_UNIT, SPATIAL_LETTERS
from tvarray.io.extensions import split_extension
from tvarray.io.formats.gzip_stream import has_gzip_extension
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import filter_metadata
from tvarray.io.validation import SeriesSelector, require_file_size, select_series
from tvarray.storage import lazy_operations as lazy

#: Unsupported dtypes that have no entry in FALLBACK_DTYPES are written as float32.
SUPPORTED_DTYPES = ("int8", "int16", "uint16", "float16", "float32", "complex64")
FALLBACK_DTYPES = {"bool": "int8", "uint8": "uint16", "complex128": "complex64"}
#: In files with IMOD's stamp, bytes are unsigned unless bit 0 of the next header word is set.
IMOD_STAMP, IMOD_WORD = 1146047817, 38
MAX_LABEL_COUNT, LABEL_LENGTH = 10, 80
#: The extensions that imply a kind of content: particles, a tilt series, or a volume.
PARTICLE_EXTENSION, TILT_SERIES_EXTENSION = ".mrcs", ".st"
VOLUME_EXTENSIONS = (".map", ".ccp4", ".rec")


def read_image(path: Path, series: SeriesSelector) -> Picture:
    select_series(path, [""], series)
    # Older programs omit the MAP signature, which requires permissive=True.
    with mrcfile.open(path, header_only=True, permissive=True) as file:
        header, extended = file.header.copy(), file.extended_header
    shape, dtype = utils.data_shape_from_header(header), _parse_dtype(header)
    nbytes, offset = math.prod(shape) * dtype.itemsize, header.nbytes + int(header.nsymbt)
    if is_gzipped := has_gzip_extension(path):
        values = lazy.from_decoder(shape, dtype, partial(_read_gzipped, path, dtype))
    else:
        require_file_size(path, offset + nbytes)
        values = lazy.from_raw_file(path.resolve(), offset, shape, dtype)
    axes = _parse_axes(header, path)[-len(shape) :]
    cells = zip("XYZ", header.cella.item(), (header.mx, header.my, header.mz), strict=True)
    angstrom = METRES_PER_UNIT["Å"]
    voxel = {a: size / int(n) * angstrom for a, size, n in cells if a in axes and size * n > 0}
    return Picture(
        values,
        axes,
        voxel=voxel,
        metric=bool(voxel),
        native={"mrc": (header, extended)},
        native_names=("the rest of the MRC header",),
        read_bytes=2 * nbytes * is_gzipped,
    )


def prepare_image(image: Picture, path: Path) -> Picture:
    image = image.apply_scale()
    if "mrc" not in image.native:
        batch_axes = [axis for axis in image.axes if axis not in "ZYX"]
        if not set(image.axes) >= set("YX") or len(batch_axes) > 1 or image.colour:
            raise ValueError(f"MRC cannot hold this image ({image}). Write a .tif instead.")
        image = filter_metadata(image, *["voxel"] * image.metric).reorder_axes("*ZYX")
        image = image.with_dropped(*["the channel axis label"] * ("C" in batch_axes))
    if _get_extension(path) == PARTICLE_EXTENSION and len(image.axes) == 3:
        image = image.with_dropped(*["the section axis label"] * (image.axes[0] in "TZYX"))
    name = image.values.dtype.name
    dtype = np.dtype(name if name in SUPPORTED_DTYPES else FALLBACK_DTYPES.get(name, "float32"))
    if not np.can_cast(name, dtype):
        image = image.with_dropped(f"the precision of {name} beyond {dtype}")
    return replace(image, values=lazy.cast_array(image.values, dtype))


def write_image(stream: BinaryIO, image: Picture, path: Path) -> None:
    source, extended = image.native.get("mrc", (None, None))
    mode = utils.mode_from_dtype(image.values.dtype)
    # mrcfile writes only the header: writes through its memory map would count as resident memory.
    with mrcfile.new_mmap(
        stream.name, image.shape, mode, overwrite=True, extended_header=extended
    ) as file:
        header = file.header
        if source is not None:
            for name in set(source.dtype.names) - {"mode", "nsymbt", "map", "machst"}:
                header[name] = source[name]
        else:
            if image.metric:
                steps = [image.voxel.get(axis, 0) / METRES_PER_UNIT["Å"] for axis in "XYZ"]
                file.voxel_size = tuple(steps)
            header.nlabl, header.label = 0, b""
        if len(image.axes) == 3:
            _set_section_axis(header, image.axes[0], path)
        _write_statistics(file, image.values)
        for label in _format_labels(image.history, MAX_LABEL_COUNT - int(header.nlabl)):
            file.add_label(label)
        offset = header.nbytes + int(header.nsymbt)
    stream.seek(offset)
    lazy.write_raw(stream, image.values)


def _get_extension(path: Path) -> str:
    return split_extension(path)[1].lower().removesuffix(".gz")


def _read_imod_flags(header: Any) -> int | None:
    """Return IMOD's flags, or None if `header` does not have IMOD's stamp."""
    stamp, flags = np.frombuffer(header.tobytes(), header.nx.dtype)[IMOD_WORD : IMOD_WORD + 2]
    return int(flags) if stamp == IMOD_STAMP else None


def _parse_dtype(header: Any) -> np.dtype:
    """Return the dtype. Mode 0 is signed in MRC2014, but older programs write unsigned bytes."""
    dtype: np.dtype = utils.data_dtype_from_header(header)
    if dtype != np.int8:
        return dtype
    flags = _read_imod_flags(header)
    has_unsigned_range = header.dmin >= 0 and header.dmax > np.iinfo(np.int8).max
    is_unsigned = has_unsigned_range if flags is None else not flags & 1
    return np.dtype(np.uint8) if is_unsigned else dtype


def _parse_axes(header: Any, path: Path) -> str:
    """Return the axis letters for (volumes, sections, rows, columns)."""
    extension = _get_extension(path)
    if extension == PARTICLE_EXTENSION and not utils.spacegroup_is_volume_stack(header.ispg):
        return "QYX"
    if not _is_volume(header, extension):
        return "TYX"
    order = [int(header[name]) for name in ("maps", "mapr", "mapc")]
    return "Q" + ("".join(" XYZ"[n] for n in order) if sorted(order) == [1, 2, 3] else "ZYX")


def _is_volume(header: Any, extension: str) -> bool:
    """Return whether the sections are the planes of a volume, as opposed to frames or tilts.

    MRC2014 marks an image stack with ISPG = 0 and MZ = 1. ISPG = 0 with MZ = NZ is written both by
    RELION for maps, and by IMOD and acquisition programs for image stacks.
    """
    if header.ispg != 0:
        return True
    if header.nz == 1 or header.mz != header.nz or extension == TILT_SERIES_EXTENSION:
        return False
    if extension in VOLUME_EXTENSIONS or header.nx == header.ny == header.nz:
        return True
    has_section_metadata = header.nsymbt > 0 and header.exttyp.item() not in (b"CCP4", b"MRCO")
    is_from_imod = _read_imod_flags(header) is not None or b"SerialEM" in header.label.tobytes()
    return not (has_section_metadata or is_from_imod)


def _set_section_axis(header: Any, letter: str, path: Path) -> None:
    """Set ISPG and MZ for sections along `letter`, unless `header` already declares it."""
    is_volume = letter in SPATIAL_LETTERS
    is_declared = _parse_axes(header, path)[-3] == letter
    if is_declared and _get_extension(path) != PARTICLE_EXTENSION:
        return
    section_count = int(header.nz) if is_volume else 1
    header.cella.z *= section_count / max(int(header.mz), 1)
    header.ispg, header.mz = (int(header.ispg) or 1) * is_volume, section_count


def _read_gzipped(path: Path, dtype: np.dtype) -> np.ndarray:
    with mrcfile.open(path) as file:
        return np.asarray(file.data.view(dtype))


def _write_statistics(file: Any, values: Any) -> None:
    """Set the header statistics, which viewers use for the display range."""
    file.reset_header_stats()
    if values.dtype.kind == "c":
        return
    slabs = (np.asarray(values[key], np.float64) for key in lazy.split_into_slabs(values.shape))
    slabs = (slab if np.isfinite(slab.sum()) else slab[np.isfinite(slab)] for slab in slabs)
    statistics = [(s.size, s.min(), s.max(), s.mean(), s.var()) for s in slabs if s.size]
    if not statistics:
        return
    sizes, minima, maxima, means, variances = np.transpose(statistics)
    mean = np.average(means, weights=sizes)
    file.header.dmin, file.header.dmax, file.header.dmean = minima.min(), maxima.max(), mean
    file.header.rms = np.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))


def _format_labels(record: dict[str, Any] | None, max_count: int) -> list[str]:
    """Format `record` as at most `max_count` labels, without JSON quotes and braces."""
    if not record or max_count < 1:
        return []
    text = history.encode_record(record).translate(str.maketrans("", "", '"{}'))
    return textwrap.wrap(text, LABEL_LENGTH, max_lines=max_count, placeholder=" ...")
