"""Pixel values and metadata through the command line, on files written by other libraries."""

import struct
import zlib

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms

import tvarray as tva
from tests.support.cli import run_cli, write_grey_png
from tests.support.samples import (
    load_astronaut,
    load_camera,
)

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
STACK_OPTIONS = {
    "imagej": {
        "imagej": True,
        "resolution": (2, 2),
        "metadata": {"spacing": 1.5, "unit": "um", "finterval": 7},
    },
    "ome": {
        "ome": True,
        "metadata": {
            "PhysicalSizeX": 0.5,
            "PhysicalSizeY": 0.5,
            "PhysicalSizeZ": 1500,
            "PhysicalSizeZUnit": "nm",
        }
        | {"Channel": {"Name": ["<GFP> & µ", "b", "c"]}},
    },
}


@pytest.mark.parametrize("samples", [(), (2,), (3,), (4,)])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_png_keeps_bit_depth_and_alpha(rng, samples, dtype):
    pixels = rng.integers(0, np.iinfo(dtype).max, (12, 9, *samples), dtype)
    imagecodecs.imwrite("in.png", pixels)
    run_cli("denoise in.png same.png --weight 0")
    assert_array_equal(imagecodecs.imread("same.png"), pixels, strict=True)
    run_cli("denoise in.png out.png --weight 20")
    changed = (imagecodecs.imread("out.png") != pixels).any(axis=(0, 1))
    assert (
        np.ravel(changed).tolist()
        == {(): [1], (2,): [1, 0], (3,): [1] * 3, (4,): [1, 1, 1, 0]}[samples]
    )


@pytest.mark.parametrize("target", ["png", "jpg", "tif"])
@pytest.mark.parametrize("source", ["png", "jpg", "tif"])
def test_output_keeps_orientation_profile_and_dpi(source, target):
    exif = Image.Exif()
    exif[274] = 6
    image = Image.fromarray(load_astronaut().astype(np.uint8)[:40])
    image.save(f"in.{source}", exif=exif, icc_profile=PROFILE, dpi=(300, 150))
    assert "spacing 2:1" in run_cli(f"denoise in.{source} out.{target} --weight 2")
    with Image.open(f"out.{target}") as result:
        assert (result.getexif()[274], result.info["icc_profile"]) == (6, PROFILE)
        assert_allclose(np.float64(result.info["dpi"]), (300, 150), rtol=1e-3)


def test_unchanged_jpeg_is_not_reencoded(tmp_path):
    Image.fromarray(load_camera().astype(np.uint8)).save("in.jpg", quality=50)
    run_cli("denoise in.jpg out.jpg --weight 0")
    assert (tmp_path / "out.jpg").read_bytes() == (tmp_path / "in.jpg").read_bytes()


def test_palette_is_expanded_to_rgb():
    image = Image.fromarray(load_astronaut(20).astype(np.uint8)).quantize(16)
    for name in ("in.png", "in.tif"):
        image.save(name)
        run_cli(f"denoise {name} out.npy --weight 0 --overwrite")
        assert_array_equal(np.load("out.npy"), image.convert("RGB"))


@pytest.mark.parametrize("as_float", [False, True])
@pytest.mark.parametrize("kind", STACK_OPTIONS)
def test_tiff_stack_keeps_axes_and_calibration(rng, kind, as_float):
    stack, options = rng.integers(100, 900, (2, 4, 3, 10, 11), np.uint16), STACK_OPTIONS[kind]
    metadata = options["metadata"] | {"axes": "TZCYX"}
    tifffile.imwrite(
        "in.tif", stack, byteorder=">", photometric="minisblack", **options | {"metadata": metadata}
    )
    assert "TZCYX 2×4×3×10×11 uint16, spacing 3:1:1" in run_cli(
        "denoise in.tif out.tif --weight 50 --device cpu" + " --float" * as_float
    )
    expected = tva.denoise_tv(stack, 50, axes=(1, 3, 4), spacing=(3, 1, 1))
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.series[0].kind, tiff.series[0].axes) == (kind, "TZCYX")
        assert_array_equal(
            tiff.asarray(), expected if as_float else expected.round().astype("u2"), strict=True
        )
        if kind == "ome":
            pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
            assert (pixels["PhysicalSizeZ"], pixels["Channel"][0]["Name"]) == (1500, "<GFP> & µ")
        else:
            assert options["metadata"].items() <= tiff.imagej_metadata.items()
            assert tiff.pages[0].resolution == (2, 2)


def test_three_grey_pages_are_not_read_as_rgb(rng):
    tifffile.imwrite(
        "in.tif", rng.random((3, 8, 9), np.float32), photometric="minisblack", metadata=None
    )
    assert "ZYX" in run_cli("denoise in.tif out.tif --weight 0")
    with tifffile.TiffFile("out.tif") as tiff:
        assert len(tiff.pages) == 3


def test_multi_series_tiff_requires_series_option():
    for side in (8, 9):
        tifffile.imwrite("in.tif", np.ones((side, side), "u1"), append=True)
    assert "contains 2 series. Choose one with --series" in run_cli("denoise in.tif out.tif", 1)
    run_cli("denoise in.tif out.tif --series 1")
    assert tifffile.imread("out.tif").shape == (9, 9)


def test_nifti_keeps_affine_and_scaling(rng):
    affine = np.array([[0, -2, 0, 5], [1, 0, 0, 6], [0, 0, 4, 7], [0, 0, 0, 1.0]])
    image = nibabel.Nifti1Image(rng.integers(0, 99, (6, 7, 8, 2), np.int16), affine)
    image.header.set_slope_inter(0.5, 10)
    nibabel.save(image, "in.nii.gz")
    expected = tva.denoise_tv(
        nibabel.load("in.nii.gz").get_fdata(), 3, axes=(0, 1, 2), spacing=(1, 2, 4)
    )
    for name, flag, dtype, error in [
        ("a.nii", "", "i2", 0.25),
        ("b.nii.gz", "--float", "f4", 1e-4),
    ]:
        run_cli(f"denoise in.nii.gz {name} --weight 3 {flag}")
        result = nibabel.load(name)
        assert result.get_data_dtype() == dtype
        assert_array_equal(result.affine, affine)
        assert_allclose(result.get_fdata(), expected, atol=error)


@pytest.mark.parametrize("name", ["a.NII", "a.Nii", "a.Nii.GZ"])
@pytest.mark.parametrize("length", [9, 2**15])
def test_nifti_accepts_mixed_case_extension_and_long_axis(rng, name, length):
    np.save("in.npy", values := rng.normal(size=(2, length)))
    run_cli(f"denoise in.npy {name} --weight 0")
    run_cli(f"denoise {name} out.npy --weight 0")
    assert_array_equal(np.load("out.npy"), values.T)


def test_imagej_rgb_converts_to_float():
    pixels = load_astronaut(20).astype(np.uint8)
    tifffile.imwrite("in.tif", pixels, imagej=True)
    run_cli("denoise in.tif out.tif --weight 0 --float")
    assert_array_equal(tifffile.imread("out.tif"), pixels.astype(np.float32), strict=True)


@pytest.mark.parametrize(("shape", "target"), [(9, "out.tif"), ((5, 6), "out.ome.tif")])
def test_unsupported_tiff_output_is_rejected_before_processing(shape, target):
    np.save("in.npy", np.ones(shape, np.int64))
    (line,) = run_cli(f"denoise in.npy {target}", 1).splitlines()
    assert "TIFF cannot hold this image" in line


@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.9])
@pytest.mark.parametrize(
    "name", ["a.png", "a.jpg", "a.npy", "a.nii", "a.nii.gz", "plain.tif", "imagej.tif", "ome.tif"]
)
def test_truncated_file_is_rejected(tmp_path, rng, name, fraction):
    pixels = rng.integers(0, 255, (6, 60, 60), np.uint8)
    if name.endswith("tif"):
        tifffile.imwrite(
            name,
            pixels,
            imagej="imagej" in name,
            ome="ome" in name,
            compression="zlib" if "plain" in name else None,
        )
    else:
        np.save("source.npy", pixels[0])
        run_cli(f"denoise source.npy {name} --weight 0")
    contents = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(contents[: int(fraction * len(contents))])
    (line,) = run_cli(f"denoise {name} out.npy --weight 0", 1).splitlines()
    assert f"{name} is truncated, damaged or not in the format" in line


def test_oversized_png_header_is_rejected(tmp_path):
    write_grey_png("in.png")
    png = (tmp_path / "in.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 2**30, 2**30) + png[24:29]
    (tmp_path / "in.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    assert "declares shape (1073741824, 1073741824)" in run_cli("denoise in.png out.png", 1)
