"""`restore` with user-defined operators."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage, sparse

import tvarray as tva
from tests.support import requirements
from tests.support.inverse_problems import CAMERA, solve_reference
from tests.support.psfs import ASYMMETRIC_PSF
from tests.support.samples import add_noise, compute_gain_db, compute_rms, load_camera
from tvarray.backend import to_host

BLUR_OPERATOR = [
    partial(f, weights=ASYMMETRIC_PSF, mode="wrap") for f in (ndimage.convolve, ndimage.correlate)
]


@pytest.mark.parametrize("method", ["fista", "admm"])
@pytest.mark.parametrize("form", ["dense", "sparse", "scipy", "pylops", "functions"])
def test_restore_matches_reference_solver(rng, method, form):
    matrix = 30 * rng.normal(size=(16, 20))
    measured = matrix @ rng.uniform(size=20)
    operator = {
        "dense": lambda: matrix,
        "sparse": lambda: sparse.csr_array(matrix),
        "scipy": lambda: sparse.linalg.aslinearoperator(matrix),
        "pylops": lambda: requirements.require_module("pylops").MatrixMult(matrix),
        "functions": lambda: (lambda x: matrix @ x.ravel(), lambda y: (matrix.T @ y).reshape(4, 5)),
    }[form]()
    options, reports = {"norm": "anisotropic", "bounds": (0.3, 0.7), "tol": 1e-7}, []
    result = tva.restore(
        measured,
        operator,
        shape=(4, 5),
        weight=200,
        method=method,
        progress=reports.append,
        **options,
    )
    assert_allclose(result, solve_reference(matrix, measured, (4, 5), 200, (0.3, 0.7)), atol=1e-4)
    assert reports[-1].figures["change"] <= 1e-7


def test_restore_with_unitary_operator_matches_denoise_tv(library, rng):
    image = rng.normal(size=(6, 14)).view(complex)
    measured = library.array(np.fft.fft2(image, norm="ortho"))
    fft = tva.backend.get_namespace(measured).fft
    operator = lambda x: fft.fftn(x, norm="ortho"), lambda y: fft.ifftn(y, norm="ortho")
    result = tva.restore(measured, operator, shape=(6, 7), weight=0.5, tol=1e-6)
    assert type(result) is type(measured)
    assert_allclose(to_host(result), tva.denoise_tv(image, 0.5, tol=1e-5), atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"method": "fista"}, {"model": "tv"}, {"model": "local-tv"}], ids=str
)
def test_restore_chooses_prior_strength(options):
    clean = load_camera(64)
    operator = [
        lambda x, f=f: 1e-6 * f(x, ASYMMETRIC_PSF, mode="wrap")
        for f in (ndimage.convolve, ndimage.correlate)
    ]
    measured = add_noise(operator[0](clean), 4e-6)
    result = tva.restore(measured, operator, shape=clean.shape, **options)
    assert compute_gain_db(result - clean, 1e6 * measured - clean) > 3


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        ((lambda x: x, lambda y: 1.1 * y), "adjoint is wrong"),
        ((lambda x: ndimage.convolve(x, ASYMMETRIC_PSF),) * 2, "adjoint is wrong"),
        ((lambda x: 1j * x, lambda y: 1j * y), "adjoint is wrong"),
        ((lambda x: 0 * x,) * 2, "not all zero"),
        ((lambda x: x, lambda y: y[1:]), "adjoint must return shape"),
        (np.eye(5), r"must have shape \(144, 144\)"),
        (print, "a pair of functions"),
    ],
)
def test_restore_rejects_invalid_operator(operator, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tva.restore(load_camera(12), operator, shape=(12, 12), weight=1)


def test_restore_solves_mixed_items_as_one_problem(rng):
    mixing = np.kron([[2, 1], [1, -1]], np.eye(6))
    image = rng.uniform(size=(2, 6))
    measured = mixing @ image.ravel()
    result = tva.restore(measured, mixing, shape=(2, 6), axes=1, weight=1e-6, bounds=(0, 1))
    assert_allclose(result, image, atol=1e-3)


@pytest.mark.parametrize("name", ["sparse_view_ct", "undersampled_mri"])
def test_examples_beat_unregularised_reconstruction(name):
    example = Path(__file__).parents[2] / "examples" / f"{name}.py"
    baseline, regularised = runpy.run_path(example)["errors"]
    assert regularised < baseline / 3


def test_data_weight_and_nan_match_reference_solver(rng):
    matrix, data_weight = rng.normal(size=(18, 20)), rng.uniform(0.1, 9, 18)
    measured = matrix @ rng.uniform(size=20)
    data_weight[3] = 0
    sqrt_weight = np.sqrt(data_weight * (np.arange(18) != 5))
    expected = solve_reference(sqrt_weight[:, None] * matrix, sqrt_weight * measured, (4, 5), 2)
    measured[3], measured[5] = 1e9, np.nan
    options = {"weight": 2, "norm": "anisotropic", "tol": 1e-8, "data_weight": data_weight}
    assert_allclose(tva.restore(measured, matrix, shape=(4, 5), **options), expected, atol=1e-4)


def test_warm_start_reduces_step_count(rng):
    matrix, reports = rng.normal(size=(30, 40)), [[], []]
    restore = partial(tva.restore, matrix @ np.repeat([1.0, 3], 20), matrix, shape=40, weight=1)
    cold_started = restore(method="fista", progress=reports[0].append, tol=1e-6)
    warm_started = restore(method="fista", progress=reports[1].append, start=cold_started)
    assert len(reports[1]) < len(reports[0]) / 4
    assert_allclose(warm_started, cold_started, atol=1e-2)
    with pytest.raises(ValueError, match="start must have shape"):
        restore(start=cold_started[1:])


def test_restore_accepts_callable_prior():
    measured = add_noise(BLUR_OPERATOR[0](load_camera(48)), 4)
    restore = partial(tva.restore, measured, BLUR_OPERATOR, shape=(48, 48), sigma=4)
    result = restore(
        model=lambda image, sigma: tva.denoise(image, sigma=sigma, model="filters-small")
    )
    assert_allclose(result, restore(model="filters-small"), atol=0.05)
    with pytest.raises(ValueError, match="model must return an image of shape"):
        restore(model=lambda image, sigma: image[1:])


def test_restore_weights_measurements_by_sigma_map():
    clean, sigma = load_camera(64), np.where(np.arange(64) % 2, 1.0, 30)[None]
    restore = partial(
        tva.restore, add_noise(BLUR_OPERATOR[0](clean), sigma), BLUR_OPERATOR, shape=clean.shape
    )
    assert (
        compute_gain_db(restore(sigma=sigma) - clean, restore(sigma=compute_rms(sigma)) - clean) > 3
    )


def test_well_conditioned_operator_needs_fewer_calls(rng):
    def count_calls(factors):
        call_log = []

        def apply_factors(image):
            call_log.append(1)
            return factors * image

        image = apply_factors(add_noise(load_camera(32), 10))
        tva.restore(
            image, (apply_factors, apply_factors), shape=(32, 32), weight=2, tol=None, max_iter=20
        )
        return len(call_log)

    assert count_calls(0.5) < 0.5 * count_calls(rng.uniform(0.1, 1, (32, 32)))


def run_plug_and_play(measured, forward, adjoint, sigma):
    """Take 20 half-quadratic steps with filters-large, given sigma, on a real image in [0, 1]."""
    network, backprojection = tva.load_model("filters-large"), adjoint(measured)
    image, size = np.zeros_like(backprojection), backprojection.size
    probe = np.random.default_rng(0).normal(size=image.shape)
    image_sigma = sigma * np.linalg.norm(probe) / np.linalg.norm(forward(probe))
    for prior_sigma in np.geomspace(0.2, max(image_sigma, 0.01), 20):
        penalty = 0.23 * (sigma / prior_sigma) ** 2
        normal = sparse.linalg.LinearOperator(
            (size, size),
            lambda x, p=penalty: adjoint(forward(x.reshape(probe.shape))).ravel() + p * x,
            dtype=float,
        )
        target = (backprojection + penalty * image).ravel()
        fitted, _ = sparse.linalg.cg(normal, target, image.ravel(), maxiter=20)
        image = network(np.float32(fitted).reshape(image.shape), prior_sigma)
    return image


@pytest.mark.parametrize("modality", ["mri", "ct"])
def test_default_restore_matches_plug_and_play_loop(rng, modality):
    clean = CAMERA[::3, ::3] / 255
    if modality == "mri":
        is_sampled = (abs(np.fft.fftfreq(64)) < 0.06) | (rng.random(64) < 0.25)
        rows, sigma = is_sampled[:, None], 0.01
        operator = (
            lambda image: rows * np.fft.fft2(image, norm="ortho"),
            lambda values: np.fft.ifft2(rows * values, norm="ortho").real,
        )
        measured = operator[0](clean) + rows * (rng.normal(0, sigma, (64, 64, 2)) @ [1, 1j])
    else:
        y, x = np.indices(clean.shape).reshape(2, 1, -1) - 31.5
        angles = np.linspace(0, np.pi, 20, endpoint=False)[:, None]
        cells = np.round(x * np.cos(angles) + y * np.sin(angles)).astype(int) + 46
        indices = np.ravel(cells + 92 * np.arange(20)[:, None]), np.tile(np.arange(64**2), 20)
        matrix, sigma = sparse.csr_array((np.ones(cells.size), indices), (20 * 92, 64**2)), 0.2
        operator = (
            lambda image: (matrix @ image.ravel()).reshape(20, 92),
            lambda values: (matrix.T @ values.ravel()).reshape(64, 64),
        )
        measured = rng.normal(operator[0](clean), sigma)
    result = tva.restore(measured, operator, shape=clean.shape)
    expected = run_plug_and_play(measured, *operator, sigma)
    assert compute_gain_db(result - clean, expected - clean) > -0.1
