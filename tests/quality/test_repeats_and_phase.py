"""Repeated pixels, frames and channels, and a complex phase, cost no quality."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import tvarray as tva
from tests.support.noise_samples import make_failing_case, mark_known_failure
from tests.support.psfs import make_gaussian_psf
from tests.support.requirements import require_module
from tests.support.samples import add_noise, compute_gain_db, compute_rms, load_camera
from tvarray.backend import to_host
from tvarray.inputs.repeats import detect_repeats

CLEAN = load_camera(72)
NOISY = add_noise(CLEAN, 10)
ROWS, COLUMNS = np.indices(CLEAN.shape)


def enlarge_image(image, factor):
    return ndimage.zoom(image, factor, order=0)


@pytest.mark.parametrize("factor", [4, 1.5, (1, 3)])
def test_enlarged_image_is_denoised_as_original(factor):
    image, expected = enlarge_image(NOISY, factor), enlarge_image(tva.denoise(NOISY), factor)
    assert_allclose(tva.denoise(image), expected, atol=1e-3)
    assert_allclose(tva.denoise(image, sigma=tva.estimate_noise(image)), expected, atol=0.05)


def test_noise_of_enlarged_image_is_correlated():
    noise = tva.estimate_noise(enlarge_image(add_noise(0 * CLEAN, 10), (4, 2)))
    assert noise.sigma == pytest.approx(10, rel=0.05)
    assert noise.correlation == pytest.approx((3 / 4, 1 / 2), abs=0.02)


@mark_known_failure("The RMS error is 7.3; limit 7")
def test_tv_removes_repeated_noise():
    assert compute_rms(tva.denoise_tv(enlarge_image(NOISY, 3)) - enlarge_image(CLEAN, 3)) < 7


def test_deconvolution_removes_repeated_noise():
    blurred = enlarge_image(add_noise(ndimage.gaussian_filter(CLEAN, 1.2), 10), 2)
    result, clean = (
        tva.deconvolve(blurred, make_gaussian_psf((19, 19), 2.4)),
        enlarge_image(CLEAN, 2),
    )
    assert compute_gain_db(result - clean, blurred - clean) > 2


@pytest.mark.parametrize("counts", [4, [1, 1, 2, 1]])
def test_repeated_frames_are_denoised_as_distinct_frames(counts):
    series = add_noise(np.stack([CLEAN[i : i + 40, :40] for i in range(4)]), 10)
    result = tva.denoise(np.repeat(series, counts, axis=0), time_axis=0)
    assert_allclose(result, np.repeat(tva.denoise(series, time_axis=0), counts, axis=0), atol=1e-3)


def test_equal_channels_are_denoised_as_grey(library):
    image, expected = np.stack([NOISY] * 3, axis=-1), np.stack([tva.denoise(NOISY)] * 3, axis=-1)
    assert_allclose(to_host(tva.denoise(library.array(image), channel_axis=-1)), expected, atol=0.1)


def test_estimate_of_equal_channels_can_be_passed_back():
    image = np.stack([NOISY] * 3)
    result = tva.denoise(image, sigma=tva.estimate_noise(image, channel_axis=0), channel_axis=0)
    assert compute_rms(result - tva.denoise(NOISY)) < 0.3


@pytest.mark.parametrize(
    "passes_estimate",
    [False, make_failing_case(True, reason="The maximum difference is 0.62; limit 0.1")],
)
def test_batch_items_have_their_own_repeats(passes_estimate):
    images = np.stack([NOISY, enlarge_image(NOISY[:36, :36], 2)])
    images[:, :6, :8] = np.nan
    expected = [tva.denoise(image) for image in images]
    sigma, atol = (
        (tva.estimate_noise(images, axes=(1, 2)), 0.1) if passes_estimate else (None, 1e-3)
    )
    assert_allclose(tva.denoise(images, sigma=sigma, axes=(1, 2)), expected, atol=atol)


@pytest.mark.usefixtures("force_tiling")
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_tiled_repeats_match_in_memory(dtype):
    image = np.stack([enlarge_image(NOISY, (2.5, 2))] * 2).astype(dtype)
    lazy = require_module("dask.array").from_array(image, (2, 96, 96))
    assert_allclose(
        tva.denoise(lazy, channel_axis=0), tva.denoise(image, channel_axis=0), atol=0.05
    )
    estimates = [tva.estimate_noise(x, channel_axis=0).spectrum for x in (lazy, image)]
    assert_allclose(*estimates, rtol=1e-3)


def test_patterns_and_overlays_are_not_repeats(rng):
    chessboard = (ROWS // 2 + COLUMNS // 2) % 2
    mosaic = enlarge_image(rng.normal(size=(12, 12)), 6)
    padded, colour_bar = np.where(ROWS < 30, 0, NOISY), np.where(ROWS < 20, COLUMNS, NOISY)
    images = np.float32([chessboard, mosaic, padded, colour_bar, COLUMNS])
    assert detect_repeats(images[:, None], is_complex=False) == [None] * 5


def test_real_image_typed_as_complex_is_denoised_as_real():
    image = NOISY.astype(np.complex64)
    assert_array_equal(tva.denoise(image), tva.denoise(NOISY))
    assert tva.estimate_noise(image).sigma == pytest.approx(tva.estimate_noise(NOISY).sigma)


PHASES = {
    "ramp": 0.4 * COLUMNS + 0.25 * ROWS,
    "steep": 2.5 * COLUMNS,
    "quadratic": ((COLUMNS - 30) ** 2 + ROWS**2) / 200,
    "random": np.random.default_rng(5).uniform(0, 2 * np.pi, CLEAN.shape),
}


def add_circular_noise(clean):
    return add_noise(clean.real, 10) + 1j * add_noise(clean.imag, 10, seed=2)


@pytest.mark.parametrize("name", PHASES)
def test_any_phase_is_denoised_as_well_as_magnitude(name):
    image = add_circular_noise(clean := (CLEAN + 30) * np.exp(1j * PHASES[name]))
    result, limit = tva.denoise(image), compute_rms(tva.denoise(abs(image)) - abs(clean))
    assert compute_rms(abs(result) - abs(clean)) < 1.03 * limit
    # A random phase keeps its noise, which is that of one part.
    assert compute_rms(result - clean) < 1.06 * np.hypot(limit, 10 * (name == "random"))


def test_signed_signal_of_constant_phase_is_denoised_as_real():
    signed = CLEAN - CLEAN.mean()
    result = tva.denoise(add_circular_noise(clean := signed * np.exp(0.7j)))
    assert compute_gain_db(result - clean, tva.denoise(NOISY) - CLEAN) > -0.3


@pytest.mark.usefixtures("force_tiling")
def test_tiled_demodulation_matches_in_memory():
    clean = np.tile(CLEAN + 30, (1, 4))
    image = add_circular_noise(clean * np.exp(0.5j * np.arange(clean.shape[1])))
    lazy = require_module("dask.array").from_array(image, 96)
    options = {"model": "filters-small"}
    assert_allclose(tva.denoise(lazy, **options), tva.denoise(image, **options), atol=0.01)
