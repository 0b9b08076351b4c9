"""PSNR of the models from train_filters and adapt."""

from functools import cache

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose

import tvarray as tva
from tests.support.cli import run_cli
from tests.support.samples import add_noise, compute_gain_db, load_astronaut, make_blobs
from tests.support.training_data import IMAGES, SCENES, SMALL_OPTIONS, STACK_OPTIONS


def add_stripes(image, rng):
    return image + rng.normal(0, 20, (len(image), 1)).astype(np.float32)


def add_row_streaks(clean, seed):
    """Add streaks to 20% of the rows, which is non-stationary noise."""
    rng = np.random.default_rng(seed)
    streaks = rng.normal(0, 25, (len(clean), 1)) * (rng.random((len(clean), 1)) < 0.2)
    return np.float32(add_noise(clean, 6, seed) + streaks)


@pytest.mark.parametrize("kind", ["tied", "untied", "gated"])
def test_training_on_mixed_sizes_improves_on_initialisation(kind):
    reports = []
    model = tva.train_filters(
        IMAGES, sigma=20, kind=kind, steps=150, progress=reports.append, **SMALL_OPTIONS
    )
    assert (reports[-1].step, reports[-1].total, model.kind) == (150, 150, kind)
    assert model.history["validation"][-1] > model.history["validation"][0] + 1
    clean = make_blobs((64, 64), 99)
    image = add_noise(clean, 20)
    assert compute_gain_db(tva.denoise(image, sigma=20, model=model) - clean, image - clean) > 5


def test_training_on_pairs_removes_stripes(rng):
    model = tva.train_filters(
        IMAGES, [add_stripes(image, rng) for image in IMAGES], steps=300, **SMALL_OPTIONS
    )
    clean = make_blobs((64, 64), 99)
    image = add_stripes(clean, rng)
    white = tva.denoise(image, sigma=20, model="filters-small")
    assert compute_gain_db(tva.denoise(image, sigma=20, model=model) - clean, white - clean) > 2


def test_fine_tuning_on_pairs_improves_on_start_model(rng):
    clean, pairs = make_blobs((64, 64), 99), (IMAGES, [add_stripes(image, rng) for image in IMAGES])
    options = {
        "start": "filters-small",
        "steps": 60,
        "crop": 24,
        "validation": [make_blobs((50, 50), 7)],
    }
    tuned = tva.train_filters(
        *pairs, validation_noisy=(add_stripes(x, rng) for x in options["validation"]), **options
    )
    image = add_stripes(clean, rng)
    errors = (tva.denoise(image, sigma=20, model=m) - clean for m in (tuned, "filters-small"))
    assert compute_gain_db(*errors) > 1
    with pytest.raises(ValueError, match="Pass validation_noisy"):
        tva.train_filters(*pairs, **options)
    with pytest.raises(ValueError, match=r"has layers=\d+, got 3"):
        tva.train_filters(*pairs, start="filters-small", layers=3)


@cache
def measure_volume_gains(blob_size):
    """Return the PSNR gains, in dB, of a stack network and of a 2-D network."""
    volumes = [make_blobs((9 + seed, 30, 34), seed, size=blob_size) for seed in range(6)]
    model_3d = tva.train_filters(volumes, steps=80, **STACK_OPTIONS)
    options = STACK_OPTIONS | {"crop": 22}
    model_2d = tva.train_filters(np.concatenate(volumes), steps=80, stride=2, **options)
    clean = make_blobs((11, 41, 40), 99, size=blob_size)
    image = add_noise(clean, 20)
    joint = tva.denoise(image, sigma=20, model=model_3d)
    separate = tva.denoise(image, sigma=20, model=model_2d, axes=(1, 2))
    return [compute_gain_db(result - clean, image - clean) for result in (joint, separate)]


@pytest.mark.parametrize("blob_size", [4, (20, 3, 3)])
def test_training_on_volumes_reduces_noise(blob_size):
    assert min(measure_volume_gains(blob_size)) > 4


XFAIL_ISOTROPIC = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="The gain is −0.22 dB; the minimum is 0.3 dB."
)


@pytest.mark.parametrize("blob_size", [pytest.param(4, marks=XFAIL_ISOTROPIC), (20, 3, 3)])
def test_stack_network_outperforms_2d_network(blob_size):
    gain_3d, gain_2d = measure_volume_gains(blob_size)
    assert gain_3d - gain_2d > 0.3


def test_fine_tuning_starts_from_start_model():
    start, images = tva.load_model("filters-colour"), [load_astronaut()]
    options = {"sigma": 20, "steps": 30, "crop": 24, "batch": 1, "channel_axis": -1}
    tuned = tva.train_filters(images, start=start, validation=images, **options)
    assert tuned.history["validation"][0] > 6
    assert tuned.network.analysis.shape == start.network.analysis.shape


def test_adapt_with_repeats_removes_streaks():
    first, second = (
        [add_row_streaks(s, 10 * repeat + i) for i, s in enumerate(SCENES)] for repeat in (1, 2)
    )
    model = tva.adapt(first[1:], repeats=second[1:], start="filters-small", steps=150, rate=0.003)
    baseline = tva.denoise(first[0], model="filters-small")
    assert compute_gain_db(tva.denoise(first[0], model=model) - SCENES[0], baseline - SCENES[0]) > 1


@pytest.mark.parametrize("rate", [None, 0.001])
def test_adapt_without_repeats_improves_on_start_model(rate):
    images = [add_noise(scene, 60, seed) for seed, scene in enumerate(SCENES)]
    model = tva.adapt(images[1:], start="filters-small", steps=100, rate=rate)
    baseline = tva.denoise(images[0], model="filters-small")
    assert (
        compute_gain_db(tva.denoise(images[0], model=model) - SCENES[0], baseline - SCENES[0]) > 0.1
    )


@pytest.fixture(scope="module")
def paired_case(tmp_path_factory):
    """The path of a model trained on pairs, another image, and its error with the true sigma."""
    images = [add_row_streaks(scene, seed) for seed, scene in enumerate(SCENES)]
    model = tva.train_filters(SCENES[1:], images[1:], start="filters-small", steps=60, batch=4)
    model.save(path := tmp_path_factory.mktemp("paired") / "model.npz")
    result = tva.denoise(images[0], model=path, sigma=np.mean(model.info["sigma"]))
    return path, images[0], result - SCENES[0]


def test_paired_model_needs_no_sigma_at_another_scale(paired_case):
    path, image, known_sigma_error = paired_case
    result = 1000 * tva.denoise(image / 1000, model=path)
    assert compute_gain_db(result - SCENES[0], known_sigma_error) > -1


def test_paired_model_needs_no_sigma(paired_case, tmp_path):
    path, image, known_sigma_error = paired_case
    model = tva.load_model(path)
    assert compute_gain_db(tva.denoise(image, model=model) - SCENES[0], known_sigma_error) > -0.2
    tifffile.imwrite(tmp_path / "in.tif", image)
    names = [str(tmp_path / name) for name in ("in.tif", "out.tif")]
    run_cli(["denoise", *names, "--model", str(path)])
    assert_allclose(tifffile.imread(names[1]), tva.denoise(image, model=model), atol=1e-3)
