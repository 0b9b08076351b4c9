"""Inpainting of packed images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tvarray.arrays import merge_groups, take_indices
from tvarray.arrays.missing_values import fill_multiscale
from tvarray.backend import Array, Backend, get_namespace, to_host
from tvarray.inputs import ValidatedInput
from tvarray.inverse.data_term import DataTerm
from tvarray.inverse.likelihood import Likelihood, classify_noise, compute_item_sigma
from tvarray.inverse.operators.mask import MaskOperator
from tvarray.inverse.options import PriorStrength, SolverOptions, select_items
from tvarray.inverse.robust_statistics import compute_robust_range, compute_robust_std
from tvarray.inverse.solver import Solver
from tvarray.noise.local_noise import LocalNoise
from tvarray.noise.validation import NoiseTables, pack_noise
from tvarray.tv.scaling import Scaling


def inpaint_packed(
    validated: ValidatedInput,
    packed: Array,
    known: Array,
    options: SolverOptions,
    noise_tables: NoiseTables,
) -> Array:
    """Fill `packed` where `known` is 0."""
    backend = validated.backend
    xp, (item_count, channel_count, *grid) = get_namespace(packed), packed.shape
    channels_shape = (item_count * channel_count, 1, *grid)
    all_known, any_known = to_host(backend.extremes(xp.reshape(known, channels_shape)))
    if not any_known.all():
        raise ValueError(
            "An image or a channel has no known value. mask must be True where values are missing."
        )
    maps, local_noise, keys = validated.pack_maps(), None, np.zeros((item_count, 1))
    if maps.weight is not None:
        strength = PriorStrength.from_weight(maps.weight, packed)
    else:
        noise = pack_noise(maps, xp.where(known > 0, packed, np.nan), noise_tables)
        local_noise = LocalNoise(noise, tuple(grid), options.spacing)
        strength = PriorStrength(compute_item_sigma(noise))
        keys = np.column_stack(classify_noise(noise))
    is_exact = strength.is_zero
    is_complete = is_exact & all_known.reshape(item_count, channel_count).all(axis=1)

    groups = [np.flatnonzero(is_complete)]
    results = [take_indices(packed, groups[0], 0)] if is_complete.any() else []
    for items in options.group_items(np.flatnonzero(is_exact & ~is_complete), validated.size, keys):
        select = partial(select_items, items=items)
        results.append(_interpolate_missing(backend, select(packed), select(known), options))
        groups.append(items)
    for items in options.group_items(np.flatnonzero(~is_exact), validated.size, keys):
        select, group_noise = partial(select_items, items=items), None
        if local_noise:
            group_noise = replace(local_noise, noise=local_noise.noise.select_items(items))
            group_noise = group_noise.select_region(None, maps.transform_arrays(select))
        values, mask, group_strength = select(packed), select(known), strength.select_items(items)
        results.append(_solve_group(backend, values, mask, options, group_strength, group_noise))
        groups.append(items)
    return merge_groups(results, groups)


def _interpolate_missing(
    backend: Backend, values: Array, known: Array, options: SolverOptions
) -> Array:
    """Keep the known values. Extreme ones are compressed, so that they do not set the scale."""
    xp, strength = get_namespace(values), PriorStrength(np.zeros(values.shape[0]))
    low, high = compute_robust_range(fill_multiscale(backend, values, known))
    width = xp.where(xp.isinf(high), 1.0, high - low)

    def map_tails(function: Callable[[Array], Array], image: Array) -> Array:
        clipped = xp.minimum(xp.maximum(image, low), high)
        return clipped + width * function((image - clipped) / width)

    unbounded = replace(options, tv=replace(options.tv, bounds=None))
    filled = _solve_group(backend, map_tails(xp.asinh, values), known, unbounded, strength)
    filled = map_tails(xp.sinh, filled)
    bounds = options.tv.bounds
    return xp.where(known > 0, values, filled if bounds is None else xp.clip(filled, *bounds))


def _solve_group(
    backend: Backend,
    values: Array,
    known: Array,
    options: SolverOptions,
    strength: PriorStrength,
    local_noise: LocalNoise | None = None,
) -> Array:
    filled = fill_multiscale(backend, values, known)
    scaling = Scaling.from_moments(filled)
    start = scaling.forward(filled)
    likelihood = Likelihood(start)
    if local_noise:
        likelihood = Likelihood.from_noise(backend, filled, local_noise, scaling)
        likelihood = likelihood.multiply_weight(known)
        strength = PriorStrength(likelihood.sigma)
    data = DataTerm(MaskOperator(known, is_exact=bool(strength.is_zero.all())), likelihood)
    solver = Solver(backend, data, scaling, options, compute_robust_std(start))
    return solver.solve_problem(start, strength).image
