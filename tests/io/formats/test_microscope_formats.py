"""The read-only formats of microscope vendors: CZI, LIF and ND2."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.image_files import get_voxel_microns, read_and_verify
from tests.support.requirements import require_module
from tests.support.vendor_files import write_czi, write_lif, write_nd2

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize("zstd", [False, True])
def test_czi_reads_scenes_as_series(rng, zstd):
    czifile, scenes = require_module("czifile"), rng.integers(0, 4000, (2, 2, 3, 8, 9), np.uint16)
    indices = [(s, c, z) for s, c, z in np.ndindex(2, 2, 3)]
    tiles = [(scenes[s, c, z], {"S": s, "C": c, "Z": z, "X": 100 * s}) for s, c, z in indices]
    write_czi(Path("a.czi"), tiles, zstd)
    image_file = read_and_verify("a.czi", 1, scenes[1])
    assert (image_file.axes, image_file.channels) == ("CZYX", ("DAPI", "GFP"))
    assert_allclose(get_voxel_microns(image_file), (0.6, 0.2, 0.2))
    if not zstd:
        with czifile.CziFile("a.czi") as file:
            assert_array_equal(list(file.subblocks())[-1].data().squeeze(), scenes[1, 1, 2])


def test_czi_assembles_colour_mosaic_and_skips_pyramid(rng):
    require_module("czifile")
    left, right = rng.integers(0, 255, (2, 6, 8, 3), np.uint8)
    tiles = [(right, {"X": 2, "M": 1}), (left, {"X": -4, "M": 0}), (left, {"zoom": 2, "M": 2})]
    write_czi(Path("a.czi"), tiles)
    assert read_and_verify("a.czi", None, np.hstack([left[:, :6], right])).colour


def test_lif_reads_images_as_series(rng):
    liffile, image = require_module("liffile"), rng.integers(0, 4000, (3, 2, 8, 9), np.uint16)
    write_lif(Path("a.lif"), {"first": image + 1, "second": image})
    assert_array_equal(liffile.imread("a.lif", 1), image)
    image_file = read_and_verify("a.lif", "second", image)
    assert image_file.axes == "ZCYX"
    assert_allclose(get_voxel_microns(image_file), (0.6, 0.2, 0.2))


def test_nd2_reads_positions_as_series(rng):
    nd2, image = require_module("nd2"), rng.integers(0, 4000, (2, 3, 8, 10), np.uint16)
    write_nd2(Path("a.nd2"), image)
    assert_array_equal(nd2.imread("a.nd2"), image)
    image_file = read_and_verify("a.nd2", 1, image[1])
    assert image_file.axes == "ZYX"
    assert_allclose(get_voxel_microns(image_file), (0.6, 0.2, 0.2))
