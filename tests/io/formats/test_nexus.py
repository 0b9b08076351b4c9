"""The default signal and the detector masks of NeXus files."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support.cli import run_cli
from tests.support.image_files import VOLUME
from tests.support.requirements import require_module
from tvarray.storage.lazy_operations import load_array

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

DETECTOR = "entry/instrument/detector"


@pytest.fixture(autouse=True)
def h5py(temporary_working_directory):
    """Write a master file that links to its frames. Pixel (1, 2) is dead, and (3, 4) is tagged."""
    h5py = require_module("h5py")
    flags = np.zeros(VOLUME.shape[1:], np.uint32)
    flags[1, 2], flags[3, 4] = 2, 2**31
    with h5py.File("frames.h5", "w") as file:
        file["data"] = VOLUME
    with h5py.File("a.nxs", "w") as file:
        file["entry/data/frames"] = h5py.ExternalLink("frames.h5", "/data")
        file[f"{DETECTOR}/pixel_mask"], file[f"{DETECTOR}/flatfield"] = flags, flags + 1.0
    return h5py


def list_masked_pixels(path):
    mask = tva.read(path).mask
    return [] if mask is None else np.argwhere(load_array(mask)).tolist()


def test_linked_frames_are_read_with_pixel_mask():
    assert_array_equal(tva.read("a.nxs"), VOLUME)
    assert list_masked_pixels("a.nxs") == [[0, 1, 2]]
    assert tva.read("a.nxs", series=f"{DETECTOR}/pixel_mask").mask is None


def test_mask_is_reported_unless_output_keeps_it():
    image_file = tva.read("a.nxs")
    assert any("mask" in name for name in tva.write("b.h5", image_file).dropped[1:])
    assert not tva.write("a.nxs/entry/data/copy", image_file).dropped
    assert list_masked_pixels("a.nxs/entry/data/copy") == [[0, 1, 2]]


def test_numbered_and_per_frame_masks_are_combined(h5py):
    with h5py.File("a.nxs", "a") as file:
        file.create_dataset(f"{DETECTOR}/pixel_mask_2", VOLUME.shape, "u1")[4, 5, 6] = 1
    assert list_masked_pixels("a.nxs") == [*([frame, 1, 2] for frame in range(5)), [4, 5, 6]]


def test_mask_applies_only_to_own_detector_and_entry(h5py):
    with h5py.File("a.nxs", "a") as file:
        file["other/data"] = file[f"{DETECTOR}2/data"] = VOLUME
        file.create_dataset(f"{DETECTOR}2/pixel_mask", VOLUME.shape[1:], "u4")[7, 8] = 1
        file["entry/data/second"] = h5py.SoftLink(f"/{DETECTOR}2/data")
    assert list_masked_pixels("a.nxs/other/data") == []
    assert list_masked_pixels("a.nxs/entry/data/second") == [[0, 7, 8]]
    with pytest.raises(ValueError, match=r"pixel_mask of entry/data/frames in a\.nxs is ambiguous"):
        tva.read("a.nxs/entry/data/frames")


@pytest.mark.parametrize("convention", ["default", "group_signal", "field_signal"])
def test_signal_is_selected(h5py, convention):
    with h5py.File("a.nxs", "a") as file:
        group = file.create_group("entry/plot")
        group["errors"], group["counts"] = VOLUME, VOLUME + 1
        group.attrs["NX_class"] = np.bytes_("NXdata")
        if convention == "field_signal":
            group["counts"].attrs["signal"] = 1
        else:
            group.attrs["signal"] = np.bytes_("counts")
        if convention == "default":
            file["entry/data"].attrs["signal"] = "frames"
            file.attrs["default"], file["entry"].attrs["default"] = "entry", "plot"
    assert_array_equal(tva.read("a.nxs"), VOLUME + 1)
    assert_array_equal(tva.read("a.nxs", series="entry/data/frames"), VOLUME)


def test_missing_frames_do_not_select_mask(h5py):
    with h5py.File("frames.h5", "w"):
        pass
    with pytest.raises(ValueError, match=r"link to /data in frames\.h5"):
        tva.read("a.nxs")


@pytest.mark.parametrize(("name", "axes"), [("rotation_angle", "QYX"), ("time", "TYX")])
def test_group_axes_are_read_and_survive_copy(h5py, name, axes):
    with h5py.File("a.nxs", "a") as file:
        file["entry/data"].attrs["axes"] = [name, ".", "."]
    tva.write("b.h5", image_file := tva.read("a.nxs"))
    assert (image_file.axes, tva.read("b.h5").axes) == (axes, axes)


def test_denoise_leaves_masked_pixels_unchanged(h5py):
    values = np.full(VOLUME.shape, 100, np.uint16)
    values[:, 1, 2] = 60000
    with h5py.File("frames.h5", "a") as file:
        file["data"][...] = values
    run_cli("denoise a.nxs b.h5 --sigma 5 --axes QYX --keep-type")
    with h5py.File("b.h5") as file:
        assert_array_equal(file["entry/data/frames"], values)
    assert tva.read("a.nxs").linked_paths == (Path("frames.h5/data").resolve(),)
