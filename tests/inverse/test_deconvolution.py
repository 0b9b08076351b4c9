"""`deconvolve`: arguments, layouts, array libraries and tiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import tvarray as tva
from tests.support import requirements
from tests.support.inverse_problems import CAMERA, IMAGE, solve_reference
from tests.support.noise_samples import make_failing_case
from tests.support.psfs import ASYMMETRIC_PSF, PLANE_PSF, VOLUME_PSF, make_gaussian_psf
from tests.support.samples import (
    add_noise,
    compute_gain_db,
    compute_rms,
    load_camera,
    make_blobs,
    make_cells,
)
from tvarray.backend import to_host
from tvarray_numpy.backend import NumpyBackend


def build_matrix(function, shape):
    return np.stack(
        [function(basis).ravel() for basis in np.eye(np.prod(shape)).reshape(-1, *shape)], 1
    )


@pytest.mark.parametrize("method", ["fista", "admm"])
@pytest.mark.parametrize("boundary", ["wrap", "unknown"])
def test_deconvolve_matches_reference_solver(rng, method, boundary):
    """With the unknown boundary, the margins pad the 3×3 image to 5×6."""
    window = np.s_[:, :] if boundary == "wrap" else np.s_[1:4, 1:4]
    matrix = build_matrix(
        lambda x: ndimage.convolve(x, ASYMMETRIC_PSF, mode="wrap")[window], (5, 6)
    )
    image = rng.uniform(size=(5, 6))[window]
    options = {"norm": "anisotropic", "method": method, "boundary": boundary, "tol": 1e-8}
    result = tva.deconvolve(image, 7 * ASYMMETRIC_PSF, weight=0.01, **options)
    assert_allclose(result, solve_reference(matrix, image, (5, 6), 0.01)[window], atol=2e-3)


@pytest.mark.parametrize(
    "bounds",
    [(None, None), make_failing_case(None, reason="An offset changes a value by 0.12; limit 0.05")],
)
def test_deconvolve_supports_volumes_channels_and_batches(library, bounds):
    clean = np.stack(
        [make_blobs((2, 10, 16, 18), seed, (0, 2, 3, 3)) for seed in range(2)], axis=-1
    )
    psf = np.stack([ASYMMETRIC_PSF, 3 * ASYMMETRIC_PSF[::-1], ASYMMETRIC_PSF])
    image = add_noise(ndimage.convolve(clean, psf[None, ..., None] / 5), 2)
    options = {"axes": (3, 1, 2), "channel_axis": -1, "sigma": 2, "tol": None, "max_iter": 8}
    options["bounds"] = bounds
    result = to_host(tva.deconvolve(library.array(image), psf.transpose(2, 0, 1), **options))
    assert compute_gain_db(result - clean, image - clean) > 3
    single = tva.deconvolve(
        1e-12 * (image[1] + 100), psf, **options | {"axes": None, "sigma": 2e-12}
    )
    assert_allclose(1e12 * single - 100, result[1], atol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"psf": np.ones(3)}, "an axis for each of axes"),
        ({"psf": [[1, -1]]}, "positive sum"),
        ({"psf": [[np.nan]]}, "psf has NaN"),
        ({"boundary": "mirror"}, "boundary must be"),
        ({"weight": 1, "model": "tv"}, "weight cannot be combined with sigma or model"),
    ],
)
def test_deconvolve_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        tva.deconvolve(load_camera(12), **{"psf": ASYMMETRIC_PSF} | arguments)


def test_fft_thread_count_does_not_change_result():
    image = add_noise(load_camera(330).repeat(2, axis=0), 2)
    options = {"weight": 1, "tol": None, "max_iter": 3}
    single_threaded, multithreaded = (
        tva.deconvolve(image, ASYMMETRIC_PSF, backend=NumpyBackend(n), **options) for n in (1, 2)
    )
    assert single_threaded.dtype == multithreaded.dtype == np.float32
    assert_allclose(single_threaded, multithreaded, atol=1e-2)


@pytest.mark.parametrize(
    "model", ["filters-large", make_failing_case(None, reason="The minimum is 0.39; expected 0")]
)
def test_bounds_or_weight_disable_nonnegativity(rng, model):
    spots = np.zeros((48, 48))
    spots[12::24, 12::24] = 1e4
    image = np.abs(add_noise(ndimage.convolve(spots, PLANE_PSF), 1))
    options = {"sigma": 1, "model": model}
    assert tva.deconvolve(image, PLANE_PSF, **options).min() == 0
    assert tva.deconvolve(image, PLANE_PSF, **options, bounds=(None, None)).min() < 0
    assert tva.deconvolve(image, PLANE_PSF, weight=0.01).min() < 0


@pytest.mark.parametrize(
    "psf", [PLANE_PSF, VOLUME_PSF, make_gaussian_psf((64, 64), 2)], ids=["2d", "3d", "wide"]
)
def test_deconvolve_rejects_psf_in_fft_order(psf):
    with pytest.raises(ValueError, match="fftshift"):
        tva.deconvolve(np.ones((20,) * psf.ndim), np.fft.ifftshift(psf))


def test_deconvolve_accepts_one_psf_per_item(library):
    psfs = np.stack([PLANE_PSF, make_gaussian_psf((11, 11), (0.8, 2))])
    images = np.stack([add_noise(ndimage.convolve(CAMERA[:48, :48], psf), 2) for psf in psfs])
    options = {"sigma": 2, "model": "filters-small", "max_iter": 4, "boundary": "wrap"}
    batched = to_host(tva.deconvolve(library.array(images), psfs, axes=(1, 2), **options))
    for image, psf, result in zip(images, psfs, batched, strict=True):
        assert_allclose(result, tva.deconvolve(image, psf, **options), atol=0.1)


def test_photon_noise_result_matches_across_libraries(library, rng):
    image = rng.poisson(20 * ndimage.convolve(make_cells((40, 40)), PLANE_PSF)).astype(np.float32)
    image[:6], image[20, 20] = np.nan, 900
    noise = tva.Noise(0.5, gain=1, correlation=0.2)
    options = {"sigma": noise, "model": "filters-small", "max_iter": 4}
    result = to_host(tva.deconvolve(library.array(image), PLANE_PSF, **options))
    assert_allclose(result, tva.deconvolve(image, PLANE_PSF, **options), atol=0.05)


@pytest.mark.parametrize("options", [{}, {"weight": 0.2}, {"photons": 30}], ids=str)
@pytest.mark.usefixtures("force_tiling")
def test_tiled_result_matches_in_memory_result(rng, options):
    clean, image, options = CAMERA, IMAGE, dict(options)
    if photons := options.pop("photons", 0):
        clean = photons * make_cells(CAMERA.shape)
        image = rng.poisson(ndimage.convolve(clean, PLANE_PSF)).astype(np.float32)
    expected = tva.deconvolve(image, PLANE_PSF, **options)
    tiled = tva.deconvolve(
        requirements.require_module("dask.array").from_array(image, 96), PLANE_PSF, **options
    )
    boundary_error = (np.asarray(tiled) - expected)[92:100]
    assert compute_rms(boundary_error) < 0.2 * compute_rms(expected - clean)
    assert compute_gain_db(np.asarray(tiled) - clean, expected - clean) > -0.05


def test_small_dask_array_is_solved_whole_by_default():
    chunked = requirements.require_module("dask.array").from_array(IMAGE, 96)
    options = {"weight": 0.2, "boundary": "wrap"}
    result = tva.deconvolve(chunked, PLANE_PSF, **options)
    assert_allclose(np.asarray(result), tva.deconvolve(IMAGE, PLANE_PSF, **options), atol=1e-3)


@pytest.mark.usefixtures("force_tiling")
def test_periodic_boundary_rejects_tiling():
    with pytest.raises(ValueError, match="'wrap' does not support tiling"):
        tva.deconvolve(
            requirements.require_module("dask.array").from_array(IMAGE, 96),
            PLANE_PSF,
            boundary="wrap",
        )
