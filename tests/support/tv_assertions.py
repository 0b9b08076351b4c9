"""Assertions about the result of TV denoising."""

import numpy as np

import tvarray as tva
from tests.support.samples import compute_rms


def assert_within_tol(result, image, weight, **options):
    """Assert that `result` meets the default `tol`, against an accurate float64 solution."""
    exact = tva.denoise_tv(image * np.float64(1), weight, tol=1e-4, **options)
    assert compute_rms(result - exact) <= 0.02 * compute_rms(image - result)
