"""A noisy image, and masks of missing pixels for it."""

import numpy as np

SIGMA = 10
ROWS, COLUMNS = np.mgrid[:64, :64]
RADIUS = np.hypot(ROWS - 31.5, COLUMNS - 31.5)
CLEAN = np.where(COLUMNS < 32, 50.0, 150.0)
NOISY = np.random.default_rng(0).normal(CLEAN, SIGMA).astype(np.float32)
_UNIFORM = np.random.default_rng(2).random(CLEAN.shape)
MASKS = {
    "corner": (ROWS > 45) & (COLUMNS > 45),
    "circle": RADIUS > 28,
    "gaps": (ROWS == 13) | (COLUMNS == 50),
    "pixels": _UNIFORM < 0.01,
    "one pixel": (ROWS == 10) & (COLUMNS == 11),
    "90% scattered": _UNIFORM < 0.9,
    "90% contiguous": RADIUS > 11.4,
}
