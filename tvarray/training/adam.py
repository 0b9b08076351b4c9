"""Adam with Nesterov momentum, and the learning-rate schedule."""

import numpy as np

from tvarray.backend import Array, get_namespace

BETA1, BETA2 = 0.9, 0.99
WARMUP_STEPS = 100


def compute_rate_factor(step: int, step_count: int) -> float:
    """Return the fraction of the peak rate at the zero-based `step`: linear warm-up and decay."""
    return min(1, (step + 1) / min(WARMUP_STEPS, step_count / 10)) * (1 - step / step_count)


def init_moments(parameter: np.ndarray) -> np.ndarray:
    """Return the first and second moments, stacked on axis 0."""
    return np.zeros((2, *parameter.shape), parameter.dtype)


def update_moments(moments: Array, gradient: Array) -> Array:
    second_moment = BETA2 * moments[1, ...] + (1 - BETA2) * gradient * gradient
    return get_namespace(gradient).stack([_update_first_moment(moments, gradient), second_moment])


def compute_adam_direction(
    moments: Array, gradient: Array, step: Array, epsilon: Array = 0.0
) -> Array:
    """Return the update direction, of magnitude about 1 where the gradient exceeds `epsilon`."""
    rms = (moments[1, ...] / (1 - BETA2 ** (step + 1))) ** 0.5
    return _update_first_moment(moments, gradient) / (rms + epsilon + 1e-12)


def _update_first_moment(moments: Array, gradient: Array) -> Array:
    return BETA1 * moments[0, ...] + (1 - BETA1) * gradient
