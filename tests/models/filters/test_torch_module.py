"""`FilterModel.to_torch`, and autograd through the project's own backward pass."""

import copy
from functools import partial

import numpy as np
import pytest

import tvarray as tva
from tests.models.filters.test_passes import ARCHITECTURES, each_architecture, make_random_problem
from tests.support import requirements
from tests.support.samples import add_noise, load_camera
from tvarray.training.filters.parameters import to_network


@pytest.fixture
def torch():
    return requirements.require_module("torch")


def build_module(architecture, rng):
    """Return a float64 module with random weights, and a batch that needs a gradient."""
    parameters, image, _ = make_random_problem(architecture, rng)
    model = tva.FilterModel(
        kind=architecture.kind, network=to_network(parameters, architecture.cells)
    )
    image = image if model.is_3d else image[:, :, 0]
    return model.to_torch(), requirements.require_module("torch").tensor(image, requires_grad=True)


@pytest.fixture
def gated(rng):
    """A float64 module as a function of the image and sigma, and arguments for it."""
    module, image = build_module(ARCHITECTURES["gated"], rng)
    image = image.detach()[:1, :, :4, :5].requires_grad_()
    return module, image, image.new_tensor(0.7).requires_grad_()


@each_architecture
def test_gradients_match_autograd_of_portable_code(torch, rng, architecture, monkeypatch):
    module, image = build_module(architecture, rng)
    sigma = image.new_tensor([0.7, 1.2]).requires_grad_()
    differentiate = partial(torch.autograd.grad, inputs=[image, sigma, *module.parameters()])
    with torch.profiler.profile() as profile:
        loss = module(image, sigma).sin().sum()
        first, second = differentiate(loss, retain_graph=True), differentiate(loss)
    assert not [event for event in profile.events() if "convolution" in event.name]
    monkeypatch.setattr("tvarray.models.filters.torch_module.choose_backend", lambda *_: "portable")
    expected = differentiate(module(image, sigma).sin().sum())
    torch.testing.assert_close([first, second], [expected, expected], rtol=1e-9, atol=1e-9)


def test_gradients_match_on_device_without_kernels(torch, gated, monkeypatch):
    module, *inputs = gated
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda _: (8, 0))  # Apple's Metal.
    assert torch.autograd.gradcheck(module, inputs, fast_mode=True)


def test_higher_batched_and_forward_derivatives_match_finite_differences(torch, gated):
    module, *inputs = gated
    options = {"check_batched_grad": True, "check_forward_ad": True}
    assert torch.autograd.gradcheck(module, inputs, fast_mode=True, **options)
    assert torch.autograd.gradgradcheck(module, inputs, fast_mode=True)


def test_functional_transform_and_checkpoint_give_same_gradient(torch, gated):
    from torch.utils.checkpoint import checkpoint

    module, image, sigma = gated

    def compute_loss(image):
        return module(image, sigma).square().sum()

    (expected,) = torch.autograd.grad(compute_loss(image), image)
    (recomputed,) = torch.autograd.grad(checkpoint(compute_loss, image, use_reentrant=False), image)
    torch.testing.assert_close([recomputed, torch.func.grad(compute_loss)(image)], [expected] * 2)


@pytest.mark.parametrize("name", ["filters-small", "filters-large"])
def test_round_trip_keeps_results(torch, name):
    model, image = tva.load_model(name), add_noise(load_camera(32), 20).astype(np.float32)
    module = copy.deepcopy(model.to_torch())
    with torch.no_grad():
        result = module(torch.from_numpy(image), torch.nn.Parameter(torch.tensor(20.0)))
    np.testing.assert_allclose(result, model(image, 20), atol=1e-2)
    np.testing.assert_allclose(tva.FilterModel.from_torch(module)(image, 20), result, atol=1e-3)


def test_trained_module_converts_to_valid_model(torch, tmp_path):
    model = tva.load_model("filters-small")
    clean = torch.tensor(load_camera(32), dtype=torch.float32)
    noisy = torch.tensor(add_noise(load_camera(32), 20), dtype=torch.float32)
    module, before = model.to_torch(), model(noisy, 10)
    optimiser = torch.optim.Adam(module.parameters(), lr=3e-3)
    for _ in range(8):
        optimiser.zero_grad()
        (module(noisy, 10) - clean).square().mean().backward()
        optimiser.step()
    tva.FilterModel.from_torch(module).save(tmp_path / "tuned.npz")
    tuned = tva.load_model(tmp_path / "tuned.npz")
    assert (tuned(noisy, 10) - clean).std() < 0.8 * (before - clean).std()
    torch.testing.assert_close(tuned(noisy, 10), module(noisy, 10))
    torch.testing.assert_close(model(noisy, 10), before, rtol=0, atol=0)
    np.testing.assert_allclose(tuned.network.analysis.mean(axis=(2, 3, 4)), 0, atol=1e-6)


def test_invalid_arguments_raise(torch, gated):
    module, image, _ = gated
    with pytest.raises(TypeError, match="got ndarray"):
        module(np.zeros((4, 4)), 1)
    with pytest.raises(ValueError, match="image is on meta"):
        module(image.to("meta"), 1)
    with pytest.raises(TypeError, match="got Sequential"):
        tva.FilterModel.from_torch(torch.nn.Sequential(module))
    module.blur.data[0] = torch.nan
    with pytest.raises(ValueError, match="blur is not finite"):
        tva.FilterModel.from_torch(module)
