"""Behaviour of `read` and `write` that all formats share."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.image_files import VOLUME, get_voxel_microns, read_and_verify
from tvarray.io.dispatch import open_image, write_image

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

OUTPUT_NAMES = ["a.tif", "a.ome.tif", "a.nii", "a.nii.gz", "a.zarr", "a.mrc", "a.h5", "a.nrrd"]


@pytest.mark.parametrize("target", OUTPUT_NAMES)
def test_round_trip_preserves_values_axes_spacing_and_history(target):
    tva.write(target, VOLUME, spacing=(3, 0.5, 0.25), history={"note": "<µ> & \n"})
    image_file = tva.read(target)
    read_and_verify(target, None, VOLUME.T if image_file.axes == "XYZ" else VOLUME)
    assert_allclose(get_voxel_microns(image_file), (3, 0.5, 0.25), rtol=1e-6)
    if target != "a.mrc":
        assert image_file.history["note"] == "<µ> & \n"
    assert [path.name for path in Path().iterdir()] == [target]


@pytest.mark.parametrize("target", [*OUTPUT_NAMES, "a.npy"])
def test_write_image_supports_lazy_values(target, monkeypatch):
    monkeypatch.setattr("tvarray.storage.lazy_operations.SLAB_VALUES", 50)
    nibabel.save(nibabel.Nifti1Image(VOLUME, np.eye(4)), "in.nii")
    write_image(Path(target), open_image(Path("in.nii")))
    image_file = tva.read(target)
    assert_array_equal(
        image_file, VOLUME if image_file.axes == "XYZ" or "npy" in target else VOLUME.T
    )


@pytest.mark.parametrize("target", OUTPUT_NAMES)
def test_round_trip_does_not_turn_time_into_depth(target):
    tva.write(target, VOLUME, axes="TYX")
    assert "Z" not in tva.read(target).axes or tva.read(target).shape[2] == 1


@pytest.mark.parametrize("target", OUTPUT_NAMES)
def test_write_requires_overwrite_for_existing_path(target):
    tva.write(target, VOLUME)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tva.write(target, VOLUME + 1)
    tva.write(target, VOLUME + 2, overwrite=True)
    assert np.sum(tva.read(target)) == (VOLUME + 2).sum()


def test_write_copies_metadata_and_alpha_from_like(rng):
    pixels = rng.integers(0, 255, (20, 21, 4), np.uint8)
    tifffile.imwrite("in.tif", pixels, resolution=(300, 300), extrasamples=["unassalpha"])
    image_file = tva.read("in.tif")
    tva.write("out.png", image_file.data + 0.2, like="in.tif")
    assert_array_equal(tva.read("out.png"), pixels)
    assert tva.read("out.png").voxel == pytest.approx(image_file.voxel, rel=1e-4)
    assert (
        tva.write("out.tif", pixels * 0.5, like=image_file, keep_type=False).values.dtype == float
    )
    with pytest.raises(ValueError, match=r"shape \(20, 21, 3\) of like="):
        tva.write("other.tif", pixels[0], like=image_file)
    with pytest.raises(ValueError, match="Name them with axes="):
        tva.write("other.tif", pixels)
