"""The mapping between a user's axes and the packed layout, ``(items, channels, *grid)``."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from tvarray.backend import Array, get_namespace, move_axis, split_first_axis
from tvarray.inputs.validation import select_real_dtype, validate_number

Axes: TypeAlias = int | Sequence[int] | None
Spacing: TypeAlias = float | Sequence[float] | None

#: Shorter rows cost the kernels more than a transposed copy does.
MIN_ROW_LENGTH = 48


class AxisSpec(NamedTuple):
    """The public arguments that describe the axes of an image."""

    channel_axis: int | None = None
    axes: Axes = None
    spacing: Spacing = None
    time_axis: int | None = None


@dataclass(frozen=True)
class Layout:
    """The role of each axis of an image.

    Attributes
    ----------
    shape : the user's shape
    spatial_axes, spatial_steps : the spatial axes in the user's order, and their grid steps
    channel_axes : the axis of coupled channels, if any. Complex data has twice the channels.
    time_axes : the time axis, if any
    batch_axes : the remaining axes
    grid_axes : the axes that backends see: time and then space, without those of length 1
    """

    shape: tuple[int, ...]
    spatial_axes: tuple[int, ...]
    spatial_steps: tuple[float, ...]
    channel_axes: tuple[int, ...]
    time_axes: tuple[int, ...]
    batch_axes: tuple[int, ...]
    grid_axes: tuple[int, ...]
    is_complex: bool

    @classmethod
    def from_array(
        cls, image: Array, axis_spec: AxisSpec, leading_ndim: int = 0, assume_volume: bool = False
    ) -> Self:
        """Validate `axis_spec` for `image`, ignoring its first `leading_ndim` axes.

        Without `assume_volume`, a 3-D shape that could be RGB requires explicit axes.
        """
        shape = tuple(image.shape[leading_ndim:])
        channel_axis, axes, spacing, time_axis = axis_spec
        is_unspecified = channel_axis is None and axes is None and time_axis is None
        if is_unspecified and not assume_volume and find_colour_axis(shape) is not None:
            raise ValueError(
                f"An image of shape {shape} could be colour or a volume. Pass channel_axis="
                f"{find_colour_axis(shape)} for colour, or axes=(0, 1, 2) for a volume."
            )
        channel = (
            () if channel_axis is None else (_check_axis(channel_axis, "channel_axis", shape),)
        )
        time = () if time_axis is None else (_check_axis(time_axis, "time_axis", shape),)
        if axes is None:
            spatial = tuple(axis for axis in range(len(shape)) if axis not in channel + time)
        else:
            spatial = tuple(_check_axis(axis, "axes", shape) for axis in _to_list(axes, 1))
        assigned = spatial + channel + time
        if not spatial or len(set(assigned)) < len(assigned):
            raise ValueError(
                "axes must be one or more distinct axes other than channel_axis and time_axis, got "
                f"axes={axes}, channel_axis={channel_axis} and time_axis={time_axis} for {shape}."
            )
        raw_steps = _to_list(1.0 if spacing is None else spacing, len(spatial))
        if len(raw_steps) != len(spatial):
            raise ValueError(f"spacing must give a step for each of axes {spatial}, got {spacing}.")
        steps = tuple(validate_number(step, "spacing", positive=True) for step in raw_steps)
        batch = tuple(axis for axis in range(len(shape)) if axis not in assigned)
        spatial_grid = tuple(sorted(axis for axis in spatial if shape[axis] != 1)) or spatial[:1]
        grid = tuple(axis for axis in time if shape[axis] != 1) + spatial_grid
        return cls(shape, spatial, steps, channel, time, batch, grid, "complex" in str(image.dtype))

    @property
    def spacing(self) -> tuple[float, ...]:
        """The step of each grid axis. The time step is infinite, so TV does not couple frames."""
        steps = dict(zip(self.spatial_axes, self.spatial_steps, strict=True))
        return tuple(steps.get(axis, math.inf) for axis in self.grid_axes)

    @property
    def relative_spacing(self) -> tuple[float, ...]:
        """`spacing` divided by its smallest step."""
        min_step = min(self.spacing)
        return tuple(step / min_step for step in self.spacing)

    def with_long_rows(self) -> Self:
        """Move the longest axis last if rows are too short to fill the kernels' SIMD vectors."""
        longest_axis = max(self.spatial_axes, key=self.shape.__getitem__)
        if not has_short_rows(self.shape[self.grid_axes[-1]], self.shape[longest_axis]):
            return self
        return replace(self, grid_axes=tuple(sorted(self.grid_axes, key=longest_axis.__eq__)))

    def with_shape(self, shape: tuple[int, ...]) -> Self:
        """Return the layout of a chunk. It keeps every grid axis, even at length 1."""
        return replace(self, shape=shape)

    def with_single_channel(self) -> Self:
        """Return the layout of a real map that is common to all channels."""
        shape = tuple(1 if axis in self.channel_axes else n for axis, n in enumerate(self.shape))
        return replace(self, shape=shape, is_complex=False)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self._get_lengths(self.batch_axes)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        channel_count = math.prod(self._get_lengths(self.channel_axes)) * (1 + self.is_complex)
        return math.prod(self.batch_shape), channel_count, *self._get_lengths(self.grid_axes)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def pack_image(self, array: Array) -> Array:
        """Convert to the packed layout and a real floating dtype, keeping any leading axes."""
        xp, leading = get_namespace(array), array.ndim - len(self.shape)
        item_count, channel_count, *grid = self.packed_shape
        order = (*range(leading), *(leading + axis for axis in self._axis_order))
        shape = (*array.shape[:leading], item_count, channel_count >> self.is_complex, *grid)
        packed = xp.reshape(xp.permute_dims(array, order), shape)
        if self.is_complex:
            packed = xp.concat([xp.real(packed), xp.imag(packed)], axis=leading + 1)
        return xp.astype(packed, select_real_dtype(array), copy=False)

    def unpack_image(self, packed: Array) -> Array:
        """Invert `pack_image`, except for the change of precision."""
        xp, leading = get_namespace(packed), packed.ndim - 2 - len(self.grid_axes)
        if self.is_complex:
            half, prefix = packed.shape[leading + 1] // 2, (slice(None),) * (leading + 1)
            dtype = xp.complex64 if packed.dtype == xp.float32 else xp.complex128
            real, imaginary = packed[*prefix, :half, ...], packed[*prefix, half:, ...]
            packed = xp.astype(real, dtype) + 1j * xp.astype(imaginary, dtype)
        order = self._axis_order
        array = xp.permute_dims(
            xp.reshape(packed, (*packed.shape[:leading], *self._get_lengths(order))),
            (*range(leading), *(leading + order.index(axis) for axis in range(len(order)))),
        )
        if self.channel_axes == (len(order) - 1,) and 1 < array.shape[-1] <= 4:
            # Faster than a strided copy, whose inner loop would cover only the channels.
            return xp.stack(split_first_axis(move_axis(array, -1, 0)), axis=-1)
        # Flattening a permuted array copies it into row-major order.
        return xp.reshape(xp.reshape(array, (-1,)), array.shape)

    def pack_field(self, field: Array) -> Array:
        """Pack a vector field, keeping only the components along the grid axes."""
        if self.spatial_axes != self.grid_axes:
            components = [field[self.spatial_axes.index(axis), ...] for axis in self.grid_axes]
            field = get_namespace(field).stack(components)
        return self.pack_image(field)

    def unpack_field(self, packed: Array) -> Array:
        """Invert `pack_field`, with zero components for the axes of length 1."""
        if self.spatial_axes != self.grid_axes:
            xp = get_namespace(packed)
            components = dict(zip(self.grid_axes, split_first_axis(packed), strict=True))
            zeros = xp.zeros_like(packed[0, ...])
            packed = xp.stack([components.get(axis, zeros) for axis in self.spatial_axes])
        return self.unpack_image(packed)

    def pack_map(self, values: Array) -> Array:
        """Pack a map. It is broadcast over the batch or the grid only if it varies along it."""
        xp, shape = get_namespace(values), list(values.shape)
        for axes in (self.batch_axes, self.grid_axes):
            if any(shape[axis] > 1 for axis in axes):
                for axis in axes:
                    shape[axis] = self.shape[axis]
        item_count = math.prod(shape[axis] for axis in self.batch_axes)
        channel_count = math.prod(shape[axis] for axis in self.channel_axes)
        permuted = xp.permute_dims(xp.broadcast_to(values, tuple(shape)), self._axis_order)
        grid = (shape[axis] for axis in self.grid_axes)
        return xp.reshape(permuted, (item_count, channel_count, *grid))

    @property
    def _axis_order(self) -> tuple[int, ...]:
        squeezed = [
            axis for axis in self.time_axes + self.spatial_axes if axis not in self.grid_axes
        ]
        return *self.batch_axes, *self.channel_axes, *self.grid_axes, *squeezed

    def _get_lengths(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)


def has_short_rows(row_length: int, max_length: int) -> bool:
    """Return whether the kernels are faster with the axis of `max_length` moved last."""
    return row_length < MIN_ROW_LENGTH and max_length >= 4 * row_length


def find_colour_axis(shape: tuple[int, ...]) -> int | None:
    """Return the axis of a 3-D shape that could hold RGB or RGBA, or None."""
    if len(shape) != 3:
        return None
    return -1 if shape[-1] in (3, 4) else 0 if shape[0] == 3 else None


def _to_list(value: Any, repeat_count: int) -> list[Any]:
    return [value] * repeat_count if np.ndim(value) == 0 else list(value)


def _check_axis(axis: Any, name: str, shape: tuple[int, ...]) -> int:
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"{name} must be given as integers, got {axis!r}.")
    if not -len(shape) <= int(axis) < len(shape):
        raise ValueError(f"{name} must name an axis of shape {shape}, got {axis}.")
    return int(axis) % len(shape)
