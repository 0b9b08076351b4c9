"""Sparse-view tomography from raw detector counts with flat and dark fields.

With no argument it simulates a scan. Otherwise pass an .npz in the Data Exchange layout, with
`data`, `data_white`, `data_dark` and `theta`, and then the detector column of the axis of rotation.
"""

import sys

import numpy as np
from scipy import sparse
from skimage import data, transform

import tvarray as tva


def build_projector(degrees, side, axis):
    """Return the sparse matrix that projects each pixel onto two neighbouring detector cells."""
    y, x = np.indices((side, side), np.float32).reshape(2, 1, -1) - (side - 1) / 2
    angles = np.radians(degrees, dtype=np.float32)[:, None]
    cell, fraction = np.divmod(x * np.cos(angles) + y * np.sin(angles) + axis, 1)
    cells, weights = np.stack([cell, cell + 1]).astype(int), np.stack([1 - fraction, fraction])
    _, view, pixel = np.nonzero(is_inside := (cells >= 0) & (cells < side))
    indices = view * side + cells[is_inside], pixel
    return sparse.csr_array((weights[is_inside], indices), (len(degrees) * side, side**2))


def reconstruct_slice(counts, flats, darks, matrix):
    """Return the attenuation for each pixel, by least squares and with TV."""
    side, dark = counts.shape[1], darks.mean(axis=0)
    intensity, flat = np.maximum(counts - dark, 1), flats.mean(axis=0) - dark
    sinogram = -np.log(intensity / flat)
    # The flat fields give the gain. The variance of the logarithm is gain / intensity.
    gain = np.median((flats.var(axis=0, ddof=1) - darks.var(axis=0, ddof=1)) / flat)
    options = {"shape": (side, side), "bounds": (0, None), "model": "tv", "tol": 1e-3}
    result = tva.restore(sinogram, matrix, data_weight=intensity / gain, sigma=1, **options)
    return sparse.linalg.lsqr(matrix, sinogram.ravel(), iter_lim=30)[0].reshape(side, side), result


if __name__ == "__main__" and sys.argv[1:]:
    scan = np.load(sys.argv[1])
    counts, flats, darks = (scan[name][:, 0] for name in ("data", "data_white", "data_dark"))
    matrix = build_projector(scan["theta"][::4], counts.shape[1], float(sys.argv[2]))
    images = reconstruct_slice(counts[::4], flats, darks, matrix)
    tva.write("slices.tif", np.float32(images), axes="QYX")
else:
    rng = np.random.default_rng(0)
    phantom = transform.resize(data.shepp_logan_phantom(), (96, 96), 0) / 10
    matrix, beam = build_projector(np.arange(0, 180, 9), 96, 47.5), rng.uniform(2e4, 3e4, 96)
    transmission = np.exp(-matrix @ phantom.ravel()).reshape(-1, 96)
    exposures = transmission, np.ones((10, 96)), np.zeros((10, 96))
    counts, flats, darks = (rng.normal(100 + 0.5 * rng.poisson(beam * e), 3) for e in exposures)
    images = reconstruct_slice(counts, flats, darks, matrix)
    errors = [np.sqrt(np.mean((image - phantom) ** 2)) for image in images]
    print("RMS error of least squares: {:.4f}, and with TV: {:.4f}".format(*errors))
