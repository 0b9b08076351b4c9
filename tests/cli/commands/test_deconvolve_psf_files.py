"""The axes and channels of a file passed to ``tvarray deconvolve --psf``."""

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import tvarray as tva
from tests.support.cli import run_cli, write_grey_png
from tests.support.samples import (
    load_astronaut,
)

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def test_psf_axes_are_aligned_with_image(rng):
    volume, psf = rng.normal(size=(5, 6, 7)), rng.uniform(size=(3, 2, 3)).astype(np.float32)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), "in.nii")
    tifffile.imwrite("psf.tif", psf, photometric="minisblack")
    run_cli("deconvolve in.nii out.npy --psf psf.tif --weight 0.1")
    assert_allclose(np.load("out.npy"), tva.deconvolve(volume, psf.T, weight=0.1))
    np.save("flat.npy", psf[0])
    assert "PSF XY 3×2" in run_cli("deconvolve in.nii flat.nii --psf flat.npy")


def test_grey_psf_may_be_rgba_or_single_plane_stack(rng):
    pixels, psf = write_grey_png("in.png"), rng.integers(1, 255, (3, 5), np.uint8)
    Image.fromarray(psf).convert("RGBA").save("psf.png")
    np.save("psf.npy", psf[None])
    for name in ("psf.png", "psf.npy"):
        run_cli(
            f"deconvolve in.png out.npy --psf {name} --weight 5 --float --overwrite --device cpu"
        )
        assert_array_equal(np.load("out.npy"), tva.deconvolve(pixels, psf, weight=5))
    Image.fromarray(load_astronaut(5).astype(np.uint8)).save("psf.png")
    assert "PSFs for 3 channels" in run_cli("deconvolve in.png new.png --psf psf.png", 1)
