"""The default solver of `deconvolve` for volumes: Richardson–Lucy with a learned penalty."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, signal

import tvarray as tva
from tests.support import requirements
from tests.support.psfs import make_gaussian_psf
from tests.support.samples import add_noise, compute_gain_db, compute_rms, make_cells
from tvarray.arrays.elementwise import MIN_CHUNKED_SIZE, map_elements
from tvarray.arrays.resampling import average_cells, interpolate_cells
from tvarray.backend import to_host
from tvarray_numpy.backend import NumpyBackend

PSF = make_gaussian_psf((7, 5, 5), (1.3, 1, 0.9))
CLEAN = 50 * make_cells((10, 21, 24))
IMAGE = np.random.default_rng(0).poisson(ndimage.convolve(CLEAN, PSF)).astype(np.float32)
PHOTON_NOISE = tva.Noise(0.0, gain=1)


def test_result_matches_across_libraries(library):
    options = {"sigma": PHOTON_NOISE, "max_iter": 2}
    result = to_host(tva.deconvolve(library.array(IMAGE), PSF, **options))
    assert_allclose(result, tva.deconvolve(IMAGE, PSF, **options), atol=0.05)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_result_is_equivariant_to_scale_offset_and_axis_order(scale):
    image = add_noise(ndimage.convolve(CLEAN, PSF), 5)
    expected = tva.deconvolve(image, PSF, sigma=5, bounds=(None, None))
    result = tva.deconvolve(scale * (image.T - 300), PSF.T, sigma=5 * scale)
    assert_allclose(result.T / scale + 300, expected, atol=0.05)


@pytest.mark.parametrize("role", [{"axes": (1, 2, 3)}, {"channel_axis": 0}, {"time_axis": 0}])
def test_each_volume_stops_independently(role):
    volumes = np.stack([add_noise(ndimage.convolve(k * CLEAN, PSF), 5) for k in (1, 30)])
    options = {"sigma": 5, "bounds": (None, None)}
    for volume, result in zip(
        volumes, tva.deconvolve(volumes, PSF, **options, **role), strict=True
    ):
        assert_allclose(result, tva.deconvolve(volume, PSF, **options), atol=1e-3 * volume.std())


def test_max_iter_is_exact_and_bounds_hold():
    reports = []
    result = tva.deconvolve(IMAGE, PSF, max_iter=3, bounds=(10, 90), progress=reports.append)
    assert [(report.step, report.total) for report in reports] == [(1, 3), (2, 3), (3, 3)]
    assert (result.min(), result.max()) == (10, 90)


def test_constant_and_noise_free_volumes_are_restored():
    assert_allclose(tva.deconvolve(np.full((5, 9, 9), 5.0), PSF), 5, rtol=1e-4)
    blurred = ndimage.convolve(CLEAN, PSF)
    assert compute_gain_db(tva.deconvolve(blurred, PSF, sigma=0) - CLEAN, blurred - CLEAN) > 3


def test_missing_voxels_are_omitted(rng):
    mask = rng.random(IMAGE.shape) < 0.1
    result = tva.deconvolve(np.where(mask, 1e4, IMAGE), PSF, mask=mask, sigma=PHOTON_NOISE)
    expected = tva.deconvolve(IMAGE, PSF, sigma=PHOTON_NOISE)
    assert compute_gain_db((result - CLEAN)[~mask], (expected - CLEAN)[~mask]) > -1


def test_diagnostics_measure_flux_and_residual():
    diagnostics, wrong_psf = tva.DeconvolutionDiagnostics(), tva.DeconvolutionDiagnostics()
    assert diagnostics.iteration_count is diagnostics.flux_ratio is None
    image = add_noise(ndimage.convolve(CLEAN, PSF, mode="wrap"), 4)
    options = {"sigma": 4, "boundary": "wrap", "max_iter": 5}
    result = tva.deconvolve(image, PSF, diagnostics=diagnostics, **options)
    assert diagnostics.iteration_count == 5 * 4
    assert diagnostics.flux_ratio == pytest.approx(result.sum() / image.sum(), rel=1e-4)
    residual = image - ndimage.convolve(result, PSF, mode="wrap")
    assert diagnostics.residual_ratio == pytest.approx(compute_rms(residual) / 4, rel=1e-3)
    assert 0.85 < diagnostics.residual_ratio < 1.1
    tva.deconvolve(image, make_gaussian_psf((9, 19, 19), 4), diagnostics=wrong_psf, **options)
    assert wrong_psf.residual_ratio > 2


def test_diagnostics_have_no_residual_with_weight():
    diagnostics = tva.DeconvolutionDiagnostics()
    tva.deconvolve(IMAGE, PSF, weight=1, tol=None, max_iter=3, diagnostics=diagnostics)
    assert (diagnostics.iteration_count, diagnostics.residual_ratio) == (3, None)


@pytest.mark.usefixtures("force_tiling")
def test_tiled_widefield_result_matches_in_memory_result(rng):
    clean = 200 * make_cells((8, 24, 160))
    psf = tva.psf(na=1.2, index=1.33, wavelength=0.5, spacing=0.3 * np.ones(3), shape=(15, 31, 31))
    image = rng.poisson(signal.fftconvolve(clean, psf, "same"))
    chunked = requirements.require_module("dask.array").from_array(image, (8, 24, 80))
    diagnostics = tva.DeconvolutionDiagnostics()
    tiled = np.asarray(tva.deconvolve(chunked, psf, sigma=PHOTON_NOISE, diagnostics=diagnostics))
    expected = tva.deconvolve(image, psf, sigma=PHOTON_NOISE)
    assert compute_rms((tiled - expected)[..., 76:84]) < 0.2 * compute_rms(expected - clean)
    assert diagnostics.flux_ratio == pytest.approx(tiled.sum() / image.sum(), rel=1e-4)


def test_memory_does_not_grow_with_padded_psf():
    def measure_peak_bytes(psf):
        tracemalloc.start()
        tva.deconvolve(image, psf, sigma=1, max_iter=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    image = add_noise(np.zeros((16, 96, 96)), 1)
    psf = tva.psf(na=1.2, index=1.33, wavelength=0.5, spacing=(1, 0.3, 0.3), shape=(31, 191, 191))
    # Padding by the PSF would take 27 times the voxels, and over 30 copies of them.
    assert measure_peak_bytes(psf) < 4 * 40 * image.nbytes


def test_cell_interpolation_reproduces_ramp():
    ramp = np.add.outer(np.arange(8.0), 3 * np.arange(12))[None, None]
    result = interpolate_cells(tva.Backend(), average_cells(ramp), (8, 12))
    assert_allclose(result[..., 1:-1, 1:-1], ramp[..., 1:-1, 1:-1])


def test_chunked_expression_matches_whole_expression(rng):
    field = rng.random((3, MIN_CHUNKED_SIZE // 2 + 1), np.float32)
    result = map_elements(NumpyBackend(2), lambda a, b: a * a - b, field, field[0])
    assert_array_equal(result, field * field - field[0])
