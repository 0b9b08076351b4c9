"""The validated input from which every public function starts."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from array_api_compat import is_dask_array

from tvarray.arrays.boxes import Box
from tvarray.backend import Array, Backend, choose_backend, get_namespace, to_host, to_namespace_of
from tvarray.inputs.layout import AxisSpec, Layout
from tvarray.inputs.memory import MemoryEstimator, PackedSize, require_memory
from tvarray.inputs.parameter_maps import ParameterMaps
from tvarray.inputs.sentinels import SentinelRule
from tvarray.inputs.validation import as_array, make_invalid_values_error, select_real_dtype
from tvarray.inputs.validity import (
    MaskedImage,
    copy_array_mask,
    merge_masks,
    split_masked_array,
    validate_mask,
)
from tvarray.storage.lazy_array import LazyArray


@dataclass(frozen=True)
class ValidatedInput:
    """The user's `image`, its axis layout, and the backend that processes it.

    Attributes
    ----------
    backend_argument : the user's `backend` argument, which can be sent to a Dask worker
    can_read_values : whether values may be copied from the device. ``jax.jit`` has no values.
    name : the name of the image in error messages
    maps : the validated mask, weight and noise parameters
    masked_array : the user's image if it is a masked array, as the result must then be
    sentinel_rule : how values that stand for missing pixels are found
    """

    image: Array
    layout: Layout
    backend: Backend
    backend_argument: str | Backend | None = None
    can_read_values: bool = True
    name: str = "image"
    maps: ParameterMaps = field(default_factory=ParameterMaps)
    masked_array: Any = None
    sentinel_rule: SentinelRule = field(default_factory=SentinelRule)

    @classmethod
    def from_array(
        cls,
        image: Any,
        axis_spec: AxisSpec,
        backend: str | Backend | None,
        *other_arrays: Any,
        mask: Any = None,
        allow_lazy: bool = False,
        can_read_values: bool = True,
        allow_dlpack: bool = True,
        name: str = "image",
        **layout_options: Any,
    ) -> Self:
        """Validate `image`. With `allow_lazy`, it may be a Dask array or a `LazyArray`.

        `other_arrays` and `allow_dlpack` are passed to `choose_backend`. `mask` is the public
        argument, of which the value False disables the detection of sentinels.
        """
        image, masked_array = split_masked_array(image)
        if not (allow_lazy and _is_lazy(image)):
            image = as_array(image, name)
        elif not all(map(math.isfinite, image.shape)):
            raise ValueError(f"{name} has an unknown shape. Call its compute_chunk_sizes() first.")
        layout = Layout.from_array(image, axis_spec, **layout_options)
        prototype = _get_prototype(image)
        selected = choose_backend(prototype, backend, *other_arrays, allow_dlpack=allow_dlpack)
        rule = SentinelRule(is_enabled=mask is not False)
        is_absent = mask is None or mask is False
        mask = None if is_absent else validate_mask(mask, layout, prototype, _is_lazy(image))
        maps = ParameterMaps(mask=merge_masks(mask, masked_array))
        return cls(
            image, layout, selected, backend, can_read_values, name, maps, masked_array, rule
        )

    @property
    def is_lazy(self) -> bool:
        return _is_lazy(self.image)

    @property
    def can_find_missing(self) -> bool:
        """Whether missing pixels are looked for. Reading a NumPy array synchronises no device."""
        has_mask = self.maps.mask is not None
        return self.can_read_values or has_mask or isinstance(self.prototype, np.ndarray)

    @property
    def prototype(self) -> Array:
        """An in-memory array with the library, dtype and device of the image or of its chunks."""
        return _get_prototype(self.image)

    @property
    def size(self) -> PackedSize:
        bits = get_namespace(self.prototype).finfo(select_real_dtype(self.prototype)).bits
        return PackedSize(self.layout.packed_shape, bits // 8, self.backend)

    def with_long_rows(self) -> Self:
        return replace(self, layout=self.layout.with_long_rows())

    def with_sentinel_rule(self, **changes: Any) -> Self:
        return replace(self, sentinel_rule=self.sentinel_rule._replace(**changes))

    def with_maps(self, maps: ParameterMaps) -> Self:
        return replace(self, maps=self.maps.merge_with(maps))

    def drop_arrays(self) -> Self:
        """Return a copy that is small enough to send with each Dask task. See `with_chunk`."""
        placeholders = self.maps.transform_arrays(lambda _: 0.0)
        return replace(self, image=None, backend=Backend(), maps=placeholders, masked_array=None)

    def with_chunk(self, box: Box, image: Array, *maps: Any, is_only_chunk: bool = False) -> Self:
        """Return the input for the chunk at `box`, given that chunk of the image and of each map.

        Dask runs chunks in parallel, so each gets one thread unless it is the only chunk.
        """
        image, masked_array = split_masked_array(image)
        image, chunk_maps = as_array(image, self.name), self.maps.with_values(maps)
        backend = choose_backend(image, self.backend_argument)
        return replace(
            self,
            image=image,
            layout=self.layout.with_shape(image.shape),
            backend=backend if is_only_chunk else backend.single_threaded(),
            name=f"The image chunk at {box}",
            maps=replace(chunk_maps, mask=merge_masks(chunk_maps.mask, masked_array)),
        )

    def make_result_meta(self) -> Array:
        """Return Dask's `meta` for the result: an empty array of its library and dtype."""
        empty = self.prototype[(slice(0),) * self.prototype.ndim]
        dtype = select_real_dtype(empty)
        return empty.astype(np.result_type(dtype, "c8") if self.layout.is_complex else dtype)

    @contextmanager
    def open_scope(self, estimate_bytes: MemoryEstimator) -> Iterator[None]:
        """Enter the image's device. Raise MemoryError if the estimate exceeds its free memory."""
        with self.backend.scope(self.prototype):
            operation = f"Processing shape {self.layout.shape}"
            remedy = "Split the image into smaller chunks."
            require_memory(estimate_bytes(self.size), self.backend, operation, remedy)
            yield

    def run_packed(
        self, compute: Callable[[Self], Array], estimate_bytes: MemoryEstimator
    ) -> Array:
        """Return the packed result of `compute` in the layout and library of the input."""
        if self.layout.is_empty:
            return self.make_empty_result()
        with self.open_scope(estimate_bytes):
            return self.to_input_namespace(self.layout.unpack_image(compute(self)))

    def make_empty_result(self) -> Array:
        return self.layout.unpack_image(self.layout.pack_image(self.image))

    def pack_stored_image(self) -> Array:
        """Return the packed image on the backend, without reading or masking its values."""
        return self.backend.asarray(self.layout.pack_image(self.backend.asarray(self.image)))

    def pack_masked_image(
        self, find_extremes: Callable[[Array], Array] | None = None
    ) -> MaskedImage:
        """Return the packed image with its missing pixels. Raise if a valid pixel is infinite."""
        stored, layout, mask = self.pack_stored_image(), self.layout, self.maps.mask
        if layout.is_empty or not self.can_find_missing:
            return MaskedImage(stored)
        mask = None if mask is None else layout.pack_map(mask)
        masked = MaskedImage.from_packed(
            self.backend, stored, mask, self.sentinel_rule, layout.is_complex, find_extremes
        )
        if masked.has_infinity:
            xp = get_namespace(stored)
            is_infinite = xp.astype(xp.isinf(masked.values), stored.dtype)
            raise make_invalid_values_error(
                self.name, "infinite", to_host(layout.unpack_image(is_infinite)) != 0
            )
        return masked

    def pack_image(self) -> Array:
        """Return the packed image on the backend, with NaN at its missing pixels."""
        return self.pack_masked_image().values

    def pack_maps(self) -> ParameterMaps:
        """Return the maps other than the mask, packed. Each stays in its own array library."""
        return replace(self.maps, mask=None).transform_arrays(self.layout.pack_map)

    def to_input_namespace(self, result: Array) -> Array:
        return to_namespace_of(result, self.image)

    def copy_array_mask(self, result: Array) -> Array:
        """Make the unpacked `result` a masked array, if the image is one."""
        return result if self.masked_array is None else copy_array_mask(result, self.masked_array)


def _is_lazy(image: Any) -> bool:
    return isinstance(image, LazyArray) or is_dask_array(image)


def _get_prototype(image: Array) -> Array:
    if isinstance(image, LazyArray):
        return np.empty((0,) * image.ndim, image.dtype.newbyteorder("="))
    return split_masked_array(image._meta)[0] if is_dask_array(image) else image
