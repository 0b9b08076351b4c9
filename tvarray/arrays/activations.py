"""Activation functions of the small networks that run on any array library."""

from array_api_compat import is_torch_array

from tvarray.backend import Array, get_namespace


def apply_relu(inputs: Array) -> Array:
    if is_torch_array(inputs):  # The backward pass of PyTorch's `maximum` is slow.
        return inputs.relu()
    return get_namespace(inputs).maximum(inputs, 0.0)


def apply_sigmoid(inputs: Array) -> Array:
    """Use tanh, which cannot overflow."""
    return (1 + get_namespace(inputs).tanh(inputs / 2)) / 2
