"""A blurred test image and a reference solver for inverse problems."""

import numpy as np
from scipy import ndimage, optimize
from skimage import data

from tests.support.psfs import PLANE_PSF
from tests.support.samples import add_noise, build_difference_matrices

CAMERA = data.camera()[60:252, 160:352].astype(np.float32)
BLURRED = ndimage.convolve(CAMERA, PLANE_PSF)
IMAGE = add_noise(BLURRED, 2)


def solve_reference(matrix, measured, shape, weight, bounds=(None, None)):
    """Solve anisotropic TV as a quadratic programme, with one slack variable per difference."""
    differences = np.vstack(build_difference_matrices(shape, [1] * len(shape)))
    differences = differences[differences.any(axis=1)]
    (slack_count, size), identity = differences.shape, np.eye(len(differences))

    def compute_objective(z):
        residual = matrix @ z[:size] - measured.ravel()
        value = residual @ residual / 2 + weight * z[size:].sum()
        return value, np.r_[matrix.T @ residual, np.full(slack_count, weight)]

    constraint = optimize.LinearConstraint(
        np.block([[differences, identity], [-differences, identity]]), 0
    )
    limits = [bounds] * size + [(None, None)] * slack_count
    solution = optimize.minimize(
        compute_objective,
        np.zeros(size + slack_count),
        jac=True,
        bounds=limits,
        constraints=constraint,
        method="SLSQP",
        tol=1e-13,
        options={"maxiter": 1000},
    )
    return solution.x[:size].reshape(shape)
