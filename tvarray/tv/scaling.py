"""An affine change of units that keeps a solver's squares and differences representable."""

import math
from typing import NamedTuple, Self

import numpy as np

from tvarray.backend import Array, convert_per_item, get_namespace, reshape_per_item, to_host

#: Magnitudes between this and its reciprocal can be squared and summed in float32 without scaling.
MAX_SAFE_MAGNITUDE = 1e8


def is_safe_magnitude(magnitude: float | Array) -> bool | Array:
    return (magnitude >= 1 / MAX_SAFE_MAGNITUDE) & (magnitude <= MAX_SAFE_MAGNITUDE)


class Scaling(NamedTuple):
    """The solver works on ``(image − centre) / scale``.

    Both have shape (items,), on the host or the image's device. Both are None for the identity.
    """

    centre: Array = None
    scale: Array = None

    @classmethod
    def from_range(cls, low: Array, high: Array) -> Self:
        """Return a scaling with no rounding error, for items with values from `low` to `high`."""
        xp = get_namespace(low)
        # Subtraction is exact between numbers within a factor of two (Sterbenz's lemma).
        centre = xp.where(high / 2 <= low, low, xp.where(low / 2 >= high, high, 0.0))
        radius = xp.maximum(high - centre, centre - low)
        smallest_normal = float(xp.finfo(low.dtype).smallest_normal)
        exponent = xp.floor(xp.log2(xp.where(radius < smallest_normal, 1.0, radius)) - 0.5)
        scale = xp.where(is_safe_magnitude(radius), 1.0, 2.0**exponent)
        return cls() if xp is np and (scale == 1).all() and not centre.any() else cls(centre, scale)

    @classmethod
    def from_moments(cls, image: Array) -> Self:
        """Return the scaling that gives each item of a packed image mean 0 and variance 1."""
        centre = get_namespace(image).mean(image, axis=tuple(range(1, image.ndim)))
        std = compute_item_rms(subtract_channel_means(image))
        return cls(to_host(centre).astype(float), np.where(std > 0, std, 1))

    def forward(self, values: Array) -> Array:
        """Convert `values`, whose first axis is the items, to the solver's units."""
        if self.scale is None:
            return values
        return (values - convert_per_item(self.centre, values)) / self.broadcast_scale(values)

    def inverse(self, values: Array) -> Array:
        if self.scale is None:
            return values
        return values * self.broadcast_scale(values) + convert_per_item(self.centre, values)

    def broadcast_scale(self, values: Array) -> float | Array:
        """Return the scale in a shape that broadcasts against `values`."""
        return 1.0 if self.scale is None else convert_per_item(self.scale, values)

    def compute_offset_norm(self, shape: tuple[int, ...]) -> float | Array:
        """Return the norm of the constant image `centre` for each item, in the solver's units."""
        if self.scale is None:
            return 0.0
        return abs(self.centre / self.scale) * math.sqrt(math.prod(shape[1:]))


def subtract_channel_means(image: Array) -> Array:
    return image - get_namespace(image).mean(image, axis=tuple(range(2, image.ndim)), keepdims=True)


def compute_item_rms(image: Array) -> np.ndarray:
    """Return the RMS of each item, without overflow or underflow in the squares."""
    xp, axes = get_namespace(image), tuple(range(1, image.ndim))
    peak = xp.max(xp.abs(image), axis=axes)
    normalised = image / reshape_per_item(xp.where(peak > 0, peak, 1.0), image)
    return to_host(peak * xp.sqrt(xp.mean(normalised**2, axis=axes))).astype(float)
