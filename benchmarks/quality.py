"""PSNR of the pretrained models and of tuned TV on the test sets."""

from functools import partial

import click
import numpy as np
import tifffile

import tvarray as tva
from common import (
    compute_mean_psnr,
    compute_psnr,
    data_argument,
    format_duration,
    iter_noisy_images,
    measure_seconds,
    print_header,
    print_row,
    read_images,
)

SIGMAS = (15, 25, 50)


def score_tv_weights(images, sigma):
    """Return the PSNR of TV, with shape (images, weights)."""
    weights = sigma * np.geomspace(0.25, 1.5, 14)
    return np.array(
        [
            [compute_psnr(tva.denoise_tv(noisy, weight), image.data) for weight in weights]
            for image, noisy in zip(images, iter_noisy_images(images, sigma), strict=True)
        ]
    )


def score_known_sigma(images, sigma, **options):
    return compute_mean_psnr(images, sigma, partial(tva.denoise, sigma=sigma, **options))


def compute_sigma_error(images, sigma):
    """Return the median relative error of the estimated sigma."""
    estimates = [tva.estimate_noise(noisy).sigma for noisy in iter_noisy_images(images, sigma)]
    return np.median(abs(np.array(estimates) / sigma - 1))


def benchmark_grey(images):
    sigmas = (2, *SIGMAS, 100)
    print_header("BSD68 PSNR, dB", *(f"σ = {s}" for s in sigmas))
    tv_psnrs = [score_tv_weights(images, s) for s in sigmas]
    print_row("TV, best single weight", *(psnrs.mean(axis=0).max() for psnrs in tv_psnrs))
    print_row("TV, best weight per image", *(psnrs.max(axis=1).mean() for psnrs in tv_psnrs))
    score_blind = partial(compute_mean_psnr, images)
    print_row("`denoise_tv(image)`", *(score_blind(s, tva.denoise_tv) for s in sigmas))
    for model in ("local-tv", "filters-small", "filters-fast", "filters-large"):
        print_row(f"`{model}`", *(score_known_sigma(images, s, model=model) for s in sigmas))
    print_row("`denoise(image)`", *(score_blind(s, tva.denoise) for s in sigmas))
    errors = (f"{compute_sigma_error(images, s):.1%}" for s in sigmas)
    print_row("Median error of `estimate_noise`", *errors)


def benchmark_colour(images):
    print_header("CBSD68 PSNR, dB", *(f"σ = {s}" for s in SIGMAS))
    options = {"model": "filters-colour", "channel_axis": -1}
    print_row("`filters-colour`", *(score_known_sigma(images, s, **options) for s in SIGMAS))


def benchmark_microscopy(directory):
    paths = sorted(directory.glob("*noisy*"))
    images = [tifffile.imread(path) for path in paths]
    references = [tifffile.imread(p.with_name(p.name.replace("noisy", "ref"))) for p in paths]
    methods = {
        "Input": np.float32,
        "`denoise_tv(image)`": tva.denoise_tv,
        "`denoise(image)`": tva.denoise,
    }
    print_header("Confocal frames", "PSNR, dB", "Maximum change of the mean")
    for name, method in methods.items():
        results = list(map(method, images))
        psnr = np.mean(list(map(compute_psnr, results, references)))
        pairs = zip(results, images, strict=True)
        mean_change = max(abs(result.mean() / image.mean() - 1) for result, image in pairs)
        print_row(name, psnr, f"{mean_change:.2%}")


def benchmark_volumes(directory):
    """Add noise whose sigma is 10% of each volume's range."""
    print_header(
        "Volume PSNR, dB", "TV, best weight", "`local-tv`", "Plane by plane", "`denoise(image)`"
    )
    for image in read_images(directory):
        values = image.data.astype(float)
        clean = np.float32(255 * (values - values.min()) / np.ptp(values))
        noisy = np.random.default_rng(0).normal(clean, 25.5).astype(np.float32)
        weights = np.geomspace(6, 40, 14)
        tv_psnr = max(compute_psnr(tva.denoise_tv(noisy, weight), clean) for weight in weights)
        variants = {"model": "local-tv"}, {"axes": (1, 2)}, {}
        psnrs = (compute_psnr(tva.denoise(noisy, **options), clean) for options in variants)
        print_row(image, tv_psnr, *psnrs)


def benchmark_speed(noisy, sigma):
    model = tva.load_model("local-tv")
    functions = {
        "`estimate_noise`": partial(tva.estimate_noise, noisy),
        "`local-tv`, prediction": partial(model.predict, noisy, sigma),
        "`local-tv`, solve": partial(tva.denoise_tv, noisy, model.predict(noisy, sigma)),
        "`denoise(image)`": partial(tva.denoise, noisy),
    }
    print_header("One BSD68 image", "Time")
    for name, function in functions.items():
        print_row(name, format_duration(measure_seconds(function)))


@click.command()
@data_argument
def main(data_directory):
    """DATA contains the directories bsd68, colour-test, microscopy and volumes."""
    images = read_images(data_directory / "bsd68")
    benchmark_speed(next(iter_noisy_images(images, 25)), 25)
    benchmark_volumes(data_directory / "volumes")
    benchmark_microscopy(data_directory / "microscopy")
    benchmark_grey(images)
    benchmark_colour(read_images(data_directory / "colour-test"))


if __name__ == "__main__":
    main()
