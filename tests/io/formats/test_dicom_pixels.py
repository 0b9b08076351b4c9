"""Compressed, deflated, floating-point and palette DICOM."""

import pickle
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.image_files import VOLUME, read_and_verify
from tests.support.requirements import require_module
from tests.support.vendor_files import write_dicom
from tvarray.io.dispatch import open_image

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

LOSSLESS_ENCODERS = {
    "JPEGLossless": partial(imagecodecs.jpeg8_encode, lossless=True, predictor=6, bitspersample=16),
    "JPEGLosslessSV1": imagecodecs.ljpeg_encode,
    "JPEGLSLossless": imagecodecs.jpegls_encode,
    "JPEG2000Lossless": partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True),
}


def write_encoded(values, syntax, codestreams=None, **tags):
    """Write `values` to a.dcm in the transfer `syntax`, with `codestreams` as the frames."""
    pydicom = require_module("pydicom")
    write_dicom("a.dcm", values, (0, 0, 0))
    dataset = pydicom.dcmread("a.dcm")
    dataset.update(tags)
    dataset.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    if codestreams:
        frames = list(map(bytes, codestreams))
        dataset.PixelData = pydicom.encaps.encapsulate(frames, has_bot=False)
        dataset["PixelData"].VR = "OB"
    dataset.save_as("a.dcm", enforce_file_format=True)


@pytest.mark.parametrize("syntax", LOSSLESS_ENCODERS)
@pytest.mark.parametrize(
    "values", [VOLUME, VOLUME.astype(np.int16) - 2000], ids=["uint16", "int16"]
)
def test_dicom_decodes_lossless_frames(syntax, values):
    write_encoded(values, syntax, map(LOSSLESS_ENCODERS[syntax], values.view(np.uint16)))
    read_and_verify("a.dcm", None, values)
    assert_array_equal(
        pickle.loads(pickle.dumps(open_image(Path("a.dcm")).values)).read_all(), values
    )


def test_dicom_decodes_12_bit_jpeg():
    codestream = imagecodecs.jpeg8_encode(VOLUME[0], level=100, bitspersample=12)
    write_encoded(VOLUME[0], "JPEGExtended12Bit", [codestream], BitsStored=12, HighBit=11)
    assert_allclose(tva.read("a.dcm").data.astype(int), VOLUME[0], atol=2)


@pytest.mark.parametrize("syntax", LOSSLESS_ENCODERS)
@pytest.mark.parametrize("fault", ["truncated", "larger", "transposed"])
def test_dicom_rejects_codestream_that_contradicts_header(syntax, fault):
    plane = {"larger": np.tile(VOLUME[0], (4, 4)), "transposed": VOLUME[0].T}.get(fault, VOLUME[0])
    codestream = LOSSLESS_ENCODERS[syntax](plane.copy())
    write_encoded(VOLUME[0], syntax, [codestream[:-40] if fault == "truncated" else codestream])
    with pytest.raises(ValueError, match="truncated, damaged"):
        tva.read("a.dcm")


def test_dicom_reads_deflated_file_within_memory_limit(monkeypatch):
    write_encoded(VOLUME, "DeflatedExplicitVRLittleEndian")
    read_and_verify("a.dcm", None, VOLUME)
    monkeypatch.setattr("tvarray.io.validation.MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr("tvarray.io.validation.get_free_memory", lambda: VOLUME.nbytes)
    with pytest.raises(MemoryError):
        open_image(Path("a.dcm"))


def test_dicom_reads_floating_point_pixels():
    write_dicom("a.dcm", VOLUME[0], (0, 0, 0), BitsAllocated=64, DoubleFloatPixelPaddingValue=-1.0)
    dataset = require_module("pydicom").dcmread("a.dcm")
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    dataset.DoubleFloatPixelData = (VOLUME[0] / 7).tobytes()
    dataset.save_as("a.dcm")
    assert read_and_verify("a.dcm", None, VOLUME[0] / 7).nodata == (-1,)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_dicom_applies_palette(dtype, rng):
    table = rng.integers(0, np.iinfo(dtype).max, (3000, 3), dtype)
    tags = {"PhotometricInterpretation": "PALETTE COLOR"}
    for name, column in zip(("Red", "Green", "Blue"), table.T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [3000, 100, 8 * table.itemsize]
        tags[f"{name}PaletteColorLookupTableData"] = column.tobytes()
    write_dicom("a.dcm", VOLUME[0], (0, 0, 0), **tags)
    assert read_and_verify("a.dcm", None, table[VOLUME[0].clip(100, 3099) - 100]).colour
