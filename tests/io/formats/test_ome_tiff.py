"""OME-TIFF, including multi-file datasets. Outputs are validated against the schema."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from ome_types import model

import tvarray as tva
from tests.support.ome_files import (
    OME_STACK,
    describe_ome_image,
    validate_ome_tiff,
    write_ome_member,
    write_ome_set,
)

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize("kind", ["each", "master", "companion"])
def test_ome_tiff_reads_full_dataset_from_any_member(kind):
    write_ome_set(kind)
    for member in list(Path().iterdir()):
        image_file = tva.read(member)
        assert image_file.axes == "CZYX"
        assert_array_equal(image_file, OME_STACK)
    tva.write("out.ome.tif", OME_STACK + 1, like=image_file)
    validate_ome_tiff("out.ome.tif")
    assert_array_equal(tifffile.imread("out.ome.tif"), OME_STACK + 1)
    with pytest.raises(ValueError, match="which is an input"):
        tva.write("c1.ome.tif", image_file, overwrite=True)
    with pytest.raises(ValueError, match="belongs to a multi-file dataset"):
        tva.write("c1.ome.tif", tva.read("out.ome.tif"), overwrite=True)


def test_ome_tiff_rejects_dataset_with_missing_file():
    write_ome_set("master")
    Path("c1.ome.tif").unlink()
    with pytest.raises(ValueError, match="file of the dataset is missing"):
        tva.read("c0.ome.tif")


def test_ome_tiff_member_without_metadata_has_unknown_axis():
    write_ome_set("master")
    Path("c0.ome.tif").unlink()
    assert tva.read("c1.ome.tif").axes == "?YX"


def test_ome_tiff_reads_plate_series_from_another_file():
    names = ["a.ome.tif", "b.ome.tif"]
    empty = describe_ome_image([], 9, metadata_only=model.MetadataOnly())
    images = [describe_ome_image([name], n, physical_size_x=n + 1) for n, name in enumerate(names)]
    samples = [model.WellSample(index=n, image_ref={"id": f"Image:{n}"}) for n in (0, 1)]
    plate = model.Plate(wells=[model.Well(row=0, column=0, well_samples=samples)])
    for name, planes in zip(names, OME_STACK, strict=True):
        write_ome_member(name, planes, images=[empty, *images], plates=[plate])
    image_file = tva.read("a.ome.tif", series=1)
    assert_array_equal(image_file, OME_STACK[1])
    assert tva.write("out.tif", image_file).dropped == ("the plate",)
    assert validate_ome_tiff("out.tif").images[0].pixels.physical_size_x == 2


def test_write_rejects_overwriting_multi_series_tiff():
    for planes in (OME_STACK[0], OME_STACK[1, 0]):
        tifffile.imwrite("a.tif", planes, append=True, photometric="minisblack")
    with pytest.raises(ValueError, match="contains 2 series"):
        tva.write("a.tif", tva.read("a.tif", series=0), overwrite=True)
    assert_array_equal(tifffile.imread("a.tif", series=1), OME_STACK[1, 0])


@pytest.mark.parametrize(("added", "bits"), [(0, 12), (4000, None)])
def test_ome_tiff_keeps_significant_bits_only_if_values_fit(added, bits):
    write_ome_member(
        "a.ome.tif", OME_STACK[0], images=[describe_ome_image(["a.ome.tif"], significant_bits=12)]
    )
    tva.write("b.ome.tif", OME_STACK[0] + added, like="a.ome.tif")
    assert validate_ome_tiff("b.ome.tif").images[0].pixels.significant_bits == bits


def test_ome_tiff_keeps_calibration_from_invalid_xml():
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0, "PhysicalSizeZ": 2}
    metadata["Channel"] = {"EmissionWavelength": [-1, -1]}
    tifffile.imwrite("a.ome.tif", OME_STACK, photometric="minisblack", metadata=metadata)
    assert "invalid" in tva.write("b.ome.tif", tva.read("a.ome.tif")).dropped[0]
    assert validate_ome_tiff("b.ome.tif").images[0].pixels.physical_size_z == 2


@pytest.mark.parametrize("options", [{}, {"imagej": True}])
def test_ome_extension_selects_ome_tiff(options):
    tifffile.imwrite(
        "a.tif", OME_STACK, photometric="minisblack", metadata={"axes": "TZYX"}, **options
    )
    tva.write("b.ome.tif", tva.read("a.tif"), history={"model": "<tv>"})
    document = validate_ome_tiff("b.ome.tif")
    assert (document.images[0].pixels.size_t, document.images[0].pixels.size_z) == (2, 3)
    tva.write("c.ome.tif", OME_STACK, like="b.ome.tif")
    assert len(validate_ome_tiff("c.ome.tif").structured_annotations) == 1
    assert tva.read("c.ome.tif").history["previous"]["model"] == "<tv>"


def test_ome_tiff_keeps_unitless_spacing_unitless():
    nibabel.save(nibabel.Nifti1Image(OME_STACK[0], np.diag([1, 1, 3, 1])), "a.nii")
    tva.write("b.tif", tva.read("a.nii"))
    assert (
        validate_ome_tiff("b.tif").images[0].pixels.physical_size_z_unit.value == "reference frame"
    )
    assert (tva.read("b.tif").metric, tva.read("b.tif").spacing) == (False, (3, 1, 1))
