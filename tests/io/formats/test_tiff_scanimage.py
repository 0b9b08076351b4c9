"""The axes that ScanImage headers declare."""

import numpy as np
import ome_types
import pytest
import tifffile
from numpy.testing import assert_array_equal

import tvarray as tva

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

TWO_CHANNELS = "SI.hChannels.channelSave = [1;3]\n"
STACK = TWO_CHANNELS + "SI.hStackManager.numSlices = 3\nSI.hStackManager.framesPerSlice = {}\n"
VERSION_3 = "state.acq.numberOfChannelsSave=2\rstate.acq.numberOfZSlices={}\r"


def write_scanimage(header, page_count):
    pages = np.arange(page_count * 72, dtype=np.int16).reshape(-1, 8, 9)
    is_recent = header.startswith("SI.")
    with tifffile.TiffWriter("a.tif", bigtiff=is_recent) as tiff:
        for page in pages:
            tiff.write(page, metadata=None, **{"software" if is_recent else "description": header})
    return pages


@pytest.mark.parametrize(
    ("header", "axes", "shape"),
    [
        (VERSION_3.format(1), "TC", (6, 2)),
        (VERSION_3.format(1), "C", (2,)),
        (VERSION_3.format(3) + "state.acq.numberOfFrames=4", "ZTC", (3, 4, 2)),
        ("scanimage.SI4.channelsSave = 2\nscanimage.SI4.stackNumSlices = 5", "Z", (5,)),
        (STACK.format("Inf") + "SI.hStackManager.enable = false", "TC", (6, 2)),
        (STACK.format(1), "TZC", (4, 3, 2)),
        (STACK.format(4), "TZQC", (2, 3, 4, 2)),
        (STACK.format(4), "ZTC", (2, 4, 2)),
        (STACK.format(4) + "SI.hScan2D.logAverageFactor = 4", "ZC", (3, 2)),
        (STACK.format(1), "QC", (7, 2)),
    ],
)
def test_declared_axes_are_read_and_written(header, axes, shape):
    pages = write_scanimage(header, np.prod(shape))
    image = tva.read("a.tif")
    assert image.axes == axes + "YX"
    assert_array_equal(image, pages.reshape(*shape, 8, 9))
    tva.write("b.tif", image)
    assert_array_equal(tva.read("b.tif").reorder_axes(image.axes), image)
    assert ome_types.from_tiff("b.tif").images[0].description.splitlines() == header.splitlines()


def test_fast_scan_is_calibrated_and_excludes_flyback_frames():
    lines = [
        "hFastZ.enable = true",
        "hFastZ.discardFlybackFrames = true",
        "hFastZ.numDiscardFlybackFrames = 1",
        "hStackManager.stackZStepSize = -5",
        "hRoiManager.scanVolumeRate = 4",
        "hRoiManager.imagingFovUm = [-9 -4;9 -4;9 4;-9 4]",
        "hChannels.channelName = {'a' 'b' 'c'}",
    ]
    pages = write_scanimage(STACK.format(1) + "\n".join(f"SI.{line}" for line in lines), 16)
    image = tva.read("a.tif")
    assert_array_equal(image, pages.reshape(2, 4, 2, 8, 9)[:, :3])
    assert (image.interval, image.channels) == (0.25, ("a", "c"))
    assert image.voxel == pytest.approx({"Z": 5e-6, "Y": 1e-6, "X": 2e-6})
    assert image.dropped == ("the flyback frames",)
    assert image.optics == ({"kind": "two-photon"},)
    with pytest.raises(ValueError, match="flyback frames, which replacing it would destroy"):
        tva.write("a.tif", image, overwrite=True)
    assert_array_equal(tifffile.imread("a.tif", key=slice(None)), pages)
