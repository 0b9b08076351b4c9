import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tvarray.models.filters.space_to_depth import CellLayout


@pytest.mark.parametrize(
    "layout", [CellLayout(1, 1), CellLayout(2, 1), CellLayout(2, 4), CellLayout(4, 8)], ids=str
)
@pytest.mark.parametrize("grid", [(1, 1, 1), (3, 2, 9), (17, 8, 11), (18, 7, 8)])
def test_merge_cells_inverts_split_cells(rng, layout, grid):
    stack = rng.normal(size=(2, 3, *grid))
    padded = layout.pad_stack(stack, 3)
    assert padded.shape[2:] == layout.get_padded_shape(grid, 3)
    inside = (slice(m, m + n) for m, n in zip(layout.get_margins(3), grid, strict=True))
    assert_array_equal(layout.merge_cells(layout.split_cells(padded), 2)[:, :, *inside], stack)


@pytest.mark.parametrize("depth", [6, 7, 8, 9])
def test_padded_slabs_contain_no_duplicate_plane(depth):
    layout, planes = CellLayout(1, 4), np.arange(depth).reshape(1, 1, -1, 1, 1)
    slabs = layout.split_cells(layout.pad_stack(planes, 2))[:, :, 0, 0]
    assert all(len(set(slab)) == 4 for slab in slabs)
