"""The public functions on the PyTorch backend, on a CPU that imitates an accelerator."""

from functools import partial
from types import SimpleNamespace as Module

import numpy as np
import pytest

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, compute_rms, load_camera
from tvarray.backend import get_namespace, to_host

IMAGE = add_noise(load_camera(48), 20).astype(np.float32)
STACK = add_noise(np.stack([load_camera(24)] * 8), 20).astype(np.float32)
SERIES = add_noise(np.sin(np.arange(40))[:, None, None] * load_camera(16), 20).astype(np.float32)
TRAIN_WEIGHTS = partial(tva.train_weights, patch=8, patches=4, tol=0.1, calibrate=False)


def run_trainer(trainer, image, backend, **options):
    model = trainer([image], sigma=20, steps=3, backend=backend, **options)
    return tva.denoise(image, sigma=20, model=model, backend=backend)


CALLS = {
    "TV": (partial(tva.denoise_tv, weight=15, tol=1e-3, bounds=(0, 200)), IMAGE),
    "TV, 1-D": (partial(tva.denoise_tv, weight=15, tol=1e-2), IMAGE[0]),
    "TV, automatic weight": (partial(tva.denoise_tv, tol=1e-3), IMAGE),
    "TV, int32": (partial(tva.denoise_tv, weight=15, tol=1e-3), IMAGE.astype(np.int32)),
    "TV, complex": (partial(tva.denoise_tv, weight=15, tol=1e-3), IMAGE + 1j * IMAGE.T),
    "denoise": (tva.denoise, IMAGE),
    "denoise, NaN": (tva.denoise, np.where(np.eye(48), np.nan, IMAGE)),
    "denoise, series": (partial(tva.denoise, time_axis=0), STACK),
    "denoise, low rank": (partial(tva.denoise, time_axis=0, model="low-rank"), SERIES),
    "denoise, local TV": (partial(tva.denoise, model="local-tv"), IMAGE),
    "deconvolve": (partial(tva.deconvolve, psf=np.ones((3, 3))), IMAGE),
    "inpaint": (partial(tva.inpaint, mask=np.eye(48, dtype=bool)), IMAGE),
    "train_filters": (partial(run_trainer, tva.train_filters, layers=2, batch=2, crop=16), IMAGE),
    "train_weights": (partial(run_trainer, TRAIN_WEIGHTS, kind="constant"), IMAGE),
}


@pytest.fixture
def torch():
    return requirements.require_module("torch")


@pytest.fixture
def reject_float64(torch, monkeypatch):
    """Return a context in which creating a float64 tensor raises, as it does on MPS."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class RejectFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            is_double = getattr(result, "dtype", None) in (torch.float64, torch.complex128)
            # lift_fresh wraps host memory, before any transfer to a device.
            if is_double and operation is not torch.ops.aten.lift_fresh.default:
                raise TypeError(f"{operation} gave {result.dtype}, which the device lacks.")
            return result

    monkeypatch.setattr(torch.Tensor, "__array__", None)  # Only a CPU tensor converts implicitly.
    return RejectFloat64


@pytest.fixture
def build_mps_backend(torch, monkeypatch):
    """Return a constructor of the mps backend, with the CPU in place of the device."""
    from tvarray_torch import devices

    monkeypatch.setitem(devices.DEVICE_TYPES, "mps", "cpu")
    monkeypatch.setattr(torch.cpu, "recommended_max_memory", lambda: 2**31, raising=False)
    monkeypatch.setattr(torch.cpu, "current_allocated_memory", lambda: 2**30, raising=False)
    return partial(devices.DeviceBackend, "mps")


@pytest.mark.parametrize("name", CALLS)
def test_tensor_needs_no_float64(torch, reject_float64, name):
    call, image = CALLS[name]
    with reject_float64():
        result = call(torch.from_numpy(image), backend="torch")
    assert result.dtype in (torch.float32, torch.complex64)
    difference = np.abs(to_host(result) - call(image, backend="portable"))
    assert compute_rms(difference[np.isfinite(image)]) < 0.2


@pytest.mark.parametrize(
    ("name", "dtype"), [("TV", ">f4"), ("denoise", "uint16"), ("deconvolve", "float64")]
)
def test_host_array_is_offloaded_and_returned(build_mps_backend, reject_float64, name, dtype):
    call, image = CALLS[name][0], IMAGE.clip(0).astype(dtype)[::-1]
    with reject_float64():
        result = call(image, backend=build_mps_backend())
    assert (type(result), result.dtype) == (np.ndarray, np.float32)
    assert compute_rms(result - call(image, backend="portable")) < 0.2


def test_device_backend_rejects_tensor_on_other_device(torch, build_mps_backend):
    with pytest.raises(TypeError, match="got a tensor on meta"):
        build_mps_backend().asarray(torch.empty(3, device="meta"))


@pytest.mark.parametrize("name", ["mps", "rocm", "xpu"])
def test_device_backend_reports_absence_or_free_memory(torch, monkeypatch, name):
    from tvarray_torch import devices

    runtime = Module(is_available=lambda: False, current_device=lambda: 0)
    runtime.get_device_properties = lambda _: Module(total_memory=5)
    runtime.recommended_max_memory = lambda: 5
    runtime.current_allocated_memory = runtime.memory_allocated = lambda: 2
    monkeypatch.setitem(devices.DEVICE_TYPES, name, "cpu")
    monkeypatch.setattr(torch, "cpu", runtime)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(RuntimeError, match=f"finds no {name} device"):
        devices.DeviceBackend(name)
    runtime.is_available = lambda: True
    assert devices.DeviceBackend(name).free_memory() == 3


def test_tensor_on_device_without_kernels_selects_torch(torch, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda _: (8, 0))  # Apple's Metal.
    assert tva.solve_tv(torch.from_numpy(IMAGE), 20).backend == "torch"


@pytest.mark.parametrize("name", ["eigh", "eigvalsh"])
def test_mps_eigendecomposition_runs_on_cpu(torch, monkeypatch, name):
    matrix = torch.empty(2, 2, device="meta")
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda _: torch.eye(3))
    result = getattr(get_namespace(matrix).linalg, name)(matrix)
    values = result[0] if name == "eigh" else result
    assert (values.shape, values.device) == ((3,), matrix.device)  # From the copy on the CPU.


def test_autocast_keeps_float32_precision(torch):
    call = partial(tva.load_model("filters-small").apply, torch.from_numpy(IMAGE), 20)
    with torch.autocast("cpu"):
        result = call(backend="torch")
    torch.testing.assert_close(result, call(backend="torch"), rtol=0, atol=0)


def test_device_option_selects_torch(tmp_path):
    from tvarray.cli import main

    requirements.require_module("torch")
    source, target = tmp_path / "in.npy", tmp_path / "out.npy"
    np.save(source, IMAGE)
    arguments = ["denoise", str(source), str(target), "--weight", "15", "--device", "torch"]
    main(arguments, standalone_mode=False)
    assert compute_rms(np.load(target) - tva.denoise_tv(IMAGE, 15)) < 0.01
