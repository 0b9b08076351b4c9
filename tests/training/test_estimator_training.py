"""The noise estimator's training examples, its loss, and the migration of its files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import requirements
from tests.support.samples import add_noise, load_camera
from tvarray.backend import Backend
from tvarray.noise.estimator.features import build_transpose_permutation, compute_features
from tvarray.noise.estimator.network import LAYER_SHAPES
from tvarray.training.estimator.dataset import Example, get_sampler
from tvarray.training.estimator.migration import migrate_weights


def compute_mean_features(image):
    sampler = get_sampler(image.shape)
    patches = sampler.split_patches(sampler.take_sample(image[None, None]))
    return compute_features(Backend(), patches, sampler).values[0].mean(axis=0)


def test_permutation_gives_features_of_transposed_stack():
    stack = add_noise(np.stack([load_camera(64)] * 2), 10)
    transposed = compute_mean_features(stack.mT)[build_transpose_permutation()]
    assert_allclose(transposed, compute_mean_features(stack), atol=0.1)


@pytest.mark.parametrize(("variance", "expected"), [(1e-6, 1), (1.0, 0.91), (1e4, 10)])
def test_result_error_matches_wiener_filter(variance, expected):
    """With 10 times the noise's power, the signal is kept whole, Wiener-filtered, or erased."""
    torch = requirements.require_module("torch")
    from tvarray.training.estimator.loss import compute_result_error

    labels = dict.fromkeys(Example._fields) | {
        "signal": torch.full((1, 4, 24), np.log(10)),
        "variance": torch.ones(1, 4),
        "is_valid": torch.ones(1, 4),
        "spectrum": torch.ones(1, 121),
    }
    prediction = Example(**labels)._replace(spectrum=torch.zeros(1, 121))
    error = compute_result_error(prediction, Example(**labels), torch.full((1, 4, 1), variance))
    assert error.exp().item() == pytest.approx(expected, rel=0.02)


def test_migration_keeps_each_weight_of_file_without_texture_features(rng):
    old_shapes = {name: shape for name, shape in LAYER_SHAPES.items() if name != "summary"}
    old_shapes |= {"embed": (18, 48), "verdicts_out": (128, 6)}
    for prefix in ("first", "later"):
        old_shapes |= {f"{prefix}.excess": (108, 48), f"{prefix}.spectra": (628, 128)}
    old = {name: 1 + rng.random((1 + n, m)) for name, (n, m) in old_shapes.items()}
    new = migrate_weights(old)
    assert {name: (len(w) - 1, w.shape[1]) for name, w in new.items()} == LAYER_SHAPES
    for name, weights in old.items():
        assert_array_equal(new[name][new[name] != 0], weights.ravel())
    # The 54 bands of the difference between planes follow the plane's 54 and its 25 floor bands.
    assert_array_equal(new["later.excess"][80:134], old["later.excess"][55:])
    assert_array_equal(new["later.spectra"][513:729], old["later.spectra"][413:])
