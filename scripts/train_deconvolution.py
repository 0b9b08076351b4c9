"""Train the penalty network of `deconvolve` through its iteration. This needs PyTorch.

DATA contains bsd400, science-train and stacks/train.
"""

import math
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np
import tifffile
import torch
from PIL import Image
from scipy import ndimage

import tvarray as tva
from tvarray.inverse.operators.blur import BlurOperator
from tvarray.inverse.penalty_network import PenaltyNetwork, compute_psf_statistics
from tvarray.inverse.richardson_lucy import BlurredData, iterate_stages
from tvarray.simulate import fluorescence, generate_scene, specimens
from tvarray.simulate.random_fields import normalise_range, sample_log_uniform, sample_smooth_field
from tvarray.training.filters import soap

FEATURE_COUNT, HIDDEN_COUNT, OUTPUT_COUNT, PSF_FEATURE_COUNT = 25, 32, 16, 5
#: Stages with their own parameters, and iterations per stage.
STAGE_COUNT, ITERATION_COUNT = 5, 4
#: The grid and the batch size of successive steps. The deep grid has room for a widefield haze.
DEEP_GRID = (40, 24, 24)
BATCHES = [((16, 24, 24), 3)] * 3 + [
    ((20, 28, 28), 2),
    (DEEP_GRID, 2),
    ((56, 56), 6),
    ((64, 64), 5),
]
#: Relative to the scene's variance. Smaller errors do not count.
MIN_MSE = 2e-4
PSF_POOL_SIZE = 120


def generate_stars(rng, grid):
    """Points whose fluxes span three decades."""
    points, count = np.zeros(grid), rng.integers(3, 20)
    points[*rng.integers(0, grid, (count, len(grid))).T] = 1e3 ** rng.random(count)
    return ndimage.gaussian_filter(points, rng.uniform(0, 0.9))


GENERATORS = [
    *[fluorescence.generate_beads] * 4,
    generate_stars,
    *[specimens.generate_spots, specimens.generate_filaments, specimens.generate_cells] * 2,
    fluorescence.generate_tissue,
    fluorescence.generate_labelled_cells,
    specimens.generate_phantom,
    specimens.generate_clouds,
    lambda rng, grid: generate_scene(rng, grid)[0],
]


class MatrixBackend(tva.Backend):
    """Smooths by a banded matrix, whose derivative is far cheaper than that of shifted slices."""

    batch_pixels = 2**30

    def smooth(self, image, axis, taps):
        matrix = build_smoothing_matrix(image.shape[axis], tuple(taps.tolist()))
        return (matrix @ image.reshape(-1, len(matrix), math.prod(image.shape[axis + 1 :]))).view(
            image.shape
        )


@cache
def build_smoothing_matrix(length, taps):
    return torch.tensor(
        ndimage.correlate1d(np.eye(length, dtype=np.float32), taps, 0, mode="nearest")
    )


@cache
def build_psf(grid, seed):
    """Return a Gaussian, confocal or widefield PSF. A deep grid always has a widefield one."""
    rng, shape = np.random.default_rng(seed), [n - 1 for n in grid]
    if grid == DEEP_GRID:
        shape = shape[:1] * 3
    elif seed % 3 == 0:
        point, width = (
            np.pad(np.ones([1] * len(grid)), [[n // 2] for n in shape]),
            sample_log_uniform(rng, 0.6, 2.6),
        )
        first = rng.uniform(0.7, 3.5) if len(grid) == 3 else width * rng.uniform(0.7, 1.4)
        psf = ndimage.gaussian_filter(point, [first, width, width][: len(grid)], mode="constant")
        return psf / psf.sum()
    step = sample_log_uniform(rng, *((0.045, 0.13) if rng.random() < 0.7 else (0.13, 0.5)))
    spacing = (max(step, sample_log_uniform(rng, 0.12, 0.5)), step, step)[-len(grid) :]
    kind = "confocal" if grid != DEEP_GRID and rng.random() < 0.3 else "widefield"
    optics = {"na": rng.uniform(0.7, 1.4), "index": 1.515, "wavelength": 0.52}
    return tva.psf(**optics, spacing=spacing, kind=kind, shape=shape)


def sample_scene(rng, grid, volumes, photos):
    """Return a scene with a peak of 1. Some are isolated, so that their haze leaves the image."""
    if rng.random() > 0.15:
        scene = np.maximum(GENERATORS[rng.integers(len(GENERATORS))](rng, grid), 0)
    elif len(grid) == 2:
        scene = generate_scene(rng, grid, photos=photos)[0]
    else:
        deep_volumes = [volume for volume in volumes if len(volume) >= grid[0]]
        volume = deep_volumes[rng.integers(len(deep_volumes))]
        box = [
            slice(a := rng.integers(m - n + 1), a + n)
            for m, n in zip(volume.shape, grid, strict=True)
        ]
        scene = normalise_range(ndimage.gaussian_filter(volume[*box], rng.uniform(0.4, 1)))
    if rng.random() < 0.3:
        scene = ndimage.gaussian_filter(scene, rng.uniform(0.5, 1.2), mode="wrap")
    if rng.random() < (0.65 if grid == DEEP_GRID else 0.2):
        offsets = np.ix_(*((np.arange(n) - n / 2) / (n * rng.uniform(0.15, 0.4)) for n in grid))
        radius = np.sqrt(sum(offset**2 for offset in offsets))
        scene = scene * np.clip((1 - radius) * rng.uniform(3, 10), 0, 1)
    if scene.std() > 0.003 * scene.max() > 0:
        return scene / scene.max()
    return sample_scene(rng, grid, volumes, photos)


def sample_recording(rng, scene, psf):
    """Return the arrays of one problem, in units of the standard deviation of its truth."""
    grid = scene.shape
    true_psf = psf.clip(0) ** (rng.uniform(0.9, 1.1) if rng.random() < 0.2 else 1)
    blur = BlurOperator(
        tva.Backend(), true_psf[None, None] / true_psf.sum(), grid, scene[None, None]
    )
    background = 0 if rng.random() < 0.45 else sample_log_uniform(rng, 0.005, 1.5)
    if rng.random() < 0.3:
        background *= np.exp(0.15 * sample_smooth_field(rng, grid, 16))
    peak = sample_log_uniform(rng, *((4, 15_000) if rng.random() < 0.85 else (1e4, 3e6)))
    truth = peak * (scene / blur.convolve(scene[None, None]).max() + background)
    blurred = blur.convolve(truth[None, None])[0, 0].clip(0)
    noises = [(1, 0), (1, sample_log_uniform(rng, 0.5, 5)), (0, peak**0.5 / 2)]
    gain, sigma = noises[rng.choice(3, p=[0.75, 0.13, 0.12])]
    measured = rng.normal(rng.poisson(blurred) if gain else blurred, sigma)
    lower = -1e9 if sigma or rng.random() < 0.15 else 0
    # The solver is told a noise model with errors like those of the estimator.
    dark_error = rng.integers(2) * blurred.mean() * sample_log_uniform(rng, 1e-3, 0.15)
    variance, gain = rng.lognormal(0, 0.12) * np.array(
        [sigma**2 + gain * (0.05 + dark_error), gain]
    )
    margins = [rng.integers(2, grid[0] // 4 + 1), *rng.integers(0, 4, len(grid) - 1)]
    margins = np.array(margins) * (rng.random() < (0.8 if grid == DEEP_GRID else 0.4))
    window = tuple(slice(margin, -margin or None) for margin in margins)
    measured, unit = np.pad(measured[window], margins[:, None], "edge"), truth.std()
    # Two further error terms stress the dim structures, and the empty regions.
    excess, dark_sigma = truth - truth.min(), (variance + gain * truth.min()) ** 0.5
    dim_weight = 1 / (excess + 0.3 * excess.mean() + dark_sigma)
    arrays = {
        "truth": truth / unit,
        "measured": measured / unit,
        "start": ndimage.gaussian_filter(measured, 1, mode="nearest").clip(lower) / unit,
        "known": np.pad(np.ones(grid)[window], margins[:, None]),
        "dim_weight": dim_weight / dim_weight.mean(),
        "relative_weight": (unit / (ndimage.maximum_filter(excess, 3) + dark_sigma)) ** 2 / 50,
    }
    scalars = {"lower": lower, "variance": variance / unit**2, "gain": gain / unit}
    return arrays | {name: np.full([1] * len(grid), value) for name, value in scalars.items()}


def init_parameters(rng):
    def sample_matrix(rows, columns):
        return rng.normal(0, columns**-0.5, (rows, columns))

    def append_zero_outputs(matrix):
        return np.pad(matrix, [(0, OUTPUT_COUNT), (0, 0)])

    context_count = PSF_FEATURE_COUNT + STAGE_COUNT
    parameters = {
        "first": append_zero_outputs(sample_matrix(HIDDEN_COUNT, FEATURE_COUNT)),
        "second": 0.5 * sample_matrix(HIDDEN_COUNT, HIDDEN_COUNT),
        "last": 0.02 * sample_matrix(OUTPUT_COUNT, HIDDEN_COUNT),
        "context": append_zero_outputs(0.3 * sample_matrix(2 * HIDDEN_COUNT, context_count)),
        "steps": np.tile([0, 1], (STAGE_COUNT, ITERATION_COUNT, 1)),
    }
    return {name: np.float32(values) for name, values in parameters.items()}


def build_network(parameters):
    """Map the raw steps into the range in which a constant heavy-ball step is stable."""
    sizes, momenta = (parameters["steps"].sigmoid() * torch.tensor([2, 0.97])).unbind(-1)
    return PenaltyNetwork(
        **parameters | {"steps": torch.stack([sizes * (1 + momenta), momenta], -1)}
    )


def compute_instability(steps):
    """Penalise the eigenvalues of the scaled Hessian at which a whole stage does not contract."""
    eigenvalues, (a, b, c, d) = torch.linspace(0, 1, 41)[1:], (1, 0, 0, 1)
    for size, momentum in steps.permute(1, 2, 0)[..., None]:
        factor = 1 + momentum - size * eigenvalues
        a, b, c, d = factor * a - momentum * c, factor * b - momentum * d, a, b
    return ((a + d).abs() - (a * d - b * c) - 1 + (eigenvalues / 2).clamp(max=0.1)).relu().sum()


def compute_log_mse(image, batch, weight=1):
    squares = weight * batch["known"] * (image - batch["truth"]) ** 2
    return (squares.flatten(1).sum(1) / batch["known"].flatten(1).sum(1) + MIN_MSE).log()


def compute_baseline(data, batch):
    """Return the log MSE of Richardson–Lucy with momentum, at its best iteration."""
    image = ahead = batch["start"].clamp(min=1e-3)
    counts, errors = data.known * data.measured.clamp(min=0), []
    coverage = data.adjoint(data.known).clamp(min=1e-3)
    for step in range(18):
        errors.append(compute_log_mse(image, batch))
        factor = data.adjoint(counts / data.blur(ahead).clamp(min=1e-6)) / coverage
        previous, image = image, ahead * factor.clamp(min=1e-3)
        ahead = torch.maximum(image + step / (step + 2) * (image - previous), 0.3 * image)
    return torch.stack(errors).amin(0)


def compute_loss(network, batch, psfs, stage_count):
    """Return the loss, and the last stage's gain in dB. A gain under 1 dB has more weight."""
    backend, start = MatrixBackend(), batch["start"]
    blur = BlurOperator(backend, np.stack(psfs)[:, None], tuple(start.shape[2:]), start)
    data = BlurredData(
        batch["measured"],
        batch["known"],
        blur.convolve,
        blur.correlate,
        lambda blurred: batch["variance"] + batch["gain"] * blurred.detach().clamp(min=0),
        np.stack([compute_psf_statistics(psf) for psf in psfs]),
        partial(torch.maximum, other=batch["lower"]),
    )
    baseline, loss = compute_baseline(data, batch), 0
    weights = np.r_[0, 0, 0, 0.25, np.ones(stage_count - 4)]
    stages = iterate_stages(backend, network, data, start)
    for weight, (image, _) in zip(weights / weights.sum(), stages, strict=False):
        error = compute_log_mse(image, batch)
        shortfall = torch.nn.functional.softplus(5 * (error - baseline + 0.25))
        dim, relative = (
            compute_log_mse(image, batch, batch[k + "_weight"]) for k in ("dim", "relative")
        )
        loss = loss + weight * (0.35 * (error + shortfall) + 0.1 * dim + 0.06 * relative).mean()
    gain = 10 / math.log(10) * (baseline - error).mean().item()
    return loss + 0.05 * compute_instability(network.steps), gain


def update_parameter(name, values, state, gradient, step, rate):
    """Apply SOAP to a matrix and Adam to the steps, as the filter trainer does to its own."""
    key = "threshold" if name == "steps" else "analysis"
    state = state or soap.init_state(key, values[None])
    arguments = {key: values[None]}, {key: state}, {key: gradient[None]}, *np.float32([step, rate])
    parameters, states = soap.update_parameters(tva.Backend(), *arguments)
    state = soap.update_eigenvectors(states[key]) if step % 10 == 1 else states[key]
    return np.float32(parameters[key][0]), state


@click.command()
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--steps", "step_count", default=1500)
@click.option("--rate", default=0.006)
@click.option("--seed", default=0)
def main(data_directory, output, step_count, rate, seed):
    torch.set_flush_denormal(True)
    patterns = "fluo_*", "ct_*", "mri_*"
    paths = sorted(p for name in patterns for p in (data_directory / "stacks/train").glob(name))
    volumes = [np.float32(tifffile.imread(path)) for path in paths]
    paths = [
        *data_directory.glob("science-train/*.png"),
        *sorted(data_directory.glob("bsd400/*"))[:20],
    ]
    photos = [np.array(Image.open(path).convert("F")) for path in sorted(paths)]
    rng = np.random.default_rng(seed)
    parameters, states, typical_norm, gains = init_parameters(rng), {}, None, []
    for step, (grid, size) in enumerate(islice(cycle(BATCHES), step_count), start=1):
        psfs = [build_psf(grid, seed) for seed in rng.integers(PSF_POOL_SIZE, size=size).tolist()]
        items = [
            sample_recording(rng, sample_scene(rng, grid, volumes, photos), psf) for psf in psfs
        ]
        batch = {
            k: torch.tensor(np.float32([item[k] for item in items]))[:, None] for k in items[0]
        }
        tensors = {name: torch.tensor(x, requires_grad=True) for name, x in parameters.items()}
        # Longer runs teach the last stage, which repeats, not to drift.
        stage_count = STAGE_COUNT + (step % 3 == 0) * rng.integers(2, 7)
        loss, gain = compute_loss(build_network(tensors), batch, psfs, stage_count)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(
            tensors.values(), 1.5 * (typical_norm or math.inf)
        ).item()
        if not math.isfinite(norm):
            continue
        typical_norm = typical_norm or norm
        typical_norm += 0.03 * (min(norm, 3 * typical_norm) - typical_norm)
        step_rate = rate * min(step / 10, 1, 1.5 * (1 - step / step_count) + 0.02)
        for name, tensor in tensors.items():
            arguments = parameters[name], states.get(name), tensor.grad.numpy(), step, step_rate
            parameters[name], states[name] = update_parameter(name, *arguments)
        gains.append(gain)
        if step % 50 == 0 or step == step_count:
            print(f"Step {step}: {np.mean(gains[-50:]):+.2f} dB over Richardson–Lucy", flush=True)
    network = build_network({name: torch.tensor(x) for name, x in parameters.items()})
    np.savez(output, **{name: tensor.numpy() for name, tensor in network._asdict().items()})


if __name__ == "__main__":
    main()
