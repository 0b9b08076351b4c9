"""The fraction of a residual that is noise, estimated without a noise model.

Let n be the noise of an image, and r the image minus a result. The result's squared error is
``|n|² + |r|² (1 - 2 f)``, with the noise fraction ``f = <n, r> / |r|²``. The result is therefore
worse than the image exactly if f < 1/2. There are three estimates of f, in order of precedence:

1. A repeat gives it without bias, as ``<image - repeat, r> / |r|²``.
2. A neighbouring plane in place of the repeat gives an upper bound, since the scene may change.
3. A small network predicts it from the statistics of the residual in tiles of single planes.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from tvarray.arrays import limit_sample_counts
from tvarray.arrays.activations import apply_relu, apply_sigmoid
from tvarray.arrays.missing_values import compute_nanmean
from tvarray.backend import Array, to_host
from tvarray.pipeline.residual_statistics import compute_residual_statistics

WEIGHTS_PATH = Path(__file__).with_suffix(".npz")
#: A relative increase of the MSE that is not counted, so that a negligible residual is harmless.
MSE_TOLERANCE = 0.1
#: The tile side of the network's training, and the largest number of tiles per item.
TILE_SIDE, MAX_TILE_COUNT = 96, 36
#: The shortest side, and the fewest valid pixels, of a tile that has usable statistics.
MIN_TILE_SIDE, MIN_VALID_COUNT = 16, 512
#: Distances to the neighbouring planes. The larger one passes repeated frames and thick slices.
NEIGHBOUR_DISTANCES = (1, 8)
#: Two planes show the same scene if their results correlate by more than this.
MIN_SCENE_CORRELATION = 0.9

Tile = tuple[int | slice, ...]


def measure_noise_fraction(image: Array, result: Array, repeat: Array) -> np.ndarray:
    """Return the noise fraction of each item of packed arrays, given an independent `repeat`."""
    difference = image - repeat
    residual = image - result + 0 * difference  # Omit the pixels that `repeat` lacks.
    noise_power = compute_nanmean(difference * (residual + MSE_TOLERANCE / 4 * difference))
    power = compute_nanmean(residual * residual)
    return np.asarray(np.divide(noise_power, power, out=np.ones_like(power), where=power > 0))


def estimate_noise_fraction(image: Array, result: Array, plane_axes: list[int]) -> np.ndarray:
    """Return the noise fraction of each item of packed arrays, or 1 if there is no evidence."""
    fractions = np.ones(image.shape[0])
    if len(plane_axes) < 2 or min(image.shape[axis] for axis in plane_axes) < MIN_TILE_SIDE:
        return fractions
    for item in range(len(fractions)):
        tiles = _select_tiles(image.shape, item, plane_axes)
        estimates = [_estimate_tile(image, result, tile) for tile in tiles]
        powers, tile_fractions = np.transpose(estimates)
        if powers.any():
            fractions[item] = np.average(tile_fractions, weights=powers)
    return fractions


def predict_noise_fraction(statistics: np.ndarray) -> np.ndarray:
    """Apply the network to the output of `compute_residual_statistics`."""
    weights = _load_weights()
    hidden = apply_relu(statistics @ weights["hidden_weight"] + weights["hidden_bias"])
    logits = hidden @ weights["output_weight"] + weights["output_bias"]
    return np.asarray(apply_sigmoid(logits))


@cache
def _load_weights() -> dict[str, np.ndarray]:
    with np.load(WEIGHTS_PATH) as archive:
        return dict(archive)


def _select_tiles(shape: tuple[int, ...], item: int, plane_axes: list[int]) -> Iterator[Tile]:
    """Return the indices of evenly spaced 2-D tiles of one item, over all its other axes."""
    sides = [min(n, TILE_SIDE) if axis in plane_axes else 1 for axis, n in enumerate(shape)]
    available = [math.ceil(n / side) for n, side in zip(shape[1:], sides[1:], strict=True)]
    indices: list[list[int | slice]] = [[item]]
    for axis, count in enumerate(limit_sample_counts(available, MAX_TILE_COUNT), start=1):
        side, is_complete = sides[axis], count == available[axis - 1]
        positions = np.linspace(0, 1, count) if is_complete else (np.arange(count) + 0.5) / count
        starts = np.round(positions * (shape[axis] - side)).astype(int).tolist()
        indices.append([slice(s, s + side) for s in starts] if axis in plane_axes else starts)
    return itertools.product(*indices)


def _estimate_tile(image: Array, result: Array, tile: Tile) -> tuple[float, float]:
    """Return the sum of the squared residual in `tile`, and its noise fraction."""
    plane, denoised = _read_tile(image, tile), _read_tile(result, tile)
    power = float(np.nansum((plane - denoised) ** 2))
    if power == 0 or np.count_nonzero(~np.isnan(plane)) < MIN_VALID_COUNT:
        return 0, 1
    fraction = float(predict_noise_fraction(compute_residual_statistics(plane, denoised)))
    for axis in range(2, image.ndim):
        if isinstance(index := tile[axis], int):
            bounds = [
                _compute_bounds(
                    plane, denoised, _read_tile(image, other), _read_tile(result, other)
                )
                for neighbour in _select_neighbours(index, image.shape[axis])
                for other in [(*tile[:axis], neighbour, *tile[axis + 1 :])]
            ]
            lower, upper = np.max(bounds, axis=0) if bounds else (0, 1)
            fraction = min(max(fraction, lower), upper)
    return power, fraction


def _select_neighbours(index: int, length: int) -> set[int]:
    """Return other indices at about `NEIGHBOUR_DISTANCES`, towards the farther end of the axis."""
    direction = 1 if 2 * index < length else -1
    indices = {min(max(index + direction * d, 0), length - 1) for d in NEIGHBOUR_DISTANCES}
    return indices - {index}


def _compute_bounds(
    plane: np.ndarray, denoised: np.ndarray, neighbour: np.ndarray, neighbour_denoised: np.ndarray
) -> tuple[float, float]:
    """Return a lower and an upper bound on the noise fraction of ``plane - denoised``."""
    is_valid = ~np.isnan(plane + neighbour)
    if np.count_nonzero(is_valid) < MIN_VALID_COUNT or (plane == neighbour)[is_valid].all():
        return 0, 1
    residuals = np.where(is_valid, [plane - denoised, neighbour - neighbour_denoised], 0)
    norms = np.linalg.norm(residuals, axis=(1, 2))
    if not norms.all():
        return 0, 1
    # A change of the scene may correlate with the residual in either sense, so its sign is dropped.
    pair = (x[None] for x in (plane, denoised, neighbour))
    upper = abs(measure_noise_fraction(*pair).item())
    scenes = np.array([x[is_valid] - x[is_valid].mean() for x in (denoised, neighbour_denoised)])
    if scenes[0] @ scenes[1] <= MIN_SCENE_CORRELATION * np.linalg.norm(scenes, axis=1).prod():
        return 0, upper
    # The signal in the residual recurs in the same scene, at some shift. The noise does not.
    first, second = np.fft.rfft2(residuals)
    covariance = np.fft.irfft2(first * second.conj(), plane.shape).max()
    return 1 - covariance / norms.prod(), upper


def _read_tile(packed: Array, tile: Tile) -> np.ndarray:
    return np.asarray(to_host(packed[tile]), float)
