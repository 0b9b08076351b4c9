"""Tests that need a real GPU: streams, graphs, DLPack, and the tiles of large inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, compute_rms, load_camera, make_blobs
from tvarray.testing import BackendConformance
from tvarray.testing.cases import FilterCase, TVCase

IMAGE = add_noise(load_camera(300), 20)
STEPS = {"weight": 15, "tol": None, "max_iter": 20}


@pytest.fixture(autouse=True)
def cupy():
    return requirements.require_gpu()


@pytest.fixture
def suite():
    suite = BackendConformance()
    suite.backend = "cupy"
    return suite


@pytest.mark.parametrize(
    "case",
    [
        TVCase((1, 1, 2100, 2048)),
        TVCase((1, 1, 2047, 2053), "pixel", spaced=True, bounded=True),
        TVCase((1, 3, 1200, 1200), isotropic=False),
        TVCase((3, 1, 900, 1002), "item", dtype="float64"),
        TVCase((1, 1, 200_001, 9)),
        TVCase((1, 1, 130, 150, 172)),
        TVCase((70_000, 1, 8, 8), "item"),
    ],
    ids=str,
)
def test_large_problems(suite, case):
    suite.test_dual_steps(case)


@pytest.mark.parametrize(
    "case",
    [
        FilterCase((1, 1, 700, 901), 8, 5, gate_count=4),
        FilterCase((2, 3, 200, 301), 48, 5, gate_count=8),
        FilterCase((1, 4, 350, 451), 48, 3, gate_count=12),
    ],
    ids=str,
)
def test_large_layers(suite, case):
    suite.test_advance(case)
    suite.test_filtering(case)


@pytest.mark.parametrize("kind", ["gated", "untied", "tied"])
def test_training_history_matches_cpu(cupy, kind):
    settings = {"sigma": 20, "kind": kind, "layers": 4, "steps": 20}
    on_cpu, on_gpu = (
        tva.train_filters([xp.asarray(load_camera())], **settings) for xp in (np, cupy)
    )
    assert_allclose(on_gpu.history["validation"], on_cpu.history["validation"], atol=0.02)


def test_network_graph_matches_cpu(cupy):
    model = tva.load_model("filters-large")
    images = [IMAGE + 9 * np.sin(k * IMAGE) for k in range(5)]
    results = [model.apply(cupy.asarray(image), 20) for image in images]
    for image, result in zip(images, results, strict=True):
        assert_allclose(result.get(), model.apply(image, 20), atol=0.02)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(300, 300), (6, 100, 150)])
def test_estimator_graph_matches_cpu(cupy, dtype, shape):
    for sigma in range(5, 30, 5):
        image = add_noise(load_camera(300), sigma).astype(dtype).reshape(shape)
        estimate = tva.estimate_noise(cupy.asarray(image)).sigma
        assert float(estimate) == pytest.approx(tva.estimate_noise(image).sigma, rel=2e-3)


def test_current_stream_is_used_and_preserved(cupy):
    with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
        image = cupy.asarray(IMAGE)
        cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        result = tva.denoise_tv(image, **STEPS)
        assert (cupy.cuda.get_current_stream(), cupy.cuda.Device().id) == (stream, 0)
        assert result.device == image.device
        assert_allclose(result.get(), tva.denoise_tv(IMAGE, **STEPS), atol=1e-3)


def test_cuda_tensor_runs_on_pytorch_stream():
    torch = requirements.require_module("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA.")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_numpy(IMAGE / 2).cuda()
        torch.cuda._sleep(
            10**8
        )  # A kernel on any other stream would run before the multiplication.
        solution = tva.solve_tv(tensor.mul_(2), **STEPS)
        assert (solution.backend, solution.image.is_cuda) == ("cupy", True)
        assert_allclose(solution.image.cpu(), tva.denoise_tv(IMAGE, **STEPS), atol=1e-3)
        assert_allclose(tva.denoise(tensor).cpu(), tva.denoise(IMAGE), atol=0.05)


def test_jax_gpu_array_uses_cupy_kernels():
    jax = requirements.require_module("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX was installed without CUDA.")
    array = jax.device_put(IMAGE, jax.devices("gpu")[0])
    solution = tva.solve_tv(array, **STEPS)
    assert (solution.backend, solution.image.device) == ("cupy", array.device)
    assert_allclose(solution.image, tva.denoise_tv(IMAGE, **STEPS), atol=1e-3)


@pytest.mark.parametrize("model", ["filters-small", "filters-large", "local-tv", "tv", None])
def test_host_array_is_offloaded_and_returned(model):
    result = tva.denoise(IMAGE, model=model, backend="cupy")
    assert type(result) is np.ndarray
    assert compute_rms(result - tva.denoise(IMAGE, model=model)) < 0.05


@pytest.mark.parametrize("call", [tva.denoise, lambda image: tva.denoise_tv(image, 15)])
def test_dask_keeps_its_chunks_on_the_gpu(cupy, call):
    da = requirements.require_module("dask.array")
    result = call(da.from_array(cupy.asarray(IMAGE), chunks=150, asarray=False)).compute()
    assert isinstance(result, cupy.ndarray)
    assert compute_rms(result.get() - call(IMAGE)) < 0.04 * 20


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_volume_needs_56_bytes_per_voxel(cupy, dtype):
    volume, pool = (
        cupy.asarray(add_noise(make_blobs((96,) * 3), 10).astype(dtype)),
        cupy.cuda.MemoryPool(),
    )
    with cupy.cuda.using_allocator(pool.malloc):
        tva.denoise_tv(volume, 10)
    assert pool.total_bytes() <= 56 * volume.size + 2**19
