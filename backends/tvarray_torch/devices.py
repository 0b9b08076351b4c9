"""The backends that copy NumPy arrays to one type of accelerator."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tvarray.backend import Array, get_widest_float
from tvarray_torch.backend import TorchBackend

#: PyTorch's device type for each backend. Its ROCm builds call AMD GPUs "cuda".
DEVICE_TYPES = {"mps": "mps", "rocm": "cuda", "xpu": "xpu"}
SINGLE_PRECISION = {"float64": "float32", "complex128": "complex64"}


class DeviceBackend(TorchBackend):
    """The backend `name` of `DEVICE_TYPES`. Raises RuntimeError if there is no such device."""

    offloads = True
    batch_pixels = 2**22
    check_steps = 16

    def __init__(self, name: str) -> None:
        self.name, self.device_type = name, DEVICE_TYPES[name]
        self._runtime = getattr(torch, self.device_type)
        if not self._runtime.is_available() or (name == "rocm" and torch.version.hip is None):
            raise RuntimeError(f"PyTorch {torch.__version__} finds no {name} device.")
        self._has_float64 = get_widest_float(torch.empty(0, device=self.device_type)).itemsize == 8

    @contextmanager
    def scope(self, array: Array) -> Iterator[None]:
        is_tensor = isinstance(array, torch.Tensor)
        with super().scope(array if is_tensor else torch.empty(0, device=self.device_type)):
            yield

    def asarray(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            if not self._has_float64:
                array = array.astype(
                    SINGLE_PRECISION.get(array.dtype.name, array.dtype), copy=False
                )
            return super().asarray(array).to(self.device_type)
        if isinstance(array, torch.Tensor) and array.device.type != self.device_type:
            raise TypeError(
                f"The {self.name} backend takes NumPy arrays and tensors on {self.device_type}, "
                f"got a tensor on {array.device}. Move the tensor, or omit backend=."
            )
        return super().asarray(array)

    def free_memory(self) -> float:
        runtime = self._runtime
        if self.name == "mps":
            return float(runtime.recommended_max_memory() - runtime.current_allocated_memory())
        total_bytes = runtime.get_device_properties(runtime.current_device()).total_memory
        return float(total_bytes - runtime.memory_allocated())
