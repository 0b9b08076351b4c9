"""Train a pretrained filter model on photographs, real stacks and generated scenes.

DATA contains the directories that docs/models.md lists. An interrupted run resumes from its
checkpoint.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import tifffile
from PIL import Image

import tvarray as tva
from tvarray import simulate
from tvarray.inputs import AxisSpec, ValidatedInput
from tvarray.noise.estimator.estimation import estimate_packed_noise
from tvarray.noise.normaliser import InstrumentNormaliser
from tvarray.simulate.random_fields import normalise_range, sample_log_uniform, sample_smooth_field
from tvarray.simulate.scenes import sample_photo_crop
from tvarray.simulate.specimens import render_points

BACKENDS = {"cpu": "numpy", "cuda": "cupy"}
#: The sigma range for photographs with values from 0 to 255.
PHOTO_SIGMA_RANGE = (4, 60)
#: Other scenes are scaled for this sigma. A crop's weight in the loss is proportional to its
#: sigma, so the higher value compensates for the smaller errors on these scenes.
SCENE_SIGMA = 70
#: A scene whose range exceeds this is scaled down, together with its noise.
MAX_SCENE_RANGE = 500
#: The number of recordings whose mean is the training target.
REPEAT_COUNT = 8
#: The ratio of MSE to noise variance below which a scene's weight saturates.
MIN_RELATIVE_MSE = 0.06


class Example(NamedTuple):
    """Arguments of `train_filters` for one image, with shape (channels, *grid)."""

    clean: np.ndarray
    noisy: np.ndarray | None = None
    sigma: tuple[float, float] = (0.7 * SCENE_SIGMA, 1.3 * SCENE_SIGMA)


class ExampleSampler:
    """Random training data. Each ``sample_*`` method returns one `Example` of up to `grid`."""

    def __init__(self, data_directory, grid, channel_count):
        self.grid, self.channel_count, self.rng = grid, channel_count, np.random.default_rng(0)
        names = ["colour-train", "photos"] + (["bsd400"] if channel_count == 1 else [])
        paths = [path for name in names for path in sorted((data_directory / name).iterdir())]
        mode = "L" if channel_count == 1 else "RGB"
        self.photos = [np.asarray(Image.open(path).convert(mode)) for path in paths]
        stack_paths = sorted((data_directory / "stacks/train").iterdir())
        self.stacks = [read_normalised_stack(path) for path in stack_paths]

    def list_photo_examples(self):
        """Return every photograph, and in colour also at half size, where JPEG chroma is sharp."""
        factors, sigma = ((1,), PHOTO_SIGMA_RANGE) if self.channel_count == 1 else ((1, 2), (1, 60))
        images = (Image.fromarray(photo).reduce(k) for photo in self.photos for k in factors)
        return [
            Example(np.moveaxis(np.atleast_3d(np.float32(image)), 2, 0), sigma=sigma)
            for image in images
        ]

    def sample_real(self):
        return Example(self._scale_contrast(self._apply_tint(self._crop_stack(self.grid)), 3, 30))

    def sample_generated(self):
        scene = simulate.generate_scene(self.rng, self.grid, self.channel_count)
        return Example(self._scale_contrast(scene, 2.5, 80))

    def sample_high_contrast(self):
        scene = simulate.generate_scene(self.rng, self.grid, self.channel_count)
        return Example(self._scale_contrast(scene, 80, 800))

    def sample_time_series(self):
        series = simulate.generate_time_series(self.rng, self.grid, self.channel_count)
        return Example(self._scale_contrast(series, 2.5, 80))

    def sample_moving_photo(self):
        photos = [self._choose_photo()] * 9
        series = simulate.generate_time_series(
            self.rng, self.grid, self.channel_count, photos=photos
        )
        return Example(255 * series, sigma=PHOTO_SIGMA_RANGE)

    def sample_unrelated_planes(self):
        planes = [
            sample_photo_crop(self.rng, self._choose_photo(), self.grid[1:], self.channel_count)
            for _ in range(self.grid[0])
        ]
        return Example(255 * np.stack(planes, axis=1), sigma=PHOTO_SIGMA_RANGE)

    def sample_unrelated_channels(self):
        channels = [self._generate_scene(1)[0] for _ in range(self.channel_count)]
        return Example(np.stack([self._scale_contrast(channel, 3, 30) for channel in channels]))

    def sample_faint_spots(self):
        """Return spots near the detection limit. In a time series they blink or diffuse."""
        rng, (frame_count, *plane_shape) = self.rng, (1, *self.grid)[-3:]
        spot_count = int(np.prod(plane_shape) * sample_log_uniform(rng, 1e-3, 5e-3))
        width = rng.uniform(1, 2.2)
        steps = rng.choice([0, 0.5, 2, 5]) * rng.normal(size=(frame_count, spot_count, 2))
        starts = rng.uniform(0, plane_shape, (spot_count, 2))
        positions = (starts + steps.cumsum(axis=0)) % plane_shape
        draws = rng.random((frame_count, spot_count))
        is_on = draws < (rng.choice([1, 1, 0.5, 0.15]) if frame_count > 1 else 1)
        snrs = rng.lognormal(np.log(rng.uniform(5, 14)), 0.5, spot_count)
        # A flux of 2·√π·width has a matched-filter signal-to-noise ratio of 1.
        fluxes = is_on * 2 * np.sqrt(np.pi) * width * snrs
        frames = zip(positions, fluxes, strict=True)
        spots = np.stack([render_points(plane_shape, *frame, width) for frame in frames])
        amplitude, smoothness = sample_log_uniform(rng, 0.03, 1.5), sample_log_uniform(rng, 8, 40)
        background = amplitude * sample_smooth_field(rng, tuple(plane_shape), smoothness)
        scene = np.float32(SCENE_SIGMA * (spots + background)).reshape(self.grid)
        return Example(self._apply_tint(scene))

    def sample_recording(self, kind=None):
        """Return a simulated recording, normalised with its estimated noise as in `denoise`.

        The target is the mean of further recordings after the same transform. Recordings that
        need no transform, or whose normalised sigma is far from 1, are resampled.
        """
        rng, scene = self.rng, self._generate_scene(self.channel_count)
        instrument = simulate.sample_instrument(rng, scene.shape, kind)
        image = instrument.record_image(scene, rng)
        validated = ValidatedInput.from_array(image, AxisSpec(channel_axis=0), None)
        backend, layout = validated.backend, validated.layout
        noise = estimate_packed_noise(backend, image[None], layout)
        if noise.is_uniform_white.all():
            return self.sample_recording(kind)
        normaliser = InstrumentNormaliser(noise, scene.shape[1:], layout.relative_spacing)
        recordings = [image, *(instrument.record_image(scene, rng) for _ in range(REPEAT_COUNT))]
        noisy, *repeats = (normaliser.forward(backend, x[None])[0] for x in recordings)
        clean = np.mean(repeats, axis=0)
        if not 0.25 < np.std(noisy - clean) < 1.6:
            return self.sample_recording(kind)
        return Example(SCENE_SIGMA * clean, SCENE_SIGMA * noisy, (SCENE_SIGMA, SCENE_SIGMA))

    def sample_camera_recording(self):
        return self.sample_recording("camera")

    def _scale_contrast(self, scene, min_ratio, max_ratio):
        """Scale `scene` to a random ratio of its range to `SCENE_SIGMA`."""
        low, high = np.percentile(scene[..., ::2, ::2], [0.1, 99.9])
        value_range = max(high - low, 0.1 * np.ptp(scene), 1e-6)
        ratio = sample_log_uniform(self.rng, min_ratio, max_ratio)
        return np.float32(scene * (SCENE_SIGMA * ratio / value_range))

    def _apply_tint(self, grey):
        colour = self.rng.uniform(self.rng.random(), 1, self.channel_count)
        return np.multiply.outer(np.float32(colour / colour.max()), grey)

    def _choose_photo(self):
        return self.photos[self.rng.integers(len(self.photos))]

    def _crop_stack(self, grid):
        rng, stack = self.rng, self.stacks[self.rng.integers(len(self.stacks))]
        if len(stack) >= 128:  # These volumes have cubic voxels.
            stack = stack.transpose(rng.permutation(3))
        # Skipping planes simulates thick slices and fast motion.
        stack = stack[:: rng.choice([1, 1, 1, 2, 3])]
        shape = np.minimum((1, *grid)[-3:], stack.shape)
        corners = (rng.integers(stack.shape - shape + 1) for _ in range(2))
        crops = (stack[tuple(map(slice, corner, corner + shape))] for corner in corners)
        # Much of a scan is empty, so take the crop with more contrast.
        return max(crops, key=np.std).reshape(shape[-len(grid) :])

    def _generate_scene(self, channel_count):
        """Return a crop of a real stack, a generated scene or a generated time series."""
        rng, grid, photos = self.rng, self.grid, [self._choose_photo()]
        if rng.random() < 0.2:
            crop = normalise_range(self._crop_stack(grid))
            padding = [(0, side - length) for side, length in zip(grid, crop.shape, strict=True)]
            return self._apply_tint(np.pad(crop, padding, "reflect"))[:channel_count]
        if len(grid) == 3 and rng.random() < 0.5:
            return simulate.generate_time_series(rng, grid, channel_count, photos=photos)
        return simulate.generate_scene(rng, grid, channel_count, photos=photos)


def read_normalised_stack(path):
    stack = tifffile.imread(path).astype(np.float32)
    return (stack - stack.min()) / np.ptp(stack)


def scale_example(example, factor):
    clean, noisy = (x if x is None else np.float32(factor * x) for x in example[:2])
    return Example(clean, noisy, tuple(factor * np.array(example.sigma)))


def limit_range(example):
    """Scale down a high-contrast scene, so that its weight in the loss is that of a photograph."""
    if example.sigma == PHOTO_SIGMA_RANGE:
        return example
    return scale_example(example, min(1, MAX_SCENE_RANGE / (np.ptp(example.clean) + 1e-6)))


def scale_by_inverse_error(example, model):
    """Weight a scene by the inverse of its MSE under `model`, so that the loss tracks dB."""
    clean, noisy, sigma = example.clean, example.noisy, np.mean(example.sigma)
    if noisy is None:
        noisy, target_variance = np.random.default_rng(0).normal(clean, sigma), 0
    else:
        target_variance = np.var(noisy - clean) / (1 + REPEAT_COUNT)
    result = model.apply(np.float32(noisy), sigma, channel_axis=0)
    relative_mse = max(np.mean((result - clean) ** 2) - target_variance, 0) / sigma**2
    factor = SCENE_SIGMA / sigma * MIN_RELATIVE_MSE / (MIN_RELATIVE_MSE + relative_mse)
    return scale_example(example, factor)


class Recipe(NamedTuple):
    #: Arguments of `train_filters`. The crop widths make the dual a whole number of SIMD vectors.
    options: dict
    #: The megapixels to draw from each ``ExampleSampler.sample_*`` method.
    megapixels: dict[str, int]
    grid: tuple[int, ...] = (128, 128)
    channel_count: int = 1
    #: Whether to add all photographs, about 70 megapixels.
    uses_photos: bool = False
    #: The white-noise model to fine-tune.
    start: str | None = None


GREY_OPTIONS = {"size": 6, "stride": 2, "planes": 1, "batch": 6, "crop": (56, 120)}
FAST_OPTIONS = GREY_OPTIONS | {"filters": 24, "layers": 10, "gates": 8}
LARGE_OPTIONS = GREY_OPTIONS | {"filters": 48, "layers": 16, "gates": 12}
COLOUR_OPTIONS = {"size": 5, "stride": 1, "planes": 1, "batch": 4, "crop": (44, 62)}
COLOUR_OPTIONS |= {"filters": 48, "layers": 8, "gates": 8}
STACK_OPTIONS = {"size": 4, "stride": 2, "planes": 2, "batch": 3, "crop": (8, 44, 58)}
STACK_OPTIONS |= {"filters": 40, "layers": 22, "gates": 12}
GREY_MEGAPIXELS = {"real": 4, "generated": 4, "faint_spots": 6, "high_contrast": 2, "recording": 2}
RECIPES = {
    "filters-fast": Recipe(FAST_OPTIONS, GREY_MEGAPIXELS, uses_photos=True),
    "filters-large": Recipe(LARGE_OPTIONS, GREY_MEGAPIXELS, uses_photos=True),
    "filters-colour": Recipe(
        COLOUR_OPTIONS,
        {"real": 1, "generated": 2, "high_contrast": 1, "unrelated_channels": 2, "recording": 5},
        channel_count=3,
        uses_photos=True,
    ),
    "filters-stack": Recipe(
        STACK_OPTIONS,
        {"real": 44, "generated": 14, "time_series": 8, "moving_photo": 14, "faint_spots": 5}
        | {"unrelated_planes": 7, "high_contrast": 2, "recording": 5},
        grid=(12, 72, 72),
    ),
    "filters-instrument": Recipe(
        LARGE_OPTIONS,
        {"recording": 30, "faint_spots": 3, "real": 1, "high_contrast": 1},
        start="filters-large",
    ),
    "filters-camera": Recipe(
        COLOUR_OPTIONS,
        {"camera_recording": 10, "recording": 2},
        channel_count=3,
        start="filters-colour",
    ),
}


@cache
def load_sampler(data_directory, name):
    return ExampleSampler(data_directory, RECIPES[name].grid, RECIPES[name].channel_count)


def sample_megapixel(data_directory, name, source, seed):
    """Return examples from one source that total a million pixels."""
    sampler, start = load_sampler(data_directory, name), RECIPES[name].start
    sampler.rng = np.random.default_rng(seed)
    rescale = partial(scale_by_inverse_error, model=tva.load_model(start)) if start else limit_range
    sample = getattr(sampler, f"sample_{source}")
    return [rescale(sample()) for _ in range(10**6 // np.prod(sampler.grid))]


def build_dataset(data_directory, name, seed):
    recipe = RECIPES[name]
    sources = [source for source, count in recipe.megapixels.items() for _ in range(count)]
    seeds = np.random.SeedSequence(seed).spawn(len(sources))
    examples = []
    if recipe.uses_photos:
        examples += load_sampler(data_directory, name).list_photo_examples()
    with ProcessPoolExecutor() as pool:
        for batch in pool.map(partial(sample_megapixel, data_directory, name), sources, seeds):
            examples += batch
    return examples


@click.command(help=__doc__)
@click.argument("data_directory", metavar="DATA", type=Path)
@click.argument("name", type=click.Choice(list(RECIPES)))
@click.argument("output_path", metavar="OUTPUT", type=Path)
@click.option("--steps", default=20_000)
@click.option("--batch", type=int)
@click.option("--rate", type=float)
@click.option("--start", help="A model to fine-tune.")
@click.option("--seed", default=0)
@click.option("--device", type=click.Choice(list(BACKENDS)), default="cpu")
def main(data_directory, name, output_path, device, **overrides):
    options = RECIPES[name].options | {"start": RECIPES[name].start, "backend": BACKENDS[device]}
    options |= {key: value for key, value in overrides.items() if value is not None}
    checkpoint = output_path.with_name(f"{output_path.name}.checkpoint")
    clean, noisy, sigma = zip(*build_dataset(data_directory, name, options["seed"]), strict=True)
    model = tva.train_filters(
        clean, noisy, sigma=sigma, channel_axis=0, checkpoint=checkpoint, **options
    )
    model.info["note"] = "Trained by scripts/train_models.py; docs/models.md credits the data."
    model.save(output_path)
    checkpoint.unlink()


if __name__ == "__main__":
    main()
