"""The data term ``½‖H x − y‖²_W``: an operator and a likelihood, on packed real images."""

from dataclasses import dataclass, replace
from typing import Self

from tvarray.backend import Array, reshape_per_item
from tvarray.inverse.likelihood import Likelihood
from tvarray.inverse.operators.base import Operator, Prox

#: Prevents division by zero after conjugate gradients (CG) have converged.
EPSILON = 1e-30


@dataclass(frozen=True)
class DataTerm:
    operator: Operator
    likelihood: Likelihood

    def with_variance_at(self, image: Array) -> Self:
        """Fix a signal-dependent variance at its value for ``H image``."""
        if self.likelihood.noise_curve is None:
            return self
        prediction = self.operator.forward(image)
        return replace(self, likelihood=self.likelihood.with_variance_at(prediction))

    def compute_gradient(self, image: Array) -> Array:
        residual = self.operator.forward(image) - self.likelihood.measured
        return self.operator.adjoint(self.likelihood.apply_precision(residual))

    def build_prox(
        self, penalty: Array, start: Array, accuracy: int = 1, scale: Array = None
    ) -> Prox:
        """Return ``centre -> argmin_x ½‖H x − y‖²_W + penalty/2 ‖(x − centre) / scale‖²``.

        An iterative prox begins at `start`. Its iteration count grows with `accuracy`.
        """
        operator, likelihood = self.operator, self.likelihood
        if scale is None and likelihood.whitening is None:
            direct_prox = operator.build_direct_prox(likelihood, penalty, start, accuracy)
            if direct_prox:
                return direct_prox
        # A non-smooth `scale` couples frequencies, so limit the gain at the most attenuated ones.
        inverse = operator.build_preconditioner(penalty + 0.05 * (scale is not None))
        diagonal = penalty if scale is None else penalty / (scale * scale)

        def apply_preconditioner(image: Array) -> Array:
            return inverse(image) if scale is None else scale * inverse(scale * image)

        def dot(left: Array, right: Array) -> Array:
            return reshape_per_item(operator.sum_per_problem(left * right), left)

        def solve_cg(centre: Array) -> Array:
            nonlocal start
            residual = diagonal * (centre - start) - self.compute_gradient(start)
            direction, energies = 0.0, [1.0]
            for _ in range(operator.count_cg_steps(accuracy)):
                descent = apply_preconditioner(residual)
                energies.append(energy := dot(residual, descent))
                if operator.has_converged(energy, initial=energies[1]):
                    break
                direction = descent + energy / (energies[-2] + EPSILON) * direction
                product = operator.adjoint(likelihood.apply_precision(operator.forward(direction)))
                product = product + diagonal * direction
                step_size = energy / (dot(direction, product) + EPSILON)
                start, residual = start + step_size * direction, residual - step_size * product
            return start

        return solve_cg
