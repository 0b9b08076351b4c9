"""Dask arrays that are processed in tiles."""

import os
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.cli import run_cli
from tests.support.samples import (
    STEP,
    add_noise,
    compute_gain_db,
    compute_rms,
    load_astronaut,
    load_camera,
    make_blobs,
    make_cells,
)
from tests.support.tv_assertions import assert_within_tol

pytestmark = pytest.mark.usefixtures("force_tiling")


@pytest.fixture
def da():
    return requirements.require_module("dask.array")


@pytest.mark.parametrize(
    ("row_count", "chunks"), [(1, 16), (1, 5), (1, 100), (3, 16), (3, 5), (3, (3, 23)), (3, 100)]
)
def test_wide_step_has_no_seams(da, chunks, row_count):
    step = np.tile(np.repeat(STEP, 16), (row_count, 1))
    result = tva.denoise_tv(da.from_array(step, chunks), 6.4)
    assert (type(result), result.dtype) == (da.Array, np.float32)
    assert compute_rms(result.compute() - (0.1 + 0.8 * step)) <= 0.02 * 0.1


@pytest.mark.parametrize(
    ("image", "chunks", "weight", "options"),
    [
        (add_noise(load_camera(100), 20), (40, 33), 15, {}),
        (add_noise(load_camera(80), 20) * 1e-25, (40, 40), 2e-23, {"norm": "anisotropic"}),
        (
            add_noise(load_astronaut(70), 20),
            (40, 30, 1),
            30,
            {"channel_axis": 2, "bounds": (30, 200)},
        ),
        (
            make_blobs((2, 50, 20, 45)).astype("u2"),
            (1, 24, 20, 24),
            20,
            {"axes": (3, 1, 2), "spacing": (1, 2, 1)},
        ),
        (add_noise(load_camera(64), 20) * np.exp(0.5j), 40, np.linspace(1, 30, 64)[:, None], {}),
    ],
    ids=["grey", "tiny-values", "colour", "volumes", "complex"],
)
def test_tiled_tv_meets_tolerance(da, image, chunks, weight, options):
    result = tva.denoise_tv(da.from_array(image, chunks), weight, **options)
    assert_within_tol(result.compute(), image, weight, **options)


def test_tasks_do_not_call_ast_parse(da, monkeypatch):
    """`ast.parse` is not thread-safe before Python 3.11.8."""
    image = add_noise(load_camera(64), 20)
    tva.denoise_tv(da.from_array(image, 32), 15).compute()  # Compile and import first.
    with monkeypatch.context() as patch:
        patch.delattr("ast.parse")
        result = tva.denoise_tv(da.from_array(image, 32), 15).compute()
    assert_within_tol(result, image, 15)


def test_chunked_signal_equals_unchunked_result(da):
    signal = add_noise(np.repeat(STEP, 250), 0.1)
    result = tva.denoise_tv(
        da.from_array(signal, 1000), 100, max_iter=300
    )  # A warning would fail the test.
    assert_array_equal(result, tva.denoise_tv(signal, 100, max_iter=300))


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="solve_tv reports 144 steps, but max_iter=144 does not reach tol=0.02",
)
def test_chunked_signal_converges_within_reported_step_count(da):
    signal = add_noise(np.repeat(STEP, 250), 0.1)
    step_count = int(tva.solve_tv(signal, 100).iterations)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tva.ConvergenceWarning)
        result = tva.denoise_tv(da.from_array(signal, 1000), 100, max_iter=step_count).compute()
    assert not caught
    assert_within_tol(result, signal, 100)


def test_long_rounds_reach_tight_tolerance(da):
    image = add_noise(make_blobs((40, 44, 48)), 20).astype(np.float64)
    result = tva.denoise_tv(da.from_array(image, 24), 25, tol=1e-3).compute()
    assert compute_rms(result - tva.denoise_tv(image, 25, tol=1e-4)) <= 1e-3 * compute_rms(
        image - result
    )


def test_tiled_volume_converges_at_first_check(da):
    image, checks = add_noise(np.zeros((80, 80, 80)), 20), []
    result = tva.denoise_tv(da.from_array(image, (40, 80, 80)), 16, progress=checks.append)
    assert len(checks) == 1
    assert_within_tol(result.compute(), image, 16)


@pytest.mark.parametrize("sigma", [20, tva.Noise(20, gain=2, level=100)])
def test_tiled_network_matches_in_memory_result(da, sigma):
    image, options = add_noise(load_camera(290), 20), {"sigma": sigma, "model": "filters-small"}
    result = tva.denoise(da.from_array(image, (150, 97)), **options)
    assert_allclose(result, tva.denoise(image, **options), atol=2e-3)


def test_tiled_volume_with_estimated_noise_matches_in_memory_result(da, rng):
    clean = 10 * make_cells((50, 40, 40))
    image = rng.poisson(clean).astype(np.uint16)
    source = da.from_array(image, (24, 40, 40))
    gain = tva.estimate_noise(source).gain
    assert gain == pytest.approx(1, rel=0.1)
    assert gain == pytest.approx(tva.estimate_noise(image).gain)
    for function in (tva.denoise, tva.denoise_tv):
        assert (
            abs(compute_gain_db(function(source).compute() - clean, function(image) - clean)) < 0.02
        )


def test_noise_estimation_reads_only_a_sample(da):
    reads = []
    source = da.random.default_rng(0).normal(0, 3, (8000, 8000), chunks=500)
    source = source.map_blocks(lambda x: reads.append(1) or x, meta=np.empty((0, 0)))
    assert tva.estimate_noise(source).sigma == pytest.approx(3, rel=0.05)
    assert len(reads) < source.npartitions / 4


def test_cluster_survives_worker_exit(da, tmp_path):
    distributed, image = requirements.require_module("distributed"), add_noise(load_camera(128), 20)

    def stop_worker_once(chunk, marker=tmp_path / "exited"):
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return chunk

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        source = da.from_array(image, 64).map_blocks(stop_worker_once, meta=image[:0])
        assert_within_tol(tva.denoise_tv(source, 20).compute(), image, 20)
        assert (tmp_path / "exited").exists()
        np.save(tmp_path / "in.npy", image)
        address = cluster.scheduler_address
        run_cli(f"denoise {tmp_path}/in.npy {tmp_path}/out.npy --weight 20 --scheduler {address}")
    assert_within_tol(np.load(tmp_path / "out.npy"), image, 20)
