import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support.samples import add_noise, compute_rms, make_blobs
from tests.support.training_data import SCENES

QUICK_OPTIONS = {"start": "filters-small", "steps": 2}


def test_adapt_uses_seed_reports_progress_and_resumes(tmp_path):
    image, options = (
        add_noise(SCENES[0], 20),
        QUICK_OPTIONS | {"steps": 4, "checkpoint": tmp_path / "state"},
    )

    def raise_interrupt(progress):
        if progress.step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tva.adapt(image, **options, progress=raise_interrupt)
    reports = []
    resumed = tva.adapt(image, **options, progress=reports.append)
    uninterrupted, reseeded = (
        tva.adapt(image, **QUICK_OPTIONS | {"steps": 4}, seed=seed) for seed in (0, 1)
    )
    assert [progress.step for progress in reports] == [3, 4]
    assert_array_equal(resumed.history["loss"][-1], uninterrupted.history["loss"][-1])
    assert reseeded.history["loss"][-1] != uninterrupted.history["loss"][-1]


def test_adapt_without_gain_returns_start_network(monkeypatch):
    def train_and_degrade(**arguments):
        network = arguments["start"].network
        return replace(
            arguments["start"], network=replace(network, synthesis=network.synthesis / 2)
        )

    monkeypatch.setattr(sys.modules[tva.adapt.__module__], "train_filters", train_and_degrade)
    model = tva.adapt(add_noise(SCENES[0], 20), **QUICK_OPTIONS)
    assert model.info["held_out_gain"] < -1
    assert_array_equal(model.network.synthesis, tva.load_model("filters-small").network.synthesis)


@pytest.mark.parametrize(
    ("shape", "axis_options", "planes", "colour_count"),
    [
        ((40, 48, 3), {"channel_axis": -1}, 1, 3),
        ((2, 40, 48), {"channel_axis": 0}, 1, 1),
        ((40, 48, 9), {"time_axis": 2}, 2, 1),
        ((9, 40, 48), {"spacing": (3, 1, 1)}, 2, 1),
    ],
)
def test_adapt_selects_start_model_by_layout(shape, axis_options, planes, colour_count):
    clean = make_blobs(shape)
    image = add_noise(clean, 20)
    image[1, 4, 1] = np.nan
    model = tva.adapt([image], steps=1, **axis_options)
    assert (model.network.cells.planes, model.channels) == (planes, colour_count)
    assert compute_rms(np.nan_to_num(tva.denoise(image, model=model, **axis_options) - clean)) < 15


@pytest.mark.parametrize(
    ("images", "repeats", "message"),
    [
        ([np.ones((40, 40))], None, "no noise"),
        ([add_noise(SCENES[0], 5)], [add_noise(SCENES[1], 5, 2)], "same static scene"),
        ([add_noise(SCENES[0], 5)], [add_noise(SCENES[0], 5)], "same noise"),
        ([add_noise(SCENES[0], 5)], True, "two or more"),
        ([SCENES[0]], [SCENES[0][1:]], "same shape"),
        ([SCENES[0]], SCENES[:2], "must contain 1 images"),
        ([SCENES[0], np.ones((9, 9, 9))], None, "same axes"),
        ([], None, "at least one"),
    ],
)
def test_adapt_rejects_invalid_arguments(images, repeats, message):
    with pytest.raises(ValueError, match=message):
        tva.adapt(images, repeats=repeats, **QUICK_OPTIONS)
