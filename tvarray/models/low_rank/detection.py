"""Detection of the temporal factors of patches, (patches, pixels, frames), in noise of sigma 1.

A component is found if its singular value exceeds those of noise, the Marchenko-Pastur edge. That
edge is lower in a low-pass copy, which reveals faint, smooth components. A rare event has too
little energy for either test, so matched filters search the remainder for events.
"""

import math

import numpy as np

from tvarray.arrays.cells import multiply_axes
from tvarray.backend import (
    Array,
    Backend,
    convert_like,
    get_cached_constant,
    get_dtype_and_device,
    get_namespace,
)
from tvarray.models.low_rank.patches import PatchGrid
from tvarray.models.low_rank.subspace import (
    find_right_singular_vectors,
    orthonormalise,
    select_columns,
)

#: The low-pass copies keep this fraction of the frequencies along each spatial axis, and in time.
SPATIAL_BAND, TEMPORAL_BAND = 1 / 4, 1 / 8
#: Factor on the part of the edge that is due to the shorter side. It covers the fluctuations.
EDGE_MARGIN = 1.15
#: The noise variance is measured on the matrix too, but taken to be at most this.
MAX_NOISE_VARIANCE = 2
#: For each matched filter: its Gaussian widths in space and in time, and its threshold in sigma.
#: There are most single pixels, and their noise is least Gaussian.
EVENT_FILTERS = ((0, 0, 6), (1.5, 0, 4.7), (1.5, 3, 4.7), (3, 0, 4.5), (3, 3, 4.5))
#: Where an event was detected, further responses above this are taken to be its recurrences.
RECURRENCE_THRESHOLD = 3
#: The positions per patch and filter that are kept, and the minimum energy of their components.
EVENT_POSITION_COUNT, MIN_EVENT_ENERGY = 32, 15


def find_temporal_basis(backend: Backend, grid: PatchGrid, patches: Array) -> Array:
    """Return an orthonormal basis of the signal, (patches, frames, rank)."""
    basis = _find_components(patches)
    low_pass = grid.transform_planes(patches, build_low_pass_matrices(grid))
    basis = _extend_basis(basis, _find_components(_project_out(low_pass, basis)))
    slow = get_cached_constant(build_cosine_rows, patches, patches.shape[2], TEMPORAL_BAND)
    basis = _extend_basis(
        basis, slow.mT @ _find_components(_project_out(low_pass, basis) @ slow.mT)
    )
    return _extend_basis(basis, _find_events(backend, grid, _project_out(patches, basis)))


def build_low_pass_matrices(grid: PatchGrid) -> list[np.ndarray]:
    return [build_cosine_rows(side, SPATIAL_BAND) for side in grid.plane_shape]


def build_cosine_rows(length: int, fraction: float) -> np.ndarray:
    """Return that `fraction` of the orthonormal DCT-II basis which has the lowest frequencies.

    Slicing `build_dct_matrix` would cache a complete matrix for every length of a series.
    """
    phases = np.outer(np.arange(math.ceil(fraction * length)), np.arange(length) + 0.5)
    return _normalise_rows(np.cos(np.pi / length * phases))


def _find_components(matrix: Array) -> Array:
    xp, (short_side, long_side) = get_namespace(matrix), sorted(matrix.shape[1:])
    vectors, energies = find_right_singular_vectors(matrix)
    total = xp.sum(convert_like(xp.vecdot(matrix, matrix), energies), axis=1)[:, None, None]
    ranks = np.arange(1, energies.shape[2] + 1)
    freedom = convert_like(np.maximum((short_side - ranks) * (long_side - ranks), 1), energies)
    variance = (total - xp.cumulative_sum(energies, axis=2)) / freedom
    edge = (math.sqrt(long_side) + EDGE_MARGIN * math.sqrt(short_side)) ** 2
    return select_columns(vectors, energies > edge * xp.clip(variance, 1.0, MAX_NOISE_VARIANCE))


def _find_events(backend: Backend, grid: PatchGrid, residual: Array) -> Array:
    """Return the components of the significant responses of the matched filters."""
    xp, rows, responses = get_namespace(residual), [], {0.0: residual}
    for width, duration, threshold in EVENT_FILTERS:
        if width not in responses:
            matrices = [_build_gaussian_rows(side, width) for side in grid.plane_shape]
            responses[width] = grid.transform_planes(residual, matrices)
        response = responses[width]
        if duration:
            matrix = _build_gaussian_rows(residual.shape[2], duration)
            response = multiply_axes(response, {2: matrix})
        recurrence_threshold = RECURRENCE_THRESHOLD if width else threshold
        events = _select_events(response, threshold, recurrence_threshold)
        if duration:
            events = multiply_axes(events, {2: matrix.T / 2})
        # The filters overlap, so an event has about twice its energy in their responses.
        rows.append(events / math.sqrt(2) if width else events)
    vectors, energies = find_right_singular_vectors(xp.concat(rows, axis=1))
    return select_columns(vectors, energies > MIN_EVENT_ENERGY)


def _select_events(response: Array, threshold: float, recurrence_threshold: float) -> Array:
    """Return the rows with the highest peaks, with zero where they are not significant.

    A row with over twice the energy of noise is kept whole, like a spectrum unique to one pixel.
    """
    xp, (patch_count, row_count, length) = get_namespace(response), response.shape
    power = xp.vecdot(response, response) / length
    variance = xp.clip(xp.sort(power, axis=1)[:, row_count // 2, None], 1.0, None)
    peak = xp.maximum(xp.max(response, axis=2), -xp.min(response, axis=2))
    is_anomalous = power > variance * max(2, 1 + 8 * math.sqrt(2 / length))
    score = xp.where(is_anomalous, xp.inf, peak * peak / variance)
    count = min(row_count, EVENT_POSITION_COUNT)
    order = xp.argsort(-score, axis=1)[:, :count]
    offsets = row_count * xp.arange(patch_count, **get_dtype_and_device(order))[:, None]
    indices = xp.reshape(order + offsets, (-1,))
    rows, score = (
        xp.reshape(
            xp.take(xp.reshape(x, (patch_count * row_count, -1)), indices, axis=0),
            (patch_count, count, -1),
        )
        for x in (response, score)
    )
    is_peak = (score > threshold**2) & (rows * rows > recurrence_threshold**2 * variance[..., None])
    return xp.where(is_peak | xp.isinf(score), rows, 0.0)


def _project_out(matrix: Array, basis: Array) -> Array:
    return matrix - (matrix @ basis) @ basis.mT


def _extend_basis(basis: Array, vectors: Array) -> Array:
    """Return an orthonormal basis of both. Unit `vectors` that it nearly spans add nothing."""
    basis, energies = orthonormalise(get_namespace(basis).concat([basis, vectors], axis=2))
    return select_columns(basis, energies > 0.01)


def _build_gaussian_rows(length: int, width: float) -> np.ndarray:
    """Return Gaussians of unit norm, at a pitch that loses at most 5% of a matched response."""
    centres = np.linspace(0, length - 1, math.ceil(length / (4 / 3 * width)))
    distances = np.abs(centres[:, None] - np.arange(length)) / width
    return _normalise_rows(np.exp(-0.5 * distances**2) * (distances < 4))


def _normalise_rows(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(matrix / np.linalg.norm(matrix, axis=1, keepdims=True))
