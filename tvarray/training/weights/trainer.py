"""Setup and main loop of the hybrid method for each kind of weight model."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from tvarray.backend import Array, Backend, convert_like, get_namespace, to_host, warn_at_caller
from tvarray.models.weights.features import append_ones
from tvarray.models.weights.local import LocalWeights, compute_domain
from tvarray.models.weights.patches import REFERENCE_SIGMA, PatchWeights
from tvarray.progress import Progress, ProgressCallback
from tvarray.training.weights.families import ConicFamily, QuadraticFamily
from tvarray.training.weights.hybrid import Iterate, iterate_hybrid
from tvarray.training.weights.refinement import compute_ramp_inputs
from tvarray.tv.solver import ConvergenceWarning
from tvarray.tv.weight import compute_unit_weight

#: Each feature gets a rising and a falling ramp between consecutive quantiles.
KNOT_QUANTILES = (0.02, 0.6, 0.98)


def prepare_patch_training(
    backend: Backend,
    kind: str,
    spacing: tuple[float, ...],
    damping: float,
    clean: Array,
    noisy: Array,
) -> tuple[Iterator[Iterate], Any]:
    clean, noisy = REFERENCE_SIGMA * clean, REFERENCE_SIGMA * noisy
    pixels = get_namespace(noisy).reshape(noisy, (noisy.shape[0], -1))
    features = append_ones(pixels if kind == "quadratic" else pixels[:, :0])
    family = QuadraticFamily(backend, features, noisy)
    unit = compute_unit_weight(noisy.shape[1], spacing)

    def build_model(parameters: Array) -> PatchWeights:
        return PatchWeights(kind=kind, matrix=family.to_matrix(parameters) / unit)

    return iterate_hybrid(backend, family, clean, noisy, spacing, damping), build_model


def prepare_local_training(
    backend: Backend,
    kind: str,
    spacing: tuple[float, ...],
    damping: float,
    clean: Array,
    noisy: Array,
) -> tuple[Iterator[Iterate], Any]:
    xp, inputs = get_namespace(noisy), compute_ramp_inputs(backend, noisy, spacing)
    knots = np.quantile(to_host(inputs)[:, :-1], KNOT_QUANTILES, axis=0)
    widths = np.maximum(np.diff(knots, axis=0), 1e-3)
    identity = np.eye(inputs.shape[1])
    offsets = knots[:-1, :, None] * identity[-1]
    rising = np.concatenate((identity[:-1] - offsets) / widths[..., None])
    slopes = np.concatenate([rising, identity[-1] - rising]).astype(np.float32)
    basis = append_ones(xp.clip(inputs @ convert_like(slopes.T, inputs), 0.0, 1.0))
    family = ConicFamily(basis, (noisy.shape[0], 1, *noisy.shape[2:]))
    unit = REFERENCE_SIGMA * compute_unit_weight(noisy.shape[1], spacing)

    def build_model(parameters: Array) -> LocalWeights:
        domains, heights = compute_domain(noisy.shape[1], spacing)[None], to_host(parameters) / unit
        return LocalWeights(kind=kind, domains=domains, slopes=slopes[None], heights=heights[None])

    scaled = REFERENCE_SIGMA * clean, REFERENCE_SIGMA * noisy
    return iterate_hybrid(backend, family, *scaled, spacing, damping), build_model


def run_until_converged(
    iterates: Iterator[Iterate], tol: float, max_iter: int, progress: ProgressCallback | None
) -> tuple[Iterate, dict[str, np.ndarray]]:
    history = []
    for step, iterate in enumerate(islice(iterates, max_iter + 1)):
        history.append((step, iterate.objective, iterate.residual))
        if progress:
            progress(Progress(step, None, {"residual": iterate.residual}))
        if iterate.residual < tol:
            break
    else:
        warn_at_caller(
            f"The residual is {iterate.residual:.2g} after max_iter={max_iter} iterations, above "
            f"tol={tol:g}. Increase max_iter or tol.",
            ConvergenceWarning,
        )
    return iterate, dict(zip(("step", "objective", "residual"), np.array(history).T, strict=True))
