"""The backends on PyTorch's own operations: one for tensors on any device, and one per device."""

from importlib.util import find_spec

from tvarray.backend import Backend


def load() -> Backend:
    """Return the backend that leaves each tensor on its device."""
    _require_torch()
    from tvarray_torch.backend import TorchBackend

    return TorchBackend()


def load_mps() -> Backend:
    return _load_device_backend("mps")


def load_rocm() -> Backend:
    return _load_device_backend("rocm")


def load_xpu() -> Backend:
    return _load_device_backend("xpu")


def _load_device_backend(name: str) -> Backend:
    _require_torch()
    from tvarray_torch.devices import DeviceBackend

    return DeviceBackend(name)


def _require_torch() -> None:
    if find_spec("torch") is None:
        raise RuntimeError("PyTorch is not installed: install tvarray with its 'torch' extra.")
