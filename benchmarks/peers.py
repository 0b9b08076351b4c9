"""The fastest equivalent on PyPI of each function in `jobs`.

Each loader maps a key of `jobs.IMAGE_FUNCTIONS` to a label and a function of a `Scene`.
"""

import numpy as np

from jobs import SIGMA, scale_by_half

#: The deconvolution peers do not model the borders, so their input is mirror-padded.
PADDING = 20
INTERIOR = np.s_[PADDING:-PADDING, PADDING:-PADDING]


def load_cpu_peers():
    import pylops
    import pyproximal
    from bm3d import bm3d
    from skimage import restoration

    def compute_divergence(scene):
        gradient = pylops.Gradient(scene.noisy.shape, kind="forward", dtype="float32")
        return -gradient.H @ scene.vector_field

    def compute_total_variation(scene):
        return pyproximal.TV(scene.noisy.shape)(scene.noisy.ravel())

    def estimate_sigma(scene):
        return restoration.estimate_sigma(scene.noisy)

    def denoise_calibrated(scene):
        weights = {"weight": SIGMA * 0.3 * 1.5 ** np.arange(7)}
        _, (candidates, losses) = restoration.calibrate_denoiser(
            scene.noisy, restoration.denoise_tv_chambolle, weights, extra_output=True
        )
        return restoration.denoise_tv_chambolle(scene.noisy, **candidates[np.argmin(losses)])

    def deconvolve_wiener(scene):
        padded = np.pad(scene.blurred, PADDING, "reflect")
        return restoration.unsupervised_wiener(padded, scene.psf, clip=False, rng=0)[0][INTERIOR]

    def inpaint_biharmonic(scene):
        return restoration.inpaint_biharmonic(scene.noisy, scene.mask)

    def run_proximal_gradient(scene):
        start = scene.noisy.ravel()
        operator = pylops.FunctionOperator(scale_by_half, scale_by_half, start.size, dtype="f4")
        data_term = pyproximal.L2(operator, scale_by_half(start))
        prior = pyproximal.TV(scene.noisy.shape, 4.0)
        solve = pyproximal.optimization.primal.ProximalGradient
        return solve(data_term, prior, start, tau=4.0, niter=3).reshape(scene.noisy.shape)

    return {
        "divergence": ("PyLops `Gradient`", compute_divergence),
        "total_variation": ("pyproximal `TV`", compute_total_variation),
        "estimate_noise": ("scikit-image `estimate_sigma`", estimate_sigma),
        "denoise_tv, no weight": ("scikit-image `calibrate_denoiser`", denoise_calibrated),
        "denoise": ("`bm3d`, given σ", lambda scene: bm3d(scene.noisy, SIGMA)),
        "deconvolve": ("scikit-image `unsupervised_wiener`", deconvolve_wiener),
        "inpaint": ("scikit-image `inpaint_biharmonic`", inpaint_biharmonic),
        "restore, TV": ("pyproximal `ProximalGradient`, 3 iterations", run_proximal_gradient),
    } | create_common_peers(np, "scikit-image", restoration)


def load_gpu_peers():
    import bm3d_triton
    import cupy
    import torch
    from cucim.skimage import restoration

    def denoise_bm3d(scene):
        normalised = torch.from_dlpack(scene.noisy / 2000)[None, None]
        return 2000 * cupy.from_dlpack(bm3d_triton.denoise(normalised, sigma=SIGMA / 2000)[0, 0])

    peers = {"denoise": ("`bm3d-triton`, given σ", denoise_bm3d)}
    return peers | create_common_peers(cupy, "cuCIM", restoration)


def create_common_peers(xp, package_name, restoration):
    """Return the peers that have the same interface in scikit-image and cuCIM."""

    def denoise_chambolle(scene):
        return restoration.denoise_tv_chambolle(scene.noisy, weight=16)

    def run_richardson_lucy(scene):
        padded, psf = xp.pad(scene.blurred, PADDING, "reflect"), xp.asarray(scene.psf, "f4")
        return restoration.richardson_lucy(padded, psf, num_iter=5, clip=False)[INTERIOR]

    return {
        "gradient": (f"`{xp.__name__}.gradient`", lambda scene: xp.gradient(scene.noisy)),
        "solve_tv": (f"{package_name} `denoise_tv_chambolle`", denoise_chambolle),
        "deconvolve, TV": (f"{package_name} `richardson_lucy`, 5 iterations", run_richardson_lucy),
    }
