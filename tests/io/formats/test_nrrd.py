"""NRRD, verified with pynrrd and SimpleITK."""

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.image_files import VOLUME, read_and_verify
from tests.support.requirements import require_module
from tests.support.vendor_files import write_dicom

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def test_nrrd_orientation_round_trips_through_nifti(rng):
    nrrd = require_module("nrrd")
    values, directions = rng.normal(size=(2, 4, 5, 6)), [[0, 2, 0], [1, 0, 0], [0, 0, 3]]
    header = {"space": "left-posterior-superior", "space origin": [7, 8, 9], "key": "value"}
    header |= {
        "kinds": ["list", *["domain"] * 3],
        "space directions": np.vstack([[np.nan] * 3, directions]),
    }
    nrrd.write("a.nrrd", values, header)
    image_file = read_and_verify("a.nrrd", None, values)
    assert (image_file.axes, image_file.spacing) == ("CXYZ", (2, 1, 3))
    tva.write("same.nrrd", values + 1, like=image_file)
    assert nrrd.read_header("same.nrrd")["key"] == "value"
    tva.write("b.nii", image_file)
    expected = [[0, -1, 0, -7], [-2, 0, 0, -8], [0, 0, 3, 9], [0, 0, 0, 1]]
    assert_allclose(nibabel.load("b.nii").affine, expected)
    tva.write("c.nrrd", tva.read("b.nii"))
    assert_allclose(nrrd.read_header("c.nrrd")["space directions"][:3], directions)


def test_nrrd_reads_detached_header():
    require_module("nrrd").write("a.nhdr", VOLUME)
    tva.write("b.nrrd", read_and_verify("a.nhdr", None, VOLUME))
    read_and_verify("b.nrrd", None, VOLUME)
    assert [path.name for path in tva.read("a.nhdr").linked_paths] == ["a.raw.gz"]


@pytest.mark.parametrize(
    "header",
    [
        {"spacings": [0.5, 250, 0.002], "units": ["um", "nm", "mm"]},
        {
            "space": "RAS",
            "space directions": np.diag([0.5, 250, 0.002]),
            "space units": ["um", "nm", "mm"],
        },
    ],
)
def test_nrrd_converts_unit_of_each_axis(header):
    require_module("nrrd").write("a.nrrd", VOLUME, header)
    image_file = tva.read("a.nrrd")
    assert_allclose([image_file.voxel[axis] for axis in "XYZ"], [0.5e-6, 0.25e-6, 2e-6])
    if "space" in header:
        assert_allclose(image_file.affine, np.diag([0.5e-3, 0.25e-3, 2e-3, 1]))


def test_nrrd_omits_unitless_step_if_other_axes_have_units():
    require_module("nrrd").write(
        "a.nrrd", VOLUME, {"spacings": [2, 2, 1], "units": ["um", "um", ""]}
    )
    assert set(tva.read("a.nrrd").voxel) == {"X", "Y"}


def test_nrrd_axis_with_time_unit_is_time():
    header = {"spacings": [2, 2, 40], "units": ["um", "um", "ms"]}
    require_module("nrrd").write("a.nrrd", VOLUME, header)
    tva.write("a.tif", tva.read("a.nrrd"))
    tva.write("b.nrrd", tva.read("a.tif"))
    assert (tva.read("b.nrrd").axes, tva.read("b.nrrd").interval) == ("XYT", pytest.approx(0.04))


def assert_same_itk_image(actual_path, expected_path):
    actual, expected = map(require_module("SimpleITK").ReadImage, (actual_path, expected_path))
    for getter in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        assert_allclose(getattr(actual, getter)(), getattr(expected, getter)(), atol=1e-6)
    assert_array_equal(*map(require_module("SimpleITK").GetArrayFromImage, (actual, expected)))


def test_nrrd_from_dicom_slice_opens_in_itk():
    write_dicom("a.dcm", VOLUME[0], (1, 2, 3))
    tva.write("a.nrrd", tva.read("a.dcm"))
    assert_same_itk_image("a.nrrd", "a.dcm")


def test_nrrd_from_4d_nifti_opens_in_itk(rng):
    affine = [[0, -1, 0, -7], [2, 0, 0, -8], [0, 0, 3, 9], [0, 0, 0, 1]]
    image = nibabel.Nifti1Image(rng.normal(size=(4, 5, 6, 7)), np.array(affine))
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = 2.5
    nibabel.save(image, "a.nii")
    tva.write("a.nrrd", tva.read("a.nii"))
    assert_same_itk_image("a.nrrd", "a.nii")
    image_file = tva.read("a.nrrd")
    assert (image_file.axes, image_file.interval) == ("XYZT", 2.5)
    assert_allclose(image_file.affine, affine)
