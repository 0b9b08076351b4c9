import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.samples import add_noise, compute_gain_db, load_astronaut
from tests.support.training_data import IMAGES, SMALL_OPTIONS, STACK_OPTIONS, VOLUMES
from tvarray.backend import to_host


def assert_same_model(model, other):
    for name, array in (model.arrays | model.history).items():
        assert_array_equal(array, (other.arrays | other.history)[name])


def test_tied_kind_has_published_architecture():
    network = tva.train_filters(IMAGES, sigma=20, kind="tied", steps=2).network
    assert network.analysis.shape == (10, 9, 1, 6, 6)
    assert_array_equal(network.synthesis[:-1], network.analysis[1:])
    assert len(np.unique(network.threshold)) == 1


def test_training_matches_numpy_in_each_library(each_library):
    options = {"sigma": 20, "layers": 2, "crop": 8, "batch": 1, "steps": 2, "filters": 3, "size": 2}
    model = tva.train_filters(
        map(each_library.array, IMAGES), backend=each_library.backend, **options
    )
    expected = tva.train_filters(IMAGES, **options)
    assert_allclose(model.history["validation"], expected.history["validation"], atol=1e-3)


def test_stack_training_and_inference_match_numpy_in_each_library(each_library):
    options = STACK_OPTIONS | {"steps": 2, "filters": 3, "crop": (2, 4, 5), "batch": 1}
    model = tva.train_filters(
        map(each_library.array, VOLUMES), backend=each_library.backend, **options
    )
    expected = tva.train_filters(VOLUMES, **options)
    assert_allclose(model.history["validation"], expected.history["validation"], atol=1e-3)
    image = add_noise(VOLUMES[0][:5, :9, :12], 20)
    result = model.apply(each_library.array(image), 20, backend=each_library.backend)
    assert_allclose(to_host(result), model.apply(image, 20), atol=1e-3)


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    def raise_interrupt(progress):
        if progress.step == 17:
            raise KeyboardInterrupt

    options = {"sigma": (10, 30), "steps": 40, "seed": 3, **SMALL_OPTIONS}
    with pytest.raises(KeyboardInterrupt):
        tva.train_filters(IMAGES, checkpoint=tmp_path / "run", progress=raise_interrupt, **options)
    with pytest.raises(ValueError, match="different seed"):
        tva.train_filters(IMAGES, checkpoint=tmp_path / "run", **options | {"seed": 4})
    reports = []
    resumed = tva.train_filters(
        IMAGES, checkpoint=tmp_path / "run", progress=reports.append, **options
    )
    assert [progress.step for progress in reports] == list(range(17, 41))
    assert_same_model(resumed, tva.train_filters(IMAGES, **options))


def test_divergence_stops_training_and_keeps_best_model():
    with pytest.warns(tva.DivergenceWarning, match="rate below"):
        model = tva.train_filters(IMAGES, sigma=20, steps=200, rate=1e3, **SMALL_OPTIONS)
    assert model.history["step"][-1] < 200
    image = add_noise(IMAGES[0], 20)
    assert (
        compute_gain_db(tva.denoise(image, sigma=20, model=model) - IMAGES[0], image - IMAGES[0])
        > 2
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clean": []}, "at least one image"),
        ({"clean": IMAGES[0]}, r"Pass \[clean\]"),
        ({"clean": [load_astronaut()]}, "channel_axis=-1"),
        ({"clean": [np.zeros((5,) * 4)]}, "of 2 or 3 axes"),
        ({"planes": 4}, "planes=4 requires stacks"),
        ({"stride": 3}, "stride must be 1 or 2 or 4"),
        ({"stride": 2, "size": 5}, "multiple of the stride"),
        ({"crop": (4, 4, 4)}, "one for each of 2 axes"),
        ({"clean": [np.full((5, 5), np.nan)]}, r"clean\[0\] has NaN"),
        ({"sigma": None}, "Pass noisy images, or sigma"),
        ({"sigma": (3, 1)}, "lowest, highest"),
        ({"noisy": IMAGES[:2]}, "must contain 6 images"),
        ({"noisy": IMAGES[::-1]}, r"noisy\[0\] must have the size"),
        ({"noisy": IMAGES, "sigma": None}, "has no noise"),
        ({"kind": "deep"}, "kind must be"),
        ({"size": 99}, "size must be an integer, from 2 to 16"),
    ],
)
def test_train_filters_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        tva.train_filters(**{"clean": IMAGES, "sigma": 20} | arguments)
