"""Timing, table output and data loading for the benchmarks."""

import importlib
import platform
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import click
import numpy as np
import psutil

import tvarray as tva
from tvarray.io.dispatch import list_images, read_image
from tvarray.training import evaluation

#: The name of the array library, which is also that of the backend, for each device.
LIBRARY_NAMES = {"cpu": "numpy", "cuda": "cupy"}
MAX_TIMED_CALLS = 200

data_argument = click.argument(
    "data_directory", metavar="DATA", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
device_option = click.option("--device", type=click.Choice(list(LIBRARY_NAMES)), default="cpu")


def load_array_library(device):
    """Import the array library for `device`, and check that its compiled backend is selected."""
    name = LIBRARY_NAMES[device]
    xp = importlib.import_module(name)
    backend = tva.solve_tv(xp.zeros(2), 1).backend
    assert backend == name, f"Expected the {name} backend, got {backend}. Install tvarray."
    return xp


def measure_seconds(function, *, budget=1.0, warm_up=True, xp=np):
    """Return the minimum time of `function`, called at least once and for about `budget` seconds.

    With `warm_up`, an untimed call comes first, so that compilation is excluded.
    """

    def time_call():
        start = time.perf_counter()
        function()
        if xp is not np:
            xp.cuda.runtime.deviceSynchronize()
        return time.perf_counter() - start

    if warm_up:
        time_call()
    times = [time_call()]
    while sum(times) < budget and len(times) < MAX_TIMED_CALLS:
        times.append(time_call())
    return min(times)


def measure_peak_bytes(function, *, warm_up=True, xp=np):
    """Return the peak memory that `function` allocates, on the device of `xp`."""
    if warm_up:
        function()
    if xp is np:
        tracemalloc.start()
        function()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes
    pool = xp.cuda.MemoryPool()  # A pool never shrinks, so its final size is the peak.
    with xp.cuda.using_allocator(pool.malloc):
        function()
    return pool.total_bytes()


def measure_command(arguments, directory):
    """Run ``tvarray`` in `directory`. Return its time in seconds and its peak RSS in bytes."""
    command = [Path(sys.executable).with_name("tvarray"), *arguments.split()]
    start = time.perf_counter()
    process = psutil.Popen(
        command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    # Poll the RSS, because ru_maxrss would include the parent's memory from before the exec.
    peak_bytes = 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.005)
    assert process.returncode == 0, f"tvarray {arguments} exited with {process.returncode}."
    return time.perf_counter() - start, peak_bytes


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def format_shape(shape):
    return "×".join(map(str, shape))


def print_row(*cells):
    """Print a row of a Markdown table. Floats get two decimals."""
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*headings):
    print()
    print_row(*headings)
    print("|---" * len(headings) + "|")


def print_hardware(xp=np):
    from tvarray_numpy import load, simd

    gpu = "" if xp is np else xp.cuda.runtime.getDeviceProperties(0)["name"].decode() + ", "
    print(
        f"{gpu}{platform.machine()} with {load().threads} threads and "
        f"{8 * simd.VECTOR_BYTES}-bit vectors, Python {platform.python_version()}"
    )


def read_images(directory):
    return [read_image(path) for path in list_images(directory)]


def compute_psnr(result, clean):
    """Return the PSNR in dB for a peak of 255, after clipping `result` to 0–255."""
    return float(10 * np.log10(255**2 / np.mean((np.clip(result, 0, 255) - clean) ** 2.0)))


def iter_noisy_images(images, sigma):
    """Yield each `Picture` as an array with the noise that ``tvarray evaluate`` adds."""
    for index, image in enumerate(images):
        yield evaluation.add_gaussian_noise(image, sigma, 0, index)


def compute_mean_psnr(images, sigma, denoise):
    """Return the mean PSNR of `denoise` on `images` with added noise."""
    results = map(denoise, iter_noisy_images(images, sigma))
    return float(np.mean(list(map(evaluation.compute_psnr, images, results))))
