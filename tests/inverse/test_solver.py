"""Behaviour common to `deconvolve`, `inpaint` and `restore`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import tvarray as tva
from tests.support.inverse_problems import CAMERA, IMAGE
from tests.support.psfs import ASYMMETRIC_PSF, PLANE_PSF
from tests.support.samples import add_noise, compute_gain_db

NOISES = {
    "photons": tva.Noise(1, gain=2),
    "spectrum": tva.Noise(3, correlation=0.5),
    "map": np.linspace(1, 6, 48)[None],
}


@pytest.fixture(scope="module")
def baseline_error():
    """The error without invalid pixels."""
    return tva.deconvolve(IMAGE, PLANE_PSF) - CAMERA


def test_solver_converges_to_mean_for_large_weight(rng):
    image, mask = rng.normal(5, 1, (24, 24)), np.eye(24, dtype=bool)
    assert_allclose(
        tva.deconvolve(image, ASYMMETRIC_PSF, weight=30, max_iter=200), image.mean(), atol=1e-3
    )
    result = tva.inpaint(image, mask, weight=30, max_iter=200)
    assert_allclose(result, image[~mask].mean(), atol=1e-3)


def test_constant_image_is_unchanged():
    assert_allclose(tva.deconvolve(np.full((9, 9), 5.0), ASYMMETRIC_PSF), 5)
    assert_allclose(tva.inpaint(np.full((9, 9), 5.0), np.eye(9)), 5)


def test_narrow_image_matches_its_transpose(rng):
    image, psf, mask = rng.normal(size=(60, 7)), rng.random((5, 3)), rng.random((60, 7)) < 0.2
    calls = [
        lambda x, psf, _, **options: tva.deconvolve(x, psf, **options),
        lambda x, _, mask, **options: tva.inpaint(x, mask, **options),
        lambda x, *_, **options: tva.restore(x, (np.negative,) * 2, shape=x.shape, **options),
    ]
    for call in calls:
        narrow = call(image, psf, mask, weight=0.3, spacing=(2, 1))
        wide = call(image.T, psf.T, mask.T, weight=0.3, spacing=(1, 2))
        assert_allclose(narrow, wide.T, atol=1e-3)


@pytest.mark.parametrize("method", ["admm", "fista"])
@pytest.mark.parametrize("model", [None, "tv"])
@pytest.mark.parametrize("kind", NOISES)
def test_likelihoods_combine_with_all_priors_and_methods(rng, kind, model, method):
    clean = CAMERA[100:148, 120:168]
    blurred, white = ndimage.convolve(clean, PLANE_PSF), rng.normal(size=clean.shape)
    image = {
        "photons": 2 * rng.poisson(blurred / 2) + white,
        "spectrum": blurred + 6 * ndimage.gaussian_filter(white, 0.6),
        "map": blurred + NOISES["map"] * white,
    }[kind]
    options = {"sigma": NOISES[kind], "model": model}
    blur = [lambda x: ndimage.convolve(x, PLANE_PSF)] * 2
    for result in (
        tva.deconvolve(image, PLANE_PSF, method=method, **options),
        tva.restore(image, blur, shape=clean.shape, method=method, tol=1e-3, **options),
    ):
        assert compute_gain_db(result - clean, image - clean) > (1.5 if method == "admm" else 0)
    filled = tva.inpaint(image, rng.random(clean.shape) < 0.2, **options)
    assert compute_gain_db(filled - blurred, image - blurred) > 0


def test_fista_with_learned_prior_stays_stable():
    clean, blur = CAMERA[100:132, 130:162], [lambda x: ndimage.convolve(x, PLANE_PSF)] * 2
    image, options = (
        add_noise(blur[0](clean), 3),
        {"shape": clean.shape, "method": "fista", "sigma": 3},
    )
    baseline_error, long_error = (
        tva.restore(image, blur, max_iter=n, **options) - clean for n in (100, 400)
    )
    assert compute_gain_db(baseline_error, image - clean) > 1.5
    assert compute_gain_db(long_error, baseline_error) > -0.2
