"""The forward and the backward pass of the unrolled network (Kamilov, Mansour and Liu).

Layer ``t`` is a dual FISTA step of TV, with learned filters ``A`` and ``B`` for the gradient.
From ``x = y``, the noisy image, and ``s = 0``::

    z = s + Aₜ x                          the preactivation
    g = clip(z, ±bₜ)                      the dual
    s = g + βₜ (g − previous g)           the look-ahead point
    x = y − Bₜᵀ s                         the image; the last layer gives the noise, Bₜᵀ s

With gates, the activity maps ``e`` modulate the thresholds per pixel::

    e = blurₜ(e);    bₜ = thresholdₜ · (1 + d / √(1 + d²)), d = spreadₜ e;    e = e + gatherₜ |z|

With multi-plane filters, each plane is in two slabs, and ``Bᵀ`` sums its two syntheses.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvarray.backend import (
    Array,
    Backend,
    Gate,
    LayerParams,
    LayerState,
    concatenate_flat,
    get_dtype_and_device,
    get_dual_shape,
    get_namespace,
)
from tvarray.models.filters.network import Network


def predict_noise(
    backend: Backend,
    network: Network,
    noisy: Array,
    item_count: int = 1,
    tape: list[LayerState] | None = None,
) -> Array:
    """Return the noise in `noisy`, the result of `split_cells` on stacks with sigma 1.

    `tape` receives the initial state and each layer's output, for `backpropagate_layers`.
    """
    state, is_taped = LayerState(noisy, _init_activity(network, noisy)), tape is not None
    for params in network.layers:
        if tape is not None:
            tape.append(state)
        y = None if params is network.layers[-1] else noisy
        if network.cells.planes == 1:
            state = backend.advance(state, params, y, is_taped)  # z, g, s and x, in one pass
        else:
            state = backend.advance(state, params, None, is_taped)
            state = state._replace(image=backend.overlap(state.image, item_count, y))
    if tape is not None:
        tape.append(state)
    return state.image


def backpropagate_layers(
    backend: Backend,
    network: Network,
    grad_noise: Array,
    item_count: int,
    tape: list[LayerState],
    *,
    needs_input: bool = False,
    needs_weights: bool = True,
) -> tuple[Array, Network | None]:
    """Return the gradients of the input of `predict_noise` and of `network`, or None for either.

    `grad_noise`, the gradient of the result, may be overwritten.
    """
    grad_x, grad_z, grad_next_s, grads = grad_noise, None, None, []
    grad_y: Array = 0.0
    grad_e = _init_activity(network, grad_noise)
    beta = [*network.momentum, 0.0, 0.0]
    for t, params in reversed(list(enumerate(network.layers))):
        layer_input, layer_output = tape[t], tape[t + 1]
        # x = y − Bᵀs, and the next layer's z = s + …
        if network.cells.planes > 1:
            grad_x = backend.overlap(grad_x, item_count)
        grad_g = grad_s = backend.analyse(grad_x, params.synthesis, grad_z)
        if network.momentum:  # s = (1 + β) g − …, and the next layer's s = … − β g
            grad_following = grad_s if grad_next_s is None else grad_next_s
            grad_g, grad_next_s = (
                backend.combine(1 + beta[t], grad_s, -beta[t + 1], grad_following),
                grad_s,
            )
        # g = clip(z, ±b)
        gate = None if grad_e is None else Gate(layer_output.blurred, params.spread, params.gather)
        grad_z, grad_threshold, grad_gate = backend.layer_gradient(
            layer_output.preactivation, params.threshold, gate, grad_g, grad_e
        )
        if grad_gate is not None:  # e = blur(e)
            grad_blurred = backend.frame(grad_gate.activity)
            grad_e = backend.analyse(grad_blurred, params.blur)
        if needs_weights:
            grad_analysis = backend.filter_gradient(layer_input.image, grad_z)
            grad_synthesis = backend.filter_gradient(grad_x, layer_output.ahead)
            grad_gates: tuple[Array, ...] = ()
            if grad_gate is not None:
                grad_blur = backend.filter_gradient(grad_blurred, layer_input.activity)
                grad_gates = grad_gate.spread, grad_gate.gather, grad_blur
            grads.append(LayerParams(grad_analysis, grad_synthesis, grad_threshold, *grad_gates))
        # z = s + A x, where every x is y plus other terms
        grad_x = backend.synthesise(grad_z, params.analysis) if t or needs_input else None
        grad_y = grad_y + grad_x if needs_input else None
    return grad_y, _stack_layers(network, grads[::-1]) if needs_weights else None


class NetworkFunction(NamedTuple):
    """`predict_noise` as a `Differentiable` of its input and of ``network.arrays``."""

    network: Network
    item_count: int

    def forward(self, backend: Backend, arrays: Sequence[Array], tape: list[Array] | None) -> Array:
        states: list[LayerState] | None = None if tape is None else []
        network = self.network.with_arrays(arrays[1:])
        noise = predict_noise(backend, network, arrays[0], self.item_count, states)
        if tape is not None and states:
            states[-1] = states[-1]._replace(image=None)  # The caller may overwrite the result.
            tape.extend(array for state in states for array in state)
        return noise

    def backward(
        self,
        backend: Backend,
        arrays: Sequence[Array],
        tape: Sequence[Array],
        grad_result: Array,
        needs_grad: Sequence[bool],
    ) -> list[Array]:
        network, length = self.network.with_arrays(arrays[1:]), len(LayerState._fields)
        states = [LayerState(*tape[i : i + length]) for i in range(0, len(tape), length)]
        needs = {"needs_input": needs_grad[0], "needs_weights": any(needs_grad[1:])}
        grad_noisy, grad_network = backpropagate_layers(
            backend, network, grad_result, self.item_count, states, **needs
        )
        grad_weights = grad_network.arrays.values() if grad_network else [None] * len(arrays[1:])
        return [grad_noisy, *grad_weights]


def _stack_layers(network: Network, layers: list[LayerParams]) -> Network:
    """Invert `Network.layers`, with operations that a CUDA graph can record."""
    xp = get_namespace(network.analysis)
    arrays = (
        xp.reshape(concatenate_flat([getattr(layer, name) for layer in layers]), array.shape)
        for name, array in network.arrays.items()
    )
    return Network(*arrays).with_negated_synthesis()


def _init_activity(network: Network, image: Array) -> Array | None:
    if network.gather is None:
        return None
    slab_count, _, *grid = get_dual_shape(image, network.layers[0].analysis)
    shape = slab_count, network.gate_count, *grid
    return get_namespace(image).zeros(shape, **get_dtype_and_device(image))
