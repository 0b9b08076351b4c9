"""`ChunkStore` and the spilling of Dask results."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.requirements import require_module
from tvarray.arrays.boxes import split_into_boxes, to_slices
from tvarray.storage.chunk_store import ChunkStore, spill_result

VALUES = np.arange(2 * 10 * 13, dtype=np.float32).reshape(2, 10, 13)
BOXES = [((0, 10), (0, 13)), ((4, 8), (5, 10)), ((3, 9), (12, 13)), ((4, 4), (0, 0))]


@pytest.mark.parametrize("box", BOXES)
def test_read_box_joins_chunks_with_leading_axes(tmp_path, box):
    store = ChunkStore(tmp_path, [range(0, 10, 4), range(0, 13, 5)])
    for chunk_box in split_into_boxes((10, 13), (4, 5)):
        store.write_chunk("dual", chunk_box, VALUES[to_slices(chunk_box)])
    assert_array_equal(store.read_box("dual", box), VALUES[to_slices(box)], strict=True)


def test_remove_array_keeps_other_arrays(tmp_path):
    store, box = ChunkStore(tmp_path, [[0]]), ((0, 13),)
    for name in ("dual1", "dual10"):
        store.write_chunk(name, box, VALUES)
    store.remove_array("dual1")
    assert len(list(tmp_path.iterdir())) == 1
    assert_array_equal(store.read_box("dual10", box), VALUES)


@pytest.mark.parametrize("box", BOXES)
def test_spill_result_supports_irregular_chunks(tmp_path, box):
    values = require_module("dask.array").from_array(VALUES, ((1, 1), (3, 6, 1), (12, 1)))
    key = (slice(None), *to_slices(box)[1:])
    assert_array_equal(spill_result(values, tmp_path)[key], VALUES[key], strict=True)
