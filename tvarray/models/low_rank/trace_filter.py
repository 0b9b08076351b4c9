"""A small 1-D network that denoises temporal factors without blurring their onsets.

A trace is split into frequency bands. Dilated convolutions predict, at each sample, the fraction
of each band that is noise. `scripts/train_trace_filter.py` trains them.
"""

from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from tvarray.arrays import smooth_gaussian
from tvarray.arrays.activations import apply_relu, apply_sigmoid
from tvarray.arrays.padding import pad_reflect
from tvarray.backend import Array, Backend, get_cached_constant, get_namespace

WEIGHTS_PATH = Path(__file__).with_name("trace-filter.npz")
#: Gaussian widths, in samples, of the low-pass filters that separate the bands.
BAND_WIDTHS = (0, 0.8, 1.6, 3.2, 8, 24)
#: The dilation of each residual layer, which has three taps.
DILATIONS = (1, 2, 4, 8, 16, 1, 3, 1)
#: Bands saturate at this multiple of sigma, so that the error is bounded at any contrast.
BAND_LIMIT = 12
#: The memory of a sample relative to that of a pixel. It sizes the batches for a CPU's cache.
VALUES_PER_SAMPLE = 64


def predict_trace_noise(backend: Backend, traces: Array) -> Array:
    """Return the noise in `traces`, (count, length), which is white with sigma 1."""
    arrays = _load_weights()
    weights = {name: get_cached_constant(arrays.__getitem__, traces, name) for name in arrays}
    bands, count = split_bands(backend, traces), traces.shape[0]
    step = max(1, backend.batch_pixels // (VALUES_PER_SAMPLE * bands.shape[1]))
    batches = (bands[start : min(start + step, count), ...] for start in range(0, count, step))
    return get_namespace(traces).concat([run_network(weights, batch) for batch in batches])


def split_bands(backend: Backend, traces: Array) -> Array:
    """Return (count, padded length, bands), the input of `run_network`."""
    xp, margin = get_namespace(traces), sum(DILATIONS)
    padded = backend.asarray(pad_reflect(traces[:, None, :], [(margin, margin)]))
    low_passes = [smooth_gaussian(backend, padded, [width])[:, 0, :] for width in BAND_WIDTHS]
    bands = xp.stack([fine - coarse for fine, coarse in pairwise(low_passes)], axis=-1)
    return BAND_LIMIT * xp.tanh(bands / BAND_LIMIT)


def run_network(weights: Mapping[str, Array], bands: Array) -> Array:
    xp, margin = get_namespace(bands), sum(DILATIONS)
    state = xp.concat([bands, xp.abs(bands)], axis=-1) @ weights["input"]
    for layer, step in enumerate(DILATIONS):
        hidden = apply_relu(state + weights["bias"][layer, :])
        taps = hidden[:, : -2 * step, :], hidden[:, step:-step, :], hidden[:, 2 * step :, :]
        state = state[:, step:-step, :] + xp.concat(taps, axis=-1) @ weights["taps"][layer, ...]
    output = state @ weights["output"]
    fractions = apply_sigmoid(output[..., 1:])
    return output[..., 0] + xp.sum(fractions * bands[:, margin:-margin, :], axis=-1)


@cache
def _load_weights() -> dict[str, np.ndarray]:
    with np.load(WEIGHTS_PATH) as archive:
        return dict(archive)
