"""Failed or concurrent writes do not destroy existing data."""

import signal
import threading
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.cli import list_files, run_cli, write_grey_png
from tests.support.ome_files import OME_STACK
from tests.support.samples import add_noise, load_camera
from tvarray.io import dispatch
from tvarray.storage import lazy_operations

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize("extension", ["mrc", "h5", "nrrd", "ome.tif"])
@pytest.mark.parametrize(("data", "axes"), [(OME_STACK[0, 0], "YX"), (OME_STACK[0], "ZYX")])
def test_full_disk_keeps_existing_file(extension, data, axes, monkeypatch):
    tva.write(name := f"a.{extension}", data, axes=axes)
    before = Path(name).read_bytes()
    monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(28, "No space left on device")))
    assert "No space" in run_cli(f"denoise {name} {name} --axes {axes} --weight 0 --overwrite", 1)
    assert (list_files(), Path(name).read_bytes()) == ([name], before)


@pytest.mark.parametrize("extension", ["tif", "npy"])
def test_chunked_run_has_one_writer_per_file(extension, monkeypatch):
    """On NFS, concurrent writers of one file overwrite each other's data."""
    requirements.require_module("dask")
    writers, write = {}, lazy_operations.write_raw

    def record_write(stream, values, *args):
        assert stream.name not in writers
        writers[stream.name] = threading.current_thread(), values.shape
        write(stream, values, *args)

    np.save("in.npy", add_noise(load_camera(192), 20))
    monkeypatch.setattr(lazy_operations, "write_raw", record_write)
    run_cli(f"denoise in.npy out.{extension} --weight 9 --memory 2MB")
    *tiles, output = writers.values()
    assert (len(tiles) > 1, output) == (True, (threading.current_thread(), (192, 192)))


@pytest.mark.parametrize("name", ["out.tif", "out.zarr", "out.h5"])
def test_concurrently_created_output_is_not_replaced(name, monkeypatch):
    write_grey_png("in.png")
    prepare_image = dispatch.prepare_image

    def prepare_and_create_target(path, image):
        monkeypatch.setattr(dispatch, "prepare_image", prepare_image)
        result = prepare_image(path, image)
        tva.write(name, np.ones((2, 2)))
        return result

    monkeypatch.setattr(dispatch, "prepare_image", prepare_and_create_target)
    assert "exists. Pass --overwrite" in run_cli(f"denoise in.png {name} --weight 5", 1)
    assert_array_equal(tva.read(name), np.ones((2, 2)))
    assert not list(Path().glob(".*"))


def test_zarr_group_is_rejected_as_output():
    group = requirements.require_module("zarr").create_group("g.zarr")
    group.create_array("raw", data=OME_STACK[0, 0])
    assert "destroy" in run_cli("denoise g.zarr/raw g.zarr --overwrite", 1)
    run_cli("denoise g.zarr/raw g.zarr/denoised --weight 5")
    assert_array_equal(group["raw"], OME_STACK[0, 0])


def test_hdf5_output_is_added_to_existing_file():
    requirements.require_module("h5py")
    tva.write("a.h5/raw", OME_STACK[0, 0])
    run_cli("denoise a.h5/raw a.h5/denoised --weight 5")
    assert "exists" in run_cli("denoise a.h5/raw a.h5/denoised --weight 5", 1)
    assert_array_equal(tva.read("a.h5/raw"), OME_STACK[0, 0])


def test_failed_zarr_write_leaves_no_directory(monkeypatch):
    store = requirements.require_module("zarr").storage.LocalStore
    set_key = store.set

    async def fail_on_first_chunk(self, key, value):
        if key.endswith("c/0/0"):
            raise OSError(28, "No space left on device")
        await set_key(self, key, value)

    requirements.require_module("zarr").create_array("in.zarr", data=load_camera(), chunks=(8, 8))
    monkeypatch.setattr(store, "set", fail_on_first_chunk)
    assert "out.zarr: No space" in run_cli("denoise in.zarr out.zarr --weight 1", 1)
    assert [path.name for path in Path().iterdir()] == ["in.zarr"]


@pytest.fixture
def default_interrupt_handler():
    """A shell starts background jobs with SIGINT ignored, and the command respects that."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_interrupt_handler")
@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_interrupt_in_finaliser_stops_write(name, monkeypatch):
    """Python discards the KeyboardInterrupt, as it does in h5py's finalisers."""
    requirements.require_module("h5py" if name == "a.h5" else "zarr")
    tva.write(name, OME_STACK[0, 0])
    prepare_image = dispatch.prepare_image

    def prepare_and_interrupt(path, image):
        if image.history:  # This is the result, not the template.
            weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
        return prepare_image(path, image)

    monkeypatch.setattr(dispatch, "prepare_image", prepare_and_interrupt)
    output = run_cli(f"denoise {name} {name} --weight 50 --overwrite", 130)
    assert output.splitlines()[1:] == ["Interrupted. No partial file was left."]
    assert_array_equal(tva.read(name), OME_STACK[0, 0])
    assert not list(Path().glob(".*"))
