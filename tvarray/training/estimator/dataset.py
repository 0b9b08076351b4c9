"""The features of simulated acquisitions, labelled with their true noise."""

import math
import multiprocessing
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import fft

from tvarray.arrays import build_dct_matrix
from tvarray.backend import Array, Backend
from tvarray.noise.estimator.features import build_band_pooling, compute_features
from tvarray.noise.estimator.network import FREQUENCIES, build_frequency_interpolation
from tvarray.noise.estimator.sampling import BLOCK, PatchSampler, split_blocks
from tvarray.noise.invalid_pixels import find_flat_regions
from tvarray.progress import Progress, ProgressCallback
from tvarray.simulate import defects
from tvarray.simulate.random_fields import Shape, choose_weighted
from tvarray.training.estimator.acquisitions import simulate_acquisition

#: Sampling weight of each grid shape: signals, images and stacks.
GRID_WEIGHTS: dict[Shape, float] = {
    (60,): 1,
    (400,): 1,
    (3, 700): 1,
    (8192,): 1,
    (12, 16): 1,
    (28, 24): 2,
    (48, 48): 4,
    (64, 64): 6,
    (96, 96): 14,
    (128, 128): 20,
    (160, 192): 16,
    (256, 256): 9,
    (384, 384): 2,
    (9, 12, 14): 1,
    (16, 32, 32): 3,
    (12, 48, 48): 5,
    (6, 96, 96): 5,
    (2, 160, 160): 5,
}
#: Acquisitions per task of a worker process.
TASK_SIZE = 200
#: The photographs of a worker process, which receives them once.
_worker_photos: list[np.ndarray] = []


class Example(NamedTuple):
    """The network's inputs and labels. A batch has an additional leading axis.

    Attributes
    ----------
    values, intensity_weights, knot_positions : as in `BlockFeatures`
    variance : (blocks,), of the noise, in units of `BlockFeatures.scale` squared
    signal : (blocks, bands), the log energy of the noise-free scene in each band, in those units
    is_valid : (blocks,), 0 under an overlay or in saturation
    spectrum : (frequencies²,), the noise power, with a mean of 1
    correlation, clean, masked, spiky, dark_tail, bright_tail : as in `Prediction`, with 0 or 1
        instead of logits
    """

    values: Array
    intensity_weights: Array
    knot_positions: Array
    variance: Array
    signal: Array
    is_valid: Array
    spectrum: Array
    correlation: Array
    clean: Array
    masked: Array
    spiky: Array
    dark_tail: Array
    bright_tail: Array


def get_sampler(grid: Shape) -> PatchSampler:
    """Return the sampler for a detector whose plane is the last two axes of `grid`."""
    return PatchSampler.from_grid(grid, (math.inf, 1, 1)[-len(grid) :] if len(grid) > 1 else (1,))


def simulate_dataset(
    rng: Generator, count: int, photos: Sequence[np.ndarray], progress: ProgressCallback
) -> dict[Shape, Example]:
    """Return the examples of `count` acquisitions, stacked by grid shape. Uses every core."""
    sizes = np.diff([*range(0, count, TASK_SIZE), count]).tolist()
    examples: dict[Shape, list[Example]] = defaultdict(list)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(None, context, _store_photos, (photos,)) as pool:
        for index, results in enumerate(pool.map(_simulate_task, rng.spawn(len(sizes)), sizes)):
            for grid, example in results:
                examples[grid].append(example)
            progress(Progress(index * TASK_SIZE + sizes[index], count))
    return {
        grid: Example(*map(np.stack, zip(*examples.pop(grid), strict=True)))
        for grid in list(examples)
    }


def _store_photos(photos: Sequence[np.ndarray]) -> None:
    _worker_photos.extend(photos)


def _simulate_task(rng: Generator, count: int) -> list[tuple[Shape, Example]]:
    grids = [choose_weighted(rng, GRID_WEIGHTS) for _ in range(count)]
    return [(grid, x) for grid in grids for x in generate_examples(rng, grid, _worker_photos)]


def generate_examples(
    rng: Generator, grid: Shape, photos: Sequence[np.ndarray]
) -> Iterator[Example]:
    """Simulate one acquisition. A colour one yields a channel, its luma and a chroma component."""
    image, noise, signal, tails = simulate_acquisition(
        rng, (1, *grid)[-max(len(grid), 2) :], photos
    )
    overlay = np.zeros(image.shape[-2:], bool)
    if len(image) == 3:
        chroma = rng.normal(size=3)
        mixing = np.array([np.eye(3)[rng.integers(3)], np.ones(3), chroma - chroma.mean()], "f4")
        image, noise, signal = (np.tensordot(mixing, x, 1) for x in (image, noise, signal))
    if rng.random() < 0.2:
        image, overlay = defects.add_overlay(rng, image)
    if has_spikes := bool(rng.random() < 0.07 and noise.any()):
        image = defects.add_hot_pixels(rng, image)
    for channel in zip(image, noise, signal, strict=True):
        arrays = (x.reshape(grid) for x in np.broadcast_arrays(*channel, overlay))
        yield _build_example(*arrays, has_spikes=has_spikes, tails=tails)


def _build_example(
    image: np.ndarray,
    noise: np.ndarray,
    signal: np.ndarray,
    overlay: np.ndarray,
    *,
    has_spikes: bool,
    tails: tuple[bool, bool],
) -> Example:
    sampler = get_sampler(image.shape)

    def extract_patches(values: np.ndarray) -> np.ndarray:
        return np.asarray(sampler.split_patches(sampler.take_sample(values[None, None])))

    def extract_blocks(values: np.ndarray) -> np.ndarray:
        return np.asarray(split_blocks(extract_patches(values)[:, 0])[0])

    features = compute_features(Backend(), extract_patches(image), sampler)
    scale, mean_power = float(features.scale[0, 0]) or 1.0, float(np.mean(noise**2)) + 1e-30
    variance = np.mean(extract_blocks(noise) ** 2, axis=1) / scale**2
    is_saturated = extract_blocks(image == image.max()).all(axis=1)
    has_overlay = extract_blocks(overlay).any(axis=1)
    block_dct = np.kron(*[build_dct_matrix(BLOCK)] * 2).T
    signal_energy = (extract_blocks(signal) @ block_dct / scale) ** 2 @ build_band_pooling(BLOCK)
    power = fft.dctn(noise, axes=sampler.plane_axes, norm="ortho") ** 2 / mean_power
    if sampler.is_folded:  # Every row gets the 1-D spectrum.
        row = power.reshape(-1, image.shape[-1]).mean(axis=0) @ _build_binning(image.shape[-1])
        spectrum = np.tile(row, len(FREQUENCIES))
    else:
        rows, columns = (_build_binning(n) for n in image.shape[-2:])
        spectrum = (rows.T @ power.reshape(-1, *image.shape[-2:]).mean(axis=0) @ columns).ravel()
    correlation = np.mean(noise[1:] * noise[:-1]) / mean_power if image.ndim == 3 else 0
    flat = find_flat_regions(image, sampler.plane_axes)
    return Example(
        values=features.values[0].astype(np.float16),
        intensity_weights=features.intensity_weights[0].astype(np.float16),
        knot_positions=features.knot_positions[0],
        variance=variance,
        is_valid=~has_overlay & ~is_saturated & noise.any(),
        spectrum=spectrum,
        correlation=correlation,
        clean=not noise.any(),
        masked=np.mean((noise * (flat & ~overlay)) ** 2) < 0.003 * mean_power,
        spiky=has_spikes,
        dark_tail=tails[0],
        bright_tail=tails[1],
        signal=np.log(signal_energy + 1e-9).astype(np.float16),
    )


def _build_binning(length: int) -> np.ndarray:
    """Return (length, frequencies), which averages DCT power around each of `FREQUENCIES`."""
    weights = build_frequency_interpolation(np.arange(length) / (2 * length))
    return np.asarray(weights / np.maximum(weights.sum(axis=0), 1e-9))
