"""A TV fallback for images whose edges are far higher than those in a network's training data."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np

from tvarray.backend import Array, Backend, get_namespace, sum_per_item, to_host
from tvarray.inputs import PackedSize
from tvarray.models.denoiser import Denoiser, RelativeSpacing
from tvarray.models.wrappers.blend import SAMPLE_PIXELS, Blend
from tvarray.noise.model import PackedNoise
from tvarray.noise.sure import SureProbe
from tvarray.progress import ProgressCallback

#: Gradient magnitude, in units of sigma, at which a network's error approaches sigma.
STEEP_GRADIENT = 100
#: Minimum fraction of pixels with such a gradient for TV to be evaluated.
MIN_STEEP_FRACTION = 0.003


@dataclass(frozen=True, eq=False)
class SteepGuard(Denoiser):
    """Blends `model` with `tv` on steep images. TV's error does not grow with the edge height."""

    model: Denoiser
    tv: Denoiser

    @property
    def name(self) -> str:
        return self.model.name

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        return self.model.compute_halo(spacing)

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        tv_bytes = self.tv.estimate_peak_bytes(size) + size.nbytes
        return max(self.model.estimate_peak_bytes(size), tv_bytes)

    def select_for_noise(self, noise: PackedNoise) -> Self:
        return replace(self, model=self.model.select_for_noise(noise))

    def fit(self, backend: Backend, image: Array, spacing: RelativeSpacing) -> Denoiser:  # type: ignore[override]
        xp, energy = get_namespace(image), backend.gradient_energy(backend.asarray(image), spacing)
        steep_counts = sum_per_item(xp.astype(energy > STEEP_GRADIENT**2, image.dtype))
        is_steep = to_host(steep_counts) > MIN_STEEP_FRACTION * np.prod(image.shape[2:])
        del energy
        model = self.model.fit(backend, image, spacing)
        if not is_steep.any():
            return model
        members = [model, self.tv.fit(backend, image, spacing)]
        probe = SureProbe.from_image(image, SAMPLE_PIXELS)
        noises = [member.predict_noise(backend, probe.images, spacing) for member in members]
        weights = np.where(is_steep[:, None], probe.optimise_blend_weights(noises), [1, 0])
        is_used = weights.sum(axis=0) > 0
        members = list(compress(members, is_used))
        return Blend(members, drafts=members, weights=weights[:, is_used])

    def predict_noise(
        self,
        backend: Backend,
        image: Array,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None = None,
    ) -> Array:
        return self.fit(backend, image, spacing).predict_noise(backend, image, spacing, progress)
