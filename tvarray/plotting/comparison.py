"""The figure that compares a result with its input."""

from pathlib import Path

import numpy as np

from tvarray.io.picture import Picture
from tvarray.pipeline.assessment import LOST_STRUCTURE_THRESHOLD, Assessment
from tvarray.pipeline.temporal_checks import MIN_FRAME_COUNT
from tvarray.plotting.figures import map_to_uint8, save_panels
from tvarray.plotting.time_series_row import render_time_series_row

#: The positions of the displayed planes, as fractions of the depth.
PLANE_POSITIONS = (0.25, 0.5, 0.75)
#: Panels are enlarged to about `PANEL_SIDE` pixels. The zoomed row shows a crop of `CROP_SIDE`.
PANEL_SIDE, CROP_SIDE = 384, 96
#: The frames and the side of the region of a time series whose mean and traces are shown.
MAX_SERIES_LENGTH, MAX_SERIES_SIDE = 600, 128
#: The display gamma maps the median to `TARGET_MEDIAN`, but is at least `MIN_GAMMA`.
TARGET_MEDIAN, MIN_GAMMA = 0.15, 0.5


def save_comparison(
    path: Path, image: Picture, result: np.ndarray, assessment: Assessment | None
) -> None:
    """Write a PNG with a row for each of up to three planes, and a zoom of the middle one.

    A time series has a further row, with its temporal mean and traces.
    """
    other_axes = set(image.axes) - set(sorted(image.spatial_axes)[:2])
    axis = next((letter for letter in "ZT" if letter in other_axes), "")
    depth = image.data.shape[image.axes.index(axis)] if axis else 1
    arrays = [image.data, result, *([assessment.lost] if assessment else [])]
    indices = sorted({int(position * depth) for position in PLANE_POSITIONS})
    views = {}
    for index in indices:
        suffix = f", {axis} = {index}" if depth > 1 else ""
        views[suffix] = [extract_plane(image, array, {axis: index}) for array in arrays]
    middle = list(views.values())[len(views) // 2]
    residual_limit = 3 * np.nanstd(middle[0] - middle[1])
    window = select_window(np.array([planes[1] for planes in views.values()]), residual_limit)
    rows = [_render_row(suffix, planes, window, residual_limit) for suffix, planes in views.items()]
    if min(middle[0].shape[:2]) > 1.5 * CROP_SIDE:
        box = _find_detailed_crop(middle[1])
        suffix = f", zoom at {box[0].start}, {box[1].start}"
        rows.append(_render_row(suffix, [plane[box] for plane in middle], window, residual_limit))
    if image.time_axis is not None and image.data.shape[image.time_axis] >= MIN_FRAME_COUNT:
        noisy, denoised = (_read_series(image, array) for array in (image.data_with_nan, result))
        rows.append(render_time_series_row(noisy, denoised, window, PANEL_SIDE))
    save_panels(path, *rows, caption=str(assessment or ""))


def _read_series(image: Picture, data: np.ndarray) -> np.ndarray:
    """Return the centre of one grey series, (frames, rows, columns), of a possibly lazy array."""
    plane_axes = sorted(image.spatial_axes)[:2]
    sides = {"T": MAX_SERIES_LENGTH} | dict.fromkeys(plane_axes, MAX_SERIES_SIDE)
    key = tuple(
        slice(max(0, n - sides[axis]) // 2, (n + sides[axis]) // 2) if axis in sides else n // 2
        for axis, n in zip(image.axes, data.shape, strict=True)
    )
    axes = [axis for axis in image.axes if axis in sides]
    series = np.transpose(np.asarray(data[key]), [axes.index(a) for a in "TZYX" if a in axes])
    return np.atleast_3d(np.abs(series) if np.iscomplexobj(series) else series).astype(np.float32)


def select_window(result: np.ndarray, residual_limit: float) -> tuple[float, float, float]:
    """Return the black level, white level and gamma. The gamma keeps dim regions visible."""
    black, median, white = np.nanpercentile(result, (0.2, 50, 99.9))
    # Widen the window of a nearly constant result, so that the input's noise is not clipped.
    margin = max(0, residual_limit - (white - black) / 2)
    black, white = black - margin, white + margin
    fraction = np.clip((median - black) / (white - black + 1e-300), 1e-3, TARGET_MEDIAN)
    return black, white, max(MIN_GAMMA, round(np.log(TARGET_MEDIAN) / np.log(fraction), 1))


def _render_row(
    suffix: str, planes: list[np.ndarray], window: tuple[float, ...], limit: float
) -> dict[str, np.ndarray]:
    noisy, result, *lost = planes
    gamma = window[2]
    result_panel = map_to_uint8(result, *window)
    panels = {
        f"input{suffix}": map_to_uint8(noisy, *window),
        "result" if gamma == 1 else f"result, gamma {gamma:g}": result_panel,
        f"removed, from {-limit:.3g} to {limit:.3g}": map_to_uint8(noisy - result, -limit, limit),
    }
    if lost:
        scores = np.atleast_3d(lost[0]).max(axis=2, keepdims=True)
        alpha = np.clip(scores - LOST_STRUCTURE_THRESHOLD + 1, 0, 2) / 2
        grey = np.atleast_3d(result_panel).mean(axis=2, keepdims=True) / 2
        panels["structure lost, in red"] = (grey + alpha * ([255, 40, 40] - grey)).astype(np.uint8)
    factor = max(1, round(PANEL_SIDE / max(noisy.shape[:2])))
    return {title: panel.repeat(factor, 0).repeat(factor, 1) for title, panel in panels.items()}


def _find_detailed_crop(plane: np.ndarray) -> tuple[slice, slice]:
    """Return the candidate crop with the largest sum of absolute vertical differences."""
    starts = [np.linspace(0, n - CROP_SIDE, 8).astype(int) for n in plane.shape[:2]]
    boxes = [np.s_[y : y + CROP_SIDE, x : x + CROP_SIDE] for y in starts[0] for x in starts[1]]
    return max(boxes, key=lambda box: np.nansum(np.abs(np.diff(plane[box], axis=0))))


def extract_plane(
    image: Picture, data: np.ndarray, indices: dict[str, int], plane_axes: str = ""
) -> np.ndarray:
    """Return a grey or RGB plane of `data`. Axes missing from `indices` use their middle index."""
    displayed = sorted(plane_axes or image.spatial_axes)[:2] + ["S"] * image.colour
    lengths = zip(image.axes, data.shape, strict=True)
    key = tuple(slice(None) if a in displayed else indices.get(a, n // 2) for a, n in lengths)
    axes = "".join(axis for axis in image.axes if axis in displayed)
    plane = Picture(np.asarray(data[key]), axes).reorder_axes("ZYXS").values
    plane = np.abs(plane) if np.iscomplexobj(plane) else plane.astype(float)
    if image.colour:
        plane = plane[..., :3] if plane.shape[-1] >= 3 else plane[..., 0]
    return np.asarray(plane if len(image.spatial_axes) > 1 else np.repeat(plane[None], 32, axis=0))
