"""Quality and time of 3-D deconvolution under photon noise, compared with Richardson–Lucy."""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import click
import numpy as np
import tifffile
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.registration import phase_cross_correlation

import tvarray as tva
from common import (
    data_argument,
    device_option,
    format_duration,
    format_shape,
    load_array_library,
    measure_command,
    measure_seconds,
    print_hardware,
    print_header,
    print_row,
)
from deconvolution_cases import (
    compute_volume_psnr,
    create_periodic_blur,
    find_best_richardson_lucy,
    generate_case,
    simulate_recording,
)
from tvarray.backend import to_host

CONFOCAL_WIDTHS = (2.5, 1.3, 1.3)
#: No setting was chosen on this seed.
FAMILY_SEED, FAMILY_SIZE = 2027, 48


def generate_filaments_and_spots(rng, shape):
    """Return 25 random walks of 125 voxels and 80 points per 40×96×96 voxels."""
    scene, relative_size = np.zeros(shape), np.prod(shape) / (40 * 96 * 96)
    for _ in range(round(25 * relative_size)):
        position, direction = rng.random(3) * shape, rng.normal(size=3) * (0.3, 1, 1)
        intensity = rng.uniform(0.3, 1)
        for perturbation in 0.05 * rng.normal(size=(250, 3)):
            direction = direction / np.linalg.norm(direction) + perturbation
            position += direction / 2
            scene[tuple(position.astype(int) % shape)] += intensity
    spot_count = round(80 * relative_size)
    indices = (rng.random((3, spot_count)).T * shape).T.astype(int)
    scene[*indices] += rng.uniform(5, 20, spot_count)
    return ndimage.gaussian_filter(scene, 1, mode="wrap")


def load_nuclei(data_directory):
    volume = tifffile.imread(data_directory / "stacks/test-volumes/fluo_nuclei.tif").astype(float)
    volume = ndimage.gaussian_filter(np.pad(volume, [(4, 4), (0, 0), (0, 0)], "reflect"), 0.7)
    return volume - volume.min()


def load_psfs(data_directory):
    point = np.zeros((21, 13, 13))
    point[10, 6, 6] = 1
    widefield = tifffile.imread(data_directory / "deconvolution/bars_psf.tif").astype(float)
    widefield = widefield[4:29, 12:53, 12:53]
    return {
        "confocal": ndimage.gaussian_filter(point, CONFOCAL_WIDTHS),
        "widefield": widefield / widefield.sum(),
    }


def compare_with_richardson_lucy(headings, cases, max_iter, xp):
    """Print a row for each (description, recording) of `cases`."""
    peer_heading, gains = "Richardson–Lucy (iteration)", []
    print_header(*headings, peer_heading, "`deconvolve` (iterations)", "Gain", "Flux change")
    for description, recording in cases:
        peer_psnr, peer_iteration = find_best_richardson_lucy(recording, max_iter)
        diagnostics = tva.DeconvolutionDiagnostics()
        options = {"boundary": recording.boundary, "diagnostics": diagnostics}
        result = to_host(tva.deconvolve(xp.asarray(recording.image), recording.psf, **options))
        psnr = compute_volume_psnr(result, recording.truth)
        gains.append(psnr - peer_psnr)
        scores = (
            f"{peer_psnr:.2f} ({peer_iteration})",
            f"{psnr:.2f} ({diagnostics.iteration_count})",
        )
        print_row(*description, *scores, gains[-1], f"{diagnostics.flux_ratio - 1:+.1%}")
    for statistic in (np.mean, np.median, np.min):
        print_row(statistic.__name__.title(), *[""] * (len(headings) + 1), statistic(gains), "")


def benchmark_family(data_directory, xp):
    cases = (generate_case(FAMILY_SEED, index) for index in range(FAMILY_SIZE))
    headings = "PSNR, dB", "PSF", "Peak photons", "Background", "Boundary"
    compare_with_richardson_lucy(headings, cases, 300, xp)


def benchmark_quality(data_directory, xp):
    rng = np.random.default_rng(1)
    scenes = {
        "Filaments and spots": generate_filaments_and_spots(rng, (40, 96, 96)),
        "Nuclei": load_nuclei(data_directory),
    }
    cases = (
        ((f"{scene_name}, {psf_name}", peak), simulate_recording(rng, scene, psf, peak, 0.01))
        for (scene_name, scene), (psf_name, psf), peak in product(
            scenes.items(), load_psfs(data_directory).items(), (30, 1000)
        )
    )
    compare_with_richardson_lucy(("PSNR, dB", "Peak photons"), cases, 150, xp)


def benchmark_nucleus(data_directory, xp):
    """The two recordings are offset, so each result is also compared after a rigid shift."""
    path = data_directory / "deconvolution/nucleus_confocal_widefield.tif"
    confocal, widefield = np.float32(tifffile.imread(path)).swapaxes(0, 1)
    optics = {"na": 1.2, "index": 1.33, "wavelength": 0.455, "spacing": (0.4994, 0.5119, 0.5119)}
    psf = tva.psf(**optics, image_shape=widefield.shape)
    results = {
        "Input": widefield,
        "Richardson–Lucy, 30 iterations": run_padded_richardson_lucy(widefield, psf, 30),
        "`deconvolve`": to_host(tva.deconvolve(xp.asarray(widefield), psf)),
        "Confocal": confocal,
    }
    print_header("Real nucleus", "Correlation", "After registration", "Otsu volume, voxels")
    for name, result in results.items():
        shift, _, _ = phase_cross_correlation(confocal, result, normalization=None)
        pair = result, ndimage.shift(result, shift, order=0, mode="nearest")
        correlations = (f"{np.corrcoef(x.ravel(), confocal.ravel())[0, 1]:.3f}" for x in pair)
        print_row(name, *correlations, int(np.sum(result > threshold_otsu(result.ravel()))))


def run_padded_richardson_lucy(image, psf, iteration_count):
    """Extend `image` with its edge values to the size of `psf`."""
    margins = [max(0, k - n + 1) // 2 for n, k in zip(image.shape, psf.shape, strict=True)]
    padded = np.pad(image, np.transpose([margins]), "edge")
    blur, adjoint = create_periodic_blur(psf, padded.shape)
    estimate = np.full_like(padded, padded.mean())
    for _ in range(iteration_count):
        estimate *= adjoint(padded / blur(estimate).clip(1e-6))
    return estimate[tuple(slice(margin, -margin or None) for margin in margins)]


def benchmark_hollow_bars(data_directory, xp):
    image, psf, truth = (
        tifffile.imread(data_directory / f"deconvolution/bars_{name}.tif")
        for name in ("noisy", "psf", "ref")
    )
    result = to_host(tva.deconvolve(xp.asarray(image), psf))
    correlations = (np.corrcoef(x.ravel(), truth.ravel())[0, 1] for x in (image, result))
    print_header("Hollow bars", "Input", "`deconvolve`")
    print_row("Correlation with the ground truth", *correlations)


def benchmark_speed(data_directory, xp):
    rng, shape = np.random.default_rng(2), (64, 256, 256)
    psf = np.float32(load_psfs(data_directory)["confocal"])
    blur = partial(ndimage.gaussian_filter, sigma=CONFOCAL_WIDTHS)
    scene = generate_filaments_and_spots(rng, shape)
    truth = np.float32(200 * (scene / blur(scene).max() + 0.01))
    image = xp.asarray(np.float32(rng.poisson(blur(truth))))
    if xp is np:
        from RedLionfishDeconv import doRLDeconvolutionFromNpArrays

        peer_name = "RedLionfish"
        peer = partial(doRLDeconvolutionFromNpArrays, image, psf, niter=50, method="cpu")
    else:
        from cucim.skimage.restoration import richardson_lucy

        peer_name = "cuCIM"
        peer = partial(richardson_lucy, image, xp.asarray(psf), 50, clip=False)
    deconvolve = partial(tva.deconvolve, image, psf)
    methods = {
        f"{peer_name}, 50 iterations": peer,
        "`deconvolve`": deconvolve,
        "With `max_iter=3`": partial(deconvolve, max_iter=3),
    }
    tva.deconvolve(image[:16, :32, :32], psf)  # Compile the kernels.
    interior = np.s_[10:-10, 10:-10, 10:-10]
    print_header(format_shape(shape), "Time", "Interior PSNR, dB")
    for name, method in methods.items():
        results = []
        seconds = measure_seconds(
            lambda: results.append(method()), budget=0, warm_up=xp is not np, xp=xp
        )
        psnr = compute_volume_psnr(to_host(results[-1])[interior], truth[interior])
        print_row(name, format_duration(seconds), psnr)


def benchmark_scaling(data_directory, xp, sides, memory):
    """Run the command on widefield stacks of 60 planes, with the PSF from the optics."""
    rng, device = np.random.default_rng(3), "cpu" if xp is np else "cuda"
    optics = {"na": 1.4, "index": 1.515, "wavelength": 0.52, "spacing": (0.3, 0.1, 0.1)}
    psf, scene = (
        tva.psf(**optics, shape=(59, 127, 127)),
        generate_filaments_and_spots(rng, (60, 128, 128)),
    )
    block = simulate_recording(rng, scene, psf, 500, 0.05).truth
    blurred = create_periodic_blur(psf, block.shape)[0](block)
    options = f"--na 1.4 --index 1.515 --wavelength 0.52 --spacing 0.3,0.1,0.1 --device {device}"
    print_header(f"`--memory {memory}`", "Time", "Time per voxel", "Peak memory")
    for side in sides:
        with tempfile.TemporaryDirectory() as directory:
            stack = np.uint16(rng.poisson(np.tile(blurred, (1, side // 128, side // 128))))
            tva.write(Path(directory, "in.tif"), stack, axes="ZYX")
            arguments = f"deconvolve in.tif out.tif {options} --memory {memory}"
            seconds, peak_bytes = measure_command(arguments, directory)
        figures = f"{1e6 * seconds / stack.size:.1f} µs", f"{peak_bytes / 1e9:.2f} GB"
        print_row(format_shape(stack.shape), format_duration(seconds), *figures)


SECTIONS = {
    "family": benchmark_family,
    "quality": benchmark_quality,
    "nucleus": benchmark_nucleus,
    "bars": benchmark_hollow_bars,
    "speed": benchmark_speed,
    "scaling": benchmark_scaling,
}


@click.command()
@data_argument
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--side", "sides", multiple=True, default=(256, 512, 1024), help="For scaling.")
@click.option("--memory", default="4GB", help="For scaling.")
@device_option
def main(data_directory, sections, sides, memory, device):
    """DATA contains deconvolution and stacks/test-volumes. By default, all sections run."""
    xp = load_array_library(device)
    print_hardware(xp)
    for section in sections or SECTIONS:
        SECTIONS[section](data_directory, xp, *((sides, memory) if section == "scaling" else ()))


if __name__ == "__main__":
    main()
