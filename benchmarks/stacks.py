"""Quality and time on volumes and time series, and the preservation of faint spots."""

import time
from functools import partial

import click
import numpy as np
import tifffile
from scipy import ndimage

import tvarray as tva
from common import data_argument, print_hardware, print_header, print_row, read_images

SIGMA = 25
SPOT_WIDTH = 1.4


def read_normalised_stack(path):
    """Read a stack, and map its 0.1 and 99.9 percentiles to 0 and 255."""
    stack = tifffile.imread(path).astype(np.float32)
    low, high = np.percentile(stack, [0.1, 99.9])
    return np.float32(255 * (stack - low) / (high - low))


def add_noise(clean, sigma=SIGMA):
    return np.float32(np.random.default_rng(0).normal(clean, sigma))


def compute_error_psnr(error):
    return float(10 * np.log10(255**2 / np.mean(error**2)))


def benchmark_real_stacks(title, directory, include_bm4d, **axis_options):
    methods = {
        "`denoise`": partial(tva.denoise, **axis_options),
        "`filters-stack`, given σ": partial(tva.denoise, sigma=SIGMA, model="filters-stack"),
        "Plane by plane": partial(tva.denoise, axes=(1, 2)),
    }
    if include_bm4d:
        from bm4d import bm4d

        methods["BM4D, given σ"] = lambda noisy: bm4d(noisy, SIGMA)
    stacks = [read_normalised_stack(path) for path in sorted(directory.iterdir())]
    voxel_count = sum(stack.size for stack in stacks)
    print_header(title, "PSNR, dB", "Flicker", "µs per voxel")
    for name, method in methods.items():
        method(add_noise(stacks[0][:12, :24, :24]))  # Compile the kernels.
        start = time.perf_counter()
        errors = [method(add_noise(clean)) - clean for clean in stacks]
        seconds = time.perf_counter() - start
        psnr = np.mean([compute_error_psnr(error) for error in errors])
        flicker = np.mean([np.sqrt(np.mean(np.diff(error, axis=0) ** 2)) for error in errors])
        print_row(name, psnr, float(flicker), 1e6 * seconds / voxel_count)


def benchmark_large_volume(path):
    tiled = np.tile(read_normalised_stack(path), (1, 6, 6))[:, :512, :512]
    noisy = add_noise(np.resize(tiled, (100, 512, 512)))
    start = time.perf_counter()
    tva.denoise(noisy)
    seconds = time.perf_counter() - start
    print_header("`denoise`", "Seconds", "µs per voxel")
    print_row("100×512×512", seconds, 1e6 * seconds / noisy.size)


def generate_spots(side, pitch=32):
    """Return a grid of Gaussian spots of height 1, and a mask of radius 5 around each."""
    centres = np.zeros((side, side))
    centres[pitch // 2 :: pitch, pitch // 2 :: pitch] = 1
    image = ndimage.gaussian_filter(centres, SPOT_WIDTH)
    return image / image.max(), ndimage.distance_transform_edt(1 - centres) <= 5


def benchmark_faint_spots(background=30):
    """Measure the preserved flux at two signal-to-noise ratios of the matched filter."""
    spots, apertures = generate_spots(512)
    print_header("Signal-to-noise ratio", "Flux preserved")
    for snr in (5, 10):
        signal = spots * snr / (SPOT_WIDTH * np.sqrt(np.pi / background))
        counts = np.random.default_rng(0).poisson(background + signal).astype(np.float32)
        flux = (tva.denoise(counts) - background)[apertures].sum()
        print_row(snr, f"{flux / signal[apertures].sum():.0%}")


def benchmark_frame_leakage(photos):
    spots, _ = generate_spots(192)
    print_header("Measurement", "Result")

    series = np.zeros((12, *spots.shape))
    series[5] = 10 * spots
    heights = tva.denoise(add_noise(series, 1), time_axis=0)[:, spots > 0.99].mean(axis=1) / 10
    print_row("Single-frame flash of height 10σ: height preserved", f"{heights[5]:.0%}")
    print_row("Maximum leakage into the previous or next frame", f"{max(heights[[4, 6]]):.1%}")

    series = np.stack([np.roll(5 * spots, 6 * frame, axis=1) for frame in range(12)])
    error = tva.denoise(add_noise(series, 1), time_axis=0) - series
    trail = error[1:][series[:-1] > 4.95].mean() / 5
    print_row("Spot of height 5σ moving 6 pixels per frame: trail", f"{trail:.1%}")

    planes = np.stack([np.float32(photo.data[:192, :192]) for photo in photos[:16]])
    joint_psnr = compute_error_psnr(tva.denoise(add_noise(planes)) - planes)
    independent_psnr = compute_error_psnr(tva.denoise(add_noise(planes), axes=(1, 2)) - planes)
    difference = f"{joint_psnr - independent_psnr:+.2f} dB"
    print_row("Unrelated planes: joint minus independent denoising", difference)


@click.command()
@data_argument
@click.option("--bm4d", "include_bm4d", is_flag=True, help="Also run BM4D, which takes minutes.")
def main(data_directory, include_bm4d):
    """DATA contains the directories stacks/test-volumes, stacks/test-films and bsd68."""
    print_hardware()
    directory = data_directory / "stacks"
    benchmark_real_stacks("Volumes", directory / "test-volumes", include_bm4d)
    benchmark_real_stacks("Time series", directory / "test-films", include_bm4d, time_axis=0)
    benchmark_large_volume(directory / "test-volumes/mri_t1.tif")
    benchmark_frame_leakage(read_images(data_directory / "bsd68"))
    benchmark_faint_spots()


if __name__ == "__main__":
    main()
