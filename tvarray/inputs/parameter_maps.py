"""Parameters that are split into chunks and tiles together with the image."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from tvarray.backend import Array

#: A number, or an array that broadcasts to the image.
ParameterMap: TypeAlias = float | Array


@dataclass(frozen=True, eq=False, kw_only=True)
class ParameterMaps:
    """The maps of one input, in the user's layout or packed. None marks an absent map.

    Attributes
    ----------
    mask : nonzero at the pixels that the user marked as missing
    weight : the TV weight
    sigma, gain, level, masked, spiky : the `Noise` attributes of the same names
    item_index : each item's row in the noise tables, since a task sees only some of the items
    psf_index : the PSF of each item and channel
    correlation : the noise correlation along each grid axis, or empty
    """

    mask: ParameterMap | None = None
    weight: ParameterMap | None = None
    sigma: ParameterMap | None = None
    gain: ParameterMap | None = None
    level: ParameterMap | None = None
    masked: ParameterMap | None = None
    spiky: ParameterMap | None = None
    item_index: ParameterMap | None = None
    psf_index: ParameterMap | None = None
    correlation: tuple[ParameterMap, ...] = ()

    def to_list(self) -> list[ParameterMap]:
        """Return the maps that are present, in the order of the fields."""
        return [*self._get_single_maps().values(), *self.correlation]

    def with_values(self, values: Iterable[ParameterMap]) -> Self:
        """Replace the maps that are present by `values`, in the order of `to_list`."""
        remaining = iter(values)
        single_maps = {name: next(remaining) for name in self._get_single_maps()}
        return replace(self, **single_maps, correlation=tuple(remaining))

    def transform_arrays(self, function: Callable[[Array], Array]) -> Self:
        """Apply `function` to each map that is not a number."""
        return self.with_values(
            value if isinstance(value, float) else function(value) for value in self.to_list()
        )

    def merge_with(self, other: Self) -> Self:
        """Add the maps that are present in `other`."""
        correlation = other.correlation or self.correlation
        return replace(self, **other._get_single_maps(), correlation=correlation)

    def _get_single_maps(self) -> dict[str, Any]:
        fields = vars(self).items()
        return {
            name: value for name, value in fields if name != "correlation" and value is not None
        }


def is_spatially_varying(packed_map: ParameterMap | None) -> bool:
    return any(length > 1 for length in getattr(packed_map, "shape", ())[2:])
