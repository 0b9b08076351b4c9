"""The noise of channels that are not independent: colours, and the parts of a complex image."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvarray.arrays import build_dct_matrix
from tvarray.backend import Array, get_namespace, to_host
from tvarray.backend.stencil import slice_axis
from tvarray.noise.estimator.sampling import PatchSampler
from tvarray.noise.model import PackedNoise, average_spectrum
from tvarray.noise.rician import correct_magnitude_sigma
from tvarray.noise.whitening import mix_channels

#: Noise is cross-channel if the high-pass bands of two channels correlate, and the log power of
#: the principal components deviates from that of independent channels.
MIN_LOG_POWER_DEVIATION, MIN_CHANNEL_CORRELATION = 0.22, 0.1
#: Minimum cosine between the first principal component and grey for a luma-chroma basis.
MIN_LUMA_COSINE = 0.98
#: Circular noise agrees with that of the magnitude to these factors: in sigma, and in the power at
#: any frequency. Fringes that were taken for noise exceed them.
MAX_SIGMA_RATIO, MAX_POWER_RATIO = 1.25, 2.5


def model_cross_channel_noise(
    noise: PackedNoise,
    sample: Array,
    sampler: PatchSampler,
    estimate: Callable[[Array], PackedNoise],
) -> PackedNoise:
    """Add a basis to the `noise` that `estimate` found in each channel of `sample`.

    Demosaicing and colour transforms correlate the noise of the channels. The principal components
    then have more or less noise than independent channels would give them.
    """
    covariance = _compute_channel_covariance(sample, sampler)
    variance = covariance.diagonal(axis1=1, axis2=2)
    threshold = MIN_CHANNEL_CORRELATION**2 * variance[:, None] * variance[..., None]
    is_correlated = (np.triu(covariance, 1) ** 2 > threshold).any(axis=(1, 2))
    independent = replace(noise, basis=np.broadcast_to(np.eye(sample.shape[1]), covariance.shape))
    if not is_correlated.any():
        return independent
    basis = _compute_principal_axes(covariance)
    components = estimate(mix_channels(basis.mT, sample))
    power, expected = _compute_power(components), mix_channels(basis.mT**2, _compute_power(noise))
    floor = 0.05 * expected.mean(axis=tuple(range(1, power.ndim)), keepdims=True) + 1e-300
    log_ratio = np.log((power + floor) / (expected + floor))
    is_cross_channel = is_correlated & (
        average_spectrum(log_ratio.var(axis=1), noise.rank) > MIN_LOG_POWER_DEVIATION**2
    )
    merged = _merge_components(replace(noise, basis=basis), components)
    return _select_noise(is_cross_channel, merged, independent)


def _select_noise(
    condition: np.ndarray, if_true: PackedNoise, if_false: PackedNoise
) -> PackedNoise:
    """`condition` has the shape (items,) or (items, channels)."""
    pairs = zip(vars(if_true).values(), vars(if_false).values(), strict=True)
    return PackedNoise(*(np.where(condition.T, a.T, b.T).T for a, b in pairs))


def _compute_channel_covariance(sample: Array, sampler: PatchSampler) -> np.ndarray:
    """Return a robust covariance of the high-pass band, of shape (items, channels, channels)."""
    xp, detail = get_namespace(sample), sample
    for axis in sampler.plane_axes:
        detail = slice_axis(detail, 2 + axis, 2, None) - slice_axis(detail, 2 + axis, 0, -2)
    detail = xp.reshape(xp.where(xp.isnan(detail), 0.0, detail), (*sample.shape[:2], -1))
    norm = xp.sum(xp.abs(detail), axis=1, keepdims=True)
    # Dividing by the norm plus its median bounds the influence of edges and hot pixels.
    norm = norm + xp.sort(norm, axis=2, stable=False)[..., norm.shape[2] // 2, None]
    detail = detail / xp.where(norm > 0, norm, 1.0)
    return to_host(detail @ detail.mT).astype(float)


def _compute_principal_axes(covariance: np.ndarray) -> np.ndarray:
    """Return (items, channels, components), by descending variance."""
    axes = np.linalg.eigh(covariance).eigenvectors[..., ::-1]
    axes = axes * np.where(axes.sum(axis=1, keepdims=True) < 0, -1, 1)
    # Cameras process luma and chroma separately, and the scene must not bias that basis.
    dct = build_dct_matrix(covariance.shape[1]).T
    return np.where((dct[:, 0] @ axes[..., :1] > MIN_LUMA_COSINE)[..., None], dct, axes)


def _compute_power(noise: PackedNoise) -> np.ndarray:
    return np.asarray(
        noise.spectrum * noise.sigma.reshape(*noise.sigma.shape, *[1] * noise.rank) ** 2
    )


def _merge_components(noise: PackedNoise, components: PackedNoise) -> PackedNoise:
    """Use each component's spectrum, and the first one's curve and sigma map for all channels.

    A separate variance-stabilising transform for each channel would leak luma into chroma.
    """
    sigma = np.sqrt(np.mean(components.sigma**2, axis=1, keepdims=True))
    # The first component is an intensity only if its coefficients sum to more than 1.
    luma_gain = noise.basis[:, :, :1].sum(axis=1)
    is_luma, luma_gain = luma_gain > 1, np.maximum(luma_gain, 1)
    relative = replace(components, sigma=components.sigma / (sigma + 1e-300))
    variance_ratio = (sigma / (components.sigma[:, :1] + 1e-300)) ** 2
    mean_level = noise.level.mean(1, keepdims=True)
    tables = {
        "sigma": sigma,
        "gain": is_luma * components.gain[:, :1] * luma_gain * variance_ratio,
        "level": np.where(is_luma, components.level[:, :1] / luma_gain, mean_level),
        "brightness": components.brightness[:, :1] / luma_gain[..., None],
        "variance": np.where(is_luma[..., None], components.variance[:, :1], 1),
        "field": components.field[:, :1],
    }
    repeated = {name: np.repeat(table, noise.sigma.shape[1], 1) for name, table in tables.items()}
    return replace(noise, spectrum=_compute_power(relative).astype(np.float32), **repeated)


def merge_complex_parts(parts: PackedNoise, magnitude: PackedNoise) -> PackedNoise:
    """Give the real and imaginary parts of each channel the same noise.

    That is their mean noise if it is circular. Otherwise the phase is random or has no noise,
    and only the `magnitude` shows the noise. Either is independent of the value of one part.
    """
    halves = [np.split(table, 2, axis=1) for table in vars(parts).values()]
    real, imaginary = (PackedNoise(*tables) for tables in zip(*halves, strict=True))
    pairs = {name: (getattr(real, name), getattr(imaginary, name)) for name in vars(parts)}
    means = {name: np.mean(pairs[name], axis=0) for name in ("sigma", "spectrum", "field")}
    flags = {name: np.maximum(*pairs[name]) for name in ("masked", "spiky", "tails")}
    circular, sigma = replace(real, **means, **flags), correct_magnitude_sigma(magnitude)
    magnitude = replace(magnitude, sigma=sigma, map_sigma=sigma)
    is_excessive = _compute_power(circular) > MAX_POWER_RATIO * _compute_power(magnitude)
    is_circular = ~is_excessive.reshape(*sigma.shape, -1).any(axis=2)
    is_circular &= np.maximum(sigma, circular.sigma) < MAX_SIGMA_RATIO * np.minimum(
        sigma, circular.sigma
    )
    white = replace(magnitude, spectrum=np.ones_like(magnitude.spectrum))
    noise = _select_noise(is_circular, circular, white)
    noise = replace(noise, gain=0 * noise.gain, variance=np.ones_like(noise.variance))
    noise = _select_noise(imaginary.sigma == 0, real, noise)
    both = PackedNoise(*(np.concatenate([table] * 2, axis=1) for table in vars(noise).values()))
    return replace(both, level=parts.level)
