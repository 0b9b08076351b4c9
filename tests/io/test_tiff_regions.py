"""Partial reads of TIFF files."""

import numpy as np
import tifffile
from numpy.testing import assert_array_equal

from tests.support import requirements
from tvarray.io.dispatch import open_image


def test_region_of_compressed_pyramid_is_read(rng, tmp_path):
    requirements.require_module("zarr")
    pixels = rng.integers(0, 255, (100, 90, 3), np.uint8)
    with tifffile.TiffWriter(tmp_path / "in.tif") as tiff:
        tiff.write(pixels, tile=(32, 32), compression="lzw", subifds=1)
        tiff.write(pixels[::2, ::2], tile=(32, 32), compression="lzw", subfiletype=1)
    key = np.s_[5:70, 33:40, :]
    assert_array_equal(open_image(tmp_path / "in.tif", None).values[key], pixels[key])
