"""Errors for corrupt and unsupported files, and lazy imports of format libraries."""

import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import tvarray as tva
from tests.support.image_files import VOLUME
from tests.support.requirements import require_module, run_python
from tests.support.vendor_files import write_czi, write_dicom, write_lif, write_nd2

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def write_sample_file(name):
    """Write a valid file in the format that the extension of `name` selects."""
    path = Path(name)
    writers = {
        ".czi": lambda: write_czi(path, [(p, {"Z": z}) for z, p in enumerate(VOLUME)]),
        ".lif": lambda: write_lif(path, {"image": VOLUME[:, None].copy()}),
        ".nd2": lambda: write_nd2(path, VOLUME[None]),
        ".dcm": lambda: write_dicom(path, np.tile(VOLUME[0], (4, 4)), (0, 0, 0)),
    }
    writers.get(path.suffix, lambda: tva.write(path, VOLUME))()
    return path


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("name", ["a.mrc", "a.h5", "a.nrrd", "a.czi", "a.lif", "a.nd2", "a.dcm"])
def test_read_rejects_truncated_file(name, fraction):
    content = write_sample_file(name).read_bytes()
    tva.read(name)
    Path(name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        tva.read(name)


@pytest.mark.parametrize("name", ["a.h5", "a.nrrd", "a.czi", "a.dcm", "a.mrc", "a.zarr"])
def test_read_rejects_oversized_header_shape(name):
    path, length = write_sample_file(name), 2**30
    if name == "a.h5":
        with require_module("h5py").File(name, "w") as file:
            file.create_dataset("data", (length, length), "u1", chunks=(64, 64))
    elif name == "a.zarr":
        require_module("zarr").create_array(
            name, shape=(length, length), dtype="u1", overwrite=True
        )
    elif name == "a.nrrd":
        path.write_bytes(path.read_bytes().replace(b"sizes: 14 12", b"sizes: 9999999 9999999"))
    elif name == "a.czi":
        write_czi(path, [(VOLUME[0], {}), (VOLUME[0], {"X": length, "Y": length})])
    elif name == "a.dcm":
        write_dicom(path, VOLUME[0], (0, 0, 0), NumberOfFrames=length)
    else:
        path.write_bytes(struct.pack("<ii", length, length) + path.read_bytes()[8:])
    with pytest.raises((MemoryError, ValueError), match=r"declares|past the end"):
        tva.read(name)


def test_unsupported_format_errors_suggest_fix(monkeypatch):
    write_sample_file("a.nd2")
    monkeypatch.setitem(sys.modules, "nd2", None)
    monkeypatch.delitem(sys.modules, "tvarray.io.formats.nd2", raising=False)
    with pytest.raises(ValueError, match=r'pip install "tvarray\[formats\]"'):
        tva.read("a.nd2")
    Path("a.oib").write_bytes(b"unknown")
    with pytest.raises(ValueError, match="Convert it to OME-TIFF"):
        tva.read("a.oib")
    with pytest.raises(ValueError, match=r"read-only format. Write a \.ome\.tif"):
        tva.write("b.czi", VOLUME)


def test_cli_import_loads_no_format_library():
    readers = ["tifffile", "PIL", "nibabel", "zarr", "ome_types", "h5py", "pydicom", "natsort"]
    code = f"import sys, tvarray.cli; print([m for m in {readers} if m in sys.modules])"
    assert run_python(code).strip() == "[]"
