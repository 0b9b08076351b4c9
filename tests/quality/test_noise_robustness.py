"""Quality of `denoise` on images whose noise is hard to estimate."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import data

import tvarray as tva
from tests.support.noise_samples import make_failing_case, mark_known_failure
from tests.support.requirements import require_module
from tests.support.samples import add_noise, compute_gain_db, compute_rms, make_cells
from tvarray import simulate
from tvarray.simulate import defects

CAMERA = data.camera()[60:252, 160:352].astype(np.float32)
ROWS, COLUMNS = np.indices(CAMERA.shape)
RADIUS = np.hypot(ROWS - 96, COLUMNS - 96)
#: The mask and the value of each noise-free region.
REGIONS = {
    "saturated": (RADIUS < 40, 65535),
    "masked": (RADIUS > 80, 0),
    "colour-bar": (ROWS < 16, COLUMNS * 255 / 191),
}
SIGMA_RAMP = 2 + 23 * COLUMNS / 191


@pytest.mark.parametrize(
    ("denoise", "limit"),
    [
        make_failing_case(tva.denoise, 2.6, reason="The RMS error is 3.3; limit 2.6"),
        (tva.denoise_tv, 4),
    ],
)
def test_sharp_edges_are_not_photon_noise(denoise, limit):
    clean = 1000.0 * data.binary_blobs(48, 0.15, 3, rng=0)
    assert compute_rms(denoise(add_noise(clean, 5)) - clean) < limit


def make_image_with_region(name):
    mask, value = REGIONS[name]
    return np.where(mask, value, add_noise(CAMERA, 10)).astype(np.float32), mask


@pytest.mark.parametrize("name", REGIONS)
def test_noise_free_region_is_preserved_and_rest_is_denoised(name):
    image, mask = make_image_with_region(name)
    result = tva.denoise(image)
    assert compute_rms((result - CAMERA)[~mask]) < 5
    assert compute_rms((result - image)[mask]) < (1 if name == "colour-bar" else 1e-9)


def test_colour_bar_is_nearly_unchanged():
    image, mask = make_image_with_region("colour-bar")
    assert compute_rms((tva.denoise(image) - image)[mask]) < 0.5


@pytest.mark.parametrize("name", REGIONS)
def test_noise_free_region_does_not_degrade_other_pixels(name):
    image, mask = make_image_with_region(name)
    result, reference = tva.denoise(image), tva.denoise(add_noise(CAMERA, 10), sigma=10)
    assert compute_gain_db((result - CAMERA)[~mask], (reference - CAMERA)[~mask]) > -0.5


@pytest.mark.parametrize("value", [4095, 1e9])
def test_hot_pixels_are_isolated_and_optionally_removed(rng, value):
    is_hot = rng.random(CAMERA.shape) < 0.02
    image = np.where(is_hot, value, add_noise(CAMERA, 5)).astype(np.float32)
    result = tva.denoise(image)
    assert compute_rms((result - CAMERA)[~is_hot]) < 3.5
    assert_allclose(result[is_hot], value, rtol=0.01)
    error = tva.denoise(image, outliers=True) - CAMERA
    assert np.mean(np.abs(error[is_hot]) < 50) > 0.97


def test_outlier_removal_preserves_lines_and_spots():
    clean = np.zeros((64, 64))
    clean[20, :], clean[45, 30] = 100, 3000
    clean[32:] = ndimage.gaussian_filter(clean[32:], 1.2)
    image = add_noise(clean, 1)
    assert np.abs(tva.denoise(image, sigma=1, outliers=True) - clean).max() < 5


def test_sigma_ramp_is_denoised():
    image = add_noise(CAMERA, SIGMA_RAMP)
    assert compute_rms(tva.denoise(image, sigma=SIGMA_RAMP) - CAMERA) < 6.5
    assert compute_rms(tva.denoise(image) - CAMERA) < 7


def test_estimated_sigma_ramp_is_as_good_as_true_one():
    image = add_noise(CAMERA, SIGMA_RAMP)
    reference = tva.denoise(image, sigma=SIGMA_RAMP)
    assert compute_gain_db(tva.denoise(image) - CAMERA, reference - CAMERA) > -0.3


ABRUPT_MAPS = {
    "step": np.where(COLUMNS > 100, 25.0, 5),
    "quiet-band": np.where(abs(ROWS - 85) < 15, 3.0, 15),
    "disc": np.where(RADIUS < 45, 20.0, 4),
}


@pytest.mark.parametrize("name", ABRUPT_MAPS)
def test_abrupt_sigma_map_is_estimated(name):
    image = add_noise(CAMERA, sigma := ABRUPT_MAPS[name])
    reference = tva.denoise(image, sigma=sigma)
    assert compute_gain_db(tva.denoise(image) - CAMERA, reference - CAMERA) > -0.7


def test_abrupt_sigma_map_of_tiled_image_matches_in_memory():
    sigma = np.where(np.arange(800) > 500, 20, 5) * np.ones((700, 1))
    image = add_noise(0 * sigma, sigma)
    lazy = require_module("dask.array").from_array(image, 400)
    noise = tva.estimate_noise(image)
    assert_allclose(tva.estimate_noise(lazy).field, noise.field, rtol=1e-3)
    profile = np.interp([480, 520], np.linspace(0, 799, noise.field.shape[1]), noise.field.mean(0))
    assert_allclose(noise.sigma * profile, [5, 20], rtol=0.15)


def test_textured_region_is_not_abrupt_noise():
    clean = np.where(is_grass := RADIUS < 60, data.grass()[:192, :192], 100)
    image = add_noise(clean, 4)
    errors = (tva.denoise(image) - clean)[is_grass], (image - clean)[is_grass]
    assert compute_gain_db(*errors) > -0.3


@mark_known_failure("The gain is -5.0 dB; limit -1.2 dB")
def test_narrow_noisy_band_is_estimated():
    image = add_noise(CAMERA, sigma := np.where(abs(ROWS - 80) < 10, 20.0, 5))
    reference = tva.denoise(image, sigma=sigma)
    assert compute_gain_db(tva.denoise(image) - CAMERA, reference - CAMERA) > -1.2


def test_white_texture_gets_no_sigma_map():
    assert tva.estimate_noise(add_noise(data.camera(), 10)).field is None


def test_rough_sigma_map_outperforms_its_rms(rng):
    clean, sigma = 100 * make_cells((96, 96)), rng.lognormal(np.log(10), 0.5, (96, 96))
    image = add_noise(clean, sigma)
    errors = (tva.denoise(image, sigma=value) - clean for value in (sigma, compute_rms(sigma)))
    assert compute_gain_db(*errors) > 0.2


@pytest.mark.parametrize("radius", [60, make_failing_case(90, reason="It costs 4.7%; limit 3%")])
def test_circular_mask_costs_under_three_per_cent(radius):
    image, is_inside = add_noise(CAMERA, 10), radius > RADIUS
    errors = [(tva.denoise(x) - CAMERA)[is_inside] for x in (image * is_inside, image)]
    assert compute_rms(errors[0]) < 1.03 * compute_rms(errors[1])


@pytest.mark.parametrize("edge_height", [500, 5000])
def test_rough_sigma_map_causes_no_artefacts(rng, edge_height):
    sigma = rng.lognormal(1, 0.5, (96, 96))
    clean = np.where(COLUMNS[:96, :96] < 48, 0, edge_height)
    error = tva.denoise(add_noise(clean, sigma), sigma=sigma) - clean
    assert compute_rms(error) < 0.4 * compute_rms(sigma)


@pytest.mark.parametrize(
    "resample",
    [lambda x: ndimage.zoom(x, 2), lambda x: ndimage.rotate(x, 7, reshape=False)],
    ids=["enlarged", "rotated"],
)
def test_resampled_image_is_denoised(resample):
    assert compute_rms(tva.denoise(resample(add_noise(CAMERA, 10))) - resample(CAMERA)) < 6.4


def test_identical_channels_stay_identical():
    result = tva.denoise(np.stack([add_noise(CAMERA, 10)] * 3, axis=-1), channel_axis=-1)
    assert np.ptp(result, axis=-1).max() < 0.01
    assert compute_rms(result[..., 0] - CAMERA) < 5


def test_zero_channel_stays_zero():
    image = np.stack([add_noise(CAMERA, 10), add_noise(CAMERA.T, 20, seed=2), 0 * CAMERA])
    result = tva.denoise(image, channel_axis=0)
    assert_array_equal(result[2], 0)
    assert compute_rms(result[0] - CAMERA) < 5.2


def test_zero_padding_does_not_bias_gain(rng):
    image = 5.0 * rng.poisson(CAMERA / 5)
    assert tva.estimate_noise(np.pad(image, 4)).gain == pytest.approx(5, rel=0.15)
    result = tva.denoise(np.pad(image, 4))[4:-4, 4:-4]
    assert compute_gain_db(result - CAMERA, tva.denoise(image) - CAMERA) > -0.3


def make_high_contrast_scene(rng, name):
    if name == "phantom":
        return 1e4 * data.shepp_logan_phantom()
    stars = (rng.random((192, 192)) < 0.003) * rng.lognormal(8, 1.5, (192, 192))
    return ndimage.gaussian_filter(stars, 1.2)


@pytest.mark.parametrize(("name", "limit"), [("phantom", 0.28), ("stars", 0.8)])
def test_high_contrast_scene_is_denoised(rng, name, limit):
    clean = make_high_contrast_scene(rng, name)
    assert compute_rms(tva.denoise(add_noise(clean, 1)) - clean) < limit


@pytest.mark.parametrize("name", ["phantom", "stars"])
def test_estimate_at_high_contrast_is_as_good_as_true_sigma(rng, name):
    clean = make_high_contrast_scene(rng, name)
    image = add_noise(clean, 1)
    assert compute_gain_db(tva.denoise(image) - clean, tva.denoise(image, sigma=1) - clean) > -0.5


@pytest.mark.parametrize("sigma", [2, 5, 15])
def test_full_frame_texture_is_not_noise(sigma):
    clean = data.gravel()[:256, :256]
    for seed in range(2):
        image = add_noise(clean, sigma, seed)
        assert compute_gain_db(tva.denoise(image) - clean, image - clean) > -0.05


def test_heavy_tailed_read_noise_leaves_no_dark_spots(rng):
    clean = 3 * make_cells((192, 192)) ** 2
    image = 100 + rng.poisson(clean) + rng.normal(0, rng.lognormal(0, 0.35, clean.shape))
    assert (tva.denoise(image) - 100).min() > 0.5 * (image - 100).min()


#: The measured gain in dB of each (scene type, instrument, seed) that is worse than its input.
KNOWN_LOSSES = {
    ("generated", "camera", 2): -0.27,
    ("photos", "white", 2): -0.02,
    ("photos", "scanner", 0): -2.57,
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", simulate.INSTRUMENTS)
@pytest.mark.parametrize("scene_type", ["generated", "photos"])
def test_default_is_never_worse_than_input(request, scene_type, kind, seed):
    if gain_db := KNOWN_LOSSES.get((scene_type, kind, seed)):
        request.applymarker(mark_known_failure(f"The gain is {gain_db} dB; limit 0 dB"))
    rng = np.random.default_rng([seed, *kind.encode()])
    photos = [CAMERA, data.grass()] if scene_type == "photos" else ()
    scene = simulate.generate_scene(rng, (96, 112), 3 if seed == 0 else 1, photos=photos)
    instrument = simulate.sample_instrument(rng, scene.shape, kind)
    image = instrument.record_image(scene, rng)
    truth = np.mean([instrument.record_image(scene, rng) for _ in range(16)], axis=0)
    if seed == 1:
        image, overlay = defects.add_overlay(rng, image)
        truth = np.where(overlay, image, truth)
    assert compute_gain_db(tva.denoise(image, channel_axis=0) - truth, image - truth) > 0
