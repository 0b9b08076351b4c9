"""Quality and time on real instruments, compared with BM3D and Noise2Void (CAREamics)."""

import tempfile
import time

import click
import numpy as np

import tvarray as tva
from common import data_argument, format_duration, print_hardware, print_header, print_row
from instruments import DATASETS, fit_reference, list_noisy_paths, read_pair, score_pair

#: Noise2Void assumes grey images with independent noise in each pixel.
NOISE2VOID_DATASETS = ("confocal", "two-photon", "dim-widefield")


def create_bm3d_denoiser(noisy_path):
    """Return BM3D with the true sigma, computed from the reference."""
    import bm3d

    noisy, reference = read_pair(noisy_path)
    sigma = np.std(noisy - fit_reference(reference, noisy))
    return lambda image, channel_axis: (bm3d.bm3d_rgb if channel_axis else bm3d.bm3d)(image, sigma)


def train_noise2void(paths, seconds, work_directory):
    """Train the default network of CAREamics on the noisy images, and return it as a denoiser."""
    from careamics import CAREamist
    from careamics.config import create_advanced_n2v_config

    limits = {"max_time": {"seconds": seconds}}
    options = {"num_epochs": 1000, "num_steps": 50, "num_workers": 0, "trainer_params": limits}
    config = create_advanced_n2v_config("n2v", "array", "YX", (64, 64), 8, **options)
    model = CAREamist(config, work_dir=work_directory, enable_progress_bar=False)
    model.train(train_data=[np.float32(tva.read(path).data) for path in paths])
    return lambda image, channel_axis: np.squeeze(model.predict(np.float32(image))[0][0])


def format_score(paths, denoisers):
    """Return the mean gain and time, with one denoiser per path, as a table cell."""
    gains, times = [], []
    for path, denoise in zip(paths, denoisers, strict=True):
        start = time.perf_counter()
        gains.append(score_pair(path, denoise)[0])
        times.append(time.perf_counter() - start)
    return f"{np.mean(gains):.2f} ({format_duration(np.mean(times))})"


@click.command()
@data_argument
@click.option("--images", "image_count", default=2, help="The number of images to score per set.")
@click.option("--seconds", default=60, help="Noise2Void's training time per set; 0 skips it.")
def main(data_directory, image_count, seconds):
    """DATA contains the directory instruments."""
    rows = []  # Printed last, because CAREamics logs to standard output.
    for dataset in DATASETS:
        all_paths = list_noisy_paths(data_directory, dataset)
        paths = all_paths[:: len(all_paths) // image_count][:image_count]
        score_pair(paths[0], tva.denoise)  # Compile the kernels.
        tvarray_cell = format_score(paths, [tva.denoise] * len(paths))
        bm3d_cell = format_score(paths, map(create_bm3d_denoiser, paths))
        noise2void_cell = ""
        if seconds and dataset in NOISE2VOID_DATASETS:
            with tempfile.TemporaryDirectory() as work_directory:
                noise2void = train_noise2void(all_paths, seconds, work_directory)
                noise2void_cell = format_score(paths, [noise2void] * len(paths))
        rows.append((dataset, tvarray_cell, bm3d_cell, noise2void_cell))
    print_hardware()
    print_header("Gain, dB (time per image)", "`denoise`", "BM3D, given σ", "Noise2Void")
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
