"""The paper's model: one weight for each patch."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from tvarray.arrays import take_indices
from tvarray.backend import Array, Backend, convert_like, get_namespace
from tvarray.inputs import PackedSize
from tvarray.models.base import require_shape
from tvarray.models.denoiser import RelativeSpacing
from tvarray.models.weights.base import WeightModel
from tvarray.models.weights.features import append_ones
from tvarray.tv.weight import compute_unit_weight

#: The noise sigma that the paper's parameters assume.
REFERENCE_SIGMA = 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchWeights(WeightModel):
    """The weight ``zᵀ matrix z`` for each square patch, at a noise sigma of 0.05.

    ``z`` is the patch's pixels followed by 1. For the constant kind, ``z = [1]``.
    """

    matrix: np.ndarray = field(repr=False)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], **metadata: Any) -> Self:
        require_shape("matrix", arrays["matrix"], None, None)
        side = math.isqrt(len(arrays["matrix"]) - 1)
        require_shape("matrix", arrays["matrix"], side**2 + 1, side**2 + 1)
        return cls(matrix=arrays["matrix"].astype(np.float64), **metadata)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"matrix": self.matrix}

    @property
    def side(self) -> int:
        """The side length of a patch, or 0 for the constant kind."""
        return math.isqrt(len(self.matrix) - 1)

    @property
    def is_symmetric(self) -> bool:
        return self.side == 0

    def check_layout(self, channel_count: int, spacing: RelativeSpacing) -> None:
        if self.side and (len(spacing) > 2 or math.isinf(spacing[0])):
            raise ValueError(
                f"A quadratic model requires two spatial axes, got {len(spacing)}. Select two "
                "with axes= to denoise plane by plane, or use a local model."
            )

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        if self.side:
            raise ValueError("A quadratic model does not support tiling. Use a local model.")
        return [0] * len(spacing)

    def estimate_weight_bytes(self, size: PackedSize) -> int:
        return 5 * size.nbytes

    def rescale_weight(self, factor: float, constant: float) -> Self:
        """Return `factor` times this model, plus `constant` times the unit weight."""
        matrix = factor * self.matrix
        matrix[-1, -1] += REFERENCE_SIGMA * constant
        return replace(self, matrix=matrix)

    def predict_weight(self, backend: Backend, image: Array, spacing: RelativeSpacing) -> Array:
        xp, (item_count, channel_count, *grid) = get_namespace(image), image.shape
        side, unit = self.side, compute_unit_weight(channel_count, spacing) / REFERENCE_SIGMA
        if side == 0:
            return convert_like(np.full((1,) * image.ndim, unit * self.matrix[0, 0]), image)
        height, width = (1, *grid)[-2:]
        planes = xp.reshape(image, (item_count, channel_count, height, width))
        for axis, length in ((2, height), (3, width)):
            reflected = np.pad(np.arange(length), (0, -length % side), mode="reflect")
            planes = take_indices(planes, reflected, axis)
        row_count, column_count = planes.shape[2] // side, planes.shape[3] // side
        patch_grid = (item_count, channel_count, row_count, column_count)
        patches = xp.reshape(planes, (*patch_grid[:3], side, column_count, side))
        patches = xp.moveaxis(patches, 3, 4)
        features = append_ones(xp.reshape(patches, (-1, side**2)) * REFERENCE_SIGMA)
        weights = xp.vecdot(features @ convert_like(self.matrix, image), features)
        weights = xp.mean(xp.reshape(weights, patch_grid), axis=1)
        weights = unit * xp.clip(weights, 0.0, None)
        weights = xp.repeat(xp.repeat(weights, side, axis=1), side, axis=2)
        return xp.reshape(weights[:, :height, :width], (item_count, 1, *grid))
