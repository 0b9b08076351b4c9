"""The interface of a forward operator.

An operator defines independent problems: one per item, or one for the whole batch. A per-problem
scalar is either a host vector or an array from `convert_per_item`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from tvarray.backend import Array, sum_per_item
from tvarray.inverse.likelihood import Likelihood

ArrayFunction: TypeAlias = Callable[[Array], Array]
#: A proximal map. An inexact one is warm-started from its previous call.
Prox: TypeAlias = ArrayFunction


class Schedule(NamedTuple):
    """Defaults of half-quadratic splitting. Only the final steps use the full (non-draft) model."""

    step_count: int
    final_step_count: int
    momentum: float
    #: The penalty when the denoiser's sigma equals that of the noise.
    penalty: float = 0.24


class Operator(ABC):
    """A linear map ``H`` from images to measurements.

    Attributes
    ----------
    lipschitz : upper bound on the eigenvalues of ``HᵀH``
    warmup_step_count : number of TV steps that precede a learned prior, under white noise
    """

    lipschitz = 1.0
    schedule = Schedule(10, 5, 0.0)
    warmup_step_count = 0

    @abstractmethod
    def forward(self, image: Array) -> Array: ...

    @abstractmethod
    def adjoint(self, values: Array) -> Array: ...

    @abstractmethod
    def compute_coverage(self) -> np.ndarray:
        """Return the ratio of the mean eigenvalue of ``HᵀH`` to the largest."""

    def build_direct_prox(
        self, likelihood: Likelihood, penalty: Array, start: Array, accuracy: int
    ) -> Prox | None:
        """Return a prox for white noise that is faster than CG, or None."""
        return None

    def count_cg_steps(self, accuracy: int) -> int:
        return 5 * accuracy

    def has_converged(self, energy: Array, initial: Array) -> bool:
        """Test the CG residual's `energy`. Disabled by default because it synchronises a GPU."""
        return False

    def build_preconditioner(self, penalty: Array) -> ArrayFunction:
        """Return an approximate inverse of ``HᵀH + penalty``."""
        return lambda image: image

    def sum_per_problem(self, image: Array) -> Array:
        return sum_per_item(image)

    def crop_margins(self, image: Array) -> Array:
        """Crop the solver's domain to the output grid."""
        return image
