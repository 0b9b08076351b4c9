"""The axes, units and display settings of napari layers, without a window."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import requirements


def make_region(shape=(5, 6, 7), **attributes):
    image_class = requirements.require_module("napari.layers").Image
    from tvarray_napari.layers import LayerRegion

    values = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    return LayerRegion.from_layer(image_class(values, rgb=False, **attributes), "")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("y x c", "YXC"),
        ("x y z t", "XYZT"),
        ("plane row col", "ZYX"),
        ("channel time", "CX"),
        ("angle y x", "QYX"),
        ("-5 -4 -3 -2 -1", "QTZYX"),
        ("c -3 -2 -1", "CZYX"),
        ("-4 c -2 -1", "TCYX"),
        ("-4 t -2 -1", "QTYX"),
    ],
)
def test_labels_select_letters(labels, expected):
    assert make_region((3,) * len(expected), axis_labels=labels.split()).letters == expected


def test_labels_without_space_or_time_are_rejected():
    with pytest.raises(ValueError, match=r"\('batch', 'c'\) is space or time"):
        make_region((5, 6), axis_labels=("batch", "c"))


def test_units_select_time_axis():
    assert make_region(units=("ms", "um", "um")).letters == "TYX"
    assert make_region((2, 3, 5, 6), units=("pixel", "pixel", "um", "um")).letters == "TZYX"


def test_units_are_converted_for_each_axis():
    region = make_region(scale=(0.3, 100, 100), units=("um", "nm", "nm"))
    assert region.get_axis_arguments()["spacing"] == pytest.approx([3, 1, 1])
    assert region.get_spacing_um() == pytest.approx([0.3, 0.1, 0.1])


def test_step_without_unit_is_unknown_among_lengths():
    region = make_region(scale=(1, 100, 100), units=("pixel", "nm", "nm"))
    assert (region.letters, region.get_axis_arguments()["spacing"]) == ("ZYX", None)
    with pytest.raises(ValueError, match=r"length unit for each spatial axis, got \['pixel'"):
        region.get_spacing_um()


def test_psf_layer_is_matched_by_label_and_unit():
    region = make_region(axis_labels=tuple("xyz"), scale=(0.1, 0.1, 0.3), units="um")
    unlabelled = make_region().layer
    assert_array_equal(region.read_psf(unlabelled), unlabelled.data.T)
    labelled = make_region(axis_labels=tuple("zyx"), scale=(300, 100, 100), units="nm").layer
    assert_array_equal(region.read_psf(labelled), labelled.data)
    labelled.units = "um"
    with pytest.raises(ValueError, match="Resample it"):
        region.read_psf(labelled)


def test_result_keeps_display_settings():
    region = make_region(blending="additive", opacity=0.5, rendering="average")
    result = region.make_result_layer(region.read_values(), "result")
    assert (result.blending, result.opacity, result.rendering) == ("additive", 0.5, "average")
