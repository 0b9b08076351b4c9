"""Training batches, built on the device for several steps at once."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tvarray.backend import Array, convert_like, get_namespace
from tvarray.training.adam import compute_rate_factor
from tvarray.training.dataset import TrainingDataset
from tvarray.training.filters.loss import MSELoss

PREFETCH_STEPS = 10
#: The Array API has no random generator, so noise is a slice of a pool that is drawn once. This is
#: the number of possible offsets, far more than a network can memorise.
NOISE_OFFSET_COUNT = 2**20


class BatchLoader:
    """Provides the batches for the `settings` of `train_filters`."""

    def __init__(self, loss: MSELoss, dataset: TrainingDataset, settings: dict[str, Any]) -> None:
        self._loss, self._settings = loss, settings
        self._dataset = dataset.with_device_values(loss.backend)
        self._batch_values = settings["batch"] * len(dataset.clean[0]) * math.prod(settings["crop"])
        rng = np.random.default_rng([settings["seed"], 2])
        pool_size = NOISE_OFFSET_COUNT + PREFETCH_STEPS * self._batch_values
        self._noise = convert_like(rng.standard_normal(pool_size, np.float32), self._dataset.values)

    def iterate_batches(self, start: int, stop: int) -> Iterator[Array]:
        """Yield one vector per step: its index, its learning rate and the packed crops."""
        for first in range(start, stop, PREFETCH_STEPS):
            batches = self._build_batches(range(first, min(first + PREFETCH_STEPS, stop)))
            yield from get_namespace(batches).unstack(batches)

    def _build_batches(self, steps: range) -> Array:
        settings, count = self._settings, len(steps)
        # Seeding by step makes a resumed run identical to an uninterrupted one.
        rng = np.random.default_rng([settings["seed"], 1, steps.start])
        offset = int(rng.integers(NOISE_OFFSET_COUNT))
        noise = self._noise[offset : offset + count * self._batch_values]
        shape = tuple(settings["crop"])
        crops = self._dataset.sample_crops(count * settings["batch"], shape, rng, noise)
        rates = [(i, settings["rate"] * compute_rate_factor(i, settings["steps"])) for i in steps]
        arrays = [self._loss.upload_vector(rates), *self._loss.pack_crops(crops)]
        xp = get_namespace(arrays[0])
        return xp.concat([xp.reshape(array, (count, -1)) for array in arrays], axis=1)
