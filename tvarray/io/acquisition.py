"""Acquisition metadata of a microscope file, independent of its format."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Acquisition:
    """The display colours of the channels, and the time stamps of the planes.

    Parameters
    ----------
    colours : tuple
        For each channel, its 8-bit red, green and blue, or None.
    start : datetime or None
        The start of the acquisition.
    time_axes : str
        The axis letters of `seconds`.
    seconds : numpy.ndarray
        The time stamps since `start`, with NaN where unknown. They are constant along other axes.
    """

    colours: tuple[tuple[int, ...] | None, ...] = ()
    start: datetime | None = None
    time_axes: str = ""
    seconds: np.ndarray = field(default_factory=lambda: np.array(np.nan))

    def rename_axes(self, letters: dict[str, str]) -> Self:
        """Return a copy for an image whose axes are renamed from the keys of `letters`."""
        renamed = replace(self, time_axes="".join(letters.get(a, a) for a in self.time_axes))
        return renamed if letters.get("C", "C") == "C" else replace(renamed, colours=())

    def broadcast_seconds(self, axes: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """Return a time stamp for each index of `shape`, or None if unknown or inconsistent."""
        sizes = dict(zip(self.time_axes, self.seconds.shape, strict=True))
        is_consistent = len(sizes) == len(self.time_axes) and all(
            axes.count(axis) == 1 and shape[axes.index(axis)] == n for axis, n in sizes.items()
        )
        if not is_consistent or np.isnan(self.seconds).all():
            return None
        seconds = self.seconds.transpose([self.time_axes.index(a) for a in axes if a in sizes])
        return np.broadcast_to(seconds.reshape([sizes.get(axis, 1) for axis in axes]), shape)
