"""TIFF colour spaces, tags and ImageJ metadata."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import tvarray as tva
from tests.support.ome_files import OME_STACK
from tests.support.samples import load_astronaut

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "jpeg"])
def test_tiff_converts_ycbcr_to_rgb(compression):
    image = Image.fromarray(load_astronaut(32).astype(np.uint8)).convert("YCbCr")
    image.save("a.tif", compression=compression, **{"quality": 99} if compression == "jpeg" else {})
    tva.write("b.tif", tva.read("a.tif"))
    assert abs(np.asarray(Image.open("b.tif")) - load_astronaut(32)).mean() < 3


def test_tiff_rejects_cielab_and_bayer():
    tifffile.imwrite("lab.tif", np.zeros((8, 8, 3), np.uint8), photometric="cielab")
    tifffile.imwrite("raw.tif", OME_STACK[0, 0], photometric="cfa")
    for name, message in [("lab.tif", "CIELab"), ("raw.tif", "Bayer")]:
        with pytest.raises(ValueError, match=message):
            tva.read(name)


def test_tiff_expands_palette_with_8_bit_entries(rng):
    table, indices = rng.integers(0, 256, (3, 256), np.uint16), OME_STACK[0, 0].astype(np.uint8)
    tifffile.imwrite("a.tif", indices, colormap=table)
    assert_array_equal(tva.read("a.tif"), table.T[indices])


def test_png_output_undoes_inversion_and_premultiplied_alpha():
    tifffile.imwrite("a.tif", OME_STACK[0, 0], photometric="miniswhite")
    tva.write("a.png", tva.read("a.tif"))
    assert_array_equal(imagecodecs.imread("a.png"), 65535 - OME_STACK[0, 0])
    pixels = np.full((4, 4, 4), (20, 40, 10, 51), np.uint8)
    tifffile.imwrite("b.tif", pixels, extrasamples=["assocalpha"])
    tva.write("b.png", tva.read("b.tif"))
    assert_array_equal(imagecodecs.imread("b.png")[0, 0], (100, 200, 50, 51))


def test_tiff_applies_imagej_calibration():
    keys = {"cf": 0, "c0": -32768, "c1": 1, "unit": "um", "yunit": "nm", "min": 32768}
    tifffile.imwrite("a.tif", OME_STACK[0, 0], imagej=True, resolution=(1, 0.001), metadata=keys)
    image_file = tva.read("a.tif")
    assert image_file.spacing == pytest.approx((1, 1))
    assert_array_equal(image_file, OME_STACK[0, 0] - 32768.0)
    for keep_type, minimum in [(True, 32768), (False, 0)]:
        tva.write("b.tif", image_file.data, like=image_file, keep_type=keep_type, overwrite=True)
        assert_array_equal(tva.read("b.tif"), image_file)
        with tifffile.TiffFile("b.tif") as tiff:
            assert ("cf" in tiff.imagej_metadata) == keep_type
            assert tiff.imagej_metadata["min"] == minimum


@pytest.mark.parametrize("byteorder", "<>")
def test_tiff_tags_are_copied_or_reported_as_dropped(byteorder):
    tags = [
        (33550, "d", 3, (30.0, 30.0, 0.0)),
        (34735, "H", 4, (1, 1, 0, 0)),
        (700, "B", 6, b"<xmp/>"),
        (306, "s", 0, "2020:01:02 03:04:05"),
        (34682, "s", 0, "[Beam]\r\nHV=5000\r\n"),
        (286, "2I", 1, (3, 2)),
        (65100, "I", 1, 8),
    ]
    tifffile.imwrite("a.tif", OME_STACK[0, 0], extratags=tags, byteorder=byteorder)
    assert tva.write("b.tif", tva.read("a.tif")).dropped == ("the tags 65100",)
    with tifffile.TiffFile("a.tif") as old, tifffile.TiffFile("b.tif") as new:
        for code, *_ in tags[:-1]:
            assert new.pages[0].tags[code].value == old.pages[0].tags[code].value
    assert "ModelPixelScaleTag" in tva.write("b.png", tva.read("a.tif")).dropped[1]


def test_large_tiff_is_bigtiff_unless_imagej(monkeypatch):
    monkeypatch.setattr("tvarray.io.formats.tiff_writing.MAX_CLASSIC_BYTES", 100)
    for imagej in (False, True):
        options = {"compression": "zlib", "imagej": imagej, "photometric": "minisblack"}
        tifffile.imwrite("a.tif", OME_STACK[0], **options)
        tva.write("b.tif", tva.read("a.tif"), overwrite=True)
        with tifffile.TiffFile("b.tif") as tiff:
            assert tiff.is_bigtiff != imagej
            assert_array_equal(tiff.asarray(), OME_STACK[0])
