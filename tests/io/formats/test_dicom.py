"""DICOM series."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.cli import run_cli
from tests.support.image_files import VOLUME, get_voxel_microns, read_and_verify
from tests.support.requirements import require_module
from tests.support.vendor_files import write_dicom

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def write_series(depths, **tags):
    """Write slices whose file names and instance numbers are in reverse order of `depths`."""
    Path("ct").mkdir(exist_ok=True)
    for index, depth in enumerate(depths):
        name, slice_tags = Path("ct", f"{tags.get('SeriesNumber', 1)}IM{9 - index}"), dict(tags)
        slice_tags |= {key: value[index] for key, value in tags.items() if isinstance(value, list)}
        write_dicom(name, VOLUME[index], (1, 2, depth), InstanceNumber=9 - index, **slice_tags)


def test_dicom_sorts_slices_and_reads_calibration_and_orientation():
    write_series([3, 5, 7, 9, 11], RescaleSlope=1, RescaleIntercept=-1024)
    image_file = read_and_verify("ct", None, VOLUME)
    assert_array_equal(image_file, VOLUME - 1024.0)
    assert_allclose(get_voxel_microns(image_file), (2000, 250, 500))
    assert tva.write("a.nii", image_file).dropped == ("the DICOM tags",)
    result = nibabel.load("a.nii")
    assert_array_equal(result.get_fdata(), VOLUME.T - 1024.0)
    assert_allclose(result.affine @ (2, 4, 1, 1), (-2, -3, 5, 1))
    assert b"Secret" not in Path("a.nii").read_bytes()


def test_dicom_applies_per_slice_scale():
    write_series([0, 1, 2], RescaleSlope=[1, 2, 0.5], RescaleIntercept=0)
    assert_array_equal(tva.read("ct"), VOLUME[:3] * [[[1]], [[2]], [[0.5]]])


def test_dicom_reads_repeated_positions_as_time_and_separates_series():
    write_series([0, 1, 0, 1], SeriesNumber=1)
    write_series([0, 1, 4], SeriesNumber=2, SeriesInstanceUID="1.2.4")
    assert tva.read("ct", series=0).axes == "TZYX"
    assert_array_equal(tva.read("ct", series=0), [VOLUME[2:4], VOLUME[:2]])
    uneven = tva.read("ct", series=1)
    assert uneven.affine is None
    assert "unevenly" in uneven.dropped[0]


def test_dicom_splits_magnitude_and_phase():
    image_types = [["ORIGINAL", "PRIMARY", component] for component in "MPMP"]
    write_series([0, 0, 1, 1], ImageType=image_types, SeriesDescription="gre")
    with pytest.raises(
        ValueError, match="0 is gre ORIGINAL_PRIMARY_M, 1 is gre ORIGINAL_PRIMARY_P"
    ):
        tva.read("ct")
    assert read_and_verify("ct", 0, VOLUME[[0, 2]]).axes == "ZYX"
    assert read_and_verify("ct", 1, VOLUME[[1, 3]]).axes == "ZYX"


def test_dicom_splits_components_of_enhanced_file():
    pydicom = require_module("pydicom")

    def make_group(depth, component):
        group, position, frame_type = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
        position.ImagePositionPatient, frame_type.ComplexImageComponent = [0, 0, depth], component
        group.PlanePositionSequence, group.MRImageFrameTypeSequence = [position], [frame_type]
        return group

    groups = [make_group(z, component) for z in (1, 0) for component in ("MAGNITUDE", "PHASE")]
    write_dicom("a.dcm", VOLUME[:4], (0, 0, 0), PerFrameFunctionalGroupsSequence=groups)
    assert read_and_verify("a.dcm", "PHASE", VOLUME[[3, 1]]).axes == "ZYX"


def test_dicom_does_not_split_volume_by_image_type():
    write_series([0, 1], ImageType=[["ORIGINAL", "PRIMARY"], ["ORIGINAL", "PRIMARY", "ADD"]])
    assert tva.read("ct").axes == "ZYX"


def test_dicom_reads_echoes_as_batch_and_writes_4d_nifti():
    write_series([0, 1, 0, 1], EchoTime=[20, 20, 10, 10])
    image_file = tva.read("ct")
    assert (image_file.axes, image_file.time_axis) == ("QZYX", None)
    assert "the batch axis label" in tva.write("a.nii", image_file).dropped
    assert_array_equal(nibabel.load("a.nii").get_fdata(), image_file.values.T)


@pytest.mark.parametrize(
    ("tags", "expected_axes"),
    [
        ({"Modality": "DX"}, "QYX"),
        ({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.1"}, "QYX"),
        ({"ImagePositionPatient": None}, "QYX"),
        ({"ImagePositionPatient": [[x, 0, 0] for x in range(3)]}, "QYX"),
        ({"ImagePositionPatient": None, "SliceThickness": 2}, "ZYX"),
        ({"ImagePositionPatient": None, "TriggerTime": [0, 40, 80]}, "TYX"),
        ({"Modality": "MR"}, "TYX"),
    ],
)
def test_dicom_selects_axis_of_files_at_one_position(tags, expected_axes):
    write_series([0, 0, 0], **tags)
    assert tva.read("ct").axes == expected_axes


@pytest.mark.parametrize("offsets", [[0, 3, 6, 9, 12], [7, 10, 13, 16, 19]])
def test_dicom_reads_dose_grid_as_scaled_volume(offsets):
    write_dicom("a.dcm", VOLUME, (1, 2, 7), GridFrameOffsetVector=offsets, DoseGridScaling=0.25)
    image_file = read_and_verify("a.dcm", None, VOLUME)
    assert_array_equal(image_file, VOLUME / 4)
    assert_allclose(get_voxel_microns(image_file), (3000, 250, 500))
    assert_allclose(image_file.affine @ (0, 0, 4, 1), (-1, -2, 19, 1))


@pytest.mark.parametrize(
    ("vectors", "expected_axes"),
    [
        ({"FrameTime": 40}, "TYX"),
        ({"SliceVector": [1, 2, 3, 4], "DetectorVector": [1, 1, 1, 1]}, "ZYX"),
        ({"DetectorVector": [1, 2, 1, 2], "TimeSliceVector": [1, 1, 2, 2]}, "QYX"),
    ],
)
def test_dicom_follows_frame_increment_pointer(vectors, expected_axes):
    write_dicom("a.dcm", VOLUME[:4], (0, 0, 0), FrameIncrementPointer=list(vectors), **vectors)
    assert read_and_verify("a.dcm", None, VOLUME[:4]).axes == expected_axes


def test_dicom_does_not_concatenate_clips():
    write_dicom("a.dcm", VOLUME[:2], (0, 0, 0), FrameTime=40)
    write_dicom("b.dcm", VOLUME[2:], (0, 0, 0), FrameTime=40)
    assert read_and_verify(".", "b.dcm", VOLUME[2:]).axes == "TYX"


def test_dicom_skips_spectroscopy_file():
    pydicom = require_module("pydicom")
    write_series([0, 1, 2])
    spectrum = pydicom.Dataset()
    spectrum.SOPClassUID, spectrum.SOPInstanceUID = pydicom.uid.MRSpectroscopyStorage, "1.2"
    spectrum.Rows, spectrum.Columns, spectrum.SpectroscopyData = 1, 1, bytes(64)
    spectrum.save_as("ct/spectrum", implicit_vr=True, enforce_file_format=True)
    read_and_verify("ct", None, VOLUME[:3])


def write_padded_series(padding_value, range_limit=None, slopes=(1, 1), vr="SS"):
    """Write two slices whose first rows are -2000 and -1999."""
    pydicom, values = require_module("pydicom"), VOLUME[:2].astype(np.int16)
    values[:, 0], values[:, 1] = -2000, -1999
    for index, slope in enumerate(slopes):
        write_dicom(f"{index}.dcm", values[index], (0, 0, index), RescaleSlope=slope)
        dataset = pydicom.dcmread(f"{index}.dcm")
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        dataset.add_new("PixelPaddingValue", vr, padding_value)
        if range_limit is not None:
            dataset.add_new("PixelPaddingRangeLimit", vr, range_limit)
        dataset.save_as(f"{index}.dcm", enforce_file_format=True)
    return values


@pytest.mark.parametrize(("value", "vr"), [(-2000, "SS"), (2**16 - 2000, "US")])
def test_dicom_declares_padding_value(value, vr):
    values = write_padded_series(value, vr=vr)
    assert read_and_verify(".", None, values).nodata == (-2000,)


@pytest.mark.parametrize(("range_limit", "slopes"), [(-1990, (1, 1)), (None, (1, 2))])
def test_dicom_masks_padding_that_is_not_one_value(range_limit, slopes):
    values = write_padded_series(-2000, range_limit, slopes)
    assert_array_equal(tva.read(".").mask, values <= (range_limit or -2000))


@pytest.mark.parametrize("range_limit", [None, -1990])
def test_denoise_writes_dicom_padding_back_unchanged(range_limit):
    values = write_padded_series(-2000, range_limit)
    run_cli("denoise . out.nii --weight 500")
    result, is_padding = nibabel.load("out.nii").get_fdata().T, values <= (range_limit or -2000)
    assert_array_equal(result[is_padding], values[is_padding])
    assert result[~is_padding].std() < 0.9 * values[~is_padding].std()
