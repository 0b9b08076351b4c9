"""Fill values in Zarr, verified with xarray."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.cli import run_cli
from tests.support.requirements import require_module

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

VALUES = np.arange(1.0, 43.0).reshape(6, 7)
VALUES[:2, :3] = np.nan


def write_variable(zarr_format, **encoding):
    dataset = require_module("xarray").Dataset({"v": (("y", "x"), VALUES)})
    require_module("zarr")
    dataset.to_zarr("a.zarr", zarr_format=zarr_format, encoding={"v": encoding}, consolidated=False)
    return tva.read("a.zarr/v")


def read_variable(name):
    return (
        require_module("xarray").open_zarr("a.zarr", consolidated=False, chunks=None)[name].values
    )


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("key", ["_FillValue", "missing_value"])
@pytest.mark.parametrize(
    ("dtype", "fill_value", "output_dtype"),
    [("i2", -9999, "f4"), ("u1", 0, "f8"), ("f4", -9999, "i2"), ("f4", 9.97e36, "f8")],
)
def test_fill_value_is_reencoded_for_output_dtype(
    zarr_format, key, dtype, fill_value, output_dtype
):
    image_file = write_variable(zarr_format, dtype=dtype, **{key: fill_value})
    assert image_file.nodata == (np.array(fill_value, dtype).item(),)
    tva.write("a.zarr/w", replace(image_file, values=image_file.values.astype(output_dtype)))
    assert_array_equal(read_variable("w"), VALUES)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["i2", "f4", "c8"])
def test_nan_fill_value_is_kept_only_where_representable(zarr_format, dtype):
    image_file = write_variable(zarr_format)
    values = np.arange(42).reshape(6, 7).astype(dtype)
    tva.write("a.zarr/w", replace(image_file, values=values))
    assert_array_equal(read_variable("w"), values)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_new_fill_value_is_declared(zarr_format):
    tva.write("a.zarr/w", replace(write_variable(zarr_format), nodata=(42.0,)))
    assert_array_equal(read_variable("w"), np.where(VALUES == 42, np.nan, VALUES))


def test_storage_fill_value_is_not_nodata():
    zarr = require_module("zarr")
    zarr.create_array("a.zarr", data=np.eye(6), fill_value=0, zarr_format=2)
    assert tva.read("a.zarr").nodata == ()
    zarr.create_group("g.zarr", zarr_format=2)
    tva.write("g.zarr/image", np.eye(6))
    zarr.open("g.zarr/image/0").attrs["_ARRAY_DIMENSIONS"] = ["y", "x"]
    assert tva.read("g.zarr/image").nodata == tva.read("g.zarr/image/0").nodata == ()


def test_fill_values_survive_conversion():
    image_file = write_variable(3, dtype="f4", _FillValue=-3.4e38)
    tva.write("b.h5", image_file)
    tva.write("c.zarr", tva.read("b.h5"))
    assert tva.read("c.zarr").nodata == image_file.nodata


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_denoise_writes_fill_values_back_as_float(zarr_format):
    write_variable(zarr_format, dtype="i2", _FillValue=-9999)
    run_cli("denoise a.zarr/v a.zarr/w --sigma 0.1 --float")
    assert_allclose(read_variable("w"), VALUES, atol=0.5)
