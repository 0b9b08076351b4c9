"""The normalisation steps of `denoise`: tiles, missing values, Rician bias and invariances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from skimage import data

import tvarray as tva
from tests.support.noise_samples import make_failing_case, make_mixed_noise_batch
from tests.support.requirements import require_module
from tests.support.samples import (
    add_noise,
    compute_gain_db,
    compute_rms,
    load_camera,
    make_blobs,
    make_cells,
)
from tvarray.backend import to_host
from tvarray.inputs import ParameterMaps
from tvarray.noise.validation import pack_noise


@pytest.mark.usefixtures("force_tiling")
@pytest.mark.parametrize("chunks", [(1, -1, -1), (1, 64, 72)])
@pytest.mark.parametrize("pass_estimate", [False, True])
def test_tiled_estimate_matches_in_memory(rng, chunks, pass_estimate):
    images, options = make_mixed_noise_batch(rng), {"axes": (1, 2), "model": "filters-small"}
    lazy = require_module("dask.array").from_array(images, chunks)
    sigma = tva.estimate_noise(lazy, axes=(1, 2)) if pass_estimate else None
    result = tva.denoise(lazy, sigma=sigma, **options).compute()
    assert compute_rms(result - tva.denoise(images, **options)) < 0.02


@pytest.mark.parametrize("is_tiled", [True, False], ids=["tiled", "merged"])
def test_dask_result_with_sigma_map_matches_in_memory(request, is_tiled):
    if is_tiled:
        request.getfixturevalue("force_tiling")
    sigma = np.linspace(2, 20, 150)[None]
    image, options = add_noise(load_camera(150), sigma), {"sigma": sigma, "model": "filters-small"}
    result = tva.denoise(require_module("dask.array").from_array(image, 64), **options)
    assert_allclose(result, tva.denoise(image, **options), atol=2e-3)


@pytest.mark.usefixtures("force_tiling")
def test_tiled_sparse_photons_match_in_memory(rng):
    image, options = 1.0 * rng.poisson(0.02, (64, 400)), {"model": "filters-small"}
    result = tva.denoise(require_module("dask.array").from_array(image, 104), **options)
    assert_allclose(result, tva.denoise(image, **options), atol=1e-5)


def test_sparse_photons_match_across_libraries(library, rng):
    image = rng.poisson(0.03, (48, 48)).astype(np.float32)
    options = {"sigma": tva.Noise(0, gain=1), "model": "filters-small"}
    result = to_host(tva.denoise(library.array(image), **options))
    assert_allclose(result, tva.denoise(image, **options), atol=1e-3)


@pytest.mark.parametrize(
    "fraction", [0.01, make_failing_case(0.25, reason="The gain is -1.61 dB; limit -1.45 dB")]
)
def test_nan_is_preserved_and_ignored(library, rng, fraction):
    clean, nan_mask = load_camera(128), rng.random((128, 128)) < fraction
    nan_mask[40:80, :50] = True
    image, options = add_noise(clean, 15), {"model": "filters-small"}
    result = to_host(tva.denoise(library.array(np.where(nan_mask, np.nan, image)), **options))
    assert_array_equal(np.isnan(result), nan_mask)
    reference = tva.denoise(image, **options)
    gain_db = compute_gain_db((result - clean)[~nan_mask], (reference - clean)[~nan_mask])
    assert gain_db > -0.2 - 5 * fraction


def test_masked_values_are_returned_unchanged():
    clean = load_camera(64)
    image = np.ma.masked_array(add_noise(clean + 99, 9).astype(np.uint16), clean < 20)
    image.data[image.mask] = 60_000
    result = tva.denoise(image)
    assert_array_equal(result.mask, image.mask)
    assert_array_equal(result.data[image.mask], 60_000)
    assert_array_equal(result.filled(np.nan), tva.denoise(image.astype("f4").filled(np.nan)))
    assert np.isnan(tva.denoise(np.full((20, 20), np.nan))).all()


@pytest.mark.parametrize("sigma", [None, 10])
def test_rician_option_removes_bias(rng, sigma):
    clean = np.tile(np.repeat([0.0, 20, 60, 150], 40), (160, 1))
    image = np.abs(clean + rng.normal(0, 10, (160, 320)).view(complex))
    columns = [20, 60, 100, 140]
    biased, corrected = (
        tva.denoise(image, sigma=sigma, rician=rician).mean(axis=0)[columns]
        for rician in (False, True)
    )
    assert_allclose(biased, [stats.rice.mean(a / 10, scale=10) for a in clean[0, columns]], atol=1)
    assert corrected[0] < 4
    assert_allclose(corrected[1:], clean[0, columns[1:]], atol=1)


def test_calibrated_camera_noise_is_removed(library, rng):
    clean = 100 + 2 * 5 * make_cells((48, 48))
    image = rng.normal(100 + 2 * rng.poisson((clean - 100) / 2), 1).astype(np.float32)
    noise = tva.Noise(1, gain=2, level=100)
    result = tva.denoise(library.array(image), sigma=noise, model="filters-small")
    assert compute_gain_db(to_host(result) - clean, image - clean) > 6


def test_volumes_and_signals_match_across_libraries(library):
    for shape in [(9, 10, 11), (50,)]:
        image = add_noise(make_blobs(shape), 20)
        result = to_host(tva.denoise(library.array(image), sigma=20))
        assert_allclose(result, tva.denoise(image, sigma=20), atol=0.3)


def test_denoise_is_equivariant_to_scale_and_offset(rng):
    image = rng.poisson(10 * make_cells((128, 128))).astype(float)
    assert_allclose(tva.denoise(1e-9 * (image + 500)) * 1e9 - 500, tva.denoise(image), atol=1e-3)


def test_batch_items_are_independent(rng):
    counts = rng.poisson(5 * make_cells((128, 128)))
    images = np.stack([add_noise(load_camera(), 20), counts, np.ones((128, 128))])
    for image, result in zip(images, tva.denoise(images, axes=(1, 2)), strict=True):
        assert_allclose(result, tva.denoise(image), atol=1e-3)


def test_network_is_selected_per_item_by_noise_type():
    image = add_noise(data.camera()[60:100, 160:200].astype(np.float32), 10)
    noise = tva.Noise(10, gain=np.reshape([0, 1], (2, 1, 1)))
    results = tva.denoise(np.stack([image] * 2), sigma=noise, axes=(1, 2))
    assert_allclose(results[0], tva.denoise(image, sigma=10, model="filters-large"), atol=1e-3)
    expected = tva.denoise(image, sigma=tva.Noise(10, gain=1), model="filters-instrument")
    assert_allclose(results[1], expected, atol=1e-3)


def test_whole_dask_sigma_map_is_packed_as_its_rms():
    sigma = require_module("dask.array").from_array(np.array([[[[1.0, 7.0]]]]), 1)
    assert pack_noise(ParameterMaps(sigma=sigma), np.zeros((1, 1, 1, 2))).sigma == 5
