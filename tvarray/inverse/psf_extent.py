"""How far a PSF reaches, and the padding and the tile halo that follow.

A widefield PSF has the same flux in every plane, so it may be twice as large as the image. Only its
core carries detail. The rest is a smooth haze, for which a narrow margin of unknowns can stand in.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tvarray.inverse.penalty_network import compute_psf_statistics
from tvarray.optics.kernels import compute_support, crop_kernels
from tvarray.tiling.tile_shape import align_length

#: The core is the centred box outside which the PSF is below this fraction of its peak.
CORE_LEVEL = 1e-3
#: Tile halo in pixels, in addition to the width of the core.
EXTRA_HALO = 12
#: The padding of an axis may always be this wide, or else half of its length.
MIN_PADDING_LIMIT = 32


@dataclass(frozen=True)
class PsfExtent:
    """Properties of a stack of kernels, (count, *grid).

    Attributes
    ----------
    widths : of the core, or of the centred box that holds nearly all the flux if that is smaller
    core : (count, *widths), normalised to sum 1
    statistics : (count, statistics), for the penalty network
    """

    widths: tuple[int, ...]
    core: np.ndarray
    statistics: np.ndarray

    @classmethod
    def from_kernels(cls, kernels: np.ndarray) -> Self:
        grid_axes, widths = set(range(1, kernels.ndim)), []
        for axis in sorted(grid_axes):
            profiles = kernels.max(axis=tuple(grid_axes - {axis}))
            _, indices = np.nonzero(profiles >= CORE_LEVEL * profiles.max(axis=1, keepdims=True))
            widths.append(1 + 2 * int(np.abs(indices - kernels.shape[axis] // 2).max()))
        statistics = np.stack([compute_psf_statistics(kernel) for kernel in kernels])
        core = crop_kernels(kernels, widths)
        return cls(tuple(map(min, widths, compute_support(kernels))), core, statistics)

    @property
    def halo(self) -> list[int]:
        return [align_length(width + EXTRA_HALO) for width in self.widths]


def choose_domain(grid: tuple[int, ...], widths: tuple[int, ...]) -> tuple[int, ...]:
    """Return a fast FFT shape that holds `grid` and limited margins for a kernel of `widths`."""
    from scipy.fft import next_fast_len

    def pad_length(length: int, width: int) -> int:
        padding = min(width, max(length // 2, MIN_PADDING_LIMIT)) - 1
        return int(next_fast_len(length + padding, real=True)) if padding else length

    return tuple(map(pad_length, grid, widths))
