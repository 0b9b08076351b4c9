"""`inpaint`: masks, known values and denoising."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import tvarray as tva
from tests.support.inverse_problems import CAMERA, IMAGE, solve_reference
from tests.support.psfs import PLANE_PSF
from tests.support.samples import (
    add_noise,
    compute_gain_db,
    compute_rms,
    load_astronaut,
    load_camera,
)
from tvarray.backend import to_host


@pytest.fixture(scope="module")
def baseline_error():
    """The error without invalid pixels."""
    return tva.deconvolve(IMAGE, PLANE_PSF) - CAMERA


@pytest.mark.parametrize("model", [None, "tv"])
def test_inpaint_keeps_known_values_and_beats_nearest_neighbour(rng, model):
    clean = load_astronaut(64)
    mask = rng.random((64, 64)) < 0.5
    mask[20:23] = True
    result = tva.inpaint(np.where(mask[..., None], 1e30, clean), mask, model=model, channel_axis=-1)
    assert_array_equal(result[~mask], clean[~mask])
    _, indices = ndimage.distance_transform_edt(mask, return_indices=True)
    nearest = clean[*indices]
    assert compute_gain_db(result - clean, nearest - clean) > (1 if model else 3)


def test_inpaint_treats_nan_mask_and_masked_array_equally(library):
    image, missing = np.tile(np.repeat([1.0, 3.0], 8), (16, 1)), np.zeros((16, 16), bool)
    missing[5:10, 4:12] = True
    options = {"model": "tv", "norm": "anisotropic"}
    result = to_host(tva.inpaint(library.array(np.where(missing, np.nan, image)), **options))
    assert_allclose(result, image, atol=0.02)
    assert_allclose(
        to_host(tva.inpaint(library.array(image), library.array(missing), **options)), result
    )
    assert_allclose(tva.inpaint(np.ma.array(image, mask=missing), **options), result)


def test_inpaint_denoises_with_weight_or_sigma(rng):
    image, mask = rng.uniform(size=(4, 5)), np.eye(4, 5, dtype=bool)
    result = tva.inpaint(image, mask, weight=0.1, norm="anisotropic", tol=1e-8)
    exact = solve_reference(np.diag(~mask.ravel() * 1.0), image * ~mask, (4, 5), 0.1)
    assert_allclose(result[~mask], exact[~mask], atol=1e-4)
    clean = load_camera(64)
    assert (
        compute_rms(tva.inpaint(add_noise(clean, 20), rng.random((64, 64)) < 0.2, sigma=20) - clean)
        < 11
    )


def test_inpaint_requires_only_one_known_value():
    image = np.full((70, 90), np.nan)
    with pytest.raises(ValueError, match="no known value"):
        tva.inpaint(image)
    image[69, 3] = 4
    assert_allclose(tva.inpaint(image), 4, atol=1e-3)


def test_inpaint_is_robust_to_bright_star(rng):
    clean, mask = CAMERA[:96, :96].copy(), rng.random((96, 96)) < 0.3
    baseline_error = tva.inpaint(clean, mask) - clean
    clean[10, 10], mask[8:13, 8:13] = 1e6, False
    assert compute_gain_db(tva.inpaint(clean, mask) - clean, baseline_error) > -0.5
