"""A calcium recording with known transients, and the scores of a denoised copy."""

from typing import NamedTuple

import numpy as np

#: The cells lie on a grid of this pitch, in pixels.
CELL_PITCH = 12
#: The brightness of the background, and that which a cell adds at rest and at an event.
BACKGROUND, RESTING_LEVEL, EVENT_HEIGHT = 0.5, 0.6, 1.5


class CalciumScores(NamedTuple):
    """The scores of a result.

    Attributes
    ----------
    gain : the decrease of the MSE, in dB
    onset : the fraction of the step at an event that is kept
    peak, early : the result at an event and one frame before it, in units of that step
    mean_error : the RMS error of the temporal mean, relative to that of the raw mean
    """

    gain: float
    onset: float
    peak: float
    early: float
    mean_error: float


class CalciumRecording(NamedTuple):
    """`clean` and its photon `counts` are (frames, rows, columns).

    `masks` is (cells, rows, columns), and `events` is (cells, frames).
    """

    clean: np.ndarray
    counts: np.ndarray
    masks: np.ndarray
    events: np.ndarray

    def score_result(self, result: np.ndarray) -> CalciumScores:
        cells, frames = np.nonzero(self.events)
        weights = self.masks / self.masks.sum(axis=(1, 2), keepdims=True)
        error, raw_error = result - self.clean, self.counts - self.clean
        true, errors = (np.tensordot(weights, x, ((1, 2), (1, 2))) for x in (self.clean, error))
        step = np.mean(true[cells, frames] - true[cells, frames - 1])
        late, early = (errors[cells, frames - lag].mean() / step for lag in (0, 1))
        gain = 10 * np.log10(np.mean(raw_error**2) / np.mean(error**2))
        mean_error = np.linalg.norm(error.mean(axis=0)) / np.linalg.norm(raw_error.mean(axis=0))
        return CalciumScores(*map(float, (gain, 1 + late - early, 1 + late, early, mean_error)))


def simulate_calcium(
    frame_count: int = 600,
    side: int = 64,
    *,
    photons: float = 2,
    decay: float = 10,
    event_snr: float | None = None,
    event_rate: float = 0.012,
    jitter: float = 0,
    seed: int = 0,
) -> CalciumRecording:
    """Simulate round cells on a textured background whose brightness drifts.

    `photons` is the mean count of a pixel. `decay` is the time constant in frames, or 0 for spikes
    of one frame. `event_snr` sets the height of an event, relative to the noise of the mean over
    its cell, and `event_rate` is its probability per cell and frame. `jitter` is the RMS
    displacement along each axis, in pixels.
    """
    from scipy import ndimage, signal

    rng = np.random.default_rng(seed)
    positions = np.arange(8, side - 4, CELL_PITCH)
    centres = np.reshape(np.meshgrid(positions, positions), (2, -1, 1, 1))
    offsets = np.indices((side, side))[:, None] - centres - rng.uniform(-2, 2, centres.shape)
    masks = np.hypot(*offsets) < rng.uniform(3, 4.5, centres.shape[1:])
    footprints = ndimage.gaussian_filter(1.0 * masks, (0, 0.7, 0.7))
    events = rng.random((len(masks), frame_count)) < event_rate
    events[:, 0] = False
    traces = signal.lfilter([1], [1, -np.exp(-1 / decay) if decay else 0], 1.0 * events)

    texture = ndimage.gaussian_filter(rng.standard_normal((side, side)), 1.2)
    drift = 1 + ndimage.gaussian_filter1d(rng.standard_normal(frame_count), 8) / 2
    resting = drift[:, None, None] * BACKGROUND * np.exp(0.3 * texture / texture.std())
    resting += RESTING_LEVEL * footprints.sum(axis=0)
    if event_snr is None:
        clean = resting + EVENT_HEIGHT * np.tensordot(traces.T, footprints, 1)
        clean *= photons / clean.mean()
    else:
        resting *= photons / resting.mean()
        noise = np.sqrt(np.sum(masks * resting.mean(axis=0), axis=(1, 2)))
        heights = event_snr * noise / np.sum(masks * footprints, axis=(1, 2))
        clean = resting + np.tensordot(heights * traces.T, footprints, 1)
    if jitter:
        shifts = ndimage.gaussian_filter1d(rng.standard_normal((frame_count, 2)), 1, axis=0)
        for frame, shift in zip(clean, shifts * jitter / shifts.std(), strict=True):
            frame[...] = ndimage.shift(frame, shift, mode="mirror").clip(0)
    return CalciumRecording(clean, rng.poisson(clean).astype(np.float32), masks, events)
