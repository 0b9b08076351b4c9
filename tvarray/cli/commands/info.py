"""``tvarray info``."""

import math
from collections.abc import Iterator
from pathlib import Path

import click

import tvarray as tva
from tvarray.cli import options
from tvarray.cli.console import escape_unprintable
from tvarray.cli.memory_budget import MemoryBudget
from tvarray.cli.noise_description import describe_noise
from tvarray.io import history
from tvarray.io.dispatch import is_image_path, open_image
from tvarray.io.input_protection import ProtectedInputs
from tvarray.io.validation import SeriesSelector
from tvarray.models.pretrained.loading import PRETRAINED_NAMES

#: The memory per pixel value for estimating noise on a fully loaded image.
ESTIMATION_BYTES_PER_VALUE = 16


@click.command()
@click.argument("subject", metavar="[MODEL_OR_IMAGE]", required=False)
@click.option(
    "--picture",
    "figure_path",
    type=options.PATH,
    metavar="PNG",
    help="Draw a model's filters or weights, or an image's noise spectrum, curve and map.",
)
@options.axes
@options.series
@options.overwrite
def info(
    subject: str | None,
    figure_path: Path | None,
    axes: str | None,
    series: SeriesSelector,
    overwrite: bool,
) -> None:
    """Describe a model or an image. Without one, list the backends and pretrained models."""
    is_image = subject not in (None, *PRETRAINED_NAMES) and _is_image(Path(subject or ""))
    if figure_path and subject is None:
        raise click.UsageError("--picture requires MODEL_OR_IMAGE.")
    if figure_path:
        inputs = ProtectedInputs(options.list_model_files(subject))
        if is_image:
            inputs.add_image(open_image(Path(subject or ""), series))
        options.validate_figure_path("--picture", figure_path, overwrite, inputs)
    if subject is None:
        lines = _describe_installation()
    elif is_image:
        lines = _describe_image(Path(subject), axes, series, figure_path)
    else:
        lines = _describe_model(tva.load_model(subject), figure_path)
    for line in lines:
        click.echo(escape_unprintable(line))


def _is_image(path: Path) -> bool:
    return is_image_path(path) or path.is_dir()  # A directory may be a DICOM series.


def _describe_installation() -> Iterator[str]:
    for status in tva.backends().values():
        yield f"backend {status.name}: {status.reason or 'ready'}"
    yield f"models: {', '.join(PRETRAINED_NAMES)}"


def _describe_image(
    path: Path, axes: str | None, series: SeriesSelector, figure_path: Path | None
) -> Iterator[str]:
    image = open_image(path, series).with_overrides(axes, None)
    yield str(image)
    # A larger file stays lazy, and the estimator reads only a sample of it.
    if MemoryBudget().can_fit(ESTIMATION_BYTES_PER_VALUE * math.prod(image.shape)):
        image = image.load_values(path)
    noise = tva.estimate_noise(image.data_with_nan, **image.roles)
    yield describe_noise(noise)
    if figure_path:
        from tvarray.plotting.noise_figure import save_noise_figure

        save_noise_figure(figure_path, image.with_nan(), noise)
    factor, unit = (1e6, " µm") if image.metric else (1, "")
    for axis, step in image.voxel.items():
        yield f"step in {axis}: {step * factor:.4g}{unit}"
    if image.nodata:
        yield f"nodata: {', '.join(map(str, image.nodata))}"
    if image.history:
        yield f"history: {history.encode_record(image.history)}"


def _describe_model(model: tva.Model, figure_path: Path | None) -> Iterator[str]:
    if figure_path:
        from tvarray.plotting.figures import render_model_panels, save_panels

        save_panels(figure_path, render_model_panels(model))
    yield f"kind: {model.kind}"
    yield f"parameters: {sum(array.size for array in model.arrays.values()):,}"
    for name, value in model.info.items():
        yield f"{name}: {value}"
