"""Montages of titled image panels.

These use Pillow, because panels are copied pixel for pixel and Matplotlib is slow to import.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tvarray.models.base import Model
from tvarray.storage.atomic import open_atomic

#: In pixels. `MIN_COLUMN_WIDTH` leaves space for a title.
MAX_PANEL_SIDE, MIN_COLUMN_WIDTH, COLUMN_GAP, TEXT_HEIGHT = 1024, 170, 6, 22


def render_model_panels(model: Model) -> dict[str, np.ndarray]:
    """Return panels of a model's filters, or of the weights that it predicts for a test pattern."""
    parameters = model.render_parameters()
    return {title: map_to_uint8(values, 0, 1) for title, values in parameters.items()}


def map_to_uint8(values: np.ndarray, black: float, white: float, gamma: float = 1) -> np.ndarray:
    white = max(white, np.nextafter(black, np.inf))
    normalised = np.interp(np.nan_to_num(values, nan=black), (black, white), (0, 1))
    return np.asarray((255 * normalised**gamma).round(), np.uint8)


def save_panels(path: Path, *rows: Mapping[str, np.ndarray], caption: str = "") -> None:
    """Write a PNG. Each of the `rows` maps titles to grey or RGB uint8 panels."""
    grid = [{title: Image.fromarray(panel) for title, panel in row.items()} for row in rows]
    panels = [panel for row in grid for panel in row.values()]
    max_width = 2 * MAX_PANEL_SIDE if len(panels) == 1 else MAX_PANEL_SIDE
    for panel in panels:
        panel.thumbnail((max_width, MAX_PANEL_SIDE))
    column_width = max(MIN_COLUMN_WIDTH, *(panel.width for panel in panels)) + COLUMN_GAP
    heights = [TEXT_HEIGHT + max(panel.height for panel in row.values()) for row in grid]
    width = column_width * max(map(len, rows)) - COLUMN_GAP
    montage = Image.new("RGB", (width, sum(heights) + TEXT_HEIGHT * bool(caption)), "white")
    draw_text = partial(ImageDraw.Draw(montage).text, fill="black", font_size=13)
    top = 0
    for row, height in zip(grid, heights, strict=True):
        for column, (title, panel) in enumerate(row.items()):
            montage.paste(panel, (column * column_width, top + TEXT_HEIGHT))
            draw_text((column * column_width + 2, top + 4), title)
        top += height
    draw_text((2, top + 4), caption)
    with open_atomic(path) as stream:
        montage.save(stream, "PNG")
