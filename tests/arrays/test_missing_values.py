"""Means and fills of arrays with missing values."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tvarray.arrays.missing_values import (
    compute_nanmean,
    fill_multiscale,
    fill_nan,
    fill_nan_boundary,
)
from tvarray.backend import Backend


def test_nanmean_ignores_nan_and_is_zero_without_values():
    assert_array_equal(compute_nanmean(np.array([[[1, np.nan, 3]], [[np.nan] * 3]])), [2, 0])


def test_boundary_fill_covers_only_adjacent_pixels():
    result, boundary = fill_nan_boundary(np.array([[[2, np.nan, 4, np.nan, np.nan, np.nan]]]), [2])
    assert_array_equal(result[0, 0], [2, 3, 4, 4, np.nan, np.nan])
    assert_array_equal(np.flatnonzero(boundary), [1, 3])


def test_local_fill_tends_to_fallback_and_multiscale_fill_does_not():
    known = np.zeros((1, 1, 64, 64))
    known[..., :8] = 1
    local = fill_nan(Backend(), np.where(known, 5.0, np.nan), -1.0, (1.0, 1.0))
    assert_allclose(local[0, 0, 32, [0, 8, 63]], [5, 5, -1], atol=0.01)
    assert_allclose(fill_multiscale(Backend(), 5 * known, known), 5)
