"""`psf_from_beads` on simulated beads."""

import numpy as np
import pytest

import tvarray as tva
from tests.support.psfs import make_bead_image, make_gaussian_psf


@pytest.mark.parametrize(
    ("shape", "width"), [((120, 150), (2, 1.3)), ((24, 120, 150), (2, 1.3, 1.3))]
)
def test_beads_are_detected_centred_and_averaged(rng, shape, width):
    psf = tva.psf_from_beads(make_bead_image(rng, shape, width))
    expected = make_gaussian_psf(psf.shape, width)
    assert np.abs(psf - expected).max() < 0.04 * expected.max()
    assert psf.min() >= 0
    assert psf[expected < 1e-4 * expected.max()].sum() < 0.02


def test_psf_from_beads_rejects_pure_noise(rng):
    with pytest.raises(ValueError, match="No bead detected"):
        tva.psf_from_beads(rng.poisson(100, (64, 64)))
