"""Denoising of a series by factorising its patches, and denoising their factors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from tvarray.arrays import smooth_gaussian, take_indices
from tvarray.arrays.windows import Windows
from tvarray.backend import Array, Backend, convert_like, get_namespace, to_host
from tvarray.backend.arrays import pad_axis
from tvarray.models.denoiser import Denoiser
from tvarray.models.low_rank.detection import find_temporal_basis
from tvarray.models.low_rank.patches import PatchGrid
from tvarray.models.low_rank.subspace import (
    decompose_gram,
    find_nearest_orthonormal,
    orthonormalise,
    rotate_varimax,
    select_columns,
)
from tvarray.models.low_rank.trace_filter import predict_trace_noise
from tvarray.models.low_rank.wiener import refine_factors

#: The maximum side and the overlap of patches along groups, depth, rows and columns. Small patches
#: hold few sources. Large ones estimate temporal factors better, and need fewer spatial factors.
SMALL_PATCHES = ((1, 0), (6, 2), (36, 8), (36, 8))
LARGE_PATCHES = ((1, 0), (24, 4), (104, 16), (104, 16))
#: From this depth, the factors of a volume are denoised by the stack network.
MIN_STACK_DEPTH = 4
#: A spatial factor with less energy, in units of sigma², is dropped.
MIN_FACTOR_ENERGY = 4
#: The same for a trace of unit norm, after removing its projection on the others.
MIN_TRACE_ENERGY = 0.01
#: The largest factor by which a denoised trace is scaled back up.
MAX_TRACE_GAIN = 2
#: Gaussian width of the first estimate of a source's footprint, and the local energy, relative to
#: noise, at which that estimate is halved.
FOOTPRINT_WIDTH, FOOTPRINT_THRESHOLD = 1, 4
#: A predicted noise with a higher local mean square contains signal, and is reduced.
MAX_NOISE_POWER, NOISE_POWER_WIDTH = 1.5, 3


class SpatialNetworks(NamedTuple):
    """The denoisers of the spatial factors of planes and of volumes."""

    plane: Denoiser
    stack: Denoiser

    def predict_noise(self, backend: Backend, volumes: Array) -> Array:
        """Return the noise in `volumes`, (count, depth, rows, columns)."""
        xp, rank = get_namespace(volumes), 3 if volumes.shape[1] >= MIN_STACK_DEPTH else 2
        packed = backend.asarray(xp.reshape(volumes, (-1, 1, *volumes.shape[-rank:])))
        network = self.stack if rank == 3 else self.plane
        noise = network.predict_noise(backend, packed, (1.0,) * rank)
        # A network's error grows with the contrast, which is high in a sum of many frames.
        power = smooth_gaussian(backend, backend.asarray(noise * noise), [NOISE_POWER_WIDTH] * rank)
        return xp.reshape(noise / xp.clip(power / MAX_NOISE_POWER, 1.0, None), volumes.shape)


class Factors(NamedTuple):
    """Patches equal to ``spatial @ temporal.mT``.

    Attributes
    ----------
    spatial, temporal : (patches, pixels, rank) and (patches, frames, rank)
    basis : (patches, frames, count), the orthonormal vectors on which the patches were projected
    removed : (patches, 1, count), the mean square that denoising removed from each projection
    """

    spatial: Array
    temporal: Array
    basis: Array
    removed: Array

    def remove_temporal_mean(self) -> Self:
        xp = get_namespace(self.temporal)
        return self._replace(temporal=self.temporal - xp.mean(self.temporal, axis=1, keepdims=True))

    def add_static_image(self, image: Array) -> Self:
        """Add `image`, (patches, pixels, 1), to every frame."""
        xp = get_namespace(image)
        temporal = xp.concat([self.temporal, xp.ones_like(self.temporal[..., :1])], axis=2)
        return self._replace(spatial=xp.concat([self.spatial, image], axis=2), temporal=temporal)


def build_patch_grid(shape: tuple[int, ...], has_sources: bool) -> PatchGrid:
    sizes = SMALL_PATCHES if has_sources else LARGE_PATCHES
    return PatchGrid(
        tuple(Windows.from_max_side(n, *size) for n, size in zip(shape, sizes, strict=False))
    )


@dataclass(frozen=True)
class Factoriser:
    """Factorises the patches of `grid`, (patches, pixels, frames)."""

    backend: Backend
    networks: SpatialNetworks
    grid: PatchGrid

    def factorise_components(self, patches: Array) -> Factors:
        """Factorise into principal components, which suits spectra and short series."""
        xp, (centred, offsets) = get_namespace(patches), _remove_offsets(patches)
        noisy, basis = self._find_principal_components(centred)
        denoised = refine_factors(self.backend, self.grid, noisy, self._denoise_images(noisy))
        spatial, energies = orthonormalise(denoised)
        spatial = select_columns(spatial, energies > MIN_FACTOR_ENERGY)
        raw = centred.mT @ spatial
        traces = self._denoise_traces(raw)
        # A faint factor is partly fitted to the noise, so a fit would overstate its amplitude. Each
        # trace gets that of `denoised` instead.
        shrunk = raw - basis @ ((noisy - denoised).mT @ spatial)
        target, actual = (xp.sum(x * raw, axis=1, keepdims=True) for x in (shrunk, traces))
        traces = traces * xp.clip(target / xp.clip(actual, 1.0, None), 0.0, MAX_TRACE_GAIN)
        return self._build_factors(spatial, traces, offsets, basis, noisy - denoised)

    def factorise_sources(self, patches: Array) -> Factors:
        """Factorise into compact sources, such as cells, whose factors are sparse."""
        xp, (centred, offsets) = get_namespace(patches), _remove_offsets(patches)
        noisy, _ = self._find_principal_components(centred)
        footprints = _separate_sources(self._estimate_footprints(noisy))
        traces = self._denoise_traces(centred.mT @ footprints)
        norms = xp.linalg.vector_norm(traces, axis=1, keepdims=True)
        basis = find_nearest_orthonormal(traces / (norms + 1), MIN_TRACE_ENERGY)
        noisy = centred @ basis
        denoised = self._denoise_images(noisy)
        footprints = _separate_sources(denoised)
        traces = self._denoise_traces(centred.mT @ footprints)
        return self._build_factors(footprints, traces, offsets, basis, noisy - denoised)

    def _find_principal_components(self, centred: Array) -> tuple[Array, Array]:
        """Return the noisy spatial factors by descending energy, and their temporal basis."""
        basis = find_temporal_basis(self.backend, self.grid, centred)
        noisy = centred @ basis
        rotation = convert_like(decompose_gram(noisy)[1], noisy)
        return noisy @ rotation, basis @ rotation

    def _build_factors(
        self, spatial: Array, traces: Array, offsets: Array, basis: Array, noise: Array
    ) -> Factors:
        """Add `offsets` as the trace of a constant spatial factor."""
        xp, root = get_namespace(spatial), math.sqrt(spatial.shape[1])
        spatial = xp.concat([spatial, xp.full_like(spatial[..., :1], 1 / root)], axis=2)
        traces = xp.concat([traces, self._denoise_traces(root * offsets.mT)], axis=2)
        return Factors(spatial, traces, basis, xp.mean(noise * noise, axis=1, keepdims=True))

    def _estimate_footprints(self, noisy: Array) -> Array:
        """Smooth, and suppress what is within the noise. This is much faster than the network."""
        xp = get_namespace(noisy)

        def smooth_planes(values: Array) -> Array:
            planes = xp.reshape(values, (1, -1, *self.grid.plane_shape, values.shape[2]))
            smoothed = smooth_gaussian(
                self.backend, self.backend.asarray(planes), [FOOTPRINT_WIDTH] * 2
            )
            return xp.reshape(smoothed, values.shape)

        smoothed = smooth_planes(noisy)
        energy = smooth_planes(smoothed * smoothed) * (4 * math.pi * FOOTPRINT_WIDTH**2)
        gain = 1 - 1 / (1 + xp.clip(energy / FOOTPRINT_THRESHOLD, None, 1e6) ** 2)
        # Smoothing would merge sources of one pixel, so significant details are restored.
        detail = noisy - smoothed
        return xp.where(xp.abs(detail) > FOOTPRINT_THRESHOLD, noisy, gain * smoothed)

    def _denoise_images(self, noisy: Array) -> Array:
        def predict_noise(columns: Array) -> Array:
            volumes = get_namespace(columns).reshape(columns, (-1, *self.grid.patch_shape))
            return self.networks.predict_noise(self.backend, volumes)

        return _denoise_columns(noisy, predict_noise)

    def _denoise_traces(self, noisy: Array) -> Array:
        return _denoise_columns(noisy, partial(predict_trace_noise, self.backend))


def _denoise_columns(matrices: Array, predict_noise: Callable[[Array], Array]) -> Array:
    """Call `predict_noise` once, on the nonzero columns of all `matrices` as rows."""
    xp, (count, length, rank) = get_namespace(matrices), matrices.shape
    columns = xp.reshape(matrices.mT, (-1, length))
    is_used = to_host(xp.vecdot(columns, columns)) > 1
    if not is_used.any():
        return matrices
    columns = take_indices(columns, np.flatnonzero(is_used), 0)
    # The sign of a singular vector is arbitrary, and must not affect the result.
    signs = xp.sum(columns * xp.abs(columns), axis=1, keepdims=True)
    signs = 1 - 2 * xp.astype(signs < 0, columns.dtype)
    noise = pad_axis(signs * xp.reshape(predict_noise(signs * columns), (-1, length)), 0, 1, 0)
    noise = take_indices(noise, np.cumsum(is_used) * is_used, 0)
    return matrices - xp.reshape(noise, (count, rank, length)).mT


def _remove_offsets(patches: Array) -> tuple[Array, Array]:
    offsets = get_namespace(patches).mean(patches, axis=1, keepdims=True)
    return patches - offsets, offsets


def _separate_sources(spatial: Array) -> Array:
    """Return an orthonormal basis of `spatial` whose vectors each cover few pixels."""
    xp = get_namespace(spatial)
    basis, energies = orthonormalise(spatial - xp.mean(spatial, axis=1, keepdims=True))
    return rotate_varimax(select_columns(basis, energies > MIN_FACTOR_ENERGY))
