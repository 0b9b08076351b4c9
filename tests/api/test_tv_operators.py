"""`gradient`, `divergence` and `total_variation`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tvarray.backend import to_host


def test_gradient_matches_numpy_diff(each_library, rng):
    u = rng.normal(size=(3, 5, 1, 7)).astype(np.float32)
    result = tva.gradient(
        each_library.array(u), axes=(3, 2, 1), spacing=(2, 1, 0.5), backend=each_library.backend
    )
    expected = [
        np.diff(u, axis=a, append=u.take([-1], a)) / h for a, h in [(3, 2), (2, 1), (1, 0.5)]
    ]
    assert_allclose(to_host(result), expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(9,), (4, 19), (2, 5, 3), (2, 3, 4, 5), (2, 2, 3, 2, 3)])
def test_divergence_is_negative_adjoint_of_gradient(library, rng, shape):
    spacing = rng.uniform(0.5, 2, len(shape)).tolist()
    u, v = rng.normal(size=shape), rng.normal(size=(len(shape), *shape))
    gradient = to_host(tva.gradient(library.array(u), spacing=spacing))
    divergence = to_host(tva.divergence(library.array(v), spacing=spacing))
    assert np.vdot(gradient, v) == pytest.approx(-np.vdot(u, divergence))


def test_gradient_supports_complex_input(library, rng):
    u = rng.normal(size=6) + 1j * rng.normal(size=6)
    assert_allclose(to_host(tva.gradient(library.array(u)))[0, :-1], np.diff(u))


def test_total_variation_matches_closed_form(each_library):
    corner = np.float32([[[0, 3], [4, 4]], [[0, 0], [0, 0]]])

    def compute_total(**options):
        return to_host(
            tva.total_variation(each_library.array(corner), backend=each_library.backend, **options)
        )

    assert_allclose(compute_total(axes=(1, 2)), [6, 0])
    assert_allclose(compute_total(axes=(1, 2), norm="anisotropic", spacing=(2, 1)), [5.5, 0])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_total_variation_handles_extreme_magnitudes(library, scale):
    u = library.array(np.float32([[0, 3], [4, 4]]) * np.float32(scale))
    assert_allclose(to_host(tva.total_variation(u)), 6 * scale, rtol=1e-6)


def test_operators_accept_empty_arrays():
    assert tva.gradient(np.zeros((0, 4))).shape == (2, 0, 4)
    assert tva.divergence(np.zeros((2, 0, 4))).shape == (0, 4)
    assert_array_equal(tva.total_variation(np.zeros((2, 0)), axes=1), [0, 0])


def test_divergence_rejects_wrong_component_count():
    with pytest.raises(ValueError, match="one component for each"):
        tva.divergence(np.zeros((3, 4, 4)))
