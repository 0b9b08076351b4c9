"""The hybrid method and the refinement of weight models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import tvarray as tva
from tests.support.samples import add_noise, compute_rms, load_camera, make_blobs
from tvarray.backend import Problem
from tvarray.training.weights.families import QuadraticFamily
from tvarray.training.weights.hybrid import iterate_hybrid
from tvarray.training.weights.refinement import _compute_error_gradient
from tvarray_numpy.backend import NumpyBackend

IMAGES = [make_blobs((64, 64), seed) for seed in range(6)]


@pytest.mark.parametrize("kind", ["constant", "quadratic", "local"])
def test_objective_decreases_until_residual_meets_tol(kind):
    model = tva.train_weights(IMAGES, sigma=12, kind=kind, patch=8, patches=600, calibrate=False)
    assert (np.diff(model.history["objective"]) < 0).all()
    assert model.history["residual"][-1] < 1e-4 <= model.history["residual"][:-1].min()


def test_constant_weight_matches_tv_of_clean_image():
    """At the optimum, the objective's derivative, TV(clean) − TV(result), is zero."""
    clean = load_camera(32)
    image = add_noise(clean, 12)
    options = {"kind": "constant", "patch": 32, "patches": 1, "calibrate": False, "tol": 1e-7}
    weight = tva.train_weights([clean], [image], **options).predict(
        image, compute_rms(image - clean)
    )
    exact = optimize.brentq(
        lambda w: (
            tva.total_variation(tva.denoise_tv(image, w, tol=1e-3)) - tva.total_variation(clean)
        ),
        1,
        50,
    )
    assert_allclose(weight, exact, rtol=0.01)


def test_first_residual_matches_paper_formula(rng):
    clean = rng.uniform(size=(50, 1, 1, 1)) + np.zeros((50, 1, 4, 4))
    patches = clean + 0.05 * rng.normal(size=clean.shape)
    z = np.c_[patches.reshape(50, 16), np.ones(50)]
    c = -tva.total_variation(patches[:, 0], axes=(1, 2)) * 256 / 16  # Per 256 pixels.
    values, vectors = np.linalg.eigh(-(z.T * c) @ z / (50 * 50))
    target = vectors * values.clip(0) @ vectors.T
    expected = np.mean(-c * np.einsum("ij,jk,ik->i", z, target, z)) - 25 * (target**2).sum()
    backend = NumpyBackend()
    first = next(
        iterate_hybrid(
            backend, QuadraticFamily(backend, z, patches), clean, patches, (1.0, 1.0), 50
        )
    )
    assert first.residual == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["quadratic", "local"])
def test_training_matches_across_libraries(each_library, kind):
    options = {
        "sigma": 12,
        "kind": kind,
        "patch": 4,
        "patches": 12,
        "max_iter": 3,
        "calibrate": False,
    }
    with pytest.warns(tva.ConvergenceWarning):
        model, expected = [
            tva.train_weights(images, backend=backend, **options)
            for images, backend in [
                (map(each_library.array, IMAGES), each_library.backend),
                (IMAGES, None),
            ]
        ]
    assert_allclose(model.history["objective"], expected.history["objective"], atol=1e-4)


def test_refinement_matches_across_libraries(library):
    options = {"sigma": 12, "patch": 6, "patches": 8, "steps": 3, "tol": 0.1}
    model = tva.train_weights(map(library.array, IMAGES), **options)
    assert model.info["error"] == pytest.approx(
        tva.train_weights(IMAGES, **options).info["error"], rel=0.02
    )


def test_error_gradient_matches_finite_differences(rng, monkeypatch):
    monkeypatch.setattr("tvarray.training.weights.refinement.FINITE_DIFFERENCE_STEP", 1e-5)
    monkeypatch.setattr("tvarray.training.weights.refinement.SOLVER_STEP_COUNT", 20_000)
    clean, image = rng.normal(size=(2, 1, 1, 5, 6))
    weight, perturbation = rng.uniform(0.1, 0.3, clean.shape), 1e-6 * rng.normal(size=clean.shape)
    gradient = _compute_error_gradient(NumpyBackend(), Problem(image, weight, (1.0, 1.0)), clean)
    up, down = (
        tva.denoise_tv(image, weight + s * perturbation, tol=None, max_iter=20_000) for s in (1, -1)
    )
    expected = (((up - clean) ** 2).sum() - ((down - clean) ** 2).sum()) / 4
    assert np.vdot(gradient, perturbation) == pytest.approx(expected, rel=1e-4)


def test_training_is_invariant_to_data_scale():
    options = {"kind": "quadratic", "patch": 4, "patches": 300}
    model = tva.train_weights(IMAGES, sigma=12, **options)
    tiny = tva.train_weights([image / 2**40 for image in IMAGES], sigma=12 / 2**40, **options)
    assert_array_equal(tiny.matrix, model.matrix)
