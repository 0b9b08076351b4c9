"""The low-rank model's conventions: layouts, libraries, missing pixels, blocks and memory."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.samples import compute_rms
from tvarray.backend import to_host
from tvarray.inputs import AxisSpec, ValidatedInput
from tvarray.models.low_rank import model
from tvarray.pipeline.denoising import plan_denoising
from tvarray.simulate.calcium import simulate_calcium

CLEAN = np.float32(simulate_calcium(100, 32, photons=5, jitter=1).clean)
NOISY = np.float32(np.random.default_rng(0).normal(CLEAN))
OPTIONS = {"sigma": 1, "model": "low-rank"}


@pytest.mark.parametrize("axis_name", ["time_axis", "channel_axis"])
def test_libraries_agree(library, axis_name):
    expected = tva.denoise(NOISY, **{axis_name: 0}, model="low-rank")
    result = tva.denoise(library.array(NOISY), **{axis_name: 0}, model="low-rank")
    assert compute_rms(to_host(result) - expected) < 0.1 * compute_rms(expected - CLEAN)


def test_result_is_equivariant_to_axis_order_scale_and_offset():
    expected = tva.denoise(NOISY, time_axis=0, **OPTIONS)
    image = np.moveaxis(1e-6 * np.float64(NOISY) - 1, 0, 2)
    result = tva.denoise(image, time_axis=2, sigma=1e-6, model="low-rank")
    assert compute_rms(np.moveaxis(result + 1, 2, 0) * 1e6 - expected) < 0.01


def test_batch_items_are_independent():
    batch = np.stack([NOISY, NOISY[::-1]])
    result = tva.denoise(batch, time_axis=1, axes=(2, 3), **OPTIONS)
    assert_allclose(result[1], tva.denoise(batch[1], time_axis=0, **OPTIONS), atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 3, 3), {"time_axis": 0}),
        ((100, 9, 2), {"time_axis": 0}),
        ((100, 2, 12, 12), {"time_axis": 0, "channel_axis": 1}),
        ((3, 30, 12, 12), {"time_axis": 0, "channel_axis": 1}),
        ((20, 5, 12, 12), {"time_axis": 0}),
        ((12, 2, 2, 9, 9), {"channel_axis": 0}),
    ],
)
def test_any_layout_reduces_noise(rng, shape, axes):
    assert compute_rms(tva.denoise(rng.normal(size=shape), **axes, **OPTIONS)) < 0.6


@pytest.mark.parametrize("sigma", [0, 1, None])
def test_constant_series_is_unchanged(sigma):
    series = np.full((100, 16, 16), 7, np.float32)
    assert_allclose(tva.denoise(series, time_axis=0, sigma=sigma), series, atol=0.01)


def test_missing_pixels_are_unchanged_and_spare_the_others(rng):
    mask = rng.random(NOISY.shape) < 0.02
    mask[:, :6, :6] = mask[40] = True
    image = np.where(mask, np.float32(1e6), NOISY)
    result = tva.denoise(image, time_axis=0, mask=mask, **OPTIONS)
    assert_array_equal(result[mask], image[mask])
    expected_error = compute_rms((tva.denoise(NOISY, time_axis=0, **OPTIONS) - CLEAN)[~mask])
    assert compute_rms((result - CLEAN)[~mask]) < 1.2 * expected_error


def test_invalid_use_raises(tmp_path):
    with pytest.raises(ValueError, match="takes a time_axis or a channel_axis"):
        tva.denoise(NOISY, model="low-rank")
    with pytest.raises(ValueError, match="at least two spatial axes, got 1"):
        tva.denoise(NOISY[:, 0], time_axis=0, model="low-rank")
    with pytest.raises(ValueError, match="has no file"):
        tva.load_model("low-rank").save(tmp_path / "model.npz")


def test_blocks_have_no_seam_and_dask_gives_the_same_result(monkeypatch, force_tiling, rng):
    monkeypatch.setattr(model, "MAX_BLOCK_LENGTH", 120)
    monkeypatch.setattr(model, "MAX_BLOCK_VALUES", 120 * 24 * 48)
    clean = np.float32(np.broadcast_to(rng.normal(size=(24, 80)), (200, 24, 80)))
    noisy = np.float32(rng.normal(clean))
    result = tva.denoise(noisy, time_axis=0, **OPTIONS)
    # A hard boundary would be a step in the static error, many times that between other frames.
    steps = np.sqrt(np.mean(np.diff(result, axis=0) ** 2, axis=(1, 2)))
    assert steps.max() < 0.25 * compute_rms(result - clean)
    column_errors = np.sqrt(np.mean((result - clean) ** 2, axis=(0, 1)))
    assert column_errors.max() < 1.5 * column_errors.mean()
    lazy = requirements.require_module("dask.array").from_array(noisy, chunks=(64, 24, 48))
    assert_allclose(tva.denoise(lazy, time_axis=0, **OPTIONS).compute(), result, atol=1e-3)


def test_default_under_memory_limit_is_as_accurate_on_moving_scene(force_tiling, rng):
    clean = np.float32([np.roll(4 * (np.indices((16, 32))[1] < 6), t, axis=1) for t in range(56)])
    noisy = np.float32(rng.normal(clean))
    lazy = requirements.require_module("dask.array").from_array(noisy, chunks=(16, 16, 32))
    validated = ValidatedInput.from_array(lazy, AxisSpec(time_axis=0), None, allow_lazy=True)
    result = replace(plan_denoising(validated, 1, None), task_bytes=2e8).run_job(None).compute()
    expected = tva.denoise(noisy, time_axis=0, sigma=1)
    assert compute_rms(result - clean) < 1.05 * compute_rms(expected - clean)


@pytest.mark.parametrize("axis_spec", [AxisSpec(time_axis=0), AxisSpec(channel_axis=0)])
def test_memory_estimate_bounds_peak(axis_spec):
    validated = ValidatedInput.from_array(np.tile(NOISY, (2, 2, 2)), axis_spec, None)
    plan = plan_denoising(validated, 1, "low-rank")
    tracemalloc.start()
    plan.run_job(None)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < plan.peak_bytes < 3 * peak_bytes
