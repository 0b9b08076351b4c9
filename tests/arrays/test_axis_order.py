import math

import pytest

from tvarray.arrays.axis_order import sort_axes_for_plane


@pytest.mark.parametrize(
    ("grid_shape", "spacing", "preferred_side", "expected"),
    [
        ((64, 64, 64), (1, 1, 1), 8, [0, 1, 2]),
        ((64, 64, 64), (1, 1, 3), 8, [2, 0, 1]),
        ((64, 64, 64), (1, 1, 1.04), 8, [0, 1, 2]),
        ((64, 64, 5), (3, 1, 1), 8, [2, 0, 1]),
        ((64, 64, 12), (1, 1, 1), 8, [0, 1, 2]),
        ((64, 64, 12), (1, 1, 1), 32, [2, 0, 1]),
        ((64, 12, 12), (math.inf, 1, 1), 32, [0, 1, 2]),
    ],
)
def test_plane_prefers_long_fine_spatial_axes(grid_shape, spacing, preferred_side, expected):
    assert sort_axes_for_plane(grid_shape, spacing, preferred_side) == expected
