"""Reproduce Table I of Kamilov, Mansour and Liu."""

from functools import partial
from pathlib import Path

import click
import numpy as np

import tvarray as tva
from common import (
    compute_mean_psnr,
    compute_psnr,
    data_argument,
    device_option,
    iter_noisy_images,
    print_header,
    print_row,
    read_images,
)

#: For each sigma, the paper's PSNR of its network, TV, K-SVD and BM3D.
PAPER_PSNRS = {
    15: (30.77, 29.91, 30.89, 31.08),
    30: (27.53, 26.69, 27.44, 27.76),
    45: (25.80, 24.99, 25.61, 25.98),
}


def select_tv_weight(images, sigma):
    def score_weight(weight):
        return compute_mean_psnr(images, sigma, partial(tva.denoise_tv, weight=weight))

    return max(sigma * np.arange(0.5, 1.1, 0.05), key=score_weight)


@click.command()
@data_argument
@click.argument("output_directory", metavar="OUTPUT", type=Path)
@click.option("--steps", default=3000)
@device_option
def main(data_directory, output_directory, steps, device):
    """Train on DATA/bsd400 and test on DATA/bsd68.

    OUTPUT receives the models and the results on one image, for scripts/draw_paper_figures.py.
    """
    training_images = read_images(data_directory / "bsd400")
    test_images = read_images(data_directory / "bsd68")
    options = {"kind": "tied", "steps": steps, "backend": "cupy" if device == "cuda" else None}
    output_directory.mkdir(parents=True, exist_ok=True)
    print_header(
        "σ", "Tied network", "Tied network, paper", "TV", "TV, paper", "K-SVD, paper", "BM3D, paper"
    )
    for sigma, (paper_network_psnr, *paper_psnrs) in PAPER_PSNRS.items():
        model = tva.train_filters([image.data for image in training_images], sigma=sigma, **options)
        apply_network = partial(model.apply, sigma=sigma)
        apply_tv = partial(tva.denoise_tv, weight=select_tv_weight(training_images[::4], sigma))
        network_psnr = compute_mean_psnr(test_images, sigma, apply_network)
        tv_psnr = compute_mean_psnr(test_images, sigma, apply_tv)
        print_row(sigma, network_psnr, paper_network_psnr, tv_psnr, *paper_psnrs)

        noisy = next(iter_noisy_images(test_images, sigma))
        images = [noisy, apply_tv(noisy), apply_network(noisy)]
        psnrs = [compute_psnr(image, test_images[0].data) for image in images]
        np.savez(
            output_directory / f"denoised-{sigma}.npz",
            names=["noisy", "TV", "tied network"],
            images=images,
            psnrs=psnrs,
        )
        model.save(output_directory / f"filters-{sigma}.npz")


if __name__ == "__main__":
    main()
