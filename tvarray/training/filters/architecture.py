"""The hyperparameters of the filter network, their defaults and their validation."""

import math
from typing import Any, NamedTuple

import numpy as np

from tvarray.inputs import validate_integer, validate_option
from tvarray.models.filters.model import FilterModel
from tvarray.models.filters.space_to_depth import PLANE_COUNTS, STRIDES, CellLayout

#: For each kind: the default number of filters per pixel and channel, and their side.
KIND_DEFAULTS = {"tied": (9, 6), "untied": (9, 6), "gated": (8, 5)}


class Architecture(NamedTuple):
    """The arguments of `train_filters` that define a network. They are keys of `Model.info`."""

    kind: str
    layers: int
    filters: int
    channels: int
    size: int
    stride: int
    planes: int
    gates: int

    @classmethod
    def from_arguments(cls, rank: int, requested: dict[str, Any]) -> "Architecture":
        """Validate the `requested` fields, and fill in the defaults for `rank` grid axes."""
        kind, channels = requested.get("kind", "gated"), requested["channels"]
        stride = requested.get("stride", 1 if rank == 2 else 2)
        planes = requested.get("planes", 1 if rank == 2 else 4)
        validate_option(kind, "kind", tuple(KIND_DEFAULTS))
        validate_option(stride, "stride", STRIDES)
        validate_option(planes, "planes", PLANE_COUNTS)

        def get_integer(name: str, default: int, minimum: int, maximum: int) -> int:
            return validate_integer(requested.get(name, default), name, minimum, maximum)

        density, side = KIND_DEFAULTS[kind]
        cell_pixels = math.prod(CellLayout(stride, planes).steps)
        filters = get_integer("filters", min(density * channels * cell_pixels, 256), 1, 256)
        size = get_integer("size", stride * max(2, math.ceil(side / stride)), 2 * stride, 16)
        if size % stride:
            raise ValueError(f"size must be a multiple of the stride, {stride}, got {size}.")
        layers = get_integer("layers", 10, 1, 100)
        gates = get_integer("gates", min(8, math.ceil(filters / 2)), 1, 16)
        gates = gates if kind == "gated" else 0
        return cls(kind, layers, filters, channels, size, int(stride), int(planes), gates)

    @classmethod
    def from_model(cls, model: FilterModel, requested: dict[str, Any]) -> "Architecture":
        """Return the architecture of `model`, which must match the `requested` fields."""
        network = model.network
        layers, filters = network.threshold.shape
        stride, planes = network.cells
        size, gates = network.size * stride, network.gate_count
        architecture = cls(model.kind, layers, filters, model.channels, size, stride, planes, gates)
        for name, value in architecture._asdict().items():
            if requested.get(name, value) != value:
                raise ValueError(f"The start model has {name}={value!r}, got {requested[name]!r}.")
        return architecture

    @property
    def cells(self) -> CellLayout:
        return CellLayout(self.stride, self.planes)

    def validate_crop(self, crop: Any, rank: int) -> list[int]:
        """Return the crop shape for the argument `crop`."""
        if crop is None:  # This makes the dual's width a multiple of the SIMD and warp widths.
            crop = 64 - self.stride * (3 - self.size // self.stride % 2)
        sides = list(crop) if np.ndim(crop) else [2 * self.planes, crop, crop][-rank:]
        if len(sides) != rank:
            raise ValueError(f"crop must be a number or one for each of {rank} axes, got {crop!r}.")
        return [validate_integer(side, "crop", 1, 4096) for side in sides]

    def estimate_step_bytes(self, batch_size: int, crop: list[int]) -> float:
        """Return the memory of the float32 activations that a training step keeps."""
        padded_shape = self.cells.get_padded_shape((1, *crop)[-3:], filter_size=1)
        cell_count = math.prod(padded_shape) / math.prod(self.cells.steps)
        state_planes = self.filters + self.channels * self.planes * self.stride**2 + self.gates
        return 4 * batch_size * cell_count * (2 * self.layers + 4) * state_planes
