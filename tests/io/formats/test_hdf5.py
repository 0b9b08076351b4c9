"""HDF5, verified with h5py."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support.image_files import VOLUME, read_and_verify
from tests.support.requirements import require_module, run_python

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.fixture
def h5py():
    return require_module("h5py")


@pytest.fixture(autouse=True)
def scan_file(h5py, temporary_working_directory):
    with h5py.File("a.h5", "w") as file:
        data = file.create_dataset("scan/data", data=VOLUME, compression="gzip")
        file["scan/dark"], file["scan/theta"] = VOLUME[:2], np.arange(5.0)
        data.attrs["axes"] = "theta:y:x"
        data.dims[0].attach_scale(file["scan/theta"])


def test_hdf5_selects_dataset_by_index_or_name():
    with pytest.raises(ValueError, match="0 is scan/dark, 1 is scan/data"):
        tva.read("a.h5")
    for path, series in [("a.h5", 1), ("a.h5", "/scan/data"), ("a.h5/scan/data", None)]:
        assert read_and_verify(path, series, VOLUME).axes == "QYX"
    with pytest.raises(ValueError, match="no dataset scan"):
        tva.read("a.h5/scan")


def test_hdf5_overwrites_only_named_dataset(h5py):
    image_file = tva.read("a.h5/scan/data")
    tva.write("a.h5/scan/smooth", VOLUME + 1, like=image_file)
    tva.write("a.h5", VOLUME / 2, like=image_file, keep_type=False, overwrite=True)
    with h5py.File("a.h5") as file:
        assert_array_equal(file["scan/smooth"], VOLUME + 1)
        assert_array_equal(file["scan/dark"], VOLUME[:2])
        assert_array_equal(file["scan/data"], VOLUME / 2)
        assert file["scan/data"].attrs["axes"] == "theta:y:x"
        assert file["scan/data"].dims[0][0].name == "/scan/theta"
    assert "scan/theta" in tva.write("b.h5", image_file).dropped[0]


@pytest.mark.parametrize(
    ("target", "message"),
    [("a.h5", "several images"), ("a.h5/scan", "is a group"), ("a.h5/far/x", "behind a link")],
)
def test_hdf5_rejects_ambiguous_group_or_linked_target(h5py, target, message):
    with h5py.File("a.h5", "a") as file:
        file["far"] = h5py.ExternalLink("other.h5", "/")
    before = Path("a.h5").read_bytes()
    with pytest.raises(ValueError, match=message):
        tva.write(target, VOLUME, overwrite=True)
    assert Path("a.h5").read_bytes() == before


def read_dataset(path, name):
    with require_module("h5py").File(path) as file:
        return file[name][()]


def write_halved(target, source, **options):
    """Write half of the values of `source` as floats."""
    return tva.write(target, VOLUME / 2, like=source, keep_type=False, overwrite=True, **options)


@pytest.mark.parametrize("link_kind", ["hard", "soft"])
@pytest.mark.parametrize("result", [VOLUME + 1, VOLUME / 2], ids=["same_dtype", "float"])
@pytest.mark.parametrize("name", ["scan/data", "alias"])
def test_hdf5_in_place_write_updates_every_name(h5py, link_kind, result, name):
    with h5py.File("a.h5", "a") as file:
        file["alias"] = file["scan/data"] if link_kind == "hard" else h5py.SoftLink("/scan/data")
    tva.write("a.h5", result, like=f"a.h5/{name}", keep_type=False, overwrite=True)
    with h5py.File("a.h5") as file:
        assert file["alias"] == file["scan/data"]
        assert_array_equal(file["alias"], result)
        assert file["alias"].dims[0][0] == file["scan/theta"]


@pytest.mark.parametrize(
    ("source", "message"), [("a.h5/scan/data", "part of the input"), (None, "several hard links")]
)
def test_hdf5_rejects_overwriting_other_name_of_dataset(h5py, source, message):
    with h5py.File("a.h5", "a") as file:
        file["alias"] = file["scan/data"]
    with pytest.raises(ValueError, match=message):
        write_halved("a.h5/alias", source)
    assert_array_equal(read_dataset("a.h5", "alias"), VOLUME)


@pytest.mark.parametrize("maxshape", [(None, None, None), (None, 12, 14), (64, 12, 14)])
def test_hdf5_writes_chunks_larger_than_shape(h5py, maxshape):
    with h5py.File("b.h5", "w") as file:
        dataset = file.create_dataset("x", (64, 12, 14), "u2", chunks=(32, 4, 4), maxshape=maxshape)
        dataset.resize(VOLUME.shape)
    write_halved("c.h5", "b.h5")
    with h5py.File("c.h5") as file:
        assert_array_equal(file["x"], VOLUME / 2)
        assert file["x"].maxshape == maxshape


def test_hdf5_copies_large_attribute(h5py):
    with h5py.File("b.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=VOLUME).attrs["table"] = np.arange(20000.0)
    write_halved("c.h5", "b.h5")
    with h5py.File("c.h5") as file:
        assert_array_equal(file["x"].attrs["table"], np.arange(20000.0))


def test_hdf5_drops_and_reports_references(h5py):
    with h5py.File("a.h5", "a") as file:
        dark, attributes = file["scan/dark"], file["scan/data"].attrs
        attributes["dark"], attributes["region"] = dark.ref, dark.regionref[:1]
        attributes["table"] = np.array([(1, dark.ref)], [("n", "i4"), ("node", h5py.ref_dtype)])
    dropped = write_halved("b.h5", "a.h5/scan/data").dropped
    assert "the object references (dark, region, table)" in dropped
    with h5py.File("b.h5") as file:
        assert not {"dark", "region", "table"} & set(file["scan/data"].attrs)
    assert not write_halved("a.h5", "a.h5/scan/data").dropped
    with h5py.File("a.h5") as file:
        assert file[file["scan/data"].attrs["dark"]] == file["scan/dark"]


@pytest.mark.parametrize("is_attribute", [True, False])
def test_hdf5_never_invalidates_reference_to_dataset(h5py, is_attribute):
    with h5py.File("a.h5", "a") as file:
        references = np.array([file["scan/data"].ref], h5py.ref_dtype)
        (file.attrs if is_attribute else file)["index"] = references
    with pytest.raises(ValueError, match="invalidate the reference"):
        write_halved("a.h5", "a.h5/scan/data")
    tva.write("a.h5", VOLUME + 1, like="a.h5/scan/data", overwrite=True)
    with h5py.File("a.h5") as file:
        assert_array_equal(file[(file.attrs if is_attribute else file)["index"][0]], VOLUME + 1)


def test_hdf5_reencodes_fill_values_for_output_dtype(h5py):
    with h5py.File("a.h5", "a") as file:
        file["scan/data"].attrs.update(_FillValue=np.uint16([65535]), missing_value=np.uint16(7))
    assert tva.read("a.h5/scan/data").nodata == (65535, 7)
    write_halved("b.h5", "a.h5/scan/data")
    with h5py.File("b.h5") as file:
        dataset = file["scan/data"]
        assert_array_equal(dataset.attrs["_FillValue"], np.array([65535.0]), strict=True)
        assert_array_equal(dataset.attrs["missing_value"], np.array(7.0), strict=True)


def test_hdf5_applies_unsigned_attribute(h5py):
    values = np.arange(256, dtype=np.uint8).reshape(16, 16)
    with h5py.File("b.h5", "w") as file:
        file["x"] = values.view(np.int8)
        file["x"].attrs.update(_Unsigned=np.bytes_("true"), _FillValue=np.int8(-1))
    tva.write("c.h5", tva.read("b.h5"))
    assert_array_equal(read_dataset("c.h5", "x"), values, strict=True)
    assert tva.read("c.h5").nodata == (255,)


def test_hdf5_write_failure_raises_os_error_without_crash(h5py):
    """A file size limit makes writes fail as a full disk does."""
    require_module("resource")
    before = Path("a.h5").read_bytes()
    output = run_python("""
        import os, resource, sys, numpy as np, tvarray as tva
        sys.unraisablehook = lambda error: print("unraisable")
        values = np.random.default_rng(0).random((5, 12, 14))
        size = os.path.getsize("a.h5")
        for target, limit in [("b.h5", 3000), ("a.h5/new", size + 500)]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            for like in (None, "a.h5/scan/data"):
                try:
                    tva.write(target, values, like=like, keep_type=False)
                except OSError as error:
                    print(error.strerror)
    """)
    assert output.splitlines() == ["File too large; nothing was written"] * 4
    assert (list(Path().iterdir()), Path("a.h5").read_bytes()) == ([Path("a.h5")], before)
