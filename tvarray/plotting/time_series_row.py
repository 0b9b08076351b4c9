"""The row of the comparison figure that shows a time series' temporal mean and traces."""

import numpy as np
from PIL import Image, ImageDraw

from tvarray.arrays.cells import build_averaging_matrix, multiply_axes
from tvarray.pipeline.temporal_checks import REGION_SIDE
from tvarray.plotting.figures import map_to_uint8

#: The limit of the mean residual's display range, in standard errors.
MAX_DISPLAYED_Z_SCORE = 4
#: The number of traces, and the most frames of each that are drawn.
TRACE_COUNT, MAX_TRACE_LENGTH = 3, 200
INPUT_COLOUR, RESULT_COLOUR, RESIDUAL_COLOUR = "#aaaaaa", "#d62728", "#1f77b4"


def render_time_series_row(
    noisy: np.ndarray, result: np.ndarray, window: tuple[float, ...], panel_side: int
) -> dict[str, np.ndarray]:
    """Return titled panels for series of shape (frames, rows, columns). NaN is missing."""
    noisy, result = (np.ma.masked_invalid(x) for x in (noisy, result))
    residual, limit = noisy - result, MAX_DISPLAYED_Z_SCORE
    z_score = residual.mean(axis=0) * np.sqrt(residual.count(axis=0)) / residual.std(axis=0)
    panels = {
        f"input, mean of {len(noisy)} frames": map_to_uint8(_average_frames(noisy), *window),
        "result, mean": map_to_uint8(_average_frames(result), *window),
        f"removed, mean, ±{limit} standard errors": map_to_uint8(z_score.filled(0), -limit, limit),
    }
    factor = max(1, round(panel_side / max(noisy.shape[1:])))
    panels = {title: panel.repeat(factor, 0).repeat(factor, 1) for title, panel in panels.items()}
    regions = {axis: build_averaging_matrix(noisy.shape[axis], REGION_SIDE) for axis in (1, 2)}
    centred = ((x - noisy.mean(axis=0)).filled(0) for x in (noisy, result))
    traces = [multiply_axes(x, regions).reshape(len(x), -1) for x in centred]
    title = f"{REGION_SIDE}x{REGION_SIDE} traces: grey input, red result, blue removed"
    return panels | {title: _draw_traces(traces[0], traces[1], panel_side)}


def _average_frames(series: np.ma.MaskedArray) -> np.ndarray:
    return np.asarray(series.mean(axis=0).filled(np.nan))


def _draw_traces(noisy: np.ndarray, result: np.ndarray, side: int) -> np.ndarray:
    """Draw regions of decreasing activity, each around its peak. Inputs are (frames, regions)."""
    canvas = Image.new("RGB", (side, side), "white")
    order, length = np.argsort(-result.std(axis=0)), min(len(noisy), MAX_TRACE_LENGTH)
    ranks = np.geomspace(1, max(1, len(order) // 4), TRACE_COUNT).astype(int) - 1
    for row, region in enumerate(order[ranks]):
        start = np.clip(noisy[:, region].argmax() - length // 2, 0, len(noisy) - length)
        raw, denoised = (x[start : start + length, region] for x in (noisy, result))
        removed = raw - denoised
        lines = np.array([raw, denoised, removed - removed.max() + raw.min()])
        heights = np.interp(lines, (lines.min(), lines.max()), (0.95, 0.05))
        colours = INPUT_COLOUR, RESULT_COLOUR, RESIDUAL_COLOUR
        for line, colour in zip((row + heights) * side / TRACE_COUNT, colours, strict=True):
            points = np.column_stack([np.linspace(0, side - 1, length), line])
            ImageDraw.Draw(canvas).line(points.ravel().tolist(), colour)
    return np.asarray(canvas)
