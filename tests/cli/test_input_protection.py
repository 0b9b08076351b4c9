"""No run replaces a file that it reads, except an input with its own result."""

from pathlib import Path

import numpy as np
import pytest

import tvarray as tva
from tests.support import requirements
from tests.support.cli import list_files, run_cli

pytestmark = pytest.mark.usefixtures("input_files")


@pytest.fixture
def input_files(temporary_working_directory, rng):
    for directory in ("in", "out"):
        Path(directory).mkdir()
    for name in ("in/a.png", "in/b.png", "mask.png"):
        tva.write(name, rng.integers(0, 200, (24, 24), "u1"))
    tva.write("psf.png", np.pad(np.full((3, 3), 9, "u1"), 1))
    tva.load_model("local-tv").save("model.npz")
    Path("alias").symlink_to("in")
    Path("hard.png").hardlink_to("in/a.png")
    for name in ("link.png", "link.csv", "link.npz"):
        Path(name).symlink_to("in/a.png")
    Path("model.png").symlink_to("model.npz")
    Path("out/a.png").symlink_to("../in/b.png")


def read_files():
    return {name: Path(name).read_bytes() for name in list_files()}


@pytest.mark.parametrize(
    "command",
    [
        "denoise in/a.png link.png",
        "denoise link.png in/a.png",
        "denoise in/a.png hard.png",
        "denoise in alias",
        "denoise in out",
        "denoise in in/a.png --stack --axes YXS",
        "denoise in/a.png mask.png --mask mask.png",
        "denoise in/a.png mask.png --sigma-map mask.png",
        "denoise in/a.png model.png --model model.npz",
        "denoise in/a.png new.png --report link.csv",
        "denoise in/a.png new.png --compare hard.png",
        "denoise in/a.png new.png --save-sigma-map link.png",
        "denoise in new.tif --stack --compare in/b.png",
        "deconvolve in/a.png psf.png --psf psf.png",
        "deconvolve in/a.png new.png --psf psf.png --compare psf.png",
        "info in/a.png --picture hard.png",
        "info model.npz --picture model.png",
        "adapt in link.npz",
        "train weights in link.npz --sigma 5",
    ],
)
def test_output_that_is_an_input_is_rejected(command):
    before = read_files()
    output = run_cli(f"{command} --overwrite", 1)
    assert any(text in output for text in ("is an input", "other than the", "would overwrite"))
    assert read_files() == before


@pytest.mark.parametrize("arguments", ["in/a.png ./in/a.png", "in in", "in in --stack"])
def test_input_is_replaced_by_its_own_result(arguments):
    before = read_files()
    run_cli(f"denoise {arguments} --weight 9 --keep-type --overwrite")
    after = read_files()
    assert (after["in/a.png"] != before["in/a.png"], after["hard.png"]) == (
        True,
        before["hard.png"],
    )


def test_hdf5_inputs_are_compared_by_dataset():
    h5py = requirements.require_module("h5py")
    with h5py.File("a.h5", "w") as file:
        file["raw"], file["old"], file["psf"] = np.eye(16), np.eye(16), np.ones((3, 3))
        file["alias"] = h5py.SoftLink("/psf")
    Path("link.h5").symlink_to("a.h5")
    for arguments in ("link.h5/raw --psf a.h5/psf", "a.h5/psf --psf a.h5/alias"):
        assert "is an input" in run_cli(f"deconvolve a.h5/raw {arguments} --overwrite", 1)
    run_cli("denoise a.h5/raw link.h5/old --weight 1 --overwrite")


def test_write_rejects_link_to_like():
    with pytest.raises(ValueError, match="which is an input"):
        tva.write("link.png", np.zeros((24, 24), "u1"), like="in/a.png", overwrite=True)
    tva.write("in/a.png", np.zeros((24, 24), "u1"), like="in/a.png", overwrite=True)


@pytest.mark.parametrize("option", ["", "--memory 2MB"])
@pytest.mark.parametrize("command", ["denoise", "deconvolve --psf psf.png"])
def test_non_finite_result_replaces_nothing(command, option, monkeypatch):
    array_module = requirements.require_module("dask.array") if option else np
    np.save("a.npy", np.ones((400, 400), "f4"))
    result = np.ones((400, 400), "f4")
    result[-1, 5] = np.nan
    run_job = "tvarray.pipeline.execution.ExecutionPlan.run_job"
    monkeypatch.setattr(run_job, lambda *_, **__: array_module.asarray(result))
    before = read_files()
    output = run_cli(f"{command} a.npy a.npy --weight 1 --overwrite {option}", 1)
    assert "nan at index (399, 5)" in output
    assert (read_files(), "in chunks" in output) == (before, bool(option))
