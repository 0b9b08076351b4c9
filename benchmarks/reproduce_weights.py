"""Reproduce the two experiments of Bredies and Chenchene, on photographs and on cartoons."""

import resource
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw

import tvarray as tva
from common import (
    data_argument,
    device_option,
    format_duration,
    print_header,
    print_row,
    read_images,
)

SIGMA, PATCH_SIDE = 0.05, 16
PAPER_CONSTANTS = np.logspace(-4, -1, 8)


def generate_cartoon(rng, side=256):
    """Return flat shapes with dark outlines on a light background, antialiased by 2× reduction."""
    image = Image.new("L", (2 * side, 2 * side), int(rng.integers(170, 256)))
    draw = ImageDraw.Draw(image)
    for size in np.sort(rng.uniform(0.05, 0.7, rng.integers(8, 30)))[::-1] * side:
        centre = rng.uniform(0, 2 * side, 2)
        style = {"fill": int(rng.integers(40, 256)), "outline": 0, "width": int(rng.integers(0, 6))}
        if rng.random() < 0.5:
            radii = size * rng.uniform(0.4, 1, 2)
            draw.ellipse([*(centre - radii), *(centre + radii)], **style)
        else:
            corners = centre + size * rng.uniform(-1, 1, (rng.integers(3, 6), 2))
            draw.polygon(corners.ravel().tolist(), **style)
    return np.asarray(image.reduce(2))


def split_patches(image):
    """Return the patches of `image`, with shape (rows, columns, PATCH_SIDE, PATCH_SIDE)."""
    row_count, column_count = np.array(image.shape) // PATCH_SIDE
    cropped = image[: row_count * PATCH_SIDE, : column_count * PATCH_SIDE]
    return cropped.reshape(row_count, PATCH_SIDE, column_count, PATCH_SIDE).swapaxes(1, 2)


def join_patches(patches):
    return np.hstack(np.hstack(patches))


def train_models(name, images, options):
    print_header(name.capitalize(), "Iterations", "Time", "Objective", "Maximum objective change")
    models = {}
    for kind in ("constant", "quadratic"):
        start = time.perf_counter()
        models[kind] = tva.train_weights(images, kind=kind, sigma=SIGMA, calibrate=False, **options)
        duration = format_duration(time.perf_counter() - start)
        objectives = models[kind].history["objective"]
        max_change = np.diff(objectives).max()
        print_row(kind, len(objectives) - 1, duration, f"{objectives[-1]:.5f}", f"{max_change:.1e}")
    return models


def score_models(models, images, rng):
    patches = [split_patches(image).reshape(-1, PATCH_SIDE, PATCH_SIDE) for image in images]
    clean = np.concatenate(patches)
    clean = clean[rng.permutation(len(clean))[:20_000]]
    noisy = rng.normal(clean, SIGMA).astype(np.float32)

    def compute_error(weight):
        return ((tva.denoise_tv(noisy, weight, axes=(1, 2)) - clean) ** 2).sum(axis=(1, 2)).mean()

    weights = {
        f"Learned, {kind}": model.predict(noisy, SIGMA, axes=(1, 2))
        for kind, model in models.items()
    }
    for constant in sorted(PAPER_CONSTANTS, key=compute_error)[:3]:
        weights[f"Constant {constant:.4f}"] = constant
    best_constant = min(np.geomspace(0.02, 0.1, 12), key=compute_error)
    weights[f"Best constant, {best_constant:.4f}"] = best_constant
    weights["`local-tv`"] = tva.load_model("local-tv").predict(noisy, SIGMA, axes=(1, 2))
    print_header("Weight", "Squared error per test patch")
    for name, weight in weights.items():
        print_row(name, f"{compute_error(weight):.4f}")


def save_example(path, model, image, rng):
    noisy = rng.normal(split_patches(image), SIGMA).astype(np.float32)
    weight = model.predict(noisy, SIGMA, axes=(2, 3))
    arrays = {
        "noisy": noisy,
        "weight": weight,
        "denoised": tva.denoise_tv(noisy, weight, axes=(2, 3)),
    }
    np.savez(path, **{name: join_patches(patches) for name, patches in arrays.items()})


@click.command()
@data_argument
@click.argument("output_directory", metavar="OUTPUT", type=Path)
@click.option("--patches", "patch_count", default=101_440)
@device_option
def main(data_directory, output_directory, patch_count, device):
    """Train on DATA/bsd400 and test on DATA/bsd68, then repeat on generated cartoons.

    OUTPUT receives the results on one image of each kind, for scripts/draw_paper_figures.py.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    options = {"patches": patch_count, "backend": "cupy" if device == "cuda" else None}

    def run_experiment(name, training_images, test_images):
        models = train_models(name, [image / np.float32(255) for image in training_images], options)
        test_images = [image / np.float32(255) for image in test_images]
        rng, path = np.random.default_rng(0), output_directory / f"weights-{name}.npz"
        score_models(models, test_images, rng)
        save_example(path, models["quadratic"], test_images[0], rng)

    training_images = [image.data for image in read_images(data_directory / "bsd400")]
    test_images = [image.data for image in read_images(data_directory / "bsd68")]
    run_experiment("photographs", training_images, test_images)
    cartoons = [generate_cartoon(np.random.default_rng([0, index])) for index in range(480)]
    run_experiment("cartoons", cartoons[:400], cartoons[400:])
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    main()
