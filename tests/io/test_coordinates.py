"""Steps from the coordinate arrays of HDF5 and Zarr files."""

import numpy as np
import pytest

import tvarray as tva
from tests.support.requirements import require_module

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

VALUES = np.zeros((3, 5, 8, 9), "float32")
COORDINATES = {
    "time": (250 * np.arange(3), "ms"),
    "z": (7 - 0.5 * np.arange(5), "um"),
    "y": (100.0 * np.arange(8), "nm"),
    "x": (100.0 * np.arange(9), "nm"),
}
EXPECTED_VOXEL = {"Z": 5e-7, "Y": 1e-7, "X": 1e-7}


def write_hdf5(coordinates, has_scales):
    with require_module("h5py").File("a.h5", "w") as file:
        dataset = file.create_dataset("entry/data", data=VALUES)
        for axis, (name, (values, unit)) in enumerate(coordinates.items()):
            scale = file.create_dataset(f"entry/{name}", data=values)
            scale.attrs["units"] = np.bytes_(unit)
            if has_scales:
                scale.make_scale()
                dataset.dims[axis].attach_scale(scale)
        if not has_scales:
            file["entry"].attrs["axes"] = list(coordinates)


@pytest.mark.parametrize("has_scales", [True, False], ids=["netcdf", "nexus"])
def test_hdf5_steps_are_read_and_kept_in_new_file(has_scales):
    write_hdf5(COORDINATES, has_scales)
    image = tva.read("a.h5")
    assert (image.axes, image.interval) == ("TZYX", 0.25)
    assert image.voxel == pytest.approx(EXPECTED_VOXEL)
    tva.write("b.h5", image)
    assert tva.read("b.h5").voxel == pytest.approx(EXPECTED_VOXEL)


@pytest.mark.parametrize(
    "z", [(np.arange(5) ** 2, "um"), (np.arange(5), "hPa"), (np.arange(20), "um")]
)
def test_uneven_or_unrelated_coordinate_gives_no_step(z):
    write_hdf5(COORDINATES | {"z": z}, has_scales=False)
    assert tva.read("a.h5").voxel == pytest.approx({"Y": 1e-7, "X": 1e-7})


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_steps_are_read_from_xarray_coordinates(zarr_format):
    require_module("zarr")
    coordinates = {name: (name, v, {"units": unit}) for name, (v, unit) in COORDINATES.items()}
    dataset = require_module("xarray").Dataset({"v": (list(COORDINATES), VALUES)}, coordinates)
    dataset.to_zarr("a.zarr", zarr_format=zarr_format, consolidated=False)
    image = tva.read("a.zarr")
    assert (image.axes, image.interval) == ("TZYX", 0.25)
    assert image.voxel == pytest.approx(EXPECTED_VOXEL)
