"""Long time series and spectral cubes: `denoise` beside the networks alone, DIPY and local PCA."""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import click
import numpy as np
import tifffile

import tvarray as tva
from common import (
    LIBRARY_NAMES,
    data_argument,
    device_option,
    format_shape,
    load_array_library,
    measure_command,
    measure_seconds,
    print_hardware,
    print_header,
    print_row,
)
from stacks import add_noise, compute_error_psnr, read_normalised_stack
from tvarray.arrays.windows import Windows
from tvarray.backend import to_host
from tvarray.simulate.calcium import simulate_calcium

EVENT_SNRS = (3, 4, 6, 10, 20)


def denoise_with_networks(image, **options):
    """Run the default without the low-rank model."""
    with mock.patch("tvarray.models.selection.MIN_SERIES_LENGTH", np.inf):
        return tva.denoise(image, **options)


def denoise_mppca(series, **_):
    """Run DIPY's MP-PCA on a series of volumes, with its default patch of 5×5×5."""
    from dipy.denoise.localpca import mppca

    return np.moveaxis(mppca(np.moveaxis(series, 0, -1), suppress_warning=True), -1, 0)


def denoise_local_pca(series, side=16, **_):
    """Keep the components of each patch that exceed the Marchenko-Pastur edge."""
    result, total = np.zeros(series.shape), np.zeros(series.shape[1:])
    rows, columns = (Windows.from_max_side(n, side, side // 2).spans for n in series.shape[-2:])
    for box in [np.s_[..., slice(*row), slice(*column)] for row in rows for column in columns]:
        matrix = series[box].reshape(len(series), -1)
        mean = matrix.mean(axis=1, keepdims=True)
        left, values, right = np.linalg.svd(matrix - mean, full_matrices=False)
        short, long = sorted(matrix.shape)
        sigma = np.median(values) / np.sqrt(long - short / 3)
        values *= values > sigma * (np.sqrt(short) + np.sqrt(long))
        result[box] += (mean + left * values @ right).reshape(series[box].shape)
        total[box] += 1
    return result / total


def apply_anscombe(method, counts, **options):
    """Run a method for Gaussian noise on photon counts, with an unbiased inverse."""
    root = np.maximum(method(2 * np.sqrt(counts + 3 / 8), **options), np.sqrt(3 / 2))
    return (
        root**2 / 4
        - 1 / 8
        + np.sqrt(3 / 2) * (1 / (4 * root) + 5 / (8 * root**3))
        - 11 / (8 * root**2)
    )


def list_methods(xp):
    def run_on_device(method, image, **options):
        return to_host(method(xp.asarray(image), **options))

    methods = {
        "`denoise`": partial(run_on_device, tva.denoise),
        "The networks alone": partial(run_on_device, denoise_with_networks),
    }
    warm_up = simulate_calcium(100, 16).counts
    for method in methods.values():
        method(warm_up, time_axis=0)
    return methods


def time_method(method, image, **options):
    """Return the result and the CPU seconds of all threads."""
    start = time.process_time()
    return method(image, **options), time.process_time() - start


def benchmark_calcium(xp, _):
    methods = list_methods(xp)
    methods["Local PCA"] = partial(apply_anscombe, denoise_local_pca)
    steady, jittered = simulate_calcium(), simulate_calcium(jitter=1)
    print_header("Calcium", "Gain, dB", "Onset", "Mean error", "With jitter, dB", "CPU seconds")
    for name, method in methods.items():
        result, seconds = time_method(method, steady.counts, time_axis=0)
        scores = steady.score_result(result)
        jitter_gain = jittered.score_result(method(jittered.counts, time_axis=0)).gain
        print_row(name, scores.gain, scores.onset, scores.mean_error, jitter_gain, seconds)


def benchmark_amplitudes(xp, _):
    print_header("Event SNR", "Transient: peak", "A frame early", "One-frame spike", "Rare spike")
    for snr in EVENT_SNRS:
        recordings = [simulate_calcium(event_snr=snr, decay=decay) for decay in (10, 0)]
        recordings.append(simulate_calcium(event_snr=snr, decay=0, event_rate=1 / 600))
        transient, *spikes = (
            x.score_result(to_host(tva.denoise(xp.asarray(x.counts), time_axis=0)))
            for x in recordings
        )
        fractions = transient.peak, transient.early, *(scores.peak for scores in spikes)
        print_row(snr, *(f"{fraction:.0%}" for fraction in fractions))


def benchmark_cubes(xp, directory):
    methods = list_methods(xp)
    cubes = {
        name: read_normalised_stack(directory / f"cubes/{name}.tif") for name in ("hydice", "pavia")
    }
    print_header("PSNR, dB", *cubes, "Pavia without its first 10 bands", "CPU seconds")
    for name, method in (methods | {"Local PCA": denoise_local_pca}).items():
        runs = [time_method(method, add_noise(cube), channel_axis=0) for cube in cubes.values()]
        errors = [result - cube for (result, _), cube in zip(runs, cubes.values(), strict=True)]
        scores = map(compute_error_psnr, (*errors, errors[1][10:]))
        print_row(name, *scores, sum(seconds for _, seconds in runs))


def benchmark_diffusion(xp, directory):
    """The repeat's noise is independent of a result, so its variance can be subtracted."""
    methods = list_methods(xp)
    image, repeat = np.split(
        np.float32(tifffile.imread(directory / "cubes/diffusion_twice.tif")), 2
    )
    print_header("Diffusion MRI, RMS error", "All volumes", "Without b = 0", "CPU seconds")
    methods['`model="low-rank"`'] = partial(methods["`denoise`"], model="low-rank")
    peers = {"Local PCA": denoise_local_pca, "DIPY's MP-PCA": denoise_mppca}
    for name, method in ({"Input": lambda x, **_: x} | methods | peers).items():
        result, seconds = time_method(method, image, time_axis=0)
        squares = (result - repeat) ** 2 - (image - repeat) ** 2 / 2
        print_row(name, *(float(np.sqrt(x.mean())) for x in (squares, squares[1:])), seconds)


def tile_recording(shape):
    """Yield photon counts of a calcium recording, repeated to `shape`, one frame at a time."""
    clean, rng = np.float32(simulate_calcium(500).clean), np.random.default_rng(0)
    for index in range(shape[0]):
        frame = np.pad(clean[index % len(clean)], [(0, n) for n in shape[1:]], "wrap")
        yield rng.poisson(frame[: shape[1], : shape[2]]).astype(np.uint16)


def benchmark_throughput(xp, _):
    shape = (600, 128, 192) if xp is np else (2400, 512, 192)
    series = xp.asarray(np.float32(list(tile_recording(shape))))
    tva.denoise(series[:100, :32, :32], time_axis=0)
    call = partial(tva.denoise, series, time_axis=0)
    seconds = measure_seconds(call, warm_up=xp is not np, xp=xp)
    print_header("Series", "Seconds", "512×192 frames a second")
    print_row(format_shape(shape), seconds, round(series.size / (512 * 192) / seconds))


def benchmark_large_file(xp, shape, memory):
    device = next(device for device, name in LIBRARY_NAMES.items() if name == xp.__name__)
    with TemporaryDirectory() as directory:
        path, metadata = Path(directory, "in.tif"), {"axes": "TYX"}
        options = {"shape": shape, "dtype": np.uint16, "bigtiff": True, "metadata": metadata}
        tifffile.imwrite(path, tile_recording(shape), **options)
        arguments = f"denoise in.tif out.tif --memory {memory} --device {device}"
        seconds, peak_bytes = measure_command(arguments, directory)
    print_header(f"`--memory {memory}`", "Seconds", "Peak memory, GB")
    print_row(format_shape(shape), seconds, peak_bytes / 1e9)


BENCHMARKS = {
    "calcium": benchmark_calcium,
    "amplitudes": benchmark_amplitudes,
    "cubes": benchmark_cubes,
    "diffusion": benchmark_diffusion,
    "throughput": benchmark_throughput,
}


@click.command()
@data_argument
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--large", "shape", type=int, nargs=3, help="Only denoise a file of this T, Y and X.")
@click.option("--memory", default="2GB", show_default=True, help="The limit for --large.")
@device_option
def main(data_directory, names, shape, memory, device):
    """DATA contains the directory cubes. By default, all the named benchmarks run."""
    xp = load_array_library(device)
    print_hardware(xp)
    if shape:
        benchmark_large_file(xp, shape, memory)
        return
    for name in names or BENCHMARKS:
        BENCHMARKS[name](xp, data_directory)


if __name__ == "__main__":
    main()
