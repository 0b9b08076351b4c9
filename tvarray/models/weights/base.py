"""The base class of weight models, and the SURE-based model "tv"."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from tvarray.arrays.missing_values import fill_nan
from tvarray.backend import Backend, Problem, use_backend
from tvarray.backend.arrays import Array, convert_per_item, get_namespace, to_host
from tvarray.inputs import Axes, AxisSpec, PackedSize, Spacing, ValidatedInput
from tvarray.models.base import Model
from tvarray.models.denoiser import RelativeSpacing
from tvarray.models.weights.sure_search import estimate_search_bytes, select_sure_weight
from tvarray.noise.estimator.estimation import estimate_noise_estimator_bytes, resolve_noise
from tvarray.noise.model import broadcast_per_channel
from tvarray.noise.normaliser import NORMALISER_COPY_COUNT, WhiteNoiseNormaliser
from tvarray.noise.validation import validate_noise
from tvarray.progress import ProgressCallback
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage
from tvarray.tv.options import DEFAULT_MAX_ITER, DEFAULT_TOL, TVOptions
from tvarray.tv.prox import compute_prox, estimate_prox_bytes
from tvarray.tv.tiled_dual import RESULT_HALO, TiledDual
from tvarray.tv.tiled_store import solve_in_tiles


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightModel(Model):
    """A model that predicts a weight. Its result is the certified TV solution for that weight.

    Parameters
    ----------
    kind, info, history, source, is_adapted : str, dict or bool
        As for `Model`.

    Examples
    --------
    >>> import tvarray as tva
    >>> isinstance(tva.load_model("local-tv"), tva.WeightModel)
    True
    """

    @abstractmethod
    def predict_weight(self, backend: Backend, image: Array, spacing: RelativeSpacing) -> Array:
        """Return the weight for a packed image with unit noise sigma."""

    @abstractmethod
    def estimate_weight_bytes(self, size: PackedSize) -> int:
        """Return the peak memory of `predict_weight`, excluding the image."""

    def predict(
        self,
        image: Any,
        sigma: Any = None,
        *,
        channel_axis: int | None = None,
        axes: Axes = None,
        spacing: Spacing = None,
        backend: str | Backend | None = None,
    ) -> Array:
        """Return the weight at each pixel, for inspection or for `solve_tv`.

        Parameters
        ----------
        image : array
            The noisy image.
        sigma : float, array or Noise, optional
            As for `denoise`. Estimated by default.
        channel_axis, axes, spacing, backend : optional
            As for `denoise_tv`.

        Returns
        -------
        array
            With the shape of `image`, but length 1 along `channel_axis`.

        Raises
        ------
        ValueError
            If the image has NaN, or axes that the model does not support.

        Notes
        -----
        The weight assumes uniform white noise with the mean sigma over the channels. For such
        noise, `solve_tv` with this weight matches `denoise` with this model. For other noise
        `denoise` is more accurate, because it stabilises the variance first.

        Examples
        --------
        >>> import numpy as np, tvarray as tva
        >>> edge = np.tile(np.repeat([0.0, 100.0], 16), (32, 1))
        >>> weight = tva.load_model("local-tv").predict(edge, sigma=10)
        >>> bool(weight[16, 15] < weight[16, 2])
        True
        """
        validated = ValidatedInput.from_array(image, AxisSpec(channel_axis, axes, spacing), backend)
        self.check_layout(validated.layout.packed_shape[1], validated.layout.relative_spacing)
        validated = validated.with_long_rows() if self.is_symmetric else validated
        validated, layout = validated.with_maps(validate_noise(sigma, validated)), validated.layout

        def estimate_bytes(size: PackedSize) -> int:
            noise_bytes = estimate_noise_estimator_bytes(size) if sigma is None else 0
            return max(self._estimate_prediction_bytes(size), noise_bytes + size.nbytes)

        with validated.open_scope(estimate_bytes):
            masked = validated.pack_masked_image()
            packed = masked.values
            xp, weight = get_namespace(packed), packed[:, :1, ...]
            if not layout.is_empty:
                noise = resolve_noise(validated.backend, validated.pack_maps(), packed, layout)
                if masked.has_missing:
                    level = broadcast_per_channel(noise.level, packed)
                    packed = fill_nan(validated.backend, packed, level, layout.relative_spacing)
                noise_sigma = noise.compute_equivalent_sigma(packed)
                normalised = WhiteNoiseNormaliser(noise_sigma).forward(validated.backend, packed)
                relative = self.predict_weight(
                    validated.backend, normalised, layout.relative_spacing
                )
                scale = noise_sigma * min(layout.spacing)
                weight = xp.broadcast_to(relative, weight.shape) * scale
            return validated.to_input_namespace(layout.with_single_channel().unpack_image(weight))

    def _estimate_prediction_bytes(self, size: PackedSize) -> int:
        return self.estimate_weight_bytes(size) + NORMALISER_COPY_COUNT * size.nbytes

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        return max(self.estimate_weight_bytes(size), estimate_prox_bytes(size) + size.nbytes)

    def predict_noise(
        self,
        backend: Backend,
        image: Array,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None = None,
    ) -> Array:
        image = backend.asarray(image)
        weight = self.predict_weight(backend, image, spacing)
        return image - compute_prox(backend, image, weight, TVOptions(spacing), progress)

    def build_tile_stage(
        self,
        image: TiledImage,
        sample: Tile,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None,
    ) -> TileStage:
        """No finite halo makes TV exact, so solve for the dual first; the stage then reads it."""
        weight = TileStage(partial(_predict_tile_weight, self, spacing), self.compute_halo(spacing))
        sample_problem = _build_tile_problem(weight.function, spacing, sample)
        if sample_problem.mapped:
            weight = image.store_stage(weight, self._estimate_prediction_bytes)
        build_problem = partial(_build_tile_problem, weight.function, spacing)
        dual = solve_in_tiles(
            image, build_problem, sample_problem, DEFAULT_TOL, DEFAULT_MAX_ITER, progress
        )
        return TileStage(partial(_compute_tile_noise, dual, spacing), [RESULT_HALO] * len(spacing))

    def render_parameters(self) -> dict[str, np.ndarray]:
        y, x = np.indices((256, 256))
        disc, stripes = np.hypot(y - 90, x - 90) < 60, np.sin(x * x / 400) * (y > 176)
        pattern = 3 + 5 * disc + 2.5 * stripes + x / 80
        noisy = np.random.default_rng(0).normal(pattern, 1).astype(np.float32)
        weight = self.predict(noisy, 1)
        with use_backend(noisy, None) as backend:
            result = compute_prox(
                backend, noisy[None, None], weight[None, None], TVOptions((1, 1)), None
            )
        return {
            "noisy test pattern": noisy / 13,
            f"weight, from 0 to {weight.max():.2g} sigma": weight / (weight.max() or 1),
            "result": result[0, 0] / 13,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class AutomaticWeight(WeightModel):
    """The model "tv": one weight per item, which minimises Stein's unbiased risk estimate."""

    fitted_weights: np.ndarray | None = field(default=None, repr=False)
    is_symmetric = is_plain_tv = True

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], **metadata: Any) -> Self:
        return cls(**metadata)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {}

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        return [0] * len(spacing)

    def estimate_weight_bytes(self, size: PackedSize) -> int:
        return estimate_search_bytes(size)

    def fit(self, backend: Backend, image: Array, spacing: RelativeSpacing) -> Self:
        weights = select_sure_weight(backend, image, spacing)
        return replace(self, fitted_weights=to_host(weights).ravel())

    def predict_weight(self, backend: Backend, image: Array, spacing: RelativeSpacing) -> Array:
        if self.fitted_weights is None:
            return select_sure_weight(backend, image, spacing)
        return convert_per_item(np.resize(self.fitted_weights, image.shape[0]), image)


def _predict_tile_weight(model: WeightModel, spacing: RelativeSpacing, tile: Tile) -> Array:
    return model.predict_weight(tile.backend, tile.image, spacing)


def _build_tile_problem(
    weight: Callable[[Tile], Array], spacing: RelativeSpacing, tile: Tile
) -> Problem:
    return Problem(tile.image, weight(tile), spacing)


def _compute_tile_noise(dual: TiledDual, spacing: RelativeSpacing, tile: Tile) -> Array:
    return -dual.compute_divergence(tile, spacing)
