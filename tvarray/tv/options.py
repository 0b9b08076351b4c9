"""The validated arguments of TV denoising, and the `Problem` that they define."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tvarray.backend import (
    Array,
    Backend,
    Problem,
    convert_like,
    get_dtype_and_device,
    get_namespace,
)
from tvarray.inputs import (
    ParameterMap,
    ParameterMaps,
    ValidatedInput,
    select_real_dtype,
    validate_integer,
    validate_map,
    validate_number,
    validate_option,
)
from tvarray.tv.scaling import Scaling, is_safe_magnitude

DEFAULT_TOL, DEFAULT_MAX_ITER = 0.02, 100_000
#: In the solver's units, any larger weight gives the same constant image and could overflow.
MAX_WEIGHT = 1e17


@dataclass(frozen=True)
class TVOptions:
    """All TV parameters except the weight. `spacing` has one step per axis of the packed grid."""

    spacing: tuple[float, ...]
    isotropic: bool = True
    bounds: tuple[float, float] | None = None
    tol: float | None = DEFAULT_TOL
    max_iter: int = DEFAULT_MAX_ITER

    @classmethod
    def from_arguments(
        cls,
        validated: ValidatedInput,
        norm: str,
        bounds: Any = None,
        tol: Any = None,
        max_iter: Any = 0,
    ) -> Self:
        validate_option(norm, "norm", ("isotropic", "anisotropic"))
        return cls(
            spacing=validated.layout.spacing,
            isotropic=norm == "isotropic",
            bounds=None if bounds is None else _validate_bounds(bounds, validated),
            tol=None if tol is None else validate_number(tol, "tol"),
            max_iter=validate_integer(max_iter, "max_iter", minimum=0),
        )

    @property
    def min_spacing(self) -> float:
        """The smallest grid step, which is the solver's unit of length."""
        return min(self.spacing)

    def choose_scaling(
        self, backend: Backend, image: Array, weight: ParameterMap | None, extremes: Array = None
    ) -> Scaling:
        """Return the scaling for a packed `image`. Pass its `extremes` if they are known."""
        if extremes is None:
            if isinstance(weight, float) and is_safe_magnitude(weight / self.min_spacing):
                return Scaling()  # Only norms of the order of the weight must be accurate.
            extremes = backend.extremes(image)
        xp, low, high = get_namespace(extremes), extremes[0, :], extremes[1, :]
        if self.bounds is not None:  # The bounds may lie outside the image's range.
            low = xp.where(low > self.bounds[1], self.bounds[1], low)
            high = xp.where(high < self.bounds[0], self.bounds[0], high)
        return Scaling.from_range(low, high)

    def build_problem(self, image: Array, weight: ParameterMap, scaling: Scaling) -> Problem:
        """Return the problem for an `image` to which `scaling` is already applied."""
        xp, scalar_shape = get_namespace(image), (1,) * image.ndim
        like, bounds = get_dtype_and_device(image), None
        with np.errstate(over="ignore"):
            if isinstance(weight, float) and scaling.scale is None:
                weight = xp.full(scalar_shape, min(weight / self.min_spacing, MAX_WEIGHT), **like)
            else:
                weight = np.full(scalar_shape, weight) if isinstance(weight, float) else weight
                weight = self.scale_dual(weight, image, scaling)
                weight = xp.where(weight > MAX_WEIGHT, MAX_WEIGHT, weight)
            if self.bounds is not None:
                lower, upper = (xp.full(image.shape[:1], bound, **like) for bound in self.bounds)
                bounds = scaling.forward(lower), scaling.forward(upper)
        spacing = tuple(step / self.min_spacing for step in self.spacing)
        return Problem(image, weight, spacing, self.isotropic, bounds)

    def scale_dual(self, values: Array, image: Array, scaling: Scaling) -> Array:
        """Convert a dual or a weight, which has units of intensity × length, to solver units."""
        values = convert_like(values, image)
        if scaling.scale is None and self.min_spacing == 1:
            return values
        return values / (scaling.broadcast_scale(image) * self.min_spacing)

    def unscale_result(self, result: Array, scaling: Scaling) -> Array:
        """Convert `result` to the user's units, and clip any rounding error beyond `bounds`."""
        result = scaling.inverse(result)
        if self.bounds is None or scaling.scale is None:
            return result
        return get_namespace(result).clip(result, *self.bounds)


def validate_weight(weight: Any, validated: ValidatedInput) -> ParameterMaps:
    rule = "must not vary across coupled channels (axes= can make them a batch)"
    channel_axes = validated.layout.channel_axes
    return ParameterMaps(weight=validate_map(weight, "weight", validated, channel_axes, rule))


def _validate_bounds(bounds: Any, validated: ValidatedInput) -> tuple[float, float]:
    if validated.layout.is_complex:
        raise ValueError(f"bounds must be None for a complex image, got {bounds!r}.")
    expected = "bounds must be (lower, upper), two numbers or None with lower <= upper"
    pair = tuple(bounds) if np.iterable(bounds) else ()
    if len(pair) != 2 or not all(
        b is None or isinstance(b, numbers.Real) or getattr(b, "shape", None) == () for b in pair
    ):
        raise TypeError(f"{expected}, got {bounds!r}.")
    prototype = validated.prototype
    max_value = float(get_namespace(prototype).finfo(select_real_dtype(prototype)).max)
    lower = max(-math.inf if pair[0] is None else float(pair[0]), -max_value)
    upper = min(math.inf if pair[1] is None else float(pair[1]), max_value)
    if not lower <= upper:
        raise ValueError(f"{expected}, got {bounds!r}.")
    return lower, upper
