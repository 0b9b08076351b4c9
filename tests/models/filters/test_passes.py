"""The forward and backward passes, against independent references."""

from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tvarray as tva
from tests.support import requirements
from tvarray.backend import Problem, to_host, use_backend
from tvarray.models.filters.network import Network
from tvarray.models.filters.passes import backpropagate_layers, predict_noise
from tvarray.training.filters.architecture import Architecture
from tvarray.training.filters.parameters import (
    compute_parameter_gradient,
    init_parameters,
    to_network,
)
from tvarray.tv.step_schedules import generate_fista_steps

ARCHITECTURES = {
    "tied": Architecture("tied", 3, 4, 1, 3, 1, 1, 0),
    "untied": Architecture("untied", 3, 4, 2, 3, 1, 1, 0),
    "gated": Architecture("gated", 3, 4, 1, 3, 1, 1, 2),
    "strided": Architecture("gated", 3, 5, 2, 4, 2, 1, 2),
    "multi-plane": Architecture("gated", 3, 5, 2, 6, 2, 4, 3),
    "multi-plane-tied": Architecture("tied", 3, 4, 1, 3, 1, 2, 0),
}


each_architecture = pytest.mark.parametrize(
    "architecture", ARCHITECTURES.values(), ids=ARCHITECTURES
)


def make_random_problem(architecture, rng):
    """Return perturbed parameters, two stacks, and their target noise."""
    parameters = init_parameters(architecture, rng)
    parameters = {name: p + 0.1 * rng.normal(size=p.shape) for name, p in parameters.items()}
    return parameters, *rng.normal(size=(2, 2, architecture.channels, 8, 10, 12))


def compute_loss_and_gradient(cells, parameters, image, target, backend=None):
    network, tape = to_network(parameters, cells), []
    with use_backend(image, backend) as backend:
        noise = predict_noise(backend, network, cells.split_cells(image), 2, tape)
        residual = cells.merge_cells(noise, 2) - target
        # Each plane counts once, whether it is in one slab or in two.
        slab_counts = to_host(backend.overlap(np.ones_like(noise), 2)) if cells.planes > 1 else 1
        _, gradient = backpropagate_layers(
            backend, network, cells.split_cells(residual) / slab_counts, 2, tape
        )
    return (residual**2).sum() / 2, compute_parameter_gradient(parameters, gradient, cells)


@each_architecture
def test_backward_pass_matches_finite_differences(rng, architecture):
    parameters, *images = make_random_problem(architecture, rng)
    gradient = compute_loss_and_gradient(architecture.cells, parameters, *images)[1]
    for name, value in parameters.items():
        perturbation = 1e-6 * rng.normal(size=value.shape)
        up, down = (
            compute_loss_and_gradient(
                architecture.cells, parameters | {name: value + s * perturbation}, *images
            )[0]
            for s in (1, -1)
        )
        assert np.vdot(gradient[name], perturbation) == pytest.approx((up - down) / 2, rel=1e-6)


@pytest.mark.parametrize("backend", ["numpy", "portable"])
@each_architecture
def test_forward_and_backward_passes_match_pytorch(rng, architecture, backend):
    """The reference implements the network's equations with 3-D convolutions and autograd."""
    torch = requirements.require_module("torch")
    conv, adjoint = torch.nn.functional.conv3d, torch.nn.functional.conv_transpose3d
    parameters, image, target = make_random_problem(architecture, rng)
    tensors = {name: torch.tensor(p, requires_grad=True) for name, p in parameters.items()}
    kind, steps, side = (
        architecture.kind,
        architecture.cells.steps,
        architecture.size // architecture.stride,
    )

    def to_pixel_filters(bank):
        bank = bank.reshape(
            3, -1, architecture.planes, architecture.channels, *steps[1:], side, side
        )
        bank = torch.einsum("lfzcabyx->lfczyaxb", bank).flatten(6, 7).flatten(4, 5)
        return bank - bank.mean((3, 4, 5), keepdim=True)

    banks = {name: to_pixel_filters(p) for name, p in tensors.items() if name.endswith("sis")}
    a, y = banks["analysis"], torch.tensor(image)
    b = [*a, a[-1]] if kind == "tied" else [a[0], *banks["synthesis"]]
    dual = previous = 0 * conv(y, a[0], stride=steps)
    activity, q = dual[:, : architecture.gates], 1
    for t in range(3):
        last, q = q, (1 + np.sqrt(1 + 4 * q * q)) / 2
        ahead = dual + (kind == "tied") * (last - 1) / q * (dual - previous)
        z = ahead + conv(y - adjoint(ahead, b[t], stride=steps), a[t], stride=steps)
        threshold = (
            tensors["threshold"].exp().expand(3, architecture.filters)[t, :, None, None, None]
        )
        if kind == "gated":
            activity = adjoint(activity, tensors["blur"][t, :, :, None], padding=(0, 1, 1))
            drive = conv(activity, tensors["spread"][t, ..., None, None, None])
            threshold = threshold * (1 + drive / (1 + drive**2).sqrt())
            activity = activity + conv(z.abs(), tensors["gather"][t, ..., None, None, None])
        previous, dual = dual, z.clamp(-threshold, threshold)
    loss = ((adjoint(dual, b[3], stride=steps) - torch.tensor(target)) ** 2).sum() / 2
    loss.backward()

    actual, gradient = compute_loss_and_gradient(
        architecture.cells, parameters, image, target, backend
    )
    assert actual == pytest.approx(loss.item(), rel=1e-12)
    for name, tensor in tensors.items():
        assert_allclose(gradient[name], tensor.grad, atol=1e-11)


def test_finite_difference_filters_reproduce_anisotropic_tv(rng):
    bank = np.array([[[-1, 0], [1, 0]], [[-1, 1], [0, 0]]])[None, :, None].repeat(5, 0) / np.sqrt(8)
    steps = list(islice(generate_fista_steps(), 5))
    momentum = tuple(step.momentum for step in steps[:-1])
    network = Network(bank, bank, np.full((5, 2), np.sqrt(8) * 0.3), momentum=momentum)
    image = rng.normal(size=(14, 15))
    result = image - predict_noise(tva.Backend(), network, image[None, None])[0, 0]
    tv, backend = Problem(image[None, None], np.full((1,) * 4, 0.3), (1, 1), False), tva.Backend()
    expected = backend.dual_steps(tv, backend.dual_state(tv, None), steps)[0].result[0, 0]
    assert_allclose(result[:-6, :-6], expected[:-6, :-6], atol=1e-12)
