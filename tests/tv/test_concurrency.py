"""The solver under threads, fork and CPU limits."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, load_camera
from tvarray_numpy.backend import NumpyBackend


def test_concurrent_calls_match_serial_calls():
    images = [add_noise(load_camera(300), 20, seed) for seed in range(6)]
    separate = [tva.denoise_tv(image, 20, backend=NumpyBackend(threads=1)) for image in images]
    with ThreadPoolExecutor(3) as pool:
        combined = pool.map(
            lambda image: tva.denoise_tv(image, 20, backend=NumpyBackend(4)), images
        )
    assert_array_equal(list(combined), separate)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_solver_runs_in_forked_child():
    requirements.run_python("""
        import os, signal, numpy as np, tvarray as tva
        from tvarray_numpy.backend import NumpyBackend
        image = np.random.default_rng(0).random((300, 300), np.float32)
        expected = tva.denoise_tv(image, 0.1, backend=NumpyBackend(2))
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int((tva.denoise_tv(image, 0.1, backend=NumpyBackend(2)) != expected).any()))
        assert os.wait()[1] == 0
    """)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_thread_count_follows_affinity_and_environment():
    script = "from tvarray_numpy import load; backend = load(); {}; assert backend.threads == 1"
    requirements.run_python(
        script.format("import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")
    )
    requirements.run_python(script.format("pass"), NUMBA_NUM_THREADS="1")
