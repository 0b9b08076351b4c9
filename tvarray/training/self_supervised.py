"""Training pairs from noisy images alone.

The pairs are normalised as in `denoise`, so the trained model can replace the default network and
learns any noise that the estimate misses. If repeats show that the estimate is inaccurate, the
images are only scaled, and the model learns the recorded noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from tvarray.backend import to_host
from tvarray.inputs import ValidatedInput
from tvarray.models.denoising_job import DenoisingJob
from tvarray.models.filters.model import FilterModel
from tvarray.models.noise_calibration import NoiseCalibration
from tvarray.models.selection import build_default_model
from tvarray.noise.normaliser import InstrumentNormaliser, estimate_normaliser_bytes

#: Images are split into tiles of about this side, and one in `VALIDATION_PERIOD` is held out.
TILE_SIDE, VALIDATION_PERIOD = 160, 8
#: The noise estimate is accepted if the variance of the normalised noise is in this range.
MIN_VARIANCE, MAX_VARIANCE = 0.6, 1.5
#: Minimum correlation of two recordings of a scene, after Gaussian smoothing of this width.
MIN_CORRELATION, SMOOTHING_WIDTH = 0.3, 2

#: A target and its noisy input, which is None for synthetic noise.
Pair = tuple[np.ndarray, np.ndarray | None]


def select_start_model(job: DenoisingJob, validated: ValidatedInput) -> str:
    """Return the name of the primary network that `denoise` uses for this input."""
    noise = _build_normaliser(job, validated).noise
    return build_default_model(validated.layout).select_for_noise(noise).select_primary_model().name


def generate_pseudo_clean_pairs(job: DenoisingJob, validated: ValidatedInput) -> Iterator[Pair]:
    """Yield the denoised image as a target twice: for synthetic noise, and for the input itself.

    Training on synthetic noise alone would degrade the network on real noise.
    """
    with validated.open_scope(job.estimate_peak_bytes):
        image = validated.pack_image()
        normaliser = job.build_normaliser(validated, image)
        normalised = normaliser.forward(validated.backend, image)
        result = normalised - job.predict_noise(validated, normaliser.noise, normalised, None)
        if normaliser.noise.sigma.any():
            target = to_host(result)[0]
            yield from [(target, None), (target, to_host(normalised)[0])]


def build_repeat_pairs(
    job: DenoisingJob, scenes: Sequence[Sequence[ValidatedInput]]
) -> tuple[list[Pair], NoiseCalibration | None]:
    """Pair each recording of a scene with the mean of the others as its target.

    Also return the model's noise calibration if the images were only scaled.
    """
    normalisers = [_build_normaliser(job, scene[0]) for scene in scenes]
    sigmas = np.array(
        [_measure_sigma(*(to_host(x.pack_image()) for x in scene[:2])) for scene in scenes]
    )
    if not sigmas.all():
        raise ValueError(f"{scenes[int(sigmas.argmin())][1].name} has the same noise as its image.")
    stacks = list(map(_normalise_scene, scenes, normalisers))
    _require_same_scenes(stacks)
    variances = np.array([_measure_sigma(*stack[:2]) ** 2 for stack in stacks])
    calibration = None
    if np.mean((variances < MIN_VARIANCE) | (variances > MAX_VARIANCE)) > 0.1:
        noises = [normaliser.noise for normaliser in normalisers]
        calibration = NoiseCalibration.from_training_sigmas(sigmas[:, None], noises)
        normalisers = [
            replace(normaliser, noise=normaliser.noise.as_white(sigma))
            for normaliser, sigma in zip(normalisers, sigmas[:, None], strict=True)
        ]
        stacks = list(map(_normalise_scene, scenes, normalisers))
    pairs: list[Pair] = []
    for stack in stacks:
        total = stack.sum(axis=0)
        pairs += [((total - image) / (len(stack) - 1), image) for image in stack]
    return pairs, calibration


def _build_normaliser(job: DenoisingJob, validated: ValidatedInput) -> InstrumentNormaliser:
    with validated.open_scope(job.estimate_peak_bytes):
        return job.build_normaliser(validated, validated.pack_image())


def _normalise_scene(
    scene: Sequence[ValidatedInput], normaliser: InstrumentNormaliser
) -> np.ndarray:
    with scene[0].open_scope(estimate_normaliser_bytes):
        images = [to_host(normaliser.forward(x.backend, x.pack_image())) for x in scene]
        return np.concatenate(images)


def _measure_sigma(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.nanstd(first - second)) / math.sqrt(2)


def _require_same_scenes(stacks: Sequence[np.ndarray]) -> None:
    from scipy.ndimage import gaussian_filter

    smoothed = (gaussian_filter(stack[:2], SMOOTHING_WIDTH, axes=(-2, -1)) for stack in stacks)
    # Use the median, because the recordings of a nearly empty scene are uncorrelated.
    distance = np.median([np.var(a - b) / (np.var(a) + np.var(b) + 1e-30) for a, b in smoothed])
    if distance > 1 - MIN_CORRELATION:
        raise ValueError(
            f"The correlation of noisy and repeats is {1 - distance:.2f}; expected at least "
            f"{MIN_CORRELATION}. They must show the same static scenes, in the same order. "
            "Otherwise omit repeats."
        )


def split_pairs(
    pairs: Sequence[Pair], spacing: tuple[float, ...], model: FilterModel
) -> dict[str, Any]:
    """Split `pairs` into tiles, and return the four image arguments of `train_filters`.

    The same tile positions are held out in every pair, so that repeats cannot leak into validation.
    """

    def to_batch(image: np.ndarray) -> Any:
        stacks = model.to_stacks(image[None], spacing)[0]
        return stacks if model.is_3d else stacks[:, :, 0]

    training: list[Pair] = []
    validation: list[Pair] = []
    for target, image in pairs:
        clean = to_batch(target)
        noisy = None if image is None else to_batch(image)
        tiles = enumerate(_split_plane(clean.shape[-2:]))
        for item, (index, slices) in product(range(len(clean)), tiles):
            tile = clean[item][slices], None if noisy is None else noisy[item][slices]
            (validation if index % VALIDATION_PERIOD == 1 else training).append(tile)
    validation = validation or training
    return {
        "clean": [target for target, _ in training],
        "noisy": [image for _, image in training],
        "validation": [target for target, _ in validation],
        "validation_noisy": [image for _, image in validation],
    }


def _split_plane(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    slices = []
    for length in shape:
        count = max(min(2, length // 64), round(length / TILE_SIDE), 1)
        edges = np.linspace(0, length, count + 1).astype(int)
        slices.append(map(slice, edges, edges[1:]))
    return product([...], *slices)
