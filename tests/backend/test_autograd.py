"""PyTorch and JAX: derivatives, tracing, and memory sharing through DLPack."""

import numpy as np
import pytest

import tvarray as tva
from tests.support import requirements
from tvarray.backend import use_backend

FUNCTIONS = {
    "tv": lambda image, weight: tva.denoise_tv(image, weight, tol=None, max_iter=4),
    "filters": lambda image, sigma: tva.load_model(
        requirements.RELEASED_MODELS / "v1-gated.npz"
    ).apply(image, sigma),
}
parametrize_functions = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@parametrize_functions
def test_torch_gradients_match_finite_differences(rng, function):
    torch = requirements.require_module("torch")
    image, strength = (
        torch.tensor(x, dtype=torch.float64, requires_grad=True)
        for x in (rng.normal(size=(4, 5)), 0.3)
    )
    assert torch.autograd.gradcheck(function, (image, strength), fast_mode=True)
    assert function(image.detach(), strength).requires_grad
    flat = torch.ones(4, 5, requires_grad=True)
    gradients = torch.autograd.grad(function(flat, strength).square().sum(), (flat, strength))
    assert all(gradient.isfinite().all() for gradient in gradients)


@parametrize_functions
def test_jitted_jax_gradients_match_finite_differences(rng, function):
    jax = requirements.require_module("jax")
    image, direction = rng.normal(size=(2, 4, 5))

    def compute_loss(image, strength):
        return (function(image, strength) ** 2).sum()

    gradient = jax.jit(jax.grad(compute_loss, (0, 1)))
    grad_image, grad_strength = gradient(jax.numpy.asarray(image), 0.3)
    expected = (
        compute_loss(image + 1e-6 * direction, 0.3 + 1e-6)
        - compute_loss(image - 1e-6 * direction, 0.3 - 1e-6)
    ) / 2e-6
    assert np.vdot(grad_image, direction) + grad_strength == pytest.approx(expected, rel=1e-3)
    assert all(np.isfinite(component).all() for component in gradient(jax.numpy.ones((4, 5)), 0.3))


def test_solve_tv_supports_jax_jit(rng):
    jax, image = requirements.require_module("jax"), rng.normal(size=(4, 5)).astype(np.float32)

    def compute_bound(image):
        return tva.solve_tv(image, 0.3, tol=None, max_iter=3).error_bound

    assert jax.jit(compute_bound)(image) == pytest.approx(compute_bound(image), rel=1e-4)


def test_plain_tensors_share_memory_with_kernels(rng):
    torch, jnp = requirements.require_module("torch"), requirements.require_module("jax.numpy")
    image = rng.normal(size=(4, 5)).astype(np.float32)
    tensor = torch.from_numpy(image)
    with use_backend(tensor, None) as backend:
        assert np.shares_memory(backend.asarray(tensor), image)
    for array in (tensor, jnp.asarray(image)):
        solution = tva.solve_tv(array, abs(array), start=tva.solve_tv(array, 1))
        assert (solution.backend, type(solution.dual), type(solution.converged)) == (
            "numpy",
            type(array),
            type(array),
        )
    for unshareable in (tensor.bfloat16(), tensor.clone().requires_grad_()):
        assert tva.solve_tv(unshareable, 0.1).backend == "torch"


def test_lazily_negated_tensor_keeps_sign(rng):
    values = rng.normal(size=(9, 11))
    view = requirements.require_module("torch").tensor(1j * values).conj().imag
    assert view.is_neg()
    np.testing.assert_allclose(tva.denoise_tv(view, 0.2), tva.denoise_tv(-values, 0.2))


def test_lazily_conjugated_tensor_keeps_phase(rng):
    values = 1j * rng.normal(size=(4, 5)).astype(np.float32)
    view = requirements.require_module("torch").from_numpy(values).conj()
    assert view.is_conj()
    np.testing.assert_array_equal(tva.denoise_tv(view, 0.1), tva.denoise_tv(-values, 0.1))


@parametrize_functions
def test_torch_vmap_matches_loop(rng, function):
    torch, batch = requirements.require_module("torch"), rng.normal(size=(3, 9, 11))
    mapped = torch.vmap(lambda image: function(image, 0.3))(torch.tensor(batch))
    np.testing.assert_allclose(mapped, [function(image, 0.3) for image in batch], atol=1e-9)
