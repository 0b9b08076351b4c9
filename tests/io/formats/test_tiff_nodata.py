"""The GDAL_NODATA tag."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import tvarray as tva

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def write_with_nodata(values, text, **options):
    tifffile.imwrite("a.tif", values, extratags=[(42113, "s", 0, text, True)], **options)


@pytest.mark.parametrize("output", ["b.tif", "b.ome.tif"])
@pytest.mark.parametrize(
    ("dtype", "text"), [("float32", "-3.4e+38"), ("int16", "-32768"), ("uint8", "0")]
)
def test_nodata_is_masked_and_written_back(dtype, text, output):
    values = np.ones((8, 9), dtype)
    values[:2] = float(text)
    write_with_nodata(values, text)
    image = tva.read("a.tif")
    assert_array_equal(image.data.mask, values != 1)
    assert tva.write(output, image).dropped == ()
    with tifffile.TiffFile(output) as tiff:
        assert tiff.pages[0].nodata == values[0, 0]
        assert_array_equal(tiff.asarray(), values)


@pytest.mark.parametrize(("dtype", "text"), [("uint64", str(2**64 - 1)), ("float32", "nan")])
def test_nodata_text_is_exact(dtype, text):
    write_with_nodata(np.ones((8, 9), dtype), text)
    tva.write("b.tif", tva.read("a.tif"))
    with tifffile.TiffFile("b.tif") as tiff:
        assert tiff.pages[0].tags[42113].value == text


def test_only_first_fill_value_is_declared():
    write_with_nodata(np.ones((8, 9), "uint8"), "7")
    written = tva.write("b.tif", replace(tva.read("a.tif"), nodata=(5, 7)))
    assert written.dropped == ("the declaration of the fill value 7",)
    assert tva.read("b.tif").nodata == (5,)


def test_palette_nodata_masks_by_index():
    indices = np.arange(72, dtype="uint8").reshape(8, 9)
    write_with_nodata(indices, "3", colormap=np.full((3, 256), 3, "uint16"))
    assert_array_equal(tva.read("a.tif").data.mask, np.dstack([indices == 3] * 3))
