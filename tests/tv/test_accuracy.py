"""The solver against independent references, and its error bound against the true error."""

from itertools import islice, product, repeat

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from skimage.restoration import denoise_tv_chambolle

import tvarray as tva
from tests.support import requirements
from tests.support.samples import (
    STEP,
    add_noise,
    build_difference_matrices,
    compute_rms,
    load_camera,
    make_blobs,
)
from tvarray.backend import Problem, Step, choose_backend, to_host
from tvarray.tv.step_schedules import generate_averaged_steps, generate_fista_steps


def test_anisotropic_tv_matches_bounded_least_squares(each_library, rng):
    image, weight = rng.normal(size=(5, 6)), rng.uniform(0.1, 0.6, (5, 6))
    matrix, limit = (
        np.vstack(build_difference_matrices((5, 6), (2, 0.8))),
        np.tile(weight.ravel(), 2),
    )
    dual = optimize.lsq_linear(matrix.T, image.ravel(), (-limit, limit), "bvls").x
    options = {"norm": "anisotropic", "spacing": (2, 0.8), "backend": each_library.backend}
    solution = tva.solve_tv(
        each_library.array(image.astype(np.float32)), weight, tol=5e-3, **options
    )
    assert solution.backend == each_library.expected_backend
    error = compute_rms(to_host(solution.image).ravel() - (image.ravel() - matrix.T @ dual))
    assert error <= to_host(solution.error_bound) < 5e-3


@pytest.mark.parametrize("norm", ["isotropic", "anisotropic"])
def test_bounded_colour_tv_matches_slsqp(library, rng, norm):
    image, matrices = (
        rng.normal(size=(3, 4, 2)),
        np.stack(build_difference_matrices((3, 4), (1, 1.5))),
    )

    def compute_objective(u):
        gradients = matrices @ u.reshape(12, 2)
        norm_axes = (0, 2) if norm == "isotropic" else 2
        norms = np.sqrt((gradients**2).sum(norm_axes, keepdims=True) + 1e-12)
        tv_gradient = np.einsum("aij,aic->jc", matrices, gradients / norms).ravel()
        residual = u - image.ravel()
        return residual @ residual / 2 + 0.3 * norms.sum(), residual + 0.3 * tv_gradient

    exact = optimize.minimize(
        compute_objective,
        np.zeros(24),
        jac=True,
        method="SLSQP",
        bounds=[(-0.5, 0.7)] * 24,
        tol=1e-14,
        options={"maxiter": 2000},
    )
    options = {"norm": norm, "spacing": (1, 1.5), "channel_axis": 2, "bounds": (-0.5, 0.7)}
    result = tva.denoise_tv(library.array(image), 0.3, tol=1e-5, **options)
    assert_allclose(to_host(result).ravel(), exact.x, atol=1e-4)


@pytest.mark.parametrize(
    "clean", [load_camera(40), make_blobs((8, 9, 10))], ids=["image", "volume"]
)
def test_denoise_tv_matches_converged_scikit_image(clean):
    image = add_noise(clean / 255, 0.1).astype(float)
    expected = denoise_tv_chambolle(image, weight=0.1, eps=0, max_num_iter=10_000)
    assert compute_rms(tva.denoise_tv(image, 0.1, tol=1e-4) - expected) < 1e-4


@pytest.mark.parametrize("weight", [1e-6, 0.01, 0.1, 1, 1e4])
@pytest.mark.parametrize("tol", [0.2, 0.02, 1e-4])
def test_error_bound_covers_true_error_and_meets_tol(weight, tol):
    image = add_noise(load_camera(24) / 255, 0.1)
    exact = tva.solve_tv(image.astype(float), weight, tol=None, max_iter=60_000).image
    solution = tva.solve_tv(image, weight, tol=tol)
    assert solution.converged
    assert solution.image.dtype == solution.dual.dtype == np.float32
    rounding = np.finfo(np.float32).eps * compute_rms(image)
    assert compute_rms(solution.image - exact) <= solution.error_bound
    assert solution.error_bound <= max(tol * compute_rms(solution.image - image), rounding)


def test_stall_warns_on_device_without_float64():
    xp = requirements.require_module("array_api_strict")
    image = xp.asarray(add_noise(np.tile(STEP, (4, 1)), 0.1), device=xp.Device("no_float64"))
    with pytest.warns(tva.ConvergenceWarning, match="float64 is not available"):
        solution = tva.solve_tv(image, 0.4, tol=1e-9)
    assert not solution.converged
    assert 1e-9 < solution.error_bound < 2e-3


def test_stall_warns_when_float64_exceeds_memory(monkeypatch):
    monkeypatch.setattr("tvarray.tv.memory_store.can_allocate", lambda *_: False)
    with pytest.warns(tva.ConvergenceWarning, match="does not fit in memory"):
        assert not tva.solve_tv(add_noise(np.tile(STEP, (4, 1)), 0.1), 0.4, tol=1e-9).converged


def test_dual_is_feasible_and_reconstructs_result(library, rng):
    image = rng.normal(size=(7, 1, 9)) + 1j * rng.normal(size=(7, 1, 9)) + 100
    options = {"axes": (2, 1, 0), "spacing": (3, 1, 0.5)}
    solution = tva.solve_tv(library.array(image), 0.7, **options)
    assert_allclose(
        to_host(tva.divergence(solution.dual, **options)) + image, to_host(solution.image)
    )
    assert np.linalg.norm(to_host(solution.dual), axis=0).max() <= 0.7 * (1 + 1e-12)


def test_fixed_steps_match_zhu_chan_reference(library, rng):
    """The reference is the primal form of the method, with dense matrices."""
    image, matrices = rng.normal(size=(4, 5)), np.stack(build_difference_matrices((4, 5), (1, 1)))
    primal, dual = image.ravel(), np.zeros((2, 20))
    for size, momentum in islice(generate_averaged_steps(), 12):
        dual = dual + size / 8 * matrices @ primal
        dual /= np.maximum(1, np.hypot(*dual) / 0.4)
        target = image.ravel() - np.einsum("aij,ai", matrices, dual)
        primal = primal + (1 + momentum) * (target - primal)
    solution = tva.solve_tv(library.array(image), 0.4, tol=None, max_iter=12)
    assert_allclose(to_host(solution.image).ravel(), primal, atol=1e-12)
    assert (int(solution.iterations), bool(solution.converged)) == (12, False)


def test_fista_steps_match_dense_reference(library, rng):
    image, matrices = rng.normal(size=(4, 5)), np.stack(build_difference_matrices((4, 5), (1, 1)))
    dual = previous = np.zeros((2, 20))
    q = 1
    for _ in range(12):
        previous_q, q = q, (1 + np.sqrt(1 + 4 * q * q)) / 2
        extrapolated = dual + (previous_q - 1) / q * (dual - previous)
        unprojected = (
            extrapolated
            + matrices @ (image.ravel() - np.einsum("aij,ai", matrices, extrapolated)) / 8
        )
        previous, dual = dual, unprojected / np.maximum(1, np.hypot(*unprojected) / 0.4)
    backend = choose_backend(library.array(image), None)
    arrays = (
        backend.asarray(library.array(a)) for a in (image[None, None], np.full((1,) * 4, 0.4))
    )
    problem = Problem(*arrays, (1, 1))
    start = backend.dual_state(problem, None)
    state, _ = backend.dual_steps(problem, start, list(islice(generate_fista_steps(), 12)))
    assert_allclose(to_host(state.dual).reshape(2, 20), dual, atol=1e-12)


def test_stalled_averaged_steps_fall_back_to_fista(monkeypatch):
    image = add_noise(load_camera(32), 20)
    exact = tva.denoise_tv(image.astype(float), 20, tol=1e-4)
    monkeypatch.setattr("tvarray.tv.solver.generate_averaged_steps", lambda: repeat(Step(40, -0.5)))
    solution = tva.solve_tv(image, 20)
    assert solution.converged
    assert 256 < solution.iterations < 1000
    assert compute_rms(solution.image - exact) <= solution.error_bound


def test_default_tol_needs_few_steps_and_checks():
    checks = []
    solution = tva.solve_tv(add_noise(load_camera(192), 25), 25, progress=checks.append)
    assert solution.iterations <= 56
    assert len(checks) <= 3


def test_solver_warns_at_max_iter():
    with pytest.warns(tva.ConvergenceWarning, match="Raise max_iter"):
        solution = tva.solve_tv(add_noise(load_camera(32), 20), 50, max_iter=3)
    assert (solution.iterations, solution.converged) == (3, False)


def test_large_weight_converges_with_defaults():
    assert tva.solve_tv(add_noise(load_camera(256), 25), 250).iterations < 3000


@pytest.mark.parametrize(("weight", "sigma"), [(1, 0), (1, 0.1), (100, 0.1), (1e4, 0.1)])
def test_long_signal_converges_with_defaults(weight, sigma):
    signal = add_noise(np.repeat([0, 1], [70_001, 130_000]), sigma)
    solution = tva.solve_tv(signal, weight)
    assert solution.iterations < 2000
    if sigma == 0:
        exact = np.where(signal, 1 - weight / 130_000, weight / 70_001)
        assert (
            compute_rms(solution.image - exact)
            <= solution.error_bound
            < 0.02 * compute_rms(exact - signal)
        )


def test_long_signal_supports_all_options(library, rng):
    signal = add_noise(np.repeat(rng.uniform(size=(2, 2, 3)), 111, axis=2), 0.05).astype(float)
    options = {"axes": 2, "channel_axis": 1, "bounds": (0.2, 0.9), "spacing": 2}
    weight = rng.uniform(4, 6, (2, 1, 333))
    solution = tva.solve_tv(library.array(signal), weight, **options)
    exact = tva.denoise_tv(signal, weight, tol=None, max_iter=50_000, **options)
    assert to_host(solution.iterations).min() > 128
    assert compute_rms(to_host(solution.image) - exact) <= to_host(solution.error_bound).max()


@pytest.mark.parametrize(("seed", "rank"), list(product(range(4), (1, 2, 3))))
def test_result_is_equivariant(seed, rank):
    """Vary the scale, the offset, the axis order, the unit of length and the batch."""
    rng = np.random.default_rng([seed, rank])
    image = rng.normal(size=(2, *rng.integers(2, 20, rank)))
    spacing, axes = rng.uniform(0.5, 2, rank), tuple(range(1, rank + 1))
    weight, norm = rng.uniform(0, 1, image.shape), rng.choice(["isotropic", "anisotropic"])
    scale, offset, length_unit = (
        10 ** rng.uniform(-20, 20),
        rng.uniform(-100, 100),
        10 ** rng.uniform(-9, 9),
    )
    bounds = np.array([-0.5, 1]) if seed % 2 else np.array([-np.inf, np.inf])

    def run_solver(image, weight, **options):
        return tva.denoise_tv(image, weight, norm=str(norm), tol=None, max_iter=30, **options)

    reference = run_solver(image, weight, axes=axes, spacing=spacing, bounds=bounds)
    scaled = run_solver(
        scale * (image + offset),
        scale * length_unit * weight,
        axes=axes,
        spacing=length_unit * spacing,
        bounds=scale * (bounds + offset),
    )
    assert_allclose(scaled / scale - offset, reference, atol=1e-10)
    single_item = run_solver(
        image[1].T, weight[1].T, axes=range(rank), spacing=spacing[::-1], bounds=bounds
    )
    assert_allclose(single_item.T, reference[1], atol=1e-12)
    if not seed % 2:
        assert_allclose(reference.mean(axes), image.mean(axes), atol=1e-12)
