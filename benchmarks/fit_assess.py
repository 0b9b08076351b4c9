"""Fit the network with which `assess` predicts the noise fraction of a residual."""

import click
import numpy as np
import torch
from scipy import ndimage

from assess_cases import GRID, REPEAT_COUNT, generate_case
from tvarray.pipeline.noise_fraction import MSE_TOLERANCE, WEIGHTS_PATH
from tvarray.pipeline.residual_statistics import compute_residual_statistics
from tvarray.simulate.random_fields import sample_log_uniform, sample_smooth_field
from tvarray.simulate.textures import TEXTURES, generate_texture

HIDDEN_COUNT, STEP_COUNT, BATCH_SIZE = 48, 2000, 256
#: The standard deviation of the noise that regularises the standardised statistics.
INPUT_NOISE = 0.2


def sample_view(rng, is_whole):
    """Return a crop, and a map that is NaN at the pixels to be masked in it and 0 elsewhere."""
    sides = GRID if is_whole else rng.integers(32, np.add(GRID, 1))
    starts = rng.integers(np.subtract(GRID, sides) + 1)
    box = tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))
    holes = np.zeros(sides)
    if not is_whole and rng.random() < 0.4:
        field = sample_smooth_field(rng, tuple(sides), rng.choice([0.3, 3, 20]))
        holes[field < np.quantile(field, rng.uniform(0, 0.6))] = np.nan
    return box, holes


def extract_samples(case, rng):
    """Yield a sample for each result, and for two cropped and masked views."""
    results = [result for result, _ in case.results.values()]
    # Mixtures cover the results between correct denoising and erasure.
    blurred = ndimage.gaussian_filter(results[0], (0, *[rng.uniform(0.5, 4)] * 2))
    results.append(results[0] + rng.uniform(0.1, 1) * (blurred - results[0]))
    views = [(result, True) for result in results] + [(results[0], False)]
    views.append((results[rng.integers(1, len(results))], False))
    for result, is_whole in views:
        box, holes = sample_view(rng, is_whole)
        channel = rng.integers(len(result))
        planes = (x[channel][box] + holes for x in (case.image, result, case.reference))
        yield from make_sample(*planes)


def extract_overlay_sample(case, rng):
    """Add a texture to the scene, which the result lacks although it keeps all other detail."""
    texture = generate_texture(rng, GRID, rng.choice([k for k in TEXTURES if k != "field"]))
    image, reference, result = case.image[0], case.reference[0], case.results["`denoise`"][0][0]
    contrast = np.std(image - reference) * sample_log_uniform(rng, 1, 20)
    texture = (texture - texture.mean()) * contrast / (texture.std() + 1e-9)
    retained = rng.choice([0, 1]) * ndimage.gaussian_filter(texture, rng.uniform(2, 10))
    yield from make_sample(image + texture, result + retained, reference + texture)


def make_sample(image, result, reference):
    """Yield the statistics followed by the true noise fraction, unless the residual is zero."""
    noise, residual = image - reference, image - result
    if np.nanmean(residual**2) > 1e-14:
        tolerance = MSE_TOLERANCE / 2 * noise**2 * REPEAT_COUNT / (REPEAT_COUNT + 1)
        fraction = np.nanmean(noise * residual + tolerance) / np.nanmean(residual**2)
        yield np.append(compute_residual_statistics(image, result), np.clip(fraction, 0, 1))


def fit_network(samples):
    """Return the weights of a perceptron with one hidden layer, for unstandardised statistics."""
    torch.manual_seed(0)
    mean, std = samples[:, :-1].mean(axis=0), samples[:, :-1].std(axis=0)
    inputs = torch.tensor((samples[:, :-1] - mean) / std, dtype=torch.float32)
    targets = torch.tensor(samples[:, -1], dtype=torch.float32)
    hidden, output = torch.nn.Linear(len(mean), HIDDEN_COUNT), torch.nn.Linear(HIDDEN_COUNT, 1)
    network = torch.nn.Sequential(hidden, torch.nn.ReLU(), output)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        batch = torch.randint(len(inputs), (BATCH_SIZE,))
        logits = network(inputs[batch] + INPUT_NOISE * torch.randn(BATCH_SIZE, len(mean)))[:, 0]
        optimiser.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, targets[batch]).backward()
        optimiser.step()
        schedule.step()
    weight, bias, output_weight, output_bias = (p.detach().numpy() for p in network.parameters())
    return {
        "hidden_weight": (weight / std).T,
        "hidden_bias": bias - weight @ (mean / std),
        "output_weight": output_weight[0],
        "output_bias": output_bias[0],
    }


@click.command()
@click.option("--cases", "case_count", type=int, default=1784, show_default=True)
def main(case_count):
    """Replace the weights in the source tree. The seeds differ from those of assess.py."""
    samples = []
    for index in range(case_count):
        case = generate_case([1, index])
        samples += extract_samples(case, np.random.default_rng(index))
        if index % 5 < 2:
            samples += extract_overlay_sample(case, np.random.default_rng([3, index]))
    np.savez(WEIGHTS_PATH, **fit_network(np.array(samples)))


if __name__ == "__main__":
    main()
