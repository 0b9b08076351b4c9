"""The figure that compares a deconvolved image with its input, in xy and xz sections."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tvarray.io.picture import Picture
from tvarray.plotting.comparison import PANEL_SIDE, extract_plane, select_window
from tvarray.plotting.figures import map_to_uint8, save_panels

MAX_CHANNEL_COUNT = 4
#: The displayed plane is the one with the most contrast among this many.
CANDIDATE_PLANE_COUNT = 9
#: The PSF is displayed logarithmically, down to this fraction of its peak.
PSF_FLOOR = 1e-5


def save_deconvolution_figure(
    path: Path, image: Picture, result: Any, psf: np.ndarray, caption: str
) -> None:
    """Write a PNG with a row for each section of each channel. `psf` has the axes of `image`."""
    channel_count = image.shape[image.axes.index("C")] if "C" in image.axes else 1
    rows = []
    for channel in range(min(channel_count, MAX_CHANNEL_COUNT)):
        label = f", C = {channel}" if channel_count > 1 else ""
        psf_channel = channel % psf.shape[image.axes.index("C")] if channel_count > 1 else 0
        for axes, indices in _choose_sections(image, result, channel).items():
            position = "".join(f", {axis} = {index}" for axis, index in indices.items())
            blurred, restored = [
                _read_plane(image, a, indices | {"C": channel}, axes) for a in (image.data, result)
            ]
            kernel = _read_plane(image, psf, {"C": psf_channel}, axes)
            panels = _render_row(
                f"{axes[::-1].lower()}{position}{label}", blurred, restored, kernel
            )
            rows.append({title: _resize_panel(p, image, axes) for title, p in panels.items()})
    save_panels(path, *rows, caption=caption)


def _read_plane(image: Picture, data: Any, indices: dict[str, int], axes: str = "YX") -> np.ndarray:
    """Like `extract_plane`, for `data` that may be a lazy array, which takes only slices."""
    key = []
    for axis, length in zip(image.axes, data.shape, strict=True):
        start = indices.get(axis, length // 2)
        is_displayed = axis in axes or (axis == "S" and image.colour)
        key.append(slice(0, length) if is_displayed else slice(start, start + 1))
    return extract_plane(image, np.asarray(data[tuple(key)]), {}, axes)


def _choose_sections(image: Picture, result: Any, channel: int) -> dict[str, dict[str, int]]:
    """Return the fixed index of each section, by its displayed axes."""
    if len(image.spatial_axes) < 3:
        return {"".join(sorted(image.spatial_axes, reverse=True)): {}}
    depth = image.shape[image.axes.index("Z")]
    candidates = np.linspace(0, depth - 1, CANDIDATE_PLANE_COUNT + 2)[1:-1].round().astype(int)
    planes = {int(z): _read_plane(image, result, {"C": channel, "Z": z}) for z in candidates}
    planes = {z: np.nan_to_num(plane) for z, plane in planes.items()}
    z = max(planes, key=lambda index: planes[index].std())
    contrast = planes[z].reshape(len(planes[z]), -1).std(axis=1)
    margin = len(contrast) // 8  # Rows at the border are the least constrained by the data.
    y = margin + int(contrast[margin : len(contrast) - margin].argmax())
    return {"YX": {"Z": z}, "ZX": {"Y": y}}


def _render_row(
    label: str, blurred: np.ndarray, result: np.ndarray, kernel: np.ndarray
) -> dict[str, np.ndarray]:
    """Each panel has its own window, because deconvolution raises the peaks."""
    panels = {}
    windows = [select_window(plane, 0) for plane in (blurred, result)]
    gamma = float(windows[0][2])
    for name, plane, (black, white, _) in zip(
        (f"input {label}", "result"), (blurred, result), windows, strict=True
    ):
        title = f"{name}: {black:.5g} to {white:.5g}" + f", gamma {gamma:g}" * (gamma != 1)
        panels[title] = map_to_uint8(plane, black, white, gamma)
    kernel = np.atleast_3d(kernel).mean(axis=2)
    decades = np.log10(np.maximum(kernel / max(kernel.max(), 1e-300), PSF_FLOOR))
    # Centre the PSF in a panel of the image's size, so that both have the same scale.
    padded = np.pad(decades, [(n, n) for n in result.shape[:2]], constant_values=-np.inf)
    starts = [n + k // 2 - n // 2 for n, k in zip(result.shape, kernel.shape, strict=False)]
    box = tuple(slice(start, start + n) for start, n in zip(starts, result.shape, strict=False))
    panels[f"PSF, logarithmic from {PSF_FLOOR:g}"] = map_to_uint8(
        padded[box], np.log10(PSF_FLOOR), 0
    )
    return panels


def _resize_panel(panel: np.ndarray, image: Picture, axes: str) -> np.ndarray:
    """Enlarge `panel` to about `PANEL_SIDE`, with the aspect ratio of the voxels."""
    steps = dict(zip(image.spatial_axes, image.spacing, strict=True))
    aspect_ratio = steps[axes[0]] / steps[axes[-1]]
    width = panel.shape[1] * max(1, round(PANEL_SIDE / panel.shape[1]))
    height = np.clip(round(len(panel) * aspect_ratio * width / panel.shape[1]), 1, 4 * width)
    return np.asarray(Image.fromarray(panel).resize((width, int(height)), Image.Resampling.NEAREST))
