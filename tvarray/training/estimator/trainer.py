"""Training of the noise estimator, with PyTorch's autograd."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from tvarray.backend import Backend
from tvarray.noise.estimator.features import STATISTIC_COUNT, build_transpose_permutation
from tvarray.noise.estimator.network import (
    BIN_WIDTHS,
    LAYER_SHAPES,
    get_fixed_weights,
    run_network,
)
from tvarray.progress import Progress, ProgressCallback
from tvarray.simulate.random_fields import Shape, choose_weighted
from tvarray.training.estimator.dataset import Example, get_sampler
from tvarray.training.estimator.loss import compute_loss
from tvarray.training.estimator.migration import migrate_weights

#: Limits on a batch. Large images have smaller batches, which balances the time of the steps.
MAX_BATCH_SIZE, MAX_BATCH_BLOCKS = 16, 4096
#: A GPU's step is bound by its launches, so it takes no longer with this many times the batch.
GPU_BATCH_FACTOR = 12
LEARNING_RATE, WEIGHT_DECAY = 8e-4, 0.03


def train_estimator(
    rng: Generator,
    dataset: Mapping[Shape, Example],
    steps: int,
    progress: ProgressCallback,
    start: Mapping[str, np.ndarray] | None = None,
    device: str = "cpu",
) -> dict[str, np.ndarray]:
    """Return the weights after `steps` steps, from the weights `start` or from random ones."""
    initial = {name: _init_layer(rng, name, *shape) for name, shape in LAYER_SHAPES.items()}
    initial |= migrate_weights(start) if start else {}
    like = torch.zeros(0, device=device)
    weights = {n: like.new_tensor(w).requires_grad_() for n, w in initial.items()}
    # Muon converges several times faster than Adam on wide matrices, but not on narrow ones.
    momenta = {w: torch.zeros_like(w) for w in weights.values() if w.shape[1] > 8}
    adam = torch.optim.Adam([w for w in weights.values() if w.shape[1] <= 8])
    spatial = {grid: like.new_tensor(get_sampler(grid).spatial_weights) for grid in dataset}
    counts = {grid: len(examples.values) for grid, examples in dataset.items()}
    tensors = {grid: [torch.from_numpy(x).to(device) for x in dataset[grid]] for grid in dataset}
    fixed, batch_factor = get_fixed_weights(like), 1 if like.is_cpu else GPU_BATCH_FACTOR

    def sample_loss() -> Tensor:
        grid = choose_weighted(rng, counts)
        batch_size = math.ceil(min(MAX_BATCH_SIZE, MAX_BATCH_BLOCKS / len(spatial[grid])))
        indices = rng.integers(counts[grid], size=batch_size * batch_factor)
        selection = torch.as_tensor(indices, device=device)
        batch = Example(*(field[selection].float() for field in tensors[grid]))
        if not get_sampler(grid).is_folded and rng.random() < 0.5:
            batch = transpose_batch(batch)
        inputs = batch.values, batch.intensity_weights, batch.knot_positions
        prediction = run_network(Backend(), weights | fixed, *inputs, spatial[grid])
        return compute_loss(prediction, batch, grid, spatial[grid])

    for step in range(steps):
        loss = (sample_loss() + sample_loss()) / 2
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        rate = LEARNING_RATE * min((step + 1) / 100, 1 - step / steps)
        adam.param_groups[0]["lr"] = rate / 2
        adam.step()
        adam.zero_grad()
        for weight, momentum in momenta.items():
            _apply_muon_step(weight, momentum, rate)
        progress(Progress(step + 1, steps, {"loss": loss.item()}))
    return {name: weight.numpy(force=True) for name, weight in weights.items()}


def transpose_batch(batch: Example) -> Example:
    """Return the examples of the transposed images."""
    spectrum = batch.spectrum.unflatten(1, (len(BIN_WIDTHS), -1)).mT.flatten(1)
    order = build_transpose_permutation()[: batch.values.shape[-1]]
    band_order = [i - STATISTIC_COUNT for i in order[STATISTIC_COUNT:]][: batch.signal.shape[-1]]
    signal = batch.signal[..., band_order]
    return batch._replace(values=batch.values[..., order], signal=signal, spectrum=spectrum)


@torch.no_grad()
def _apply_muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    """Step along the momentum, orthogonalised by Jordan's Newton–Schulz iteration.

    PyTorch's Muon uses bfloat16, which most CPUs emulate 20 times more slowly.
    """
    gradient, weight.grad = weight.grad, None
    assert gradient is not None
    step = gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95)
    is_tall = step.shape[0] > step.shape[1]
    step = (step.T if is_tall else step) / (step.norm() + 1e-7)
    for _ in range(4):
        gram = step @ step.T
        step = step.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), step, beta=3.4445)
    weight *= 1 - rate * WEIGHT_DECAY
    weight -= 0.2 * rate * math.sqrt(max(weight.shape)) * (step.T if is_tall else step)


def _init_layer(rng: Generator, name: str, input_size: int, output_size: int) -> np.ndarray:
    """Initialise outputs and residual branches near zero, and the bias in row 0 to zero."""
    is_output = name.endswith(("_out", "level", "attend"))
    std = (0.1 if is_output else 0.8) / math.sqrt(input_size)
    weight = rng.normal(0, std, (1 + input_size, output_size))
    weight[0] = 0
    return weight
