"""A local blend of the low-rank estimate and a filter network's, with weights from SURE.

For the noise estimate ``a + w (b - a)``, Stein's unbiased estimate of the error is least at
``w = (<a, a - b> - div(a - b)) / |a - b|²``. These sums are taken over local windows.
"""

from collections.abc import Callable

import array_api_extra as xpx
import numpy as np

from tvarray.arrays import smooth_gaussian
from tvarray.arrays.cells import build_averaging_matrix, expand_cells, multiply_axes
from tvarray.backend import Array, Backend, convert_like, get_namespace, to_host

#: A window is a Gaussian of `WINDOW_WIDTH` cells, each of `CELL_SIDE` rows, columns and frames.
CELL_SIDE, WINDOW_WIDTH = 8, 1.2
#: Large enough that a component which crosses a threshold does not dominate the divergence.
FINITE_DIFFERENCE_STEP = 0.1
#: An error of the noise model biases the weights, so they are moved towards the better estimate.
WEIGHT_CONTRAST = 2
#: In a long series the probe misses the discrete choices of rank and of events, which favours the
#: low-rank estimate. This offset on the network's weight compensates.
SOURCE_WEIGHT_OFFSET = 0.2

#: Maps a series to its noise.
NoisePredictor = Callable[[Array], Array]


def compute_network_correction(
    backend: Backend,
    series: Array,
    noise: Array,
    max_weights: Array,
    predict_low_rank: NoisePredictor,
    fit_network: Callable[[Array], NoisePredictor],
    has_sources: bool,
) -> Array:
    """Return the term that blends a network into ``noise = predict_low_rank(series)``.

    `max_weights` limits the network's weight in each segment of frames. The network runs only on
    the bounding box of the nonzero limits.
    """
    xp, shape = get_namespace(series), series.shape
    max_weights = expand_cells(max_weights, {4: shape[4]})
    box = _find_bounding_box(max_weights > 0)
    divergence = _estimate_divergence(predict_low_rank, series, noise)[box]
    series, noise, max_weights = series[box], noise[box], max_weights[box]
    gain = _average_windows(backend, -divergence)
    del divergence
    predict_network = fit_network(series)
    network_noise = predict_network(series)
    divergence = _estimate_divergence(predict_network, series, network_noise)
    difference = noise - network_noise
    gain = gain + _average_windows(backend, divergence)
    gain = gain + _average_windows(backend, noise * difference)
    weights = gain / (_average_windows(backend, difference * difference) + 1e-9)
    offset = SOURCE_WEIGHT_OFFSET * has_sources
    weights = xp.clip(0.5 + WEIGHT_CONTRAST * (weights + offset - 0.5), 0.0, 1.0)
    weights = expand_cells(weights, {axis: series.shape[axis] for axis in (4, 3, 2)})
    widths = [(span.start, length - span.stop) for span, length in zip(box, shape, strict=True)]
    return xpx.pad(-weights * max_weights * difference, widths, xp=xp)


def _find_bounding_box(mask: Array) -> tuple[slice, ...]:
    """Return a box that has all groups, since a network may combine them."""
    xp, box = get_namespace(mask), [slice(0, mask.shape[0])]
    for axis in range(1, mask.ndim):
        others = tuple(other for other in range(mask.ndim) if other != axis)
        indices = np.flatnonzero(to_host(xp.any(mask, axis=others)))
        box.append(slice(int(indices[0]), int(indices[-1]) + 1))
    return tuple(box)


def _estimate_divergence(predict: NoisePredictor, series: Array, noise: Array) -> Array:
    """Return values whose local mean is that of the derivative of ``noise = predict(series)``."""
    bits = np.random.default_rng(0).integers(0, 2, series.shape, dtype=np.int8)
    direction = convert_like(2 * bits - 1, series)
    change = predict(series + FINITE_DIFFERENCE_STEP * direction) - noise
    return change * direction / FINITE_DIFFERENCE_STEP


def _average_windows(backend: Backend, series: Array) -> Array:
    matrices = {axis: build_averaging_matrix(series.shape[axis], CELL_SIDE) for axis in (2, 3, 4)}
    cells = backend.asarray(multiply_axes(series, matrices)[:, None, ...])
    return smooth_gaussian(backend, cells, [WINDOW_WIDTH] * 4)[:, 0, ...]
