"""Detection of sentinel values, and its restraint on real readings."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.missing_pixels import CLEAN, MASKS, NOISY, RADIUS
from tvarray.inputs import AxisSpec, ValidatedInput

AXES = AxisSpec(axes=(-2, -1))


def find_missing(image, mask=None, **rule):
    validated = ValidatedInput.from_array(image, AXES, None, mask=mask).with_sentinel_rule(**rule)
    return np.isnan(validated.pack_image()).reshape(np.shape(image))


def add_stars(amplitude, width, max_value=np.inf):
    spots = (np.roll(RADIUS, shift, (0, 1)) for shift in (0, 17, 40))
    return np.minimum(
        NOISY + amplitude * sum(np.exp(-((r / width) ** 2)) for r in spots), max_value
    )


def build_readings():
    rng, disc = np.random.default_rng(1), RADIUS < 20
    salt_and_pepper = rng.choice([0, 255], NOISY.shape)
    return {
        "noise": NOISY,
        "integer noise around zero": rng.normal(0, 2, NOISY.shape).round(),
        **{f"{rate} photons": rng.poisson(rate * CLEAN / 100) for rate in (0.01, 0.3, 3, 8)},
        "photons on no background": rng.poisson(5 * disc),
        "analogue pulses": rng.normal(100, 10, NOISY.shape) * (rng.random(NOISY.shape) < 0.03),
        "clipped noise": np.clip(rng.normal(CLEAN - 60, 10), 0, 80),
        "salt and pepper": np.where(MASKS["pixels"], salt_and_pepper, NOISY - 25).clip(0, 255),
        "binary phantom": 255 * disc,
        "huge binary phantom": 1e30 * disc,
        "signed binary phantom": np.where(disc, 32767, -32768),
        "phantom": 0.1 * (RADIUS < 30) + 0.1 * (RADIUS < 25) + 0.1 * disc + (RADIUS < 9),
        "noise-free cone": disc * (100 + RADIUS),
        "bright star": np.where(NOISY.max() == NOISY, 1e8, NOISY),
        "saturated stars": add_stars(1e6, 3, 65535),
        "saturated hot pixels": np.where(MASKS["pixels"], 65535, NOISY),
        "point source with rounding errors": 1e-17 * NOISY + (NOISY.max() == NOISY),
        "range that includes -999": np.linspace(-999, 500, NOISY.size).reshape(NOISY.shape),
    }


READINGS = build_readings()


@pytest.mark.parametrize("name", READINGS)
def test_readings_are_not_sentinels(name):
    assert not find_missing(READINGS[name]).any()


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("value", [-3.4e38, 9.97e36, -1e20, -32768, -9999, -999.9])
def test_conventional_and_huge_values_are_missing_in_any_layout(value, name):
    assert_array_equal(find_missing(np.where(MASKS[name], np.float32(value), NOISY)), MASKS[name])


@pytest.mark.parametrize("name", ["corner", "circle", "gaps", "pixels"])
@pytest.mark.parametrize("value", [0, -1234.5, 3e7])
def test_repeated_value_beyond_a_gap_is_missing(value, name):
    assert_array_equal(find_missing(np.where(MASKS[name], value, NOISY + 1000)), MASKS[name])


@pytest.mark.parametrize("name", ["corner", "circle", "gaps"])
@pytest.mark.parametrize("offset", [0, -50])
def test_connected_zeros_are_missing_without_a_gap(offset, name):
    assert_array_equal(find_missing(np.where(MASKS[name], 0, NOISY + offset)), MASKS[name])


def test_several_sentinels_are_combined_with_nan():
    image = NOISY.copy()
    image[1], image[3], image[5], image[7], image[9] = -3.4e38, 9.97e36, -1e20, -9999, np.nan
    assert_array_equal(np.flatnonzero(find_missing(image).any(axis=1)), [1, 3, 5, 7, 9])


def test_each_item_has_its_own_sentinels():
    mask = MASKS["circle"]
    batch = np.stack([np.where(mask, 0, NOISY), READINGS["0.3 photons"]])
    assert_array_equal(find_missing(batch), [mask, np.zeros_like(mask)])


def test_mask_false_disables_detection():
    assert not find_missing(np.where(MASKS["corner"], -9999, NOISY), mask=False).any()


def test_isolated_zeros_are_dead_pixels_if_outliers_are_removed():
    assert not find_missing(np.where(MASKS["pixels"], 0, NOISY + 1000), has_outliers=True).any()
