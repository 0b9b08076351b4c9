"""A sample volume and assertions for the tests of file formats."""

from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import tvarray as tva
from tvarray.io.dispatch import open_image

VOLUME = np.random.default_rng(0).integers(0, 4000, (5, 12, 14), np.uint16)


def get_voxel_microns(image_file):
    assert image_file.metric
    return [image_file.voxel[axis] * 1e6 for axis in "ZYX"]


def read_and_verify(path, series, expected):
    """Assert that a full read and a lazy read of a region match `expected`. Return the image."""
    image_file = tva.read(path, series=series)
    assert_array_equal(image_file.values, expected, strict=True)
    region = tuple(slice(length // 3, length - length // 4) for length in expected.shape)
    assert_array_equal(open_image(Path(path), series).values[region], expected[region])
    return image_file
