"""NIfTI-1 and NIfTI-2."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import nibabel
import numpy as np

from tvarray.io import history
from tvarray.io.axes import METRES_PER_UNIT, SECONDS_PER_UNIT
from tvarray.io.formats import gzip_stream
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import filter_metadata
from tvarray.io.validation import SeriesSelector, require_file_size, select_series
from tvarray.storage import lazy_operations as lazy

AXIS_ORDER, MAX_NIFTI1_LENGTH = "XYZTC", 2**15 - 1
#: Bit masks for xyzt_units. Some programs also set other bits.
SPACE_UNIT_MASK, TIME_UNIT_MASK = 0o07, 0o70
#: NIfTI's structured colour dtypes, by sample count.
COLOUR_DTYPES = {3: "RGB", 4: "RGBA"}


def read_image(path: Path, series: SeriesSelector) -> Picture:
    select_series(path, [""], series)
    nifti: Any = _load_nifti(path)
    header, proxy = nifti.header, nifti.dataobj
    sample_shape = [len(proxy.dtype)] * bool(proxy.dtype.names)
    dtype = np.dtype(np.uint8) if sample_shape else proxy.dtype
    shape = (*proxy.shape[::-1], *sample_shape)  # The file's layout, in row-major order.
    nbytes = math.prod(shape) * dtype.itemsize
    if is_gzipped := gzip_stream.has_gzip_extension(path):
        decode = partial(gzip_stream.read_array, path, proxy.offset, nbytes, dtype)
        values = lazy.from_decoder(shape, dtype, decode)
    else:
        require_file_size(path, proxy.offset + nbytes)
        values = lazy.from_raw_file(path.resolve(), proxy.offset, shape, dtype)
    order = [*reversed(range(nifti.ndim)), *range(nifti.ndim, len(shape))]
    axes = f"{AXIS_ORDER}QQ"[: nifti.ndim] + "S" * len(sample_shape)
    units: Any = nibabel.nifti1.unit_codes.label
    metres = METRES_PER_UNIT.get(units.get(int(header["xyzt_units"]) & SPACE_UNIT_MASK))
    seconds = SECONDS_PER_UNIT.get(units.get(int(header["xyzt_units"]) & TIME_UNIT_MASK))
    steps = dict(zip(axes, map(float, header.get_zooms()), strict=False))
    has_orientation = header["sform_code"] or header["qform_code"]
    to_millimetres = np.diag([1e3 * (metres or 1e-3)] * 3 + [1])
    records = [history.decode_record(extension.content) for extension in header.extensions]
    return Picture(
        lazy.transpose_axes(values, order),
        axes,
        colour=bool(sample_shape),
        alpha=(3,) * (sample_shape == [4]),
        voxel={axis: steps[axis] * (metres or 1) for axis in "XYZ" if axis in steps},
        metric=metres is not None,
        affine=to_millimetres @ nifti.affine if has_orientation else None,
        interval=steps["T"] * seconds if seconds and "T" in steps else None,
        scale=(1.0, 0.0) if sample_shape else (float(proxy.slope), float(proxy.inter)),
        history=next(filter(None, records), None),
        native={"nifti": (header, axes)},
        native_names=("the rest of the NIfTI header",),
        read_bytes=nbytes * is_gzipped,
    )


def prepare_image(image: Picture, path: Path) -> Picture:
    dtype, native = image.values.dtype, image.native.get("nifti")
    if not native and image.axes.count("Q") == 1 and "T" not in image.axes:
        # The fourth dimension also holds echoes and diffusion directions, with no time unit.
        image = replace(image, axes=image.axes.replace("Q", "T"), interval=None)
        image = image.with_dropped("the batch axis label")
    axes = native[1] if native else image.axes
    supports_colour = "S" not in axes or (dtype == np.uint8 and image.sample_count in COLOUR_DTYPES)
    if (
        dtype in (bool, np.float16)
        or not supports_colour
        or not (native or set(axes) <= {*AXIS_ORDER, "S"})
    ):
        raise ValueError(f"NIfTI cannot hold this image ({image}). Write a .tif instead.")
    if native:
        return replace(image, axes=axes)
    return filter_metadata(image, "voxel", "affine", "interval").reorder_axes(AXIS_ORDER + "S")


def write_image(stream: BinaryIO, image: Picture, path: Path) -> None:
    rank = len(image.axes.replace("S", ""))
    header = image.native["nifti"][0].copy() if image.native else _build_header(image)
    header.set_data_dtype(COLOUR_DTYPES.get(image.sample_count, image.values.dtype))
    header.set_slope_inter(*image.scale)
    header.extensions[:] = [e for e in header.extensions if not history.decode_record(e.content)]
    if image.history:
        text = history.encode_record(image.history).encode()
        header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", text))
    header.set_data_offset(0)  # nibabel then puts the values right after the extensions.
    order = [*reversed(range(rank)), *range(rank, len(image.axes))]
    values = lazy.transpose_axes(image.values, order)
    with gzip_stream.open_output(stream, path) as target:
        header.write_to(target)
        lazy.write_raw(target, values, values.dtype.newbyteorder(header.endianness))


def _load_nifti(path: Path) -> Any:
    """Load by explicit file map: `nibabel.load` would change the case of a name like scan.Nii."""
    with nibabel.openers.ImageOpener(str(path)) as stream:
        start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    is_nifti2 = nibabel.Nifti2Header.may_contain_header(start)
    image_class = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
    return image_class.from_file_map(image_class.make_file_map({"image": str(path)}))


def _build_header(image: Picture) -> Any:
    """Return the header for an image from another format."""
    lengths = dict(zip(image.axes, image.shape, strict=True))
    rank = max(AXIS_ORDER.find(axis) for axis in image.axes) + 1
    shape = [lengths.get(axis, 1) for axis in AXIS_ORDER[:rank]]
    scaled_voxel = {axis: step * 1000**image.metric for axis, step in image.voxel.items()}
    steps = [scaled_voxel.get(axis, scaled_voxel.get("X", 1)) for axis in "XYZ"]
    affine = np.diag([*steps, 1]) if image.affine is None else image.affine
    image_class = nibabel.Nifti1Image if max(shape) <= MAX_NIFTI1_LENGTH else nibabel.Nifti2Image
    header = image_class(np.broadcast_to(np.uint8(0), shape), affine).header
    header.set_xyzt_units("mm" if image.metric else None, "sec" if image.interval else None)
    header["pixdim"][4] = image.interval or 1
    return header
