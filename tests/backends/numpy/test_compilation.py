"""What a first call compiles, and what it leaves unchanged."""

import gc

import numpy as np
import pytest

import tvarray as tva
from tests.backends.numpy.test_kernel_cache import compile_increment
from tvarray_numpy.dual_sweep import run_sweep
from tvarray_numpy.operators import project_field


@pytest.mark.parametrize("norm", ["isotropic", "anisotropic"])
@pytest.mark.parametrize(("channel_count", "width"), [(2, 9), (7, 300), (600, 5), (3, 4100)])
def test_new_channel_count_or_width_compiles_nothing(rng, channel_count, width, norm):
    def solve_twice(image, backend):
        options = {"channel_axis": 0, "norm": norm, "tol": None, "max_iter": 3, "backend": backend}
        return tva.solve_tv(image, 0.3, start=tva.solve_tv(image, 0.5, **options), **options).image

    solve_twice(np.ones((1, 4, 4), np.float32), "numpy")
    before = run_sweep.signatures, project_field.signatures
    image = rng.normal(size=(channel_count, 4, width)).astype(np.float32)
    np.testing.assert_allclose(
        solve_twice(image, "numpy"), solve_twice(image, "portable"), atol=1e-5
    )
    assert (run_sweep.signatures, project_field.signatures) == before


@pytest.mark.parametrize("is_enabled", [False, True])
def test_compilation_restores_garbage_collector(is_enabled, tmp_path, monkeypatch, request):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    assert compile_increment()(1) == 2
    assert gc.isenabled() == is_enabled
