"""Accuracy of `estimate_noise`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import tvarray as tva
from tests.support.noise_samples import (
    make_coloured_noise,
    make_failing_case,
    make_texture,
    mark_known_failure,
)
from tests.support.samples import (
    add_noise,
    compute_gain_db,
    compute_rms,
    load_astronaut,
    load_camera,
    make_blobs,
    make_cells,
)
from tvarray import simulate
from tvarray.backend import to_host

#: A filter of unit norm, and the correlation of adjacent pixels that it causes.
TAPS = np.array([0.15, 1, 0.15]) / np.hypot(1, 0.15 * np.sqrt(2))
TAP_CORRELATION = TAPS[1:] @ TAPS[:-1]


@pytest.mark.parametrize("sigma", [5, 15, 50])
def test_white_noise_has_only_sigma(library, sigma):
    noise = tva.estimate_noise(library.array(add_noise(load_camera(300), sigma)))
    assert noise.sigma == pytest.approx(sigma, rel=0.05)
    assert (noise.gain, noise.correlation) == (0, (0, 0))


def test_curve_follows_variance_after_clipping():
    clean = load_camera(300)
    image = add_noise(clean, 40).round().clip(0, 255).astype(np.uint8)
    noise = tva.estimate_noise(image)
    intensity, variance = noise.curve
    expected = [add_noise(np.full(10_000, v), 40).clip(0, 255).std() for v in (25, 128, 215)]
    actual = np.interp([31, 128, 212], intensity.ravel(), noise.sigma * np.sqrt(variance.ravel()))
    assert_allclose(actual, expected, rtol=0.12)
    assert compute_gain_db(tva.denoise(image) - clean, tva.denoise(image, sigma=40) - clean) > -0.1


def simulate_camera(rng, photons, read_noise):
    """Return an image with a gain of 4, and its true sigma."""
    flux = photons * make_cells((300, 300))
    image = 100 + 4 * rng.normal(rng.poisson(flux), read_noise)
    return image, 4 * np.sqrt(flux.mean() + read_noise**2)


@pytest.mark.parametrize(("photons", "read_noise"), [(0.2, 0), (3, 0), (3, 1.5), (100, 2)])
def test_camera_gain_is_estimated(rng, photons, read_noise):
    image, _ = simulate_camera(rng, photons, read_noise)
    assert tva.estimate_noise(image).gain == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    ("photons", "read_noise"),
    [make_failing_case(0.2, 0, reason="sigma is 10.0% high; limit 5%"), (3, 0), (3, 1.5), (100, 2)],
)
def test_camera_sigma_is_estimated(rng, photons, read_noise):
    image, sigma = simulate_camera(rng, photons, read_noise)
    assert tva.estimate_noise(image).sigma == pytest.approx(sigma, rel=0.05)


def test_correlation_is_estimated_per_axis(rng):
    image = load_camera(300) + ndimage.convolve1d(rng.normal(0, 15, (300, 300)), TAPS, 0)
    noise = tva.estimate_noise(image)
    assert noise.sigma == pytest.approx(15, rel=0.05)
    assert_allclose(noise.correlation, (TAP_CORRELATION, 0), atol=0.04)


def make_textured_steps(rng):
    """Return a scene whose texture has a variance proportional to the intensity."""
    steps = np.tile(np.repeat([0.0, 30, 70, 120, 180], 64), (320, 1))
    return steps + 4 * np.sqrt(steps) * make_texture(rng, steps.shape, 0.6)


@pytest.mark.parametrize("sigma", [5, 15])
def test_intensity_dependent_texture_is_not_photon_noise(rng, sigma):
    assert tva.estimate_noise(add_noise(make_textured_steps(rng), sigma)).gain == 0


@pytest.mark.parametrize(
    "sigma",
    [
        make_failing_case(5, reason="sigma is 12.5% high; limit 5%"),
        15,
    ],
)
def test_intensity_dependent_texture_does_not_bias_sigma(rng, sigma):
    noise = tva.estimate_noise(add_noise(make_textured_steps(rng), sigma))
    assert noise.sigma == pytest.approx(sigma, rel=0.05)


@mark_known_failure("correlation is (0.12, 0.10); expected (0, 0)")
def test_texture_with_gap_is_not_correlated_noise(rng):
    scene = 100 + 10 * make_texture(rng, (320, 320), 0.45)
    scene[100:150, 100:150] = 100 + 25 * make_texture(rng, (50, 50), 2)
    assert tva.estimate_noise(add_noise(scene, 4)).correlation == (0, 0)


@mark_known_failure("The correlation across rows is 0.056; limit 0.04")
def test_gain_and_correlation_are_estimated_together(rng):
    flux = 20 * make_cells((300, 300))
    noise = tva.estimate_noise(flux + ndimage.convolve1d(rng.poisson(flux) - flux, TAPS, 1))
    assert noise.gain == pytest.approx(1, rel=0.1)
    assert_allclose(noise.correlation, (0, TAP_CORRELATION), atol=0.04)


def test_gain_is_estimated_in_small_volume(rng):
    noise = tva.estimate_noise(rng.poisson(10 * make_cells((50, 40, 40))))
    assert noise.gain == pytest.approx(1, rel=0.1)


def test_time_series_has_one_noise_model(rng):
    """The frames bleach, so each one covers a different part of the variance curve."""
    clean = 40 * np.geomspace(1, 0.05, 12)[:, None, None] * make_cells((64, 64))
    noise = tva.estimate_noise(rng.poisson(clean), time_axis=0)
    assert np.ndim(noise.sigma) == 0
    assert noise.gain == pytest.approx(1, rel=0.1)


def test_sigma_is_estimated_per_item_and_channel(each_library):
    sigma = np.float32([[5, 10, 20], [40, 2, 8]])[:, None, None, :]
    image = each_library.array(add_noise(np.zeros((2, 150, 150, 3)), sigma))
    noise = tva.estimate_noise(image, axes=(1, 2), channel_axis=-1)
    assert type(noise.sigma) is type(image)
    assert_allclose(to_host(noise.sigma), sigma, rtol=0.06)


@pytest.mark.parametrize(
    "shape", [(20_000,), (40, 40, 40), (100, 100, 2), (3000, 5), (4, 5, 50, 50)]
)
def test_sigma_is_estimated_for_any_shape(shape):
    assert tva.estimate_noise(add_noise(np.zeros(shape), 3)).sigma == pytest.approx(3, rel=0.06)


def test_complex_sigma_applies_to_real_and_imaginary_parts(rng):
    image = rng.normal(0, 3, (200, 400)).view(complex)
    assert tva.estimate_noise(image).sigma == pytest.approx(3, rel=0.05)
    assert compute_rms(tva.denoise(image)) < 0.5


def test_estimate_ignores_mask_and_hot_pixels(rng):
    image = add_noise(load_camera(300) + 100, 10)
    image[:, :170] = 0
    image.flat[rng.integers(image.size, size=30)] = 5000
    assert tva.estimate_noise(image).sigma == pytest.approx(10, rel=0.06)


def test_spectrum_is_estimated_and_whitened(library, rng):
    clean = load_camera(192)
    noise, power = make_coloured_noise(rng, clean.shape, (0, 1.5))
    image = library.array(np.float32(clean + noise))
    spectrum = to_host(tva.estimate_noise(image).spectrum)
    assert_allclose(spectrum.mean(axis=0)[:12:2], power[0, :6], rtol=0.25, atol=0.05)
    options = {"model": "filters-small"}
    stated = to_host(tva.denoise(image, sigma=tva.Noise(10, spectrum=power), **options)) - clean
    white = [tva.denoise(clean + noise, sigma=sigma, **options) - clean for sigma in (10, 14, 20)]
    assert compute_gain_db(stated, min(white, key=compute_rms)) > 1
    assert compute_gain_db(to_host(tva.denoise(image, **options)) - clean, stated) > -0.3


@mark_known_failure("The correlation is 0.19 too low; limit 0.12")
def test_correlation_between_planes_is_estimated(rng):
    image = make_blobs((24, 64, 64)) + make_coloured_noise(rng, (24, 64, 64), (0.6, 0, 0))[0]
    expected = np.exp(-1 / (4 * 0.6**2)), 0, 0
    assert_allclose(tva.estimate_noise(image).correlation, expected, atol=0.12)


# With these seeds, the principal components alone suggest cross-channel noise.
@pytest.mark.parametrize(
    "seed",
    [
        make_failing_case(13, reason="One sigma differs by 56%; limit 0.1%"),
        *(17, 19, 35, 47, 60, 70, 72, 77, 81),
    ],
)
def test_unrelated_channels_are_estimated_independently(seed):
    rng = np.random.default_rng(seed)
    scenes = [simulate.generate_scene(rng, (96, 96)) for _ in range(2)]
    channels = [simulate.sample_instrument(rng, s.shape).record_image(s, rng) for s in scenes]
    image = np.concatenate(channels)
    expected = [tva.estimate_noise(channel).sigma for channel in image]
    assert_allclose(tva.estimate_noise(image, channel_axis=0).sigma.ravel(), expected, rtol=1e-3)


def test_cross_channel_noise_is_estimated_and_whitened(rng):
    clean = load_astronaut(128)
    image = add_noise(clean, 3) + rng.normal(0, 15, (128, 128, 1))
    noise = tva.estimate_noise(image, channel_axis=-1)
    power = noise.sigma.ravel() ** 2 * noise.spectrum.mean(axis=(0, 1))
    assert_allclose(np.sqrt(power), [np.sqrt(9 + 3 * 225), 3, 3], rtol=0.15)
    white = tva.denoise(image, sigma=15, channel_axis=-1) - clean
    assert compute_gain_db(tva.denoise(image, channel_axis=-1) - clean, white) > 2
