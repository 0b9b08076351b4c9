"""Migration of estimator files that predate the texture features and the outputs for tails."""

from collections.abc import Mapping

import numpy as np

from tvarray.noise.estimator.features import BAND_COUNT
from tvarray.noise.estimator.network import BLOCK_DIM, HEAD_COUNT, LAYER_SHAPES
from tvarray.noise.estimator.texture_features import FLOOR_BAND_COUNT


def migrate_weights(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Give every input and output that `weights` lacks a weight of zero."""
    if "summary" in weights:
        return dict(weights)
    band_count, migrated = BAND_COUNT - FLOOR_BAND_COUNT, {}
    # The floor bands follow the plane's other bands, after the bias in row 0.
    insertions = {
        "excess": [1 + band_count] * FLOOR_BAND_COUNT,
        "spectra": [1 + HEAD_COUNT * (1 + BLOCK_DIM + band_count)] * HEAD_COUNT * FLOOR_BAND_COUNT,
    }
    for name, (input_size, output_size) in LAYER_SHAPES.items():
        rows = np.array(insertions.get(name.rpartition(".")[2], []), int)
        layer = np.insert(weights.get(name, np.zeros((0, 0))), rows, 0, axis=0)
        padding = (0, 1 + input_size - layer.shape[0]), (0, output_size - layer.shape[1])
        migrated[name] = np.pad(layer, padding)
    return migrated
