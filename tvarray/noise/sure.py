"""Monte Carlo SURE: Stein's unbiased estimate of a denoiser's MSE, without a clean image.

Images are packed, with a noise sigma of about 1. The divergence of the denoiser is estimated by a
finite difference along one random direction, on a sample of the image.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from tvarray.arrays import limit_sample_counts, sample_run_indices, take_grid_indices
from tvarray.backend import Array, convert_like, get_namespace, sum_per_item, to_host

#: A larger step biases the estimate, and a smaller one amplifies rounding errors.
FINITE_DIFFERENCE_STEP = 0.02

#: Maps grid indices and white noise to noise with the image's covariance at those indices.
NoiseShaper = Callable[[list[np.ndarray], Array], Array]


class SureProbe(NamedTuple):
    """`images` is a sample of each item, followed by the same samples perturbed along `direction`.

    `direction` has the covariance of the noise.
    """

    images: Array
    direction: Array

    @classmethod
    def from_image(
        cls, image: Array, pixel_count: int, shape_noise: NoiseShaper | None = None
    ) -> Self:
        xp, indices = get_namespace(image), sample_grid_indices(image, pixel_count)
        sample = take_grid_indices(image, indices)
        # All items share the direction, so that a result is independent of its batch index.
        bits = np.random.default_rng(0).integers(0, 2, (1, *sample.shape[1:]), dtype=np.int8)
        direction = convert_like(2 * bits - 1, image)
        if shape_noise:
            direction = shape_noise(indices, xp.broadcast_to(direction, sample.shape))
        return cls(xp.concat([sample, sample + FINITE_DIFFERENCE_STEP * direction]), direction)

    def _split_response(self, noise: Array) -> tuple[Array, np.ndarray]:
        """Return the unperturbed half of `noise`, and each item's divergence per value."""
        items = noise.shape[0] // 2
        response = sum_per_item((noise[items:, ...] - noise[:items, ...]) * self.direction)
        divergence = to_host(response) / (FINITE_DIFFERENCE_STEP * math.prod(noise.shape[1:]))
        return noise[:items, ...], divergence

    def estimate_risk(self, noise: Array) -> np.ndarray:
        """Return each item's MSE, given the `noise` that a denoiser predicts for `images`."""
        residual, divergence = self._split_response(noise)
        return np.asarray(1 - 2 * divergence + _average_product(residual, residual))

    def optimise_blend_weights(self, noises: Sequence[Array], penalty: float = 0) -> np.ndarray:
        """Return the weights, (items, denoisers), that minimise the estimated MSE of a blend.

        Each nonzero weight adds the fraction `penalty` of the minimum MSE to the objective.
        """
        residuals, divergences = zip(*map(self._split_response, noises), strict=True)
        gram = np.array([[_average_product(a, b) for a in residuals] for b in residuals], float).T
        target, count = np.array(divergences, float).T, len(noises)
        # There are few denoisers, so search the simplex exhaustively in steps of 0.1.
        tenths = np.indices((11,) * count).reshape(count, -1).T
        weights = tenths[(tenths.sum(axis=1) == 10) & (tenths != 1).all(axis=1)][::-1] / 10
        risks = np.einsum("sa,iab,sb->is", weights, gram, weights) - 2 * target @ weights.T
        # Differences between risks are precise, but their common offset is known only to 0.03.
        min_mse = np.maximum(1 + risks.min(axis=1, keepdims=True), 0.03)
        risks += penalty * min_mse * np.count_nonzero(weights, axis=1)
        return np.asarray(weights[risks.argmin(axis=1)])


def sample_grid_indices(image: Array, pixel_count: int) -> list[np.ndarray]:
    """Return the indices along each grid axis of evenly spaced tiles with about `pixel_count`."""
    grid = list(image.shape[2:])
    return list(map(_sample_axis, grid, limit_sample_counts(grid, pixel_count)))


def _sample_axis(length: int, count: int) -> np.ndarray:
    run_count = 1 if count == length else min(4, max(1, count // 32))
    return sample_run_indices(length, run_count, count // run_count)


def _average_product(first: Array, second: Array) -> np.ndarray:
    return to_host(sum_per_item(first * second)) / math.prod(first.shape[1:])
