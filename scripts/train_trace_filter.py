"""Train the low-rank model's trace filter on generated traces. Requires PyTorch."""

from pathlib import Path

import click
import numpy as np
import torch
from scipy import signal

from tvarray.models.low_rank.trace_filter import BAND_WIDTHS, DILATIONS, run_network, split_bands
from tvarray_numpy import load

LENGTH, BATCH_SIZE, CHANNEL_COUNT, TRACE_COUNT = 256, 16, 24, 30_000
#: Each trace is weighted by the inverse of its MSE plus this, so that easy traces count too.
MSE_OFFSET = 0.15
#: The two samples of a step above `MIN_ONSET_HEIGHT` sigma have this weight. With equal weights,
#: the best estimate would shrink a step of 5 sigma by a quarter.
ONSET_WEIGHT, MIN_ONSET_HEIGHT = 12, 3.5


def sample_log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def generate_source(rng):
    """Return transients, spikes, steps, peaks or a Gaussian process, of height about 1."""
    times = np.arange(2 * LENGTH)
    events = rng.random(2 * LENGTH) < sample_log_uniform(rng, 0.003, 0.08)
    events = events * rng.lognormal(0, rng.uniform(0, 0.6), 2 * LENGTH)
    kind = rng.choice(6, p=[0.36, 0.14, 0.06, 0.08, 0.3, 0.06])
    if kind == 0:
        decay, rise = sample_log_uniform(rng, 1.5, 50), sample_log_uniform(rng, 0.03, 4)
        kernel = np.exp(-times / decay) * -np.expm1(-(times + 1) / rise)
    elif kind == 1:
        kernel = np.exp(-times / sample_log_uniform(rng, 0.05, 1.5))
    elif kind == 2:
        kernel = 1.0 * (times < sample_log_uniform(rng, 2, 200))
    elif kind == 3:
        kernel = np.exp(-0.5 * ((times - 64) / sample_log_uniform(rng, 0.7, 15)) ** 2)
    else:
        centre = 0 if kind == 4 else sample_log_uniform(rng, 0.01, 0.5)
        width = sample_log_uniform(rng, 0.002, 1) if kind == 4 else centre * rng.uniform(0.02, 0.3)
        distance = (np.fft.rfftfreq(2 * LENGTH) - centre) / width
        amplitude = (1 + distance**2) ** -sample_log_uniform(rng, 0.4, 4)
        process = np.fft.irfft(amplitude * np.fft.rfft(rng.standard_normal(2 * LENGTH)))
        return process[:LENGTH] / process.std() / 3
    return signal.fftconvolve(events, kernel / kernel.max())[LENGTH : 2 * LENGTH]


def generate_trace(rng):
    """Return a mixture of up to three sources, in units of the noise's sigma."""
    trace, height = np.zeros(LENGTH), sample_log_uniform(rng, 1, 30 if rng.random() < 0.9 else 1000)
    for _ in range(rng.choice(4, p=[0.04, 0.56, 0.25, 0.15])):
        trace += rng.choice([-1, 1]) * height * generate_source(rng)
        height *= sample_log_uniform(rng, 0.05, 1)
    return trace


def compute_sample_weights(clean):
    """Return the weight of each sample's squared error, with a mean of 1 in each trace."""
    is_onset = np.pad(np.abs(np.diff(clean)) > MIN_ONSET_HEIGHT, [(0, 0), (1, 1)])
    weights = np.where(is_onset[:, 1:] | is_onset[:, :-1], ONSET_WEIGHT, 1)
    return np.float32(weights / weights.mean(axis=1, keepdims=True))


def init_weights():
    band_count = len(BAND_WIDTHS) - 1
    weights = {
        "input": 0.3 * torch.randn(2 * band_count, CHANNEL_COUNT),
        "taps": 0.06 * torch.randn(len(DILATIONS), 3 * CHANNEL_COUNT, CHANNEL_COUNT),
        "bias": torch.zeros(len(DILATIONS), CHANNEL_COUNT),
        "output": 0.01 * torch.randn(CHANNEL_COUNT, 1 + band_count),
    }
    return {name: weight.requires_grad_() for name, weight in weights.items()}


@click.command()
@click.argument("output_path", metavar="OUTPUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--steps", "step_count", default=14_000, show_default=True)
def main(output_path, step_count):
    """Write the weights to OUTPUT, an .npz file."""
    torch.manual_seed(0)
    rng, backend, weights = np.random.default_rng(0), load(), init_weights()
    traces = np.array([generate_trace(rng) for _ in range(TRACE_COUNT)], np.float32)
    optimiser = torch.optim.Adam(weights.values(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 0.004, total_steps=step_count, pct_start=0.05, cycle_momentum=False
    )
    errors = []
    for step in range(1, step_count + 1):
        noise = rng.standard_normal((BATCH_SIZE, LENGTH), np.float32)
        clean = traces[rng.integers(TRACE_COUNT, size=BATCH_SIZE)]
        bands = torch.from_numpy(split_bands(backend, clean + noise))
        error = run_network(weights, bands) - torch.from_numpy(noise)
        mse = torch.mean(torch.from_numpy(compute_sample_weights(clean)) * error**2, dim=1)
        optimiser.zero_grad()
        torch.log(mse + MSE_OFFSET).mean().backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        optimiser.step()
        schedule.step()
        errors.append(mse.mean().item())
        if step % 1000 == 0:
            print(f"Step {step}: MSE {np.mean(errors[-1000:]):.4f}", flush=True)
            np.savez(output_path, **{name: x.detach().numpy() for name, x in weights.items()})


if __name__ == "__main__":
    main()
