"""The parameters of the unrolled network."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Self

from tvarray.backend import Array, LayerParams, get_namespace
from tvarray.models.filters.space_to_depth import CellLayout


@dataclass(frozen=True, eq=False)
class Network:
    """The parameters of a network, or their gradients.

    Attributes
    ----------
    analysis, synthesis : (layers, filters, channels, size, size), on the result of `split_cells`
    threshold : (layers, filters), in units of sigma
    spread, gather : (layers, filters, gates) and (layers, gates, filters), or None without gates
    blur : (layers, gates, gates, 3, 3), applied to the activity before each layer, or None
    momentum : one value per layer except the last, or empty
    """

    analysis: Array
    synthesis: Array
    threshold: Array
    spread: Array = None
    gather: Array = None
    blur: Array = None
    momentum: tuple[float, ...] = ()
    cells: CellLayout = field(default_factory=CellLayout)

    @property
    def arrays(self) -> dict[str, Array]:
        fields = ((name, getattr(self, name)) for name in LayerParams._fields if name != "momentum")
        return {name: array for name, array in fields if array is not None}

    def map_arrays(self, function: Callable[[Array], Array]) -> Self:
        return replace(self, **{name: function(array) for name, array in self.arrays.items()})

    def with_arrays(self, arrays: Sequence[Array]) -> Self:
        """Replace the values of `arrays`. If they are the same objects, keep the cached layers."""
        if all(map(operator.is_, arrays, self.arrays.values())):
            return self
        return replace(self, **dict(zip(self.arrays, arrays, strict=True)))

    def with_negated_synthesis(self) -> Self:
        """Negate the synthesis filters of all layers but the last, whose output is the noise."""
        xp, bank = get_namespace(self.synthesis), self.synthesis
        return replace(self, synthesis=xp.concat([-bank[:-1, ...], bank[-1:, ...]]))

    @cached_property
    def layers(self) -> list[LayerParams]:
        """Per-layer parameters, signed so that the synthesis is added to the noisy image."""
        xp = get_namespace(self.analysis)
        fields = map(xp.unstack, self.with_negated_synthesis().arrays.values())
        layers = zip_longest(map(LayerParams, *fields), self.momentum)
        return [params._replace(momentum=beta) for params, beta in layers]

    @property
    def size(self) -> int:
        """The side of a filter, in cells."""
        return int(self.analysis.shape[-1])

    @property
    def colour_count(self) -> int:
        return int(self.analysis.shape[2]) // (self.cells.planes * self.cells.stride**2)

    @property
    def gate_count(self) -> int:
        return 0 if self.gather is None else int(self.gather.shape[1])

    @property
    def halo(self) -> list[int]:
        """The receptive radius along the depth, the height and the width."""
        layer_halo = [self.cells.planes // 2, *[(self.size - 1) * self.cells.stride] * 2]
        return [int(self.analysis.shape[0]) * radius for radius in layer_halo]
