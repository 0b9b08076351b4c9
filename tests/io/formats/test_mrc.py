"""MRC, verified with mrcfile."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support.image_files import VOLUME, read_and_verify
from tests.support.requirements import require_module

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def test_mrc_preserves_header_and_axis_order():
    mrcfile = require_module("mrcfile")
    with mrcfile.new("a.map", VOLUME.astype(np.int16)) as file:
        file.voxel_size, file.header.origin = (1, 2, 3), (4, 5, 6)
        file.header.mapc, file.header.mapr, file.header.maps = 3, 1, 2
        file.set_extended_header(np.full(80, b"x", "V1"))
        file.header.exttyp = b"CCP4"
    image_file = read_and_verify("a.map", None, VOLUME.astype(np.int16))
    assert (image_file.axes, image_file.spacing) == ("YXZ", pytest.approx((2, 1, 3)))
    tva.write("b.mrc", VOLUME / np.float32(7), like=image_file, keep_type=False, history={"a": 1})
    assert mrcfile.validate("b.mrc", io.StringIO())
    with mrcfile.open("b.mrc") as file:
        assert_array_equal(file.data, VOLUME / np.float32(7))
        assert (file.header.origin.item(), file.header.mapc) == ((4, 5, 6), 3)
        assert file.extended_header.tobytes() == b"x" * 80
        assert file.get_labels()[-1].startswith("software: tvarray")


def test_mrc_reads_gzipped_map():
    require_module("mrcfile").new("a.map.gz", VOLUME, compression="gzip").close()
    read_and_verify("a.map.gz", None, VOLUME)


def test_mrc_reads_imod_bytes_as_unsigned():
    require_module("mrcfile").write("a.mrc", np.full((2, 3, 4), -56, np.int8))
    with Path("a.mrc").open("r+b") as stream:
        stream.seek(152)
        stream.write(struct.pack("<ii", 1146047817, 0))
    assert_array_equal(tva.read("a.mrc"), 200)


def test_mrc_reports_dropped_float64_precision():
    assert "float64" in tva.write("a.mrc", VOLUME / 7).dropped[0]


def write_mrc(name, values, **fields):
    with require_module("mrcfile").new(name, values) as file:
        file.voxel_size = 2
        if "exttyp" in fields:
            file.set_extended_header(np.zeros(160, "V1"))
        for key, value in fields.items():
            file.header[key] = value


@pytest.mark.parametrize(
    ("minimum", "maximum", "expected"), [(0, 200, 200), (-56, 100, -56), (0, -1, -56)]
)
def test_mrc_infers_sign_of_bytes_from_header_range(minimum, maximum, expected):
    write_mrc("a.mrc", np.full((2, 3, 4), -56, np.int8), dmin=minimum, dmax=maximum)
    assert_array_equal(tva.read("a.mrc"), expected)
    tva.write("b.mrc", tva.read("a.mrc"))
    assert_array_equal(require_module("mrcfile").read("b.mrc"), expected)


@pytest.mark.parametrize(
    ("name", "fields", "expected_axes"),
    [
        ("a.mrcs", {"ispg": 1}, "QYX"),
        ("a.MRCS", {"ispg": 0}, "QYX"),
        ("a.mrc", {"ispg": 0}, "ZYX"),
        ("a.ccp4", {"ispg": 1}, "ZYX"),
        ("a.rec", {"ispg": 0, "exttyp": b"SERI"}, "ZYX"),
        ("a.mrc", {"ispg": 0, "mz": 1}, "TYX"),
        ("a.mrc", {"ispg": 0, "exttyp": b"SERI"}, "TYX"),
        ("a.mrc", {"ispg": 0, "label": b"SerialEM: frames"}, "TYX"),
        ("a.st", {"ispg": 0}, "TYX"),
    ],
)
def test_mrc_distinguishes_volumes_from_image_stacks(name, fields, expected_axes):
    write_mrc(name, VOLUME, **fields)
    image_file = read_and_verify(name, None, VOLUME)
    assert image_file.axes == expected_axes
    assert image_file.voxel == pytest.approx(
        dict.fromkeys(image_file.spatial_axes, 2e-10), abs=1e-16
    )
    for target in ("b.mrc", "b.map", "b.st"):  # The header, not the name, must declare the axes.
        tva.write(target, image_file)
        assert tva.read(target).voxel == pytest.approx(image_file.voxel, abs=1e-16)
        assert tva.read(target).spatial_axes == image_file.spatial_axes


def test_mrc_reports_volume_written_as_particle_stack():
    assert tva.write("a.mrcs", VOLUME).dropped == ("the section axis label",)


def test_mrc_statistics_exclude_nan():
    tva.write("a.mrc", np.float32([[1, np.nan], [3, 5]]))
    with require_module("mrcfile").open("a.mrc") as file:
        assert (file.header.dmin, file.header.dmean, file.header.dmax) == (1, 3, 5)
