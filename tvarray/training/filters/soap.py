"""The optimiser: SOAP for the matrices, and Adam for the thresholds.

SOAP (Vyas et al.) runs Adam in the eigenbases of the gradient's row and column covariances. The
low frequencies of an image dominate the high ones, and in these bases each has its own step size.
The steps run on the device, and the host periodically refreshes the eigenvectors.
"""

from typing import TypeAlias

import numpy as np

from tvarray.backend import Array, Backend, get_namespace, reshape_per_item, sum_per_item
from tvarray.training.adam import compute_adam_direction, init_moments, update_moments
from tvarray.training.filters.parameters import Parameters

#: Multiples of the learning rate.
RATE_FACTORS = {
    "analysis": 0.75,
    "synthesis": 0.75,
    "threshold": 3.0,
    "gather": 0.7,
    "spread": 3.0,
    "blur": 0.6,
}
COVARIANCE_DECAY = 0.98
#: The eigenvectors change quickly in the first `EARLY_STEPS`, and are then refreshed more often.
EARLY_STEPS, EARLY_REFRESH_INTERVAL, REFRESH_INTERVAL = 250, 10, 50
#: Adam's epsilon relative to the gradient norm. It prevents amplification of rounding errors.
RELATIVE_EPSILON = 1e-4
#: Applied to the matrices of gated networks, which otherwise drift in flat directions of the loss.
WEIGHT_DECAY = 0.02
SIDES = ("rows", "columns")

#: The state of one parameter. Each of `SIDES` holds a covariance stacked with its eigenvectors,
#: and "moments" holds Adam's moments in those bases.
OptimiserState: TypeAlias = dict[str, Array]
OptimiserStates: TypeAlias = dict[str, OptimiserState]


def init_state(name: str, parameter: np.ndarray) -> OptimiserState:
    if name == "threshold":
        return {"moments": init_moments(parameter)}
    matrices = _as_matrices(parameter)
    state = {"moments": init_moments(matrices)}
    for side, length in zip(SIDES, matrices.shape[1:], strict=True):
        basis = np.tile(np.eye(length, dtype=parameter.dtype), (len(parameter), 1, 1))
        state[side] = np.stack([0 * basis, basis])
    return state


def update_parameters(
    backend: Backend,
    parameters: Parameters,
    states: OptimiserStates,
    gradients: Parameters,
    step: Array,
    rate: Array,
) -> tuple[Parameters, OptimiserStates]:
    new_parameters, new_states = {}, {}
    is_gated = "spread" in parameters
    for name, values in parameters.items():
        grad, state = gradients[name], states[name]
        if is_gated:  # With gates, a high-contrast crop can give a very large gradient.
            grad = grad / (_compute_layer_norms(grad) + 1e-20)
        if name == "threshold":
            state = {"moments": update_moments(state["moments"], grad)}
            direction = RATE_FACTORS[name] * compute_adam_direction(state["moments"], grad, step)
        else:
            state, direction = _compute_soap_step(backend, state, _as_matrices(grad), step)
            direction = RATE_FACTORS[name] * get_namespace(grad).reshape(direction, grad.shape)
            direction = direction + WEIGHT_DECAY * is_gated * values
        new_parameters[name], new_states[name] = values - rate * direction, state
    return new_parameters, new_states


def get_next_refresh_step(step: int) -> int:
    interval = EARLY_REFRESH_INTERVAL if step < EARLY_STEPS else REFRESH_INTERVAL
    return interval * (step // interval + 1)


def update_eigenvectors(state: OptimiserState) -> OptimiserState:
    """Recompute the eigenvectors on the host, and rotate the moments into the new bases."""
    if SIDES[0] not in state or not all(np.isfinite(array).all() for array in state.values()):
        return state
    mean, square = state["moments"]
    sides = {}
    for side in SIDES:
        covariance, old_basis = state[side]
        basis = np.linalg.eigh(covariance).eigenvectors
        rotation = basis.mT @ old_basis
        mean, square = (rotation @ mean).mT, (rotation**2 @ square).mT
        sides[side] = np.stack([covariance, basis])
    return {"moments": np.stack([mean, square])} | sides


def _compute_soap_step(
    backend: Backend, state: OptimiserState, grad: Array, step: Array
) -> tuple[OptimiserState, Array]:
    """Return the new state and the direction, for `grad` of shape (layers, rows, columns)."""
    xp, matmul = get_namespace(grad), backend.matmul
    sides = {}
    for side, matrix in zip(SIDES, (grad, grad.mT), strict=True):
        covariance = state[side][0, ...]
        covariance = covariance + (1 - COVARIANCE_DECAY) * (matmul(matrix, matrix.mT) - covariance)
        sides[side] = xp.stack([covariance, state[side][1, ...]])
    left, right = (state[side][1, ...] for side in SIDES)
    rotated = matmul(matmul(left.mT, grad), right)
    moments = update_moments(state["moments"], rotated)
    epsilon = RELATIVE_EPSILON * _compute_layer_norms(grad)
    direction = compute_adam_direction(moments, rotated, step, epsilon)
    return {"moments": moments} | sides, matmul(matmul(left, direction), right.mT)


def _compute_layer_norms(stack: Array) -> Array:
    return reshape_per_item(sum_per_item(stack * stack) ** 0.5, stack)


def _as_matrices(stack: Array) -> Array:
    return get_namespace(stack).reshape(stack, (*stack.shape[:2], -1))
