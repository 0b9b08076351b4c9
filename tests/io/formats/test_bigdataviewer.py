"""BigDataViewer's unsigned cells and pyramids."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support.requirements import require_module

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

VALUES = (32500 + np.arange(4 * 12 * 14)).astype(np.uint16).reshape(4, 12, 14)
FINE, COARSE = "t00000/s00/0/cells", "t00000/s00/1/cells"


@pytest.fixture(autouse=True)
def h5py(temporary_working_directory):
    h5py = require_module("h5py")
    with h5py.File("a.h5", "w") as file:
        file[FINE], file[COARSE] = VALUES.view(np.int16), VALUES[:, ::2, ::2].astype(np.int16)
        file["s00/resolutions"] = file["s00/subdivisions"] = [[1, 1, 1], [2, 2, 1]]
    return h5py


def test_legacy_cells_are_unsigned(h5py):
    image_file = tva.read("a.h5")
    assert_array_equal(image_file.values, VALUES, strict=True)
    assert image_file.axes == "ZYX"
    tva.write("b.h5", image_file)
    with h5py.File("b.h5") as file:
        assert_array_equal(file[FINE][()], VALUES, strict=True)


def test_cells_declared_as_int16_stay_signed(h5py):
    with h5py.File("a.h5", "a") as file:
        file["s00"].attrs["dataType"] = "int16"
    tva.write("b.h5", tva.read("a.h5"))
    assert_array_equal(tva.read("b.h5").values, VALUES.view(np.int16), strict=True)


def test_in_place_write_keeps_storage_and_updates_pyramid(h5py):
    with pytest.raises(ValueError, match="must keep its shape"):
        tva.write("a.h5", VALUES / 2, like="a.h5", keep_type=False, overwrite=True)
    tva.write("a.h5", result := VALUES + 100, like="a.h5", overwrite=True)
    with h5py.File("a.h5") as file:
        assert_array_equal(file[FINE][()], result.view(np.int16), strict=True)
        expected = result.reshape(4, 6, 2, 7, 2).mean((2, 4)).round()
        assert_array_equal(file[COARSE][()].view(np.uint16), expected)
