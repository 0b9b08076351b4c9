import numpy as np
from numpy.testing import assert_allclose

import tvarray as tva
from tvarray.training import adam
from tvarray.training.filters import soap


def test_adam_direction_converges_to_sign_of_constant_gradient(rng):
    gradient, moments = rng.normal(size=5), adam.init_moments(np.zeros(5))
    for step in range(200):
        moments = adam.update_moments(moments, gradient)
        direction = adam.compute_adam_direction(moments, gradient, step)
        assert_allclose(direction, (1 - 0.9 ** (step + 2)) * np.sign(gradient), rtol=1e-9)


def test_soap_direction_converges_to_polar_factor_of_gradient(rng):
    """The eigenbases are the gradient's singular vectors, so Adam equalises its singular values."""
    gradient = {"analysis": rng.normal(size=(2, 6, 16)) * np.arange(1, 7)[:, None]}
    start = {"analysis": np.zeros((2, 6, 16))}
    left, _, right = np.linalg.svd(gradient["analysis"], full_matrices=False)
    states = {"analysis": soap.init_state("analysis", start["analysis"])}
    for step in range(1000):
        updated, states = soap.update_parameters(tva.Backend(), start, states, gradient, step, 1)
        if step % 100 == 0:
            states = {"analysis": soap.update_eigenvectors(states["analysis"])}
    assert_allclose(-updated["analysis"] / soap.RATE_FACTORS["analysis"], left @ right, atol=2e-3)


def test_rate_warms_up_and_decays_to_zero():
    rates = [adam.compute_rate_factor(step, 2000) for step in range(2001)]
    assert (rates[0], np.argmax(rates), rates[1000], rates[-1]) == (0.01, 99, 0.5, 0)
