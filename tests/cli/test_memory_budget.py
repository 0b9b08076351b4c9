"""The --memory limit. The limit itself forces tiling, so `force_tiling` is not needed."""

import re
import tracemalloc

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.cli import list_files, run_cli
from tests.support.samples import add_noise, load_camera

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

EXTENSIONS = ("png", "nii.gz", "mrc", "h5", "nrrd")


def mark_excess_peak(extension, megabytes):
    reason = f"The peak is {megabytes} MB; --memory 100MB allows 25 MB besides the libraries."
    mark = pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)
    return pytest.param(extension, "100MB", 25e6, marks=mark)


@pytest.mark.parametrize(
    ("extension", "limit", "max_bytes"),
    [(extension, "140MB", 35e6) for extension in EXTENSIONS]
    + [mark_excess_peak(extension, 25.3) for extension in EXTENSIONS],
)
def test_peak_memory_is_within_limit(extension, limit, max_bytes):
    requirements.require_module("dask")
    tva.write(f"in.{extension}", add_noise(np.full((1500, 1500), 100), 20).astype(np.uint8))
    command = f"denoise in.{extension} out.{extension} --weight 2 --overwrite --keep-type"
    run_cli(command)  # Load the libraries and the kernels before tracing.
    expected = tva.read(f"out.{extension}").values
    tracemalloc.start()
    try:
        assert "in chunks" in run_cli(f"{command} --memory {limit}")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < max_bytes
    assert abs(tva.read(f"out.{extension}").values - expected.astype(int)).max() <= 1


def test_chunked_run_keeps_alpha(rng):
    requirements.require_module("dask")
    imagecodecs.imwrite("in.png", pixels := rng.integers(0, 255, (200, 210, 4), np.uint8))
    assert "in chunks" in run_cli("denoise in.png out.png --weight 9 --memory 4MB")
    result = imagecodecs.imread("out.png")
    assert_array_equal(result[..., 3], pixels[..., 3])
    assert abs(result[..., :3] - tva.denoise_tv(pixels[..., :3], 9, channel_axis=2)).max() < 1.5


def test_read_error_reports_sufficient_limit():
    tva.write("in.nii.gz", np.zeros((1000, 1000), np.uint8))
    command = "denoise in.nii.gz out.npy --weight 1 --memory"
    required_limit = re.search(r"needs ([\d,]+) bytes", run_cli(f"{command} 1MB", 1))[1]
    assert list_files() == ["in.nii.gz"]
    run_cli(f"{command} {required_limit.replace(',', '')}")


@pytest.mark.parametrize(
    ("side", "options", "limit"),
    [(64, "--weight 20", "10kB"), (192, "--model filters-small --sigma 20", "100kB")],
)
def test_tile_error_reports_sufficient_limit(side, options, limit):
    requirements.require_module("dask")
    np.save("in.npy", add_noise(load_camera(side), 20))
    command = f"denoise in.npy out.npy {options} --memory"
    required_limit = re.search(r"needs ([\d,]+) bytes", run_cli(f"{command} {limit}", 1))[1]
    assert "in chunks" in run_cli(f"{command} {required_limit.replace(',', '')}")


def test_input_larger_than_scratch_disk_is_rejected():
    requirements.require_module("zarr").create_array(
        "in.zarr", shape=(2**30, 2**30), dtype="u1", chunks=(9, 9)
    )
    assert "bytes of scratch files" in run_cli("denoise in.zarr out.zarr", 1)
