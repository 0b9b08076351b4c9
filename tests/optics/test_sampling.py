"""The extent of a PSF that is sized for an image."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import tvarray as tva
from tests.support.psfs import OIL
from tvarray.api.psf import ARGUMENTS_BY_KIND
from tvarray.optics.kernels import clean_psf
from tvarray.optics.sampling import MAX_SIZED_VOXEL_COUNT

WATER = {"na": 1.2, "index": 1.33, "wavelength": 0.455}


@pytest.mark.parametrize(
    "options", [*({"kind": kind} for kind in ARGUMENTS_BY_KIND), {"kind": "confocal", "pinhole": 6}]
)
def test_sized_psf_blurs_like_full_psf(options):
    options, shape = WATER | options | {"spacing": (0.5, 0.3, 0.3)}, (25, 40, 40)
    z, y, x = np.ogrid[-12:13, -20:20, -20:20]
    nucleus = 1.0 * ((0.5 * z) ** 2 + 0.3**2 * (y**2 + x**2) < 3**2)
    sized, full = tva.psf(**options, image_shape=shape), tva.psf(**options, shape=(49, 79, 79))
    blurred, expected = (signal.fftconvolve(nucleus, psf, "same") for psf in (sized, full))
    assert np.abs(blurred - expected).max() < 0.05 * expected.max()


def test_only_psf_without_sectioning_spans_stack():
    options = OIL | {"spacing": (0.3, 0.1, 0.1), "image_shape": (45, 50, 60)}
    assert tva.psf(**options).shape == (89, 99, 119)
    assert tva.psf(**options, kind="confocal").shape == (11, 29, 29)


@pytest.mark.parametrize(
    "options",
    [
        OIL | {"spacing": (0.2, 0.065, 0.065)},
        {"na": 0.1, "index": 1, "wavelength": 0.6, "spacing": (20, 3, 3)},
    ],
)
def test_psf_size_is_bounded_for_huge_image(options):
    psf = tva.psf(**options, image_shape=(1000, 10_000, 10_000))
    assert psf.size <= MAX_SIZED_VOXEL_COUNT
    assert len(psf) > 100


@pytest.mark.parametrize("image_shape", [(1, 1, 1), (1, 50, 2), (3, 1, 50), (2, 50)])
def test_psf_fits_degenerate_image(image_shape):
    psf = tva.psf(**OIL, spacing=[0.1] * len(image_shape), image_shape=image_shape)
    assert (psf.shape < 2 * np.array(image_shape)).all()
    assert psf.sum() == pytest.approx(1)


@pytest.mark.parametrize("kind", ARGUMENTS_BY_KIND)
@pytest.mark.parametrize(
    ("depth", "step", "image_shape"),
    [(0, 0.05, (20, 6, 6)), (10, 0.05, (9, 9)), (10, 0.4, (16, 9, 9))],
)
def test_computed_psf_is_neither_recentred_nor_offset(kind, depth, step, image_shape):
    spacing = (0.15, step, step)[-len(image_shape) :]
    options = {"kind": kind, "sample_index": 1.36, "depth": depth, "spacing": spacing}
    psf = tva.psf(**OIL, **options, image_shape=image_shape)
    assert_allclose(clean_psf(psf.astype(float)), psf, rtol=1e-5)
