"""The primitives on PyTorch's convolutions and in-place operations."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch.nn.functional import conv2d, conv_transpose2d, pad
from torch.nn.grad import conv2d_weight

from tvarray.backend import (
    Array,
    Backend,
    Differentiable,
    Gate,
    Layer,
    Problem,
    State,
    Step,
    is_transformed_tensor,
)
from tvarray_torch import autograd, dual_steps


class TorchBackend(Backend):
    """Leaves each tensor on its device, and treats a NumPy array as a CPU tensor."""

    name = "torch"
    defers_to_device = True

    @contextmanager
    def scope(self, array: Array) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().scope(array))
            device_type = array.device.type if isinstance(array, torch.Tensor) else "cpu"
            if torch.amp.is_autocast_available(device_type):
                # Half precision cannot resolve the noise of an image with high contrast.
                stack.enter_context(torch.autocast(device_type, enabled=False))
            yield

    def asarray(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            # Copy, because PyTorch rejects read-only arrays and negative strides.
            return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
        if isinstance(array, torch.Tensor):
            return array
        raise TypeError(
            f"The {self.name} backend takes PyTorch tensors and NumPy arrays, got "
            f"{type(array).__name__}. Convert the array, or omit backend=."
        )

    def run_differentiable(self, function: Differentiable, arrays: Sequence[Array]) -> Array:
        return autograd.run_on_kernels(self, function, arrays)

    def dual_steps(
        self,
        problem: Problem,
        state: State,
        steps: Sequence[Step],
        active: np.ndarray | None = None,
    ) -> tuple[State, Array]:
        tensors = problem.image, problem.weight, *(problem.bounds or ()), *state
        if not any(tensor.requires_grad or is_transformed_tensor(tensor) for tensor in tensors):
            state, steps = dual_steps.take_steps(problem, state, steps, active), ()
        return super().dual_steps(problem, state, steps, active)

    def smooth(self, image: Array, axis: int, taps: Array) -> Array:
        planes = image.reshape(-1, 1, image.shape[axis], math.prod(image.shape[axis + 1 :]))
        extended = pad(planes, (0, 0, len(taps) // 2, len(taps) // 2), "replicate")
        return conv2d(extended, taps[None, None, :, None]).reshape(image.shape)

    def analyse(self, image: Array, bank: Array, onto: Array | None = None) -> Array:
        responses = conv2d(image, bank)
        return responses if onto is None else onto + responses

    def synthesise(self, dual: Array, bank: Array, onto: Array | None = None) -> Array:
        image = conv_transpose2d(dual, bank)
        return image if onto is None else onto + image

    def filter_gradient(self, image: Array, dual: Array) -> Array:
        size = image.shape[2] - dual.shape[2] + 1
        return conv2d_weight(image, (dual.shape[1], image.shape[1], size, size), dual)

    def blur(self, activity: Array, bank: Array) -> Array:
        return conv_transpose2d(activity, bank, padding=1)

    def frame(self, planes: Array) -> Array:
        return pad(planes, (1, 1, 1, 1))

    def layer(
        self,
        image: Array,
        bank: Array,
        dual: Array | None,
        threshold: Array,
        gate: Gate | None,
        keep: bool,
    ) -> Layer:
        z, limit, activity = self.analyse(image, bank, dual), threshold[:, None, None], None
        if gate is not None:
            logit = conv2d(gate.activity, gate.spread[..., None, None])
            limit = torch.addcmul(limit, limit * logit, torch.rsqrt(1 + logit * logit))
            activity = self.analyse(z.abs(), gate.gather[..., None, None], gate.activity)
        return Layer(z.clamp(-limit, limit), activity, z if keep else None)
