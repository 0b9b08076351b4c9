"""The PSF that `tvarray deconvolve` resolves from a file's optics, and its extra outputs."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy import signal

import tvarray as tva
from tests.support.cli import list_files, run_cli
from tests.support.psfs import OIL
from tests.support.samples import make_cells

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

SHAPE, SPACING = (10, 20, 24), (0.3, 0.1, 0.1)
VOXEL = {axis: 1e-6 * step for axis, step in zip("ZYX", SPACING, strict=True)}
FAST = "--weight 5 --boundary wrap --device cpu"


def write_stack(*optics):
    """Write a blurred stack with a channel for each of `optics`."""
    psf = tva.psf(**OIL, spacing=SPACING, kind="confocal")
    blurred = signal.fftconvolve(np.pad(50 * make_cells(SHAPE), 9, "reflect"), psf, "same")
    blurred = np.broadcast_to(blurred[9:-9, 9:-9, 9:-9], (len(optics), *SHAPE))
    values = np.random.default_rng(0).normal(blurred, 20).astype(np.float32)
    tva.write("in.ome.tif", tva.Picture(values, "CZYX", voxel=VOXEL, metric=True, optics=optics))


def test_saved_psf_is_sized_for_image_and_reproduces_result():
    optics = OIL, OIL | {"kind": "spinning-disk", "wavelength": 0.6, "pinhole": 2.0}
    write_stack(*optics)
    run_cli(f"deconvolve in.ome.tif a.ome.tif --save-psf psf.ome.tif {FAST}")
    saved = tva.read("psf.ome.tif").reorder_axes("CZYX")
    assert (saved.shape, saved.voxel) == ((2, 19, 39, 47), pytest.approx(VOXEL))
    for values, arguments in zip(saved.values, optics, strict=True):
        assert_allclose(values, tva.psf(**arguments, spacing=SPACING, image_shape=SHAPE), rtol=1e-3)
    run_cli(f"deconvolve in.ome.tif b.ome.tif --psf psf.ome.tif {FAST}")
    assert_allclose(tva.read("b.ome.tif"), tva.read("a.ome.tif"), atol=0.1)
    assert tva.read("b.ome.tif").history["psf"]["channels"] == [{"file": "psf.ome.tif"}] * 2


def test_record_has_resolved_psf_parameters():
    write_stack({"na": 1.0, "index": 1.33, "kind": "two-photon"})
    assert "Pass --excitation;" in run_cli("deconvolve in.ome.tif out.tif", 1)
    run_cli(f"deconvolve in.ome.tif out.tif --excitation 0.92 --depth 5 {FAST}")
    expected = {"kind": "two-photon", "na": 1, "index": 1.33, "sample_index": 1.33, "depth": 5}
    expected |= {"scan_direction": "into-sample", "excitation": 0.92}
    record = tva.read("out.tif").history["psf"]
    assert record == {
        "axes": "ZYX",
        "shape": list(tva.psf(**expected, spacing=SPACING, image_shape=SHAPE).shape),
        "spacing": list(SPACING),
        "channels": [expected],
    }


@pytest.mark.parametrize("kind", ["bright-field", "phase contrast", "TIRF", "SHG", "SIM"])
def test_unmodelled_microscope_is_rejected(kind):
    write_stack(OIL, OIL | {"kind": kind})
    assert f"Channel 1 is from a {kind} microscope" in run_cli("deconvolve in.ome.tif out.tif", 1)
    assert list_files() == ["in.ome.tif"]


def test_axial_section_gets_no_focal_plane_psf():
    np.save("in.npy", np.ones((20, 24)))
    options = "--axes ZX --spacing 0.3,0.1 --na 1.4 --index 1.515 --wavelength 0.52"
    assert "YX or ZYX, got ZX" in run_cli(f"deconvolve in.npy out.npy {options}", 1)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("in.ome.tif --overwrite", "would destroy"),
        ("out.tif", "other than OUTPUT"),
        ("psf.png", "PNG cannot hold"),
    ],
)
def test_invalid_save_psf_path_is_rejected_before_any_write(path, message):
    write_stack(OIL)
    assert message in run_cli(f"deconvolve in.ome.tif out.tif --save-psf {path}", 1)
    assert list_files() == ["in.ome.tif"]


def test_report_and_figure_describe_fit():
    write_stack(OIL | {"kind": "confocal"})
    command = "deconvolve in.ome.tif out.tif --sigma 20 --device cpu --overwrite"
    output = run_cli(f"{command} --compare figure.png --report run.csv")
    (row,) = csv.DictReader(Path("run.csv").read_text(encoding="utf-8").splitlines())
    flux_ratio = np.sum(tva.read("out.tif").data) / np.sum(tva.read("in.ome.tif").data)
    assert float(row["flux_ratio"]) == pytest.approx(flux_ratio, rel=1e-3)
    assert 0.7 < float(row["residual_ratio"]) < 1.3
    assert f"{int(row['iteration_count'])} iterations" in output
    assert json.loads(row["psf"])["channels"][0]["pinhole"] == 1
    # Three columns of 384 pixels; an xy row, and an xz row whose planes are three pixels apart.
    assert Image.open("figure.png").size == (3 * 390 - 6, 16 * (20 + 3 * 10) + 3 * 22)
