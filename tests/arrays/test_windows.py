import numpy as np
import pytest
from numpy.testing import assert_allclose

from tvarray.arrays.boxes import compute_intersection, to_slices
from tvarray.arrays.windows import Windows, crossfade_blocks


@pytest.mark.parametrize("length", [1, 36, 37, 65, 100, 513])
@pytest.mark.parametrize("overlap", [0, 8, 18])
def test_windows_cover_axis_with_weights_that_sum_to_one(length, overlap):
    windows = Windows.from_max_side(length, 36, overlap)
    assert windows.side <= 36
    assert (windows.side - np.diff(windows.starts) >= overlap).all()
    sums = np.bincount(windows.indices.ravel(), windows.compute_weights().ravel())
    assert_allclose(sums, np.ones(length))


@pytest.mark.parametrize("region", [((0, 50), (0, 31)), ((13, 29), (9, 10))])
def test_crossfade_equals_weighted_sum_of_blocks(rng, region):
    windows = [Windows.from_max_side(50, 16, 8), Windows.from_max_side(31, 14, 3)]
    blocks, expected = {}, np.zeros((2, 50, 31))
    for rows, row_weights in zip(windows[0].spans, windows[0].compute_weights(), strict=True):
        for columns, weights in zip(windows[1].spans, windows[1].compute_weights(), strict=True):
            blocks[rows, columns] = rng.normal(size=(2, windows[0].side, windows[1].side))
            expected[to_slices((rows, columns))] += blocks[rows, columns] * np.outer(
                row_weights, weights
            )

    def read_block(box):
        return blocks[box][to_slices(compute_intersection(box, region), box)]

    assert_allclose(crossfade_blocks(read_block, windows, region), expected[to_slices(region)])
