"""The trainable parameters, their initialisation, and their mapping to a `Network`.

Filters are projected to zero mean, so that constant images are preserved, and thresholds are
stored as logarithms. The tied kind has one filter bank per layer and a single threshold.
"""

import math
from itertools import islice
from operator import getitem
from typing import TypeAlias

import numpy as np

from tvarray.arrays import build_dct_matrix
from tvarray.backend import Array, get_namespace
from tvarray.models.filters.network import Network
from tvarray.models.filters.space_to_depth import CellLayout
from tvarray.training.filters.architecture import Architecture
from tvarray.tv.step_schedules import generate_fista_momentum

Parameters: TypeAlias = dict[str, Array]


def init_parameters(architecture: Architecture, rng: np.random.Generator) -> Parameters:
    """Initialise every layer with the same DCT frame plus a small perturbation."""
    kind, layers, filters, channels, *_, gates = architecture
    frame = architecture.cells.split_cells(_build_dct_frame(architecture))
    bank = frame + 0.003 * rng.standard_normal((layers, *frame.shape))
    redundancy = filters / (channels * math.prod(architecture.cells.steps))
    log_threshold = math.log(1.6 / math.sqrt(redundancy))
    if kind == "tied":
        parameters = {"analysis": bank, "threshold": np.full((1, 1), log_threshold)}
    else:
        threshold = np.full((layers, filters), log_threshold)
        parameters = {"analysis": bank, "synthesis": _shift_layers(bank), "threshold": threshold}
    if kind == "gated":
        gather = rng.standard_normal((layers, gates, filters))
        gather[:, 0] = 1  # The first gate initially measures the total activity.
        parameters["gather"] = gather / math.sqrt(filters)
        parameters["spread"] = np.zeros((layers, filters, gates))
        parameters["blur"] = np.tile(np.eye(gates)[..., None, None] / 9, (layers, 1, 1, 3, 3))
    return {name: values.astype(np.float32) for name, values in parameters.items()}


def to_network(parameters: Parameters, cells: CellLayout) -> Network:
    analysis = cells.subtract_means(parameters["analysis"])
    xp = get_namespace(analysis)
    threshold = xp.exp(parameters["threshold"]) * xp.ones_like(analysis[:, :, 0, 0, 0])
    if "synthesis" not in parameters:
        momentum = tuple(islice(generate_fista_momentum(), analysis.shape[0] - 1))
        return Network(analysis, _shift_layers(analysis), threshold, momentum=momentum, cells=cells)
    spread, gather, blur = (parameters.get(name) for name in ("spread", "gather", "blur"))
    synthesis = cells.subtract_means(parameters["synthesis"])
    return Network(analysis, synthesis, threshold, spread, gather, blur, cells=cells)


def to_parameters(network: Network, kind: str) -> Parameters:
    log_threshold = np.log(network.threshold)
    if kind == "tied":
        return {"analysis": network.analysis, "threshold": log_threshold[:1, :1]}
    return network.arrays | {"threshold": log_threshold}


def compute_parameter_gradient(
    parameters: Parameters, grad_network: Network, cells: CellLayout
) -> Parameters:
    """Backpropagate `grad_network` through `to_network`."""
    xp, grad = get_namespace(grad_network.analysis), grad_network.arrays
    grad |= {name: cells.subtract_means(grad[name]) for name in ("analysis", "synthesis")}
    grad["threshold"] = grad["threshold"] * xp.exp(parameters["threshold"])
    if "synthesis" not in parameters:  # The adjoint of `_shift_layers`.
        synthesis = grad.pop("synthesis")
        earlier, last = synthesis[:-1, ...], synthesis[-1:, ...]
        grad["analysis"] += xp.concat([0 * last, earlier]) + xp.concat([0 * earlier, last])
        grad["threshold"] = xp.sum(grad["threshold"], keepdims=True)
    return grad


def _shift_layers(analysis: Array) -> Array:
    """Return the tied synthesis filters: for each layer, the next layer's analysis filters."""
    return get_namespace(analysis).concat([analysis[1:, ...], analysis[-1:, ...]])


def _build_dct_atoms(side: int, architecture: Architecture) -> list[np.ndarray]:
    """Return a tight frame of zero-mean DCT atoms of `side`, by frequency, padded to `size`."""
    grid, padding = (architecture.planes, side, side), architecture.size - side
    widths = [(0, 0), *[(padding // 2, padding - padding // 2)] * 2]
    scale = math.sqrt(math.prod(architecture.cells.steps) / math.prod(grid))
    frequencies = sorted(np.ndindex(grid), key=lambda index: math.hypot(*np.divide(index, grid)))
    bases, colour_basis = list(map(build_dct_matrix, grid)), build_dct_matrix(architecture.channels)
    atoms = []
    for frequency in frequencies[1:]:
        atom = np.pad(np.einsum("z,y,x->zyx", *map(getitem, bases, frequency)), widths)
        atoms += [np.multiply.outer(scale * colour, atom) for colour in colour_basis]
    return atoms


def _build_dct_frame(architecture: Architecture) -> np.ndarray:
    """Return the widest complete frame that fits, followed by low-frequency atoms of full size.

    An incomplete frame would leave some noise frequencies unfiltered.
    """
    _, _, filters, channels, size, stride, planes, _ = architecture
    side = min(size, math.isqrt((filters // channels + 1) // planes))
    side = max(side - side % stride, stride)
    atoms = _build_dct_atoms(side, architecture) + _build_dct_atoms(size, architecture) * filters
    redundancy = filters / (channels * (planes * size**2 - 1))
    return np.array(atoms[:filters]) / math.sqrt(max(1, redundancy))
