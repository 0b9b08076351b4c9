"""The training loop of the filter network."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tvarray.backend import Array, Backend, to_host, warn_at_caller
from tvarray.models.filters.space_to_depth import CellLayout
from tvarray.progress import Progress, ProgressCallback
from tvarray.storage.atomic import PathLike, require_writable
from tvarray.training.dataset import TrainingDataset
from tvarray.training.filters.batch_loader import BatchLoader
from tvarray.training.filters.checkpoint import TrainingState
from tvarray.training.filters.loss import Batch, MSELoss
from tvarray.training.filters.parameters import Parameters, to_network
from tvarray.training.filters.soap import get_next_refresh_step, update_eigenvectors
from tvarray.training.filters.training_step import TrainingStep

VALIDATION_BATCH_COUNT = 16
#: In steps. Each validation is followed by a checkpoint.
MAX_VALIDATION_INTERVAL = 250


class DivergenceWarning(UserWarning):
    """Training diverged and was stopped."""


def train_network(
    backend: Backend,
    parameters: Parameters,
    training: TrainingDataset,
    validation: TrainingDataset,
    settings: dict[str, Any],
    rng: np.random.Generator,
    checkpoint: PathLike | None,
    progress: ProgressCallback | None,
) -> TrainingState:
    """Train from `parameters`, or resume from `checkpoint` if it exists."""
    run_identity = settings | {
        "data": training.compute_digest() + validation.compute_digest(),
        "start": {name: float(np.abs(values).sum()) for name, values in parameters.items()},
        "optimiser": "SOAP",
    }
    state = TrainingState.from_parameters(parameters)
    if checkpoint is not None:
        require_writable(checkpoint)
        if Path(checkpoint).exists():
            state = TrainingState.from_checkpoint(checkpoint, run_identity)
    batch_size, crop = settings["batch"], tuple(settings["crop"])
    network = to_network(parameters, CellLayout(settings["stride"], settings["planes"]))
    loss = MSELoss(backend, training, network, (batch_size, len(training.clean[0]), *crop))
    crops = [validation.sample_crops(batch_size, crop, rng) for _ in range(VALIDATION_BATCH_COUNT)]
    scorer = _build_scorer(loss, training, crops)

    def report_step(step: int) -> None:
        if progress:
            progress(Progress(step, settings["steps"], {"validation": state.history[-1][-1]}))

    try:
        for state in _iterate_states(loss, training, state, settings, scorer, report_step):  # noqa: B020
            if checkpoint is not None and not state.losses:
                state.save_checkpoint(checkpoint, run_identity)
            report_step(state.step)
    finally:
        if checkpoint is not None and state.losses:
            state.save_checkpoint(checkpoint, run_identity)
    return state


def _iterate_states(
    loss: MSELoss,
    dataset: TrainingDataset,
    state: TrainingState,
    settings: dict[str, Any],
    scorer: Callable[[Parameters], float],
    report_step: Callable[[int], None],
) -> Iterator[TrainingState]:
    """Yield the state at each host synchronisation, and call `report_step` for the other steps."""
    step_count = settings["steps"]
    interval = min(MAX_VALIDATION_INTERVAL, math.ceil(step_count / 10))
    loader, training_step = BatchLoader(loss, dataset, settings), TrainingStep(loss, state)

    def iterate_batches(start: int, stop: int) -> Iterator[Array]:
        for step, batch in enumerate(loader.iterate_batches(start, stop), start):
            if step > start:
                report_step(step)
            yield batch

    if not state.history:
        state = state.record_validation(scorer(state.parameters))
        yield state
    while state.step < step_count:
        refresh_step = get_next_refresh_step(state.step)
        stop = min(step_count, refresh_step, interval * (state.step // interval + 1))
        with np.errstate(all="ignore"):  # Overflow is reported below, as divergence.
            state = training_step.run_steps(state, iterate_batches(state.step, stop))
            if stop == refresh_step:
                refreshed = {k: update_eigenvectors(v) for k, v in state.optimiser_states.items()}
                state = replace(state, optimiser_states=refreshed)
            if stop % interval == 0 or stop == step_count or not math.isfinite(sum(state.losses)):
                state = state.record_validation(scorer(state.parameters))
        yield state
        if not state.history[-1][-1] > min(0, state.best_score) - 3:  # True for NaN too.
            warn_at_caller(
                f"Training diverged at step {state.step}; the best earlier model is kept. "
                f"Try a rate below {settings['rate']:g}.",
                DivergenceWarning,
            )
            return


def _build_scorer(
    loss: MSELoss, dataset: TrainingDataset, batches: list[Batch]
) -> Callable[[Parameters], float]:
    """Return a function that computes the PSNR gain on `batches`, in dB."""
    input_error = sum(np.mean((noisy - clean) ** 2) for clean, noisy, _ in batches)
    to_device = partial(dataset.to_device, backend=loss.backend)
    packed = [loss.pack_crops(batch)[1:] for batch in batches]

    def score_parameters(parameters: Parameters) -> float:
        network = to_network(parameters, loss.cells).map_arrays(to_device)
        error = to_host(sum(loss.compute_mean_error(network, *batch) for batch in packed))
        return float(10 * np.log10(input_error / error))

    return score_parameters
