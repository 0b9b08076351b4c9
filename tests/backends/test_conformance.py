"""Run the conformance suite on every backend."""

import pytest

import tvarray as tva
from tests.support import requirements
from tvarray.testing import BackendConformance
from tvarray_numpy import grid, schedule, threads
from tvarray_numpy.backend import NumpyBackend


class TestNumpy(BackendConformance):
    backend = "numpy"


class TestNumpyWithSmallTiles(BackendConformance):
    """Forces small inputs to use multiple tiles, bands and threads, and unjoined rows."""

    backend = NumpyBackend(threads=3)

    @pytest.fixture(autouse=True)
    def _shrink_tiles(self, monkeypatch):
        monkeypatch.setattr(threads, "MIN_WORK_PER_THREAD", 1)
        monkeypatch.setattr(schedule, "TILE_BYTES", 1)
        monkeypatch.setattr(grid, "MAX_JOINED_WIDTH", 100)


class TestCudaOnCpu(BackendConformance):
    @property
    def backend(self):
        return requirements.get_cuda_on_cpu_backend()


class TestCuda(BackendConformance):
    backend = "cupy"

    @pytest.fixture(autouse=True)
    def _require_gpu(self):
        requirements.require_gpu()


class TestTorch(BackendConformance):
    backend = "torch"

    @pytest.fixture(autouse=True)
    def _require_torch(self):
        requirements.require_module("torch")


class TestPortableOnStrictArrays(BackendConformance):
    backend = tva.Backend()

    def asarray(self, array):
        xp = requirements.require_module("array_api_strict")
        return xp.asarray(array, device=xp.Device("device1"))


class TestPortableOnTorch(BackendConformance):
    backend = tva.Backend()

    def asarray(self, array):
        return requirements.require_module("torch").from_numpy(array)
