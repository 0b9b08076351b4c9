"""``model(batch, sigma)``, as plug-and-play libraries call it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, make_blobs


@pytest.mark.parametrize(
    ("name", "shape", "axis_arguments"),
    [
        ("filters-small", (2, 1, 24, 20), {}),
        ("filters-small", (2, 24, 20), {}),
        ("filters-colour", (2, 3, 24, 20), {"channel_axis": 0}),
        ("filters-stack", (2, 1, 6, 24, 20), {"channel_axis": 0}),
        ("local-tv", (2, 3, 24, 20), {"channel_axis": 0}),
    ],
)
def test_model_accepts_one_sigma_per_item(library, name, shape, axis_arguments):
    batch, model, sigma = add_noise(make_blobs(shape), 20), tva.load_model(name), [5.0, 30.0]
    axis_arguments = axis_arguments or {"axes": (-2, -1)}
    expected = [
        tva.denoise(x, sigma=s, model=name, **axis_arguments)
        for x, s in zip(batch, sigma, strict=True)
    ]
    for sigmas in (sigma, library.array(np.float32(sigma))):
        assert_allclose(
            tva.backend.to_host(model(library.array(batch), sigmas)), expected, atol=0.02
        )


def test_model_call_propagates_gradients():
    torch = requirements.require_module("torch")
    batch = torch.tensor(add_noise(make_blobs((6, 32, 40)), 10)[:2, None], requires_grad=True)
    sigma = torch.tensor([5.0, 20.0], requires_grad=True)
    tva.load_model("filters-small")(batch, sigma).square().sum().backward()
    assert batch.grad.abs().min() > 0
    assert sigma.grad.abs().min() > 0
