"""Every function ignores missing pixels, however they are marked, and returns them unchanged."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import binary_dilation

import tvarray as tva
from tests.support import requirements
from tests.support.missing_pixels import CLEAN, MASKS, NOISY, SIGMA
from tvarray.storage.lazy_array import LazyArray

NETWORK = "filters-small"
FUNCTIONS = {
    "denoise": partial(tva.denoise, model=NETWORK),
    "denoise_tv": partial(tva.denoise_tv, weight=8),
    "automatic denoise_tv": tva.denoise_tv,
    "deconvolve": partial(tva.deconvolve, psf=np.ones((3, 3)), model=NETWORK),
    "deconvolve with weight": partial(tva.deconvolve, psf=np.ones((3, 3)), weight=3),
}
MASK = MASKS["corner"] | MASKS["gaps"] | MASKS["pixels"]
WITH_NAN = np.where(MASK, np.nan, NOISY)
WITH_SENTINEL = np.where(MASK, np.float32(-3.4e38), NOISY)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.fixture
def da():
    return requirements.require_module("dask.array")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_all_kinds_of_missing_pixels_are_equivalent(name):
    function = FUNCTIONS[name]
    expected = function(WITH_NAN)
    assert_array_equal(np.isnan(expected), MASK)
    assert_array_equal(function(WITH_SENTINEL), np.where(MASK, WITH_SENTINEL, expected))
    infinite = np.where(MASK, np.inf, NOISY)
    assert_array_equal(function(infinite, mask=MASK), np.where(MASK, np.inf, expected))
    result = function(np.ma.MaskedArray(NOISY, MASKS["corner"]), mask=MASK & ~MASKS["corner"])
    assert_array_equal(result.data, np.where(MASK, NOISY, expected))
    assert_array_equal(result.mask, MASKS["corner"])


@pytest.mark.parametrize("seed", range(30))
def test_result_does_not_depend_on_fill_value(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(*[(300, 900), (24, 60), (12, 20)][seed % 3], seed % 3 + 1))
    dtype, scale = rng.choice([np.float32, np.float64]), 10 ** rng.uniform(-6, 1)
    image = (scale * rng.normal(rng.uniform(-20, 20), 1, shape)).astype(dtype)
    mask = rng.random(shape) < rng.choice([0, 0.01, 0.3, 0.8])
    mask[tuple(slice(start := rng.integers(n), start + rng.integers(1, n // 2)) for n in shape)] = 1
    huge = rng.choice([-1, 1]) * 10 ** rng.uniform(10, np.log10(np.finfo(dtype).max))
    sentinel = dtype(rng.choice([huge, huge, -9999, -32768, np.finfo(dtype).min]))
    declared = dtype(rng.choice([-1, 1]) * 10 ** rng.uniform(-30, 38))
    denoise = partial(
        tva.denoise, model="tv" if len(shape) == 1 else NETWORK, axes=range(-min(len(shape), 2), 0)
    )
    function = denoise if seed % 2 else partial(tva.denoise_tv, weight=scale)
    expected = function(np.where(mask, np.nan, image))
    assert np.isfinite(expected[~mask]).all()
    assert_array_equal(
        function(np.where(mask, sentinel, image)), np.where(mask, sentinel, expected)
    )
    result = function(np.where(mask, declared, image), mask=mask)
    assert_array_equal(result, np.where(mask, declared, expected))


@pytest.mark.parametrize("name", ["denoise", "denoise_tv"])
def test_pixels_adjacent_to_mask_are_denoised_like_those_at_image_boundary(name):
    image, mask = np.random.default_rng(0).normal(100, SIGMA, (128, 128)), MASKS["circle"]
    mask = np.tile(mask, (2, 2))
    boundary = np.pad(np.zeros((126, 126), bool), 1, constant_values=True)
    errors = FUNCTIONS[name](np.where(mask, 0, image))[binary_dilation(mask) & ~mask] - 100
    assert compute_rms(errors) < 1.1 * compute_rms(FUNCTIONS[name](image)[boundary] - 100)


@pytest.mark.parametrize("mask_name", ["90% scattered", "90% contiguous"])
def test_mostly_missing_image_is_denoised_with_given_strength(mask_name):
    mask = MASKS[mask_name]
    for result in (
        tva.denoise(NOISY, mask=mask, sigma=SIGMA),
        tva.denoise_tv(NOISY, 10, mask=mask),
    ):
        assert compute_rms((result - CLEAN)[~mask]) < 0.6 * SIGMA


@pytest.mark.parametrize("name", FUNCTIONS)
def test_missing_item_is_returned_unchanged(name):
    batch, mask = np.stack([NOISY, NOISY]), np.array([True, False])[:, None, None]
    result = FUNCTIONS[name](batch, mask=mask, axes=(1, 2))
    assert_array_equal(result[0], NOISY)
    assert_allclose(result[1], FUNCTIONS[name](NOISY), atol=0.01)


def test_missing_frame_does_not_affect_its_neighbours():
    series = np.random.default_rng(0).normal(10 * CLEAN[:32], SIGMA, (9, 32, 64))
    complete = tva.denoise(series, sigma=SIGMA, time_axis=0)
    series[4] = -9999
    errors = (tva.denoise(series, sigma=SIGMA, time_axis=0) - 10 * CLEAN[:32])[[3, 5]]
    assert compute_rms(errors) < 1.5 * compute_rms((complete - 10 * CLEAN[:32])[[3, 5]])


def test_mask_omits_channel_axis_and_covers_both_parts_of_complex_pixel():
    image = np.stack([NOISY + 1j * NOISY.T] * 2, axis=-1)
    expected = tva.denoise_tv(image, 8, mask=MASK, channel_axis=-1)
    assert_array_equal(expected[MASK], image[MASK])
    image[MASK] = -9999
    assert_array_equal(tva.denoise_tv(image, 8, channel_axis=-1)[~MASK], expected[~MASK])


def test_mask_of_another_shape_is_rejected():
    with pytest.raises(ValueError, match=r"mask must broadcast.*\(64, 64\), got shape \(3, 64\)"):
        tva.denoise(NOISY, mask=MASK[:3])


def test_other_functions_ignore_sentinels():
    network, weights = tva.load_model(NETWORK), tva.load_model("local-tv")
    for function in (
        lambda image: tva.estimate_noise(image).sigma,
        lambda image: network.apply(image, sigma=SIGMA)[~MASK],
        lambda image: tva.denoise_tv(image, 8, tol=None, max_iter=20)[~MASK],
        partial(weights.predict, sigma=SIGMA),
        partial(tva.inpaint, model="tv"),
    ):
        expected = function(WITH_NAN)
        assert np.isfinite(expected).all()
        assert_array_equal(function(WITH_SENTINEL), expected)
        assert_array_equal(function(np.ma.MaskedArray(NOISY, MASK)), expected)


def test_error_bound_holds_over_valid_pixels():
    mask = MASKS["90% contiguous"]
    exact = tva.solve_tv(NOISY.astype(float), 8, mask=mask, tol=1e-4).image
    solution = tva.solve_tv(NOISY, 8, mask=mask, tol=0.2)
    assert compute_rms((solution.image - exact)[~mask]) <= solution.error_bound
    assert_allclose(solution.image[~mask], (NOISY + tva.divergence(solution.dual))[~mask], 1e-5)


def test_libraries_agree(library):
    result = tva.denoise_tv(library.array(WITH_SENTINEL), 8, backend=library.backend)
    assert_allclose(np.from_dlpack(result), tva.denoise_tv(WITH_SENTINEL, 8), atol=0.3)


@pytest.mark.parametrize("name", ["denoise", "denoise_tv"])
@pytest.mark.parametrize("is_tiled", [False, True])
def test_dask_result_matches_result_in_memory(da, request, name, is_tiled):
    if is_tiled:
        request.getfixturevalue("force_tiling")
    function, chunked = FUNCTIONS[name], partial(da.from_array, chunks=32)
    expected, lazy_mask = (
        function(NOISY, mask=MASK),
        LazyArray(MASK.shape, MASK.dtype, MASK.__getitem__),
    )
    result = function(da.ma.masked_array(chunked(NOISY), MASK)).compute()
    assert_array_equal(result.mask, MASK)
    assert_allclose(result.data, expected, atol=0.3)
    for mask in (da.from_array(MASK, 20), lazy_mask):
        assert_array_equal(function(chunked(NOISY), mask=mask), result.data)
    assert_array_equal(function(chunked(WITH_SENTINEL)), np.where(MASK, WITH_SENTINEL, result.data))


@pytest.mark.parametrize("mask_name", ["one pixel", "90% contiguous"])
@pytest.mark.usefixtures("force_tiling")
def test_tiles_find_sentinels_that_first_sample_misses(da, monkeypatch, mask_name):
    monkeypatch.setattr("tvarray.tiling.sampling.SAMPLE_PIXELS", 2**12)
    mask = np.pad(MASKS[mask_name], 48, "edge")
    image = np.where(mask, -1e20, np.random.default_rng(0).normal(100, SIGMA, mask.shape))
    result = tva.denoise_tv(da.from_array(image, 80), 8).compute()
    assert_allclose(result, tva.denoise_tv(image, 8), atol=0.5)


def test_int64_with_large_offset_is_denoised():
    result = tva.denoise(NOISY.astype(np.int64) + 2**47) - 2**47
    assert compute_rms(result - tva.denoise(NOISY.astype(np.int64))) < 0.05 * SIGMA


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("background", [NOISY * 1e36, 1])
def test_finite_input_gives_finite_result(name, background):
    image = np.where(MASKS["corner"], np.finfo(np.float32).min, background).astype(np.float32)
    assert np.isfinite(FUNCTIONS[name](image)).all()
