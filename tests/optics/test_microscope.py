"""Each kind of microscope, and the direction of the depth aberration, against other models."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, special

import tvarray as tva
from tests.optics.test_diffraction import compute_psf_by_fft
from tests.support.psfs import OIL

DEEP_IN_WATER = OIL | {"na": 1.3, "sample_index": 1.33, "depth": 15}


@pytest.mark.parametrize(
    "optics",
    [
        DEEP_IN_WATER | {"depth": 40},
        OIL | {"na": 0.95, "index": 1, "sample_index": 1.33, "depth": 60},
    ],
)
def test_axial_profile_follows_ray_foci_by_snells_law(optics):
    """A ray crosses the axis when the objective has advanced by ``depth * tan(sample angle) /
    tan(immersion angle)``. Under strong aberration, those positions give the axial profile."""
    ratio, max_sine = optics["sample_index"] / optics["index"], optics["na"] / optics["index"]
    cosine = np.linspace(np.sqrt(1 - max_sine**2), 1, 1000)
    sample_cosine = np.sqrt(1 - (1 - cosine**2) / ratio**2)
    foci = optics["depth"] * cosine / (ratio * sample_cosine)
    s_wave, p_wave = 1 / (cosine + ratio * sample_cosine), 1 / (ratio * cosine + sample_cosine)
    power = cosine**3 * (s_wave + p_wave * sample_cosine) ** 2
    profile = tva.psf(**optics | {"spacing": (0.1, 0.02, 0.02), "shape": (1601, 1, 1)}).ravel()
    quantiles = partial(np.quantile, q=[0.2, 0.5, 0.8], method="inverted_cdf")
    gaps = np.diff(quantiles(0.1 * np.arange(1601), weights=profile))
    expected = np.diff(quantiles(foci, weights=power))
    assert_allclose(gaps, expected, rtol=0.15)
    assert not np.allclose(gaps[::-1], expected, rtol=0.3)


def test_depth_aberration_matches_values_from_psfmodels():
    """The values are from ``make_psf`` of psfmodels 0.3.3, with z centred on its peak."""
    expected = [
        0.022,
        0.036,
        0.08,
        0.178,
        0.398,
        0.794,
        1,
        0.679,
        0.214,
        0.336,
        0.252,
        0.138,
        0.193,
    ]
    profile = tva.psf(**DEEP_IN_WATER, spacing=(0.5, 0.04, 0.04), shape=(13, 1, 1)).ravel()
    assert_allclose(profile / profile.max(), expected, atol=0.03)


def test_depth_aberration_matches_psfmodels():
    psfmodels = pytest.importorskip("psfmodels")
    optics = {"pz": 15, "NA": 1.3, "wvl": 0.52, "ns": 1.33, "ni": 1.515, "ni0": 1.515, "dxy": 0.04}
    candidates = np.arange(15, 18, 0.02)
    focus = candidates[psfmodels.make_psf(candidates, 3, **optics)[:, 1, 1].argmax()]
    expected = psfmodels.make_psf(focus + 0.15 * np.arange(-20, 21), 41, **optics)
    psf = tva.psf(**DEEP_IN_WATER, spacing=(0.15, 0.04, 0.04), shape=expected.shape)
    assert_allclose(psf / psf.max(), expected / expected.max(), atol=0.03)


def test_scan_direction_mirrors_psf():
    options = DEEP_IN_WATER | {"spacing": (0.2, 0.1, 0.1), "shape": (21, 9, 9)}
    mirrored = tva.psf(**options, scan_direction="out-of-sample")
    assert_allclose(mirrored, tva.psf(**options)[::-1], rtol=1e-4)


@pytest.mark.parametrize("wavelengths", [{"excitation": 0.92}, {"wavelength": 0.92 / 1.77}])
def test_two_photon_psf_is_square_of_airy_and_sinc(wavelengths):
    options = {"na": 0.1, "index": 1, "spacing": (10, 0.25, 0.25), "shape": (31, 61, 61)}
    psf = tva.psf(**options, **wavelengths, kind="two-photon")
    v, u = 2 * np.pi * 0.1 / 0.92 * 0.25 * np.arange(1, 31), 0.1**2 / 1.84 * 10 * np.arange(16)
    assert_allclose(psf[15, 30, 31:] / psf.max(), (2 * special.j1(v) / v) ** 4, atol=0.005)
    assert_allclose(psf[15:, 30, 30] / psf.max(), np.sinc(u) ** 4, atol=0.005)


def test_light_sheet_flux_per_plane_is_gaussian_of_given_width():
    options = {"na": 0.8, "index": 1.33, "wavelength": 0.52, "spacing": (0.5, 0.2, 0.2)}
    psf = tva.psf(**options, kind="light-sheet", sheet_thickness=3, shape=(13, 101, 101))
    flux, sigma = psf.sum(axis=(1, 2)), 3 / np.sqrt(8 * np.log(2))
    expected = np.exp(-((0.5 * np.arange(-6, 7)) ** 2) / (2 * sigma**2))
    assert_allclose(flux / flux.max(), expected, atol=0.005)


def test_spinning_disk_matches_explicit_pinhole_lattice():
    depths, step, radius = np.array([0, 0.4, 0.8, 1.2, 1.6]), 0.05, 0.61 * 0.52 / 1.4
    y, x = step * np.mgrid[-256:256, -256:256]
    row_pitch, column_pitch = 10 * radius * np.sqrt(3) / 2, 10 * radius
    row = np.round(y / row_pitch)
    column_offset = (x / column_pitch + row / 2 + 0.5) % 1 - 0.5
    distance = np.hypot(y - row * row_pitch, column_offset * column_pitch)
    lattice = np.clip((radius - distance) / step + 0.5, 0, 1)[None]
    laser = compute_psf_by_fft(0.488, depths, step)
    illumination = signal.fftconvolve(laser, lattice[:, 246:267, 246:267], "same")
    overlap = signal.fftconvolve(illumination, lattice[:, 1:, 1:], "same")
    expected = (compute_psf_by_fft(0.52, depths, step) * overlap)[:, 136:377, 136:377]
    options = {"kind": "spinning-disk", "excitation": 0.488, "spacing": (0.4, step, step)}
    psf = tva.psf(**OIL, **options, shape=(9, 241, 241))[4:]
    assert_allclose(psf / psf.max(), expected / expected.max(), atol=0.01)
    flux, expected_flux = psf.sum(axis=(1, 2)), expected.sum(axis=(1, 2))
    assert_allclose(flux / flux[0], expected_flux / expected_flux[0], rtol=0.1)


def test_closed_pinhole_gives_product_of_two_psfs():
    options = OIL | {"spacing": (0.2, 0.02, 0.02), "shape": (7, 31, 31)}
    psf = tva.psf(**options, kind="confocal", pinhole=0, excitation=0.488)
    expected = tva.psf(**options) * tva.psf(**options | {"wavelength": 0.488})
    assert_allclose(psf / psf.max(), expected / expected.max(), atol=1e-3)
