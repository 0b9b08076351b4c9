"""The host's operations in a GPU call, counted on mocks of CuPy and of `torch.cuda`."""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace as Module

import numpy as np
import pytest

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, load_camera
from tvarray.backend import get_dlpack_device_type
from tvarray_cupy.backend import CupyBackend
from tvarray_cupy.graphs import GraphCache

IMAGE = add_noise(load_camera(48), 20)


@pytest.fixture
def count_operations(monkeypatch):
    """Return a function that counts a call's launches, uploads and synchronisations."""
    backend, xp, counts = (
        requirements.get_cuda_on_cpu_backend(),
        requirements.require_module("array_api_strict"),
        Counter(),
    )

    def patch_counter(owner, name, kind, predicate=lambda *_, **__: True):
        def call_and_count(*args, **options):
            counts[kind] += bool(predicate(*args, **options))
            return original(*args, **options)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, call_and_count)

    def run_on_numpy(function):  # The harness takes a minute for the estimator's kernels.
        return lambda *arrays: xp.from_dlpack(function(*map(np.from_dlpack, arrays)))

    monkeypatch.setattr(backend, "matmul", run_on_numpy(np.matmul))
    monkeypatch.setattr(backend, "sort", run_on_numpy(np.sort))
    patch_counter(type(backend), "launch_kernel", "launches")
    patch_counter(xp, "asarray", "uploads", lambda array, **options: "device" in options)
    patch_counter(
        backend.cupy.ndarray, "__dlpack__", "synchronisations", lambda *_, **to: to.get("dl_device")
    )
    for conversion in ("__bool__", "__float__", "__int__"):
        patch_counter(backend.cupy.ndarray, conversion, "synchronisations")

    # Other operations that are invalid during graph capture.
    patch_counter(backend.cupy.ndarray, "__matmul__", "cuBLAS")
    for name in ("concat", "stack"):
        patch_counter(xp, name, "tables", lambda outputs, **_: len(outputs) > 8)

    original = type(backend).repeated

    def repeated(self, function):
        def capture_graph(vector):
            before = counts.copy()
            outputs = function(vector)
            assert set(counts - before) <= {"launches"}, counts - before
            counts["launches"] = before["launches"] + 1
            return outputs

        return original(self, capture_graph)

    monkeypatch.setattr(type(backend), "repeated", repeated)
    monkeypatch.setattr(backend, "_graphs", GraphCache(backend.cupy, backend.repeated))

    def count_operations(call, warm_up_count, image=IMAGE):
        image = xp.asarray(image)
        for _ in range(warm_up_count):  # Upload the weights, and trigger graph capture.
            call(image, backend=backend)
        counts.clear()
        call(image, backend=backend)
        return counts["launches"], counts["uploads"], counts["synchronisations"]

    return count_operations


SMALL = tva.load_model("filters-small")
#: Each call, its warm-up count, and its limits on launches, uploads and synchronisations.
CALLS = {
    "fixed steps": (partial(tva.denoise_tv, weight=20, tol=None, max_iter=48), 0, (3, 0, 0)),
    "certified TV": (partial(tva.denoise_tv, weight=20), 0, (7, 0, 3)),
    "network": (partial(SMALL.apply, sigma=20.0), 1, (21, 2, 0)),
    "given sigma": (partial(tva.denoise, sigma=20, model=SMALL), 2, (2, 2, 2)),
    "estimated sigma": (partial(tva.denoise, model=SMALL), 2, (3, 6, 5)),
    "deconvolution": (partial(tva.deconvolve, psf=np.ones((3, 3)), weight=3), 0, (54, 11, 15)),
}
LOW_RANK_LIMITS = 42, 59, 13


@pytest.mark.parametrize("name", CALLS)
def test_call_stays_within_operation_limits(count_operations, name):
    call, warm_up_count, limits = CALLS[name]
    counts = count_operations(call, warm_up_count)
    assert counts[0] > 0
    assert np.less_equal(counts, limits).all(), counts


def test_low_rank_transfers_do_not_grow_with_frame_count(count_operations):
    call, counts = partial(tva.denoise, sigma=20, time_axis=0, model="low-rank"), []
    for frame_count in (40, 80):
        series = add_noise(np.sin(np.arange(frame_count))[:, None, None] * load_camera(16), 20)
        counts.append(count_operations(call, 1, series))
    assert np.less_equal(counts, LOW_RANK_LIMITS).all(), counts


def test_training_step_is_one_graph_launch(count_operations, monkeypatch):
    def train_network(image, backend, steps):
        shape = {"layers": 9, "filters": 2, "size": 2, "gates": 1}
        tva.train_filters([image], sigma=20, steps=steps, batch=1, crop=4, backend=backend, **shape)

    # Only the training steps are counted, which needs no numerical results.
    monkeypatch.setattr("tvarray.training.filters.trainer._build_scorer", lambda *_: lambda _: 0.0)
    monkeypatch.setattr("tests.support.cuda_on_cpu._launch_kernel", lambda *_: None)
    monkeypatch.setattr(
        requirements.get_cuda_on_cpu_backend().cupy,
        "empty",
        requirements.get_cuda_on_cpu_backend().cupy.zeros,
    )
    assert count_operations(partial(train_network, steps=100), 0) == (100, 4 * 10 + 3, 10 + 1)


class Tensor:
    """A mock CUDA tensor on GPU 1. PyTorch exports it only while that device is current."""

    __module__, is_cuda, device, requires_grad, dtype = "torch", True, 1, False, "float32"

    def __init__(self, cuda):
        self._cuda, self.is_neg = cuda, bool

    def __dlpack__(self):
        if self._cuda.current != self.device:
            raise BufferError("Can't export tensors on a different CUDA device index.")

    def __dlpack_device__(self):
        return 2, self.device


@pytest.fixture
def torch(monkeypatch):
    """PyTorch 2.9 with two GPUs and 6 GB of cached blocks. Its streams have only an address."""

    @contextmanager
    def use_device(index):
        before, cuda.current = cuda.current, index
        yield
        cuda.current = before

    cuda = Module(current=0, cached=6e9, device=use_device, is_initialized=lambda: True)
    cuda.current_stream = lambda index: Module(cuda_stream=1000 + index)
    cuda.memory_reserved, cuda.memory_allocated = lambda _: cuda.cached, lambda _: 0
    cuda.empty_cache = lambda: setattr(cuda, "cached", 0)
    torch = Module(cuda=cuda, Tensor=Tensor, compiler=Module(is_compiling=bool))
    predicates = "is_functorch_wrapped_tensor", "is_legacy_batchedtensor"
    torch._C = Module(_functorch=Module(**dict.fromkeys(predicates, lambda _: False)))
    torch.jit = Module(is_tracing=bool)
    torch.autograd = Module(forward_ad=Module(unpack_dual=lambda _: Module(tangent=None)))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr("array_api_compat.is_torch_array", lambda a: isinstance(a, Tensor))
    monkeypatch.setattr("tvarray_cupy.backend.is_torch_array", lambda a: isinstance(a, Tensor))
    return torch


def test_scope_uses_device_and_stream_of_tensor(torch):
    entered, tensor = [], Tensor(torch.cuda)
    stream = Module(from_external=lambda s: nullcontext(entered.append(s.__cuda_stream__())))
    cuda = Module(Device=lambda index: nullcontext(entered.append(index)), Stream=stream)
    assert get_dlpack_device_type(tensor) == "cuda"
    with CupyBackend(Module(cuda=cuda)).scope(tensor):
        assert (torch.cuda.current, entered) == (1, [1, (0, 1001)])
    assert torch.cuda.current == 0


@pytest.mark.parametrize(("limit", "free"), [(0, 7.5e9), (3e9, 2e9)])
def test_free_memory_includes_pool_limit_and_pytorch_cache(torch, limit, free):
    runtime = Module(getDevice=int, memGetInfo=lambda: (7e9 - torch.cuda.cached, 8e9))
    pool = Module(get_limit=lambda: limit, used_bytes=lambda: 1e9, free_bytes=lambda: 5e8)
    cupy = Module(cuda=Module(runtime=runtime), get_default_memory_pool=lambda: pool)
    assert CupyBackend(cupy).free_memory() == free


def test_pinned_tensor_uses_cpu_kernels(monkeypatch):
    torch = requirements.require_module("torch")
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    assert torch.from_numpy(IMAGE).__dlpack_device__()[0] == 3
    assert tva.solve_tv(torch.from_numpy(IMAGE), 20).backend == "numpy"
