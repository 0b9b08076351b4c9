"""Synthetic scenes and instruments."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tvarray import simulate
from tvarray.simulate import stages


@pytest.mark.parametrize("kind", simulate.INSTRUMENTS)
@pytest.mark.parametrize("shape", [(1, 33, 40), (3, 24, 17), (2, 5, 16, 20)])
def test_instrument_draws_independent_reproducible_noise(kind, shape):
    def record_images(seed):
        rng = np.random.default_rng(seed)
        scene = simulate.generate_scene(rng, shape[1:], shape[0])
        instrument = simulate.sample_instrument(rng, shape, kind)
        return np.stack([instrument.record_image(scene, r) for r in (rng, rng, None, None)])

    first, second, clean, clean_repeat = images = record_images(1)
    assert (first.shape, first.dtype) == (shape, np.float32)
    assert np.isfinite(images).all()
    assert (first != second).any()
    assert_array_equal(clean, clean_repeat)
    assert_array_equal(images, record_images(1))


@pytest.mark.parametrize("kind", [*simulate.SPECIMENS, None])
@pytest.mark.parametrize("generate", [simulate.generate_scene, simulate.generate_time_series])
def test_scene_is_normalised_to_unit_peak(rng, kind, generate):
    image = generate(rng, (6, 30, 41), 2, kind=kind, photos=[rng.integers(255, size=(20, 50, 3))])
    assert image.shape == (2, 6, 30, 41)
    assert 0 <= image.min() < image.max() == 1


def test_shot_noise_includes_excess_variance(rng):
    counts = 10 * stages.make_shot_noise(10, excess=0.5)(np.full((1, 300, 300), 0.4), rng)
    assert (counts.mean(), counts.var()) == pytest.approx((4, 6), rel=0.02)
