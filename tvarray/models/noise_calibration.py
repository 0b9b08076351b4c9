"""Calibration of the noise estimate for a model that was trained on an instrument's own noise."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from tvarray.noise.model import PackedNoise

#: Factor by which the estimator's error may exceed its maximum on the training set.
ERROR_MARGIN = 1.25


class NoiseCalibration(NamedTuple):
    """The model has learned the noise's structure, and needs only sigma. Fields are file keys.

    Attributes
    ----------
    lowest, highest : the range of sigma in training
    ratio : true sigma over the estimate, which may miss stripes or include texture
    doubt : the multiplicative uncertainty of `ratio`. A larger error means another scale or dose.
    """

    lowest: float
    highest: float
    ratio: float
    doubt: float

    @classmethod
    def from_training_sigmas(cls, sigmas: np.ndarray, noises: Sequence[PackedNoise]) -> Self:
        """Compare each image's range of `sigmas`, of shape (images, 2), with its estimate."""
        estimates = np.concatenate([_compute_rms_sigma(noise) for noise in noises])
        ratios = sigmas.mean(axis=1)[estimates > 0] / estimates[estimates > 0]
        ratio = np.median(ratios) if ratios.size else 1
        uncertainty = ERROR_MARGIN * np.exp(np.abs(np.log(ratios / ratio)).max(initial=0))
        return cls(*map(float, (sigmas.min(), sigmas.max(), ratio, uncertainty)))

    def calibrate_noise(self, estimate: PackedNoise) -> PackedNoise:
        """Return white noise whose sigma is as near the training range as `doubt` allows."""
        sigma = self.ratio * _compute_rms_sigma(estimate)
        clipped = np.clip(sigma, self.lowest, self.highest)
        return estimate.as_white(np.clip(clipped, sigma / self.doubt, sigma * self.doubt))


def _compute_rms_sigma(noise: PackedNoise) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(noise.sigma**2, axis=1)))
