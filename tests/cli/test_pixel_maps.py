"""--mask, --nodata, --sigma-map and --save-sigma-map."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.cli import run_cli

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize(
    "command",
    [
        "denoise --sigma 10 --model tv --compare figure.png",
        "denoise --sigma 10 --model tv --memory 10MB",
        "denoise --weight 20",
        "denoise --weight 20 --memory 2MB",
        "deconvolve --psf psf.npy --sigma 10 --model tv",
        "deconvolve --psf psf.npy --weight 20",
    ],
)
def test_missing_pixels_are_ignored_and_written_unchanged(command, rng):
    if is_chunked := "--memory" in command:
        requirements.require_module("dask")
    values = rng.normal(1000, 10, (160, 160) if is_chunked else (48, 48)).astype("u2")
    mask = np.zeros(values.shape, "u1")
    mask[:9, :9] = mask[20] = 255
    values[mask > 0] = rng.integers(0, 60000, np.count_nonzero(mask))
    values[30:35, 30:35] = values[40, 5] = 800
    is_missing = (mask > 0) | (values == 800)
    np.save("psf.npy", np.outer([1, 6, 1], [1, 6, 1]))
    np.save("in.npy", values)
    tva.write("mask.png", mask)
    output = run_cli(f"{command} in.npy out.npy --mask mask.png --nodata 800")
    assert ("in chunks" in output, " backend" in output) == (is_chunked, True)
    assert_array_equal(np.load("out.npy")[is_missing], values[is_missing])
    assert abs(np.load("out.npy")[~is_missing] - 1000.0).max() < 20


@pytest.mark.parametrize(("axes", "name"), [("YXS", "m.png"), ("YXS", "m.npy"), ("TYX", "m.png")])
def test_plane_mask_is_broadcast_along_other_axes(axes, name, rng):
    values, mask = rng.integers(0, 255, (4, 4, 4), "u1"), np.tri(4, k=-1, dtype="u1")
    tifffile.imwrite("in.tif", values, photometric="rgb" if "S" in axes else "minisblack")
    tva.write(name, mask)
    run_cli(f"denoise in.tif out.tif --axes {axes} --mask {name} --sigma 200 --model tv --float")
    is_unchanged = (tifffile.imread("out.tif") == values).all(axis=2 if "S" in axes else 0)
    assert_array_equal(is_unchanged, mask)


def test_nodata_is_declared_in_the_output(rng):
    h5py = requirements.require_module("h5py")
    np.save(
        "in.npy", values := rng.poisson(0.5, (32, 32)).astype("u1") + np.eye(32, dtype="u1") * 9
    )
    run_cli("denoise in.npy out.h5 --nodata 1 --sigma 1 --model tv --keep-type")
    with h5py.File("out.h5") as file:
        assert_array_equal(file["data"][:] == file["data"].attrs["_FillValue"], values == 1)


@pytest.mark.parametrize(
    ("option", "message", "exit_code"),
    [
        ("--mask small.npy", "--mask must broadcast to the image", 1),
        ("--sigma-map small.npy", "--sigma-map must broadcast to the image", 1),
        ("--nodata -1", "not a value of the image's type uint8", 1),
        ("--save-sigma-map out.npy", "other than OUTPUT", 1),
        ("--save-sigma-map sigma.png", "PNG cannot hold", 1),
        ("--sigma-map in.npy --sigma 1", "cannot be combined", 2),
        ("--save-sigma-map sigma.npy --weight 1", "cannot be combined", 2),
    ],
)
def test_invalid_option_is_rejected_before_writing(option, message, exit_code, tmp_path):
    np.save("in.npy", np.ones((8, 8), "u1"))
    np.save("small.npy", np.ones((8, 7), "u1"))
    assert message in run_cli(f"denoise in.npy out.npy {option}", exit_code)
    assert not (tmp_path / "out.npy").exists()


@pytest.mark.parametrize("option", ["", "--memory 10MB"])
def test_sigma_map_is_used_and_saved(option, rng, monkeypatch):
    if option:
        monkeypatch.setattr("tvarray.cli.pixel_maps.MAX_MAP_FRACTION", 1e-6)
        requirements.require_module("dask")
    sigma = np.tile(np.linspace(2, 20, 160, dtype="f4"), (160, 1))
    np.save("sigma.npy", sigma)
    np.save("in.npy", noisy := rng.normal(100, sigma).astype("f4"))
    maps = "--sigma-map sigma.npy --save-sigma-map saved.tif"
    output = run_cli(f"denoise in.npy out.npy --model tv {maps} {option}")
    assert ("in chunks" in output) == bool(option)
    assert np.std(np.load("out.npy") - tva.denoise(noisy, sigma=sigma, model="tv")) < 0.3
    assert_allclose(tifffile.imread("saved.tif"), sigma, rtol=1e-3)


def test_saved_sigma_map_follows_photon_noise(rng):
    clean = np.tile(np.linspace(50, 800, 128), (128, 1))
    tva.write("in.tif", rng.poisson(clean).astype("u2"))
    run_cli("denoise in.tif out.tif --model tv --save-sigma-map sigma.tif")
    sigma = tifffile.imread("sigma.tif")
    assert sigma.dtype == np.float32
    assert np.median(abs(sigma / np.sqrt(clean) - 1)) < 0.1
