"""Validation of the trainers' images and sigma."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tvarray.backend import Array, to_host
from tvarray.inputs import as_array, require_finite, validate_number
from tvarray.inputs.layout import AxisSpec, Layout, find_colour_axis


def to_image_list(images: Any, name: str) -> list[Array]:
    is_array = hasattr(images, "shape")
    if isinstance(images, str) or not (is_array or isinstance(images, Iterable)):
        raise TypeError(f"{name} must be a sequence of images, got {type(images).__name__}.")
    if is_array and len(images.shape) < 3:
        raise ValueError(
            f"{name} must be a sequence of images, got one array of shape {tuple(images.shape)}. "
            f"Pass [{name}] to train on a single image."
        )
    arrays = [images[i, ...] for i in range(images.shape[0])] if is_array else list(images)
    if not arrays:
        raise ValueError(f"{name} must contain at least one image, got none.")
    return arrays


def validate_image(image: Array, name: str, channel_axis: int | None) -> np.ndarray:
    """Return `image` on the host as (channels, *grid), in float32."""
    image = to_host(as_array(image, name))
    layout = Layout.from_array(image, AxisSpec(channel_axis), assume_volume=True)
    if layout.is_complex or layout.is_empty:
        raise ValueError(f"{name} must be real and not empty, got {image.dtype} {image.shape}.")
    if channel_axis is None and find_colour_axis(image.shape) == -1:
        raise ValueError(f"{name} has shape {image.shape}, as for colour. Pass channel_axis=-1.")
    require_finite(image, name)
    image = image[None] if channel_axis is None else np.moveaxis(image, channel_axis, 0)
    return np.ascontiguousarray(image, np.float32)


def validate_noisy_images(
    noisy: Any, name: str, clean: list[np.ndarray], channel_axis: int | None
) -> list[np.ndarray | None]:
    """Return the noisy image, or None, for each of the validated `clean` images."""
    images = [None] * len(clean) if noisy is None else to_image_list(noisy, name)
    if len(images) != len(clean):
        raise ValueError(f"{name} must contain {len(clean)} images, like clean, got {len(images)}.")
    for index, target in enumerate(clean):
        if images[index] is None:
            continue
        image = images[index] = validate_image(images[index], f"{name}[{index}]", channel_axis)
        if image.shape != target.shape:
            raise ValueError(
                f"{name}[{index}] must have the size {target.shape[1:]} and the {len(target)} "
                f"channels of its clean image, got {image.shape[1:]} and {len(image)}."
            )
    return images


def measure_sigma(clean: np.ndarray, noisy: Any, index: int) -> float:
    sigma = float(np.std(noisy - clean, dtype=float))
    if sigma == 0:
        raise ValueError(f"noisy[{index}] has no noise: it equals clean[{index}]. Remove the pair.")
    return sigma


def validate_sigma_ranges(sigma: Any, image_count: int) -> np.ndarray:
    """Return the minimum and maximum sigma of each image, as (images, 2)."""
    rows = list(sigma) if np.ndim(sigma) == 2 else [sigma]
    if len(rows) not in (1, image_count):
        raise ValueError(f"sigma must have 1 range or {image_count} ranges, got {len(rows)}.")
    return np.broadcast_to(list(map(_validate_sigma_range, rows)), (image_count, 2))


def _validate_sigma_range(sigma: Any) -> list[float]:
    values = [sigma, sigma] if np.ndim(sigma) == 0 else list(sigma)
    bounds = [validate_number(value, "sigma", positive=True) for value in values]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError(f"sigma must be a number, or a range (lowest, highest), got {sigma!r}.")
    return bounds
