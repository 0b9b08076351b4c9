"""2-D deblurring: quality against tuned TV, and speed against PyLops with pyproximal."""

from functools import partial
from itertools import product

import click
import numpy as np
import skimage.data
from PIL import Image
from scipy import ndimage

import tvarray as tva
from common import (
    compute_psnr,
    data_argument,
    format_duration,
    measure_seconds,
    print_hardware,
    print_header,
    print_row,
)


def simulate_blur(clean, kernel, sigma):
    blurred = np.floor(ndimage.convolve(clean.astype(float), kernel, mode="wrap"))
    return np.random.default_rng(0).normal(blurred, sigma).astype(np.float32)


def benchmark_quality(images, kernels):
    print_header(
        "σ",
        "TV, tuned",
        "TV, automatic",
        "Learned",
        "Learned, crop of the periodic result",
        "Learned, crop with unknown borders",
    )
    crop = np.s_[32:-32, 32:-32]
    for sigma in (2.55, 7.65):
        psnrs, psnrs_by_weight = [], []
        for clean, kernel in product(images, kernels):
            image = simulate_blur(clean, kernel, sigma)
            deconvolve = partial(tva.deconvolve, image, kernel, boundary="wrap")
            weights = sigma * np.geomspace(0.02, 0.4, 12)
            psnrs_by_weight.append([compute_psnr(deconvolve(weight=w), clean) for w in weights])
            learned = deconvolve()
            psnrs.append(
                [
                    compute_psnr(deconvolve(model="tv"), clean),
                    compute_psnr(learned, clean),
                    compute_psnr(learned[crop], clean[crop]),
                    compute_psnr(tva.deconvolve(image[crop], kernel), clean[crop]),
                ]
            )
        print_row(sigma, np.mean(psnrs_by_weight, axis=0).max(), *np.mean(psnrs, axis=0))


def benchmark_speed(kernel, weight=0.2):
    """Time the peer until it reaches the objective value of `deconvolve`."""
    import pylops
    import pyproximal
    from pyproximal.optimization.primaldual import PrimalDual

    image = simulate_blur(skimage.data.camera(), kernel, 2.55)
    shape, size = image.shape, image.size
    padded = np.pad(kernel, [(0, n - k) for n, k in zip(shape, kernel.shape, strict=True)])
    centred = np.roll(padded, [-(k // 2) for k in kernel.shape], (0, 1))
    transfer = np.fft.rfft2(centred).astype(np.complex64)

    def apply_filter(response, x):
        return np.fft.irfft2(np.fft.rfft2(x.reshape(shape)) * response).ravel()

    def compute_objective(x):
        x = x.reshape(shape).astype(float)
        residual = apply_filter(transfer, x) - image.ravel()
        return residual @ residual / 2 + weight * tva.total_variation(x)

    forward, adjoint = partial(apply_filter, transfer), partial(apply_filter, transfer.conj())
    blur = pylops.FunctionOperator(forward, adjoint, size, dtype="float32")
    operator = pylops.VStack([blur, pylops.Gradient(shape, kind="forward", dtype="float32")])
    terms = pyproximal.VStack(
        [pyproximal.L2(b=image.ravel()), pyproximal.L21(2, weight)], nn=[size, 2 * size]
    )

    def run_peer(iterations, tau, callback=None):
        unbounded = pyproximal.Box(-np.inf, np.inf)
        mu = 0.99 / 9 / tau  # The squared norm of `operator` is at most 9.
        return PrimalDual(
            unbounded, terms, operator, image.ravel(), tau, mu, niter=iterations, callback=callback
        )

    deconvolve = partial(tva.deconvolve, image, kernel, weight=weight, boundary="wrap")
    target = compute_objective(deconvolve())

    def count_peer_iterations(tau, limit):
        objectives = []
        run_peer(limit, tau, lambda x: objectives.append(compute_objective(x)))
        return next((i for i, value in enumerate(objectives, 1) if value <= target), limit)

    iterations, best_tau = 600, 10
    for tau in (5, 10, 20):
        if (count := count_peer_iterations(tau, iterations)) < iterations:
            iterations, best_tau = count, tau
    seconds = measure_seconds(deconvolve)
    peer_seconds = measure_seconds(partial(run_peer, iterations, best_tau), warm_up=False)
    print_header(
        "TV deblurring of 512×512, to the same objective", "tvarray", "PyLops, pyproximal", "Ratio"
    )
    print_row(
        f"{iterations} primal-dual iterations",
        format_duration(seconds),
        format_duration(peer_seconds),
        f"{peer_seconds / seconds:.0f}×",
    )


@click.command()
@data_argument
def main(data_directory):
    """DATA contains deblur/, with PNG images and the kernels of Levin et al. in levin09.npz."""
    print_hardware()
    directory = data_directory / "deblur"
    kernels = np.load(directory / "levin09.npz")
    images = [np.asarray(Image.open(path)) for path in sorted(directory.glob("*.png"))]
    benchmark_quality(images, [kernels["k1"], kernels["k3"]])
    benchmark_speed(kernels["k1"] / kernels["k1"].sum())


if __name__ == "__main__":
    main()
