"""Fixtures that run one test on each array library and backend."""

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from tests.support import requirements

# Tests run in parallel, and each of these libraries would otherwise use every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# By default JAX places every array on a GPU, if there is one, and reserves most of its memory.
os.environ.setdefault("JAX_DEFAULT_DEVICE", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# JAX compiles each operation for each shape, which takes far longer than these small inputs do.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# With so many libraries loaded each garbage collection is slow, and numba triggers many.
gc.set_threshold(50_000)


@dataclass(frozen=True)
class Library:
    """An array constructor, the `backend` argument, and the name of the backend that should run."""

    array: Callable
    backend: object = None
    expected_backend: str = "portable"


def _to_read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


def _build_library(name):
    if name in ("numpy", "portable"):
        return Library(_to_read_only, None if name == "numpy" else name, name)
    if name == "cupy":
        return Library(requirements.require_gpu().asarray, expected_backend="cupy")
    if name == "cuda-on-cpu":
        return Library(_to_read_only, requirements.get_cuda_on_cpu_backend(), "cupy")
    backends = (None, "numpy") if name.endswith("dlpack") else ("portable", "portable")
    if name.startswith("torch"):
        torch = requirements.require_module("torch")
        return Library(lambda values: torch.from_numpy(np.array(values)), *backends)
    if name.startswith("jax"):
        return Library(requirements.require_module("jax.numpy").asarray, *backends)
    xp = requirements.require_module("array_api_strict")
    return Library(lambda values: xp.asarray(np.array(values), device=xp.Device("device1")))


@pytest.fixture(
    params=["numpy", "portable", "strict", "torch", "jax", "jax-dlpack", "cuda-on-cpu", "cupy"]
)
def each_library(request):
    """Every array library, including the slow ones."""
    return _build_library(request.param)


@pytest.fixture(params=["numpy", "strict", "torch-dlpack", "cupy"])
def library(request):
    """The array libraries that are fast to test."""
    return _build_library(request.param)


@pytest.fixture
def force_tiling(monkeypatch):
    """Process small Dask arrays in tiles. By default their chunks are merged."""
    monkeypatch.setattr("tvarray.pipeline.execution.JOINED_BYTES", 0)


@pytest.fixture
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
