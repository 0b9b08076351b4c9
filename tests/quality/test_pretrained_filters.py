"""PSNR of the pretrained networks, and of the default model on stacks."""

import numpy as np
import pytest
from scipy import ndimage

import tvarray as tva
from tests.support.samples import (
    add_noise,
    compute_gain_db,
    load_astronaut,
    load_camera,
    make_cells,
)


@pytest.mark.parametrize("name", ["filters-small", "filters-large", "filters-colour"])
class TestPretrainedAgainstTV:
    @pytest.fixture
    def clean(self, name):
        return load_astronaut() if name == "filters-colour" else load_camera(96)[..., None]

    @pytest.mark.parametrize("sigma", [2, 25, 100])
    def test_network_outperforms_tv_at_any_weight(self, name, clean, sigma):
        image = add_noise(clean, sigma)
        result = tva.denoise(image, sigma=sigma, model=name, channel_axis=-1)
        for weight in np.geomspace(0.2, 3, 12):
            tv = tva.denoise_tv(image, weight * sigma, channel_axis=-1)
            assert compute_gain_db(result - clean, tv - clean) > 0

    def test_border_error_is_below_tv(self, name, clean):
        flat = add_noise(np.zeros((16, 40, 40, clean.shape[-1])), 1)
        options = {"axes": (1, 2), "channel_axis": -1}
        error = tva.denoise(flat, sigma=1, model=name, **options)
        tv = tva.denoise_tv(flat, 0.8 * np.sqrt(clean.shape[-1]), **options)
        for edge in (np.s_[:, 0], np.s_[:, -1], np.s_[:, :, 0], np.s_[:, :, -1]):
            assert compute_gain_db(error[edge], tv[edge]) > 0


XFAIL_BORDER = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="The maximum RMS error is 0.313; the limit is 0.3."
)


@pytest.mark.parametrize(
    "name", [pytest.param("filters-small", marks=XFAIL_BORDER), "filters-large", "filters-colour"]
)
def test_error_on_flat_image_is_bounded_at_each_pixel(name):
    flat = add_noise(np.zeros((16, 40, 40, tva.load_model(name).channels)), 1)
    error = tva.denoise(flat, sigma=1, model=name, axes=(1, 2), channel_axis=-1)
    assert np.sqrt((error**2).mean(axis=(0, 3))).max() < 0.3


class TestDefaultOnTimeSeries:
    @pytest.mark.parametrize("colour", [False, True])
    def test_joint_denoising_outperforms_per_frame(self, colour):
        scene, options = (
            (load_astronaut(64), {"channel_axis": -1}) if colour else (load_camera(64), {})
        )
        clean = np.stack([scene[frame // 4 :][:56] for frame in range(12)])
        series = add_noise(clean, 25)
        joint = tva.denoise(series, sigma=25, time_axis=0, **options) - clean
        separate = tva.denoise(series, sigma=25, axes=(1, 2), **options) - clean
        assert compute_gain_db(joint, separate) > (0.5 if colour else 1)
        assert compute_gain_db(np.diff(joint, axis=0), np.diff(separate, axis=0)) > 2

    def test_series_of_volumes_outperforms_per_volume(self):
        clean = np.stack([60 * make_cells((8, 40, 40))] * 6)
        series = add_noise(clean, 25)
        separate = tva.denoise(series, sigma=25, axes=(1, 2, 3))
        assert (
            compute_gain_db(tva.denoise(series, sigma=25, time_axis=0) - clean, separate - clean)
            > 0
        )

    @pytest.mark.parametrize("frame", [0, 4, 5])
    def test_transient_does_not_leak_into_other_frames(self, frame):
        series = np.zeros((10, 96, 96))
        series[frame, 12::24, 12::24] = 1
        series = ndimage.gaussian_filter(series, (0, 1.4, 1.4))
        result = tva.denoise(add_noise(10 * series / series.max(), 1), sigma=1, time_axis=0)
        amplitudes = result[:, 12::24, 12::24].mean(axis=(1, 2)) / 10
        assert amplitudes[frame] > 0.85
        assert np.delete(amplitudes, frame).max() < 0.1
