"""Validated options shared by `deconvolve`, `inpaint` and `restore`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tvarray.arrays import take_indices
from tvarray.backend import Array, Backend, convert_like, sum_per_item, to_host
from tvarray.inputs import (
    MemoryEstimator,
    PackedSize,
    ParameterMap,
    ValidatedInput,
    can_allocate,
    validate_integer,
    validate_option,
)
from tvarray.inverse.priors import LearnedPrior
from tvarray.models.denoiser import Denoiser
from tvarray.models.selection import resolve_model
from tvarray.progress import ProgressCallback
from tvarray.tv.memory_store import estimate_solver_bytes
from tvarray.tv.options import TVOptions, validate_weight

#: Copies held of one group (excluding the prior's), and of the batch (input and results).
GROUP_COPY_COUNT, BATCH_COPY_COUNT = 20, 4


@dataclass(frozen=True)
class SolverOptions:
    """`model` is None for a TV prior. `max_iter` is None for the algorithm's default."""

    model: Denoiser | None
    method: str
    tv: TVOptions
    max_iter: int | None
    progress: ProgressCallback | None = None

    @classmethod
    def from_arguments(
        cls,
        validated: ValidatedInput,
        *,
        sigma: Any,
        weight: Any,
        model: Any,
        method: str,
        norm: str,
        bounds: Any,
        tol: float | None,
        max_iter: int | None,
        progress: ProgressCallback | None = None,
    ) -> tuple[Self, ValidatedInput]:
        """Return the options, and `validated` with reordered axes and the `weight` map."""
        if weight is not None and (model is not None or sigma is not None):
            raise ValueError("weight cannot be combined with sigma or model.")
        validate_option(method, "method", ("admm", "fista"))
        is_signal = len(validated.layout.grid_axes) - len(validated.layout.time_axes) < 2
        if model is None and (weight is not None or is_signal):
            model = "tv"
        denoiser, validated = resolve_model(model, validated)
        # A prior is applied many times, so use one model, not a blend. `select_for_noise` is not
        # called: "filters-instrument" is a worse prior than "filters-large" even on such noise.
        denoiser = denoiser.select_primary_model()
        tv = TVOptions.from_arguments(validated, norm, bounds, tol)
        step_count = None if max_iter is None else validate_integer(max_iter, "max_iter", 1)
        options = cls(None if denoiser.is_plain_tv else denoiser, method, tv, step_count, progress)
        if weight is not None:
            validated = validated.with_maps(validate_weight(weight, validated))
        return options, validated

    @property
    def spacing(self) -> tuple[float, ...]:
        """Grid spacing relative to the finest axis."""
        return tuple(h / self.tv.min_spacing for h in self.tv.spacing)

    def build_prior(self, backend: Backend) -> LearnedPrior | None:
        return LearnedPrior(backend, self.model, self.spacing) if self.model else None

    def estimate_peak_bytes(
        self, size: PackedSize, estimate_group: MemoryEstimator | None = None
    ) -> int:
        """`estimate_group` replaces `estimate_group_bytes` for another solver."""
        group = size.with_shape(self._choose_group_size(size), *size.shape[1:])
        group_bytes = (estimate_group or self.estimate_group_bytes)(group)
        return group_bytes + BATCH_COPY_COUNT * size.nbytes

    def _choose_group_size(self, size: PackedSize) -> int:
        """Return the number of items to solve together."""
        item_size = max(1, np.prod(size.shape[1:], dtype=float))
        count = max(1, min(size.shape[0], int(2 * size.backend.batch_pixels // item_size)))
        while count > 1:
            group_bytes = self.estimate_group_bytes(size.with_shape(count, *size.shape[1:]))
            if can_allocate(group_bytes, size.backend):
                break
            count //= 2
        return count

    def group_items(
        self, items: np.ndarray, size: PackedSize, keys: np.ndarray
    ) -> list[np.ndarray]:
        """Group `items` by their rows of `keys`, so that no result depends on the other items."""
        group_size, groups = self._choose_group_size(size), []
        for key in np.unique(keys[items], axis=0):
            members = items[(keys[items] == key).all(axis=1)]
            groups += np.array_split(members, math.ceil(len(members) / group_size))
        return groups

    def estimate_group_bytes(self, group: PackedSize) -> int:
        model_bytes = self.model.estimate_peak_bytes(group) if self.model else 0
        return max(estimate_solver_bytes(group), model_bytes) + GROUP_COPY_COUNT * group.nbytes


class PriorStrength(NamedTuple):
    """A packed TV `weight` or, if that is None, the noise `sigma` of each problem."""

    sigma: np.ndarray
    weight: ParameterMap | None = None

    @classmethod
    def from_weight(cls, weight: ParameterMap, packed: Array) -> Self:
        weight = weight if isinstance(weight, float) else convert_like(weight, packed)
        return cls(np.zeros(packed.shape[0]), weight)

    @property
    def is_zero(self) -> np.ndarray:
        """Per problem, whether the data must be fitted exactly."""
        weight: Any = 0 if self.weight is None else self.weight
        if hasattr(weight, "shape"):
            weight = to_host(sum_per_item(weight))
        return np.asarray((self.sigma == 0) & (weight == 0))

    def select_items(self, items: np.ndarray) -> Self:
        return type(self)(self.sigma[items], select_items(self.weight, items))


def select_items(values: Array, items: np.ndarray) -> Array:
    """Index the item axis of a packed array or map, unless it is broadcast over the items."""
    item_count = getattr(values, "shape", (1,))[0]
    if item_count == 1 or np.array_equal(items, range(item_count)):
        return values
    return take_indices(values, items, 0)
