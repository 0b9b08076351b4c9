"""Quality of `denoise` on real instruments and on coloured noise, and the cost of estimation."""

import csv
from functools import partial

import click
import numpy as np
from scipy import fft

import tvarray as tva
from common import (
    compute_mean_psnr,
    compute_psnr,
    data_argument,
    format_duration,
    format_shape,
    measure_seconds,
    print_hardware,
    print_header,
    print_row,
    read_images,
)

FMD_DATASETS = ("confocal", "two-photon", "widefield")
DATASETS = (*FMD_DATASETS, "dim-widefield", "ct", "oct", "mri", "phone", "camera")
BASELINE_COLUMNS = ("tuned_blur", "tuned_tv", "tuned_network")


def compute_gaussian_response(width, frequency):
    return np.exp(-2 * (np.pi * width * frequency) ** 2)


#: Amplitude spectra, as functions of the vertical, horizontal and radial frequency.
SPECTRA = {
    "Gaussian, width 0.7": lambda fy, fx, f: compute_gaussian_response(0.7, f),
    "Gaussian, width 1.5": lambda fy, fx, f: compute_gaussian_response(1.5, f),
    "Gaussian, width 2 along rows": lambda fy, fx, f: compute_gaussian_response(2, fx),
    "Back-projection": lambda fy, fx, f: np.sqrt(f) * np.cos(np.pi * f) ** 2,
    "White, with row offsets": lambda fy, fx, f: np.where(fx == 0, 9.0, 1.0),
    "Pink": lambda fy, fx, f: np.maximum(f, 0.01) ** -0.5,
    "Half-band": lambda fy, fx, f: 1.0 * (np.maximum(abs(fy), abs(fx)) <= 0.25),
}


def list_noisy_paths(data_directory, dataset):
    return sorted((data_directory / "instruments" / dataset).glob("*_noisy.*"))


def read_pair(noisy_path):
    reference_path = noisy_path.with_name(noisy_path.name.replace("_noisy", "_ref"))
    return tva.read(noisy_path).data, tva.read(reference_path).data


def fit_reference(reference, noisy):
    """Return `reference` with the gain and offset that best match `noisy`."""
    coefficients = np.polyfit(reference.ravel().astype(float), noisy.ravel().astype(float), 1)
    return np.polyval(coefficients, reference)


def score_pair(noisy_path, denoise):
    """Return the gain in dB against the fitted reference, and the PSNR against the raw one."""
    noisy, reference = read_pair(noisy_path)
    result = denoise(noisy, channel_axis=-1 if noisy.ndim == 3 else None)
    fitted = fit_reference(reference, noisy)
    gain = 10 * np.log10(np.mean((noisy - fitted) ** 2) / np.mean((result - fitted) ** 2))
    return gain, compute_psnr(result, reference)


def benchmark_real_data(data_directory, denoise, stride):
    with (data_directory / "instruments" / "tuned.csv").open() as stream:
        baseline_gains = {
            (row["set"], row["file"]): max(float(row[column]) for column in BASELINE_COLUMNS)
            for row in csv.DictReader(stream)
        }
    print_header("Gain, dB", "`denoise`", "Best tuned baseline", "Difference", "Minimum gain")
    differences, fmd_psnrs = [], []
    for dataset in DATASETS:
        paths = list_noisy_paths(data_directory, dataset)[::stride]
        gains, psnrs = np.transpose([score_pair(path, denoise) for path in paths])
        baseline_gain = np.mean([baseline_gains[dataset, path.name] for path in paths])
        differences.append(gains.mean() - baseline_gain)
        if dataset in FMD_DATASETS:
            fmd_psnrs.extend(psnrs)
        print_row(dataset, gains.mean(), baseline_gain, differences[-1], gains.min())
    print_row("Mean", "", "", np.mean(differences), "")
    print(f"\nFMD, {len(fmd_psnrs)} pairs: {np.mean(fmd_psnrs):.2f} dB")


def benchmark_coloured_noise(data_directory, denoise, stride):
    """Add noise with sigma 15 to a 256×256 crop of every 17th image."""
    import bm3d

    vars(np)["trapz"] = np.trapezoid  # bm3d calls numpy.trapz, which NumPy 2.4 removed.

    images = read_images(data_directory / "bsd68")[:: 17 * stride]
    crops = [image.data[32:288, 32:288].astype(float) for image in images]
    fy, fx = np.meshgrid(*[fft.fftfreq(256)] * 2, indexing="ij")
    print_header("PSNR, dB", "`denoise`", "BM3D, given the spectrum")
    mean_psnrs = []
    for name, spectrum in SPECTRA.items():
        amplitude = spectrum(fy, fx, np.hypot(fy, fx))
        amplitude *= 15 / np.sqrt(np.mean(amplitude**2))
        power = (amplitude**2 + 1e-6) * amplitude.size  # bm3d's normalisation.
        rng, psnrs = np.random.default_rng(0), []
        for clean in crops:
            noisy = clean + fft.ifft2(fft.fft2(rng.normal(size=clean.shape)) * amplitude).real
            result = denoise(noisy.astype(np.float32))
            peer_result = 255 * bm3d.bm3d(noisy / 255, power / 255**2)
            psnrs.append([compute_psnr(result, clean), compute_psnr(peer_result, clean)])
        mean_psnrs.append(np.mean(psnrs, axis=0))
        print_row(name, *mean_psnrs[-1])
    print_row("Mean", *np.mean(mean_psnrs, axis=0))


def benchmark_blind_denoising(data_directory, denoise, stride):
    images, sigmas = read_images(data_directory / "bsd68")[::stride], (5, 15, 25, 50)
    print_header("BSD68 PSNR, dB", *(f"σ = {sigma}" for sigma in sigmas))
    print_row("Given σ", *(compute_mean_psnr(images, s, partial(denoise, sigma=s)) for s in sigmas))
    print_row("Estimated σ", *(compute_mean_psnr(images, s, denoise) for s in sigmas))


def benchmark_estimation_cost(data_directory, denoise, stride):
    print_header("Input", "`estimate_noise`", "`denoise`, given σ", "Ratio")
    for shape, axis_options in [
        ((512, 512), {}),
        ((256, 256), {}),
        ((256, 256, 3), {"channel_axis": -1}),
        ((256, 32, 32), {"axes": (1, 2)}),
        ((32, 128, 128), {"time_axis": 0}),
    ]:
        image = np.random.default_rng(0).normal(100, 10, shape).astype(np.float32)
        estimate_time = measure_seconds(partial(tva.estimate_noise, image, **axis_options))
        denoise_time = measure_seconds(partial(denoise, image, sigma=10, **axis_options), budget=2)
        print_row(
            format_shape(shape) + "".join(f" `{k}={v}`" for k, v in axis_options.items()),
            format_duration(estimate_time),
            format_duration(denoise_time),
            estimate_time / denoise_time,
        )


SECTIONS = {
    "real": benchmark_real_data,
    "coloured": benchmark_coloured_noise,
    "blind": benchmark_blind_denoising,
    "cost": benchmark_estimation_cost,
}


@click.command()
@data_argument
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--model", help="The model to use instead of the default.")
@click.option("--every", "stride", default=1, metavar="N", help="Use only every Nth image.")
def main(data_directory, sections, model, stride):
    """DATA contains the directories instruments and bsd68. By default, all sections run."""
    print_hardware()
    for section in sections or SECTIONS:
        SECTIONS[section](data_directory, partial(tva.denoise, model=model), stride)


if __name__ == "__main__":
    main()
