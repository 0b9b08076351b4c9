"""``tvarray train``, and the use of its models by the other commands."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import tvarray as tva
from tests.support import requirements
from tests.support.cli import run_cli
from tests.support.samples import (
    add_noise,
    load_astronaut,
    make_blobs,
)
from tvarray.models.serialisation import read_archive
from tvarray.noise.estimator.estimation import load_estimator_weights

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize(
    "options",
    [
        "filters --kind tied --layers 3 --steps 60 --crop 24",
        "weights --kind quadratic --patch 4",
        "weights --steps 20 --patches 4",
    ],
)
def test_trained_model_works_in_info_evaluate_and_denoise(tmp_path, options):
    (tmp_path / "clean").mkdir()
    for seed in range(3):
        Image.fromarray(make_blobs((48, 48), seed).astype(np.uint8)).save(f"clean/{seed}.png")
    output = run_cli(f"train {options} clean model.npz --sigma 15:25 --note 'Generated shapes'")
    assert "Gain over the default on training images (3)" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "model.npz"]
    assert "note: Generated shapes" in run_cli("info model.npz --picture model.png")
    tokens = run_cli("evaluate model.npz clean --sigma 20").split()
    assert float(tokens[-2]) == pytest.approx(20 * np.log10(255 / 20), abs=0.2)
    assert float(tokens[-5]) > 26
    run_cli("denoise clean/0.png out.png --sigma 20 --model model.npz")


def test_train_filters_accepts_paired_stacks(tmp_path):
    for name, sigma in [("clean", 0), ("noisy", 20)]:
        (tmp_path / name).mkdir()
        tifffile.imwrite(f"{name}/a.tif", add_noise(make_blobs((6, 30, 30)), sigma))
    output = run_cli("train filters clean model.npz --noisy noisy --steps 5 --layers 2 --crop 16")
    assert "Gain over the default on held-out images (1): -" in output
    assert tva.load_model("model.npz").info.items() >= {"images": 6, "pairs": True}.items()


def test_evaluate_scores_paired_images(tmp_path):
    clean = make_blobs((64, 64)).astype(np.uint8)
    noisy = add_noise(clean, 10).round().astype(np.uint8)
    for name, image in [("clean", clean), ("noisy", noisy)]:
        (tmp_path / name).mkdir()
        tifffile.imwrite(f"{name}/a.tif", image)
    tokens = run_cli("evaluate auto clean --noisy noisy").split()
    expected = [
        peak_signal_noise_ratio(clean, x, data_range=255) for x in (tva.denoise(noisy), 1.0 * noisy)
    ]
    assert [float(tokens[-5]), float(tokens[-2])] == pytest.approx(expected, abs=0.01)
    assert "Pass --noisy" in run_cli("evaluate auto clean", exit_code=2)


def test_train_estimator_saves_and_fine_tunes(tmp_path):
    requirements.require_module("torch")
    (tmp_path / "photos").mkdir()
    Image.fromarray(load_astronaut().astype(np.uint8)).save("photos/a.png")
    run_cli("train estimator photos first.npz --recordings 12 --steps 2 --note Shapes")
    run_cli("train estimator photos second.npz --recordings 12 --steps 2 --start first.npz")
    (header, first), (_, second) = (
        read_archive(name, "noise estimator") for name in ("first.npz", "second.npz")
    )
    assert header["info"]["note"] == "Shapes"
    assert {n: w.shape for n, w in first.items()} == {
        n: w.shape for n, w in load_estimator_weights().items()
    }
    assert 0 < np.abs(second["embed"] - first["embed"]).max() < 0.01
