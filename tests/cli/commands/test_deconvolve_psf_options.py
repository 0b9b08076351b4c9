"""The sources of the PSF in `tvarray deconvolve`."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose
from scipy import ndimage

import tvarray as tva
from tests.support import requirements
from tests.support.cli import run_cli
from tests.support.psfs import OIL, VOLUME_PSF, make_bead_image, make_gaussian_psf
from tests.support.samples import compute_gain_db, compute_rms, make_cells


def write_ome_tiff(name, values, axes, steps):
    sizes = {f"PhysicalSize{axis}": step for axis, step in zip("XYZ", steps[::-1], strict=False)}
    tifffile.imwrite(
        name, np.float32(values), photometric="minisblack", metadata={"axes": axes} | sizes
    )


@pytest.mark.usefixtures("temporary_working_directory")
class TestPsfSources:
    CLEAN = 50 * make_cells((12, 40, 40))
    STEPS = (0.2, 0.1, 0.1)

    def simulate_image(self, rng, psf=VOLUME_PSF):
        return rng.poisson(ndimage.convolve(self.CLEAN, psf)).astype(np.float32)

    def test_psf_is_resampled_to_image_spacing(self, rng):
        write_ome_tiff("in.ome.tif", image := self.simulate_image(rng), "ZYX", self.STEPS)
        psf = make_gaussian_psf((23, 37, 37), (4, 5.2, 5.2))
        write_ome_tiff("psf.ome.tif", psf, "ZYX", (0.1, 0.025, 0.025))
        assert "resampled" in run_cli("deconvolve in.ome.tif out.npy --psf psf.ome.tif")
        expected = tva.deconvolve(image, VOLUME_PSF, spacing=self.STEPS) - self.CLEAN
        assert compute_gain_db(np.load("out.npy") - self.CLEAN, expected) > -0.2

    def test_psf_is_measured_from_beads(self, rng):
        np.save("in.npy", image := self.simulate_image(rng))
        np.save("beads.npy", make_bead_image(rng, (24, 120, 150), (2, 1.3, 1.3)))
        assert "from beads" in run_cli("deconvolve in.npy out.npy --beads beads.npy")
        assert compute_gain_db(np.load("out.npy") - self.CLEAN, image - self.CLEAN) > 4

    def test_psf_option_repeats_per_channel(self, rng):
        psfs = [VOLUME_PSF, make_gaussian_psf((5, 7, 7), 1)]
        images = np.stack([self.simulate_image(rng, psf) for psf in psfs], axis=1)
        write_ome_tiff("in.ome.tif", images, "ZCYX", (0.1, 0.1, 0.1))
        for name, psf in zip("ab", psfs, strict=True):
            np.save(name, psf)
        run_cli("deconvolve in.ome.tif out.npy --psf a.npy --psf b.npy --weight 1")
        for channel, psf in enumerate(psfs):
            expected = tva.deconvolve(images[:, channel], psf, weight=1)
            error = np.load("out.npy")[:, channel] - expected
            assert compute_rms(error) < 0.02 * compute_rms(expected)
        assert "for 3 channels" in run_cli("deconvolve in.ome.tif new.npy" + " --psf a.npy" * 3, 1)

    def test_optics_come_from_metadata_or_options(self, rng):
        model = requirements.require_module("ome_types.model")
        psf = tva.psf(**OIL, spacing=self.STEPS, kind="confocal", image_shape=self.CLEAN.shape)
        write_ome_tiff("plain.ome.tif", image := self.simulate_image(rng, psf), "ZYX", self.STEPS)
        assert "--na, --wavelength, --index" in run_cli("deconvolve plain.ome.tif out.npy", 1)
        flags = "--na 1.4 --wavelength 0.52 --index 1.515 --kind confocal"
        run_cli(f"deconvolve plain.ome.tif options.npy {flags}")
        expected = tva.deconvolve(image, psf, spacing=self.STEPS)
        assert compute_rms(np.load("options.npy") - expected) < 0.002 * compute_rms(expected)

        document = requirements.require_module("ome_types").from_tiff("plain.ome.tif")
        lens = model.Objective(lens_na=1.4, immersion="Oil")
        document.instruments.append(model.Instrument(objectives=[lens]))
        channel = document.images[0].pixels.channels[0]
        channel.emission_wavelength = 520
        channel.acquisition_mode = "LaserScanningConfocalMicroscopy"
        tifffile.tiffcomment("plain.ome.tif", document.to_xml().encode())
        assert "confocal, NA 1.4, 0.52 µm" in run_cli("deconvolve plain.ome.tif metadata.npy")
        assert_allclose(np.load("metadata.npy"), np.load("options.npy"), atol=1e-3)

        np.save("bare.npy", image)
        assert "Pass --spacing, in µm" in run_cli(f"deconvolve bare.npy out.npy {flags}", 1)
        run_cli(f"deconvolve bare.npy out.npy {flags} --spacing 0.2,0.1,0.1")
        assert_allclose(np.load("out.npy"), np.load("options.npy"), atol=1e-3)

    def test_memory_limit_selects_chunks(self, rng):
        requirements.require_module("dask")
        clean, psf = 50 * make_cells((500, 500)), make_gaussian_psf((9, 9), 1.3)
        np.save("in.npy", image := rng.poisson(ndimage.convolve(clean, psf)).astype(np.float32))
        np.save("psf.npy", psf)
        command = "deconvolve in.npy out.npy --psf psf.npy --model filters-small --memory 100MB"
        assert "in chunks" in run_cli(f"{command} --compare figure.png")
        assert tva.read("figure.png").shape[1] == 3 * 506 - 6
        expected = tva.deconvolve(image, psf, model="filters-small")
        assert compute_rms(np.load("out.npy") - expected) < 0.1 * compute_rms(expected - clean)
