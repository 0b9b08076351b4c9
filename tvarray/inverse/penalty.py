"""The local quadratic penalty of a stage of Richardson–Lucy, from the state of the iteration.

The network's features are local energies relative to the noise variance, and its outputs are
relative too. The penalty is therefore equivariant to scale, offset and the order of the axes. The
numerical constants only centre the features and the outputs: changing one requires retraining.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tvarray.arrays import smooth_gaussian
from tvarray.arrays.elementwise import map_elements
from tvarray.arrays.resampling import average_cells, interpolate_cells
from tvarray.backend import Array, Backend, get_namespace
from tvarray.inverse.penalty_network import PenaltyNetwork, count_chunk_cells

#: Gaussian widths in cells: of a local energy, of its neighbourhood, and of the background.
LOCAL_WIDTH, WIDE_WIDTH, BACKGROUND_WIDTH = 0.7, 2, 5
#: Gaussian width in pixels that separates the finest band of the image.
DETAIL_WIDTH = 0.8
#: Energies below this, relative to the noise variance, are not distinguished.
MIN_ENERGY = 1e-4
#: Limits on the logarithmic outputs, which bound any extrapolation.
LOG_RANGE = (-12.0, 6.0)


class FitState(NamedTuple):
    """Arrays of shape (problems, 1, *grid). The last three have one value per cell.

    Attributes
    ----------
    update : the last change of `image`
    gradient : the gradient of the log-likelihood
    precision : the inverse of the noise variance where there is a measurement, and 0 elsewhere
    variance : the noise variance
    coverage : the fraction of the pixels that are measured
    misfit : the squared residual times the precision
    """

    image: Array
    update: Array
    gradient: Array
    precision: Array
    variance: Array
    coverage: Array
    misfit: Array


class Penalty(NamedTuple):
    """``½ Σ edge_weights·(∇x)² + ½ Σ weight·x² − ⟨force, x⟩``, subject to ``x >= lower``.

    `metric` is the distance from the background plus a positive margin. It scales the step, as the
    image itself does in Richardson–Lucy.
    """

    edge_weights: Array
    weight: Array
    force: Array
    lower: Array
    metric: Array


def predict_penalty(
    backend: Backend, network: PenaltyNetwork, context: Array, psf_statistics: Array, fit: FitState
) -> Penalty:
    """`context` is (problems, features), and `psf_statistics` is (statistics, problems, 1, ...)."""
    structure, chunk_size = LocalStructure(backend, psf_statistics, fit), count_chunk_cells(backend)
    outputs = network.predict_outputs(structure.compute_features(), context, chunk_size)
    return structure.build_penalty(get_namespace(outputs).unstack(outputs[:, :, None, ...], axis=1))


class LocalStructure:
    """Statistics of the image, per cell unless noted. Energies are relative to the noise variance.

    Attributes
    ----------
    bands : four frequency bands, from fine to coarse. The first two are per pixel.
    differences : the image's gradient, per pixel
    anisotropy, roughness : centred logarithms, per axis, of the image's and the PSF's gradients
    background, spread : the level of the flattest, least noisy regions nearby, and their deviation
    excess : the image minus the background, per pixel
    """

    def __init__(self, backend: Backend, psf_statistics: Array, fit: FitState) -> None:
        xp, image, smooth = get_namespace(fit.image), fit.image, self._smooth
        self.backend, self.fit, self.spacing = backend, fit, (1.0,) * (image.ndim - 2)
        self.upsample = partial(interpolate_cells, backend, grid=image.shape[2:])
        self.variance = smooth(fit.variance)
        self.sigma, self.psf_energy = xp.sqrt(self.variance), xp.exp(psf_statistics[0, ...])
        self.roughness = psf_statistics[2:, ...] - xp.mean(psf_statistics[2:, ...], axis=0)

        self.mean, blurred = average_cells(image), smooth(image, DETAIL_WIDTH)
        self.local_mean = smooth(self.mean)
        levels = self.mean, self.local_mean, smooth(self.local_mean, WIDE_WIDTH)
        coarse_bands = levels[0] - levels[1], levels[1] - levels[2]
        self.bands = image - blurred, blurred - self.upsample(self.mean), *coarse_bands
        self.differences = backend.gradient(image, self.spacing)
        axis_energies = xp.stack([self._measure_energy(d) for d in xp.unstack(self.differences)])
        self.energy = xp.mean(axis_energies, axis=0)
        self.wide_energy = smooth(self.energy, WIDE_WIDTH)
        log_ratios = xp.log(axis_energies / self.energy)
        self.mean_anisotropy = xp.mean(log_ratios, axis=0)
        self.anisotropy = log_ratios - self.mean_anisotropy

        flatness = (fit.coverage + 1e-3) / (self.variance * self.sigma)
        flatness = flatness / xp.square(self.wide_energy + 0.003)
        total = smooth(flatness, BACKGROUND_WIDTH)

        def average_flat_regions(values: Array) -> Array:
            return smooth(flatness * values, BACKGROUND_WIDTH) / total

        self.background = average_flat_regions(self.local_mean)
        self.background_variance = average_flat_regions(self.variance)
        deviation = average_flat_regions(xp.square(self.local_mean - self.background))
        self.spread = xp.sqrt(deviation + 0.01 * self.background_variance)
        self.excess = image - self.upsample(self.background)

    def compute_features(self) -> list[Array]:
        """Return the network's inputs, each of which ranges from about -2 to 2."""
        xp, fit, smooth, sigma = get_namespace(self.sigma), self.fit, self._smooth, self.sigma
        fine, medium, update = map(self._measure_energy, (*self.bands[:2], fit.update))
        energies = fine, medium, self.wide_energy, smooth(fine, WIDE_WIDTH), 20 * update
        log_energy, coverage = xp.log(self.energy), smooth(fit.coverage, WIDE_WIDTH)
        gradient_unit = xp.sqrt(self.psf_energy) / sigma  # The RMS gradient of pure noise.
        gradient = smooth(average_cells(fit.gradient)) / gradient_unit
        power = smooth(average_cells(xp.square(fit.gradient))) / xp.square(gradient_unit) + 0.01
        ratios = power, smooth(power, WIDE_WIDTH), self.background_variance / self.variance
        offsets = self.local_mean - self.background, self.mean - self.background
        signed = *offsets, *self.bands[2:], average_cells(fit.update)
        # Positive where the data ask for a sharper image.
        sharpening = smooth(average_cells(fit.gradient * self.bands[0]), 1.5)
        sharpening = sharpening / xp.sqrt(self.psf_energy * smooth(fine, 1.5))
        return [
            *(xp.log(values) / 3 + 1 for values in energies),
            *(values / 3 + 1 for values in (log_energy, smooth(log_energy, BACKGROUND_WIDTH))),
            *(xp.log(values) / 3 for values in ratios),
            *(_compress_signed(values / sigma) for values in signed),
            _compress_signed(gradient),
            xp.log(self.spread / sigma) / 2,
            xp.log((smooth(fit.misfit, WIDE_WIDTH) + 0.05) / (coverage + 0.05)),
            2 * coverage - 2,
            2 * fit.coverage - 2,
            2 * self.mean_anisotropy,
            2 * xp.mean(self.anisotropy * self.roughness, axis=0),
            xp.log(self._measure_energy(self.excess) / self.energy) / 2 - 1,
            _compress_signed(3 * sharpening),
            xp.log(fine / medium),
        ]

    def build_penalty(self, outputs: tuple[Array, ...]) -> Penalty:
        """Convert the network's `outputs`. Where they are 0, the penalty resembles Huber's TV."""
        xp, backend, upsample = get_namespace(self.sigma), self.backend, self.upsample
        evaluate, remaining = partial(map_elements, backend), reversed(outputs)

        def next_factor(log_default: float) -> Array:
            return xp.exp(xp.clip(2 * next(remaining) + log_default, *LOG_RANGE))

        amplitude = xp.sqrt(1 + 30 * self.energy)
        weight, edge_weight = (next_factor(x) / (self.variance * amplitude) for x in (-5.5, -3))
        log_ratios = (next(remaining) - 0.4) * self.anisotropy + next(remaining) * self.roughness
        axis_weights = edge_weight * xp.exp(xp.clip(log_ratios, *LOG_RANGE))
        edge_scale = next_factor(-1.5) / (self.variance * self.energy)
        depth = self.spread + xp.clip(self.background - self.local_mean, 0.0, None)
        lower = self.background - depth * next_factor(1.5)
        margin = self.sigma * amplitude * next_factor(-2) + self.spread * next_factor(-1)
        metric = xp.abs(self.excess) + upsample(margin)
        force = self._sum_band_forces(remaining, weight, axis_weights, metric)
        diffusion_factor, uniform = next(remaining), 1 / (1 + next_factor(0))

        # The weights are in part inverse to the metric. They then act on the square root of the
        # image, as Good's roughness does, and keep the shape of a spot.
        profile = upsample(uniform), upsample((1 - uniform) * average_cells(metric)), metric
        edge_weights = xp.stack([upsample(values) for values in xp.unstack(axis_weights)])
        edges = self.differences, backend.gradient(metric, self.spacing), upsample(edge_scale)
        edge_weights = evaluate(_modulate_edge_weights, edge_weights, *edges, *profile)
        profile = evaluate(lambda uniform, relative, metric: uniform + relative / metric, *profile)
        del edges
        flow = evaluate(xp.multiply, edge_weights, self.differences)
        diffusion = upsample(diffusion_factor) * backend.divergence(flow, self.spacing)
        weight = profile * upsample(weight)
        terms = profile, force, weight, self.fit.image, diffusion
        force = evaluate(lambda p, f, w, x, d: p * f + w * x + d, *terms)
        return Penalty(edge_weights, weight, force, upsample(lower), metric)

    def _sum_band_forces(
        self, outputs: Iterator[Array], weight: Array, axis_weights: Array, metric: Array
    ) -> Array:
        """Shrink or amplify each band, the finest band of the metric's root, and the excess."""
        xp, evaluate = get_namespace(metric), partial(map_elements, self.backend)
        stiffness = weight + 0.3 * xp.sum(axis_weights, axis=0)
        coarse = next(outputs) * self.bands[2] + 0.3 * next(outputs) * self.bands[3]
        force = self.upsample(stiffness * coarse)
        root_band = xp.square(self._smooth(xp.sqrt(metric), DETAIL_WIDTH)) - metric
        bands = *self.bands[:2], root_band, self.excess
        for band, unit in zip(bands, (stiffness, stiffness, 3 * stiffness, weight), strict=True):
            gain = self.upsample(unit * next(outputs))
            force = evaluate(lambda force, gain, band: force + gain * band, force, gain, band)
        return force

    def _smooth(self, values: Array, width: float = LOCAL_WIDTH) -> Array:
        return smooth_gaussian(self.backend, values, [width] * len(self.spacing))

    def _measure_energy(self, values: Array) -> Array:
        return self._smooth(average_cells(values * values)) / self.variance + MIN_ENERGY


def _compress_signed(values: Array) -> Array:
    xp = get_namespace(values)
    return xp.copysign(xp.log(1 + 3 * xp.abs(values)), values) / 3


def _modulate_edge_weights(*arrays: Array) -> Array:
    """Lower the weights across steps of the image, and where the metric is large."""
    weights, steps, metric_steps, step_scale, uniform, relative, metric = arrays
    profile = uniform + relative / (metric + metric_steps / 2)
    return weights * profile / (1 + step_scale * steps * steps)
