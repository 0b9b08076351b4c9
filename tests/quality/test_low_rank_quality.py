"""The default's quality on long time series and on many channels."""

import numpy as np
import pytest
from scipy import ndimage

import tvarray as tva
from tests.support.samples import compute_gain_db, compute_rms, load_camera
from tvarray.models.low_rank import model
from tvarray.simulate.calcium import simulate_calcium


def score_default(**options):
    recording = simulate_calcium(**options)
    return recording.score_result(tva.denoise(recording.counts, time_axis=0))


def denoise_without_low_rank(image, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr("tvarray.models.selection.MIN_SERIES_LENGTH", np.inf)
        return tva.denoise(image, **options)


def make_cube(rng, side=64):
    """Return a mixture of five materials that have smooth spectra, (60, side, side)."""
    logits = 25 * ndimage.gaussian_filter(rng.normal(size=(5, side, side)), (0, 2, 2))
    spectra = 10 * ndimage.gaussian_filter1d(rng.normal(size=(60, 5)), 4, axis=0)
    return np.tensordot(spectra, np.exp(logits) / np.exp(logits).sum(axis=0), 1)


def test_calcium_recording_keeps_onsets_and_mean_without_the_network(monkeypatch):
    monkeypatch.delattr(model, "compute_network_correction")
    scores = score_default()
    assert scores.gain > 22
    assert scores.onset > 0.85
    assert scores.mean_error < 1


def test_jitter_is_tolerated():
    assert score_default(jitter=1).gain > 16


@pytest.mark.parametrize("photons", [1, 5])
def test_transients_of_six_sigma_keep_their_peak_and_timing(photons):
    scores = score_default(photons=photons, event_snr=6, side=48)
    assert scores.peak > 0.85
    assert scores.early < 0.1


def test_one_frame_spikes_of_six_sigma_keep_their_peak():
    assert score_default(event_snr=6, decay=0).peak > 0.75


def test_temporal_mean_of_many_blocks_is_no_worse_than_the_raw_mean():
    assert score_default(frame_count=2400, side=24, photons=1).mean_error <= 1


def test_chance_square_of_zeros_is_denoised_but_padding_is_not(rng):
    counts = np.float32(rng.poisson(0.6, (100, 32, 32)))  # 25 zeros: a probability of 3e-7.
    counts[40, 20:25, 20:25] = counts[:, :5, :5] = counts[70, 16:] = 0
    result = tva.denoise(counts, time_axis=0, sigma=tva.Noise(0, gain=1, masked=True))
    assert result[40, 20:25, 20:25].min() > 0
    assert not result[:, :5, :5].any()
    assert not result[70, 16:].any()


@pytest.mark.parametrize("width", [0, 1.5, 4])
def test_single_event_is_kept(rng, width):
    event = np.zeros((200, 32, 32))
    event[77, 12, 19] = 1
    event = ndimage.gaussian_filter(event, (0, width, width))
    event *= 12 / np.linalg.norm(event)
    scene = rng.normal(size=(32, 32))
    result = tva.denoise(rng.normal(scene + event), time_axis=0, sigma=1) - scene
    assert np.sum(result * event) / np.sum(event**2) > 0.75


@pytest.mark.parametrize("spectrum", [2 * np.cos(np.arange(60) ** 2), 12 * np.eye(60)[30]])
def test_spectrum_of_single_pixel_is_kept(rng, spectrum):
    cube = make_cube(rng)
    noisy = rng.normal(cube)
    noisy[:, 20, 41] += spectrum
    result = tva.denoise(noisy, channel_axis=0) - cube
    assert result[:, 20, 41] @ spectrum / (spectrum @ spectrum) > 0.7


def test_cube_is_better_than_projection_on_true_spectra(rng):
    cube, sigma = make_cube(rng), np.geomspace(0.5, 2, 60)[:, None, None]
    noisy = rng.normal(cube, sigma)
    assert tva.estimate_noise(noisy, channel_axis=0).sigma == pytest.approx(sigma, rel=0.08)
    basis = np.linalg.svd((cube / sigma).reshape(60, -1), full_matrices=False)[0][:, :5]
    projected = sigma * np.tensordot(basis @ basis.T, noisy / sigma, 1)
    assert compute_gain_db(tva.denoise(noisy, channel_axis=0) - cube, projected - cube) > 2


def test_series_of_volumes_is_denoised_jointly(rng):
    volumes = np.stack([make_cube(np.random.default_rng(0), 32)[::3]] * 4, axis=1)
    noisy = rng.normal(volumes)
    assert compute_rms(tva.denoise(noisy, time_axis=0, model="low-rank") - volumes) < 0.25


def test_moving_scene_keeps_the_score_of_the_network(rng, monkeypatch):
    photo = load_camera(128)
    clean = np.stack([photo[20 + t : 60 + t, 2 * t : 40 + 2 * t] for t in range(20)])
    noisy, options = rng.normal(clean, 20), {"time_axis": 0, "sigma": 20}
    baseline = denoise_without_low_rank(noisy, monkeypatch, **options)
    assert compute_gain_db(tva.denoise(noisy, **options) - clean, baseline - clean) > -0.1


def test_faint_moving_particles_keep_the_score_of_the_network(rng, monkeypatch):
    clean = np.zeros((100, 24, 24))
    rows, columns = np.cumsum(rng.normal(size=(2, 2, 100)), axis=2).astype(int) % 24
    clean[np.arange(100), rows, columns] = 16
    clean = ndimage.gaussian_filter(clean, (0, 1.3, 1.3))
    noisy, options = rng.normal(clean), {"time_axis": 0, "sigma": 1}
    baseline = denoise_without_low_rank(noisy, monkeypatch, **options)
    assert compute_gain_db(tva.denoise(noisy, **options) - clean, baseline - clean) > -0.3


def test_model_is_chosen_locally(rng, monkeypatch):
    clean = np.zeros((32, 24, 96))
    clean[:, :, :48] = rng.normal(size=(24, 48))
    for frame in range(32):
        clean[frame, 4:20, 60 + frame : 66 + frame] = 4
    noisy, options = rng.normal(clean), {"time_axis": 0, "sigma": 1}
    results = [
        tva.denoise(noisy, **options),
        tva.denoise(noisy, **options, model="low-rank"),
        denoise_without_low_rank(noisy, monkeypatch, **options),
    ]
    for half in np.s_[..., :44], np.s_[..., 52:]:
        default, *candidates = (compute_rms((result - clean)[half]) for result in results)
        assert max(candidates) > 1.2 * min(candidates)
        assert default < 1.05 * min(candidates)
