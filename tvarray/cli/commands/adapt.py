"""``tvarray adapt``."""

from pathlib import Path
from typing import Any

import click
import numpy as np

import tvarray as tva
from tvarray.api.adapt import MIN_GAIN_DB
from tvarray.cli import options
from tvarray.cli.console import print_status
from tvarray.cli.training_support import (
    require_same_pixel_format,
    split_into_items,
    use_checkpoint,
    validate_model_path,
)
from tvarray.io.dispatch import is_image_path, list_images, read_image
from tvarray.io.picture import Picture


@click.command()
@click.argument("source", metavar="INPUT", type=options.PATH)
@click.argument("target", metavar="MODEL", type=options.PATH)
@click.option(
    "--repeats",
    type=options.PATH,
    help="Repeat acquisitions of the same scenes: a file, or a directory with matching names.",
)
@click.option("--still", is_flag=True, help="Each time series shows a static scene.")
@click.option("--start", help="Initial network: a model file or a pretrained name.")
@click.option("--steps", type=click.IntRange(1), help="[default: 500, or 1000 with repeats]")
@options.axes
@options.seed
@options.device
@options.overwrite
def adapt(
    source: Path,
    target: Path,
    repeats: Path | None,
    still: bool,
    axes: str | None,
    overwrite: bool,
    **arguments: Any,
) -> None:
    """Fit a model to the noisy images of INPUT, a file or a directory, and save it as MODEL.

    Progress is saved in MODEL.checkpoint. Repeat the command to resume an interrupted run.
    """
    if repeats and still:
        raise click.UsageError("--repeats cannot be combined with --still.")
    validate_model_path(target, overwrite)
    paths = [source] if is_image_path(source) else list_images(source)
    images = {path: read_image(path).with_overrides(axes, None) for path in paths}
    first = require_same_pixel_format(images)
    is_time_series = all("T" in image.axes for image in images.values())
    if still and not is_time_series:
        raise ValueError("--still requires time series. Label the time axis T in --axes.")
    is_volume = all("Z" in image.axes for image in images.values())
    rank = 3 if is_volume or (is_time_series and not still) else 2
    noisy, references = list(images.values()), []
    if still:
        references = [_take_alternate_frames(series, offset=1) for series in noisy]
        noisy = [_take_alternate_frames(series, offset=0) for series in noisy]
    elif repeats:
        paths = [repeats if is_image_path(repeats) else repeats / path.name for path in paths]
        references = [read_image(path).with_overrides(axes, None) for path in paths]
    arguments["repeats"] = split_into_items(references, rank) if references else None
    arguments["channel_axis"] = -1 if first.colour else None
    arguments["time_axis"] = 0 if rank == 3 and not is_volume else None
    with use_checkpoint(target) as run_arguments:
        model = tva.adapt(split_into_items(noisy, rank), **run_arguments, **arguments)
        model.save(target)
    gain, baseline = model.info["held_out_gain"], arguments["start"] or "the default"
    print_status(f"Saved {target}. Pass it to denoise as --model.")
    method = (
        "against the repeats, whose noise understates it" if references else "estimated by SURE"
    )
    print_status(f"Held-out gain over {baseline}: {gain:+.2f} dB, {method}.")
    if not references and gain <= MIN_GAIN_DB:
        print_status(f"That is no improvement, so {target} has the network of {baseline}.")


def _take_alternate_frames(series: Picture, offset: int) -> Picture:
    """Return one frame of each adjacent pair. Those differ least in motion and bleaching."""
    axis = series.axes.index("T")
    indices = np.arange(0, series.shape[axis] - 1, 2) + offset
    return Picture(np.take(series.data_with_nan, indices, axis), series.axes, colour=series.colour)
