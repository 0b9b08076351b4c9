"""Declared missing pixels, from `read` through `denoise` to `write`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support import requirements
from tvarray.io.output_dtype import measure_rounding_loss
from tvarray.storage import lazy_operations as lazy
from tvarray.storage.lazy_array import LazyArray

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize("keep_type", [None, True, False])
@pytest.mark.parametrize(("dtype", "fill_value"), [("int16", 900), ("float32", -3.4e38)])
def test_round_trip_keeps_declared_fill_value(dtype, fill_value, keep_type, rng):
    h5py = requirements.require_module("h5py")
    values = rng.normal(1000, 10, (48, 48)).astype(dtype)
    values[:9, :9] = values[30, 30] = fill_value
    is_missing = values == values[0, 0]
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("v", data=values).attrs["_FillValue"] = values[0, 0]
    image = tva.read("in.h5")
    result = tva.denoise(image.data, sigma=10, model="tv")
    assert_array_equal(np.asarray(tva.denoise(image, sigma=10, model="tv")), np.asarray(result))
    tva.write("out.h5", result, like=image, keep_type=keep_type)
    with h5py.File("out.h5") as file:
        written = file["v"][:]
        assert_array_equal(written == file["v"].attrs["_FillValue"], is_missing)
    assert_array_equal(written[is_missing], values[is_missing])
    assert abs(written[~is_missing] - 1000.0).max() < 15


@pytest.mark.parametrize("scale", [(1.0, 0.0), (0.5, -100.0), (1e-4, 1e4)])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "f2", "f4", "f8"])
def test_valid_values_never_become_fill_values(dtype, scale, rng):
    limits = np.iinfo(dtype) if dtype[0] in "iu" else np.finfo(dtype)
    for nodata in ((0,), (limits.min,), (limits.max,), (7, 8, 9)):
        values = np.full((6, 8), 50, dtype)
        is_missing = rng.random(values.shape) < 0.3
        values[is_missing] = nodata[0]
        stored = tva.Picture(values, "YX", scale=scale, nodata=nodata)
        result = (float(nodata[0]) + rng.choice([-0.3, 0, 0.3], values.shape)) * scale[0] + scale[1]
        result[is_missing] = np.nan
        for template in (stored, stored.to_float(np.float32)):
            with np.errstate(over="ignore"):
                written = template.with_data(result)
            assert_array_equal(np.ma.getmaskarray(written.data), is_missing)
            assert np.isfinite(written.values).all()


def test_collision_moves_to_nearest_valid_value():
    image = tva.Picture(np.ones((1, 4), "u1"), "YX", nodata=(0, 100, 255))
    assert image.with_data(np.array([[-3, 99.8, 100.2, 300]])).values.tolist() == [
        [1, 99, 101, 254]
    ]


def test_lazy_and_loaded_images_have_the_same_missing_pixels(rng):
    values, mask = rng.integers(0, 9, (5, 6, 4), "u1"), rng.random((6, 1)) < 0.5
    loaded = replace(tva.Picture.from_raster(values), nodata=(3,), mask=mask)
    unloaded = replace(loaded, values=LazyArray(values.shape, values.dtype, values.__getitem__))
    expected = np.where(mask | (values == 3), np.nan, values)[..., :3]
    assert_array_equal(loaded.data.mask, np.isnan(expected))
    for image in (loaded, unloaded):
        assert_array_equal(lazy.load_array(image.data_with_nan), expected)
        transposed = image.reorder_axes("SXY").data_with_nan
        assert_array_equal(lazy.load_array(transposed), expected.T)
    assert_array_equal(np.asarray(loaded), values)


def test_inpainted_pixels_are_written_as_valid():
    image = tva.Picture(np.array([[5, 0, 5], [5, 0, 5]], "u1"), "YX", nodata=(0,))
    result = np.array([[5.0, 5, 5], [5, 0, 5]])
    assert_array_equal(tva.write("a.npy", result, like=image).values, result)


def test_format_without_fill_values_reports_them_as_dropped():
    masked = np.ma.masked_equal(np.eye(4, dtype="u1"), 1)
    assert "the declaration of the fill value" in tva.write("a.npy", masked).dropped


def test_rounding_loss_does_not_depend_on_missing_pixels(rng):
    clean = 1000 + 50 * np.sin(np.arange(128) / 3) * np.cos(np.arange(128) / 5)[:, None]
    image = tva.Picture(rng.normal(clean, 5).round().astype("i2"), "YX")
    masked = np.where((np.arange(128) < 90) | (rng.random(clean.shape) < 0.02), np.nan, clean)
    full, partial = (measure_rounding_loss(image, a, a.round()).decibels for a in (clean, masked))
    assert partial == pytest.approx(full, rel=0.3)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_non_finite_result_replaces_nothing(dtype, value):
    image = tva.write("a.tif", np.ones((4, 5), dtype))
    before, result = Path("a.tif").read_bytes(), np.ones((4, 5))
    result[2, 3] = value
    with pytest.raises(ValueError, match=r"at index \(2, 3\), where the input is finite"):
        tva.write("a.tif", result, like=image, overwrite=True)
    assert Path("a.tif").read_bytes() == before


def test_overflow_in_a_narrower_format_is_rejected():
    requirements.require_module("mrcfile")
    with pytest.raises(ValueError, match="cannot represent 1e\\+300"):
        tva.write("a.mrc", np.full((4, 5), 1e300))


@pytest.mark.parametrize("shape", [(20, 20, 3), (2, 3, 20, 20)])
def test_npy_accepts_integer_image_with_unnamed_axes(shape, rng):
    np.save("a.npy", counts := rng.poisson(0.2, shape).astype("u2"))
    tva.write("b.npy", result := np.full(counts.shape, 0.2, "f4"), like=tva.read("a.npy"))
    assert_array_equal(np.load("b.npy"), result)
