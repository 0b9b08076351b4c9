"""Cleaning and resampling of PSFs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tvarray as tva
from tests.support.psfs import OIL, make_gaussian_psf
from tvarray.optics.kernels import clean_psf, resample_psf


@pytest.mark.parametrize(
    "psf",
    [
        np.ones((9, 9)),
        np.hypot(*np.mgrid[-7:8, -7:8]) < 7.5,
        make_gaussian_psf((7, 7), 4),
        make_gaussian_psf((12, 12), 2)[1:, 1:][:10, :10],
        np.pad(np.ones((1, 9)), [(4, 4), (8, 0)]),
        np.exp(-np.arange(12) / 2),
        np.eye(15) + 0.5 * np.eye(15, k=1),
        tva.psf(**OIL, spacing=(0.2, 0.1, 0.1)),
        tva.psf(**OIL, spacing=(0.2, 0.1, 0.1), shape=(21, 21, 21)),
    ],
)
def test_clean_psf_only_normalises_valid_psf(psf):
    assert_allclose(clean_psf(psf * 1.0), psf / psf.sum(), rtol=1e-6)


@pytest.mark.parametrize("ratio", [0.5, 1.3, 4])
def test_resample_psf_conserves_flux_and_centre(ratio):
    psf = resample_psf(make_gaussian_psf((48, 49), 6), [ratio, ratio])
    assert_allclose(psf, make_gaussian_psf(psf.shape, 6 / ratio), atol=0.04 * psf.max())
    assert psf.sum() == pytest.approx(1, abs=0.001)
