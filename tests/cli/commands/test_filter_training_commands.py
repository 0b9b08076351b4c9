import numpy as np
import pytest
import tifffile

import tvarray as tva
from tests.support.cli import run_cli
from tests.support.samples import add_noise
from tests.support.training_data import SCENES, VOLUMES
from tvarray.models.filters.space_to_depth import CellLayout


@pytest.mark.parametrize("axes", ["ZYX", "TYX", "YXZ"])
def test_train_filters_command_trains_on_stacks(tmp_path, monkeypatch, axes):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean").mkdir()
    np.save("clean/0.npy", np.moveaxis(VOLUMES[0], 0, 2 * (axes == "YXZ")))
    options = f"--axes {axes} --sigma 20 --steps 2 --crop 14 --batch 2"
    run_cli(f"train filters clean m.npz --planes 4 --filters 20 --size 4 --layers 2 {options}")
    run_cli(f"train filters clean tuned.npz --start m.npz {options}")
    assert tva.load_model("tuned.npz").network.cells == CellLayout(2, 4)


@pytest.mark.usefixtures("temporary_working_directory")
@pytest.mark.parametrize(
    ("arguments", "target_type"),
    [("one", "results"), ("one --repeats two", "repeats"), ("series.tif --still", "repeats")],
)
def test_adapt_command_selects_training_target(tmp_path, arguments, target_type):
    recordings = np.array([add_noise(SCENES[0], 20, seed) for seed in range(4)])
    tifffile.imwrite("series.tif", recordings, imagej=True, metadata={"axes": "TYX"})
    for directory, recording in zip(("one", "two"), recordings, strict=False):
        (tmp_path / directory).mkdir()
        tifffile.imwrite(f"{directory}/a.tif", recording)
    output = run_cli(f"adapt {arguments} m.npz --start filters-small --steps 2")
    assert "Held-out gain over filters-small" in output
    assert tva.load_model("m.npz").info["adapted"] == target_type
    assert not (tmp_path / "m.npz.checkpoint").exists()
