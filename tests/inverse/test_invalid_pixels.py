"""Robustness of `deconvolve` to invalid pixels, extreme values and raw PSFs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

import tvarray as tva
from tests.support.inverse_problems import BLURRED, CAMERA, IMAGE
from tests.support.psfs import PLANE_PSF, make_gaussian_psf
from tests.support.samples import compute_gain_db, compute_rms


@pytest.fixture(scope="module")
def baseline_error():
    """The error without invalid pixels."""
    return tva.deconvolve(IMAGE, PLANE_PSF) - CAMERA


def test_baseline_error_is_below_limit(baseline_error):
    assert compute_rms(baseline_error) < 7.5


@pytest.mark.parametrize("fill", [0, 4095, np.nan])
def test_padding_is_preserved_and_excluded(baseline_error, fill):
    result = tva.deconvolve(np.pad(IMAGE, 10, constant_values=fill), PLANE_PSF)
    assert compute_gain_db(result[10:-10, 10:-10] - CAMERA, baseline_error) > -0.2
    assert_array_equal(result[:10], fill)


def test_masked_values_are_returned_unchanged(baseline_error):
    image = np.ma.masked_array(IMAGE.copy(), np.eye(192))
    image.data[image.mask] = -999
    result = tva.deconvolve(image, PLANE_PSF)
    assert_array_equal(result.data[image.mask], -999)
    assert compute_gain_db((result - CAMERA).compressed(), baseline_error) > -0.2


@pytest.mark.parametrize("fraction", [3e-5, 0.003])
def test_hot_pixels_do_not_ring(rng, baseline_error, fraction):
    hot = rng.random(IMAGE.shape) < fraction
    hot[100, 100] = True
    assert (
        compute_gain_db(
            tva.deconvolve(np.where(hot, 4095, IMAGE), PLANE_PSF) - CAMERA, baseline_error
        )
        > -0.1
    )


def test_saturated_highlights_do_not_ring(baseline_error):
    result, below = tva.deconvolve(np.minimum(IMAGE, 205), PLANE_PSF), BLURRED < 200
    assert compute_gain_db((result - CAMERA)[below], baseline_error[below]) > -0.7
    assert compute_rms(result - CAMERA) < compute_rms(np.minimum(IMAGE, 205) - CAMERA)


def test_bright_star_does_not_set_scale(baseline_error):
    star = np.zeros_like(CAMERA)
    star[20, 20] = 1e6
    error = tva.deconvolve(IMAGE + ndimage.convolve(star, PLANE_PSF), PLANE_PSF, sigma=2) - CAMERA
    assert compute_gain_db(error[60:], baseline_error[60:]) > -1


@pytest.mark.parametrize(("background", "shift"), [(0.01, 0), (0.1, 0), (0.1, 2.5), (0, -3)])
def test_psf_background_and_offset_are_corrected(rng, baseline_error, background, shift):
    bead = ndimage.shift(make_gaussian_psf((21, 21), 1.5), (shift, shift / 2))
    bead = rng.normal(bead + background * bead.max(), 0.02 * background * bead.max())
    with pytest.warns(UserWarning, match="Subtracted a background|Recentred psf"):
        assert compute_gain_db(tva.deconvolve(IMAGE, bead) - CAMERA, baseline_error) > -0.3
