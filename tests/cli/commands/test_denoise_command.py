"""The options of ``tvarray denoise``."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.cli import run_cli, write_grey_png
from tests.support.samples import (
    add_noise,
    compute_gain_db,
    load_camera,
    make_blobs,
    make_cells,
)

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def test_denoise_works_with_defaults(tmp_path):
    pixels = write_grey_png("in.png")
    output = run_cli("denoise in.png out.png --compare both.png")
    assert output.startswith("in.png: YX 128×128 uint8; noise 1")
    assert (
        compute_gain_db(imagecodecs.imread("out.png") - load_camera(), pixels - load_camera()) > 4
    )
    assert imagecodecs.imread("both.png").shape[1] > 3 * 128
    assert len(list(tmp_path.iterdir())) == 3


def test_planar_model_requires_volume_labelled_as_time_series():
    np.save("in.npy", add_noise(make_blobs((5, 20, 20)), 20))
    assert "replace Z with T in --axes" in run_cli(
        "denoise in.npy out.npy --model filters-small", 1
    )
    run_cli("denoise in.npy out.npy --model filters-small --axes TYX")


def test_axes_and_spacing_options_override_file(rng):
    volume = rng.normal(size=(3, 8, 9))
    np.save("in.npy", volume)
    assert "Name them with --axes" in run_cli("denoise in.npy out.npy", 1)
    run_cli("denoise in.npy out.npy --axes zyx --spacing 4,2,2 --weight 0.3 --device cpu")
    assert_array_equal(
        np.load("out.npy"), tva.denoise_tv(volume, 0.3, axes=(0, 1, 2), spacing=(2, 1, 1))
    )


def test_time_series_frames_share_noise_estimate():
    series = np.stack([add_noise(load_camera(48), 10, seed) for seed in range(4)]).astype(
        np.float32
    )
    tva.write("in.tif", series, axes="TYX")
    run_cli("denoise in.tif out.tif --model tv")
    assert_allclose(tva.read("out.tif"), tva.denoise(series, time_axis=0, model="tv"), atol=0.01)
    assert tva.read("out.tif").history["noise"]["sigma"] == pytest.approx(10, rel=0.2)
    run_cli("denoise in.tif independent.tif --model tv --axes QYX")
    assert len(tva.read("independent.tif").history["noise"]["sigma"]) == 4


def test_gain_and_offset_define_camera_noise(rng):
    clean = 100 + 4 * 5 * make_cells((128, 128))
    image = np.float32(rng.normal(100 + 4 * rng.poisson((clean - 100) / 4), 6))
    tifffile.imwrite("in.tif", image)
    run_cli("denoise in.tif known.tif --gain 4 --offset 100 --sigma 6")
    known = tifffile.imread("known.tif")
    assert_allclose(known, tva.denoise(image, sigma=tva.Noise(6, gain=4, level=100)), atol=1e-3)
    assert "gain 4" in run_cli("denoise in.tif out.tif --gain 4 --offset 100")
    assert compute_gain_db(tifffile.imread("out.tif") - clean, known - clean) > -0.2


@pytest.mark.parametrize("option", ["outliers", "rician"])
def test_noise_flags_are_passed_to_denoise(rng, option):
    image = np.abs(add_noise(load_camera(), 10)) + np.float32(3000) * (
        rng.random((128, 128)) < 0.01
    )
    image[:9, :9] = np.nan
    tifffile.imwrite("in.tif", image)
    assert "hot or dead pixels" in run_cli(f"denoise in.tif out.tif --{option} --compare both.png")
    assert_allclose(tifffile.imread("out.tif"), tva.denoise(image, **{option: True}), atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--offset 3", "--offset requires --gain"),
        ("--weight 3 --outliers", "--weight cannot be combined"),
    ],
)
def test_denoise_rejects_ineffective_options(options, message):
    tifffile.imwrite("in.tif", load_camera(16))
    assert message in run_cli(f"denoise in.tif out.tif {options}", 2)
