"""Quality of `denoise` and of the automatic TV weight, relative to tuned alternatives."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from skimage import data

import tvarray as tva
from tests.support.noise_samples import make_coloured_noise, make_failing_case
from tests.support.samples import (
    add_noise,
    compute_gain_db,
    compute_rms,
    load_astronaut,
    load_camera,
    make_blobs,
    make_cells,
)


def find_best_tv_error(image, clean, weights, **options):
    return min((tva.denoise_tv(image, w, **options) - clean for w in weights), key=compute_rms)


def test_automatic_weight_is_near_optimal_for_coloured_noise(rng):
    clean = load_camera(192)
    image = clean + make_coloured_noise(rng, clean.shape, (1, 1))[0]
    best = find_best_tv_error(image, clean, np.geomspace(4, 40, 14))
    assert compute_gain_db(tva.denoise_tv(image) - clean, best) > -0.15


def test_automatic_weight_is_near_optimal_for_photon_noise(rng):
    clean = 3 * make_cells((200, 200))
    image = rng.poisson(clean).astype(np.float32)
    best = find_best_tv_error(image, clean, np.geomspace(1, 6, 15))
    assert compute_gain_db(tva.denoise_tv(image) - clean, best) > -0.15


@pytest.mark.parametrize(
    ("clean", "options"),
    [
        (load_camera(256), {}),
        (make_cells((200, 200)) * 30, {}),
        (load_astronaut(200), {"channel_axis": 2}),
        (make_blobs((40, 40, 40)), {"spacing": 1e-6}),
    ],
)
def test_automatic_weight_is_near_optimal_for_white_noise(clean, options):
    image, weights = add_noise(clean, 20), np.geomspace(5, 80, 30) * options.get("spacing", 1)
    best = find_best_tv_error(image, clean, weights, **options)
    assert compute_gain_db(tva.denoise_tv(image, **options) - clean, best) > -0.15
    assert compute_gain_db(tva.denoise(image, model="tv", **options) - clean, best) > -0.15


@pytest.mark.parametrize(
    "clean",
    [
        ndimage.zoom(load_camera(48), 4),
        ndimage.gaussian_filter(30 * make_cells((48, 48)).repeat(4, 0).repeat(4, 1), 4),
    ],
    ids=["enlarged-photo", "blurred-cells"],
)
def test_pyramid_improves_smooth_image(clean):
    image = add_noise(clean, 60)
    single_scale = tva.denoise(image, sigma=60, model="filters-large")
    assert compute_gain_db(tva.denoise(image, sigma=60) - clean, single_scale - clean) > 0.05


def test_estimated_sigma_is_as_good_as_true_sigma():
    clean = load_camera(256)
    image = add_noise(clean, 25)
    assert compute_gain_db(tva.denoise(image) - clean, tva.denoise(image, sigma=25) - clean) > -0.1


@pytest.mark.parametrize("photons", [0.1, 1, 20])
def test_photon_denoising_outperforms_tuned_tv_and_conserves_flux(rng, photons):
    clean = photons * make_cells((256, 256))
    image = rng.poisson(clean).astype(np.float32)
    result = tva.denoise(image)
    best = find_best_tv_error(image, clean, np.geomspace(0.3, 4, 10) * compute_rms(image - clean))
    assert compute_gain_db(result - clean, best) > 0
    assert result.mean() == pytest.approx(image.mean(), rel=0.005)


#: Each volume, and its spacing.
VOLUMES = {
    "piecewise-constant": (make_blobs((20, 48, 48)), (1, 1, 1)),
    "smooth": (60 * make_cells((48, 48, 13)), (1, 1, 1.5)),
    "unrelated-planes": (np.stack([np.rot90(load_camera(64), k) for k in range(5)]), (8, 1, 1)),
}


@cache
def compute_volume_gain_db(name, sigma):
    """Return the gain of volume denoising over the better of tuned TV and slicewise denoising."""
    clean, spacing = VOLUMES[name]
    image = add_noise(clean, 25)
    error = tva.denoise(image, sigma=sigma, spacing=spacing) - clean
    best = find_best_tv_error(image, clean, np.geomspace(8, 50, 10), spacing=spacing)
    slices = tva.denoise(image, sigma=sigma, axes=np.delete([0, 1, 2], np.argmax(spacing)))
    return min(compute_gain_db(error, best), compute_gain_db(error, slices - clean))


@pytest.mark.parametrize("name", VOLUMES)
def test_volume_is_no_worse_than_tv_or_slices(name):
    assert compute_volume_gain_db(name, sigma=25) >= 0


@pytest.mark.parametrize(
    "name",
    [
        "piecewise-constant",
        "smooth",
        make_failing_case("unrelated-planes", reason="The gain is exactly 0 dB; it must exceed 0"),
    ],
)
def test_volume_outperforms_tv_and_slices(name):
    assert compute_volume_gain_db(name, sigma=25) > 0


@pytest.mark.parametrize(
    "name",
    [
        "piecewise-constant",
        "smooth",
        "unrelated-planes",
    ],
)
def test_volume_with_estimated_noise_matches_tv_and_slices(name):
    assert compute_volume_gain_db(name, sigma=None) > -0.02


def test_unrelated_channels_are_not_degraded():
    channels = [load_camera(160), data.coins()[:160, :160], make_blobs((160, 160))]
    clean = np.stack(channels, axis=-1)
    image = add_noise(clean, 25)
    separate = tva.denoise(image, axes=(0, 1))
    assert compute_gain_db(tva.denoise(image, channel_axis=-1) - clean, separate - clean) > -0.1


def test_related_channels_benefit_from_joint_denoising():
    clean = load_astronaut(160)
    image = add_noise(clean, 25)
    separate = tva.denoise(image, axes=(0, 1))
    assert compute_gain_db(tva.denoise(image, channel_axis=-1) - clean, separate - clean) > 1


@pytest.mark.parametrize("denoise", [tva.denoise, tva.denoise_tv])
def test_clean_images_are_nearly_unchanged(denoise):
    for image in [data.checkerboard(), data.horse(), np.full((9, 9), 7), np.zeros((1, 1))]:
        assert_array_equal(denoise(image), image)
    for image in [make_blobs((100, 100)), np.add.outer(np.arange(99.0), np.arange(99.0))]:
        assert compute_rms(denoise(image) - image) < 1


@pytest.mark.parametrize(
    "denoise",
    [make_failing_case(tva.denoise, reason="The RMS change is 1.35; limit 1.1"), tva.denoise_tv],
)
def test_photo_with_grain_is_nearly_unchanged(denoise):
    assert compute_rms(denoise(data.camera()) - data.camera()) < 1.1


@pytest.mark.parametrize(
    "denoise",
    [
        make_failing_case(tva.denoise, reason="The RMS change is 1.35; limit 1"),
        make_failing_case(tva.denoise_tv, reason="The RMS change is 1.03; limit 1"),
    ],
)
def test_clean_photo_changes_by_under_one_grey_level(denoise):
    assert compute_rms(denoise(data.camera()) - data.camera()) < 1
