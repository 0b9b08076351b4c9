"""Read noise fitted for a known gain and offset."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tvarray.noise.camera_calibration import apply_camera_calibration

INTENSITY = np.linspace(110, 800, 8)


@pytest.mark.parametrize(("gain", "expected"), [(4, 6), (40, 0)])
def test_read_noise_is_variance_minus_photon_noise(gain, expected):
    variance = 6**2 + 4 * (INTENSITY - 100)
    spectrum = np.array([[1.5, 0.5]])
    estimate = tva.Noise(20, level=200, curve=(INTENSITY, variance / 20**2), spectrum=spectrum)
    noise = apply_camera_calibration(estimate, gain=gain, offset=100)
    assert (noise.sigma, noise.gain, noise.level) == pytest.approx((expected, gain, 100))
    assert noise.curve is None
    assert_array_equal(noise.spectrum, spectrum)


def test_estimate_without_curve_is_fitted_at_its_mean():
    noise = apply_camera_calibration(tva.Noise(10, level=116), gain=4, offset=100)
    assert noise.sigma == pytest.approx(6)
