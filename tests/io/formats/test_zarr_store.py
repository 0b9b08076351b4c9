"""Zarr and OME-Zarr. Outputs are validated against the schema."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.ome_files import OME_STACK, validate_ome_tiff
from tests.support.requirements import require_module

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.fixture(autouse=True)
def zarr():
    require_module("ngff_zarr")
    return require_module("zarr")


def read_valid_levels(path, version="0.5"):
    """Validate the schema and structure of an OME-Zarr image, and return its levels."""
    zarr, ngff = require_module("zarr"), require_module("ngff_zarr")
    ngff.validate(zarr.open(path).attrs.asdict(), version)
    images = ngff.from_ome_zarr(path, validate=True).images
    return [np.asarray(image.data) for image in images]


def write_pyramid(path, version="0.5", values=OME_STACK):
    ngff = require_module("ngff_zarr")
    image = ngff.to_ngff_image(values, list("czyx"), {"z": 2, "y": 0.5, "x": 0.5})
    options = {"scale_factors": [{"z": 1, "y": 2, "x": 2}], "chunks": 8, "cache": False}
    levels = ngff.to_multiscales(image, method=ngff.Methods.DASK_BIN_SHRINK, **options)
    ngff.to_ome_zarr(path, levels, version=version)


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
def test_zarr_overwrite_preserves_pyramid_and_labels(zarr, version):
    write_pyramid("a.zarr", version)
    zarr.open("a.zarr").create_group("labels").create_array("cells", data=OME_STACK > 99)
    image_file = tva.read("a.zarr")
    assert (image_file.axes, image_file.spacing) == ("CZYX", (4, 1, 1))
    tva.write("a.zarr", OME_STACK / 2, like=image_file, keep_type=False, overwrite=True)
    finest, coarse = read_valid_levels("a.zarr", version)
    assert_array_equal(finest, OME_STACK / 2)
    assert_allclose(coarse, finest.reshape(2, 3, 6, 2, 7, 2).mean((3, 5)))
    assert_array_equal(zarr.open("a.zarr/labels/cells"), OME_STACK > 99)
    with pytest.raises(ValueError, match="also contains labels"):
        tva.write("a.zarr", OME_STACK[0, 0], overwrite=True)


def test_zarr_creates_pyramid_for_large_image():
    tva.write("a.zarr", np.arange(2101, dtype=np.float32) * np.ones((5, 1), np.float32))
    levels = read_valid_levels("a.zarr")
    assert [level.shape for level in levels] == [(5, 2101), (3, 1051), (2, 526)]
    assert_array_equal(levels[1][-1, [0, 1, -1]], (0.5, 2.5, 2100))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_rejects_overwriting_group(zarr, zarr_format):
    group = zarr.create_group("g.zarr", zarr_format=zarr_format)
    for name in ("raw", "other"):
        group.create_array(name, data=OME_STACK[0, 0])
    if zarr_format == 2:
        zarr.consolidate_metadata("g.zarr")
    image_file = tva.read("g.zarr/raw")
    with pytest.raises(ValueError, match="raw, which is an input"):
        tva.write("g.zarr", image_file, overwrite=True)
    with pytest.raises(ValueError, match="also contains other, raw"):
        tva.write("g.zarr", OME_STACK[0, 0], overwrite=True)
    tva.write("g.zarr/new", OME_STACK[0, 0] / 2, like=image_file, keep_type=False)
    tva.write("g.zarr/image", OME_STACK[0, 0])
    group = zarr.open("g.zarr")
    assert sorted(group) == ["image", "new", "other", "raw"]
    assert_array_equal(group["new"], OME_STACK[0, 0] / 2)


def test_zarr_reads_bioformats2raw_images_as_series(zarr):
    zarr.create_group("a.zarr", zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for series in (0, 1):
        write_pyramid(f"a.zarr/{series}", "0.4", OME_STACK + series)
    with pytest.raises(ValueError, match="contains 2 series"):
        tva.read("a.zarr")
    tva.write("b.zarr", tva.read("a.zarr", series=1))
    assert_array_equal(read_valid_levels("b.zarr", "0.4")[0], OME_STACK + 1)


def test_zarr_axis_type_takes_precedence_over_name(zarr):
    kinds = {"when": "time", "z": "channel", "row": "space", "column": "space"}
    axes = [{"name": name, "type": kind} for name, kind in kinds.items()]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1] * 4}]}
    shared = [{"type": "scale", "scale": [1, 1, 3, 1]}]
    image = {"axes": axes, "datasets": [level], "coordinateTransformations": shared}
    attributes = {"ome": {"version": "0.5", "multiscales": [image]}}
    zarr.create_group("a.zarr", attributes=attributes).create_array("0", data=OME_STACK)
    assert (tva.read("a.zarr").axes, tva.read("a.zarr").spacing) == ("TCYX", (3, 1))


@pytest.mark.parametrize(("names", "axes"), [("time lat lon", "TYX"), ("member y x", "QYX")])
def test_zarr_infers_axes_from_dimension_names(zarr, names, axes):
    zarr.create_array("a.zarr", data=OME_STACK[0], dimension_names=names.split())
    assert tva.read("a.zarr").axes == axes


def test_zarr_round_trips_colour_and_alpha(rng):
    imagecodecs.imwrite("a.png", pixels := rng.integers(0, 255, (8, 9, 4), np.uint8))
    tva.write("a.zarr", tva.read("a.png"))
    assert_array_equal(read_valid_levels("a.zarr")[0], np.moveaxis(pixels, 2, 0))
    tva.write("b.png", tva.read("a.zarr"))
    assert_array_equal(imagecodecs.imread("b.png"), pixels)


def test_zarr_preserves_chunks_shards_and_attributes(zarr):
    layout = {"chunks": (4, 4), "shards": (8, 8), "fill_value": 7}
    zarr.create_array("a.zarr", data=OME_STACK[0, 0], attributes={"mine": 1}, **layout)
    tva.write("b.zarr", OME_STACK[0, 0] / 2, like="a.zarr", keep_type=False)
    array = zarr.open("b.zarr")
    assert {name: getattr(array, name) for name in layout} == layout
    assert array.attrs["mine"] == 1
    assert_array_equal(array, OME_STACK[0, 0] / 2)


@pytest.mark.parametrize(
    ("axes", "order", "shape"),
    [("CYXS", (0, 3, 1, 2), (6, 12, 14)), ("THYX", (0, 1, 2, 3), (2, 3, 12, 14))],
)
def test_ome_outputs_support_extra_axes(axes, order, shape):
    values = OME_STACK.transpose(np.argsort(order))
    photometric = "rgb" if "S" in axes else "minisblack"
    tifffile.imwrite("a.tif", values, photometric=photometric, metadata={"axes": axes})
    tva.write("b.zarr", tva.read("a.tif"))
    assert_array_equal(read_valid_levels("b.zarr")[0], OME_STACK.reshape(shape))
    tva.write("b.ome.tif", tva.read("a.tif"))
    validate_ome_tiff("b.ome.tif")
    assert_array_equal(tifffile.imread("b.ome.tif"), values)


@pytest.mark.parametrize(("dtype", "fill_value"), [("i2", -32768), ("f4", -3.4e38), ("f4", np.nan)])
def test_zarr_pyramid_excludes_missing_pixels(dtype, fill_value):
    values = np.full((4, 1030), 100, dtype)
    values[:, :5] = fill_value
    tva.write("a.zarr", tva.Picture(values, "YX", nodata=(values[0, 0].item(),)))
    assert_array_equal(read_valid_levels("a.zarr")[1], values[::2, 1::2])


def test_zarr_display_window_is_range_of_valid_floats(zarr):
    def read_windows(path):
        channels = zarr.open(path).attrs["ome"]["omero"]["channels"]
        return [[c["window"][key] for key in ("min", "start", "end", "max")] for c in channels]

    values = np.linspace([900, 5], [1100, 7], 42, dtype=np.float32).T.reshape(2, 6, 7)
    values[:, 3, 3] = np.nan, -9999
    tva.write("a.zarr", tva.Picture(values, "CYX", channels=("a", "b"), nodata=(-9999,)))
    read_valid_levels("a.zarr")
    assert read_windows("a.zarr") == [[900, 900, 1100, 1100], [5, 5, 7, 7]]
    values[0] += 1000
    values[1, 0, 0] = 6
    tva.write("b.zarr", values, like="a.zarr")
    assert read_windows("b.zarr") == [[1900, 1900, 2100, 2100], [5, 5, 7, 7]]


def test_zarr_step_without_unit_is_unknown(zarr):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    del axes[0]["unit"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 0.3, 0.3]}]}
    attributes = {"ome": {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}}
    zarr.create_group("a.zarr", attributes=attributes).create_array("0", data=OME_STACK[0])
    image_file = tva.read("a.zarr")
    assert image_file.voxel == pytest.approx({"Y": 3e-7, "X": 3e-7})
    assert (image_file.metric, image_file.spacing) == (True, (1, 1, 1))


def test_zarr_rejects_overwriting_one_pyramid_level():
    tva.write("a.zarr", values := np.ones((2, 1030), np.uint8))
    with pytest.raises(ValueError, match="one level of a pyramid"):
        tva.write("a.zarr/0", values + 1, like="a.zarr/0", overwrite=True)
