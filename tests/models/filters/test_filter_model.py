"""Inference with FilterModel: libraries, tiles, axes and invariants."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, load_astronaut, load_camera, make_blobs
from tests.support.training_data import STACK_OPTIONS, VOLUMES
from tvarray.backend import to_host


@pytest.fixture(scope="module")
def stack_model():
    return tva.train_filters(VOLUMES, steps=80, **STACK_OPTIONS)


def test_apply_matches_denoise_in_each_library(each_library):
    image, model = add_noise(load_camera(20), 20), tva.load_model("filters-small")
    result = model.apply(each_library.array(image), 20, backend=each_library.backend)
    assert_allclose(to_host(result), tva.denoise(image, sigma=20, model=model), atol=1e-3)


@pytest.mark.parametrize("name", ["filters-small", "filters-large", "filters-colour"])
class TestPretrained:
    @pytest.fixture
    def clean(self, name):
        return load_astronaut() if name == "filters-colour" else load_camera(96)[..., None]

    def test_result_is_equivariant_to_scale_and_offset(self, name, clean):
        image = add_noise(clean, 20).astype(float)
        expected = tva.denoise(image, sigma=20, model=name, channel_axis=-1)
        result = tva.denoise(1e-20 * (image + 1e4), sigma=2e-19, model=name, channel_axis=-1)
        assert_allclose(result * 1e20 - 1e4, expected, atol=1e-6)

    @pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 3), (30, 17)])
    def test_constant_image_and_zero_sigma_are_fixed_points(self, name, clean, shape):
        image = clean[: shape[0], : shape[1]]
        assert_array_equal(tva.denoise(image, sigma=0, model=name, channel_axis=-1), image)
        assert_allclose(
            tva.denoise(0 * image + 77, sigma=9, model=name, channel_axis=-1), 77, rtol=1e-6
        )


def test_tiled_inference_matches_untiled(monkeypatch):
    images = add_noise(np.stack([load_camera(200)] * 2), 20)
    expected = tva.denoise(images, sigma=20, model="filters-small", axes=(1, 2))
    monkeypatch.setattr("tvarray.models.filters.inference.MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr("tvarray.models.filters.inference.MAX_TILE_BYTES", 76 * 130**2)
    reports = []
    tiled = tva.denoise(
        images, sigma=20, model="filters-small", axes=(1, 2), progress=reports.append
    )
    assert reports[-1].total > 8
    assert_allclose(tiled, expected, atol=1e-3)


def test_model_rejects_unsupported_layout():
    with pytest.raises(ValueError, match="takes two spatial axes, got 3"):
        tva.denoise(np.zeros((5, 5, 5)), sigma=1, model="filters-small")
    with pytest.raises(ValueError, match="takes 3 channels"):
        tva.denoise(np.zeros((5, 5)), sigma=1, model="filters-colour")


def test_stack_model_round_trips_through_file(stack_model, tmp_path):
    stack_model.save(tmp_path / "m.npz")
    assert_array_equal(
        tva.load_model(tmp_path / "m.npz").apply(VOLUMES[0], 9), stack_model.apply(VOLUMES[0], 9)
    )


def test_stack_model_uses_coarsest_axis_as_depth(stack_model):
    image = add_noise(VOLUMES[1], 20)
    moved = tva.denoise(np.moveaxis(image, 0, 2), sigma=20, model=stack_model, spacing=(1, 1, 3))
    assert_allclose(
        np.moveaxis(moved, 2, 0), tva.denoise(image, sigma=20, model=stack_model), atol=1e-3
    )
    with pytest.raises(ValueError, match="takes a volume or a time series"):
        tva.denoise(image[0], sigma=20, model=stack_model)


@pytest.mark.parametrize("is_tiled", [True, False])
def test_stack_result_is_independent_of_tiles_and_chunks(
    stack_model, monkeypatch, request, is_tiled
):
    if is_tiled:
        request.getfixturevalue("force_tiling")
    image = add_noise(make_blobs((43, 61, 75)), 20)
    expected, reports = tva.denoise(image, sigma=20, model=stack_model), []
    chunked = requirements.require_module("dask.array").from_array(image, (13, 30, 37))
    assert_allclose(tva.denoise(chunked, sigma=20, model=stack_model), expected, atol=1e-3)
    monkeypatch.setattr("tvarray.models.filters.inference.MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr("tvarray.models.filters.inference.MAX_TILE_BYTES", 400_000)
    assert_allclose(
        tva.denoise(image, sigma=20, model=stack_model, progress=reports.append),
        expected,
        atol=1e-3,
    )
    assert reports[-1].total > 8


def test_apply_rejects_missing_sigma():
    with pytest.raises(TypeError, match="sigma is required, got None"):
        tva.load_model("filters-small").apply(np.zeros((5, 5)), None)
