"""Autograd through tvarray's own forward and backward passes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from tvarray.backend import (
    Array,
    Backend,
    Differentiable,
    is_transformed_tensor,
    to_namespace_of,
    use_backend,
)


def run_on_kernels(backend: Backend, function: Differentiable, tensors: Sequence[Array]) -> Array:
    """Run `function` on `backend`, or on the kernels of the device if autograd needs a tape."""
    needs_tape = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if not needs_tape or any(map(is_transformed_tensor, tensors)):
        return function.forward(backend, tensors, None)
    return _KernelFunction.apply(backend, function, *tensors)


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, function: Differentiable, *tensors: Array) -> Array:
        tape: list[Array] = []
        with _use_kernels(tensors[0]) as kernels:
            result = function.forward(kernels, _share_memory(kernels, tensors), tape)
            result = to_namespace_of(result, tensors[0])
            saved = _to_tensors(tape, result)
        ctx.backend, ctx.function, ctx.input_count = backend, function, len(tensors)
        # Unlike attributes, saved tensors are freed after the backward pass, and can be recomputed
        # by `torch.utils.checkpoint`.
        ctx.save_for_backward(*tensors, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, grad_result: Array) -> tuple[Array, ...]:
        saved, count, needs_grad = ctx.saved_tensors, ctx.input_count, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or is_transformed_tensor(grad_result):
            grads = _differentiate_operations(ctx.backend, ctx.function, saved[:count], grad_result)
            return None, None, *grads
        with _use_kernels(grad_result) as kernels:
            *arrays, grad_copy = _share_memory(kernels, [*saved, grad_result.clone()])
            inputs, tape = arrays[:count], arrays[count:]
            grads = ctx.function.backward(kernels, inputs, tape, grad_copy, needs_grad)
            return None, None, *_to_tensors(grads, grad_result)


def _use_kernels(tensor: Array) -> AbstractContextManager[Backend]:
    """Enter the backend that `tensor` would get if it needed no gradient."""
    return use_backend(tensor.new_empty(1), None)


def _differentiate_operations(
    backend: Backend, function: Differentiable, tensors: Sequence[Array], grad_result: Array
) -> list[Array]:
    """Recompute with PyTorch's operations, which support higher derivatives and batching."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), backend.scope(tensors[0]):
        # A view is a new node, so a tensor that depends on another gets a partial derivative.
        views = [tensor.view_as(tensor) for tensor in tensors]
        result = function.forward(backend, views, None)
    inputs = [view for view in views if view.requires_grad]
    options = {"create_graph": create_graph, "allow_unused": True}
    grads = iter(torch.autograd.grad(result, inputs, grad_result, **options))
    return [next(grads) if view.requires_grad else None for view in views]


def _share_memory(kernels: Backend, tensors: Sequence[Array]) -> list[Array]:
    return [
        None if tensor is None else kernels.asarray(tensor.detach().resolve_neg())
        for tensor in tensors
    ]


def _to_tensors(arrays: Sequence[Array], like: Array) -> list[Array]:
    return [None if array is None else to_namespace_of(array, like) for array in arrays]
