"""Multiscale denoising, for low-frequency noise beyond a network's receptive field."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tvarray.arrays import smooth_gaussian, take_indices
from tvarray.arrays.resampling import average_cells
from tvarray.backend import Array, Backend, convert_per_item, get_namespace, sum_per_item, to_host
from tvarray.inputs import PackedSize
from tvarray.models.denoiser import Denoiser, RelativeSpacing
from tvarray.noise.model import PackedNoise
from tvarray.progress import ProgressCallback
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage

#: Limits of downsampling: the number of levels, and the side length that remains.
MAX_LEVEL, MIN_SIDE_LENGTH = 2, 24
#: A level is used if the energy of its finest detail, relative to that of noise, is below this.
MAX_DETAIL_ENERGY = 1.6
#: A correction from a coarser level is halved where its local RMS is this multiple of sigma.
#: Residual noise is below the threshold; a faint spot, which downsampling would erase, is above.
CORRECTION_THRESHOLD = 0.064
#: Gaussian width of that local RMS, in pixels.
CORRECTION_RMS_WIDTH = 2
#: Gaussian width, in coarse pixels, of the low-pass filter on the correction.
CROSSOVER_WIDTH = 0.8
#: Halo of a coarse result, in coarse pixels.
COARSE_HALO = 16


@dataclass(frozen=True, eq=False)
class Pyramid(Denoiser):
    """Replaces the low frequencies of `model`'s result by its result on the downsampled image.

    Attributes
    ----------
    coarse_model : used instead of `model` on the downsampled images, if given
    level_counts : (items,), the number of 2× downsamplings, set by `fit`
    """

    model: Denoiser
    coarse_model: Denoiser | None = None
    level_counts: np.ndarray = field(default_factory=lambda: np.zeros(1, int))

    @property
    def name(self) -> str:
        return self.model.name

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        coarse_halo = COARSE_HALO * 2**self._last_level if self._last_level else 0
        return [max(halo, coarse_halo) for halo in self.model.compute_halo(spacing)]

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        return self.model.estimate_peak_bytes(size) + size.nbytes * (len(size.shape) == 4)

    def select_for_noise(self, noise: PackedNoise) -> Self:
        coarse_model = self.coarse_model and self.coarse_model.select_for_noise(noise)
        return replace(self, model=self.model.select_for_noise(noise), coarse_model=coarse_model)

    def fit(self, backend: Backend, image: Array, spacing: RelativeSpacing) -> Self:
        model = self.model.fit(backend, image, spacing)
        level_counts = np.zeros(image.shape[0], int)
        # In a stack, the neighbouring planes already suppress low-frequency noise.
        is_2d = len(spacing) == 2 and math.isfinite(spacing[0])
        for level in range(MAX_LEVEL if is_2d else 0):
            if min(image.shape[2:]) < 2 * MIN_SIDE_LENGTH or level > level_counts.max():
                break
            image = _downsample_2x(image)
            detail = image - _upsample_2x(_downsample_2x(image), image.shape)
            # Clip at 3 sigma, because edges are sparse and the denoiser preserves them.
            clipped = get_namespace(image).clip(detail**2, 0, 9)
            energy = to_host(sum_per_item(clipped)) / math.prod(image.shape[1:]) / 0.75
            level_counts += (level_counts == level) & (energy < MAX_DETAIL_ENERGY)
        return replace(self, model=model, level_counts=level_counts)

    def predict_noise(
        self,
        backend: Backend,
        image: Array,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None = None,
        level: int = 0,
    ) -> Array:
        model = self.coarse_model if level and self.coarse_model else self.model
        noise = model.predict_noise(backend, image, spacing, progress)
        if level == self._last_level:
            return noise
        coarse_noise = self.predict_noise(backend, _downsample_2x(image), spacing, level=level + 1)
        has_level = convert_per_item(self.level_counts > level, noise)
        correction = _upsample_2x(has_level * (coarse_noise - _downsample_2x(noise)), noise.shape)
        correction = smooth_gaussian(backend, correction, [2 * CROSSOVER_WIDTH] * 2)
        threshold = CORRECTION_THRESHOLD * 2**level
        energy = smooth_gaussian(backend, (correction / threshold) ** 2, [CORRECTION_RMS_WIDTH] * 2)
        return noise + correction / (1 + get_namespace(noise).clip(energy, 0, 1e9) ** 2)

    def build_tile_stage(
        self,
        image: TiledImage,
        sample: Tile,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None,
    ) -> TileStage:
        build = super().build_tile_stage if self._last_level else self.model.build_tile_stage
        return build(image, sample, spacing, progress)

    @property
    def _last_level(self) -> int:
        return int(self.level_counts.max())


def _downsample_2x(image: Array) -> Array:
    """Return half the sum of each 2×2 block, which preserves the sigma of white noise."""
    return 2 * average_cells(image)


def _upsample_2x(image: Array, shape: tuple[int, ...]) -> Array:
    rows = take_indices(image / 2, np.arange(shape[3]) // 2, 3)
    return take_indices(rows, np.arange(shape[2]) // 2, 2)
