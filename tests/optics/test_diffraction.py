"""`psf` against analytic and FFT references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage, special

import tvarray as tva
from tests.support.psfs import OIL


def compute_psf_by_fft(wavelength, depths, step=0.02, side=512):
    """Fourier-transform the three field components in the pupil, for two polarisations."""
    ky, kx = np.meshgrid(*[np.fft.fftfreq(side, step) * wavelength / 1.515] * 2, indexing="ij")
    inside = np.hypot(ky, kx) < 1.4 / 1.515
    kz = np.sqrt(np.where(inside, 1 - ky**2 - kx**2, 1))
    field = np.array([1 - kx**2 / (1 + kz), -kx * ky / (1 + kz), -kx]) * inside / np.sqrt(kz)
    waves = np.exp(2j * np.pi * 1.515 / wavelength * np.multiply.outer(depths, kz))
    intensity = np.sum(np.abs(np.fft.ifft2(waves[:, None] * field)) ** 2, axis=1)
    return np.fft.fftshift(intensity + intensity.mT, axes=(1, 2))


def test_low_aperture_psf_is_airy_laterally_and_sinc_axially():
    psf = tva.psf(na=0.1, wavelength=0.5, index=1, spacing=(10, 0.25, 0.25), shape=(31, 61, 61))
    v, u = 2 * np.pi * 0.1 / 0.5 * 0.25 * np.arange(1, 31), 0.1**2 / (2 * 0.5) * 10 * np.arange(16)
    assert_allclose(psf[15, 30, 31:] / psf.max(), (2 * special.j1(v) / v) ** 2, atol=0.005)
    assert_allclose(psf[15:, 30, 30] / psf.max(), np.sinc(u) ** 2, atol=0.005)
    assert psf.sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("kind", ["widefield", "confocal"])
def test_high_aperture_psf_matches_pupil_fft(kind):
    depths = 0.2 * np.arange(-3, 4)
    expected = compute_psf_by_fft(0.52, depths)
    if kind == "confocal":
        pinhole = 0.02 * np.hypot(*np.mgrid[-15:16, -15:16]) < 0.61 * 0.52 / 1.4
        expected = ndimage.convolve(expected[:, 200:313, 200:313], pinhole[None] * 1.0)
        expected = np.pad(expected, [(0, 0), (200, 199), (200, 199)]) * compute_psf_by_fft(
            0.488, depths
        )
    expected = expected[:, 226:287, 226:287]
    psf = tva.psf(
        **OIL, spacing=(0.2, 0.02, 0.02), shape=expected.shape, kind=kind, excitation=0.488
    )
    assert_allclose(psf / psf.max(), expected / expected.max(), atol=0.015)


def test_psf_is_integrated_over_pixel_area():
    fine = tva.psf(**OIL, spacing=0.02, shape=(135, 135)).reshape(9, 15, 9, 15).sum(axis=(1, 3))
    assert_allclose(tva.psf(**OIL, spacing=0.3, shape=(9, 9)), fine, atol=0.005)


def test_index_mismatch_skews_psf_and_keeps_focus_centred():
    options = OIL | {"na": 1.2, "spacing": (0.1, 0.08, 0.08), "shape": (41, 31, 31)}
    ideal, aberrated = (tva.psf(**options, sample_index=1.33, depth=d)[:, 15, 15] for d in (0, 10))
    assert_allclose(ideal, ideal[::-1], rtol=1e-4)
    assert aberrated.argmax() == 20
    assert aberrated.max() < 0.85 * ideal.max()
    assert np.abs(aberrated - aberrated[::-1]).max() > 0.05 * aberrated.max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wavelength": 520}, "must be in µm"),
        ({"index": 1.33}, "below the immersion"),
        ({"spacing": (2e-7, 6e-8, 6e-8)}, "all lengths in µm"),
        ({"spacing": (200, 65, 65)}, "all lengths in µm"),
        ({"spacing": (1, 1, 1, 1)}, r"spacing must be \(z, y, x\)"),
        ({"kind": "sted"}, "kind must be"),
        ({"image_shape": (5,)}, "image_shape must have 2 entries"),
        ({"image_shape": (5, 5), "shape": (5, 5)}, "cannot be combined"),
        ({"image_shape": (9, 9), "spacing": 65}, "all lengths in µm"),
        ({"wavelength": None}, "requires wavelength"),
        ({"scan_direction": "up"}, "scan_direction must be"),
        ({"kind": "confocal", "pinhole": 50}, "0 to 30 Airy units"),
        ({"kind": "spinning-disk", "pinhole_spacing": 250}, "pinhole diameters"),
        ({"kind": "light-sheet", "sheet_thickness": 2000}, "to 100 µm"),
        ({"kind": "two-photon", "wavelength": 0.92}, "laser's wavelength as excitation"),
        ({"kind": "two-photon", "excitation": 0.488}, "laser's wavelength as excitation"),
        ({"shape": (5,)}, "shape must have 2 entries"),
    ],
)
def test_psf_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        tva.psf(**OIL | {"spacing": 0.1} | options)
