"""FITS, verified with Astropy."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.image_files import VOLUME, get_voxel_microns, read_and_verify
from tests.support.requirements import require_module
from tvarray.io.dispatch import open_image

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

NAMES = ["a.fits", "a.fits.gz", "a.fits.fz"]
CELESTIAL_CARDS = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 250.4, "CRVAL2": 36.5}
CELESTIAL_CARDS |= {"CD1_1": -3e-4, "CD2_1": 4e-4, "CD1_2": 8e-4, "CD2_2": 6e-4}


@pytest.fixture
def fits():
    return require_module("astropy.io.fits")


def write_stored(fits, name, values, **cards):
    """Write `values` as they are, with `cards` such as BSCALE in the header."""
    hdu = fits.CompImageHDU(values) if name.endswith(".fz") else fits.PrimaryHDU(values)
    hdu.header.update(cards)
    hdu.writeto(name, checksum=True)


def write_multi_extension_file(fits):
    hdus = [
        fits.PrimaryHDU(header=fits.Header({"TELESCOP": "HST"})),
        fits.ImageHDU(VOLUME[0], name="SCI"),
        fits.BinTableHDU(np.array([(1, 2.5)], "i4,f8"), name="CATALOG"),
        fits.CompImageHDU(VOLUME[1], name="SCI"),
        fits.ImageHDU(np.ones((2, 2), "f4"), name="WCSDVARR"),
    ]
    hdus[3].ver = 2
    fits.HDUList(hdus).writeto("a.fits", checksum=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_fits_round_trip_is_exact(fits, name, dtype, rng):
    values = np.frombuffer(rng.bytes(VOLUME.size * int(dtype[1])), dtype).reshape(VOLUME.shape)
    if dtype[0] == "f":
        values = np.where(VOLUME < 100, np.nan, VOLUME / 7).astype(dtype)
    tva.write(name, values)
    read_and_verify(name, None, values)
    with fits.open(name) as hdus:
        hdus.verify("exception")
        assert_array_equal(hdus[-1].data, values)


@pytest.mark.parametrize("name", NAMES)
def test_fits_preserves_scaling_blank_and_wcs(fits, name):
    stored = np.where(VOLUME[0] < 500, -999, VOLUME[0].astype(np.int16))
    write_stored(fits, name, stored, BSCALE=0.5, BZERO=10, BLANK=-999, **CELESTIAL_CARDS)
    image_file = read_and_verify(name, None, stored)
    assert (image_file.scale, image_file.nodata) == ((0.5, 10), (-999,))
    assert image_file.spacing == pytest.approx((2, 1))
    wcs_class = require_module("astropy.wcs").WCS
    for target, image in [(f"int-{name}", image_file), (f"float-{name}", image_file.to_float())]:
        assert tva.write(target, image, history={"a": 1}).dropped == ()
        with fits.open(target, checksum=True) as hdus:
            assert_array_equal(hdus[-1].data, np.where(stored == -999, np.nan, stored / 2 + 10))
            assert wcs_class(hdus[-1].header).wcs.compare(
                wcs_class(fits.getheader(name, -1)).wcs, 1
            )


def test_fits_converts_blank_of_unsigned_integers(fits):
    fits.writeto("a.fits", VOLUME, fits.Header({"BLANK": 32767}))
    assert read_and_verify("a.fits", None, VOLUME).nodata == (65535,)
    tva.write("b.fits", tva.read("a.fits"))
    assert fits.getval("b.fits", "BLANK") == 32767


def test_fits_writes_float_fill_value_as_nan(fits):
    image = tva.write("a.npy", np.float32([[1, -9999], [3, 4]]))
    tva.write("a.fits", replace(image, nodata=(-9999,)))
    assert_array_equal(fits.getdata("a.fits"), [[1, np.nan], [3, 4]])


def test_fits_reads_quantised_tiles_lazily(fits, rng):
    values = np.where(VOLUME < 100, np.nan, rng.normal(size=VOLUME.shape)).astype(np.float32)
    fits.CompImageHDU(values, tile_shape=(1, 5, 6), quantize_method=1).writeto("a.fits")
    expected = fits.getdata("a.fits").astype(np.float32)
    image_file = read_and_verify("a.fits", None, expected)
    unpickled = pickle.loads(pickle.dumps(open_image(Path("a.fits")).values))
    assert_array_equal(unpickled.read_all(), expected)
    assert tva.write("b.fits", image_file).dropped == ("the tile compression",)
    assert_array_equal(fits.getdata("b.fits"), expected)


@pytest.mark.parametrize(
    ("types", "shape", "expected_axes"),
    [
        (["RA---SIN", "DEC--SIN", "FREQ", "STOKES"], (1, 5, 12, 14), "QCYX"),
        (["WAVE-F2W", "GLON-CAR", "GLAT-CAR"], (5, 12, 14), "YXC"),
        (["HPLN-TAN", "HPLT-TAN", "UTC"], (5, 12, 14), "TYX"),
        (["RA---TAN", "DEC--TAN"], (5, 12, 14), "QYX"),
        (["WAVE", "LINEAR"], (60, 14), "YX"),
        (["WAVE"], (840,), "X"),
        ([], (5, 12, 14), "ZYX"),
        ([], (1, 1, 60, 14), "QQYX"),
        ([], (3, 20, 14), "???"),
    ],
)
def test_fits_reads_axes_from_coordinate_types(fits, types, shape, expected_axes):
    cards = {f"CTYPE{number}": name for number, name in enumerate(types, start=1)}
    write_stored(fits, "a.fits", VOLUME.reshape(shape).astype(np.int16), **cards)
    assert tva.read("a.fits").axes == expected_axes


@pytest.mark.parametrize("axes", ["ZYX", "TYX", "CYX", "QYX", "SYX"])
def test_fits_round_trip_preserves_axes(axes):
    tva.write("a.fits", VOLUME[:3], axes=axes)
    assert read_and_verify("a.fits", None, VOLUME[:3]).axes == axes


@pytest.mark.parametrize("name", NAMES)
def test_fits_round_trip_preserves_spacing_and_history(name):
    note = "it's <µ> & \n   / " * 70
    tva.write(name, VOLUME, spacing=(3, 0.5, 0.25), history={"note": note})
    assert_allclose(get_voxel_microns(tva.read(name)), (3, 0.5, 0.25))
    tva.write(name, VOLUME, like=name, overwrite=True)
    assert tva.read(name).history["previous"]["note"] == note


def test_fits_copies_tables_and_reports_other_images(fits):
    write_multi_extension_file(fits)
    with pytest.raises(ValueError, match=r"0 is SCI, 1 is SCI,2\."):
        tva.read("a.fits")
    assert tva.write("b.fits", read_and_verify("a.fits", "sci", VOLUME[0])).dropped == (
        "the HDU SCI,2",
    )
    with fits.open("b.fits", checksum=True) as hdus:
        assert [hdu.name for hdu in hdus] == ["PRIMARY", "SCI", "CATALOG", "WCSDVARR"]
        assert (hdus[0].header["TELESCOP"], hdus[2].data[0][1]) == ("HST", 2.5)


def test_fits_overwrite_never_removes_other_images(fits):
    write_multi_extension_file(fits)
    with pytest.raises(ValueError, match="several images"):
        tva.write("a.fits", VOLUME, overwrite=True)
    for index, like in enumerate([tva.read("a.fits", series=index) for index in range(2)]):
        tva.write("a.fits", VOLUME[index] + 1, like=like, overwrite=True)
    with fits.open("a.fits", checksum=True) as hdus:
        assert_array_equal([hdus["SCI", 1].data, hdus["SCI", 2].data], VOLUME[:2] + 1)
        assert len(hdus) == 5


def test_fits_reports_hdus_of_deleted_source(fits):
    write_multi_extension_file(fits)
    image_file = tva.read("a.fits", series=0)
    Path("a.fits").unlink()
    assert "the HDU CATALOG" in tva.write("b.fits", image_file).dropped
    assert fits.getval("b.fits", "TELESCOP") == "HST"


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyUserWarning")
@pytest.mark.parametrize("name", [*NAMES, "several"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.3, 0.5, 0.7])
def test_fits_rejects_truncated_file(fits, name, fraction, rng):
    if name == "several":
        write_multi_extension_file(fits)
        name, fraction = (
            "a.fits",
            fraction and (3 + fraction / 5) * 2880 / Path("a.fits").stat().st_size,
        )
    else:
        tva.write(name, rng.normal(size=(60, 60)))
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match="is truncated"):
        tva.read(name)
