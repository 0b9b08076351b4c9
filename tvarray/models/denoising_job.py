"""Normalisation and denoising of a validated input, in memory or in tiles."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from tvarray.arrays.missing_values import compute_fill_halo
from tvarray.backend import Array
from tvarray.inputs import (
    Layout,
    MaskedImage,
    MemoryEstimator,
    PackedSize,
    ParameterMaps,
    ValidatedInput,
    is_spatially_varying,
)
from tvarray.inputs.repeats import Repeats, detect_repeats
from tvarray.models.denoiser import Denoiser
from tvarray.models.distinct_denoising import build_repeating_stage, denoise_distinct_slices
from tvarray.models.temporal_mean import build_temporal_mean_stage, restore_temporal_mean
from tvarray.noise.deduplication import (
    detect_tiled_repeats,
    remove_table_repeats,
    remove_tiled_repeats,
)
from tvarray.noise.estimator.estimation import (
    estimate_noise_estimator_bytes,
    estimate_tiled_noise,
    resolve_noise,
)
from tvarray.noise.model import PackedNoise
from tvarray.noise.normaliser import (
    NORMALISER_COPY_COUNT,
    InstrumentNormaliser,
    WhiteNoiseNormaliser,
    estimate_normaliser_bytes,
)
from tvarray.noise.phase import Demodulator
from tvarray.noise.sparse_normaliser import SparseNormaliser, find_sparse_channels
from tvarray.noise.validation import (
    NoiseTables,
    expand_channel_map,
    pack_noise,
    validate_noise,
    validate_noise_tables,
)
from tvarray.progress import ProgressCallback
from tvarray.tiling.tile_shape import align_length
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage


@dataclass(frozen=True)
class DenoisingJob:
    """Runs `model` between a normaliser and its inverse.

    Attributes
    ----------
    noise_tables : the noise parameters other than the input's maps, or None to estimate the noise
    outliers, rician : as for `denoise`
    is_estimated : whether the maps were estimated from this image, so the model may calibrate them
    build_model : if given, repeats are removed, and this returns the model for the new layout
    """

    model: Denoiser
    noise_tables: NoiseTables | None = None
    outliers: bool = False
    rician: bool = False
    is_estimated: bool = False
    build_model: Callable[[Layout], Denoiser] | None = None

    @classmethod
    def from_arguments(
        cls, model: Denoiser, validated: ValidatedInput, sigma: Any, **options: Any
    ) -> tuple[Self, ValidatedInput]:
        """Validate `sigma`. Return the job, and the input with its noise maps."""
        validated = validated.with_maps(validate_noise(sigma, validated))
        tables = None if sigma is None else validate_noise_tables(sigma, validated.layout)
        return cls(model, tables, **options), validated

    @property
    def name(self) -> str:
        return self.model.name

    def get_selected_model_name(self, validated: ValidatedInput) -> str:
        """Return the name of the model that runs on an input that has noise maps."""
        item_count, channel_count, *grid = validated.layout.packed_shape
        prototype = np.zeros((item_count, channel_count, *[1] * len(grid)))
        noise = pack_noise(validated.pack_maps(), prototype, self.noise_tables)
        return self.model.select_for_noise(noise).name

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        peak = self.model.estimate_peak_bytes(size)
        if self.noise_tables is None:
            peak = max(peak, estimate_noise_estimator_bytes(size))
        return max(peak + NORMALISER_COPY_COUNT * size.nbytes, estimate_normaliser_bytes(size))

    def run_in_memory(self, validated: ValidatedInput, progress: ProgressCallback | None) -> Array:
        masked = validated.pack_masked_image()
        if self.build_model is None:
            return self._denoise_image(validated, masked, progress)
        repeats = detect_repeats(masked.values, validated.layout.is_complex)
        if not any(repeats):
            return self._denoise_image(validated, masked, progress)

        def denoise_distinct(distinct: ValidatedInput, removed: Repeats | None) -> Array:
            job = self._adapt_to_distinct(distinct, removed)
            return job._denoise_image(distinct, distinct.pack_masked_image(), progress)

        return masked.restore_missing(denoise_distinct_slices(validated, repeats, denoise_distinct))

    def _adapt_to_distinct(self, distinct: ValidatedInput, removed: Repeats | None) -> Self:
        if removed is None or self.build_model is None:
            return self
        tables = self.noise_tables and remove_table_repeats(self.noise_tables, removed)
        model = self.build_model(distinct.layout)
        return replace(self, model=model, noise_tables=tables, build_model=None)

    def _denoise_image(
        self, validated: ValidatedInput, masked: MaskedImage, progress: ProgressCallback | None
    ) -> Array:
        backend, image = validated.backend, masked.values
        if not (validated.can_read_values or masked.has_missing):
            maps, spacing = validated.pack_maps(), validated.layout.relative_spacing
            if maps.gain is None and not is_spatially_varying(maps.sigma):
                # Unlike InstrumentNormaliser, this reads no values, so it can be traced.
                scaler = WhiteNoiseNormaliser(expand_channel_map(maps.sigma, image))
                predict = partial(self.model.predict_noise, backend, spacing=spacing)
                return scaler.denoise(backend, image, predict)
        normaliser = self.build_normaliser(validated, image)
        normaliser = replace(normaliser, allow_nan=masked.has_missing)
        predict = partial(self.predict_noise, validated, normaliser.noise, progress=progress)
        result = normaliser.denoise(backend, image, predict)
        if self._restores_temporal_mean(validated.layout):
            result = restore_temporal_mean(backend, image, result)
        return masked.restore_missing(result)

    def _restores_temporal_mean(self, layout: Layout) -> bool:
        """`outliers` and `rician` are meant to change the mean."""
        is_time_series = bool(set(layout.time_axes) & set(layout.grid_axes))
        return (
            self.model.restores_temporal_mean
            and is_time_series
            and not (self.outliers or self.rician)
        )

    def build_normaliser(self, validated: ValidatedInput, packed: Array) -> InstrumentNormaliser:
        maps = validated.pack_maps()
        noise = resolve_noise(validated.backend, maps, packed, validated.layout, self.noise_tables)
        return self._create_normaliser(noise, validated).select_region(None, maps)

    def fit_model(
        self, validated: ValidatedInput, noise: PackedNoise, normalised: Array
    ) -> Denoiser:
        """Return the model, fitted to the `normalised` image or to a sample of it."""
        model = self.model.select_for_noise(noise)
        return model.fit(validated.backend, normalised, validated.layout.relative_spacing)

    def predict_noise(
        self,
        validated: ValidatedInput,
        noise: PackedNoise,
        normalised: Array,
        progress: ProgressCallback | None,
    ) -> Array:
        backend, spacing = validated.backend, validated.layout.relative_spacing

        def predict(image: Array) -> Array:
            model = self.fit_model(validated, noise, image)
            return model.predict_noise(backend, image, spacing, progress)

        demodulator = _fit_demodulator(validated, normalised)
        return (
            demodulator.predict_noise(backend, normalised, predict)
            if demodulator
            else predict(normalised)
        )

    def run_in_tiles(
        self, image: TiledImage, progress: ProgressCallback | None
    ) -> tuple[TileStage, MemoryEstimator]:
        """Estimate the noise and fit the model once, on samples, so that all tiles agree."""
        if self.build_model and (repeats := detect_tiled_repeats(image)):
            distinct = remove_tiled_repeats(image, repeats).with_sample()
            job = self._adapt_to_distinct(distinct.validated, repeats)
            stored = distinct.store_stage(*job.run_in_tiles(distinct, progress))
            return build_repeating_stage(stored, repeats), estimate_normaliser_bytes
        validated, sample = image.validated, image.read_sample()
        if sample.maps.sigma is not None:
            noise = pack_noise(sample.maps, sample.image, self.noise_tables)
        else:
            noise = estimate_tiled_noise(image)
        normaliser = self._create_normaliser(noise, validated)
        normaliser = normaliser.select_region(sample.indices, sample.maps)
        forward_halo, inverse_halo = normaliser.compute_halos()
        if sample.has_missing:
            fill_halo = compute_fill_halo(validated.layout.relative_spacing)
            forward_halo = [sum(widths) for widths in zip(forward_halo, fill_halo, strict=True)]
        # Drop the maps, because the normaliser is pickled with every task.
        normaliser = normaliser.select_region(None, ParameterMaps())
        demodulator = None
        if validated.layout.is_complex:
            demodulator = _fit_demodulator(validated, _normalise_tile(normaliser, None, sample))
        if demodulator:
            forward_halo = np.add(forward_halo, demodulator.compute_halo()).tolist()
        normalise = partial(_normalise_tile, normaliser, demodulator)
        sample = replace(sample, image=normalise(sample))
        normalised = replace(image, transform=TileStage(normalise, forward_halo))
        model = self.fit_model(validated, normaliser.noise, sample.image)
        spacing = validated.layout.relative_spacing
        stage = model.build_tile_stage(normalised, sample, spacing, progress)
        halos = zip(forward_halo, stage.halo, inverse_halo, strict=True)
        halo = [align_length(sum(widths)) for widths in halos]
        denoise = partial(_denoise_tile, normaliser, demodulator, stage)
        final = TileStage(denoise, halo), estimate_normaliser_bytes
        if self._restores_temporal_mean(validated.layout):
            return build_temporal_mean_stage(image, *final)
        return final

    def _create_normaliser(
        self, noise: PackedNoise, validated: ValidatedInput
    ) -> InstrumentNormaliser:
        if self.is_estimated or validated.maps.sigma is None:
            noise = self.model.calibrate_noise(noise)
        if validated.layout.is_complex:  # Subtracting a level would change the phase.
            noise = replace(noise, level=noise.level * noise.is_signal_dependent)
        layout = validated.layout
        create: Callable[..., InstrumentNormaliser] = InstrumentNormaliser
        frame_count = math.prod(layout.shape[axis] for axis in layout.time_axes)
        if (is_sparse := find_sparse_channels(noise, frame_count)).any():
            create = partial(SparseNormaliser, is_sparse=is_sparse)
        return create(
            noise,
            layout.packed_shape[2:],
            layout.relative_spacing,
            remove_outliers=self.outliers,
            remove_rician_bias=self.rician,
            allow_nan=validated.can_find_missing,
        )


def _fit_demodulator(validated: ValidatedInput, normalised: Array) -> Demodulator | None:
    if not validated.layout.is_complex:
        return None
    return Demodulator.from_image(validated.backend, normalised, validated.layout.relative_spacing)


def _normalise_tile(
    normaliser: InstrumentNormaliser, demodulator: Demodulator | None, tile: Tile
) -> Array:
    image = normaliser.select_region(tile.indices, tile.maps).forward(tile.backend, tile.image)
    return demodulator.forward(tile.backend, image) if demodulator else image


def _denoise_tile(
    normaliser: InstrumentNormaliser,
    demodulator: Demodulator | None,
    noise_stage: TileStage,
    tile: Tile,
) -> Array:
    def run_stage(image: Array) -> Array:
        return noise_stage.function(replace(tile, image=image))

    predict = (
        partial(demodulator.predict_noise, tile.backend, predict=run_stage)
        if demodulator
        else run_stage
    )
    normaliser = normaliser.select_region(tile.indices, tile.maps)
    return normaliser.denoise(tile.backend, tile.image, predict)
