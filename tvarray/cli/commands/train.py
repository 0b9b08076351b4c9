"""``tvarray train``."""

from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import click
import numpy as np

import tvarray as tva
from tvarray.cli import options
from tvarray.cli.console import print_status, show_progress
from tvarray.cli.training_support import (
    print_comparison,
    read_noisy_image,
    require_same_pixel_format,
    split_into_items,
    use_checkpoint,
    validate_model_path,
)
from tvarray.io.dispatch import list_images
from tvarray.models.serialisation import read_archive, write_archive

POSITIVE, NON_NEGATIVE, RANGE = click.IntRange(1), click.IntRange(0), options.make_float_parser(":")


@click.group()
def train() -> None:
    """Train a model on your own images."""


training_options = options.combine_options(
    click.argument("clean", metavar="CLEAN_DIR", type=options.DIRECTORY),
    click.argument("target", metavar="MODEL", type=options.PATH),
    click.option(
        "--noisy", type=options.DIRECTORY, help="Paired noisy images, with matching names."
    ),
    click.option("--sigma", type=RANGE, metavar="S[:S]", help="Added noise sigma, or its range."),
    click.option("--note", help="Text to store in the model, such as the source of the images."),
    options.axes,
    options.seed,
    options.device,
    options.overwrite,
)


@dataclass(frozen=True)
class TrainingOptions:
    """The options that are not passed directly to `train_weights` or `train_filters`."""

    clean: Path
    target: Path
    noisy: Path | None
    sigma: tuple[float, ...] | None
    note: str | None
    axes: str | None
    overwrite: bool

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Remove these options from `arguments`, and validate them."""
        training = cls(**{field.name: arguments.pop(field.name) for field in fields(cls)})
        if training.noisy is None and training.sigma is None:
            raise click.UsageError("Pass --noisy for paired images, or --sigma to add noise.")
        validate_model_path(training.target, training.overwrite)
        return training

    def load_dataset(self, rank: int | None) -> dict[str, Any]:
        """Return a trainer's data arguments. See `split_into_items` for `rank`."""
        images = {p: options.read_finite_image(p, self.axes) for p in list_images(self.clean)}
        first = require_same_pixel_format(images)
        noisy = [
            read_noisy_image(self.noisy, *pair, self.axes) for pair in images.items() if self.noisy
        ]
        return {
            "clean": split_into_items(images.values(), rank),
            "noisy": split_into_items(noisy, rank) or None,
            "sigma": self.sigma[0] if self.sigma and len(self.sigma) == 1 else self.sigma,
            "channel_axis": -1 if first.colour else None,
        } | ({} if rank else {"spacing": first.spacing})

    def save_model(self, model: tva.Model, summary: str) -> None:
        note = {"note": self.note} if self.note else {}
        replace(model, info=model.info | note).save(self.target)
        print_status(f"Saved {self.target}: {summary}")


@train.command()
@training_options
@click.option("--kind", type=click.Choice(["local", "quadratic", "constant"]), default="local")
@click.option("--patch", type=POSITIVE, help="Side length of a patch.")
@click.option("--patches", type=POSITIVE, help="Number of patches to sample.")
@click.option("--steps", type=NON_NEGATIVE, default=1000, help="Refinement steps for --kind local.")
@click.option("--extend", type=tva.load_model, metavar="MODEL", help="A local model to extend.")
@click.option("--calibrate/--no-calibrate", default=True, help="Finish by minimising the MSE.")
def weights(**arguments: Any) -> None:
    """Learn the weight of TV from the images of CLEAN_DIR, and save it as MODEL."""
    training = TrainingOptions.from_arguments(arguments)
    dataset = training.load_dataset(2 if arguments["kind"] == "quadratic" else None)
    with show_progress("training") as progress:
        model = tva.train_weights(**dataset, progress=progress, **arguments)
    step, residual = (model.history[name][-1] for name in ("step", "residual"))
    training.save_model(model, f"residual {residual:.2e} after {step:.0f} iterations")
    print_comparison(model, dataset, arguments["backend"])


@train.command()
@training_options
@click.option("--kind", type=click.Choice(["gated", "untied", "tied"]), help="[default: gated]")
@click.option("--filters", type=POSITIVE, help="Number of filters per layer.")
@click.option("--size", type=POSITIVE, help="Side length of a filter.")
@click.option("--layers", type=POSITIVE)
@click.option("--stride", type=POSITIVE, help="Convolution stride: 1, 2 or 4.")
@click.option("--planes", type=POSITIVE, help="Filter depth: 4 for volumes or time series.")
@click.option("--gates", type=POSITIVE, help="Number of gating channels.")
@click.option("--steps", type=POSITIVE, default=5000)
@click.option("--batch", type=POSITIVE, default=8, help="Number of crops per step.")
@click.option("--crop", type=POSITIVE, help="Side length of a crop.")
@click.option("--rate", type=float, help="Peak learning rate.")
@click.option("--start", help="A model to fine-tune: a file or a pretrained name.")
def filters(**arguments: Any) -> None:
    """Learn filters from the images of CLEAN_DIR, and save them as MODEL.

    Progress is saved in MODEL.checkpoint. Repeat the command to resume an interrupted run.
    """
    training = TrainingOptions.from_arguments(arguments)
    start_planes = (
        tva.load_model(arguments["start"]).info.get("planes") if arguments["start"] else None
    )
    dataset = training.load_dataset(3 if (arguments["planes"] or start_planes or 1) > 1 else 2)
    with use_checkpoint(training.target) as run_arguments:
        model = tva.train_filters(**dataset, **run_arguments, **arguments)
        gain_db = np.nanmax(model.history["validation"])
        training.save_model(model, f"{gain_db:.2f} dB gain on the validation set")
    print_comparison(model, dataset, arguments["backend"])


@train.command()
@click.argument(
    "directories", metavar="PHOTO_DIR...", type=options.DIRECTORY, nargs=-1, required=True
)
@click.argument("target", metavar="FILE", type=options.PATH)
@click.option("--recordings", type=POSITIVE, default=40_000, help="Number of simulated images.")
@click.option("--steps", type=POSITIVE, default=15_000)
@click.option("--start", type=options.PATH, help="An estimator to fine-tune.")
@click.option("--note", help="Text to store in the file, such as the source of the photographs.")
@click.option("--device", default="cpu", help="The PyTorch device, such as cpu or cuda.")
@options.seed
@options.overwrite
def estimator(
    directories: tuple[Path, ...],
    target: Path,
    recordings: int,
    steps: int,
    start: Path | None,
    note: str | None,
    device: str,
    seed: int,
    overwrite: bool,
) -> None:
    """Train the noise estimator on clean photographs with simulated noise.

    This produces the package's noise-estimator.npz. It requires PyTorch, and about 200 kB of memory
    for each simulated image.
    """
    if not find_spec("torch"):
        raise ValueError("Training the estimator requires PyTorch. Install the package 'torch'.")
    from tvarray.training.estimator.dataset import simulate_dataset
    from tvarray.training.estimator.trainer import train_estimator

    validate_model_path(target, overwrite)
    initial_weights = read_archive(start, "noise estimator")[1] if start else None
    images = [
        options.read_finite_image(p, None)
        for directory in directories
        for p in list_images(directory)
    ]
    photos, rng = split_into_items(images, 2), np.random.default_rng(seed)
    with show_progress("simulating", "recording") as progress:
        dataset = simulate_dataset(rng, recordings, photos, progress)
    with show_progress("training") as progress:
        weights = train_estimator(rng, dataset, steps, progress, initial_weights, device)
    info = {"recordings": recordings, "steps": steps, "seed": seed, "note": note}
    float16_weights = {name: weight.astype(np.float16) for name, weight in weights.items()}
    write_archive(target, "noise estimator", {"info": info}, float16_weights)
    print_status(f"Saved {target}")
