"""The items of a batch are solved independently."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tvarray as tva
from tests.support.psfs import ASYMMETRIC_PSF
from tests.support.samples import add_noise, load_camera, make_blobs
from tvarray.backend import to_host
from tvarray_numpy.backend import NumpyBackend


def make_diverse_items(side=24):
    """Return items that differ in scale, offset, noise and iteration count, and their sigmas."""
    scenes = [
        load_camera(side),
        1e-3 * make_blobs((side, side)) + 5,
        np.full((side, side), 7),
        load_camera(side).T,
    ]
    sigmas = np.array([2, 0.02, 0, 30])[:, None, None]
    return add_noise(np.stack(scenes), sigmas), sigmas


@pytest.mark.parametrize(
    "options",
    [
        {"weight": 0.3},
        {"model": "tv", "boundary": "wrap", "bounds": (5.1, 150)},
        {"model": "tv", "method": "fista"},
        {"model": "filters-small"},
        {"model": "local-tv", "method": "fista", "max_iter": 9, "bounds": (5.1, None)},
    ],
    ids=str,
)
def test_deconvolved_item_is_independent_of_batch(options):
    images, sigmas = make_diverse_items()
    sigmas = [None] * len(images) if "weight" in options else sigmas
    sigma = None if "weight" in options else sigmas
    batched = tva.deconvolve(images, ASYMMETRIC_PSF, sigma=sigma, axes=(1, 2), **options)
    for image, sigma, result in zip(images, sigmas, batched, strict=True):
        single = tva.deconvolve(image, ASYMMETRIC_PSF, sigma=sigma, **options)
        assert_allclose(result, single, atol=1e-4 * image.std())


@pytest.mark.parametrize("options", [{"model": "tv"}, {"weight": 3}, {"max_iter": 5}], ids=str)
def test_inpainted_item_is_independent_of_batch(rng, options):
    images = make_diverse_items()[0]
    masks = rng.random(images.shape) < np.array([0.8, 0.3, 0.5, 0])[:, None, None]
    batched = tva.inpaint(images, masks, axes=(1, 2), **options)
    for image, mask, result in zip(images, masks, batched, strict=True):
        assert_allclose(result, tva.inpaint(image, mask, **options), atol=1e-4 * image.std())


def test_batch_step_count_equals_that_of_slowest_item():
    def count_steps(image, **options):
        reports = []
        tva.deconvolve(image, ASYMMETRIC_PSF, weight=0.3, progress=reports.append, **options)
        return len(reports)

    images = make_diverse_items()[0]
    assert count_steps(images, axes=(1, 2)) == max(map(count_steps, images))


def test_group_size_does_not_change_result(rng, monkeypatch):
    images = np.tile(make_diverse_items()[0], (2, 1, 1))
    masks = rng.random(images.shape) < (np.arange(8) % 3 / 4)[:, None, None]
    calls = (
        lambda: tva.deconvolve(images, ASYMMETRIC_PSF, model="tv", axes=(1, 2)),
        lambda: tva.inpaint(images, masks, model="tv", axes=(1, 2)),
    )
    batched = [call() for call in calls]
    monkeypatch.setattr(NumpyBackend, "batch_pixels", 3 * images[0].size // 2)
    for call, result in zip(calls, batched, strict=True):
        assert_allclose(call(), result, rtol=1e-5, atol=1e-4)


def test_converged_items_are_kept_at_max_iter():
    images = np.stack([add_noise(load_camera(24), 5), np.full((24, 24), 3, np.float32)])
    with pytest.warns(tva.ConvergenceWarning, match="max_iter=3"):
        result = tva.deconvolve(images, ASYMMETRIC_PSF, weight=1, axes=(1, 2), max_iter=3)
    assert_allclose(
        result[0], tva.deconvolve(images[0], ASYMMETRIC_PSF, weight=1, tol=None, max_iter=3)
    )
    assert_allclose(result[1], 3)


@pytest.mark.parametrize("method", ["fista", "admm"])
def test_batches_match_across_libraries(each_library, method):
    images = make_diverse_items(10)[0][:2]
    with_nan = np.where(np.eye(10, dtype=bool), np.nan, images)
    options = {"model": "tv", "sigma": 2, "axes": (1, 2), "bounds": (0, 200), "tol": 0.03}
    for function, image in [
        (partial(tva.deconvolve, psf=ASYMMETRIC_PSF, method=method), images),
        (tva.inpaint, with_nan),
    ]:
        result = function(each_library.array(image), backend=each_library.backend, **options)
        assert type(result) is type(each_library.array(image))
        assert_allclose(to_host(result), function(image, **options), rtol=1e-4)


def test_inpaint_separates_items_with_different_noise(rng):
    images, mask = add_noise(np.stack([load_camera(40)] * 2), 10), rng.random((40, 40)) < 0.3
    noise = tva.Noise(10, correlation=np.reshape([0, 0.4], (2, 1, 1)))
    batched = tva.inpaint(images, np.stack([mask] * 2), sigma=noise, model="tv", axes=(1, 2))
    assert_allclose(batched[0], tva.inpaint(images[0], mask, sigma=10, model="tv"), atol=1e-3)
