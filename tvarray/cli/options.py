"""Options that several commands share, and their validation."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from tvarray.api.noise import estimate_noise
from tvarray.backend.registry import get_backend_status, get_device_backends
from tvarray.inputs import require_finite
from tvarray.io.dispatch import read_image
from tvarray.io.input_protection import ProtectedInputs
from tvarray.io.picture import Picture
from tvarray.models.base import Model
from tvarray.models.pretrained.loading import PRETRAINED_NAMES, load_model
from tvarray.noise.model import Noise
from tvarray.storage.atomic import make_exists_error, require_writable

DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
#: Does not check existence, because an input path may name a dataset inside a file.
PATH = click.Path(path_type=Path)


def _resolve_backend(_context: Any, _parameter: Any, device: str) -> str | None:
    """Return the name of the backend for `device`, or None for the library's default."""
    backends = get_device_backends()
    if device == "auto":
        accelerators = (name for kind, name in backends.items() if kind != "cpu")
        return next((name for name in accelerators if get_backend_status(name).available), None)
    if device == "cpu":
        return None
    name = backends.get(device, device)
    status = get_backend_status(name)
    if not status.available:
        raise ValueError(f"--device {device} is unavailable. {status.reason}")
    return name


def make_float_parser(separator: str) -> Callable[[str], tuple[float, ...]]:
    def parse_floats(text: str) -> tuple[float, ...]:
        return tuple(map(float, text.split(separator)))

    return parse_floats


def combine_options(*decorators: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return lambda command: reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


prior = combine_options(
    click.option(
        "--sigma",
        type=click.FloatRange(0),
        help="Standard deviation of the noise. [default: estimated]",
    ),
    click.option("--model", help=f"A model file, or one of {', '.join(PRETRAINED_NAMES)}."),
    click.option(
        "--weight",
        type=click.FloatRange(0),
        help="Use plain TV with this weight, in the units of the pixel values.",
    ),
)
device = click.option(
    "--device",
    "backend",
    metavar="DEVICE",
    default="auto",
    callback=_resolve_backend,
    help="cpu, cuda or the name of a backend. auto selects a GPU if one is available.",
)
axes = click.option(
    "--axes",
    type=str.upper,
    metavar="LETTERS",
    help="Override the file's axes: Z, Y, X for space, S for colour, T for time, "
    "and C or Q for independent images.",
)
spacing = click.option(
    "--spacing",
    type=make_float_parser(","),
    metavar="STEPS",
    help="Override the file's step along each spatial axis, as in 2,0.5,0.5.",
)
series = click.option(
    "--series",
    type=lambda text: int(text) if text.isdecimal() else text,
    metavar="NUMBER_OR_NAME",
    help="The image to read from a multi-series file.",
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace existing files.")
seed = click.option("--seed", type=click.IntRange(0), default=0, help="Random seed.")


def load_prior_model(sigma: float | None, model: str | None, weight: float | None) -> Model | None:
    """Validate the `prior` options, and load `model` if it is given."""
    if weight is not None and (sigma is not None or model is not None):
        raise click.UsageError("--weight cannot be combined with --sigma or --model.")
    return None if model is None else load_model(model)


def resolve_noise(
    data: Any, sigma: float | None, weight: float | None, **axis_options: Any
) -> Noise | None:
    """Return the given or estimated noise, or None for plain TV, which needs none."""
    if weight is not None:
        return None
    return estimate_noise(data, **axis_options) if sigma is None else Noise(sigma)


def read_finite_image(path: Path, axes: str | None) -> Picture:
    image = read_image(path).with_overrides(axes, None)
    require_finite(image.data_with_nan, str(path))
    return image


def list_model_files(*models: str | Path | None) -> list[Path]:
    """Return the paths among `models`, each of which may also be a pretrained name or None."""
    return [Path(model) for model in models if model and model not in PRETRAINED_NAMES]


def validate_output_path(path: Path, overwrite: bool) -> None:
    require_writable(path)
    if path.exists() and not overwrite:
        raise make_exists_error(path)


def validate_figure_path(option: str, path: Path, overwrite: bool, inputs: ProtectedInputs) -> None:
    if path.suffix.lower() != ".png" or inputs.find_replaced_input(path):
        raise ValueError(f"{option} must name a .png other than the input and output, got {path}.")
    validate_output_path(path, overwrite)
