"""Parametric families of weights for the hybrid method."""

import math

import numpy as np

from tvarray.backend import Array, Backend, convert_like, get_namespace, reshape_per_item, to_host
from tvarray.backend.arrays import get_dtype_and_device

#: Patches per block of the Gram matrix product, chosen to fit in the CPU cache.
BLOCK_SIZE = 16_384


class QuadraticFamily:
    """One weight ``zᵀ A z`` for each patch, with ``A`` semidefinite and features ``z``.

    A few directions of ``z``, mainly the mean intensity, have large norms that would limit the step
    size. The parameters are stored in a basis that scales these to 1, which leaves the family
    unchanged. The residual is computed in the paper's basis.
    """

    def __init__(self, backend: Backend, features: Array, patches: Array) -> None:
        xp, self._backend, self._patches = get_namespace(features), backend, patches
        eigenvalues, eigenvectors = np.linalg.eigh(to_host(features.T @ features).astype(float))
        scales = np.maximum(eigenvalues / features.shape[0], 1) ** -0.5
        self._basis = eigenvectors * scales
        self._features = features @ convert_like(self._basis, features)
        self._basis_scales = convert_like(np.outer(scales, scales), features)
        zero_weights = reshape_per_item(xp.zeros_like(features[:, 0]), patches)
        self.origin = xp.zeros_like(self._basis_scales), zero_weights

    def take_proximal_step(
        self, parameters: Array, weight_gradient: Array, damping: float
    ) -> tuple[Array, Array, Array]:
        xp, features = get_namespace(weight_gradient), self._features
        weight_gradient, patch_count = xp.reshape(weight_gradient, (-1, 1)), features.shape[0]
        starts = range(0, patch_count, BLOCK_SIZE)
        blocks = (slice(start, min(start + BLOCK_SIZE, patch_count)) for start in starts)
        gradient: Array = sum(
            features[b, :].T @ (weight_gradient[b, :] * features[b, :]) for b in blocks
        )
        factor = self._backend.project_psd(parameters - gradient / damping)
        rank = max(1, int(xp.count_nonzero(xp.any(factor != 0, axis=0))))
        factor = factor[:, -rank:]
        responses = features @ factor

        original, gradient = parameters * self._basis_scales, gradient / self._basis_scales
        original_factor = self._backend.project_psd(original - gradient / damping)
        step = original_factor @ original_factor.T - original
        gain = _compute_proximal_gain(step, gradient, damping)
        weight = (responses * responses) @ xp.ones_like(factor[0, :])  # Faster than `sum`.
        return factor @ factor.T, reshape_per_item(weight, self._patches), gain

    def to_matrix(self, parameters: Array) -> np.ndarray:
        """Return ``A``."""
        return np.asarray(self._basis @ to_host(parameters) @ self._basis.T)


class ConicFamily:
    """One weight ``pᵀφ`` for each pixel, with ``p >= 0`` and a `basis` ``φ >= 0``, (pixels, n)."""

    def __init__(self, basis: Array, shape: tuple[int, ...]) -> None:
        xp, self._basis, self._shape = get_namespace(basis), basis, shape
        self.origin = xp.zeros_like(basis[0, :]), xp.zeros(shape, **get_dtype_and_device(basis))

    def take_proximal_step(
        self, parameters: Array, weight_gradient: Array, damping: float
    ) -> tuple[Array, Array, Array]:
        xp = get_namespace(weight_gradient)
        gradient = xp.reshape(weight_gradient, (-1,)) @ self._basis
        damping *= math.sqrt(parameters.shape[0])  # Steps of overlapping basis functions add up.
        target = xp.clip(parameters - gradient / damping, 0.0, None)
        weight = xp.reshape(self._basis @ target, self._shape)
        return target, weight, _compute_proximal_gain(target - parameters, gradient, damping)


def _compute_proximal_gain(step: Array, gradient: Array, damping: float) -> Array:
    return -step * (gradient + damping / 2 * step)
