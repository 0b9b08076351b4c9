"""Runs the stages of Richardson–Lucy on packed images, and stops each problem from its data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tvarray.arrays import smooth_gaussian
from tvarray.arrays.resampling import average_cells
from tvarray.backend import Array, Backend, convert_like, get_namespace, sum_per_item, to_host
from tvarray.inputs import PackedSize
from tvarray.inverse.algorithms import Restoration, update_pending
from tvarray.inverse.operators.blur import BlurOperator, pad_edges
from tvarray.inverse.options import SolverOptions
from tvarray.inverse.penalty_network import (
    VALUES_PER_CELL,
    PenaltyNetwork,
    count_chunk_cells,
    load_penalty_network,
)
from tvarray.inverse.priors import clip_to_bounds
from tvarray.inverse.richardson_lucy import BlurredData, correct_flux, iterate_stages
from tvarray.noise.local_noise import LocalNoise
from tvarray.noise.model import broadcast_per_channel, compute_correlation_spectrum
from tvarray.noise.variance_stabilisation import VarianceStabiliser, compute_reference_std
from tvarray.progress import Progress
from tvarray.tv.scaling import Scaling, subtract_channel_means

#: The range of the stage count. The earlier stages are too far from convergence to test.
MIN_STAGE_COUNT, MAX_STAGE_COUNT = 4, 16
#: A problem stops when a stage changes it by less than this, relative to the total change.
STAGE_TOL = 0.09
#: Floors on the noise variance: in squared photons, and relative to its mean and to the image's.
PHOTON_FLOOR, NOISE_FLOOR, IMAGE_FLOOR = 0.05, 1e-3, 1e-9
#: Correlated noise counts as white noise with its power at this frequency, in radians per pixel.
PASS_BAND_FREQUENCY = 0.5
#: Peak memory in copies of the padded image, by spatial rank.
COPY_COUNTS = {2: 38, 3: 33}
#: A sparse scene is flat within the noise in half of its cells, and has this skewness or more.
MIN_SKEWNESS = 4
#: A gradient energy of cells that counts as flat. White noise of sigma 1 gives a mean of 1.
MAX_FLAT_ENERGY = 1.5


def estimate_adaptive_bytes(size: PackedSize) -> int:
    """Return the peak memory of `AdaptiveSolver` for a group of this padded `size`."""
    rank = min(len(size.shape) - 2, 3)
    cell_count = min(math.prod(size.shape) >> rank, count_chunk_cells(size.backend))
    return COPY_COUNTS[rank] * size.nbytes + cell_count * VALUES_PER_CELL * size.itemsize


def detect_sparse_scene(backend: Backend, image: Array, local_noise: LocalNoise) -> np.ndarray:
    """Return whether each item of a 2-D `image` shows compact sources on a plain background."""
    xp, cells = get_namespace(image), average_cells(Scaling.from_moments(image).forward(image))
    stable, sigma = local_noise.stabilise_variance(backend, image)
    energy = backend.gradient_energy(average_cells(stable), (1.0, 1.0))
    limit = MAX_FLAT_ENERGY * xp.sum(
        average_cells(xp.broadcast_to(sigma * sigma, image.shape)), axis=1, keepdims=True
    )
    cells = subtract_channel_means(cells)
    terms = xp.astype(energy <= limit, cells.dtype), cells * cells, cells * cells * cells
    flat_fraction, variance, moment = to_host(
        xp.stack([xp.mean(term, axis=(1, 2, 3)) for term in terms])
    )
    return np.asarray((flat_fraction > 0.5) & (moment > MIN_SKEWNESS * variance**1.5))


@dataclass(frozen=True)
class AdaptiveSolver:
    """Each channel and frame is a separate problem. `scaling` maps images to the solver's units."""

    backend: Backend
    operator: BlurOperator
    local_noise: LocalNoise
    scaling: Scaling
    options: SolverOptions

    def solve_problem(self, image: Array, known: Array, psf_statistics: np.ndarray) -> Restoration:
        """Deconvolve the packed `image`, which is measured where `known` is 1."""
        xp, operator, tv = get_namespace(image), self.operator, self.options.tv
        measured = pad_edges(self.scaling.forward(image), operator.domain)
        rank = sum(map(math.isfinite, self.options.spacing))
        frames_shape = measured.shape[: measured.ndim - rank]

        def split_frames(packed: Array) -> Array:
            return xp.reshape(packed, (-1, 1, *packed.shape[-rank:]))

        def join_frames(frames: Array) -> Array:
            return xp.reshape(frames, (*frames_shape, *frames.shape[2:]))

        def wrap_function(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
            return lambda frames: split_frames(function(join_frames(frames)))

        factor = self.local_noise.compute_sigma_factor(self.backend, image)
        if not isinstance(factor, float):
            factor = pad_edges(xp.broadcast_to(factor * factor, image.shape), operator.domain)
            factor = join_frames(average_cells(split_frames(factor)))
        problem = tv.build_problem(measured, 0.0, self.scaling)
        statistics = np.delete(psf_statistics, np.s_[2:-rank], axis=2)  # Omit the time axis.
        statistics = np.expand_dims(statistics, tuple(range(2, len(frames_shape))))
        data = BlurredData(
            split_frames(measured),
            split_frames(operator.pad_zeros(known)),
            wrap_function(operator.convolve),
            wrap_function(operator.correlate),
            wrap_function(self._build_variance_function(factor, measured)),
            np.broadcast_to(statistics, (*frames_shape, 2 + rank)).reshape(-1, 2 + rank),
            wrap_function(lambda packed: clip_to_bounds(problem, packed)),
        )
        frames, iteration_count = self._run_stages(data, split_frames(known))
        unknowns = clip_to_bounds(problem, join_frames(frames))
        result = tv.unscale_result(operator.crop_margins(unknowns), self.scaling)
        return Restoration(result, unknowns, iteration_count)

    def _run_stages(self, data: BlurredData, known: Array) -> tuple[Array, int]:
        """Return the unknowns and the iteration count. Each stopping test synchronises once."""
        backend, max_iter, progress = self.backend, self.options.max_iter, self.options.progress
        xp, (*matrices, steps) = get_namespace(known), load_penalty_network()
        network = PenaltyNetwork._make(
            [*(convert_like(m, known) for m in matrices), steps.tolist()]
        )
        start = data.clip(smooth_gaussian(backend, data.measured, [1.0] * (known.ndim - 2)))
        stages = islice(iterate_stages(backend, network, data, start), max_iter or MAX_STAGE_COUNT)
        result, previous = [start, start], start
        pending, changes = np.ones(known.shape[0], bool), np.inf
        for count, (image, lower) in enumerate(stages, start=1):
            is_accepted, figures = pending, {}
            if max_iter is None and count >= MIN_STAGE_COUNT:
                sums = [sum_per_item(data.known * (image - x) ** 2) for x in (previous, start)]
                step, total = to_host(xp.stack(sums)).astype(float)
                last_changes, changes = changes, pending * np.sqrt(step / np.maximum(total, 1e-30))
                # A change that grows is drift in the PSF's null space, not convergence.
                is_accepted = pending & (changes < last_changes)
                pending, figures = (
                    is_accepted & (changes > STAGE_TOL),
                    {"change": float(changes.max())},
                )
            result = list(map(update_pending, result, (image, lower), [is_accepted] * 2))
            if progress:
                progress(Progress(count, max_iter, figures))
            if not pending.any():
                break
            previous = image
        return correct_flux(backend, data, *result), count * steps.shape[1]

    def _build_variance_function(self, factor: Array, prototype: Array) -> Callable[[Array], Array]:
        """Return the noise variance as a function of the intensity, both in the solver's units."""
        noise, scaling, xp = self.local_noise.noise, self.scaling, get_namespace(prototype)
        is_spatial = np.isfinite(self.options.spacing)
        correlation = np.maximum(noise.correlation[is_spatial], 0)
        power = compute_correlation_spectrum(correlation, np.array([PASS_BAND_FREQUENCY]))
        std, gain = (x / scaling.scale[:, None] for x in (compute_reference_std(noise), noise.gain))
        floor = PHOTON_FLOOR * gain**2 + NOISE_FLOOR * std**2 + IMAGE_FLOOR
        unit = np.sqrt(power[..., 0].prod(axis=0)) * (std > 0) / scaling.scale[:, None]
        floor, unit = (broadcast_per_channel(table, prototype) for table in (floor, unit))
        stabiliser = VarianceStabiliser.from_noise(noise)

        def compute_variance(intensity: Array) -> Array:
            return (
                factor * xp.square(unit * stabiliser.compute_std(scaling.inverse(intensity)))
                + floor
            )

        return compute_variance
