"""Speed of the TV solver, compared with its peers at equal accuracy and across its options."""

from functools import partial

import click
import numpy as np
import skimage.data
from skimage import restoration

import tvarray as tva
from common import (
    device_option,
    format_duration,
    format_shape,
    load_array_library,
    measure_peak_bytes,
    measure_seconds,
    print_hardware,
    print_header,
    print_row,
)

SIGMA, WEIGHT, TARGET_RMS_ERROR = 0.1, 0.1, 1e-3
#: A peer that needs longer than this is extrapolated from 20 iterations.
MAX_PEER_SECONDS = 2


def tile_with_noise(clean, shape):
    tiled = np.tile(clean, [-(-n // m) for n, m in zip(shape, clean.shape, strict=True)])
    return np.random.default_rng(0).normal(tiled[*map(slice, shape)], SIGMA).astype(np.float32)


def generate_phantom():
    z, y, x = np.indices((96, 96, 96)) - 47.5
    ball = z * z + y * y + x * x < 36**2
    cube = np.abs([z, y - 8, x + 6]).max(axis=0) < 14
    return 0.2 + 0.5 * ball + 0.3 * cube


def generate_uint16_volume(side):
    return (1000 * tile_with_noise(generate_phantom() + 1, (side,) * 3)).astype(np.uint16)


def run_tvarray(image, iterations, weight=WEIGHT, **options):
    return tva.denoise_tv(image, weight, tol=None, max_iter=iterations, **options)


def run_scikit_image(image, iterations):
    return restoration.denoise_tv_chambolle(image, weight=WEIGHT, eps=0, max_num_iter=iterations)


def run_pyproximal(image, iterations):
    from pyproximal import TV

    operator = TV(image.shape, WEIGHT, niter=iterations, rtol=0)
    return operator.prox(image.ravel(), 1).reshape(image.shape)


def run_cucim(image, iterations):
    from cucim.skimage.restoration import denoise_tv_chambolle

    return denoise_tv_chambolle(image, weight=WEIGHT, eps=0, max_num_iter=iterations)


def run_tomobar(image, iterations):
    from tomobar.regularisersCuPy import PD_TV_cupy

    return PD_TV_cupy(image, WEIGHT, iterations).reshape(image.shape)


def find_min_iterations(solver, image, exact):
    """Bisect for the iteration count that reaches `TARGET_RMS_ERROR`. It may be up to 4% low."""

    def is_accurate(iterations):
        return float(((solver(image, iterations) - exact) ** 2).mean()) <= TARGET_RMS_ERROR**2

    low, high = 1, 64
    while not is_accurate(high):
        assert high < 10_000, f"{solver.__name__} did not converge in {high} iterations."
        low, high = high, 2 * high
    while high - low > max(1, low // 25):
        middle = (low + high) // 2
        low, high = (low, middle) if is_accurate(middle) else (middle, high)
    return low + 1


def measure_peer_seconds(solver, image, iterations, xp):
    short_time = measure_seconds(partial(solver, image, 2), budget=0, xp=xp)
    long_time = measure_seconds(partial(solver, image, 22), budget=0, warm_up=False, xp=xp)
    extrapolated = short_time + (long_time - short_time) / 20 * (iterations - 2)
    if extrapolated >= MAX_PEER_SECONDS:
        return extrapolated
    return measure_seconds(partial(solver, image, iterations), xp=xp)


def compare_with_peers(xp, clean, shapes, peers):
    """Print one row per shape and peer. The iteration counts are found on `clean` with noise."""
    tile = xp.asarray(tile_with_noise(clean, clean.shape))
    exact = run_tvarray(tile.astype(float), 5000)
    iterations = find_min_iterations(run_tvarray, tile, exact)
    peer_iterations = {name: find_min_iterations(peer, tile, exact) for name, peer in peers.items()}
    for shape in shapes:
        image = xp.asarray(tile_with_noise(clean, shape))
        seconds = measure_seconds(partial(run_tvarray, image, iterations), xp=xp)
        default_seconds = measure_seconds(partial(tva.denoise_tv, image, WEIGHT), xp=xp)
        default_iterations = int(tva.solve_tv(image, WEIGHT).iterations)
        unchecked_seconds = measure_seconds(partial(run_tvarray, image, default_iterations), xp=xp)
        overhead = default_seconds / unchecked_seconds - 1
        cells = (
            format_shape(shape),
            f"{format_duration(seconds)} ({iterations})",
            f"{format_duration(default_seconds)} ({default_iterations}), {overhead:+.0%}",
        )
        for name, peer in peers.items():
            peer_seconds = measure_peer_seconds(peer, image, peer_iterations[name], xp)
            ratio = peer_seconds / seconds
            print_row(
                *cells,
                f"{name}: {format_duration(peer_seconds)} ({peer_iterations[name]})",
                f"**{ratio:.{1 if ratio < 20 else 0}f}×**",
            )
            cells = "", "", ""


def benchmark_options(xp):
    cases = {
        "2048×2048": ((2048, 2048), {}),
        "2047×2053": ((2047, 2053), {}),
        "colour": ((1200, 1200, 3), {"channel_axis": -1}),
        "anisotropic": ((2048, 2048), {"norm": "anisotropic"}),
        "spacing": ((2048, 2048), {"spacing": (2, 1)}),
        "bounds": ((2048, 2048), {"bounds": (0, 1)}),
        "weight map": ((2048, 2048), {"weight": xp.full((2048, 2048), WEIGHT, xp.float32)}),
        "101,440 patches of 16×16": ((101_440, 16, 16), {"axes": (1, 2)}),
        "1-D signal of 4 million": ((2**22,), {}),
        "161×161×161": ((161, 161, 161), {}),
    }
    print_header("Case, 64 iterations", "ns per value and iteration", "Relative to the first case")
    rng, costs = np.random.default_rng(0), []
    for name, (shape, options) in cases.items():
        image = xp.asarray(rng.random(shape, np.float32))
        seconds = measure_seconds(partial(run_tvarray, image, 64, **options), budget=0.5, xp=xp)
        costs.append(1e9 * seconds / (64 * image.size))
        print_row(name, f"{costs[-1]:.3g}", f"{costs[-1] / costs[0]:.1f}×")


def benchmark_calls(xp):
    image = xp.asarray(tile_with_noise(skimage.data.camera() / 255, (512, 512)))
    crop = image[100:132, 200:232].copy()
    solution = tva.solve_tv(crop, WEIGHT)
    patches = xp.asarray(np.random.default_rng(0).random((101_440, 16, 16), np.float32))
    calls = {
        "101,440 patches of 16×16, 200 iterations": lambda: run_tvarray(patches, 200, axes=(1, 2)),
        "32×32, warm-started at its solution": lambda: tva.solve_tv(crop, WEIGHT, start=solution),
        "512×512, weight 10σ": lambda: tva.denoise_tv(image, 10 * SIGMA),
        "512×512, automatic weight": lambda: tva.denoise_tv(image),
    }
    if xp is np:
        chambolle = partial(restoration.denoise_tv_chambolle, image, weight=WEIGHT)
        calls["512×512, scikit-image's default call"] = chambolle
        odd_image = image[:487, :509].copy()
        calls["487×509, default call"] = partial(tva.denoise_tv, odd_image, WEIGHT)
        calls["487×509, scikit-image's default call"] = partial(chambolle.func, odd_image, WEIGHT)
    print_header("Call", "Result")
    for name, call in calls.items():
        print_row(name, format_duration(measure_seconds(call, xp=xp)))
    volume = xp.asarray(generate_uint16_volume(128))
    peak_bytes = measure_peak_bytes(partial(tva.denoise_tv, volume, 100), xp=xp)
    print_row("Peak memory on a uint16 volume", f"{peak_bytes / volume.size:.0f} bytes per voxel")


@click.command(help=__doc__)
@device_option
@click.option("--quick", is_flag=True, help="Compare with the peers on the small images only.")
def main(device, quick):
    xp = load_array_library(device)
    print_hardware(xp)
    if xp is np:
        volume_peers = {"scikit-image": run_scikit_image}
        image_peers = volume_peers | {"pyproximal": run_pyproximal}
    else:
        image_peers = volume_peers = {"ToMoBAR": run_tomobar, "cuCIM": run_cucim}
    print_header(
        "Input",
        "tvarray (iterations)",
        "Default call (iterations), certificate overhead",
        "Peer (iterations)",
        "Ratio",
    )
    shapes = [(512, 512), (487, 509)] + ([] if quick else [(4096, 4096)])
    compare_with_peers(xp, skimage.data.camera() / 255, shapes, image_peers)
    if not quick:
        side = 256 if xp is np else 384
        compare_with_peers(xp, generate_phantom(), [(side,) * 3], volume_peers)
        benchmark_options(xp)
    benchmark_calls(xp)


if __name__ == "__main__":
    main()
