"""External links and virtual datasets in HDF5."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support.image_files import VOLUME
from tests.support.requirements import require_module
from tvarray.storage.lazy_operations import load_array

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.fixture(autouse=True)
def h5py(temporary_working_directory):
    h5py = require_module("h5py")
    Path("scan").mkdir()
    with h5py.File("scan/raw.h5", "w") as file:
        file["group/frames"] = VOLUME
    return h5py


def write_virtual(path, source_file, source_name="group/frames", key=np.s_[:], length=5):
    h5py = require_module("h5py")
    layout = h5py.VirtualLayout((length, *VOLUME.shape[1:]), VOLUME.dtype)
    layout[key] = h5py.VirtualSource(source_file, source_name, VOLUME.shape)[:5, :12]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)


@pytest.mark.parametrize("target", ["/group/frames", "/group", "/"])
def test_external_link_is_followed(h5py, target):
    with h5py.File("scan/main.h5", "w") as file:
        file["link"] = h5py.ExternalLink("raw.h5", target)
        file["root"], file["cycle"] = h5py.ExternalLink("main.h5", "/"), h5py.SoftLink("/cycle")
    assert_array_equal(tva.read("scan/main.h5"), VOLUME)


def test_broken_external_link_does_not_select_other_dataset(h5py):
    with h5py.File("main.h5", "w") as file:
        file["dark"], file["data"] = VOLUME, h5py.ExternalLink("absent.h5", "/data")
    with pytest.raises(ValueError, match="0 is dark, 1 is data"):
        tva.read("main.h5")
    with pytest.raises(ValueError, match=r"link to /data in absent\.h5"):
        tva.read("main.h5/data")


@pytest.mark.parametrize("source_file", ["raw.h5", "moved/raw.h5"])
def test_virtual_source_is_resolved_in_file_directory(source_file):
    write_virtual("scan/a.h5", Path(source_file).absolute() if "/" in source_file else source_file)
    image_file = tva.read("scan/a.h5")
    assert_array_equal(image_file, VOLUME)
    assert image_file.mask is None


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("source_file", "name", "message"),
    [
        ("absent.h5", "group/frames", r"absent\.h5, which is missing"),
        ("raw.h5", "absent", "has no such dataset"),
        ("raw.h5", "short", "expected at least"),
        (".", "data", "its own source"),
    ],
)
def test_unreadable_virtual_source_is_rejected(h5py, source_file, name, message, is_nested):
    with h5py.File("scan/raw.h5", "a") as file:
        file.create_dataset("short", data=VOLUME[:2], maxshape=(None, 12, 14))
    write_virtual("scan/a.h5", source_file, name)
    write_virtual("scan/outer.h5", "a.h5", "data")
    with pytest.raises(ValueError, match=message):
        tva.read("scan/outer.h5" if is_nested else "scan/a.h5")


@pytest.mark.parametrize("key", [np.s_[2:7], np.s_[1::2], [0, 1, 4, 8, 9]])
def test_unmapped_virtual_pixels_are_masked(key):
    write_virtual("scan/a.h5", "raw.h5", key=key, length=10)
    expected = np.ones((10, *VOLUME.shape[1:]), bool)
    expected[key] = False
    assert_array_equal(load_array(tva.read("scan/a.h5").mask), expected)


@pytest.mark.parametrize("is_virtual", [False, True])
def test_linked_source_is_not_replaced(h5py, is_virtual):
    with h5py.File("scan/a.h5", "w") as file:
        file["data"] = h5py.ExternalLink("raw.h5", "/group/frames")
    if is_virtual:
        write_virtual("scan/a.h5", "raw.h5")
    before = Path("scan/raw.h5").read_bytes()
    with pytest.raises(ValueError, match="frames, which is an input"):
        tva.write("scan/raw.h5", VOLUME + 1, like="scan/a.h5", overwrite=True)
    if is_virtual:
        tva.write("scan/a.h5", VOLUME + 1, like="scan/a.h5", overwrite=True)
        assert_array_equal(tva.read("scan/a.h5"), VOLUME + 1)
    else:
        with pytest.raises(ValueError, match="behind a link"):
            tva.write("scan/a.h5", VOLUME + 1, like="scan/a.h5", overwrite=True)
    assert Path("scan/raw.h5").read_bytes() == before
