"""The record that the command line stores in an output's metadata."""

import json

import pytest

import tvarray as tva
from tests.support.cli import run_cli, write_grey_png

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize(
    "extension", ["png", "jpg", "tif", "ome.tif", "nii.gz", "zarr", "h5", "nrrd"]
)
def test_output_records_provenance_without_directories(extension, tmp_path):
    write_grey_png("in.png")
    tva.load_model("filters-small").save(tmp_path / "custom.npz")
    run_cli(f"denoise {tmp_path}/in.png out.{extension} --model {tmp_path}/custom.npz")
    record = tva.read(f"out.{extension}").history
    assert record["version"] in run_cli("--version")
    assert (record["command"], record["settings"]) == ("denoise", {"model": "custom.npz"})
    assert record["noise"]["sigma"] == pytest.approx(15, rel=0.15)
    assert tmp_path.name not in json.dumps(record)
