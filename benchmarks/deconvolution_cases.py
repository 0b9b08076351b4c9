"""Generated volumes for deconvolution, and Richardson–Lucy at its best iteration."""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

import tvarray as tva
from tvarray.simulate import fluorescence, specimens
from tvarray.simulate.random_fields import sample_log_uniform

GRID, MARGINS, PSF_SHAPE = (24, 48, 48), (8, 8, 8), (23, 39, 39)
SCENES = {
    "Beads": fluorescence.generate_beads,
    "Spots": specimens.generate_spots,
    "Filaments": specimens.generate_filaments,
    "Cells": specimens.generate_cells,
    "Labelled cells": fluorescence.generate_labelled_cells,
    "Dense tissue": fluorescence.generate_tissue,
    "Phantom": specimens.generate_phantom,
    "Clouds": specimens.generate_clouds,
}
#: The network was trained on the first three kinds only.
PSF_KINDS = ("gaussian", "confocal", "widefield", "light-sheet", "spinning-disk")


class Recording(NamedTuple):
    """Photon counts in the `window` of a periodic `domain`, and the ground truth there."""

    image: np.ndarray
    truth: np.ndarray
    psf: np.ndarray
    domain: tuple[int, ...]
    window: tuple[slice, ...]

    @property
    def boundary(self):
        return "wrap" if self.domain == self.image.shape else "unknown"


def create_periodic_blur(psf, shape):
    """Return the blur and its adjoint, as functions."""
    padded = np.pad(np.float32(psf), [(0, n - k) for n, k in zip(shape, psf.shape, strict=True)])
    transfer = fft.rfftn(np.roll(padded, [-(k // 2) for k in psf.shape], (0, 1, 2)))
    return [lambda x, t=t: fft.irfftn(fft.rfftn(x) * t, shape) for t in (transfer, transfer.conj())]


def simulate_recording(rng, scene, psf, peak, background, margins=(0, 0, 0)):
    """`peak` is the blurred scene's maximum in photons, and `background` a fraction of that."""
    blur, _ = create_periodic_blur(psf, scene.shape)
    truth = np.float32(peak * (scene / blur(scene).max() + background))
    image = np.float32(rng.poisson(blur(truth).clip(0)))
    window = tuple(slice(margin, -margin or None) for margin in margins)
    return Recording(image[window], truth[window], psf, scene.shape, window)


def generate_case(seed, index):
    """Return a description and a recording. Every third round of scenes has unknown borders."""
    rng, name = np.random.default_rng([seed, index]), list(SCENES)[index % len(SCENES)]
    margins = np.multiply(MARGINS, index // len(SCENES) % 3 == 2)
    scene = np.maximum(SCENES[name](rng, tuple((GRID + 2 * margins).tolist())), 0)
    kind = PSF_KINDS[index % len(PSF_KINDS)]
    if kind == "gaussian":
        point = np.pad(np.ones((1, 1, 1)), [[10], [8], [8]])
        psf = ndimage.gaussian_filter(point, [rng.uniform(1.2, 3), *[rng.uniform(0.9, 2)] * 2])
    else:
        spacing = rng.uniform(0.15, 0.35), *[rng.uniform(0.05, 0.11)] * 2
        optics = {"na": rng.uniform(1, 1.4), "index": 1.515, "wavelength": 0.52, "kind": kind}
        psf = tva.psf(**optics, spacing=spacing, shape=PSF_SHAPE)
    peak = sample_log_uniform(rng, 5, 10_000)
    background = rng.integers(2) * sample_log_uniform(rng, 0.01, 0.5)
    recording = simulate_recording(rng, scene, psf, peak, background, margins)
    return (name, kind, round(peak), f"{background:.0%}", recording.boundary), recording


def compute_volume_psnr(result, truth):
    return float(10 * np.log10(truth.max() ** 2 / np.mean((result - truth) ** 2)))


def find_best_richardson_lucy(recording, max_iter):
    """Return the highest PSNR and its iteration. The margins are unknowns, as in `deconvolve`."""
    blur, adjoint = create_periodic_blur(recording.psf, recording.domain)
    counts, known = np.zeros((2, *recording.domain), np.float32)
    counts[recording.window], known[recording.window] = recording.image, 1
    coverage, estimate = adjoint(known).clip(1e-3), np.full_like(counts, recording.image.mean())
    psnrs = []
    while len(psnrs) < min(max_iter, 2 * np.argmax(psnrs or [0]) + 10):
        estimate = np.maximum(
            estimate * adjoint(counts / blur(estimate).clip(1e-6)) / coverage, 1e-12
        )
        psnrs.append(compute_volume_psnr(estimate[recording.window], recording.truth))
    return max(psnrs), int(np.argmax(psnrs)) + 1
