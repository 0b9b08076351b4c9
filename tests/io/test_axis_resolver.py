"""Axis letters and steps from the names, kinds and units of dimensions."""

import math

import numpy as np
import pytest

import tvarray as tva
from tests.support import requirements
from tvarray.io.axis_resolver import (
    Dimension,
    get_metres_per_unit,
    get_seconds_per_unit,
    measure_coordinate_step,
    resolve_dimensions,
    resolve_letters,
    resolve_names,
)

LETTERS_BY_NAMES = {
    "depth,height,width": "ZYX",
    "depth,inline,crossline": "ZYX",
    "batch,channel,h,w": "QCYX",
    "lat,lon,height": "YXQ",
    "x,y,z,t": "XYZT",
    "Time (s),DetectorY,x_pixel": "TYX",
    "time,lead_time,y,x": "TQYX",
    "scan_y,scan_x,detector_y,detector_x": "QQYX",
    "channel,time": "CX",
    "time,channel": "XC",
    "time,station": "XQ",
    "trial,channel,time": "QCX",
    "channel,sample": "CX",
    "channel,wavelength": "QX",
    "sample,y,x": "QYX",
    "time,position": "TX",
    "q,x": "QX",
    "rotation_angle,.,.": "QYX",
    "rotation_angle,slow,fast": "QYX",
    "rotation_angle,.": "YX",
    ".,.,energy": "YXQ",
    "member,z,x": "QZX",
    "dim_0,dim_1,dim_2": "ZYX",
    "h,k,l": "ZYX",
    "height,north,east": "ZYX",
    "x1,x2,x3": "ZYX",
    "x_1,x_2,x_3": "ZYX",
    "x_in,x_out": "YX",
    "a,b,d,e": "????",
    "batch,channel": "??",
}


@pytest.mark.parametrize(("names", "expected"), LETTERS_BY_NAMES.items())
def test_names_select_letters(names, expected):
    assert resolve_names(names.split(","), (8,) * len(expected)) == expected


@pytest.mark.parametrize(
    "names", ["depth,height,width", "channel,time", "rotation_angle,.,.", "time,station"]
)
def test_hdf5_and_zarr_use_resolver_and_keep_axes_on_copy(tmp_path, names):
    h5py, zarr = requirements.require_module("h5py"), requirements.require_module("zarr")
    expected, labels = LETTERS_BY_NAMES[names], names.split(",")
    values = np.ones((6, 7, 8)[: len(labels)], "float32")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = values
        file["data"].attrs["axes"] = labels
    zarr.create_array(tmp_path / "a.zarr", data=values, dimension_names=labels)
    for source in ("a.h5", "a.zarr"):
        image = tva.read(tmp_path / source)
        assert image.axes == expected
        for suffix in (".h5", ".zarr")[: 2 if "Y" not in expected else 1]:
            output_path = tmp_path / f"from_{source[2:]}{suffix}"
            tva.write(output_path, values, like=image)
            assert tva.read(output_path).axes == expected


def test_kind_precedes_name_and_name_precedes_unit():
    dimensions = [
        Dimension("z", "time"),
        Dimension("wavelength", unit="nm"),
        Dimension("delay", unit="ms"),
        Dimension("u", "space"),
        Dimension("v", "space"),
    ]
    assert resolve_letters(dimensions, (8,) * 5) == "TCQYX"
    assert resolve_letters(dimensions[1:], (8,) * 4) == "CTYX"


@pytest.mark.parametrize(
    ("units", "voxel", "metric"),
    [
        (("um", "nm", "Nanometres"), {"Z": 2e-6, "Y": 3e-9, "X": 4e-9}, True),
        ((None, "mm", "mm"), {"Y": 3e-3, "X": 4e-3}, True),
        ((None, "", None), {"Z": 2, "Y": 3, "X": 4}, False),
        (("eV", "deg", "deg"), {}, False),
    ],
)
def test_steps_are_converted_for_each_axis(units, voxel, metric):
    dimensions = list(map(Dimension, "zyx", [None] * 3, units, (2, -3, 4)))
    fields = resolve_dimensions(dimensions, (8, 8, 8))
    assert (fields["voxel"], fields["metric"]) == (pytest.approx(voxel), metric)


def test_unit_names_ignore_case_and_symbols_do_not():
    units = ["Angstrom", "\N{ANGSTROM SIGN}", "Mm", "ms", "1/nm"]
    assert [get_metres_per_unit(unit) for unit in units] == [1e-10, 1e-10, 0, 0, 0]
    assert get_seconds_per_unit("hours since 2000-01-01") == 3600


@pytest.mark.parametrize("coordinates", [[0, 1, 3], [1], [0, np.inf], ["a", "b"]])
def test_irregular_coordinates_have_no_step(coordinates):
    assert math.isnan(measure_coordinate_step(np.array(coordinates)))
