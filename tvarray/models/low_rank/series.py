"""The low-rank estimate of the noise in one block of a series."""

import math
from typing import NamedTuple, Self

import numpy as np

from tvarray.arrays.axis_order import sort_axes_for_plane
from tvarray.backend import Array, Backend, get_namespace
from tvarray.models.denoiser import RelativeSpacing
from tvarray.models.low_rank.detection import MAX_NOISE_VARIANCE
from tvarray.models.low_rank.factorisation import (
    Factoriser,
    SpatialNetworks,
    build_patch_grid,
)
from tvarray.models.low_rank.registration import Registration
from tvarray.models.low_rank.reliability import find_unreliable_segments

#: From this many frames, a time series is aligned and factorised into sources. A shorter one is
#: better factorised into principal components, like a spectrum.
MIN_SOURCE_LENGTH = 96


class SeriesLayout(NamedTuple):
    """The mapping of one packed item to a series, (groups, depth, rows, columns, frames).

    Attributes
    ----------
    order : the packed axes in the order of the series. All but the last four form the groups.
    is_time : whether the frames are those of the time axis, rather than the channels
    length : the number of frames in the whole image, of which a block may hold fewer
    """

    order: tuple[int, ...]
    is_time: bool
    length: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], spacing: RelativeSpacing) -> Self:
        """Select the time axis, unless the channels are more and the time series is short."""
        is_time = math.isinf(spacing[0]) and shape[2] >= min(shape[1], MIN_SOURCE_LENGTH)
        axes = [2 + a for a in sort_axes_for_plane(shape[2:], spacing) if math.isfinite(spacing[a])]
        # The item axis has length 1, and stands in for the depth of a 2-D image.
        spatial = [*(axes[-3:-2] or [0]), *sorted(axes[-2:])]
        last = (*spatial, 2 if is_time else 1)
        return cls(
            (*(a for a in range(len(shape)) if a not in last), *last), is_time, shape[last[-1]]
        )

    @property
    def has_sources(self) -> bool:
        return self.is_time and self.length >= MIN_SOURCE_LENGTH

    def to_series(self, packed: Array) -> Array:
        xp = get_namespace(packed)
        permuted = xp.permute_dims(packed, self.order)
        # Flattening a permuted array copies it into row-major order.
        return xp.reshape(xp.reshape(permuted, (-1,)), (-1, *permuted.shape[-4:]))

    def to_packed(self, series: Array, shape: tuple[int, ...]) -> Array:
        """Return a view with the axes of `shape`. An axis of the last four may differ in length."""
        xp, group_shape = get_namespace(series), [shape[axis] for axis in self.order[:-4]]
        permuted = xp.reshape(series, (*group_shape, *series.shape[1:]))
        return xp.permute_dims(permuted, tuple(np.argsort(self.order).tolist()))


def predict_series_noise(
    backend: Backend, networks: SpatialNetworks, series: Array, layout: SeriesLayout
) -> tuple[Array, Array]:
    """Return the noise, and for each pixel and segment of frames a weight of 1 if it is unreliable.

    The weights fall smoothly to 0 in the neighbouring patches.
    """
    xp, frame_count = get_namespace(series), series.shape[-1]
    registration = Registration(np.zeros((2, frame_count), int))
    if layout.has_sources:
        registration = Registration.from_series(series)
    series = registration.align_frames(series)
    grid = build_patch_grid(series.shape, layout.has_sources)
    factoriser = Factoriser(backend, networks, grid)
    if layout.has_sources:
        mean, root = xp.mean(series, axis=4, keepdims=True), math.sqrt(frame_count)
        patches = grid.extract_patches(series - mean)
        factors = factoriser.factorise_sources(patches).remove_temporal_mean()
    else:
        patches = grid.extract_patches(series)
        factors = factoriser.factorise_components(patches)
    del series
    patches = patches - factors.spatial @ factors.temporal.mT
    # A residual with far more power than noise is signal of a higher rank, and is mostly kept.
    power = xp.mean(patches * patches, axis=1, keepdims=True)
    noise = grid.merge_patches(patches / xp.clip(power / MAX_NOISE_VARIANCE, 1.0, None))
    if layout.has_sources:
        mean_noise = networks.predict_noise(backend, root * mean[..., 0])[..., None] / root
        noise = noise + mean_noise
        factors = factors.add_static_image(grid.extract_patches(mean - mean_noise))
    is_unreliable = find_unreliable_segments(grid, factors, patches, power, layout.is_time)
    flags = xp.astype(is_unreliable, noise.dtype) + xp.zeros_like(patches[..., :1])
    return registration.restore_frames(noise), registration.crop_margin(grid.merge_patches(flags))
