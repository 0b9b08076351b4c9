"""Removal of an image's repeats from the input, from a tiled image and from the noise model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from tvarray.arrays import take_indices
from tvarray.arrays.boxes import Box
from tvarray.arrays.interpolation import interpolate_table
from tvarray.backend import get_namespace
from tvarray.inputs import ValidatedInput
from tvarray.inputs.repeats import Repeats, SliceStatistics, measure_slices, screen_for_repeats
from tvarray.noise.model import LAGS, PackedNoise
from tvarray.noise.validation import NoiseTables
from tvarray.noise.whitening import mix_channels
from tvarray.storage.lazy_array import LazyArray
from tvarray.tiling.tiled_image import Tile, TiledImage

#: Minimum number of frequency intervals of the distinct slices' spectrum, along an axis.
MIN_INTERVAL_COUNT = 32
#: Copies of a tile that exist while its slices are measured.
MEASUREMENT_COPY_COUNT = 3


def detect_tiled_repeats(image: TiledImage) -> Repeats | None:
    """Return the repeats of `image`. Its tiles are scanned only if its sample has some."""
    is_complex, sample = image.validated.layout.is_complex, image.read_sample()
    if not screen_for_repeats(sample.image, is_complex).any():
        return None
    channel_count, halo = sample.image.shape[1], [1] * len(image.grid_shape)
    image = image.choose_tiling(halo, lambda size: MEASUREMENT_COPY_COUNT * size.nbytes)
    merged = []
    for axis, length in enumerate((channel_count, *image.grid_shape)):
        low = np.full((1, channel_count if axis else 1, length), np.inf)
        merged.append(SliceStatistics(np.zeros((1, length), bool), low, -low))
    for window, statistics in image.compute_tiles(_measure_tile, halo=1):
        for total, part, span in zip(merged, statistics, ((0, None), *window), strict=True):
            for ufunc, output, values in zip((np.logical_or, np.minimum, np.maximum), total, part):  # noqa: B905
                ufunc(output[..., slice(*span)], values, out=output[..., slice(*span)])
    return Repeats.from_statistics(merged, 0, is_complex)


def _measure_tile(tile: Tile) -> tuple[Box, list[SliceStatistics]]:
    return tile.window, measure_slices(tile.image)


def remove_repeats(validated: ValidatedInput, repeats: Repeats) -> ValidatedInput:
    """Return the input with only the first slice of each run."""
    layout, (channels, *grid) = validated.layout, repeats.first_indices
    indices = dict(zip(layout.grid_axes, grid, strict=True))
    distinct = select_indices(validated, indices | dict.fromkeys(layout.channel_axes, channels))
    # The correlation that the user stated along an axis with repeats is that of the repeats.
    pairs = zip(distinct.maps.correlation, repeats.grid_factors, strict=False)
    correlation = tuple(value if factor == 1 else 0.0 for value, factor in pairs)
    distinct = replace(distinct, maps=replace(distinct.maps, correlation=correlation))
    if not repeats.is_real:
        return distinct
    image = distinct.image
    if isinstance(image, LazyArray):
        real = LazyArray(image.shape, np.finfo(image.dtype).dtype, partial(_read_real_part, image))
    else:
        real = image.real if is_dask_array(image) else get_namespace(image).real(image)
    return replace(distinct, image=real, layout=replace(distinct.layout, is_complex=False))


def remove_tiled_repeats(image: TiledImage, repeats: Repeats) -> TiledImage:
    """Return a lazy view of the distinct slices of `image`."""
    validated, source = image.validated, image.validated.image
    if isinstance(source, np.ndarray):  # Tiles are read from it because a copy would not fit.
        validated = replace(
            validated, image=LazyArray(source.shape, source.dtype, source.__getitem__)
        )
    return replace(image, validated=remove_repeats(validated, repeats), sample=None)


def select_indices(validated: ValidatedInput, indices: Mapping[int, np.ndarray]) -> ValidatedInput:
    """Return the input and its maps at ascending `indices` along some of the user's axes."""

    def select_values(array: Any) -> Any:
        for axis, selected in indices.items():
            if len(selected) >= array.shape[axis]:
                continue
            if isinstance(array, LazyArray):
                shape = (*array.shape[:axis], len(selected), *array.shape[axis + 1 :])
                array = LazyArray(shape, array.dtype, partial(_read_indices, array, selected, axis))
            elif is_dask_array(array):
                array = array[(slice(None),) * axis + (selected,)]
            else:
                array = take_indices(array, selected, axis)
        return array

    image, maps = select_values(validated.image), validated.maps.transform_arrays(select_values)
    layout = validated.layout.with_shape(tuple(image.shape))
    return replace(validated, image=image, layout=layout, maps=maps)


def _read_indices(
    array: LazyArray, indices: np.ndarray, axis: int, key: tuple[slice, ...]
) -> np.ndarray:
    selected = indices[key[axis]]
    values = array[(*key[:axis], slice(int(selected[0]), int(selected[-1]) + 1), *key[axis + 1 :])]
    return values.take(selected - selected[0], axis)


def _read_real_part(array: LazyArray, key: tuple[slice, ...]) -> np.ndarray:
    return array[key].real


def repeat_noise(noise: PackedNoise, repeats: Repeats) -> PackedNoise:
    """Convert the `noise` of the distinct pixels to that of the image with its repeats."""
    spectrum = noise.spectrum.astype(float)
    for axis, factor in _list_factors(repeats):
        distinct_count = max(spectrum.shape[axis] - 1, 1)
        interval_count = round(distinct_count * -(-MIN_INTERVAL_COUNT // distinct_count) * factor)
        frequencies = np.linspace(0, 1, interval_count + 1)
        spectrum = _sample_spectrum(spectrum, axis, np.abs((factor * frequencies + 1) % 2 - 1))
        spectrum = spectrum * _compute_repeat_spectrum(factor, frequencies, spectrum.ndim - axis)
    return replace(noise, spectrum=spectrum)


def remove_table_repeats(tables: NoiseTables, repeats: Repeats) -> NoiseTables:
    """Convert the noise `tables` of an image to those of its distinct slices."""
    tables, channels = dict(tables), repeats.first_indices[0]
    if len(channels) < sum(repeats.run_lengths[0]):
        basis = tables.pop("basis", None)
        if basis is not None and "spectrum" in tables:
            tables["spectrum"] = mix_channels(basis**2, tables["spectrum"])
        tables = {name: t[:, channels] if t.shape[1] > 1 else t for name, t in tables.items()}
    if (spectrum := tables.get("spectrum")) is None:
        return tables
    for axis, factor in _list_factors(repeats):
        if (length := spectrum.shape[axis]) > 1:
            frequencies = np.linspace(0, 1, length)
            spectrum = spectrum / _compute_repeat_spectrum(
                factor, frequencies, spectrum.ndim - axis
            )
            distinct = np.linspace(0, 1 / factor, 1 + max(1, round((length - 1) / factor)))
            spectrum = _sample_spectrum(spectrum, axis, distinct)
    # Rounding must not make white noise coloured.
    is_white = (np.abs(spectrum - 1) < 1e-3).all(axis=tuple(range(2, spectrum.ndim)), keepdims=True)
    return tables | {"spectrum": np.where(is_white, 1, spectrum)}


def _list_factors(repeats: Repeats) -> list[tuple[int, float]]:
    """Return each packed axis that has repeats, with its factor up to the longest modelled lag."""
    factors = enumerate(repeats.grid_factors, start=2)
    return [(axis, min(factor, float(LAGS[-1]))) for axis, factor in factors if factor > 1]


def _sample_spectrum(spectrum: np.ndarray, axis: int, frequencies: np.ndarray) -> np.ndarray:
    logs = np.log(np.maximum(spectrum, 1e-30))
    return np.asarray(np.exp(interpolate_table(logs, {axis: frequencies}, logs)))


def _compute_repeat_spectrum(factor: float, frequencies: np.ndarray, ndim: int) -> np.ndarray:
    """Return the spectrum of repeated white noise, along the first of `ndim` axes.

    Averaged over the position in a run, its correlation falls linearly to 0 at the lag `factor`.
    `frequencies` are relative to the Nyquist frequency.
    """
    correlation = np.maximum(1 - LAGS / factor, 0)
    power = 1 + 2 * correlation @ np.cos(np.pi * np.outer(LAGS, frequencies))
    return np.asarray(np.maximum(power, 1e-4).reshape(-1, *[1] * (ndim - 1)))
