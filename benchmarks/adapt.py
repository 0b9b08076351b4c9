"""The gain of `adapt` on real instruments and on line-scan noise, and the accuracy of `assess`."""

import time
from functools import partial

import click
import numpy as np
from scipy import ndimage

import tvarray as tva
from common import (
    compute_psnr,
    data_argument,
    format_duration,
    print_hardware,
    print_header,
    print_row,
    read_images,
)
from instruments import DATASETS, list_noisy_paths, score_pair
from tvarray import simulate


def compute_mean_gain(paths, model):
    return np.mean([score_pair(path, partial(tva.denoise, model=model))[0] for path in paths])


def benchmark_real_data(data_directory, datasets, options):
    """Adapt one model to each data set, from its noisy images only."""
    print_header("Gain, dB", "Adapted", "Difference from default", "Training time")
    for dataset in datasets:
        paths = list_noisy_paths(data_directory, dataset)
        images = [tva.read(path).data for path in paths]
        start = time.perf_counter()
        model = tva.adapt(images, channel_axis=-1 if images[0].ndim == 3 else None, **options)
        seconds = time.perf_counter() - start
        gain = compute_mean_gain(paths, model)
        print_row(dataset, gain, gain - compute_mean_gain(paths, None), format_duration(seconds))


def add_line_scan_noise(rng, clean):
    """Add photon noise, correlated along each row by a slow amplifier, and an offset per row."""
    counts = rng.poisson(clean / 12) * 12.0
    impulse_response = [0] * 7 + list(0.6 ** np.arange(8))
    noise = ndimage.convolve1d(counts - clean, impulse_response, axis=1)
    offsets = rng.normal(0, 8, (len(clean), 1)) * rng.lognormal(0, 0.6, (len(clean), 1))
    return np.float32(clean + 0.5 * noise + offsets)


def benchmark_repeats(options):
    """Train on 16 generated scenes, and score on 8 others."""
    rng = np.random.default_rng(0)
    kinds = ["cells", "filaments"] * 12
    scenes = [200 * simulate.generate_scene(rng, (256, 256), kind=kind)[0] for kind in kinds]
    noisy = [add_line_scan_noise(rng, scene) for scene in scenes]
    repeats = [add_line_scan_noise(rng, scene) for scene in scenes]
    supervised = {"start": "filters-large", "steps": 1000, "batch": 4, "crop": (60, 116)} | options
    models = {
        "Default": None,
        "Adapted, with repeats": tva.adapt(noisy[:16], repeats=repeats[:16], **options),
        "Trained on clean images": tva.train_filters(scenes[:16], noisy[:16], **supervised),
    }
    print_header("Line-scan noise", "PSNR, dB")
    for name, model in models.items():
        results = [tva.denoise(image, model=model) for image in noisy[16:]]
        print_row(name, np.mean(list(map(compute_psnr, results, scenes[16:]))))


def benchmark_assessment(data_directory):
    """Assess six recordings per simulated instrument. The ground truth is the mean of 40 more."""
    photos = [image.data for image in read_images(data_directory / "colour-test")[:16]]
    methods = {
        "`denoise`": tva.denoise,
        "`denoise_tv`": tva.denoise_tv,
        "Gaussian blur, width 5": lambda image: ndimage.gaussian_filter(image, 5),
        "Identity": lambda image: image,
    }
    scores = {name: [] for name in methods}
    for seed, kind in enumerate([*simulate.INSTRUMENTS] * 6):
        rng = np.random.default_rng([7, seed])
        scene = simulate.generate_scene(rng, (192, 192), photos=photos)
        instrument = simulate.sample_instrument(rng, scene.shape, kind)
        image, repeat, *references = (instrument.record_image(scene, rng)[0] for _ in range(42))
        truth = np.mean(references, axis=0)
        truth_variance = np.var(references, axis=0, ddof=1).mean() / len(references)
        for name, method in methods.items():
            result = method(image)
            true_error = np.sqrt(np.mean((result - truth) ** 2) - truth_variance)
            single, paired = tva.assess(image, result), tva.assess(image, result, repeat=repeat)
            errors = np.maximum([single.error, paired.error], 1e-9)
            deviations = abs(20 * np.log10(errors / true_error))
            scores[name].append([*deviations, single.over_smoothed, single.under_smoothed])
    print_header(
        "Method",
        "Median deviation, dB",
        "Within 1 dB",
        "Within 1 dB, with `repeat`",
        "Flagged over-smoothed",
        "Flagged under-smoothed",
    )
    for name, rows in scores.items():
        single_deviations, paired_deviations, over_smoothed, under_smoothed = np.transpose(rows)
        flags = single_deviations < 1, paired_deviations < 1, over_smoothed, under_smoothed
        print_row(name, np.median(single_deviations), *(f"{flag.mean():.0%}" for flag in flags))


@click.command()
@data_argument
@click.argument("sections", nargs=-1, type=click.Choice(["real", "repeats", "assess"]))
@click.option("--steps", type=int, help="The number of training steps, instead of the default.")
@click.option(
    "--only", "datasets", multiple=True, type=click.Choice(DATASETS), help="A real data set to use."
)
def main(data_directory, sections, steps, datasets):
    """DATA contains the directories instruments and colour-test. By default, all sections run."""
    options = {"steps": steps} if steps else {}
    benchmarks = {
        "real": partial(benchmark_real_data, data_directory, datasets or DATASETS, options),
        "repeats": partial(benchmark_repeats, options),
        "assess": partial(benchmark_assessment, data_directory),
    }
    print_hardware()
    for section in sections or benchmarks:
        benchmarks[section]()


if __name__ == "__main__":
    main()
