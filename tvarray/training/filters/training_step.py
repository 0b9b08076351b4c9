"""Training steps that run on the device without synchronisation.

A step is a function of one vector that holds the parameters, the optimiser state and the batch, so
a GPU can replay it as a graph. The host waits only after a sequence of steps.
"""

from collections.abc import Iterable

from tvarray.backend import Array, concatenate_flat, get_namespace, split_flat, to_host
from tvarray.training.filters.checkpoint import TrainingState
from tvarray.training.filters.loss import MSELoss
from tvarray.training.filters.parameters import Parameters, compute_parameter_gradient, to_network
from tvarray.training.filters.soap import OptimiserStates, update_parameters


class TrainingStep:
    """The optimiser step on `loss`, for states with the array shapes of `state`."""

    def __init__(self, loss: MSELoss, state: TrainingState) -> None:
        self._loss = loss
        self._keys = {name: list(state.optimiser_states[name]) for name in state.parameters}
        arrays = self._flatten_state(state.parameters, state.optimiser_states)
        self._shapes = [array.shape for array in arrays]
        self._step = loss.backend.repeated(self._compute_step)

    def run_steps(self, state: TrainingState, batches: Iterable[Array]) -> TrainingState:
        """Take one step for each vector from `BatchLoader.iterate_batches`."""
        arrays = self._flatten_state(state.parameters, state.optimiser_states)
        vector, losses = self._loss.upload_vector(arrays), []
        for batch in batches:
            result = self._step(get_namespace(vector).concat([vector, batch]))
            vector = result[:-1]
            losses.append(1.0 * result[-1:])  # Copy, since the next step may overwrite `result`.
        vector = to_host(concatenate_flat([vector, *losses]))
        *arrays, host_losses = split_flat(vector, [*self._shapes, (len(losses),)])
        return state.record_steps(*self._unpack_state(arrays), host_losses.tolist())

    def _compute_step(self, vector: Array) -> list[Array]:
        loss, count = self._loss, len(self._shapes)
        arrays = split_flat(vector, [*self._shapes, (), (), *loss.batch_shapes])
        parameters, states = self._unpack_state(arrays[:count])
        step, rate, *batch = arrays[count:]
        error, grad_network = loss.compute_gradient(to_network(parameters, loss.cells), *batch)
        grads = compute_parameter_gradient(parameters, grad_network, loss.cells)
        parameters, states = update_parameters(loss.backend, parameters, states, grads, step, rate)
        return [*self._flatten_state(parameters, states), error]

    def _flatten_state(self, parameters: Parameters, states: OptimiserStates) -> list[Array]:
        state_arrays = [states[name][key] for name, keys in self._keys.items() for key in keys]
        return [parameters[name] for name in self._keys] + state_arrays

    def _unpack_state(self, arrays: Iterable[Array]) -> tuple[Parameters, OptimiserStates]:
        iterator = iter(arrays)
        parameters = {name: next(iterator) for name in self._keys}
        states = {name: {key: next(iterator) for key in keys} for name, keys in self._keys.items()}
        return parameters, states
