"""The choice between in-memory, batched and tiled execution, with the default limits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, compute_rms, load_camera
from tests.support.tv_assertions import assert_within_tol


@pytest.fixture
def da():
    return requirements.require_module("dask.array")


@pytest.mark.parametrize(
    "sigma", [None, np.reshape([5, 30], (2, 1, 1)), tva.Noise(9, np.reshape([0, 1], (2, 1, 1)))]
)
def test_chunks_of_complete_items_stay_lazy(da, sigma):
    images, reads = np.stack([add_noise(load_camera(64), sigma) for sigma in (5, 30)]), []
    source = da.from_array(images, (1, 64, 64)).map_blocks(
        lambda x: reads.append(1) or x, meta=images[:0]
    )
    result = tva.denoise(source, sigma=sigma, axes=(1, 2))
    assert not reads
    assert_allclose(result, tva.denoise(images, sigma=sigma, axes=(1, 2)), atol=1e-3)


def test_host_array_exceeding_device_memory_is_tiled(monkeypatch):
    backend, image = requirements.get_cuda_on_cpu_backend(), add_noise(load_camera(90), 20)
    monkeypatch.setattr(backend, "free_memory", lambda: 500_000)
    monkeypatch.setattr("tvarray.inputs.memory.MIN_CHECKED_BYTES", 0)
    result = tva.denoise_tv(image, 3, backend=backend)
    assert type(result) is np.ndarray
    assert_within_tol(result, image, 3)


def test_chunks_of_small_image_are_joined(da):
    image = add_noise(load_camera(96), 20)
    result = tva.denoise_tv(da.from_array(image, chunks=40), 20)
    assert result.chunks == ((40, 40, 16),) * 2
    assert_array_equal(result.compute(), tva.denoise_tv(image, 20))


def test_chunks_of_large_image_are_tiled(da):
    image = add_noise(np.zeros((2400, 2400)), 20)
    result = tva.denoise_tv(da.from_array(image, chunks=1204), 2)
    assert result.chunks == ((1208, 1192),) * 2  # Tile boundaries are multiples of 8.
    result = result.compute()
    # Each result is within 2% of the exact minimiser.
    assert compute_rms(result - tva.denoise_tv(image, 2)) <= 0.04 * compute_rms(image - result)
