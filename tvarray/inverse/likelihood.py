"""The noise model of the measurements.

The likelihood is Gaussian, with the variance evaluated at the predicted values. Its fixed points
satisfy the same equations as those of the Poisson likelihood.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tvarray.backend import Array, Backend, get_namespace, to_host
from tvarray.noise.local_noise import LocalNoise
from tvarray.noise.model import PackedNoise, broadcast_per_channel
from tvarray.noise.normaliser import MIN_SIGMA_FACTOR
from tvarray.noise.variance_stabilisation import VarianceStabiliser, compute_reference_std
from tvarray.noise.whitening import WhiteningFilter
from tvarray.tv.scaling import Scaling

#: Relative to the reference variance. A lower floor would slow the solvers.
MIN_VARIANCE = 0.1
#: Minimum amplitude of a noise spectrum, relative to its peak. An instrument that attenuates the
#: noise at a frequency also attenuates the signal, which the operator does not model.
SPECTRUM_FLOOR = 0.7
#: Noise with a lower correlation between neighbours is treated as white.
MIN_CORRELATION = 0.15


@dataclass(frozen=True)
class Likelihood:
    """Packed `measured` values in the units of `scaling`, and their inverse covariance.

    Attributes
    ----------
    weight : reference variance divided by each value's variance; 0 excludes a value
    noise_curve : variance as a function of intensity; `with_variance_at` folds it into `weight`
    sigma : (items,), noise standard deviation where `weight` is 1, in input units
    whitening : filter with the inverse of the noise power spectrum
    """

    measured: Array
    weight: Array = 1.0
    scaling: Scaling = Scaling()  # noqa: RUF009
    noise_curve: VarianceStabiliser | None = None
    sigma: Array = None
    whitening: WhiteningFilter | None = None
    min_variance: float = MIN_VARIANCE

    @classmethod
    def from_noise(
        cls, backend: Backend, values: Array, local_noise: LocalNoise, scaling: Scaling
    ) -> Self:
        """`values` are in input units."""
        xp, noise = get_namespace(values), local_noise.noise
        weight, noise_curve, whitening, sigma = 1.0, None, None, compute_item_sigma(noise)
        variance = compute_reference_std(noise) ** 2
        ratio = (variance + 1e-300) / (variance.mean(axis=1, keepdims=True) + 1e-300)
        factor = local_noise.compute_sigma_factor(backend, values)
        if not (isinstance(factor, float) and np.allclose(ratio, 1)):
            variance_map = broadcast_per_channel(ratio, values) * factor * factor
            weight = 1 / xp.clip(variance_map, MIN_SIGMA_FACTOR**2, None)
            mean = xp.mean(weight, axis=tuple(range(1, values.ndim)), keepdims=True)
            weight, sigma = weight / mean, sigma / np.sqrt(to_host(mean).ravel())
        if noise.is_signal_dependent.any():
            noise_curve = VarianceStabiliser.from_noise(noise)
        if noise.is_coloured:
            whitening = WhiteningFilter.from_noise(noise, SPECTRUM_FLOOR)
            whitening = replace(whitening, amplitude=whitening.amplitude**2)
        return cls(scaling.forward(values), weight, scaling, noise_curve, sigma, whitening)

    def multiply_weight(self, weight: Array | None) -> Self:
        return self if weight is None else replace(self, weight=self.weight * weight)

    def with_variance_at(self, prediction: Array) -> Self:
        """Fix the variance at its value for measurements with mean `prediction`."""
        if self.noise_curve is None:
            return self
        variance = self.noise_curve.compute_variance(self.scaling.inverse(prediction))
        weight = self.weight / get_namespace(variance).clip(variance, self.min_variance, None)
        return replace(self, weight=weight, noise_curve=None)

    def apply_precision(self, residual: Array) -> Array:
        """Multiply `residual` by the inverse noise covariance."""
        if self.whitening is None:
            return residual if isinstance(self.weight, float) else residual * self.weight
        sqrt_weight = self.weight**0.5
        return sqrt_weight * self.whitening.forward(sqrt_weight * residual)

    def compute_max_precision(self) -> np.ndarray:
        """Return a per-item upper bound on the eigenvalues of `apply_precision`."""
        bound, axes = np.ones(1), tuple(range(1, self.measured.ndim))
        if not isinstance(self.weight, float):
            xp = get_namespace(self.weight)
            bound = np.maximum(to_host(xp.max(self.weight, axis=axes)), 1e-6)
        return bound / self.whitening.amplitude.min(axis=axes) if self.whitening else bound


def drop_weak_correlation(noise: PackedNoise) -> PackedNoise:
    """Treat nearly white noise as white: it is faster, and the correlation is often the scene's."""
    is_weak = (np.abs(noise.correlation).max(axis=0) < MIN_CORRELATION).all(axis=1)
    is_weak &= ~noise.has_cross_channel_noise
    return replace(noise, spectrum=np.where(is_weak, 1, noise.spectrum.T).T)


def classify_noise(noise: PackedNoise) -> list[np.ndarray]:
    """Return per-item flags for the noise properties that change the form of the likelihood."""
    return [*noise.component_flags, ~np.isclose(noise.sigma, noise.sigma[:, :1]).all(axis=1)]


def compute_item_sigma(noise: PackedNoise) -> np.ndarray:
    """Return the RMS over channels of each item's reference sigma."""
    return np.asarray(np.sqrt(np.mean(compute_reference_std(noise) ** 2, axis=1)))
