"""The part of `assess` that does not depend on the noise estimate."""

import numpy as np
import pytest
from scipy import ndimage

import tvarray as tva
from tests.support.samples import add_noise, compute_rms, load_camera
from tvarray.pipeline.noise_fraction import estimate_noise_fraction
from tvarray.simulate.textures import generate_texture

SHAPE = (96, 96)
SCENE = load_camera(96)


def make_texture(kind):
    texture = generate_texture(np.random.default_rng(0), SHAPE, kind)
    return 100 + 30 * (texture - texture.mean()) / texture.std()


def make_correlated_noise(rng, shape=SHAPE):
    noise = ndimage.gaussian_filter(rng.normal(size=shape), 1, axes=(-2, -1))
    return 15 * noise / noise.std()


def estimate_fraction(image, result):
    plane_axes = [image.ndim, image.ndim + 1]
    return estimate_noise_fraction(image[None, None], result[None, None], plane_axes).item()


@pytest.mark.parametrize("kind", ["lattice", "fringes", "mosaic", "spots", "fibres"])
def test_erased_texture_is_worse_than_input_although_sigma_matches_residual(kind):
    clean = make_texture(kind)
    image = add_noise(clean, 4)
    result = ndimage.gaussian_filter(image, 6)
    assert compute_rms(result - clean) > 8
    assessment = tva.assess(image, result, sigma=compute_rms(image - result))
    assert assessment.is_worse_than_input
    assert not assessment.looks_like_noise
    assert str(assessment).startswith("over-smoothed, and worse than the input")


def test_removal_of_correlated_noise_is_sound(rng):
    image = SCENE + make_correlated_noise(rng)
    noise = tva.Noise(15, correlation=np.exp(-1 / 4))
    assessment = tva.assess(image, tva.denoise(image, sigma=noise), sigma=noise)
    assert (assessment.verdict, assessment.is_worse_than_input) == ("sound", False)


def test_constant_result_is_uncertain(rng):
    image = rng.normal(100, 10, (48, 48))
    assessment = tva.assess(image, np.full_like(image, 100), sigma=10)
    assert (assessment.verdict, assessment.looks_like_noise) == ("uncertain", False)


def test_repeat_outranks_statistics_of_one_plane(rng):
    """The same residual is signal if it recurs in the repeat, and noise otherwise."""
    pattern = make_correlated_noise(rng)
    image, repeat = rng.normal(SCENE + pattern, 3, (2, *SHAPE))
    assessment = tva.assess(image, SCENE, repeat=repeat, sigma=15)
    assert assessment.error == pytest.approx(5 * assessment.noise, rel=0.1)
    assert (assessment.verdict, assessment.is_worse_than_input) == ("over-smoothed", True)

    interference = make_texture("spots") - 100
    image = SCENE + interference
    assert estimate_fraction(image, SCENE) < 0.5
    assessment = tva.assess(image, SCENE, repeat=SCENE + interference[::-1])
    assert not assessment.is_worse_than_input
    assert not assessment.is_uncertain


def test_neighbouring_frames_reveal_signal_that_resembles_noise(rng):
    result = np.stack([SCENE] * 3)
    frames = rng.normal(result + make_correlated_noise(rng), 3)
    assert tva.assess(frames, result, sigma=15, time_axis=0).is_worse_than_input


def test_neighbouring_frames_clear_noise_that_resembles_signal(rng):
    result = np.stack([SCENE] * 3)
    textures = [generate_texture(rng, SHAPE, "spots") for _ in result]
    frames = result + [10 * (x - x.mean()) / x.std() for x in textures]
    assert estimate_fraction(frames[0], SCENE) < 0.5
    assert estimate_fraction(frames, result) > 0.8


def test_drifting_lattice_is_not_taken_for_noise(rng):
    lattice = make_texture("lattice") - 100
    result = np.stack([3 * SCENE] * 3)
    frames = rng.normal(result + [np.roll(lattice, 3 * i, axis=1) for i in range(3)], 4)
    assert estimate_fraction(frames, result) < 0.5


def test_repeated_frames_are_not_taken_for_signal():
    result = np.stack([SCENE] * 4)
    assert estimate_fraction(np.stack([add_noise(SCENE, 20)] * 4), result) > 0.8


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (-1e12, 0), (1, 1e6)])
def test_noise_fraction_is_invariant_to_scale_and_offset(scale, offset):
    image = add_noise(SCENE, 10).astype(float)
    result = ndimage.gaussian_filter(image, 1)
    fraction = estimate_fraction(scale * image + offset, scale * result + offset)
    assert fraction == pytest.approx(estimate_fraction(image, result), abs=1e-3)


@pytest.mark.parametrize("shape", [(500,), (4, 300), (16, 16)])
def test_input_without_usable_tiles_is_not_flagged(rng, shape):
    image = rng.normal(size=shape)
    assessment = tva.assess(image, ndimage.gaussian_filter(image, 3), sigma=1)
    assert not assessment.is_worse_than_input
