"""Reconstruction with a user-defined operator."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tvarray.backend import Array, convert_like, get_namespace
from tvarray.inputs import ValidatedInput
from tvarray.inverse.data_term import DataTerm
from tvarray.inverse.likelihood import Likelihood
from tvarray.inverse.operators.base import ArrayFunction
from tvarray.inverse.operators.user_defined import UserOperator, compute_batch_rms
from tvarray.inverse.options import PriorStrength, SolverOptions
from tvarray.inverse.priors import CallablePrior
from tvarray.inverse.solver import Solver
from tvarray.noise.estimator.estimation import resolve_noise
from tvarray.noise.local_noise import LocalNoise
from tvarray.noise.validation import NoiseTables
from tvarray.tv.scaling import Scaling, subtract_channel_means

#: A pilot reconstruction takes this many TV steps. It is repeated, up to `MAX_PILOT_COUNT` times,
#: while its residual implies less than `MIN_SIGMA_RATIO` times the sigma that it assumed.
PILOT_STEP_COUNT, MAX_PILOT_COUNT, MIN_SIGMA_RATIO = 10, 5, 0.8
#: A pilot's residual, relative to the noise. It is about 0.65 for a piecewise constant scene, and
#: texture adds to it.
RESIDUAL_FRACTION = 0.85
#: The advantage in deviance per measurement at which white noise replaces the estimated model.
MIN_DEVIANCE_GAIN = 0.1


@dataclass(frozen=True)
class Measurements:
    """`values` and `weight` are packed. `values` is 0 where `weight` is."""

    validated: ValidatedInput
    noise_tables: NoiseTables
    values: Array
    weight: Array | None


def reconstruct_image(
    validated: ValidatedInput,
    functions: tuple[ArrayFunction, ArrayFunction],
    measured: Measurements,
    options: SolverOptions,
    start: Array | None,
    denoiser: Callable[[Array, float], Array] | None,
) -> Array:
    """Return a packed image with the layout of `validated`. `start` is packed too."""
    data, prototype = measured.validated, validated.layout.pack_image(validated.image)
    operator = UserOperator(*functions, validated.layout, data.layout, prototype)
    values, norm = convert_like(measured.values, prototype), operator.norm
    data_weight, mean_weight = measured.weight, 1.0
    if data_weight is not None:  # Normalise to mean 1. The prior strength absorbs the factor.
        mean_weight = float(get_namespace(data_weight).mean(data_weight))
        data_weight = convert_like(data_weight / mean_weight, prototype)
    start = _solve_least_squares(operator, values, data_weight) if start is None else start
    scale = compute_batch_rms(subtract_channel_means(start)) or compute_batch_rms(start)
    scale = scale or compute_batch_rms(values) / norm or 1.0
    scaling, data_scaling = (Scaling(np.zeros(1), np.array([scale * k])) for k in (1, norm))
    if (weight := validated.pack_maps().weight) is not None:
        likelihood = Likelihood(data_scaling.forward(values))
        strength = PriorStrength(np.zeros(1), weight / norm**2 / mean_weight)
    else:
        maps, layout = data.pack_maps(), data.layout
        noise = resolve_noise(data.backend, maps, data.pack_image(), layout, measured.noise_tables)
        local_noise = LocalNoise(noise, layout.packed_shape[2:], layout.spacing)
        local_noise = local_noise.select_region(None, maps)
        likelihood = Likelihood.from_noise(data.backend, values, local_noise, data_scaling)
        if maps.sigma is None:
            white = DataTerm(operator, Likelihood(likelihood.measured).multiply_weight(data_weight))
            pilot = Solver(validated.backend, white, scaling, options)
            likelihood = _check_noise_estimate(pilot, start / scale, likelihood)
        strength = PriorStrength(likelihood.sigma / norm / mean_weight**0.5)
    term = DataTerm(operator, likelihood.multiply_weight(data_weight))
    prior = CallablePrior(denoiser, validated.layout, scaling) if denoiser else None
    solver = Solver(validated.backend, term, scaling, options, user_prior=prior)
    return solver.solve_problem(start / scale, strength).image


def _check_noise_estimate(pilot: Solver, start: Array, estimate: Likelihood) -> Likelihood:
    """Return `estimate`, or white noise if that explains the residual of a pilot solution better.

    The estimator expects an image. In k-space or in random projections it takes signal for noise.
    """
    xp, operator, white = get_namespace(start), pilot.data.operator, pilot.data.likelihood
    tv = replace(pilot.options.tv, tol=None)
    pilot = replace(pilot, options=SolverOptions(None, "admm", tv, PILOT_STEP_COUNT))
    scale, data_scale = float(pilot.scaling.scale[0]), float(estimate.scaling.scale[0])
    sigma = estimated_sigma = float(estimate.sigma[0]) / data_scale
    # Zeros are entries that the operator does not sample, or that the user excluded.
    known = xp.astype(white.measured != 0, start.dtype)
    count = float(xp.sum(known))
    if not (sigma and count):
        return estimate
    for _ in range(MAX_PILOT_COUNT):
        start = pilot.solve_problem(start, PriorStrength(np.array([sigma * scale]))).unknowns
        prediction = operator.forward(start)
        squares = known * white.weight * (white.measured - prediction) ** 2
        power = float(xp.sum(squares)) / count + 1e-30
        ratio = math.sqrt(power) / (RESIDUAL_FRACTION * sigma)
        sigma *= min(ratio, 1)
        if ratio > MIN_SIGMA_RATIO:
            break
    # With `squares` scaled to a mean of 1, the deviance of white noise of `sigma` is 1.
    squares = squares / power
    precision = xp.ones_like(known) * estimate.with_variance_at(prediction).weight
    precision = precision * (sigma / estimated_sigma) ** 2
    deviance = float(xp.sum(squares * precision - known * xp.log(precision))) / count
    if deviance < 1 + MIN_DEVIANCE_GAIN:
        return estimate
    return Likelihood(estimate.measured, sigma=np.array([sigma * data_scale]))


def _solve_least_squares(operator: UserOperator, values: Array, weight: Array | None) -> Array:
    """Return an approximate least-squares solution, in input units."""
    scale = compute_batch_rms(values) or 1.0
    data = DataTerm(operator, Likelihood(values / scale).multiply_weight(weight))
    zeros = get_namespace(values).zeros_like(operator.adjoint(values))
    return data.build_prox(1e-3, zeros)(zeros) * (scale / operator.norm)
