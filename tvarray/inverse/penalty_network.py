"""The network that sets the penalty of a stage of Richardson–Lucy.

It is a perceptron that runs once per cell of 2 pixels per axis. One network serves images and
volumes. ``scripts/train_deconvolution.py`` trains it through the whole iteration.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvarray.backend import Array, Backend, get_namespace

WEIGHTS_PATH = Path(__file__).with_suffix(".npz")
#: Features are clipped to this magnitude, which bounds any extrapolation.
MAX_FEATURE = 5.0
#: The peak number of activations per cell of a chunk.
VALUES_PER_CELL = 200


def count_chunk_cells(backend: Backend) -> int:
    """Return the number of cells for which one layer is as large as the backend's batch."""
    return backend.batch_pixels // 32


class PenaltyNetwork(NamedTuple):
    """The parameters.

    Attributes
    ----------
    first : (hidden + outputs, features); the last rows are a skip connection to the outputs
    second : (hidden, hidden), a residual layer
    last : (outputs, hidden)
    context : (2·hidden + outputs, context features), which gives the biases of the three layers
    steps : (stages, iterations, 2), the step size and the momentum. The last stage repeats.
    """

    first: Array
    second: Array
    last: Array
    context: Array
    steps: Array

    def predict_outputs(self, features: list[Array], context: Array, chunk_size: int) -> Array:
        """Map `features`, each (problems, 1, *cells), to (problems, outputs, *cells)."""
        xp, hidden_count = get_namespace(context), self.second.shape[0]
        problem_count, _, *cells = features[0].shape
        rows = [xp.reshape(feature, (problem_count, 1, -1)) for feature in features]
        chunk_size = max(1, chunk_size // problem_count)
        biases, chunks = self.context @ context[..., None], []
        for start in range(0, math.prod(cells), chunk_size):
            stop = min(start + chunk_size, math.prod(cells))
            inputs = xp.concat([row[..., start:stop] for row in rows], axis=1)
            linear = self.first @ xp.clip(inputs, -MAX_FEATURE, MAX_FEATURE)
            linear = linear + biases[:, hidden_count:, :]
            hidden = xp.clip(linear[:, :hidden_count, :], 0.0, None)
            hidden = hidden + xp.clip(self.second @ hidden + biases[:, :hidden_count, :], 0.0, None)
            chunks.append(self.last @ hidden + linear[:, hidden_count:, :])
        return xp.reshape(xp.concat(chunks, axis=2), (problem_count, -1, *cells))


@cache
def load_penalty_network() -> PenaltyNetwork:
    with np.load(WEIGHTS_PATH) as arrays:
        return PenaltyNetwork(**arrays)


def compute_psf_statistics(psf: np.ndarray) -> np.ndarray:
    """Return the logarithms of the energy of `psf`, its peak, and its roughness along each axis."""
    energy = np.sum(psf * psf)
    roughness = [np.sum(np.diff(psf, 1, axis, 0, 0) ** 2) / energy for axis in range(psf.ndim)]
    return np.log([energy, psf.max(), *roughness])


def build_context(psf_statistics: np.ndarray, stage_count: int) -> np.ndarray:
    """Return the features that are constant over the grid, (stages, problems, features)."""
    energy, peak, *roughness = psf_statistics.T
    ones = np.ones_like(energy)
    # The limits are the range of the training PSFs.
    shape = np.clip(energy / 2 + 2, -2, 2), np.clip(np.mean(roughness, axis=0) + 1, -2, 2)
    shared = [*shape, np.clip(energy - peak + 1, -2, 2), ones * (2 * len(roughness) - 5), ones]
    return np.stack([np.column_stack([*shared, np.outer(ones, e)]) for e in np.eye(stage_count)])
