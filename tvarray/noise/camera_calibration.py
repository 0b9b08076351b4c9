"""The noise model of a camera with a known gain and offset."""

from dataclasses import replace

import numpy as np

from tvarray.noise.model import DARK_KNOT_COUNT, Noise


def apply_camera_calibration(estimate: Noise, gain: float, offset: float) -> Noise:
    """Impose the variance ``sigma² + gain·(value − offset)`` on a result of `estimate_noise`.

    `gain` is in pixel values per photoelectron. The read noise `sigma` is fitted to the darkest
    knots of the estimated curve, where photon noise is smallest. The estimated spectrum is kept.
    """
    intensity, relative_variance = estimate.curve or ([estimate.level], [1.0])
    variance = np.square(estimate.sigma) * np.asarray(relative_variance)[:DARK_KNOT_COUNT]
    photon_variance = gain * np.maximum(np.asarray(intensity)[:DARK_KNOT_COUNT] - offset, 0)
    read_noise = np.sqrt(np.maximum(np.median(variance - photon_variance, axis=0), 0))
    return replace(estimate, sigma=read_noise, gain=gain, level=offset, curve=None, field=None)
