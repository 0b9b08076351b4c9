"""The `Picture` class: pixel values with their file's metadata."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from tvarray.io.acquisition import Acquisition
from tvarray.io.axes import SPATIAL_LETTERS
from tvarray.io.axis_overrides import apply_overrides
from tvarray.io.encoding import Encoding
from tvarray.io.validation import require_free_memory
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.lazy_array import LazyArray


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """The pixels of an image file, with their axes and calibration.

    ``np.asarray(picture)`` gives the real values of all samples. `data` excludes alpha, and
    masks missing pixels. Pass it to `denoise`, with `roles` as the keyword arguments.

    Parameters
    ----------
    values : numpy.ndarray
        The values as the file stores them.
    axes : str
        A letter for each axis: ``ZYX`` for space, ``T`` for time, ``C`` for fluorescence channels
        and ``S`` for the samples of a pixel. Any other letter is a batch, and ``?`` is unknown.
    colour : bool
        Whether the samples along ``S`` are colours, which are denoised jointly.
    alpha : tuple of int
        The indices of the samples that are not image data. They are copied unchanged.
    voxel : dict
        The step of each spatial axis that is calibrated.
    metric : bool
        Whether `voxel` is in metres. If not, only its ratios are known.
    affine : numpy.ndarray or None
        The 4×4 matrix from the indices (x, y, z) to millimetres right, anterior and superior.
    interval : float or None
        The seconds between frames.
    channels : tuple of str
        The names along ``C``, if the file has them.
    optics : tuple of dict
        For each channel, those arguments of `psf` that the file gives. Its `kind` may be one that
        `psf` rejects, such as "bright-field".
    scale : tuple of float
        The slope and the intercept from stored values to real ones.
    history : dict or None
        The provenance record, if tvarray wrote the image.
    dropped : tuple of str
        Descriptions of the file's metadata that is not written to outputs.

    Other Parameters
    ----------------
    bits : int or None
        The bit depth, if it is less than that of the dtype.
    inverted : bool
        Whether the lowest value is shown as white.
    premultiplied : bool
        Whether the colours are multiplied by alpha.
    profile : bytes or None
        The ICC colour profile.
    exif : bytes or None
        The EXIF block, with the orientation.
    native : dict
        Format-specific metadata, keyed by format. Only that format writes it back.
    native_names : tuple of str
        Descriptions of `native`, which move to `dropped` on conversion to another format.
    files : tuple of path
        The files of a multi-file dataset.
    read_bytes : int
        For lazy `values`, the bytes that reading a region allocates in addition to the region.
    in_blocks : bool
        Whether the file is chunked, so that the cost of reading a region is proportional to it.
    nodata : tuple of float
        The stored values that the file declares to mean a missing pixel.
    mask : array of bool or None
        The file's own mask, which broadcasts to `values`. True marks a missing pixel.
    path : path or None
        The absolute path that was read, with its links unresolved.
    linked_paths : tuple of path
        Any other paths that are read for `values`, such as the data file of a detached header.
    acquisition : Acquisition or None
        The channel colours and time stamps of a microscope file, which OME-TIFF stores.

    Examples
    --------
    >>> import numpy as np, tempfile, tvarray as tva
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     image = tva.write(f"{directory}/a.tif", np.ones((5, 8, 9), "uint8"), axes="TYX")
    >>> image.geometry, image.time_axis
    ({'axes': (1, 2), 'channel_axis': None}, 0)
    """

    values: Any
    axes: str
    colour: bool = False
    alpha: tuple[int, ...] = ()
    voxel: dict[str, float] = field(default_factory=dict)
    metric: bool = False
    affine: np.ndarray | None = None
    interval: float | None = None
    channels: tuple[str, ...] = ()
    optics: tuple[dict[str, Any], ...] = ()
    scale: tuple[float, float] = (1.0, 0.0)
    history: dict[str, Any] | None = None
    dropped: tuple[str, ...] = ()
    bits: int | None = None
    inverted: bool = False
    premultiplied: bool = False
    profile: bytes | None = None
    exif: bytes | None = None
    native: dict[str, Any] = field(default_factory=dict)
    native_names: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    read_bytes: int = 0
    in_blocks: bool = False
    nodata: tuple[float, ...] = ()
    mask: Any = None
    path: Path | None = None
    linked_paths: tuple[Path, ...] = ()
    acquisition: Acquisition | None = None

    @classmethod
    def from_raster(cls, values: Any, **fields: Any) -> Self:
        """Wrap a grey or RGB array of axes YX or YXS. With 2 or 4 samples, the last is alpha."""
        sample_count = values.shape[2] if values.ndim == 3 else 1
        alpha = () if sample_count % 2 else (sample_count - 1,)
        return cls(values, "YXS"[: values.ndim], sample_count > 2, alpha, **fields)

    @property
    def data(self) -> Any:
        """The real values, without alpha. It is a masked array if any pixel is missing."""
        if isinstance(self.values, LazyArray):  # A lazy array cannot be masked.
            return self.data_with_nan
        return self._remove_alpha(self._mask_missing_pixels())

    @property
    def data_with_nan(self) -> Any:
        """`data` as a plain or lazy array, with NaN at missing pixels."""
        return self._remove_alpha(self.with_nan().apply_scale().values)

    @property
    def encoding(self) -> Encoding:
        """The conversion between `values` and real values."""
        return Encoding(self.values.dtype, self.scale, self.value_range, self.nodata)

    @property
    def geometry(self) -> dict[str, Any]:
        """The `axes` and `channel_axis` arguments for denoising `data`."""
        axes = tuple(self.axes.index(letter) for letter in self.spatial_axes)
        return {"axes": axes, "channel_axis": self.axes.index("S") if self.colour else None}

    @property
    def roles(self) -> dict[str, Any]:
        """The `geometry`, the `spacing` and the `time_axis`, as arguments of `denoise`."""
        return self.geometry | {"spacing": self.spacing, "time_axis": self.time_axis}

    @property
    def time_axis(self) -> int | None:
        """The `time_axis` argument of `denoise` and `estimate_noise`."""
        return self.axes.index("T") if "T" in self.axes else None

    @property
    def spacing(self) -> tuple[float, ...]:
        """The spatial steps relative to the smallest, or all 1 if any step is unknown."""
        steps = [self.voxel.get(letter, 0.0) for letter in self.spatial_axes]
        if not all(0 < step < math.inf for step in steps):
            return (1.0,) * len(steps)
        return tuple(step / min(steps) for step in steps)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def spatial_axes(self) -> str:
        return "".join(letter for letter in self.axes if letter in SPATIAL_LETTERS)

    @property
    def sample_count(self) -> int:
        """The number of samples per pixel, including alpha."""
        return self.shape[self.axes.index("S")] if "S" in self.axes else 1

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.values.dtype.itemsize)

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The range of the stored values, or None for floating point."""
        dtype = self.values.dtype
        if self.bits or dtype.kind == "b":
            return 0, 2 ** (self.bits or 1) - 1
        return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else None

    def with_overrides(self, axes: str | None, spacing: tuple[float, ...] | None) -> "Picture":
        """Override `axes` and `spacing`, and check that no axis remains unknown."""
        return apply_overrides(self, axes, spacing)

    def load_values(self, path: Path) -> Self:
        """Return a copy whose values are in memory."""
        if not isinstance(self.values, LazyArray):
            return self
        require_free_memory(path, self.shape, self.nbytes)
        mask = self.mask.read_all() if isinstance(self.mask, LazyArray) else self.mask
        return replace(self, values=self.values.read_all(), mask=mask, read_bytes=0)

    def drop_values(self) -> Self:
        """Return a copy with placeholder values, to validate a write without reading pixels."""
        return replace(self, values=lazy.make_placeholder(self.shape, self.values.dtype))

    def with_data(self, data: Any) -> Self:
        """Return a copy with new `data`, rounded and clipped to the stored dtype.

        NaN marks a missing pixel, which keeps its stored value. No other float is rounded to a
        value of `nodata`.
        """
        encode = partial(self.encoding.encode_region, data, self._remove_alpha(self.values))
        is_lazy = isinstance(data, LazyArray) or isinstance(self.values, LazyArray)
        values = LazyArray(data.shape, self.values.dtype, encode) if is_lazy else encode(...)
        if self.alpha:
            axis = self.axes.index("S")
            merge = partial(_merge_alpha, axis, self.alpha)
            values = lazy.map_values(merge, values, self.values, along=axis)
        return replace(self, values=values)

    def to_float(self, dtype: Any = None) -> Self:
        """Return a copy with the real values as floats, by default of a lossless dtype."""
        dtype = dtype or np.result_type(self.values.dtype, np.float32)
        values, encoding = self.values, self.encoding
        if values.dtype != dtype or self.scale != (1, 0):
            values = lazy.map_values(partial(encoding.convert_to_float, dtype), values)
        nodata = encoding.to_float(dtype).nodata
        return replace(self, values=values, scale=(1.0, 0.0), bits=None, nodata=nodata)

    def with_nan(self) -> Self:
        """Return a copy in which NaN marks missing pixels, instead of `nodata` and `mask`."""
        if self.mask is None and not self.nodata:
            return self
        if not self._may_have_missing_pixels():
            return replace(self, nodata=(), mask=None)
        values = self._map_with_mask(self.encoding.decode_with_nan)
        return replace(self, values=values, scale=(1.0, 0.0), bits=None, nodata=(), mask=None)

    def apply_scale(self) -> Self:
        """Apply `scale` to the values, for a format that has no slope and intercept."""
        return self if self.scale == (1, 0) else self.to_float()

    def reorder_axes(self, order: str) -> Self:
        """Transpose the axes to `order`, in which * matches all unlisted letters."""
        sort_keys = [order.find(letter if letter in order else "*") for letter in self.axes]
        permutation = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
        axes = "".join(self.axes[axis] for axis in permutation)
        values, mask = lazy.transpose_axes(self.values, permutation), self.mask
        if mask is not None and values is not self.values:
            mask = lazy.transpose_axes(lazy.broadcast_like(mask, self.values), permutation)
        return replace(self, values=values, axes=axes, mask=mask)

    def with_dropped(self, *names: str) -> Self:
        """Return the image with `names` added to `dropped`."""
        dropped = tuple(dict.fromkeys((*self.dropped, *names)))
        return self if dropped == self.dropped else replace(self, dropped=dropped)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = replace(self, values=lazy.load_array(self.values))._mask_missing_pixels()
        return np.array(values, dtype, copy=copy, subok=True)

    def __str__(self) -> str:
        parts = [f"{self.axes} {'×'.join(map(str, self.shape))} {self.values.dtype.name}"]
        parts += ["colour"] * self.colour + ["alpha"] * bool(self.alpha)
        if set(self.spacing) - {1}:
            parts.append("spacing " + ":".join(f"{step:.3g}" for step in self.spacing))
        return ", ".join(parts)

    def __repr__(self) -> str:
        return f"<Picture {self}>"

    def _remove_alpha(self, values: Any) -> Any:
        if not self.alpha:
            return values
        axis = self.axes.index("S")
        indices = np.delete(range(self.shape[axis]), self.alpha)
        return lazy.map_values(partial(np.take, indices=indices, axis=axis), values, along=axis)

    def _map_with_mask(self, function: Any) -> Any:
        masks = [] if self.mask is None else [lazy.broadcast_like(self.mask, self.values)]
        return lazy.map_values(function, self.values, *masks)

    def _may_have_missing_pixels(self) -> bool:
        if self.mask is None and not self.encoding.fill_values:
            return False
        is_missing = self._map_with_mask(self.encoding.find_missing)
        return isinstance(is_missing, LazyArray) or bool(is_missing.any())

    def _mask_missing_pixels(self) -> Any:
        """Return the real values, as a masked array if any pixel is missing."""
        scaled = self.apply_scale()
        if not self._may_have_missing_pixels():
            return scaled.values
        is_missing = lazy.load_array(self._map_with_mask(self.encoding.find_missing))
        fill_value = next(iter(scaled.encoding.fill_values), None)
        return np.ma.MaskedArray(scaled.values, is_missing, fill_value=fill_value)


def _merge_alpha(axis: int, alpha: Any, colours: np.ndarray, original: np.ndarray) -> np.ndarray:
    values = np.array(original)
    values[(slice(None),) * axis + (np.delete(range(values.shape[axis]), alpha),)] = colours
    return values
