"""Accuracy of `deconvolve` with default arguments."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, signal
from skimage import restoration

import tvarray as tva
from tests.support.inverse_problems import BLURRED, CAMERA, IMAGE
from tests.support.noise_samples import make_failing_case, mark_known_failure
from tests.support.psfs import PLANE_PSF, VOLUME_PSF, make_gaussian_psf
from tests.support.samples import add_noise, compute_gain_db, compute_rms, load_camera, make_cells
from tvarray import simulate
from tvarray.simulate.fluorescence import generate_tissue


def compress_jpeg(image):
    stream = io.BytesIO()
    Image.fromarray(image.round().clip(0, 255).astype(np.uint8)).save(stream, "JPEG", quality=75)
    return np.asarray(Image.open(stream))


def blur_volume(volume):
    return ndimage.gaussian_filter(volume, (2, 1.3, 1.3), mode="wrap")


def find_best_richardson_lucy_error(image, clean, iteration_count):
    estimate, errors = np.full(image.shape, image.mean()), []
    for _ in range(iteration_count):
        estimate = estimate * blur_volume(image / (blur_volume(estimate) + 1e-12))
        errors.append(estimate - clean)
    return min(errors, key=compute_rms)


@pytest.mark.parametrize("model", [None, "tv"])
def test_unknown_boundary_does_not_ring(model):
    scene, psf = load_camera(140), np.eye(11) + np.eye(11, k=1) * 0.5
    inner = np.s_[20:-20, 20:-20]
    image = add_noise(ndimage.convolve(scene, psf / psf.sum(), mode="wrap"), 2)
    periodic = tva.deconvolve(image, psf, model=model, boundary="wrap")[inner] - scene[inner]
    error = tva.deconvolve(image[inner], psf, model=model) - scene[inner]
    assert compute_gain_db(error, periodic) > -1
    assert compute_gain_db(error, image[inner] - scene[inner]) > 5


@pytest.mark.parametrize("psf", [PLANE_PSF, VOLUME_PSF], ids=["2d", "3d"])
def test_sparse_beads_match_richardson_lucy(rng, psf):
    shape = (128, 128) if psf.ndim == 2 else (24, 64, 64)
    beads = np.zeros(shape)
    beads[*rng.integers(6, np.array(shape) - 6, (30, len(shape))).T] = 6000
    beads = ndimage.gaussian_filter(beads, 0.7)
    image = rng.poisson(ndimage.convolve(beads, psf)).astype(np.float32)
    result = tva.deconvolve(image, psf)
    assert (
        compute_gain_db(result - beads, restoration.richardson_lucy(image, psf, 20, False) - beads)
        > -1
    )
    assert result.min() >= 0
    assert result.sum() == pytest.approx(image.sum(), rel=0.02)


@pytest.mark.parametrize("photons", [3, 100])
def test_dim_volume_beats_best_richardson_lucy_iterate(rng, photons):
    clean = photons * make_cells((20, 48, 48))
    image = rng.poisson(ndimage.convolve(clean, VOLUME_PSF, mode="wrap")).astype(np.float32)
    result = tva.deconvolve(image, VOLUME_PSF, boundary="wrap")
    assert compute_gain_db(result - clean, find_best_richardson_lucy_error(image, clean, 40)) > 0.5
    assert result.sum() == pytest.approx(image.sum(), rel=0.02)


@pytest.mark.parametrize(
    ("make_image", "limit"),
    [
        (lambda: compress_jpeg(IMAGE), 9),
        (lambda: BLURRED + ndimage.gaussian_filter(add_noise(0 * CAMERA, 10), 1), 11),
        (lambda: add_noise(BLURRED, np.linspace(0.5, 12, 192)), 10),
    ],
    ids=["JPEG", "correlated", "uneven"],
)
def test_deconvolve_handles_non_white_noise(make_image, limit):
    assert compute_rms(tva.deconvolve(make_image(), PLANE_PSF) - CAMERA) < limit


@pytest.mark.parametrize("kind", simulate.INSTRUMENTS)
def test_default_result_is_never_worse_than_input(kind):
    for seed in range(2):
        rng = np.random.default_rng([seed, *kind.encode()])
        scene = simulate.generate_scene(rng, (96, 112), photos=[CAMERA])
        psf, instrument = (
            make_gaussian_psf((15, 15), rng.uniform(1, 2.2)),
            simulate.sample_instrument(rng, scene.shape, kind),
        )
        image = instrument.record_image(ndimage.convolve(scene, psf[None]), rng)[0]
        truth = np.mean([instrument.record_image(scene, rng)[0] for _ in range(16)], axis=0)
        assert compute_gain_db(tva.deconvolve(image, psf) - truth, image - truth) > 0, seed


def test_time_axis_improves_on_independent_frames(rng):
    clean = np.stack([10 * make_cells((64, 64))] * 8)
    series = rng.poisson(ndimage.convolve(clean, PLANE_PSF[None]))
    single = tva.deconvolve(series, PLANE_PSF, axes=(1, 2))
    assert (
        compute_gain_db(tva.deconvolve(series, PLANE_PSF, time_axis=0) - clean, single - clean) > 1
    )


@pytest.mark.parametrize(
    ("kind", "peak"),
    [
        make_failing_case("beads", 20, reason="The gain is -1.2 dB; limit 0"),
        make_failing_case("beads", 600, reason="The gain is -1.7 dB; limit 0"),
        ("tissue", 20),
        ("tissue", 600),
    ],
)
def test_volume_without_background_beats_best_richardson_lucy_iterate(rng, kind, peak):
    shape = (20, 40, 40)
    scene = ndimage.gaussian_filter(1.0 * (rng.random(shape) < 1e-3), 0.8, mode="wrap")
    scene = scene if kind == "beads" else generate_tissue(rng, shape)
    clean = peak * scene / blur_volume(scene).max()
    image = rng.poisson(blur_volume(clean)).astype(np.float32)
    result = tva.deconvolve(image, make_gaussian_psf((17, 11, 11), (2, 1.3, 1.3)), boundary="wrap")
    assert compute_gain_db(result - clean, find_best_richardson_lucy_error(image, clean, 150)) > 0
    assert result.sum() == pytest.approx(image.sum(), rel=0.02)


def deconvolve_stars(rng, has_photon_noise):
    """Return the stars and the result, on a sky of 500 with sigma 23."""
    stars = np.zeros((128, 128))
    stars[*rng.integers(4, 124, (2, 40))] = np.geomspace(2e3, 1e6, 40)
    blurred = 500 + ndimage.convolve(stars, PLANE_PSF)
    result = tva.deconvolve(
        rng.poisson(blurred) if has_photon_noise else add_noise(blurred, 23), PLANE_PSF
    )
    return stars, result


@pytest.mark.parametrize("has_photon_noise", [False, True])
def test_stars_have_no_moats(rng, has_photon_noise):
    stars, result = deconvolve_stars(rng, has_photon_noise)
    assert result.min() > 500 - 5 * 23
    assert np.sum(result - 500) == pytest.approx(stars.sum(), rel=0.02)


@mark_known_failure(
    "Beside stars of 1e6 the sky rises by 52 sigma, or 8 with photon noise; limit 5"
)
@pytest.mark.parametrize("has_photon_noise", [False, True])
def test_stars_have_no_specks(rng, has_photon_noise):
    stars, result = deconvolve_stars(rng, has_photon_noise)
    assert result[ndimage.maximum_filter(stars, 7) == 0].max() < 500 + 5 * 23


@pytest.mark.parametrize("psf", [PLANE_PSF, VOLUME_PSF], ids=["2d", "3d"])
def test_oversubtracted_background_matches_unclipped_result(psf):
    cells = make_cells((112, 112) if psf.ndim == 2 else (16, 44, 44), seed=3)
    clean = 300 * (cells - cells.min()) / np.ptp(cells) - 20
    image = add_noise(ndimage.convolve(clean, psf), 10)
    result, unclipped = tva.deconvolve(image.clip(0), psf), tva.deconvolve(image, psf).clip(0)
    assert compute_gain_db(result - clean.clip(0), unclipped - clean.clip(0)) > -0.5
    assert result.min() == 0
    assert result.sum() == pytest.approx(clean.clip(0).sum(), rel=0.02)


def test_object_clipped_without_dark_noise_keeps_its_flux(rng):
    """Its surroundings are constant, but are measurements and not padding."""
    z, y, x = np.ogrid[-5:5, -16:16, -16:16]
    blurred = ndimage.convolve(2000.0 * (4 * z**2 + y**2 + x**2 < 50), VOLUME_PSF)
    image = (rng.poisson(blurred + 20) - 200).clip(0)
    assert tva.deconvolve(image, VOLUME_PSF).sum() == pytest.approx(image.sum(), rel=0.05)


def test_widefield_haze_returns_to_nucleus(rng):
    z, y, x = np.ogrid[-8:12, -18:22, -20:20]
    is_nucleus = (z / 3.5) ** 2 + (y / 9) ** 2 + (x / 11) ** 2 < 1
    clean = (
        1500
        * is_nucleus
        * np.exp(3 * ndimage.gaussian_filter(rng.normal(size=is_nucleus.shape), 1.2))
    )
    psf = tva.psf(
        na=1.2, index=1.33, wavelength=0.5, spacing=(0.4, 0.3, 0.3), image_shape=clean.shape
    )
    image = rng.poisson(20 + signal.fftconvolve(clean, psf, "same"))
    assert (image - 20)[is_nucleus].sum() < 0.25 * clean.sum()
    assert 0.82 < (tva.deconvolve(image, psf) - 20)[is_nucleus].sum() / clean.sum() < 1.05
