"""The variance-stabilising transform and its inverse."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tvarray.inputs import ParameterMaps
from tvarray.noise.validation import pack_noise
from tvarray.noise.variance_stabilisation import VarianceStabiliser


@pytest.mark.parametrize(
    ("mean", "tolerance"),
    [
        (0, 0.02),
        (0.1, 0.02),
        (0.5, 0.02),
        (2, 0.02),
        (30, 0.02),
    ],
)
def test_inverse_is_unbiased_for_poisson_noise(mean, tolerance):
    counts = np.arange(200.0)[None, None]
    noise = pack_noise(ParameterMaps(sigma=0.0, gain=3.0, level=10.0), 10 + counts)
    stabiliser = VarianceStabiliser.from_noise(noise)
    terms = stats.poisson.pmf(counts, mean) * stabiliser.forward(10 + 3 * counts)
    result, _ = stabiliser.inverse(terms.sum(axis=2, keepdims=True))
    assert (result.item() - 10) / 3 == pytest.approx(mean, abs=tolerance)


def test_non_monotonic_curve_is_stabilised(rng):
    intensity, variance = np.array([[[0.0, 100, 300, 900]]]), np.array([[[1.0, 9, 25, 4]]])
    clean = np.array([30.0, 200, 500, 800])[None, None, :, None]
    sigma = np.interp(clean, *intensity[0], *variance[0]) ** 0.5
    image = rng.normal(clean, sigma, (1, 1, 4, 9999))
    tables = {"brightness": intensity, "variance": variance}
    noise = pack_noise(ParameterMaps(sigma=1.0, level=250.0), image, tables)
    stabiliser = VarianceStabiliser.from_noise(noise)
    stable = stabiliser.forward(image)
    assert_allclose(stable.std(axis=3), 1, rtol=0.03)
    assert_allclose(stabiliser.inverse(stable)[0], image, atol=0.03)
