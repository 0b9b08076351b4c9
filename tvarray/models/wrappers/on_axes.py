"""Application of a model to a subset of the grid axes."""

import math
from dataclasses import dataclass

from tvarray.arrays.axis_order import fold_into_batch
from tvarray.backend import Array, Backend
from tvarray.inputs import PackedSize
from tvarray.models.denoiser import Denoiser, RelativeSpacing
from tvarray.progress import ProgressCallback


@dataclass(frozen=True, eq=False)
class OnAxes(Denoiser):
    """Applies `model` to the grid `axes`, in that order. The other axes become batch axes."""

    model: Denoiser
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.model.name

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        halo = dict(zip(self.axes, self.model.compute_halo((1.0,) * len(self.axes)), strict=True))
        return [halo.get(axis, 0) for axis in range(len(spacing))]

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        shape = size.shape[1], *(size.shape[2 + axis] for axis in self.axes)
        item_count = math.prod(size.shape) // max(1, math.prod(shape))
        return self.model.estimate_peak_bytes(size.with_shape(item_count, *shape)) + size.nbytes

    def predict_noise(
        self,
        backend: Backend,
        image: Array,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None = None,
    ) -> Array:
        batch, unfold = fold_into_batch(image, self.axes)
        return unfold(self.model.predict_noise(backend, batch, (1.0,) * len(self.axes), progress))
