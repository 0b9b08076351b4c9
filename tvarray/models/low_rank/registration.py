"""Alignment of the frames of a series by whole pixels, which keeps their noise white."""

from typing import NamedTuple, Self

import numpy as np

from tvarray.arrays import take_indices
from tvarray.backend import Array, convert_like, get_namespace, move_axis, to_host

#: The largest shift in pixels, and the side of the central region on which shifts are measured.
MAX_SHIFT, REGION_SIDE = 4, 128
#: The decrease in squared error, in units of sigma², for which a frame is shifted.
MIN_ERROR_DECREASE = 8
#: The first template is blurred by the motion, so the shifts are measured again.
PASS_COUNT = 2
#: If more frames reach the largest shift, the motion is not jitter, and no frame is shifted.
MAX_LIMIT_FRACTION = 0.2


class Registration(NamedTuple):
    """`shifts`, (2, frames), is the displacement of the scene along rows and columns."""

    shifts: np.ndarray

    @classmethod
    def from_series(cls, series: Array) -> Self:
        """Match each frame to the mean of the aligned frames."""
        registration = cls(np.zeros((2, series.shape[-1]), int))
        if min(series.shape[2:4]) < 8 * MAX_SHIFT:
            return registration
        spans = [
            slice(max(0, n - REGION_SIDE) // 2, min(n, (n + REGION_SIDE) // 2))
            for n in series.shape[2:4]
        ]
        xp, plane = get_namespace(series), series.shape[1] // 2
        region = series[:, plane : plane + 1, *spans, :]
        region = region - xp.mean(region, axis=(2, 3), keepdims=True)
        for _ in range(PASS_COUNT):
            template = registration.crop_margin(xp.mean(registration.align_frames(region), axis=4))
            registration = cls(_match_template(region, template))
            if not registration.margin:
                break
        is_at_limit = np.abs(registration.shifts).max(axis=0) == MAX_SHIFT
        if is_at_limit.mean() > MAX_LIMIT_FRACTION:
            return cls(0 * registration.shifts)
        return registration

    @property
    def margin(self) -> int:
        return int(np.abs(self.shifts).max())

    def align_frames(self, series: Array) -> Array:
        """Return the aligned series, larger by `margin`. The temporal mean fills each gap."""
        if not self.margin:
            return series
        xp, aligned, masks = get_namespace(series), series, []
        for axis, shifts in enumerate(self.shifts, start=2):
            length = series.shape[axis]
            indices = np.arange(-self.margin, length + self.margin) + shifts[:, None]
            masks.append((indices >= 0) & (indices < length))
            aligned = _gather_per_frame(aligned, indices.clip(0, length - 1), axis)
        rows, columns = (convert_like(mask.T, series, xp.bool) for mask in masks)
        is_valid = rows[:, None, :] & columns
        counts = (1.0 * masks[0].T @ masks[1])[..., None]
        total = xp.sum(xp.where(is_valid, aligned, 0.0), axis=4, keepdims=True)
        mean = total / convert_like(np.maximum(counts, 1), series)
        return xp.where(is_valid | convert_like(counts == 0, series, xp.bool), aligned, mean)

    def restore_frames(self, aligned: Array) -> Array:
        """Invert `align_frames`."""
        for axis, shifts in enumerate(self.shifts if self.margin else [], start=2):
            indices = np.arange(self.margin, aligned.shape[axis] - self.margin) - shifts[:, None]
            aligned = _gather_per_frame(aligned, indices, axis)
        return aligned

    def crop_margin(self, aligned: Array) -> Array:
        return aligned[
            :, :, *[slice(self.margin, n - self.margin) for n in aligned.shape[2:4]], ...
        ]


def _match_template(series: Array, template: Array) -> np.ndarray:
    """Return the shifts that minimise the squared error between `template` and each frame."""
    xp, (_, _, row_count, column_count, frame_count) = get_namespace(series), series.shape
    offsets = np.arange(-MAX_SHIFT, MAX_SHIFT + 1)
    for axis, length in ((3, column_count), (2, row_count)):
        indices = np.arange(MAX_SHIFT, length - MAX_SHIFT) - offsets[:, None]
        template = take_indices(template, indices.ravel(), axis)
    shape = (
        -1,
        len(offsets),
        row_count - 2 * MAX_SHIFT,
        len(offsets),
        column_count - 2 * MAX_SHIFT,
    )
    shifted = xp.permute_dims(xp.reshape(template, shape), (1, 3, 0, 2, 4))
    shifted = xp.reshape(shifted, (len(offsets) ** 2, -1))
    interior = series[:, :, MAX_SHIFT:-MAX_SHIFT, MAX_SHIFT:-MAX_SHIFT, :]
    products = shifted @ xp.reshape(interior, (-1, frame_count))
    errors = np.array(to_host(xp.vecdot(shifted, shifted)[:, None] - 2 * products))
    errors[len(errors) // 2] -= MIN_ERROR_DECREASE
    return np.array(np.divmod(errors.argmin(axis=0), len(offsets))) - MAX_SHIFT


def _gather_per_frame(series: Array, indices: np.ndarray, axis: int) -> Array:
    """Take `indices`, (frames, count), along `axis`."""
    xp, frame_count = get_namespace(series), series.shape[-1]
    moved = move_axis(series, axis, -2)
    flat = (indices.T * frame_count + np.arange(frame_count)).ravel()
    gathered = take_indices(xp.reshape(moved, (*moved.shape[:-2], -1)), flat, 3)
    return move_axis(xp.reshape(gathered, (*moved.shape[:-2], -1, frame_count)), -2, axis)
