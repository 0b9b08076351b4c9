"""Accuracy of weight models against the best constant weight."""

import numpy as np
import pytest

import tvarray as tva
from tests.support.samples import (
    add_noise,
    compute_gain_db,
    compute_rms,
    load_astronaut,
    load_camera,
    make_blobs,
)

IMAGES = [make_blobs((64, 64), seed) for seed in range(6)]


def compute_best_constant_error(image, clean, sigma, **options):
    errors = [tva.denoise_tv(image, w * sigma, **options) - clean for w in np.geomspace(0.2, 3, 25)]
    return min(errors, key=compute_rms)


@pytest.mark.parametrize("kind", ["constant", "quadratic", "local"])
def test_calibrated_model_is_no_worse_than_best_constant(kind):
    model = tva.train_weights(IMAGES, sigma=25, kind=kind, steps=150)
    assert model.info["error"] <= model.info["constant_error"]
    clean = make_blobs((101, 90), 99)
    image = add_noise(clean, 25)
    gain = compute_gain_db(
        tva.denoise(image, sigma=25, model=model) - clean,
        compute_best_constant_error(image, clean, 25),
    )
    assert gain > (0.3 if kind == "local" else -0.1)


def test_local_model_trains_on_multichannel_volumes():
    volumes = [np.stack([make_blobs((8, 20, 20), seed, (1, 3, 3))] * 2) for seed in range(2)]
    model = tva.train_weights(
        volumes, sigma=25, channel_axis=0, spacing=(3, 1, 1), steps=60, tol=1e-3, patches=4
    )
    assert model.info["error"] < 0.95 * model.info["constant_error"]


@pytest.mark.parametrize(
    ("clean", "options"),
    [
        (load_camera(), {}),
        (load_astronaut(), {"channel_axis": -1}),
        (make_blobs((30, 40, 40)), {}),
        (make_blobs((12, 48, 48), size=(1, 4, 4)), {"spacing": (4, 1, 1)}),
    ],
    ids=["grey", "colour", "volume", "spaced"],
)
@pytest.mark.parametrize("sigma", [15, 50])
def test_local_tv_beats_best_constant_weight(clean, options, sigma):
    image = add_noise(clean, sigma)
    result = tva.denoise(image, sigma=sigma, model="local-tv", **options)
    assert (
        compute_gain_db(result - clean, compute_best_constant_error(image, clean, sigma, **options))
        > 0
    )
