"""Imaris files."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.image_files import get_voxel_microns
from tests.support.requirements import require_module
from tvarray.io.dispatch import open_image

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

VALUES = np.arange(11 * 2 * 3 * 6 * 7, dtype=np.uint16).reshape(11, 2, 3, 6, 7)


def write_section(file, name, **fields):
    group = file.require_group(name)
    for key, value in fields.items():
        group.attrs[key] = np.frombuffer(str(value).encode(), "S1")


def write_imaris(values):
    """Write TCZYX `values` to a.ims, in padded volumes with voxels of 2×0.5×0.25 µm."""
    depth, height, width = values.shape[2:]
    with require_module("h5py").File("a.ims", "w") as file:
        for time, channel in np.ndindex(values.shape[:2]):
            name = f"DataSet/ResolutionLevel 0/TimePoint {time}/Channel {channel}"
            write_section(file, name, ImageSizeX=width, ImageSizeY=height, ImageSizeZ=depth)
            volume = file[name].create_dataset("Data", (4, 8, 8), values.dtype, chunks=(4, 8, 8))
            volume[:depth, :height, :width] = values[time, channel]
            stamp = {f"TimePoint{time + 1}": f"2020-01-01 10:00:{1.5 * time:06.3f}"}
            write_section(file, "DataSetInfo/TimeInfo", **stamp)
            fields = {"Name": f"dye µ{channel}", "LSMEmissionWavelength": f"{500 + channel} nm"}
            write_section(file, f"DataSetInfo/Channel {channel}", Color="0 1 0.2", **fields)
        extents = {f"ExtMin{index}": -1 for index in range(3)}
        extents |= {"ExtMax0": width / 4 - 1, "ExtMax1": height / 2 - 1, "ExtMax2": depth * 2 - 1}
        write_section(file, "DataSetInfo/Image", Unit="um", NumericalAperture=1.2, **extents)
        file["Thumbnail/Data"] = np.zeros((8, 32), np.uint8)


def test_imaris_is_read_without_padding_and_with_calibration():
    write_imaris(VALUES)
    image_file = tva.read("a.ims")
    assert_array_equal(image_file.values, VALUES, strict=True)
    assert (image_file.axes, image_file.interval) == ("TCZYX", 1.5)
    assert_allclose(get_voxel_microns(image_file), (2, 0.5, 0.25))
    assert image_file.channels == ("dye µ0", "dye µ1")
    assert image_file.optics[1] == {"na": 1.2, "wavelength": 0.501}
    key = np.s_[9:, 1:, 1:, 2:5, 3:]
    assert_array_equal(open_image(Path("a.ims")).values[key], VALUES[key])


def test_imaris_omits_axes_of_length_one():
    write_imaris(VALUES[:1, :1, :1])
    image_file = tva.read("a.ims")
    assert_array_equal(image_file.values, VALUES[0, 0, 0], strict=True)
    assert (image_file.axes, image_file.spacing) == ("YX", (2, 1))


def test_imaris_rejects_missing_volume():
    write_imaris(VALUES[:2])
    with require_module("h5py").File("a.ims", "a") as file:
        del file["DataSet/ResolutionLevel 0/TimePoint 1/Channel 1"]
    with pytest.raises(ValueError, match=r"incomplete: .*TimePoint 1/Channel 1"):
        tva.read("a.ims")
