"""The noise's standard deviation at each pixel, for --sigma-map and --save-sigma-map."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tvarray.backend import Array, get_namespace
from tvarray.cli.pixel_maps import PixelMap
from tvarray.inputs import AxisSpec, Layout, MemoryEstimator, PackedSize, ValidatedInput
from tvarray.io.picture import Picture
from tvarray.noise.local_noise import LocalNoise
from tvarray.noise.model import PackedNoise
from tvarray.noise.normaliser import estimate_normaliser_bytes
from tvarray.noise.validation import NoiseTables, pack_noise, validate_noise, validate_noise_tables
from tvarray.pipeline.execution import ExecutionPlan
from tvarray.progress import ProgressCallback
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.lazy_array import LazyArray
from tvarray.tiling.tile_shape import align_length
from tvarray.tiling.tiled_image import Tile, TiledImage, TileStage

#: Covers the blur with which `LocalNoise` combines a given map with a gain.
HALO = 8


def read_sigma_map(sigma_file: PixelMap, image: Picture) -> Any:
    """Return the argument `sigma` for `image`. It is lazy only if both files are."""
    values = sigma_file.align_values(sigma_file.image.data_with_nan, sigma_file.image.axes, image)
    if values.dtype.kind == "c":
        raise ValueError(f"--sigma-map must be real, got {values.dtype}.")
    if not (isinstance(values, LazyArray) and isinstance(image.values, LazyArray)):
        return lazy.load_array(values)
    import dask.array

    first_slab = next(lazy.split_into_slabs(values.shape))
    chunks, meta = [span.stop for span in first_slab], np.empty((0,) * values.ndim, values.dtype)
    return dask.array.from_array(values, tuple(chunks), name=False, fancy=False, meta=meta)


def plan_sigma_map(
    result: Any, noise: Any, axis_spec: AxisSpec, backend: str | None
) -> ExecutionPlan:
    """Return the plan that evaluates the standard deviation of `noise` at the denoised `result`.

    A missing pixel is evaluated at the noise's mean `level`, so that the map is finite.
    """
    values = lazy.map_values(partial(np.nan_to_num, nan=float(np.mean(noise.level))), result)
    denoised = ValidatedInput.from_array(values, axis_spec, backend, mask=False, allow_lazy=True)
    # Correlations do not change the variance of a pixel.
    white = replace(noise, correlation=0.0, spectrum=None, basis=None, masked=False)
    validated = denoised.with_maps(validate_noise(white, denoised))
    return ExecutionPlan(validated, SigmaMapJob(validate_noise_tables(white, denoised.layout)))


def wrap_sigma_map(values: Any, image: Picture) -> Picture:
    """Return `values` as float32, with the axes and calibration of `image`."""
    fields = ("colour", "voxel", "metric", "affine", "interval", "channels")
    values = lazy.cast_array(lazy.map_values(np.real, values), np.float32)
    return Picture(values, image.axes, **{name: getattr(image, name) for name in fields})


@dataclass(frozen=True)
class SigmaMapJob:
    """Evaluates the noise model of the input's maps and `noise_tables`."""

    noise_tables: NoiseTables
    name = "sigma map"

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        return estimate_normaliser_bytes(size)

    def run_in_memory(self, validated: ValidatedInput, progress: ProgressCallback | None) -> Array:
        tile = Tile(validated.backend, validated.pack_image(), validated.pack_maps())
        noise = pack_noise(tile.maps, tile.image, self.noise_tables)
        return _compute_sigma(noise, validated.layout, tile)

    def run_in_tiles(
        self, image: TiledImage, progress: ProgressCallback | None
    ) -> tuple[TileStage, MemoryEstimator]:
        sample, halo = image.read_sample(), [align_length(HALO)] * len(image.grid_shape)
        noise = pack_noise(sample.maps, sample.image, self.noise_tables)
        stage = TileStage(partial(_compute_sigma, noise, image.validated.layout), halo)
        return stage, self.estimate_peak_bytes


def _compute_sigma(noise: PackedNoise, layout: Layout, tile: Tile) -> Array:
    local_noise = LocalNoise(noise, layout.packed_shape[2:], layout.relative_spacing)
    local_noise = local_noise.select_region(tile.indices, tile.maps)
    ones = get_namespace(tile.image).ones_like(tile.image)
    return local_noise.synthesise_noise(tile.backend, tile.image, ones)
