"""`denoise` keeps textures that fill the frame, and follows noise that is far from uniform."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import tvarray as tva
from tests.support.noise_samples import make_texture, mark_known_failure
from tests.support.psfs import make_gaussian_psf
from tests.support.samples import add_noise, compute_gain_db, compute_rms, load_camera, make_cells
from tvarray.simulate.textures import TEXTURES, generate_texture


def make_hexagonal_fringes(period, side=128):
    rows, columns = np.indices((side, side)) * 2 * np.pi / period
    angles = 0.2 + np.arange(3) * np.pi / 3
    return sum(np.cos(rows * np.cos(angle) + columns * np.sin(angle)) for angle in angles)


def make_atom_lattice(side=256):
    """Return atoms 16 pixels apart, with 200 photons at their peaks."""
    atoms = np.exp(0.8 * make_hexagonal_fringes(16 * np.sqrt(3) / 2, side))
    return 200 * atoms / atoms.max()


def test_atom_lattice_is_denoised_as_with_known_noise(rng):
    counts = rng.poisson(clean := make_atom_lattice())
    reference = tva.denoise(counts, sigma=tva.Noise(0, gain=1))
    assert compute_gain_db(tva.denoise(counts) - clean, reference - clean) > -0.5


def test_atom_lattice_survives_tv_and_deconvolution(rng):
    clean, psf = make_atom_lattice(128), make_gaussian_psf((7, 7), 1)
    counts, blurred = rng.poisson(clean), rng.poisson(ndimage.convolve(clean, psf))
    assert compute_gain_db(tva.denoise_tv(counts) - clean, counts - clean) > 0
    assert compute_gain_db(tva.deconvolve(blurred, psf) - clean, blurred - clean) > 0


@pytest.mark.parametrize("period", [8, 14])
def test_hexagonal_fringes_are_kept_with_their_mean(period):
    image = add_noise(clean := 100 + 40 * make_hexagonal_fringes(period), 10)
    result = tva.denoise(image)
    assert compute_gain_db(result - clean, image - clean) > 0
    assert result.mean() == pytest.approx(image.mean(), abs=0.2)


def test_smooth_random_field_is_not_noise(rng):
    field = make_texture(rng, (128, 128), 2)
    image = add_noise(clean := 200 * field / np.ptp(field), 1)
    assert compute_gain_db(tva.denoise(image) - clean, image - clean) > 0


@pytest.mark.parametrize("relative_sigma", [0.1, 0.5])
@pytest.mark.parametrize("kind", TEXTURES)
def test_generated_texture_is_not_degraded(rng, kind, relative_sigma):
    clean = generate_texture(rng, (112, 128), kind)
    image = add_noise(clean, relative_sigma * clean.std())
    assert compute_gain_db(tva.denoise(image) - clean, image - clean) > -0.1


def test_deconvolution_of_small_texture_improves_it():
    clean, psf = data.grass()[:64, :64].astype(np.float32), make_gaussian_psf((11, 11), 1.5)
    image = add_noise(ndimage.convolve(clean, psf), 0.5)
    assert compute_gain_db(tva.deconvolve(image, psf) - clean, image - clean) > 0


def test_dark_tail_leaves_no_specks(rng):
    clean = 100 * make_cells((160, 160))
    image = add_noise(clean, 10) - 40 * ((rng.random(clean.shape) < 0.06) - 0.06)
    error = tva.denoise(image) - clean
    assert np.mean(error < -25) < 0.001
    assert abs(error.mean()) < 0.3


def test_heavy_tails_are_removed_better_than_by_gaussian_filter(rng):
    clean = 100 * make_cells((128, 128))
    image = clean + 15 * rng.standard_t(3, clean.shape)
    baseline = min(compute_rms(ndimage.gaussian_filter(image, w) - clean) for w in (0.6, 1, 1.5, 2))
    assert compute_rms(tva.denoise(image) - clean) < baseline


def test_estimated_tails_can_be_passed_back(rng):
    image = load_camera() + 10 * rng.standard_t(2.5, (128, 128))
    noise = tva.estimate_noise(image)
    assert noise.tails.ravel().tolist() == [1, 1]
    assert compute_rms(tva.denoise(image, sigma=noise) - tva.denoise(image)) < 0.1
    assert tva.estimate_noise(add_noise(load_camera(), 10)).tails is None


@pytest.mark.parametrize(
    ("rate", "excess"),
    [(0.03, 0.3), (0.002, 0)],
    ids=["pulses", "counts"],
)
def test_sparse_photons_are_removed_as_well_as_by_gaussian_filter(rng, rate, excess):
    counts = rng.poisson(clean := rate * make_cells((192, 192)))
    image = add_noise(rng.gamma(counts / excess, excess), 0.03) if excess else 1.0 * counts
    baseline = ndimage.gaussian_filter(image, 3)
    assert compute_rms(tva.denoise(image) - clean) < compute_rms(baseline - clean)


def test_sparse_pulses_have_their_gain_and_rate(rng):
    image = add_noise(100 * rng.gamma(rng.poisson(0.03, (192, 192)) / 0.3, 0.3) - 950, 5)
    noise = tva.estimate_noise(image)
    assert not noise.spiky
    assert noise.gain == pytest.approx(100 * (1 + 0.3), rel=0.1)
    assert tva.denoise(image).mean() == pytest.approx(image.mean(), abs=0.05)


def test_bright_spot_among_sparse_photons_stays_sharp(rng):
    clean = np.full((96, 96), 0.01)
    clean[47:49, 47:49] = 15
    counts = rng.poisson(clean)
    result = tva.denoise(counts, sigma=tva.Noise(0, gain=1))
    assert result[47:49, 47:49].sum() > 0.8 * counts[47:49, 47:49].sum()
    assert compute_rms((result - clean)[:32]) < 0.01


def test_hot_pixels_of_varying_height_on_dim_image_are_not_pulses(rng):
    heights = rng.exponential(200, (128, 128)) * (rng.random((128, 128)) < 0.01)
    image = add_noise(10 * make_cells((128, 128)), 5) + heights
    assert np.median((tva.denoise(image) / image)[heights > 100]) > 0.9


@mark_known_failure("The gain is 3.7; expected 8 ± 2.4")
def test_dim_background_of_bright_objects_is_not_sparse(rng):
    clean = np.full((192, 192), 3.0)
    clean[:40] += 20 * make_cells((40, 192)) ** 2
    noise = tva.estimate_noise(8 * rng.poisson(clean))
    assert noise.gain == pytest.approx(8, rel=0.3)


def test_noisy_planes_of_stack_are_denoised():
    sigma = np.where(np.arange(24) % 12 == 5, 12, 2)[:, None, None]
    image = add_noise(clean := np.stack([100 * make_cells((64, 64))] * 24), sigma)
    reference = tva.denoise(image, axes=(1, 2))
    assert compute_rms(tva.denoise(image) - clean) < compute_rms(reference - clean)


def test_bleach_corrected_series_loses_half_its_noise(rng):
    clean, bleaching = 100 * make_cells((64, 64)), np.geomspace(2, 0.05, 24)[:, None, None]
    image = rng.poisson(bleaching * clean) / bleaching
    assert compute_gain_db(tva.denoise(image, time_axis=0) - clean, image - clean) > 6


def test_dim_page_is_not_given_noise_of_bright_page(rng):
    clean = np.stack([3000 + 10 * load_camera(), 20 * make_cells((128, 128))])
    image = rng.poisson(clean)
    errors = (tva.denoise(image, channel_axis=axis)[1] - clean[1] for axis in (None, 0))
    assert compute_gain_db(*errors) > -1.5


def test_dim_page_stacked_with_bright_page_is_improved(rng):
    clean = np.stack([3000 + 10 * load_camera(), 20 * make_cells((128, 128))])
    image = rng.poisson(clean)
    assert compute_gain_db(tva.denoise(image)[1] - clean[1], image[1] - clean[1]) > 3


def test_sparse_counts_have_gain_of_one_count(rng):
    noise = tva.estimate_noise(5 * rng.poisson(0.02, (128, 128)))
    assert noise.gain == pytest.approx(5, rel=0.1)


def test_dark_tail_is_detected_and_mean_is_kept(rng):
    clean = 100 * make_cells((160, 160))
    image = add_noise(clean, 10) - 40 * (rng.random(clean.shape) < 0.06)
    assert tva.estimate_noise(image).tails.ravel().tolist() == [1, 0]
    assert tva.denoise(image).mean() == pytest.approx(image.mean(), abs=0.3)


def test_uniform_stack_has_no_factor_per_plane():
    field = tva.estimate_noise(add_noise(100 * make_cells((24, 64, 64)), 10)).field
    assert field is None or len(field) == 1
