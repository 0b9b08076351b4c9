"""The command line on files that exceed --memory."""

import time
import tracemalloc

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.cli import run_cli
from tests.support.samples import add_noise, compute_rms, load_camera, make_blobs, make_cells
from tvarray.cli.memory_budget import MemoryBudget
from tvarray.io import history

VOLUME = add_noise(1000 + make_blobs((2, 40, 70, 60), size=(0, 2, 4, 4)), 20).astype(np.uint16)


@pytest.fixture(autouse=True)
def _write_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metadata = {"axes": "TZYX", "spacing": 2, "unit": "um"}
    tifffile.imwrite("in.tif", VOLUME, imagej=True, resolution=(1, 1), metadata=metadata)


def assert_matches_in_memory(result):
    expected = tva.denoise_tv(VOLUME, 10, axes=(1, 2, 3), spacing=(2, 1, 1))
    assert result.dtype == np.uint16
    assert abs(result - expected).max() < 1.5


@pytest.mark.parametrize("memory", ["16MB", "40MB"], ids=["tiles", "complete-items"])
def test_tiff_and_npy_are_streamed(tmp_path, memory):
    assert "in chunks" in run_cli(f"denoise in.tif out.tif --weight 10 --memory {memory}")
    with tifffile.TiffFile("out.tif") as tiff:
        assert_matches_in_memory(tiff.asarray())
        assert tiff.imagej_metadata["spacing"] == 2
    tifffile.imwrite("compressed.tif", VOLUME, compression="zlib", metadata={"axes": "TZYX"})
    run_cli(f"denoise compressed.tif out.npy --weight 10 --memory {memory} --spacing 2,1,1")
    assert_matches_in_memory(np.load("out.npy"))
    assert not list(tmp_path.glob(".*"))


def test_ome_zarr_preserves_axes_and_scales():
    zarr = requirements.require_module("zarr")
    run_cli("denoise in.tif in.zarr --weight 0")
    assert_array_equal(zarr.open("in.zarr")["0"], VOLUME)
    (image,) = zarr.open("in.zarr").attrs["ome"]["multiscales"]
    assert [axis["name"] for axis in image["axes"]] == list("tzyx")
    assert_allclose(image["datasets"][0]["coordinateTransformations"][0]["scale"], [1, 2, 1, 1])
    assert "spacing 2:1:1" in run_cli("denoise in.zarr out.zarr --weight 10 --memory 16MB")
    assert_matches_in_memory(zarr.open("out.zarr")["0"][...])
    input_attrs, output_attrs = (zarr.open(name).attrs.asdict() for name in ("in.zarr", "out.zarr"))
    # Only the processing history differs.
    assert output_attrs | {history.KEY: None} == input_attrs | {history.KEY: None}
    assert "Pass --overwrite" in run_cli("denoise in.zarr out.zarr", 1)


def test_info_reads_ome_zarr_version_0_2():
    group = requirements.require_module("zarr").create_group("in.zarr", zarr_format=2)
    group.attrs["multiscales"] = [{"version": "0.2", "datasets": [{"path": "0"}]}]
    group.create_array("0", data=VOLUME[None])
    assert "TCZYX 1×2×40×70×60" in run_cli("info in.zarr")


def test_chunked_volume_matches_in_memory_result():
    np.save("in.npy", image := add_noise(20 * make_cells((13, 23, 1201)), 20))
    assert "in chunks" in run_cli("denoise in.npy out.npy --sigma 20 --memory 100MB")
    assert_allclose(np.load("out.npy"), tva.denoise(image, sigma=20), atol=0.01)


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="The smallest tile needs 76 MB at depth 33 and 85 MB at depth 37; the limit is 20 MB",
)
@pytest.mark.parametrize("depth", [33, 37])  # The last group of planes spans two tiles.
def test_blend_in_depth_tiles_matches_in_memory_result(depth):
    np.save("in.npy", image := add_noise(20 * make_cells((depth, 64, 56)), 20))
    assert "in chunks" in run_cli("denoise in.npy out.npy --sigma 20 --memory 20MB")
    assert_allclose(np.load("out.npy"), tva.denoise(image, sigma=20), atol=0.2)


def test_local_weights_and_photon_noise_have_no_seams(rng):
    np.save("in.npy", image := rng.poisson(10 * make_cells((100, 64, 56))).astype(np.float32))
    assert "in chunks" in run_cli("denoise in.npy out.npy --model local-tv --memory 70MB")
    expected = tva.denoise(image, model="local-tv")
    assert abs(np.load("out.npy") - expected).max() < 0.05 * compute_rms(image - expected)


def test_chunked_batch_estimates_noise_per_item():
    images = np.stack([add_noise(load_camera(64), sigma) for sigma in range(5, 45, 2)])
    np.save("in.npy", images)
    assert "in chunks" in run_cli("denoise in.npy out.npy --axes QYX --memory 16MB")
    assert_allclose(np.load("out.npy"), tva.denoise(images, axes=(1, 2)), atol=0.01)


EXCEEDS_LIMIT = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="The peak is 32.8 MB; a limit of 120 MB allows 30 MB for arrays",
)


@pytest.mark.parametrize(
    ("shape", "option", "megabytes"),
    [
        ((700, 700), "", 120),
        ((700, 700), "", 200),
        pytest.param((160,) * 3, "--weight 10", 120, marks=EXCEEDS_LIMIT),
        ((160,) * 3, "--weight 10", 200),
    ],
)
def test_peak_memory_stays_within_limit(shape, option, megabytes):
    np.save("in.npy", add_noise(np.zeros(shape), 20))
    budget = MemoryBudget(megabytes * 1e6)
    command = f"denoise in.npy out.npy --memory {megabytes}MB --overwrite {option}"
    run_cli(command)  # Exclude the memory for imports and compilation.
    tracemalloc.start()
    try:
        run_cli(command)
        assert budget.can_fit(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def test_corrupt_chunk_is_reported_in_one_line(tmp_path):
    zarr = requirements.require_module("zarr")
    zarr.create_array("in.zarr", data=VOLUME[0], chunks=(8, 70, 60))
    (tmp_path / "in.zarr/c/4/0/0").write_bytes(b"cut")
    output = run_cli("denoise in.zarr out.zarr --weight 10 --memory 16MB", 1)
    assert "in.zarr is truncated" in output.splitlines()[-1]


def test_write_failure_waits_for_running_tasks(tmp_path, monkeypatch):
    started, finished = [], []

    def write_chunk(store, key, values):
        started.append(key)
        if started[0] is key:
            time.sleep(1)
        finished.append(key)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tvarray.storage.chunk_store._StoredResult.__setitem__", write_chunk)
    monkeypatch.setattr("tvarray.cli.memory_budget.count_usable_cpus", lambda: 2)
    monkeypatch.setattr("tvarray.cli.memory_budget.TASK_BYTES", 1)
    assert "No space" in run_cli("denoise in.tif out.zarr --weight 1 --memory 16MB", 1)
    assert len(finished) == len(started) > 1
    assert [path.name for path in tmp_path.iterdir()] == ["in.tif"]


def test_failed_run_preserves_existing_output(tmp_path):
    zarr, image = requirements.require_module("zarr"), add_noise(load_camera(400), 20)
    zarr.create_array("out.zarr", data=np.ones((2, 2)), zarr_format=2)
    image[-1, -1] = np.inf
    zarr.create_array("in.zarr", data=image, zarr_format=2)
    assert "infinite" in run_cli("denoise in.zarr out.zarr --sigma 20 --memory 24MB --overwrite", 1)
    assert_array_equal(zarr.open("out.zarr"), np.ones((2, 2)))
    assert not list(tmp_path.glob(".*"))
