"""Linear algebra on batches of tall matrices, (batch, rows, columns).

The matrices of a batch differ in rank, so their unused columns are zero. Every decomposition is
one batched `eigh` of small Gram matrices, which is fast on a GPU too.
"""

import numpy as np

from tvarray.backend import (
    Array,
    convert_like,
    get_cached_constant,
    get_namespace,
    get_widest_float,
    to_host,
)

#: Up to this side, the complete Gram matrix is decomposed. Beyond it, subspace iteration finds at
#: most `MAX_ITERATED_RANK` vectors.
MAX_EXACT_SIDE, MAX_ITERATED_RANK, ITERATION_COUNT = 200, 32, 3
#: Eigenvalues below this fraction of the largest are rounding errors of float32 vectors.
MIN_RELATIVE_EIGENVALUE = 1e-13
VARIMAX_ITERATION_COUNT = 8


def decompose_gram(matrix: Array) -> tuple[Array, Array]:
    """Return the descending eigenvalues, (batch, 1, columns), and eigenvectors of ``MᵀM``."""
    xp = get_namespace(matrix)
    wide = xp.astype(matrix, get_widest_float(matrix), copy=False)
    values, vectors = xp.linalg.eigh(wide.mT @ wide)
    return xp.flip(values, axis=1)[:, None, :], xp.flip(vectors, axis=2)


def orthonormalise(matrix: Array, min_energy: float = 0) -> tuple[Array, Array]:
    """Return the left singular vectors, and the squared singular values.

    A vector is zero unless its squared singular value exceeds `min_energy`.
    """
    energies, vectors = decompose_gram(matrix)
    return matrix @ convert_like(vectors * _invert_root(energies, min_energy), matrix), energies


def find_nearest_orthonormal(matrix: Array, min_energy: float = 0) -> Array:
    """Return the polar factor, whose columns are as near as possible to those of `matrix`."""
    energies, vectors = decompose_gram(matrix)
    return matrix @ convert_like(
        (vectors * _invert_root(energies, min_energy)) @ vectors.mT, matrix
    )


def find_right_singular_vectors(matrix: Array) -> tuple[Array, Array]:
    """Return the leading vectors, (batch, columns, rank), and their squared singular values."""
    row_count, column_count = matrix.shape[1:]
    if min(row_count, column_count) <= MAX_EXACT_SIDE:
        if row_count < column_count:
            return orthonormalise(matrix.mT)
        energies, vectors = decompose_gram(matrix)
        return convert_like(vectors, matrix), energies
    start = np.random.default_rng(0).standard_normal((column_count, MAX_ITERATED_RANK))
    vectors = convert_like(start, matrix)
    for _ in range(ITERATION_COUNT):
        vectors, energies = orthonormalise(matrix.mT @ orthonormalise(matrix @ vectors)[0])
    return vectors, energies


def select_columns(matrix: Array, is_selected: Array) -> Array:
    """Zero the other columns, and drop those after the last selected one. One always remains."""
    xp = get_namespace(matrix)
    rank = 1 + int(np.flatnonzero(to_host(xp.any(is_selected, axis=(0, 1)))).max(initial=0))
    return xp.where(is_selected[..., :rank], matrix[..., :rank], 0.0)


def rotate_varimax(basis: Array) -> Array:
    """Rotate an orthonormal `basis` so that each of its columns is concentrated in few rows."""
    identity = get_cached_constant(np.eye, basis, basis.shape[2])
    for _ in range(VARIMAX_ITERATION_COUNT):
        # The identity term keeps the rotation regular where columns are zero.
        gradient = basis.mT @ (basis * basis * basis) + identity / basis.shape[1] ** 2
        basis = basis @ find_nearest_orthonormal(gradient)
    return basis


def _invert_root(energies: Array, min_energy: float = 0) -> Array:
    xp = get_namespace(energies)
    min_ratio = max(MIN_RELATIVE_EIGENVALUE, float(xp.finfo(energies.dtype).eps))
    is_valid = energies > min_energy + min_ratio * xp.abs(energies[..., :1])
    return 1 / xp.sqrt(xp.where(is_valid, energies, xp.inf))
