"""The proximal operator of TV, for a packed image in memory."""

import math
from dataclasses import replace

import numpy as np

from tvarray.backend import (
    Array,
    Backend,
    Problem,
    convert_like,
    get_dtype_and_device,
    get_namespace,
    to_host,
)
from tvarray.inputs import PackedSize, ParameterMap
from tvarray.progress import ProgressCallback
from tvarray.tv.certificate import Tolerance
from tvarray.tv.memory_store import estimate_solver_bytes, get_epsilon, run_fixed_steps
from tvarray.tv.options import TVOptions
from tvarray.tv.scaling import Scaling
from tvarray.tv.signal_store import create_store
from tvarray.tv.solver import SolverStatus, solve_certified, warn_unless_converged


def estimate_prox_bytes(size: PackedSize) -> int:
    """Return the peak memory of `solve_problem`. A 1-D restart holds up to 24 float64 copies."""
    return estimate_solver_bytes(size) + (len(size.shape) == 3) * 24 * 8 * math.prod(size.shape)


def solve_problem(
    backend: Backend,
    problem: Problem,
    options: TVOptions,
    scaling: Scaling,
    start: Array | None = None,
    progress: ProgressCallback | None = None,
) -> tuple[Array, Array, SolverStatus | Array]:
    """Return the result, the dual, and the status. Without `tol`, the device sums replace it."""
    if options.tol is None:
        state, sums = run_fixed_steps(backend, problem, start, options.max_iter)
        return state.result, state.dual, sums
    image = problem.image
    offset_norm = scaling.compute_offset_norm(image.shape)
    tolerance = Tolerance(options.tol, options.max_iter, get_epsilon(image), offset_norm)
    store = create_store(backend, problem, start, tolerance)
    status = solve_certified(store, tolerance, np.ones(image.shape[0], bool), progress)
    warn_unless_converged(status, tolerance)
    return convert_like(store.state.result, image), convert_like(store.state.dual, image), status


def compute_prox(
    backend: Backend,
    image: Array,
    weight: ParameterMap,
    options: TVOptions,
    progress: ProgressCallback | None = None,
) -> Array:
    """Return the certified minimiser for a finite `image`, in the units of `image`."""
    scaling = options.choose_scaling(backend, image, weight, to_host(backend.extremes(image)))
    problem = options.build_problem(backend.asarray(scaling.forward(image)), weight, scaling)
    result = solve_problem(backend, problem, options, scaling, progress=progress)[0]
    return options.unscale_result(result, scaling)


def compute_total_variation(backend: Backend, image: Array, options: TVOptions) -> Array:
    """Return the TV of each item, as the solver's penalty term after zero steps at weight 1."""
    xp, scaling = get_namespace(image), options.choose_scaling(backend, image, None)
    problem = options.build_problem(scaling.forward(image), 1.0, scaling)
    problem = replace(problem, weight=xp.ones((1,) * image.ndim, **get_dtype_and_device(image)))
    sums = run_fixed_steps(backend, problem, start=None, step_count=0)[1]
    penalty = xp.astype(sums[1, :], image.dtype)
    return penalty * scaling.broadcast_scale(penalty) / options.min_spacing
