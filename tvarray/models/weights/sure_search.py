"""Selection of each item's TV weight by Stein's unbiased risk estimate (SURE)."""

import math
from itertools import islice

import numpy as np

from tvarray.backend import (
    Array,
    Backend,
    Problem,
    convert_per_item,
    get_dtype_and_device,
    get_namespace,
)
from tvarray.inputs import PackedSize
from tvarray.noise.sure import NoiseShaper, SureProbe
from tvarray.tv.memory_store import estimate_solver_bytes
from tvarray.tv.step_schedules import generate_fista_steps
from tvarray.tv.weight import compute_unit_weight

#: Candidate weights, relative to `compute_unit_weight`. Each starts from the previous solution.
CANDIDATES = 0.3 * 1.5 ** np.arange(7)
#: FISTA steps for a candidate of 1. The first averaged steps leave a ripple that would bias SURE.
STEPS_PER_UNIT_WEIGHT = 20
SAMPLE_PIXELS = 2**17


def estimate_search_bytes(size: PackedSize) -> int:
    """Return the peak of `select_sure_weight`: two solver states for two copies of the sample."""
    pixel_count = max(SAMPLE_PIXELS, math.prod(size.shape[2:]))
    return 4 * estimate_solver_bytes(size) * SAMPLE_PIXELS // pixel_count


def select_sure_weight(
    backend: Backend,
    image: Array,
    spacing: tuple[float, ...],
    isotropic: bool = True,
    shape_noise: NoiseShaper | None = None,
) -> Array:
    """Return the weight that minimises SURE, for sigma 1 and a smallest grid step of 1."""
    xp, unit_weight = get_namespace(image), compute_unit_weight(image.shape[1], spacing)
    probe, dual = SureProbe.from_image(image, SAMPLE_PIXELS, shape_noise), None
    images = backend.asarray(probe.images)
    risks = np.full((len(CANDIDATES), image.shape[0]), np.inf)
    for index, candidate in enumerate(CANDIDATES.tolist()):
        weight = xp.full((1,) * image.ndim, unit_weight * candidate, **get_dtype_and_device(image))
        problem = Problem(images, weight, spacing, isotropic)
        steps = list(islice(generate_fista_steps(), round(STEPS_PER_UNIT_WEIGHT * candidate)))
        # An item stops once its risk rises, but the parabola needs at least three candidates.
        is_active = risks.argmin(axis=0) >= index - 1 - (index == 2)
        state = backend.dual_state(problem, dual)
        state = backend.dual_steps(problem, state, steps, np.tile(is_active, 2))[0]
        dual = state.dual
        risks[index, is_active] = probe.estimate_risk(images - state.result)[is_active]
        if index >= 2 and (risks.argmin(axis=0) < index).all():
            break

    # Refine to the vertex of the parabola through the best candidate and its neighbours.
    best = np.clip(risks.argmin(axis=0), 1, len(CANDIDATES) - 2)
    left, centre, right = (risks[best + offset, np.arange(len(best))] for offset in (-1, 0, 1))
    shift = (left - right) / (2 * np.maximum(left - 2 * centre + right, 1e-12))
    refined = CANDIDATES[best] * (CANDIDATES[1] / CANDIDATES[0]) ** np.clip(shift, -1.5, 1)
    return convert_per_item(unit_weight * refined, image)
