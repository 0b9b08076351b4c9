"""Noise estimation in images whose pixels are mostly missing."""

import numpy as np
import pytest

import tvarray as tva
from tests.support import requirements
from tests.support.missing_pixels import CLEAN, MASKS, NOISY, SIGMA


def test_scattered_pixels_are_denoised():
    mask = MASKS["90% scattered"]
    assert tva.estimate_noise(NOISY, mask=mask).sigma == pytest.approx(SIGMA, rel=0.2)
    assert np.std((tva.denoise(NOISY, mask=mask) - CLEAN)[~mask]) < 0.7 * SIGMA


@pytest.mark.parametrize("is_lazy", [False, True])
def test_valid_strip_between_patches_is_sampled(is_lazy):
    image = np.full((1500, 1500), np.nan, np.float32)
    image[110:260] = np.random.default_rng(0).normal(100, SIGMA, (150, 1500))
    if is_lazy:
        image = requirements.require_module("dask.array").from_array(image, 500)
    assert tva.estimate_noise(image).sigma == pytest.approx(SIGMA, rel=0.05)
