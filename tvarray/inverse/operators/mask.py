"""Sampling of the known pixels."""

import math

import numpy as np

from tvarray.backend import Array, to_host
from tvarray.inverse.likelihood import Likelihood
from tvarray.inverse.operators.base import Operator, Prox, Schedule


class MaskOperator(Operator):
    """Multiplication by the 0/1 array `known`. If `is_exact`, known pixels are constraints."""

    schedule = Schedule(12, 4, 0.6)

    def __init__(self, known: Array, is_exact: bool) -> None:
        self._known, self._is_exact = known, is_exact

    def forward(self, image: Array) -> Array:
        return image * self._known

    def adjoint(self, values: Array) -> Array:
        return values * self._known

    def compute_coverage(self) -> np.ndarray:
        return to_host(self.sum_per_problem(self._known)) / math.prod(self._known.shape[1:])

    def build_direct_prox(
        self, likelihood: Likelihood, penalty: Array, start: Array, accuracy: int
    ) -> Prox:
        weight = likelihood.weight
        data_gain = self._known if self._is_exact else self._known * (weight / (weight + penalty))
        centre_gain, from_data = 1 - data_gain, data_gain * likelihood.measured
        return lambda centre: centre_gain * centre + from_data
