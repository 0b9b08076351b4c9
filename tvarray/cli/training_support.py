"""Dataset and checkpoint handling for the ``train`` and ``adapt`` commands."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import tvarray as tva
from tvarray.cli import options
from tvarray.cli.console import print_status, show_progress
from tvarray.io.dispatch import is_image_path
from tvarray.io.input_protection import ProtectedInputs
from tvarray.io.picture import Picture
from tvarray.training.comparison import crop_centre, measure_gain, select_evenly

#: The parameters of ``train`` and ``adapt`` that name images or their directories.
IMAGE_PARAMETERS = ("source", "repeats", "clean", "noisy", "directories")


def validate_model_path(path: Path, overwrite: bool) -> None:
    """Raise if the running command's model or its checkpoint would replace an input."""
    parameters = click.get_current_context().params
    start = next(iter(options.list_model_files(parameters.get("start"))), None)
    inputs = ProtectedInputs()
    inputs.add_paths([start] if start else [], owner=start)
    for sources in filter(None, map(parameters.get, IMAGE_PARAMETERS)):
        inputs.add_paths(_list_image_files(sources))
    if is_image_path(path):
        raise ValueError(f"{path} has an image extension. Use .npz for a model.")
    inputs.validate_output(path, source=start)
    inputs.validate_output(_get_checkpoint_path(path))
    options.validate_output_path(path, overwrite)


def _list_image_files(sources: Path | tuple[Path, ...]) -> Iterator[Path]:
    for source in sources if isinstance(sources, tuple) else [sources]:
        is_directory = source.is_dir() and not is_image_path(source)
        yield from filter(is_image_path, source.iterdir()) if is_directory else [source]


def _get_checkpoint_path(model_path: Path) -> Path:
    return model_path.with_name(f"{model_path.name}.checkpoint")


@contextmanager
def use_checkpoint(model_path: Path) -> Iterator[dict[str, Any]]:
    """Yield a trainer's `checkpoint` and `progress` arguments. Delete the checkpoint on success."""
    checkpoint = _get_checkpoint_path(model_path)
    if checkpoint.exists():
        print_status(f"Resuming from {checkpoint}")
    with show_progress("training") as progress:
        yield {"checkpoint": checkpoint, "progress": progress}
    checkpoint.unlink()


def require_same_pixel_format(images: dict[Path, Picture]) -> Picture:
    """Return the first image, or raise if another differs in colour or bit depth."""
    (first_path, first), *others = images.items()
    for path, image in others:
        if (image.colour, image.value_range) != (first.colour, first.value_range):
            raise ValueError(
                f"All images must match in colour and bit depth, but {first_path.name} is {first} "
                f"and {path.name} is {image}. Convert them, or train on them separately."
            )
    return first


def read_noisy_image(directory: Path, path: Path, image: Picture, axes: str | None) -> Picture:
    """Return the image in `directory` that is paired with the clean `image` at `path`."""
    noisy = options.read_finite_image(directory / path.name, axes)
    if noisy.data.shape != image.data.shape:
        raise ValueError(
            f"{directory / path.name} is {noisy}, but its clean image is {image}. "
            "Their shapes must match."
        )
    return noisy


def print_comparison(model: tva.Model, dataset: dict[str, Any], backend: str | None) -> None:
    """Print the gain of `model` over the default. `dataset` has its trainer's data arguments."""
    indices = model.info.get("held_out") or select_evenly(range(len(dataset["clean"])))
    clean = [crop_centre(dataset["clean"][index]).astype(np.float32) for index in indices]
    if dataset["noisy"]:
        sigma, noisy = None, [crop_centre(dataset["noisy"][index]) for index in indices]
    else:
        sigma, rng = float(np.mean(dataset["sigma"])), np.random.default_rng(0)
        noisy = [image + sigma * rng.standard_normal(image.shape, np.float32) for image in clean]
    geometry = {"channel_axis": dataset["channel_axis"], "spacing": dataset.get("spacing")}
    axes = range(clean[0].ndim - (dataset["channel_axis"] is not None))
    denoise = partial(tva.denoise, sigma=sigma, axes=axes, backend=backend, **geometry)
    gain = measure_gain((partial(denoise, model=model), denoise), noisy, clean)
    kind = "held-out" if "held_out" in model.info else "training"
    print_status(f"Gain over the default on {kind} images ({len(clean)}): {gain:+.2f} dB")


def split_into_items(images: Iterable[Picture], rank: int | None) -> list[np.ndarray]:
    """Return arrays with `rank` grid axes (None: all spatial axes), and colour last."""
    items = []
    for image in images:
        spatial_axes = sorted(image.spatial_axes)[: 2 if rank else None]
        item_axes = "".join(a for a in image.axes if a in spatial_axes) + "S" * image.colour
        if rank == 3:
            item_axes = next((a for a in "ZT" if a in image.axes), "") + item_axes
        data = Picture(image.data_with_nan, image.axes).reorder_axes(item_axes).values
        items += list(data.reshape(-1, *data.shape[-len(item_axes) :]))
    return items
