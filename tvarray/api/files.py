"""The public `read` and `write` functions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvarray.backend import to_host
from tvarray.io.axes import infer_axes_from_shape
from tvarray.io.dispatch import list_images, open_image
from tvarray.io.extensions import detect_format
from tvarray.io.history import build_record
from tvarray.io.output import OutputTarget
from tvarray.io.output_dtype import require_finite_result, select_output_dtype
from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import PORTABLE_FIELDS
from tvarray.io.slice_stack import open_stack
from tvarray.storage.atomic import PathLike

#: Types that NumPy converts without losing a mask.
HOST_TYPES = (Picture, Sequence, np.ma.MaskedArray)


def read(path: PathLike, *, series: int | str | None = None) -> Picture:
    """Read an image file, with its axes and calibration.

    Parameters
    ----------
    path : str or path
        A file in any format that the command line reads, or an array in a Zarr or an HDF5 file,
        as in ``scan.h5/exchange/data``. A directory is a stack of slices or a DICOM series.
    series : int or str, optional
        The index or name of the image, in a file that contains several.

    Returns
    -------
    Picture
        ``np.asarray`` of it gives the pixels. Its `data`, `geometry` and `spacing` are the
        arguments for the denoising functions. If the file declares missing pixels, `data` is a
        masked array.

    Raises
    ------
    ValueError
        If the file is damaged, its reader is not installed, or it contains several images and
        `series` selects none. The message then lists them.
    MemoryError
        If its header declares more bytes than are free.
    OSError
        If it cannot be opened.

    Examples
    --------
    >>> import numpy as np, tempfile, tvarray as tva
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = f"{directory}/a.tif"
    ...     _ = tva.write(path, np.ones((5, 8, 9), "uint16"), spacing=(2, 0.5, 0.5))
    ...     image = tva.read(path)
    >>> image
    <Picture ZYX 5×8×9 uint16, spacing 4:1:1>
    >>> tva.denoise_tv(image.data, 10, spacing=image.spacing, **image.geometry).shape
    (5, 8, 9)
    """
    path = Path(path)
    if path.is_dir() and detect_format(path) is None:
        return open_stack(list_images(path), series).load_values(path)
    return open_image(path, series).load_values(path)


def write(
    path: PathLike,
    image: Any,
    *,
    like: Picture | PathLike | None = None,
    axes: str | None = None,
    spacing: Sequence[float] | None = None,
    keep_type: bool | None = None,
    history: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Picture:
    """Write an image atomically, in the format that the extension of `path` selects.

    Parameters
    ----------
    path : str or path
        A file, or an array in a Zarr or an HDF5 file. If `like` is a stack of slices,
        a path with no extension is a directory that receives one file per slice.
    image : array or Picture
        The real values. With `like`, they have the shape of its `data` or of its `values`,
        and masked pixels get the values of `like`.
    like : Picture, str or path, optional
        The source image, or its path. Its axes, calibration, alpha and
        other metadata are copied if the output format supports them. A valid float that would
        be stored as its fill value is moved to the nearest other value.
    axes : str, optional
        A letter of ``TCZYXS`` for each axis. It is needed for an array that could be colour or
        has more than three axes, unless `like` has them.
    spacing : sequence of float, optional
        The step of each spatial axis, in µm.
    keep_type : bool, optional
        Whether to round and clip to the type of `like`. By default that is done where it costs
        under 0.5 dB and under 0.5% of the total signal.
    history : mapping, optional
        JSON-serialisable provenance to store in the metadata.
    overwrite : bool, default False
        Whether to replace an existing image. Other images in the same file are never replaced.

    Returns
    -------
    Picture
        The image as it was written. Its `dropped` lists the metadata that was not stored.

    Raises
    ------
    ValueError
        If the format cannot store the image, or only with a loss of signal; if an unmasked value
        is not finite where `like` is; or if `path` is a link or another name for a file of `like`.
    FileExistsError
        If the image exists and `overwrite` is false.

    Examples
    --------
    Rounding would lose these dim counts, so they are written as floating point:

    >>> import numpy as np, tempfile, tvarray as tva
    >>> counts = np.random.default_rng(0).poisson(0.2, (64, 64)).astype("uint16")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     raw = tva.write(f"{directory}/raw.tif", counts)
    ...     tva.write(f"{directory}/smooth.tif", tva.denoise_tv(counts, 2), like=raw)
    <Picture YX 64×64 float32>
    """
    output = OutputTarget(Path(path), overwrite)
    if isinstance(image, Picture) and like is None:
        template, values = image, None
    else:
        values = np.asanyarray(image) if isinstance(image, HOST_TYPES) else to_host(image)
        if values.dtype.kind not in "biufc" or min(values.shape, default=0) < 1:
            raise ValueError(
                f"image must be an array of numbers, got {values.dtype} {values.shape}."
            )
        if like is None:
            template, values = _wrap_array(values), None
        else:
            template = like if isinstance(like, Picture) else read(like)
    output.inputs.add_image(template)
    is_npy = detect_format(output.path) == "npy"
    image_file = template if is_npy else _apply_overrides(template, axes, spacing)
    if values is not None:
        image_file = _replace_data(image_file, values, keep_type, output)
    if history is not None or values is not None:
        image_file = replace(image_file, history=build_record(history or {}, template.history))
    return output.write_image(image_file)


def _wrap_array(values: np.ndarray) -> Picture:
    """Return `values` as a `Picture` that declares their mask, by its fill value if possible."""
    image = Picture(np.asarray(values), infer_axes_from_shape(values.shape))
    if not (isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)):
        return image
    if np.array_equal(image.values == values.fill_value, values.mask):
        return replace(image, nodata=(values.fill_value.real.item(),))
    return replace(image, mask=values.mask)


def _apply_overrides(
    image_file: Picture, axes: str | None, spacing: Sequence[float] | None
) -> Picture:
    steps = None if spacing is None else tuple(step * 1e-6 for step in spacing)
    updated = image_file.with_overrides(axes and axes.upper(), steps)
    if spacing is not None:
        updated = replace(updated, metric=True, affine=None)
    if updated.axes == image_file.axes and spacing is None:
        return updated
    # The native metadata would contradict the new axes or spacing.
    return replace(updated, native={}, native_names=()).with_dropped(*image_file.native_names)


def _replace_data(
    like: Picture, values: np.ndarray, keep_type: bool | None, output: OutputTarget
) -> Picture:
    if like.alpha and values.shape == like.shape:  # `values` includes alpha.
        result = _replace_data(replace(like, alpha=()), values, keep_type, output)
        return replace(result, alpha=like.alpha)
    if values.shape != (shape := like.drop_values().data.shape):
        raise ValueError(
            f"image must have the shape {shape} of like=, got {values.shape}. For another shape, "
            "pass axes= and spacing= instead."
        )
    require_finite_result(like.data_with_nan, np.ma.filled(values, 0))
    is_masked, values = np.ma.getmask(values), np.asarray(values)
    if values.dtype.kind in "fc" and is_masked.any():
        values = np.where(is_masked, np.nan, values)
    if keep_type:
        return like.with_data(values)
    if keep_type is None and values.dtype.kind == "f" and like.values.dtype.kind != "c":
        return select_output_dtype(like, values, output.can_store)[0]
    return _convert_dtype(like, values.dtype).with_data(values)


def _convert_dtype(like: Picture, dtype: np.dtype) -> Picture:
    """Return `like` with unscaled values of `dtype`, and the fill values that remain valid."""
    if dtype.kind in "fc":
        return like.to_float(dtype)
    with np.errstate(invalid="ignore"):  # Only alpha is kept, which is finite.
        converted = replace(like, values=like.values.astype(dtype), scale=(1.0, 0.0), bits=None)
    nodata = like.apply_scale().nodata
    if all(map(converted.encoding.can_represent, nodata)):
        return replace(converted, nodata=nodata)
    return replace(converted, nodata=()).with_dropped(PORTABLE_FIELDS["nodata"])
