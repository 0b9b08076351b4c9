"""Restoring the flux that denoising under a nonlinear transform adds or removes."""

from tvarray.arrays import smooth_gaussian_zero_padded
from tvarray.backend import Array, Backend


def distribute_residual(
    backend: Backend, residual: Array, weights: Array, widths: list[float]
) -> Array:
    """Redistribute `residual` over Gaussian windows of `widths`, in proportion to `weights` > 0.

    The smoothing is self-adjoint, so the result has the same sum as `residual`.
    """
    density = residual / smooth_gaussian_zero_padded(backend, weights, widths)
    return weights * smooth_gaussian_zero_padded(backend, density, widths)
