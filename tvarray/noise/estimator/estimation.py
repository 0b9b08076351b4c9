"""Noise estimation for packed and tiled images."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from tvarray.arrays import take_grid_indices, take_indices
from tvarray.backend import (
    Array,
    Backend,
    convert_like,
    copy_all_to_host,
    get_cached_constant,
    get_namespace,
)
from tvarray.inputs import Layout, PackedSize, ParameterMaps
from tvarray.inputs.repeats import Repeats, detect_repeats
from tvarray.noise.deduplication import detect_tiled_repeats, remove_tiled_repeats, repeat_noise
from tvarray.noise.estimator.abrupt_field import SampleReader, refine_abrupt_field
from tvarray.noise.estimator.cell_statistics import CellStatistics
from tvarray.noise.estimator.channel_regression import estimate_by_regression
from tvarray.noise.estimator.coupled_channels import merge_complex_parts, model_cross_channel_noise
from tvarray.noise.estimator.decoding import (
    PLANE_FREQUENCY_COUNT,
    decode_prediction,
    model_sparse_counts,
)
from tvarray.noise.estimator.features import compute_features
from tvarray.noise.estimator.network import LAYER_SHAPES, Prediction, get_fixed_weights, run_network
from tvarray.noise.estimator.plane_factors import (
    apply_plane_factors,
    build_sampler,
    compute_sign_agreement,
    get_plane_indices,
    limit_plane_correlation,
)
from tvarray.noise.estimator.sampling import BLOCK, PatchSampler
from tvarray.noise.estimator.sparse_events import compute_skewness, model_sparse_events
from tvarray.noise.model import PackedNoise
from tvarray.noise.phase import compute_magnitude
from tvarray.noise.sparse_patches import (
    has_missing_item,
    replace_nan,
    resample_missing_items,
)
from tvarray.noise.validation import NoiseTables, pack_noise
from tvarray.tiling.tiled_image import TiledImage

WEIGHTS_PATH = Path(__file__).with_name("noise-estimator.npz")
MAX_BATCH_VALUES, BYTES_PER_VALUE = 2**18, 90
#: Maximum count of separate reads from a plane of a tiled image, and the rows of a strip.
MAX_READ_COUNT, STRIP_HEIGHT = 400, 64
#: Below this fraction of equal neighbours, a constant 5×5 region does not occur by chance.
MAX_TIE_FRACTION = 0.15


def resolve_noise(
    backend: Backend,
    maps: ParameterMaps,
    packed: Array,
    layout: Layout,
    tables: NoiseTables | None = None,
) -> PackedNoise:
    """Return the noise that the packed `maps` and `tables` state, or else estimate it."""
    if maps.sigma is None:
        return estimate_packed_noise(backend, packed, layout)
    return pack_noise(maps, packed, tables)


def estimate_noise_estimator_bytes(size: PackedSize) -> int:
    """Return the peak memory of `estimate_packed_noise`, excluding the image."""
    items, channels, *grid = size.shape
    spacing = (1.0,) * len(grid)
    value_count = build_sampler(tuple(grid), spacing).value_count if math.prod(grid) else 1
    batch_size = min(items * channels, max(1, MAX_BATCH_VALUES // value_count))
    mixing_bytes = 8 * size.itemsize * channels * (channels > 1)
    spectrum_bytes = 12 * items * channels * min(math.prod(grid) // 4, PLANE_FREQUENCY_COUNT**2)
    return (BYTES_PER_VALUE * batch_size + mixing_bytes) * value_count + spectrum_bytes


def estimate_packed_noise(backend: Backend, packed: Array, layout: Layout) -> PackedNoise:
    """Estimate the noise of each item and channel."""
    repeats = detect_repeats(packed, layout.is_complex)
    if not any(repeats):
        return _estimate_distinct_noise(backend, packed, layout)

    def estimate_item(item: Array, item_repeats: Repeats | None) -> PackedNoise:
        if item_repeats is None:
            return _estimate_distinct_noise(backend, item, layout)
        distinct = take_grid_indices(item, item_repeats.first_indices[1:])
        return repeat_noise(_estimate_distinct_noise(backend, distinct, layout), item_repeats)

    items = (packed[index : index + 1, ...] for index in range(len(repeats)))
    return PackedNoise.from_batches(map(estimate_item, items, repeats))


def estimate_tiled_noise(image: TiledImage) -> PackedNoise:
    """Estimate the noise from the same patches as `estimate_packed_noise`, reading only those."""
    if (repeats := detect_tiled_repeats(image)) is None:
        return _estimate_distinct_tiled_noise(image)
    # Equal channels stay, since `PackedNoise.basis` describes them.
    distinct = remove_tiled_repeats(image, repeats.keep_channels())
    return repeat_noise(_estimate_distinct_tiled_noise(distinct), repeats)


def _estimate_distinct_noise(backend: Backend, packed: Array, layout: Layout) -> PackedNoise:
    sampler = build_sampler(packed.shape[2:], layout.relative_spacing)
    batches = _split_batches(packed, packed.shape[1] * sampler.value_count)

    def estimate_batch(batch: Array) -> PackedNoise:
        def read_sample(indices: Sequence[np.ndarray]) -> Array:
            return replace(sampler, indices=tuple(indices)).take_sample(batch)

        return _estimate_from_reader(backend, read_sample, lambda: batch, sampler, layout)

    return PackedNoise.from_batches(map(estimate_batch, batches))


def _estimate_distinct_tiled_noise(image: TiledImage) -> PackedNoise:
    layout, backend = image.validated.layout, image.validated.backend
    sampler = build_sampler(image.grid_shape, layout.relative_spacing)

    def read_source() -> Array:
        return (image if image.sample else image.with_sample()).read_sample().image

    read_sample = partial(_read_tiled_sample, image, sampler.plane_axes)
    return _estimate_from_reader(backend, read_sample, read_source, sampler, layout)


def _read_tiled_sample(
    image: TiledImage, plane_axes: Sequence[int], indices: Sequence[np.ndarray]
) -> Array:
    """Each run of `indices` costs a task, so a dense sample is cut from strips of whole rows."""
    run_counts = [1 + np.count_nonzero(np.diff(indices[axis]) > 1) for axis in plane_axes]
    if math.prod(run_counts) <= MAX_READ_COUNT:
        return image.read_indices(indices).image
    row_axis, column_axis, strips = plane_axes[0], plane_axes[-1], []
    for start in range(0, len(indices[row_axis]), STRIP_HEIGHT):
        strip = list(indices)
        strip[column_axis] = np.arange(image.grid_shape[column_axis])
        strip[row_axis] = indices[row_axis][start : start + STRIP_HEIGHT]
        values = image.read_indices(strip).image
        strips.append(take_indices(values, indices[column_axis], 2 + column_axis))
    return get_namespace(strips[0]).concat(strips, axis=2 + row_axis)


def _estimate_from_reader(
    backend: Backend,
    read_sample: SampleReader,
    read_source: Callable[[], Array],
    sampler: PatchSampler,
    layout: Layout,
) -> PackedNoise:
    """If an item's sample has no valid pixel, estimate from those of `read_source`."""
    sample, blocks = read_sample(sampler.indices), None
    if not sampler.is_folded:
        blocks = CellStatistics.from_sample(
            backend, sample, sampler.indices, sampler.plane_axes, BLOCK
        )
    may_have_nan = blocks is None or bool(np.isnan(blocks.intensity).any())
    if may_have_nan and has_missing_item(sample):
        sample = resample_missing_items(sample, read_source(), sampler)
    noise = _estimate_from_sample(backend, sample, sampler, layout, may_have_nan)
    if sampler.depth_axis is not None:
        planes, estimate = (
            read_sample(get_plane_indices(sampler)),
            partial(_estimate_per_channel, backend),
        )
        is_coupled = noise.has_cross_channel_noise | layout.is_complex
        noise = apply_plane_factors(
            noise, sampler, planes, estimate, are_channels_coupled=is_coupled
        )
    if blocks is None:
        return noise
    return refine_abrupt_field(backend, noise, sampler, blocks, read_sample, layout.is_complex)


def _split_batches(packed: Array, values_per_item: int) -> Iterator[Array]:
    count, size = packed.shape[0], max(1, MAX_BATCH_VALUES // values_per_item)
    return (packed[start : min(start + size, count), ...] for start in range(0, count, size))


def _estimate_from_sample(
    backend: Backend, sample: Array, sampler: PatchSampler, layout: Layout, may_have_nan: bool
) -> PackedNoise:
    estimate = partial(_estimate_per_channel, backend, sampler=sampler, may_have_nan=may_have_nan)
    if not layout.is_complex and (noise := estimate_by_regression(sample, sampler, estimate)):
        return noise
    noise = estimate(sample)
    if layout.is_complex:
        return merge_complex_parts(noise, estimate(compute_magnitude(sample)))
    if sample.shape[1] == 1 or sampler.is_folded:
        return noise
    return model_cross_channel_noise(noise, sample, sampler, estimate)


def _estimate_per_channel(
    backend: Backend, sample: Array, sampler: PatchSampler, may_have_nan: bool = True
) -> PackedNoise:
    xp, (items, channels, *grid) = get_namespace(sample), sample.shape
    batches = _split_batches(xp.reshape(sample, (-1, 1, *grid)), sampler.value_count)
    noise = PackedNoise.from_batches(
        _estimate_from_patches(backend, sampler.split_patches(x), sampler, may_have_nan)
        for x in batches
    )
    return PackedNoise(*(t.reshape(items, channels, *t.shape[2:]) for t in vars(noise).values()))


def _estimate_from_patches(
    backend: Backend, patches: Array, sampler: PatchSampler, may_have_nan: bool
) -> PackedNoise:
    patches, known_fraction = replace_nan(patches) if may_have_nan else (patches, np.ones(1))
    outputs = backend.replayed(sampler, _DeviceEstimator(backend, sampler), patches)
    knots, scale, floor_and_step, curve_weights, field_weights, *others = copy_all_to_host(*outputs)
    counts, skewness, sign_agreement, *fields = others
    prediction, scale = Prediction(*fields), scale[:, 0] / np.sqrt(known_fraction)
    correlation = limit_plane_correlation(prediction.correlation, sign_agreement)
    prediction = prediction._replace(correlation=correlation)
    noise = decode_prediction(prediction, sampler, knots, scale, curve_weights, field_weights)
    noise = model_sparse_counts(noise, *floor_and_step.T[..., None])
    # If ties are rare and dark pixels are noisy too, any constant region must be a mask.
    tie_sum, block_count = counts.T
    masked = (tie_sum < MAX_TIE_FRACTION * block_count)[:, None] & (noise.variance[..., 1] > 0.5)
    noise = replace(noise, masked=noise.masked | masked)
    return model_sparse_events(noise, patches, skewness)


@dataclass
class _DeviceEstimator:
    """The device's work. Only the first call uploads data, so later ones can be a CUDA graph."""

    backend: Backend
    sampler: PatchSampler
    spatial_weights: Array = None

    def __call__(self, patches: Array) -> list[Array]:
        xp, features = get_namespace(patches), compute_features(self.backend, patches, self.sampler)
        if self.spatial_weights is None:
            self.spatial_weights = convert_like(self.sampler.spatial_weights, features.values)
        spatial, get_weight = self.spatial_weights, load_estimator_weights().__getitem__
        weights = {name: get_cached_constant(get_weight, spatial, name) for name in LAYER_SHAPES}
        weights |= get_fixed_weights(spatial)
        inputs = features.values, features.intensity_weights, features.knot_positions, spatial
        prediction = run_network(self.backend, weights, *inputs)
        # Sum over the non-constant blocks: the weight of each knot, the ties and the block count.
        counts = xp.stack([features.tie_fraction, xp.ones_like(features.tie_fraction)], axis=-1)
        terms = features.intensity_weights, spatial, counts
        sums = (self.backend.matmul(features.is_varying[:, None, :], t)[:, 0, :] for t in terms)
        skewness = compute_skewness(self.backend, patches, features.scale)
        agreement = xp.zeros_like(features.floor_and_step)
        if patches.shape[1] > 1:
            agreement = compute_sign_agreement(self.backend, patches)
        scales = features.knots, features.scale, features.floor_and_step
        return [*scales, *sums, skewness, agreement, *prediction]


@cache
def load_estimator_weights() -> dict[str, np.ndarray]:
    with np.load(WEIGHTS_PATH) as archive:
        return {name: archive[name].astype(np.float32) for name in archive if name != "header"}
