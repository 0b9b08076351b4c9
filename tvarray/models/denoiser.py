"""The interface of all models and their wrappers."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Self

from tvarray.backend import Array, Backend
from tvarray.inputs import PackedSize
from tvarray.noise.model import PackedNoise
from tvarray.progress import ProcessLocalCallback, ProgressCallback
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage

#: The step of each grid axis, relative to the finest. A time axis has an infinite step.
RelativeSpacing = tuple[float, ...]


class Denoiser(ABC):
    """Predicts the noise in packed images that have white noise with sigma 1."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The name shown in reports."""

    @property
    def is_symmetric(self) -> bool:
        """Whether the spatial axes are interchangeable, and so may be reordered for speed."""
        return False

    @property
    def is_plain_tv(self) -> bool:
        """Whether this is TV with a scalar weight, for which inverse problems solve exactly."""
        return False

    @property
    def restores_temporal_mean(self) -> bool:
        """Whether `restore_temporal_mean` is applied to the result for a time series."""
        return False

    @abstractmethod
    def predict_noise(
        self,
        backend: Backend,
        image: Array,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None = None,
    ) -> Array:
        """Return the noise in `image`."""

    @abstractmethod
    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        """Return the receptive radius of the result, or of the TV weight, along each axis."""

    @abstractmethod
    def estimate_peak_bytes(self, size: PackedSize) -> int:
        """Return the peak memory of `fit` or `predict_noise`, excluding the image."""

    def check_layout(self, channels: int, spacing: RelativeSpacing) -> None:  # noqa: B027
        """Raise ValueError if the channel count or the axes are unsupported."""

    def calibrate_noise(self, measured: PackedNoise) -> PackedNoise:
        """Return the noise to normalise by when `sigma` is estimated."""
        return measured

    def fit(self, backend: Backend, image: Array, spacing: RelativeSpacing) -> Self:
        """Fit the per-item parameters to `image`, which may be a sample of a larger one."""
        return self

    def select_for_noise(self, noise: PackedNoise) -> Self:
        """Select a model for each item from its noise before normalisation."""
        return self

    def select_primary_model(self) -> Self:
        """Return a denoiser that runs a single model, without blending."""
        return self

    def select_draft_model(self) -> Self:
        """Return a faster denoiser for the early iterations of inverse problems."""
        return self

    def build_tile_stage(
        self,
        image: TiledImage,
        sample: Tile,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None,
    ) -> TileStage:
        """Return the stage that computes `predict_noise` tile by tile."""
        callback = progress and ProcessLocalCallback(progress)
        predict = partial(self._predict_tile, spacing, callback)
        stage = TileStage(predict, self.compute_halo(spacing))
        if image.task_bytes is None:
            return stage
        # Storing the result lets each member of a blend use the tile shape that suits its halo.
        return image.store_stage(
            stage, lambda size: self.estimate_peak_bytes(size) + 3 * size.nbytes
        )

    def _predict_tile(
        self, spacing: RelativeSpacing, progress: ProgressCallback | None, tile: Tile
    ) -> Array:
        return self.predict_noise(tile.backend, tile.image, spacing, progress)
