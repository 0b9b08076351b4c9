"""The dtype that the command line selects for an integer input."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from scipy import ndimage

import tvarray as tva
from tests.support.cli import list_files, run_cli, write_grey_png
from tests.support.samples import add_noise, compute_rms, load_camera
from tvarray.io.output_dtype import measure_rounding_loss
from tvarray.io.picture import Picture

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

COUNTS = np.random.default_rng(0).poisson(0.2, (192, 192)).astype(np.uint16)


@pytest.mark.parametrize("option", ["", "--weight 2", "--weight 2 --memory 2MB"])
def test_low_counts_are_written_as_float_and_keep_sum(option):
    tifffile.imwrite("in.tif", COUNTS)
    output = run_cli(f"denoise in.tif out.tif {option}")
    assert "written as float32, since uint16 would cost" in output
    result = tifffile.imread("out.tif")
    assert (result.dtype, result.sum()) == (np.float32, pytest.approx(COUNTS.sum(), 0.005))


def test_lossy_integer_format_requires_keep_type():
    imagecodecs.imwrite("in.png", COUNTS)
    output = run_cli("denoise in.png out.png --weight 2", 1)
    assert "Write a .tif instead, or pass --keep-type" in output
    assert list_files() == ["in.png"]
    run_cli("denoise in.png out.png --weight 2 --keep-type")
    assert imagecodecs.imread("out.png").sum() < COUNTS.sum() / 10


def test_rounding_loss_is_detected_despite_offset_or_bright_channel():
    imagecodecs.imwrite("offset.png", COUNTS + 100)
    assert "float32" in run_cli("denoise offset.png a.tif --weight 2")
    assert "rounding to uint16 costs about" in run_cli("denoise offset.png a.png --weight 2")
    bright = add_noise(20000 + 50 * load_camera(192), 300).astype(np.uint16)
    tva.write("both.tif", np.stack([bright, COUNTS]), axes="CYX")
    assert "float32" in run_cli("denoise both.tif b.tif --weight 2")


def test_photograph_keeps_dtype():
    write_grey_png("in.png")
    run_cli("denoise in.png out.tif")
    assert tifffile.imread("out.tif").dtype == np.uint8


def test_deconvolved_spots_are_not_clipped(rng):
    psf, spots = np.outer(*[np.hanning(9)] * 2), np.full((48, 48), 500.0)
    spots[12::24, 12::24] = 8e5
    blurred = rng.normal(ndimage.convolve(spots, psf / psf.sum()), 5)
    np.save("psf.npy", psf)
    np.save("in.npy", blurred.astype(np.uint16))
    run_cli("deconvolve in.npy out.npy --psf psf.npy --weight 1")
    assert np.load("out.npy").max() > 65535
    assert np.load("out.npy").sum() == pytest.approx(blurred.sum(), rel=0.02)


def test_large_int32_is_written_as_float64():
    np.save("in.npy", COUNTS + np.int32(2**30))
    assert "float64" in run_cli("denoise in.npy out.npy --weight 2")


@pytest.mark.parametrize("sigma", [1, 3, 10])
def test_rounding_loss_estimate_matches_true_loss(sigma):
    clean = ndimage.gaussian_filter(load_camera(192), 2) / 2 + 60
    image = Picture(add_noise(clean, sigma).round().astype(np.uint8), "YX")
    result = tva.denoise(image.data, model="filters-small")
    expected = 20 * np.log10(compute_rms(result.round() - clean) / compute_rms(result - clean))
    loss = measure_rounding_loss(image, result, result.round())
    assert loss.decibels == pytest.approx(expected, rel=0.5, abs=0.05)
