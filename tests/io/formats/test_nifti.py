"""NIfTI, verified with nibabel."""

import gzip
from pathlib import Path

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.image_files import VOLUME, get_voxel_microns, read_and_verify

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def test_nifti_ignores_undefined_unit_bits():
    image = nibabel.Nifti1Image(VOLUME, np.diag([1, 2, 3, 1]))
    image.header["xyzt_units"] = 130
    nibabel.save(image, "a.nii")
    assert_allclose(get_voxel_microns(tva.read("a.nii")), (3000, 2000, 1000))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_nifti_round_trips_rgb(rng, name):
    colours = rng.integers(0, 255, (4, 5, 6, 3), np.uint8)
    encoded = colours.view([(letter, "u1") for letter in "RGB"])[..., 0]
    nibabel.save(nibabel.Nifti1Image(encoded, np.eye(4)), name)
    image_file = read_and_verify(name, None, colours)
    assert (image_file.axes, image_file.colour) == ("XYZS", True)
    tva.write("b.nii", image_file)
    assert_array_equal(nibabel.load("b.nii").dataobj, encoded)


def test_nifti_preserves_big_endian_values_and_header_extension():
    image = nibabel.Nifti1Image(VOLUME, np.eye(4), nibabel.Nifti1Header(endianness=">"))
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"mine"))
    nibabel.save(image, "a.nii")
    tva.write("b.nii", VOLUME + 1.0, like="a.nii", history={})
    result = nibabel.load("b.nii")
    assert_array_equal(result.get_fdata(), VOLUME + 1)
    assert result.header.extensions[0].content == b"mine"


def test_nifti_rejects_invalid_gzip_checksum():
    nibabel.save(nibabel.Nifti1Image(VOLUME, np.eye(4)), "a.nii")
    encoded = bytearray(gzip.compress(Path("a.nii").read_bytes(), 0))
    encoded[-100] ^= 1
    Path("a.nii.gz").write_bytes(encoded)
    with pytest.raises(ValueError, match=r"damaged.*CRC"):
        tva.read("a.nii.gz")
