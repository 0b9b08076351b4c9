"""Padding of packed arrays."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tvarray.arrays import pad_reflect


@pytest.mark.parametrize("shape", [(1, 2), (3, 4), (5, 9)])
def test_pad_reflect_matches_numpy_on_short_axes(rng, shape):
    packed = rng.normal(size=(2, 1, *shape))
    expected = np.pad(packed, [(0, 0), (0, 0), (4, 4), (4, 4)], "reflect")
    assert_array_equal(pad_reflect(packed, [(4, 4)] * (packed.ndim - 2)), expected)
