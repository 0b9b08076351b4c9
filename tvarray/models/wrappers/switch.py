"""Per-item selection between two models, by the type of noise."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tvarray.arrays import merge_groups, take_indices
from tvarray.backend import Array, Backend
from tvarray.inputs import PackedSize
from tvarray.models.denoiser import Denoiser, RelativeSpacing
from tvarray.noise.model import PackedNoise
from tvarray.progress import ProgressCallback


@dataclass(frozen=True, eq=False)
class Switch(Denoiser):
    """Uses `alternative` for the items whose noise satisfies `predicate`, and otherwise `default`.

    Attributes
    ----------
    mask : (items,), the result of `predicate`, set by `select_for_noise`
    """

    default: Denoiser
    alternative: Denoiser
    predicate: Callable[[PackedNoise], np.ndarray]
    mask: np.ndarray = field(default_factory=lambda: np.zeros(1, bool))

    @property
    def name(self) -> str:
        models = (self.alternative if flag else self.default for flag in np.unique(self.mask))
        return " or ".join(model.name for model in models)

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        halos = self.default.compute_halo(spacing), self.alternative.compute_halo(spacing)
        return list(map(max, *halos))

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        peak = max(model.estimate_peak_bytes(size) for model in (self.default, self.alternative))
        return peak + size.nbytes * (size.shape[0] > 1)

    def select_for_noise(self, noise: PackedNoise) -> Self:
        return replace(self, mask=self.predicate(noise))

    def predict_noise(
        self,
        backend: Backend,
        image: Array,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None = None,
    ) -> Array:
        if self.mask.all() or not self.mask.any():
            model = self.alternative if self.mask.all() else self.default
            return model.predict_noise(backend, image, spacing, progress)
        mask = np.resize(self.mask, image.shape[0])  # A SureProbe holds each item twice.
        groups = np.flatnonzero(~mask), np.flatnonzero(mask)
        noises = [
            model.predict_noise(backend, take_indices(image, indices, 0), spacing, progress)
            for model, indices in zip((self.default, self.alternative), groups, strict=True)
        ]
        return merge_groups(noises, groups)
