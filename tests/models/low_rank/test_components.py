"""The steps of the low-rank model, against closed forms and LAPACK."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, ndimage

from tvarray.backend import Backend
from tvarray.models.low_rank.detection import find_temporal_basis
from tvarray.models.low_rank.factorisation import build_patch_grid
from tvarray.models.low_rank.noise_scale import estimate_noise_scale
from tvarray.models.low_rank.registration import Registration
from tvarray.models.low_rank.subspace import (
    find_nearest_orthonormal,
    find_right_singular_vectors,
    rotate_varimax,
)
from tvarray.models.low_rank.trace_filter import predict_trace_noise


@pytest.mark.parametrize("shape", [(40, 300), (300, 40), (300, 250)])
def test_singular_vectors_match_lapack_at_high_contrast(rng, shape):
    signal = rng.normal(size=(shape[0], 3)) * [1e4, 30, 1] @ rng.normal(size=(3, shape[1]))
    matrix = np.float32(signal + rng.normal(size=shape))
    vectors, energies = find_right_singular_vectors(matrix[None])
    _, values, expected = np.linalg.svd(np.float64(matrix))
    assert_allclose(energies[0, 0, :3], values[:3] ** 2, rtol=1e-3)
    assert_allclose(abs(expected[:3] @ vectors[0, :, :3]), np.eye(3), atol=0.01)


def test_nearest_orthonormal_is_polar_factor(rng):
    matrix = rng.normal(size=(30, 4))
    assert_allclose(find_nearest_orthonormal(matrix[None])[0], linalg.polar(matrix)[0], atol=1e-10)


def test_varimax_recovers_disjoint_footprints(rng):
    footprints = np.kron(np.eye(4), np.full((25, 1), 0.2))
    mixed = np.pad(footprints @ linalg.qr(rng.normal(size=(4, 4)))[0], [(0, 0), (0, 2)])
    assert_allclose(abs(footprints.T @ rotate_varimax(mixed[None])[0]).max(axis=1), 1, atol=1e-3)


def test_merge_inverts_patch_extraction(rng):
    series = rng.normal(size=(2, 7, 70, 45, 3))
    grid = build_patch_grid(series.shape, has_sources=True)
    assert_allclose(grid.merge_patches(grid.extract_patches(series)), series)


@pytest.mark.parametrize("rank", [0, 3])
def test_detection_finds_rank_of_signal(rng, rank):
    signal = rng.normal(size=(32 * 32, rank)) @ rng.normal(size=(rank, 240)) / 4
    grid = build_patch_grid((1, 1, 32, 32), has_sources=True)
    basis = find_temporal_basis(Backend(), grid, np.float32(rng.normal(signal))[None])
    assert np.sum(basis**2) == pytest.approx(rank, abs=1e-3)


def test_registration_recovers_shifts_and_is_invertible(rng):
    scene = 10 * ndimage.gaussian_filter(rng.normal(size=(60, 70)), 1.5)
    shifts = rng.integers(-2, 3, (2, 50))
    frames = [scene[5 - y : 53 - y, 5 - x : 61 - x] for y, x in shifts.T]
    series = rng.normal(np.stack(frames, axis=-1))[None, None]
    registration = Registration.from_series(series)
    assert not np.ptp(registration.shifts - shifts, axis=1).any()
    assert_array_equal(registration.restore_frames(registration.align_frames(series)), series)
    assert Registration.from_series(rng.normal(size=series.shape)).margin == 0


def test_noise_scale_measures_noise_but_not_moving_texture(rng):
    scene = 5 * rng.normal(size=(1, 1, 56, 56, 1))
    noise = rng.normal(size=(1, 1, 56, 56, 30))
    assert estimate_noise_scale(scene + noise) is None
    assert np.median(estimate_noise_scale(scene + 2 * noise)) == pytest.approx(2, rel=0.05)
    texture = 8 * ndimage.gaussian_filter(rng.normal(size=noise.shape), (0, 0, 0.7, 0.7, 0))
    assert estimate_noise_scale(scene + texture + noise) is None
    assert estimate_noise_scale(2 * noise) is None


@pytest.mark.parametrize(("std", "max_mse"), [(0, 0.05), (10, 1.1), (1e4, 1.1)])
def test_trace_filter_removes_noise_and_keeps_white_signal(rng, std, max_mse):
    noise = rng.normal(size=(8, 400))
    predicted = predict_trace_noise(Backend(), noise + std * rng.normal(size=noise.shape))
    assert np.mean((predicted - noise) ** 2) < max_mse
