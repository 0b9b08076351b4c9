"""Volumes that are stored as one file for each slice."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support import vendor_files
from tests.support.cli import list_files, run_cli, write_grey_png
from tests.support.samples import add_noise, make_blobs

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

VOLUME = add_noise(100 + make_blobs((12, 20, 122)) / 3, 20).astype(np.uint8)


@pytest.fixture(autouse=True)
def slice_directory(temporary_working_directory):
    Path("in").mkdir()
    for index, plane in enumerate(VOLUME):
        tifffile.imwrite(f"in/z{index}.tif", plane, datetime=f"2020:01:01 00:00:{index:02}")


def test_stack_sorts_slices_in_natural_order():
    assert "--stack" in run_cli("denoise in vol.tif", 1)
    assert "ZYX 12×20×122" in run_cli("denoise in vol.tif --stack --weight 10 --float")
    assert_allclose(tifffile.imread("vol.tif"), tva.denoise_tv(VOLUME, 10), atol=1e-3)
    assert_array_equal(tva.read("in"), VOLUME)


@pytest.mark.parametrize("option", ["", "--memory 3MB"])
def test_stack_writes_slices_with_original_tags(option):
    output = run_cli(f"denoise in out --stack --weight 10 {option}")
    assert ("in chunks" in output) == bool(option)
    assert list_files("out") == list_files("in")
    assert abs(tva.read("out").values - tva.denoise_tv(VOLUME, 10)).max() < 1.5
    with tifffile.TiffFile("out/z11.tif") as tiff:
        assert tiff.pages[0].datetime.second == 11
    assert "exists" in run_cli("denoise in out --stack --weight 10", 1)
    Path("out/z3.tif").unlink()
    run_cli("denoise in out --stack --weight 10 --skip-existing")
    assert list_files("out") == list_files("in")
    assert "skipped" in run_cli("denoise in out --stack --weight 10 --skip-existing")


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="The smallest tile needs a limit of 929,280 bytes; the limit is 600,000.",
)
def test_narrow_stack_is_chunked_within_600_kb():
    volume = add_noise(100 + make_blobs((12, 20, 22)) / 3, 20).astype(np.uint8)
    for index, plane in enumerate(volume):
        tifffile.imwrite(f"in/z{index}.tif", plane)
    assert "in chunks" in run_cli("denoise in out --stack --weight 10 --memory 600kB")
    assert abs(tva.read("out").values - tva.denoise_tv(volume, 10)).max() < 1.5


def test_stack_rejects_mismatched_slice():
    write_grey_png("in/preview.png")
    assert "preview.png is YX 128×128" in run_cli("denoise in vol.tif --stack", 1)


def test_dicom_series_is_one_image():
    Path("study/ct").mkdir(parents=True)
    for index, plane in enumerate(VOLUME.astype(np.int16)):
        vendor_files.write_dicom(Path(f"study/ct/{index}"), plane, (0, 0, -index))
    assert "not kept: the DICOM tags" in run_cli("denoise study/ct ct.nii --weight 0")
    assert_array_equal(nibabel.load("ct.nii").dataobj, VOLUME[::-1].T)
    assert "spacing" in run_cli("info study/ct")
    run_cli("denoise study all --weight 0 --recursive")
    run_cli("denoise study/ct one --weight 0")
    assert list_files("all") == list_files("one") == ["ct.nii.gz"]
    run_cli("denoise study/ct slices --weight 0 --stack")
    assert_array_equal(tifffile.imread("slices/2.tif"), VOLUME[2])
