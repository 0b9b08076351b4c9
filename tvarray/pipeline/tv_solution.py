"""The result of `solve_tv`, in the user's layout and units."""

import math
from dataclasses import dataclass
from typing import Any

from tvarray.backend import (
    Array,
    convert_like,
    get_dtype_and_device,
    get_library_name,
    get_namespace,
)
from tvarray.inputs import Layout, MaskedImage, ValidatedInput, as_array, is_complex, require_finite
from tvarray.pipeline.tv_denoising import TVJob
from tvarray.progress import ProgressCallback
from tvarray.tv.certificate import Certificate
from tvarray.tv.memory_store import get_epsilon, get_last_averaged_step
from tvarray.tv.prox import solve_problem
from tvarray.tv.solver import SolverStatus


@dataclass(frozen=True, eq=False)
class Solution:
    """A TV result with its error bound. All arrays have the input's library and device.

    Parameters
    ----------
    image : array
        The result.
    dual : array
        The field with ``|dual| <= weight`` and, without bounds,
        ``image == input + divergence(dual)``.
    error_bound : array
        For each image of the batch, a proven bound on the RMS distance to the exact minimiser.
    iterations : array
        For each image, the number of steps.
    converged : array
        For each image, whether it met `tol` or reached the rounding error of the result's dtype.
        False with ``tol=None``, which runs no stopping test.
    backend : str
        The name of the backend that computed the result.

    Examples
    --------
    >>> import tvarray as tva
    >>> bool(tva.solve_tv([0.0, 1.0], 0.1).error_bound < 0.002)
    True
    """

    image: Array
    dual: Array
    error_bound: Array
    iterations: Array
    converged: Array
    backend: str


def validate_start(start: Any, validated: ValidatedInput) -> Array | None:
    """Return the packed dual of the argument `start`."""
    if start is None:
        return None
    if not isinstance(start, Solution):
        raise TypeError(f"start must be a Solution from solve_tv, got {type(start).__name__}.")
    layout, dual = validated.layout, as_array(start.dual, "start.dual")
    library, shape = get_library_name(validated.image), (len(layout.spatial_axes), *layout.shape)
    actual = get_library_name(dual), tuple(dual.shape), is_complex(dual)
    if actual != (library, shape, layout.is_complex):
        raise ValueError(
            f"start.dual must match the image: expected a {library} array of shape {shape}, got a "
            f"{actual[0]} {dual.dtype} array of shape {actual[1]}."
        )
    if validated.can_read_values:
        require_finite(dual, "start.dual")
    return layout.pack_field(dual)


def compute_solution(
    validated: ValidatedInput, job: TVJob, start: Array | None, progress: ProgressCallback | None
) -> Solution:
    layout, backend, options = validated.layout, validated.backend, job.options
    if layout.is_empty:
        return _make_empty_solution(validated)
    masked = validated.pack_masked_image(backend.extremes)
    problem, scaling = job.build_problem(validated, masked)
    masked = masked.drop_unless_missing()
    start = None if start is None else options.scale_dual(start, problem.image, scaling)
    result, dual, status = solve_problem(backend, problem, options, scaling, start, progress)
    del problem  # Free its copy of the image before the outputs are allocated.

    xp, item_count = get_namespace(result), result.shape[0]
    device = get_dtype_and_device(result)["device"]
    if isinstance(status, SolverStatus):
        distance = convert_like(status.distance, result)
        iterations = xp.asarray(status.iterations, device=device)
        converged = xp.asarray(status.converged, device=device)
    else:
        epsilon, last_step = get_epsilon(result), get_last_averaged_step(options.max_iter)
        distance = convert_like(Certificate.from_sums(status, epsilon, last_step).distance, result)
        distance = distance + epsilon / 2 * scaling.compute_offset_norm(result.shape)
        iterations = xp.full((item_count,), options.max_iter, device=device)
        converged = xp.zeros((item_count,), dtype=xp.bool, device=device)
    error_bound = distance / _count_valid(masked, layout) ** 0.5 * scaling.broadcast_scale(distance)
    if scaling.scale is not None or options.min_spacing != 1:
        dual = dual * (scaling.broadcast_scale(result) * options.min_spacing)
    outputs = {
        "image": layout.unpack_image(
            masked.restore_missing(options.unscale_result(result, scaling))
        ),
        "dual": layout.unpack_field(dual),
        "error_bound": xp.reshape(error_bound, layout.batch_shape),
        "iterations": xp.reshape(iterations, layout.batch_shape),
        "converged": xp.reshape(converged, layout.batch_shape),
    }
    converted = {name: validated.to_input_namespace(array) for name, array in outputs.items()}
    converted["image"] = validated.copy_array_mask(converted["image"])
    return Solution(**converted, backend=backend.name)


def _count_valid(masked: MaskedImage, layout: Layout) -> int | Array:
    """Return the number of valid values of each item, at least 1. A complex value counts once."""
    if not masked.has_missing:
        return math.prod(layout.shape) // layout.packed_shape[0]
    xp, values = get_namespace(masked.values), masked.values
    counts = xp.count_nonzero(~xp.isnan(values), axis=tuple(range(1, values.ndim)))
    return xp.clip(xp.astype(counts, values.dtype) / (1 + layout.is_complex), 1.0, None)


def _make_empty_solution(validated: ValidatedInput) -> Solution:
    layout, xp = validated.layout, get_namespace(validated.image)
    packed = layout.pack_image(validated.image)
    image = layout.unpack_image(packed)
    dual = xp.stack([image] * len(layout.spatial_axes))
    zeros = xp.zeros(layout.batch_shape, **get_dtype_and_device(packed))
    iterations, converged = xp.astype(zeros, xp.int32), zeros == 0
    return Solution(image, dual, zeros, iterations, converged, validated.backend.name)
