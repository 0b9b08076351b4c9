"""The local model: a weight for each pixel."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from tvarray.backend import Array, Backend, convert_like
from tvarray.inputs import PackedSize
from tvarray.models.base import require_shape
from tvarray.models.denoiser import RelativeSpacing
from tvarray.models.weights.base import WeightModel
from tvarray.models.weights.features import FEATURE_COUNT, HALO, compute_local_features
from tvarray.tv.memory_store import estimate_solver_bytes
from tvarray.tv.weight import compute_unit_weight


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalWeights(WeightModel):
    """A weight for each pixel: `Backend.ramp_sum` of the local features, times the unit weight.

    It has one branch per training domain, and uses the one nearest to the input's domain.

    Attributes
    ----------
    domains : (branches, 3), from `compute_domain`
    slopes, heights : (branches, ramps, features + 1) and (branches, ramps + 1)
    """

    domains: np.ndarray = field(repr=False)
    slopes: np.ndarray = field(repr=False)
    heights: np.ndarray = field(repr=False)
    is_symmetric = True

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], **metadata: Any) -> Self:
        require_shape("slopes", arrays["slopes"], None, None, FEATURE_COUNT + 1)
        branch_count, ramp_count, _ = arrays["slopes"].shape
        require_shape("heights", arrays["heights"], branch_count, ramp_count + 1)
        require_shape("domains", arrays["domains"], branch_count, 3)
        metadata |= {
            name: arrays[name].astype(np.float32) for name in ("domains", "slopes", "heights")
        }
        return cls(**metadata)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"domains": self.domains, "slopes": self.slopes, "heights": self.heights}

    def rescale_weight(self, factor: float, constant: float) -> Self:
        """Return `factor` times this model, plus `constant` times the unit weight."""
        heights = factor * self.heights
        heights[:, -1] += constant
        return replace(self, heights=heights)

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        return [HALO if math.isfinite(step) else 0 for step in spacing]

    def estimate_weight_bytes(self, size: PackedSize) -> int:
        feature_bytes = 2 * FEATURE_COUNT * size.nbytes // size.shape[1]
        return max(estimate_solver_bytes(size), 2 * size.nbytes + feature_bytes)

    def merge_branches(self, other: Self) -> Self:
        """Append the branches of `other`. For equal domains, this model's take precedence."""
        arrays = {name: np.concatenate([a, other.arrays[name]]) for name, a in self.arrays.items()}
        info = self.info | {"extends": other.info}
        return self.from_arrays(arrays, kind=self.kind, info=info, history=self.history)

    def predict_weight(self, backend: Backend, image: Array, spacing: RelativeSpacing) -> Array:
        channel_count = image.shape[1]
        branch = np.abs(self.domains - compute_domain(channel_count, spacing)).sum(axis=1).argmin()
        heights = self.heights[branch] * compute_unit_weight(channel_count, spacing)
        features = compute_local_features(backend, image, spacing)
        return backend.ramp_sum(
            features, convert_like(self.slopes[branch], image), convert_like(heights, image)
        )


def compute_domain(channel_count: int, spacing: RelativeSpacing) -> np.ndarray:
    """Return (spatial axis count, effective axis count ``Σ h⁻²``, log of the channel count)."""
    ndim = sum(map(math.isfinite, spacing))
    return np.array([ndim, sum(h**-2 for h in spacing), math.log(channel_count)], np.float32)
