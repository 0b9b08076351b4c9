"""``tvarray evaluate``."""

from functools import partial
from pathlib import Path

import click
import numpy as np

import tvarray as tva
from tvarray.cli import options
from tvarray.cli.console import escape_unprintable, show_progress
from tvarray.cli.training_support import read_noisy_image
from tvarray.inputs import validate_number
from tvarray.io.dispatch import list_images
from tvarray.training.evaluation import add_gaussian_noise, compute_psnr


@click.command()
@click.argument("model")
@click.argument("directory", metavar="CLEAN_DIR", type=options.DIRECTORY)
@click.option("--sigma", type=float, help="Standard deviation of the added noise, or of --noisy.")
@click.option(
    "--noisy",
    "noisy_directory",
    type=options.DIRECTORY,
    help="Paired noisy images, with matching names.",
)
@click.option("--blind", is_flag=True, help="Estimate the noise instead of passing --sigma.")
@click.option("--each", is_flag=True, help="Also print the PSNR of each image.")
@options.axes
@options.seed
@options.device
def evaluate(
    model: str,
    directory: Path,
    sigma: float | None,
    noisy_directory: Path | None,
    blind: bool,
    each: bool,
    axes: str | None,
    seed: int,
    backend: str | None,
) -> None:
    """Print the mean PSNR of MODEL on the images of CLEAN_DIR.

    The inputs are those of --noisy, or else have Gaussian noise added, which is not clipped. The
    result is clipped to the range of the file's dtype. If MODEL is "auto", the default model of
    denoise is used.
    """
    if sigma is None and noisy_directory is None:
        raise click.UsageError("Pass --noisy for paired images, or --sigma to add noise.")
    sigma = None if sigma is None else validate_number(sigma, "--sigma", positive=True)
    loaded_model = None if model == "auto" else tva.load_model(model)
    paths = list_images(directory)
    known_sigma = None if blind else sigma
    denoise = partial(tva.denoise, sigma=known_sigma, model=loaded_model, backend=backend)
    scores = []
    with show_progress("evaluating", "image") as progress:
        for index, path in enumerate(paths):
            image = options.read_finite_image(path, axes)
            if noisy_directory:
                noisy = read_noisy_image(noisy_directory, path, image, axes).data
            elif sigma:
                noisy = add_gaussian_noise(image, sigma, seed, index)
            result = denoise(noisy, **image.roles)
            scores.append((compute_psnr(image, noisy, clip=False), compute_psnr(image, result)))
            progress(tva.Progress(index + 1, len(paths)))
    lines = list(zip((path.name for path in paths), scores, strict=True)) if each else []
    lines.append((f"Mean PSNR of {len(paths)} images", np.mean(scores, axis=0)))
    for label, (noisy_psnr, psnr) in lines:
        click.echo(escape_unprintable(f"{label}: {psnr:.2f} dB (noisy {noisy_psnr:.2f} dB)"))
