"""Validation of the argument `sigma`, and conversion between `Noise` and `PackedNoise`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from tvarray.arrays.missing_values import compute_nanmean
from tvarray.backend import Array, convert_like, get_namespace, to_host, warn_at_caller
from tvarray.inputs import (
    Layout,
    ParameterMap,
    ParameterMaps,
    ValidatedInput,
    as_array,
    is_spatially_varying,
    select_real_dtype,
    validate_map,
)
from tvarray.noise.model import (
    GRID_TABLES,
    Noise,
    PackedNoise,
    compute_correlation_spectrum,
    compute_lag_correlation,
)

#: The packed fields of a `Noise` that do not broadcast against the image, and so are not maps.
NoiseTables = Mapping[str, np.ndarray]
#: Frequencies at which the spectrum of a `correlation` is tabulated, in radians per pixel.
FREQUENCIES = np.linspace(0, np.pi, 17)
#: How far `correlation` may differ from that of `spectrum`, and `gain` from the slopes of `curve`.
#: Scaling `sigma` alone changes those slopes, and must not cause a warning.
MAX_CORRELATION_ERROR, MAX_GAIN_RATIO = 0.02, 10


def validate_noise(sigma: Any, validated: ValidatedInput) -> ParameterMaps:
    """Return the parameter maps of `sigma`. There are none if the noise is to be estimated."""
    if sigma is None:
        return ParameterMaps()
    if not isinstance(sigma, Noise):
        return ParameterMaps(sigma=validate_map(sigma, "sigma", validated, (), ""))
    layout = validated.layout
    constant_axes = layout.time_axes + layout.spatial_axes
    rule = "must be a number, or have one value per image of a batch or per channel"

    def validate_field(value: Any, name: str, minimum: float = 0.0) -> ParameterMap:
        return validate_map(value, name, validated, constant_axes, rule, minimum)

    shape = [n if axis in layout.batch_axes else 1 for axis, n in enumerate(layout.shape)]
    maps = ParameterMaps(
        sigma=validate_map(sigma.sigma, "sigma", validated, (), ""),
        gain=validate_field(sigma.gain, "gain"),
        level=validate_field(sigma.level, "level", -math.inf),
        masked=validate_field(sigma.masked, "masked"),
        spiky=validate_field(sigma.spiky, "spiky"),
        item_index=np.arange(math.prod(shape)).reshape(shape),
    )
    if sigma.spectrum is not None:
        return maps
    values = sigma.correlation
    if not isinstance(values, tuple | list):
        values = [values] * len(layout.spatial_axes)
    if len(values) != len(layout.spatial_axes):
        raise ValueError(
            f"correlation must have one value for each of axes {layout.spatial_axes}, got {values}."
        )
    by_axis = {}
    for axis, value in zip(layout.spatial_axes, values, strict=True):
        by_axis[axis] = validate_field(value, "correlation")
        if (maximum := to_host(as_array(by_axis[axis], "correlation")).max(initial=0)) >= 1:
            raise ValueError(f"correlation must be below 1, got {maximum:g}.")
    return replace(maps, correlation=tuple(by_axis.get(axis, 0.0) for axis in layout.grid_axes))


def validate_noise_tables(sigma: Any, layout: Layout) -> NoiseTables:
    """Return the packed tables of `sigma`, if it has any."""
    if not isinstance(sigma, Noise) or layout.is_empty:
        return {}
    tables = {
        name: _validate_table(value, name, layout)
        for name in GRID_TABLES
        if (value := getattr(sigma, name)) is not None
    }
    if sigma.basis is not None:
        basis = tables["basis"] = _validate_rows(sigma.basis, "basis", layout, -math.inf)
        count = layout.packed_shape[1]
        is_square = basis.shape[1:] == (count, count)
        if not (is_square and np.allclose(basis @ basis.mT, np.eye(count), atol=1e-4)):
            raise ValueError(f"basis must be an orthonormal {count}×{count} matrix of channels.")
    if sigma.curve is not None:
        intensity, variance = sigma.curve
        knots = tables["brightness"] = _validate_rows(intensity, "curve", layout, -math.inf)
        tables["variance"] = _validate_rows(variance, "curve", layout, 0)
        if knots.shape[2] != tables["variance"].shape[2] or (np.diff(knots) < 0).any():
            raise ValueError("curve must have ascending intensities, and one variance for each.")
        _warn_if_gain_conflicts(sigma, knots, tables["variance"])
    if sigma.tails is not None:
        tables["tails"] = _validate_rows(sigma.tails, "tails", layout, 0)
        if (count := tables["tails"].shape[2]) != 2:
            raise ValueError(f"tails must have 2 entries, for dark and bright values, got {count}.")
    if sigma.spectrum is not None:
        _warn_if_correlation_conflicts(sigma.correlation, tables, layout)
    return tables


def _warn_if_gain_conflicts(noise: Noise, knots: np.ndarray, variance: np.ndarray) -> None:
    if knots.shape[2] < 2 or not _is_on_host(noise.sigma, noise.gain) or not np.any(noise.gain):
        return
    slopes = np.maximum(np.diff(variance), 0) / np.maximum(np.diff(knots), 1e-100)
    low = slopes.min() * float(np.min(noise.sigma)) ** 2
    high = slopes.max() * float(np.max(noise.sigma)) ** 2
    if not low / MAX_GAIN_RATIO <= (gain := float(np.max(noise.gain))) <= high * MAX_GAIN_RATIO:
        warn_at_caller(
            f"Noise.curve, with slopes of {low:.3g} to {high:.3g}, overrides gain={gain:.3g} up to "
            "its last intensity. Set curve=None to use gain."
        )


def _warn_if_correlation_conflicts(correlation: Any, tables: NoiseTables, layout: Layout) -> None:
    values = correlation if isinstance(correlation, tuple | list) else [correlation]
    if not _is_on_host(*values) or not any(map(np.any, values)):
        return
    by_grid_axis = compute_lag_correlation(tables["spectrum"], tables.get("basis"))
    implied = by_grid_axis[np.isin(layout.grid_axes, layout.spatial_axes)].max(initial=0)
    if abs((stated := max(map(np.max, values))) - implied) > MAX_CORRELATION_ERROR:
        warn_at_caller(
            f"Noise.spectrum, with a correlation of up to {implied:.2f}, overrides "
            f"correlation={stated:.2f}. Set spectrum=None to use correlation."
        )


def _is_on_host(*values: Any) -> bool:
    """Other arrays may be lazy or traced, and a warning does not justify a device transfer."""
    return all(isinstance(value, Real | np.ndarray) for value in values)


def _validate_rows(value: Any, name: str, layout: Layout, minimum: float) -> np.ndarray:
    """Return (items, channels, rows). Each row of `value` has a form that `Noise.gain` may have."""
    rows = np.atleast_1d(to_host(as_array(value, name))).astype(float)
    rows = rows.reshape(-1, *[1] * len(layout.shape)) if rows.ndim == 1 else rows
    table = np.stack([_validate_table(row, name, layout, minimum) for row in rows], axis=-1)
    return table.reshape(*table.shape[:2], -1)


def _validate_table(value: Any, name: str, layout: Layout, minimum: float = 0) -> np.ndarray:
    table, free = to_host(as_array(value, name)), layout.grid_axes if name in GRID_TABLES else ()
    lengths = enumerate(zip(table.shape, layout.shape, strict=False))
    fixed = layout.batch_axes + layout.channel_axes
    is_valid = all(n == 1 or (a in free and n) or (a in fixed and n == m) for a, (n, m) in lengths)
    if table.ndim != len(layout.shape) or not is_valid:
        raise ValueError(
            f"Noise.{name} has shape {table.shape}, which is incompatible with an image of shape "
            f"{layout.shape}. Estimate the noise with the same axes, or set {name}=None."
        )
    if not (np.isfinite(table) & (table >= minimum)).all():
        raise ValueError(
            f"Noise.{name} must be finite and at least {minimum}, "
            f"got {table.min():g} to {table.max():g}."
        )
    shape = tuple(m if a in fixed else table.shape[a] for a, m in enumerate(layout.shape))
    return np.asarray(layout.with_shape(shape).pack_map(table))


def pack_noise(
    maps: ParameterMaps, packed: Array, tables: NoiseTables | None = None
) -> PackedNoise:
    """Combine the packed `maps` of `validate_noise` and its `tables`, for the image `packed`."""
    shape, rank, tables = packed.shape[:2], packed.ndim - 2, tables or {}

    def read_map(values: ParameterMap | None) -> np.ndarray:
        array = expand_channel_map(0.0 if values is None else values, packed)
        if is_dask_array(array):
            is_varying, grid_axes = is_spatially_varying(array), tuple(range(2, array.ndim))
            array = ((array**2).mean(axis=grid_axes) ** 0.5 if is_varying else array).compute()
        elif is_spatially_varying(array):
            array = _average_channels(array**2) ** 0.5
        return np.broadcast_to(to_host(array).reshape(array.shape[:2]).astype(float), shape)

    def read_table(name: str, default: np.ndarray) -> np.ndarray:
        values = expand_channel_map(tables.get(name, default), packed)
        if name in tables and len(values) > 1:
            values = values[read_map(maps.item_index)[:, 0].astype(int)]
        return np.asarray(np.broadcast_to(values, (*shape, *values.shape[2:])))

    spectrum = ones = np.ones((1,) * packed.ndim)
    for axis, correlation in enumerate(map(read_map, maps.correlation)):
        if correlation.any():
            power = compute_correlation_spectrum(correlation, FREQUENCIES)
            lengths = [-1 if other == axis else 1 for other in range(rank)]
            spectrum = spectrum * power.reshape(*shape, *lengths)
    sigma, empty = read_map(maps.sigma), np.ones((1, 1, 0))
    noise = PackedNoise(
        sigma=sigma,
        map_sigma=sigma,
        gain=read_map(maps.gain),
        level=read_map(maps.level),
        masked=read_map(maps.masked) > 0,
        spiky=read_map(maps.spiky) > 0,
        spectrum=read_table("spectrum", spectrum),
        field=read_table("field", ones),
        tails=read_table("tails", np.zeros((1, 1, 2))),
        **{name: read_table(name, empty) for name in ("basis", "brightness", "variance")},
    )
    is_white = not (noise.gain.any() or noise.is_coloured or noise.is_spatially_varying)
    if "variance" in tables or (is_white and not is_spatially_varying(maps.sigma)):
        return noise
    # The normaliser centres the image on `level`, so refer `sigma` to the image's mean.
    mean = _average_channels(packed)
    variance = np.maximum(noise.sigma**2 + noise.gain * (mean - noise.level), 0)
    return replace(noise, sigma=np.sqrt(variance), level=mean)


def _average_channels(packed: Array) -> np.ndarray:
    """Return the mean of each item and channel, ignoring NaN."""
    items, channels, *grid = packed.shape
    images = get_namespace(packed).reshape(packed, (items * channels, *grid))
    return compute_nanmean(images).reshape(items, channels)


def expand_channel_map(values: ParameterMap, packed: Array) -> Array:
    """Return a packed map as an array, repeated for the imaginary channels of a complex image."""
    if isinstance(values, float):
        return np.full((1,) * packed.ndim, values)
    is_complex = 1 < values.shape[1] < packed.shape[1]
    return get_namespace(values).concat([values, values], axis=1) if is_complex else values


def unpack_noise(noise: PackedNoise, validated: ValidatedInput) -> Noise:
    """Convert `noise` to the layout and the array library of the user's image."""
    layout, like = validated.layout, validated.prototype

    def unpack_table(table: np.ndarray, dtype: Any = None) -> Array:
        lengths = dict(zip(layout.grid_axes, table.shape[2:] or [1] * noise.rank, strict=True))
        shape = tuple(lengths.get(axis, n) for axis, n in enumerate(layout.shape))
        table = table[:, : table.shape[1] // (1 + layout.is_complex)]
        table = table.reshape(*table.shape[:2], *lengths.values())
        unpacked = replace(layout, shape=shape, is_complex=False).unpack_image(table)
        return convert_like(unpacked, like, dtype or select_real_dtype(like))

    def unpack_scalar(table: np.ndarray, dtype: Any = None) -> Any:
        is_scalar = not layout.batch_axes + layout.channel_axes
        return table[0, 0].item() if is_scalar else unpack_table(table, dtype)

    xp, by_axis = get_namespace(like), dict(zip(layout.grid_axes, noise.correlation, strict=True))
    correlation = [np.maximum(by_axis.get(a, 0 * noise.gain), 0) for a in layout.spatial_axes]

    def unpack_rows(table: np.ndarray) -> Array:
        return xp.stack([unpack_table(row) for row in np.moveaxis(table, 2, 0)])

    has_curve = noise.is_signal_dependent.any()
    return Noise(
        **{name: unpack_scalar(getattr(noise, name)) for name in ("sigma", "gain", "level")},
        correlation=tuple(map(unpack_scalar, correlation)),
        spectrum=unpack_table(noise.spectrum) if noise.is_coloured else None,
        basis=unpack_rows(noise.basis) if noise.needs_basis else None,
        curve=(unpack_rows(noise.brightness), unpack_rows(noise.variance)) if has_curve else None,
        field=unpack_table(noise.field) if noise.is_spatially_varying else None,
        tails=unpack_rows(noise.tails) if noise.tails.any() else None,
        **{name: unpack_scalar(getattr(noise, name), xp.bool) for name in ("masked", "spiky")},
    )
