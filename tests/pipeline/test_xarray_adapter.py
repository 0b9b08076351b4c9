"""The public functions on xarray's DataArray."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, make_blobs

SERIES = add_noise(make_blobs((6, 32, 40)), 10)


@pytest.fixture
def xr():
    return requirements.require_module("xarray")


@pytest.fixture
def data_array(xr):
    coords = {"time": np.arange(6) * 2.5, "lon": np.arange(40) / 10, "site": "north"}
    return xr.DataArray(SERIES, coords, ("time", "lat", "lon"), "heat", {"units": "K"})


@pytest.mark.parametrize(
    ("function", "axis_arguments"),
    [
        (tva.denoise, {"time_axis": 0}),
        (lambda x, **axis_arguments: tva.denoise_tv(x, 10, **axis_arguments), {"axes": (1, 2)}),
        (lambda x, **axis_arguments: tva.solve_tv(x, 10, **axis_arguments).image, {"axes": (1, 2)}),
        (
            lambda x, **axis_arguments: tva.deconvolve(
                x, np.ones((3, 3)), weight=3, **axis_arguments
            ),
            {"time_axis": 0},
        ),
        (
            lambda x, **axis_arguments: tva.inpaint(x, x > 205, model="tv", **axis_arguments),
            {"axes": (1, 2)},
        ),
        (lambda x, **axis_arguments: tva.assess(x, x / 2, **axis_arguments).lost, {"time_axis": 0}),
    ],
)
def test_labels_are_kept_and_dimension_names_select_axes(xr, data_array, function, axis_arguments):
    xr.testing.assert_identical(
        function(data_array), data_array.copy(data=function(SERIES, **axis_arguments))
    )


def test_sigma_of_small_series_is_estimated(data_array):
    assert tva.estimate_noise(data_array, time_axis="time").sigma == pytest.approx(10, rel=0.1)


def test_axes_spacing_and_maps_are_matched_by_name(xr, data_array):
    weight = xr.DataArray(np.linspace(1, 20, 40), dims="lon")
    result = tva.denoise_tv(data_array, weight, axes=("lon", "time"), spacing={"time": 3, "lon": 1})
    expected = tva.denoise_tv(SERIES, weight.values[None, None], axes=(2, 0), spacing=(1, 3))
    assert_array_equal(result, expected)
    noise = tva.estimate_noise(data_array, time_axis="time")
    assert noise.sigma == tva.estimate_noise(SERIES, time_axis=0).sigma
    with pytest.raises(ValueError, match="one of the dimensions"):
        tva.denoise(data_array, time_axis="t")
    with pytest.raises(ValueError, match="align"):
        tva.denoise_tv(data_array, weight.assign_coords(lon=np.arange(40)))


def test_unnamed_dimensions_are_spatial(xr):
    assert_array_equal(tva.denoise_tv(xr.DataArray(SERIES), 10), tva.denoise_tv(SERIES, 10))


def test_chunked_result_is_lazy_and_drops_encoding(data_array):
    def raise_if_computed(chunk):
        raise AssertionError("The lazy array was computed.")

    data_array.encoding["dtype"] = "uint8"
    lazy = data_array.chunk(time=2)
    result = tva.denoise_tv(
        lazy.copy(data=lazy.data.map_blocks(raise_if_computed, meta=SERIES)), 10
    )
    assert (result.chunks, result.encoding) == (lazy.chunks, {})
    assert_array_equal(tva.denoise_tv(lazy, 10), tva.denoise_tv(data_array, 10))


def test_depth_height_and_width_are_spatial(xr):
    volume = xr.DataArray(SERIES, dims=("depth", "height", "width"))
    assert_array_equal(tva.denoise_tv(volume, 10), tva.denoise_tv(SERIES, 10))


def test_each_channel_of_time_series_is_one_signal(xr):
    signals = xr.DataArray(SERIES[0], dims=("channel", "time"))
    assert_array_equal(tva.denoise_tv(signals, 10), tva.denoise_tv(SERIES[0], 10, axes=1))
    expected = tva.denoise(SERIES[0], sigma=10, axes=1)
    assert_array_equal(tva.denoise(signals, sigma=10), expected)
    assert_array_equal(tva.denoise(signals, sigma=10, time_axis="time"), expected)


def test_dimensions_without_space_or_time_require_axes(xr):
    with pytest.raises(ValueError, match=r"\('batch', 'channel'\) is space or time"):
        tva.denoise_tv(xr.DataArray(SERIES[0], dims=("batch", "channel")), 10)


@pytest.mark.parametrize(
    ("z", "z_unit", "expected_spacing"),
    [
        (np.arange(6) * 0.4, "um", (4, 1, 1)),
        (np.arange(6) * 0.4, "", None),
        (np.arange(6) ** 2, "um", None),
    ],
)
def test_spacing_requires_even_coordinates_with_length_units(xr, z, z_unit, expected_spacing):
    coords = {
        "z": ("z", z, {"units": z_unit}),
        "y": ("y", np.arange(32, dtype="uint16")[::-1] * 100, {"units": "nm"}),
        "x": ("x", np.arange(40) * 100, {"units": "nm"}),
    }
    volume = xr.DataArray(SERIES, coords, ("z", "y", "x"))
    expected = tva.denoise_tv(SERIES, 10, spacing=expected_spacing)
    assert_allclose(tva.denoise_tv(volume, 10), expected, atol=1e-3)
    assert_array_equal(tva.denoise_tv(volume, 10, spacing=1), tva.denoise_tv(SERIES, 10))


def test_gradient_ignores_coordinates_so_that_divergence_is_its_adjoint(rng):
    xarray = requirements.require_module("xarray")
    steps = {"y": 4, "x": 1}
    coordinates = {dim: (dim, step * np.arange(6), {"units": "um"}) for dim, step in steps.items()}
    image = xarray.DataArray(rng.random((6, 6)), coordinates, ("y", "x"))
    assert_array_equal(tva.gradient(image), tva.gradient(image.values))
