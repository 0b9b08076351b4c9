"""Selection of the prior strength and the algorithm for an inverse problem."""

import math
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from tvarray.arrays import smooth_gaussian
from tvarray.backend import (
    Array,
    Backend,
    Problem,
    convert_per_item,
    get_namespace,
    reshape_per_item,
    to_host,
)
from tvarray.inverse.algorithms import (
    Iterates,
    Restoration,
    iterate_admm,
    iterate_fista,
    iterate_hqs,
    run_iterations,
)
from tvarray.inverse.data_term import DataTerm
from tvarray.inverse.operators.base import Prox, Schedule
from tvarray.inverse.options import PriorStrength, SolverOptions
from tvarray.inverse.priors import (
    AnscombeTransform,
    CallablePrior,
    Prior,
    build_tv_prox,
    clip_to_bounds,
)
from tvarray.noise.flux_correction import distribute_residual
from tvarray.tv.scaling import Scaling
from tvarray.tv.weight import compute_unit_weight

#: Minimum sigma at which a denoiser is a useful prior, relative to the robust standard deviation.
MIN_PRIOR_SIGMA = 0.02
#: HQS: the denoiser's initial sigma.
INITIAL_SIGMA = 1.0
#: In the Anscombe domain spots sharpen slowly, so these (initial sigma, penalty) pairs are looser.
ANSCOMBE_SCHEDULE, ANSCOMBE_2D, ANSCOMBE_3D = Schedule(7, 3, 0.0), (1.0, 0.12), (1.5, 0.105)
#: Gaussian width in pixels over which flux is conserved.
FLUX_WIDTH = 8
#: Default `max_iter` for a TV prior, and for FISTA with a learned prior.
TV_MAX_ITER, FISTA_MAX_ITER = 5000, 100
#: A denoiser is slightly expansive, and momentum amplifies this where the data are uninformative.
#: FISTA therefore raises its sigma, under-relaxes its step, and shrinks towards the start.
FISTA_SIGMA_FACTOR, FISTA_RELAXATION, FISTA_SHRINKAGE = 1.6, 0.2, 0.002


@dataclass(frozen=True)
class Solver:
    """Minimises `data` plus a prior. `scaling` maps images to unit standard deviation.

    Attributes
    ----------
    robust_std : per-problem standard deviation without extreme values, in scaled units
    anscombe : the domain in which the prior acts, if not the image's
    user_prior : overrides ``options.model``
    """

    backend: Backend
    data: DataTerm
    scaling: Scaling
    options: SolverOptions
    robust_std: np.ndarray | float = 1.0
    anscombe: AnscombeTransform | None = None
    user_prior: CallablePrior | None = None

    def solve_problem(self, start: Array, strength: PriorStrength) -> Restoration:
        """Solve from `start`, which is in scaled units."""
        options, operator, tv = self.options, self.data.operator, self.options.tv
        sigma = strength.sigma / self.scaling.scale / math.sqrt(operator.lipschitz)
        sigma = np.maximum(sigma, 1e-3 * self.robust_std)
        weight = 0.0 if strength.weight is None else strength.weight
        problem, tol = tv.build_problem(start, weight, self.scaling), None
        if (prior := self.user_prior or options.build_prior(self.backend)) is None:
            if strength.weight is None:
                problem = replace(problem, weight=self._choose_tv_weight(problem, sigma))
            tol, max_iter, iterates = tv.tol, TV_MAX_ITER, self._iterate_tv(problem)
        elif options.method == "fista":
            max_iter, iterates = FISTA_MAX_ITER, self._iterate_fista(problem, prior, sigma)
        else:
            schedule = ANSCOMBE_SCHEDULE if self.anscombe else operator.schedule
            max_iter = options.max_iter or schedule.step_count
            schedule = schedule._replace(step_count=max_iter)
            iterates = self._iterate_hqs(problem, prior, sigma, schedule)
        max_iter = options.max_iter or max_iter
        unknowns, step_count = run_iterations(operator, iterates, tol, max_iter, options.progress)
        result = operator.crop_margins(unknowns)
        if prior and self.anscombe:
            result = self._correct_local_flux(unknowns, self.anscombe)
        return Restoration(tv.unscale_result(result, self.scaling), unknowns, step_count)

    def _correct_local_flux(self, image: Array, anscombe: AnscombeTransform) -> Array:
        """Crop `image`, and add back the flux that denoising in the Anscombe domain loses."""
        operator, likelihood, xp = self.data.operator, self.data.likelihood, get_namespace(image)
        residual = likelihood.measured - operator.forward(image)
        if not isinstance(likelihood.weight, float):
            residual = residual * xp.astype(likelihood.weight > 0, residual.dtype)
        image = operator.crop_margins(image)
        intensity = anscombe.compute_inverse_slope(image) ** 2
        widths = [FLUX_WIDTH / step for step in self.options.spacing]
        return image + distribute_residual(self.backend, residual, intensity, widths)

    def _choose_tv_weight(self, problem: Problem, sigma: np.ndarray) -> Array:
        """Apply a power law in `sigma` and the RMS gradient, fitted on blurred photographs."""
        backend, operator, start = self.backend, self.data.operator, problem.image
        channel_count, unit = start.shape[1], compute_unit_weight(start.shape[1], problem.spacing)
        smoothed = smooth_gaussian(backend, start, [2 / h for h in problem.spacing])
        energy = backend.gradient_energy(smoothed, problem.spacing)
        pixel_count = math.prod(energy.shape) / len(sigma)
        gradient = np.sqrt(to_host(operator.sum_per_problem(energy)) / pixel_count)
        gradient = gradient * unit / channel_count
        base = 0.37 * operator.lipschitz * unit * sigma * operator.compute_coverage() ** 0.37
        weight = convert_per_item(base * np.sqrt(sigma / np.maximum(gradient, sigma / 100)), start)
        if self.anscombe is None:
            return weight
        xp, slope = get_namespace(start), self.anscombe.compute_inverse_slope(smoothed)
        return weight / xp.clip(xp.mean(slope, axis=1, keepdims=True), 0.3, None)

    def _iterate_tv(self, problem: Problem) -> Iterates:
        start, data = problem.image, self.data.with_variance_at(problem.image)
        lipschitz = data.operator.lipschitz
        if self.options.method == "fista":
            step_size = 1 / (lipschitz * data.likelihood.compute_max_precision())
            step_size = convert_per_item(step_size, start)
            prox = build_tv_prox(self.backend, problem, step_size)
            return iterate_fista(data, prox, start, step_size)
        xp, channel = get_namespace(start), start[:, :1, ...]
        total_weight = data.operator.sum_per_problem(xp.broadcast_to(problem.weight, channel.shape))
        mean_weight = total_weight / data.operator.sum_per_problem(xp.ones_like(channel))
        penalty = reshape_per_item(xp.clip(2 * mean_weight, 1e-4 * lipschitz, lipschitz), start)
        return iterate_admm(data, build_tv_prox(self.backend, problem, 1 / penalty), start, penalty)

    def _iterate_fista(self, problem: Problem, prior: Prior, sigma: np.ndarray) -> Iterates:
        start, data = problem.image, self.data.with_variance_at(problem.image)
        precision = data.likelihood.compute_max_precision()
        sigma = np.maximum(sigma, MIN_PRIOR_SIGMA * self.robust_std)
        # Sigma scales as the step size to the power 0.5 for a quadratic prior, and 1 for TV.
        denoise = prior.build_prox(FISTA_SIGMA_FACTOR * sigma / precision**0.7)
        step_size = convert_per_item(1 / (data.operator.lipschitz * precision), start)

        def apply_prox(image: Array) -> Array:
            image = image + FISTA_RELAXATION * (denoise(image) - image)
            return clip_to_bounds(problem, image + FISTA_SHRINKAGE * (start - image))

        return iterate_fista(data, apply_prox, start, step_size)

    def _iterate_hqs(
        self, problem: Problem, prior: Prior, sigma: np.ndarray, schedule: Schedule
    ) -> Iterates:
        """Decrease the denoiser's sigma geometrically to the noise `sigma`.

        The step count is fixed because a denoiser is not an exact prox: more steps fit more noise.
        """
        initial_sigma, base_penalty = INITIAL_SIGMA, schedule.penalty
        if self.anscombe:
            is_volume = sum(map(math.isfinite, self.options.spacing)) > 2
            initial_sigma, base_penalty = ANSCOMBE_3D if is_volume else ANSCOMBE_2D

        def build_stage(step: int, prior_sigma: np.ndarray) -> tuple[Prox, Array]:
            penalty = base_penalty * self.data.operator.lipschitz * (sigma / prior_sigma) ** 2
            use_draft = schedule.step_count - step > schedule.final_step_count
            return prior.build_prox(prior_sigma, use_draft), convert_per_item(
                penalty, problem.image
            )

        warmup_count = self.data.operator.warmup_step_count
        if warmup_count and self.anscombe is None and self.data.likelihood.whitening is None:
            weight = self._choose_tv_weight(problem, sigma)
            warmup = self._iterate_tv(replace(problem, weight=weight))
            problem = replace(problem, image=next(islice(warmup, warmup_count - 1, None))[0])
            del warmup, weight  # Frees the TV dual.
        final_sigma = np.maximum(sigma, MIN_PRIOR_SIGMA * self.robust_std)
        first_sigma = np.maximum(1.5 * sigma, initial_sigma)
        sigmas = np.geomspace(first_sigma, final_sigma, schedule.step_count)
        stages = map(build_stage, range(schedule.step_count), sigmas)
        return iterate_hqs(self.data, stages, problem, self.anscombe, schedule.momentum)
