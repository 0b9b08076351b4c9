"""Refinement and calibration of weight models on the squared error.

The hybrid method's loss is only an upper bound on that error. It matches the TV of the result to
that of the clean image, which under-smooths photographs.
"""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tvarray.backend import (
    Array,
    Backend,
    Problem,
    convert_like,
    convert_per_item,
    get_namespace,
    to_host,
)
from tvarray.models.weights.features import append_ones, compute_local_features
from tvarray.models.weights.local import LocalWeights
from tvarray.models.weights.patches import PatchWeights
from tvarray.progress import Progress, ProgressCallback
from tvarray.training.adam import (
    compute_adam_direction,
    compute_rate_factor,
    init_moments,
    update_moments,
)
from tvarray.training.dataset import TrainingDataset
from tvarray.tv.memory_store import run_fixed_steps
from tvarray.tv.weight import compute_unit_weight

LearnedWeights = TypeVar("LearnedWeights", LocalWeights, PatchWeights)

#: Dual steps that approximate a converged solve.
SOLVER_STEP_COUNT = 40
BATCH_SIZE, LEARNING_RATE, FINITE_DIFFERENCE_STEP = 8, 0.02, 0.3
#: Minimum relative MSE reduction over the best constant; a smaller one may be sampling error.
MIN_MSE_REDUCTION = 0.005
SCALE_BOUNDS = (0.05, 5.0)


def refine_model(
    backend: Backend,
    model: LocalWeights,
    dataset: TrainingDataset,
    shape: tuple[int, ...],
    step_count: int,
    rng: np.random.Generator,
    progress: ProgressCallback | None,
) -> LocalWeights:
    """Minimise the squared error over all slopes and heights with Adam."""
    spacing = dataset.spacing
    unit = compute_unit_weight(len(dataset.clean[0]), spacing)
    # Whitening the features makes one learning rate suit all directions.
    initial_crops = dataset.to_device(dataset.sample_crops(4 * BATCH_SIZE, shape, rng)[1], backend)
    sample = to_host(compute_ramp_inputs(backend, initial_crops, spacing)).astype(float)
    eigenvalues, eigenvectors = np.linalg.eigh(sample.T @ sample / len(sample))
    basis = eigenvectors / np.sqrt(eigenvalues + 1e-3)
    parameters = [model.slopes[0] @ np.linalg.inv(basis).T, model.heights[0].astype(float)]
    moments = [init_moments(p) for p in parameters]

    for step in range(step_count):
        *crops, sigma = dataset.sample_crops(BATCH_SIZE, shape, rng)
        clean, noisy = (dataset.to_device(crop, backend) for crop in crops)
        xp = get_namespace(noisy)
        inputs = compute_ramp_inputs(backend, noisy, spacing) @ convert_like(basis, noisy)
        slopes, heights = (convert_like(p, noisy) for p in parameters)
        preactivations = inputs @ slopes.T
        ramps = append_ones(xp.clip(preactivations, 0.0, 1.0))
        total = ramps @ heights
        weight = xp.reshape(unit * xp.clip(total, 0.0, None), (BATCH_SIZE, 1, *shape))

        grad_weight = _compute_error_gradient(backend, Problem(noisy, weight, spacing), clean)
        item_weights = convert_per_item(sigma / sigma.mean(), noisy)
        grad_total = xp.reshape(item_weights * grad_weight, (-1,))
        grad_total = xp.where((total > 0) | (grad_total < 0), grad_total, 0.0)
        is_linear = xp.astype(ramps[:, :-1] == preactivations, preactivations.dtype)
        grad_slopes = heights[:-1, None] * (is_linear.T @ (grad_total[:, None] * inputs))
        for index, gradient in enumerate(map(to_host, (grad_slopes, grad_total @ ramps))):
            moments[index] = update_moments(moments[index], gradient)
            direction = compute_adam_direction(moments[index], gradient, step)
            parameters[index] -= LEARNING_RATE * compute_rate_factor(step, step_count) * direction
        if progress:
            progress(Progress(step + 1, step_count))
    slopes, heights = (p.astype(np.float32)[None] for p in (parameters[0] @ basis.T, parameters[1]))
    return replace(model, slopes=slopes, heights=heights)


def calibrate_model(
    backend: Backend, model: LearnedWeights, spacing: tuple[float, ...], clean: Array, noisy: Array
) -> tuple[LearnedWeights, dict[str, float]]:
    """Scale the model, and blend it with a constant, to minimise the error on validation crops.

    Also returns its MSE and that of the best constant, in units of the noise variance.
    """
    from scipy.optimize import minimize_scalar

    xp, unit = get_namespace(noisy), compute_unit_weight(noisy.shape[1], spacing)
    weight = model.predict_weight(backend, noisy, spacing)
    mean = float(xp.mean(weight)) / unit

    def fit_blend(fraction: float) -> tuple[float, float, float]:
        factor, constant = (fraction / mean, 1 - fraction) if mean > 0 else (0.0, 1.0)

        def compute_mse(log_scale: float) -> float:
            blended = math.exp(log_scale) * (factor * weight + constant * unit)
            result = _solve_tv(backend, Problem(noisy, blended, spacing), 2 * SOLVER_STEP_COUNT)
            return float(xp.mean((result - clean) ** 2))

        best = minimize_scalar(compute_mse, bounds=np.log(SCALE_BOUNDS), options={"xatol": 0.01})
        return float(best.fun), math.exp(best.x) * factor, math.exp(best.x) * constant

    constant = fit_blend(0.0)
    blend = min(fit_blend(fraction) for fraction in (0.25, 0.5, 0.75, 1.0))
    error, *scales = blend if blend[0] < (1 - MIN_MSE_REDUCTION) * constant[0] else constant
    return model.rescale_weight(*scales), {"error": error, "constant_error": constant[0]}


def compute_ramp_inputs(backend: Backend, noisy: Array, spacing: tuple[float, ...]) -> Array:
    """Return the fourth roots of the local features and a constant 1, (pixels, features + 1)."""
    xp, features = get_namespace(noisy), compute_local_features(backend, noisy, spacing)
    inputs = xp.moveaxis(xp.sqrt(xp.sqrt(features)), 1, -1)
    return append_ones(xp.reshape(inputs, (-1, features.shape[1])))


def _compute_error_gradient(backend: Backend, problem: Problem, clean: Array) -> Array:
    """Return the gradient of ``½‖u − clean‖²`` with respect to the weight map, by two more solves.

    The optimal TV objective has the derivatives ``|∇u|`` (weight) and ``image − u`` (image).
    Mixed derivatives commute, so ``∂u/∂weight`` is the adjoint of ``−∂|∇u|/∂image``.
    """
    xp = get_namespace(clean)
    perturbation = FINITE_DIFFERENCE_STEP * (_solve_tv(backend, problem, SOLVER_STEP_COUNT) - clean)

    def compute_gradient_norm(image: Array) -> Array:
        result = _solve_tv(backend, replace(problem, image=image), SOLVER_STEP_COUNT)
        return xp.sqrt(backend.gradient_energy(result, problem.spacing))

    lower = compute_gradient_norm(problem.image - perturbation)
    upper = compute_gradient_norm(problem.image + perturbation)
    return (lower - upper) / (2 * FINITE_DIFFERENCE_STEP)


def _solve_tv(backend: Backend, problem: Problem, step_count: int) -> Array:
    return run_fixed_steps(backend, problem, None, step_count)[0].result
