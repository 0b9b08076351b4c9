"""A lower bound on the noise from the PSF's stop band, where a blurred image has no signal."""

from dataclasses import replace
from itertools import product

import numpy as np

from tvarray.arrays import smooth_gaussian
from tvarray.backend import Array, Backend, get_namespace, to_host
from tvarray.noise.model import PackedNoise, average_spectrum, broadcast_per_channel
from tvarray.noise.normaliser import InstrumentNormaliser
from tvarray.noise.variance_stabilisation import VarianceStabiliser
from tvarray.noise.whitening import WhiteningFilter

#: Amplitude of the transfer function at the edge of the stop band.
CUTOFF_AMPLITUDE = 0.02
FREQUENCY_COUNT, MIN_BAND_FRACTION, SAMPLE_COUNT = 17, 0.05, 2**16
#: Magnitudes are clipped at this multiple of their median, to suppress bright stars.
MAX_MEDIAN_RATIO = 6


def apply_stop_band_bound(
    backend: Backend, image: Array, known: Array, normaliser: InstrumentNormaliser, psf: np.ndarray
) -> PackedNoise:
    """Scale ``normaliser.noise`` up to the power of `image` in the stop band of the packed `psf`.

    An underestimate causes ringing. JPEG errors concentrate at edges, which the estimator ignores.
    """
    xp, noise, (item_count, channel_count) = get_namespace(image), normaliser.noise, image.shape[:2]
    band = 1 / (1 + (_compute_max_response(psf) / CUTOFF_AMPLITUDE) ** 4)
    fraction = average_spectrum(band**2, noise.rank)
    band_filter = WhiteningFilter(band + 1e-9, None, np.ones((1,) * image.ndim))
    if noise.gain.any():  # Variance stabilisation fails below one photon per pixel.
        stabiliser = VarianceStabiliser.from_noise(noise)
        std = stabiliser.compute_std(smooth_gaussian(backend, image, [1.0] * noise.rank))
        known = known * xp.astype(std >= broadcast_per_channel(noise.gain, image), known.dtype)
        fraction = fraction / np.maximum(stabiliser.stabilised_sigma, 0.5) ** 2
    values = xp.abs(band_filter.inverse(normaliser.forward(backend, image)))
    values = xp.reshape(xp.where(known > 0, values, xp.nan), (item_count, channel_count, -1))
    values = np.ma.masked_invalid(to_host(values[..., :: values.shape[2] // SAMPLE_COUNT | 1]))
    limit = MAX_MEDIAN_RATIO * np.ma.median(values, 2, keepdims=True)
    power = np.mean(np.minimum(values, limit) ** 2, axis=2).filled(1)
    factor = np.where(fraction > MIN_BAND_FRACTION, np.maximum(power / (fraction + 1e-30), 1), 1)
    mean_factor = factor.mean(axis=1, keepdims=True)
    factor = np.where(noise.has_cross_channel_noise[:, None], mean_factor, factor)
    return replace(noise, sigma=noise.sigma * np.sqrt(factor), gain=noise.gain * factor)


def _compute_max_response(psf: np.ndarray) -> np.ndarray:
    """Return the transfer function's magnitude on a frequency grid, maximised over the signs."""
    response = np.zeros(())
    for signs in product([1], *[(1, -1)] * (psf.ndim - 3)):
        transfer = psf
        for sign, length in zip(signs, psf.shape[2:], strict=True):
            angles = np.linspace(0, sign * np.pi, FREQUENCY_COUNT if length > 1 else 1)
            transfer = np.tensordot(transfer, np.exp(1j * np.outer(range(length), angles)), (2, 0))
        response = np.maximum(response, np.abs(transfer))
    return response
