"""Prediction with weight models."""

import numpy as np
from numpy.testing import assert_allclose

import tvarray as tva
from tests.support.samples import add_noise, compute_rms, load_astronaut, make_blobs
from tvarray.backend import to_host

IMAGES = [make_blobs((64, 64), seed) for seed in range(6)]


def test_predicted_weight_reproduces_denoise(each_library):
    image, model = add_noise(load_astronaut(14), 20), tva.load_model("local-tv")
    options = {"channel_axis": -1, "spacing": (0.2, 0.1)}
    weight = to_host(
        model.predict(each_library.array(image), 20, backend=each_library.backend, **options)
    )
    assert weight.shape == (14, 14, 1)
    solution = tva.solve_tv(image, weight, **options)
    assert (
        compute_rms(solution.image - tva.denoise(image, sigma=20, model=model, **options))
        < 2 * solution.error_bound
    )


def test_quadratic_model_evaluates_form_per_patch(library):
    model = tva.train_weights(
        IMAGES, sigma=12, kind="quadratic", patch=4, patches=300, calibrate=False
    )
    image = add_noise(make_blobs((9, 14)), 12)
    weight = to_host(model.predict(library.array(image), 12))
    z = np.append(image[4:8, 8:12] * 0.05 / 12, 1)
    assert weight.shape == image.shape
    assert_allclose(weight[4:8, 8:12], z @ model.matrix @ z * 12 / 0.05, rtol=1e-4)
    assert np.linalg.eigvalsh(model.matrix).min() > -1e-7
