"""Synthetic scenes and instrument noise, for training and tests.

All functions use NumPy and are deterministic given `rng`. Scenes and recordings are float32, of
shape (channels, *grid). The last two grid axes are the detector plane; a third, leading axis is
depth or time.

>>> import numpy as np
>>> from tvarray import simulate
>>> rng = np.random.default_rng(0)
>>> scene = simulate.generate_scene(rng, (64, 64))
>>> instrument = simulate.sample_instrument(rng, scene.shape)
>>> instrument.record_image(scene, rng).shape, instrument.record_noiseless(scene).shape
((1, 64, 64), (1, 64, 64))
"""

from tvarray.simulate.instruments import INSTRUMENTS, Instrument, sample_instrument
from tvarray.simulate.scenes import generate_scene, generate_time_series
from tvarray.simulate.specimens import SPECIMENS

__all__ = [
    "INSTRUMENTS",
    "SPECIMENS",
    "Instrument",
    "generate_scene",
    "generate_time_series",
    "sample_instrument",
]
