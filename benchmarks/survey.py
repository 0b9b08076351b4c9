"""Time and memory of every public function, file format and command."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
from PIL import Image

import jobs
import tvarray as tva
from common import (
    device_option,
    format_duration,
    load_array_library,
    measure_command,
    measure_peak_bytes,
    measure_seconds,
    print_hardware,
    print_header,
    print_row,
)
from jobs import IMAGE_FUNCTIONS, INPUTS, RESTORATION_FUNCTIONS, SETUP_FUNCTIONS, Scene
from peers import load_cpu_peers, load_gpu_peers

#: The remaining arguments of each command. {input} is a directory.
COMMANDS = {
    "--help": "",
    "info": "{input}/a.png",
    "denoise": "{input}/a.png out.png {options}",
    "denoise --report": "out.json {input}/a.png out.png {options}",
    "deconvolve": "{input}/a.png out.png --psf psf.npy {options}",
    "evaluate": "filters-small {input} --sigma 25 --device {device}",
    "adapt": "{input} out.npz --steps 50 {options}",
    "train filters": "{input} out.npz --sigma 25 --steps 50 {options}",
    "train weights": "{input} out.npz --sigma 25 --steps 50 {options}",
}
EXTENSIONS = ".png .jpg .tif .ome.tif .npy .nii.gz .ome.zarr .mrc .h5 .nrrd"
#: Together, these functions compile every kernel.
FIRST_CALL_FUNCTIONS = "solve_tv", "denoise", "deconvolve", "train_filters, 50 steps"
SIZES = "medium", "large"


def generate_uint8_image(size):
    return np.uint8(Scene(size, np).noisy // 6)


def benchmark_functions(xp, device):
    durations, bytes_per_value = {name: [] for name in IMAGE_FUNCTIONS}, {}
    for input_name in INPUTS:
        scene = Scene(input_name, xp)
        for name, function in IMAGE_FUNCTIONS.items():
            if not scene.supports_function(name):
                durations[name].append("")
                continue
            call = partial(function, scene)
            seconds = measure_seconds(call, budget=0.05, warm_up=input_name != "large", xp=xp)
            durations[name].append(format_duration(seconds))
            if input_name == "medium":
                peak_bytes = measure_peak_bytes(call, warm_up=False, xp=xp)
                bytes_per_value[name] = peak_bytes / scene.noisy.size
    print_header("Time", *INPUTS, "Peak bytes per value")
    for name, cells in durations.items():
        print_row(f"`{name}`", *cells, f"{bytes_per_value[name]:.0f}")

    medium, large = (Scene(size, xp) for size in SIZES)
    print_header("Time", *SIZES)
    for name, function in SETUP_FUNCTIONS.items():
        medium_time = measure_seconds(partial(function, medium), budget=0)
        large_time = measure_seconds(partial(function, large), budget=0, warm_up=False)
        print_row(f"`{name}`", format_duration(medium_time), format_duration(large_time))


def benchmark_formats(xp, device):
    print_header("Write time, read time", *SIZES)
    images = [generate_uint8_image(size) for size in SIZES]
    for extension in EXTENSIONS.split():
        with tempfile.TemporaryDirectory() as directory:
            path, cells = Path(directory, f"a{extension}"), []
            for image in images:
                calls = partial(tva.write, path, image, overwrite=True), partial(tva.read, path)
                times = [measure_seconds(call, budget=0.1) for call in calls]
                cells.append(", ".join(map(format_duration, times)))
        print_row(f"`{extension}`", *cells)


def benchmark_peers(xp, device):
    scene = Scene("medium", xp)
    peers = load_cpu_peers() if xp is np else load_gpu_peers()

    def measure_time_and_error(function, is_restoration):
        result = function(scene)
        seconds = measure_seconds(partial(function, scene), budget=0.2, warm_up=False, xp=xp)
        if not is_restoration:
            return format_duration(seconds), ""
        rms_error = float(((result - scene.clean) ** 2).mean()) ** 0.5
        return format_duration(seconds), f"{rms_error:.1f}"

    print_header("Call", "Time", "RMS error", "Peer", "Peer time", "Peer RMS error")
    for name, function in IMAGE_FUNCTIONS.items():
        if name in peers:
            peer_name, peer = peers[name]
            cells = measure_time_and_error(function, name in RESTORATION_FUNCTIONS)
            peer_cells = measure_time_and_error(peer, name in RESTORATION_FUNCTIONS)
            print_row(f"`{name}`", *cells, peer_name, *peer_cells)


def benchmark_first_calls(xp, device):
    print_header("First call", "Time")
    for name in FIRST_CALL_FUNCTIONS:
        with tempfile.TemporaryDirectory() as cache_directory:
            caches = {"NUMBA_CACHE_DIR": cache_directory, "CUPY_CACHE_DIR": cache_directory}
            command = [sys.executable, jobs.__file__, device, name]
            output = subprocess.check_output(command, env=os.environ | caches)
        print_row(f"`{name}`", format_duration(float(output)))


def benchmark_commands(xp, device):
    options = f"--overwrite --device {device}"
    print_header("Command", *SIZES, "Peak memory, medium")
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "psf.npy"), np.ones((5, 5)))
        for size in SIZES:
            Path(directory, size).mkdir()
            Image.fromarray(generate_uint8_image(size)).save(Path(directory, size, "a.png"))
        for name, template in COMMANDS.items():
            format_arguments = partial(f"{name} {template}".format, options=options, device=device)
            medium_time, peak_bytes = measure_command(format_arguments(input="medium"), directory)
            large_time, _ = measure_command(format_arguments(input="large"), directory)
            durations = map(format_duration, (medium_time, large_time))
            print_row(f"`{name}`", *durations, f"{peak_bytes / 1e6:.0f} MB")


SECTIONS = {
    "calls": benchmark_functions,
    "formats": benchmark_formats,
    "peers": benchmark_peers,
    "first_calls": benchmark_first_calls,
    "commands": benchmark_commands,
}


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@device_option
def main(sections, device):
    """By default, all sections run."""
    xp = load_array_library(device)
    print_hardware(xp)
    for section in sections or SECTIONS:
        SECTIONS[section](xp, device)


if __name__ == "__main__":
    main()
