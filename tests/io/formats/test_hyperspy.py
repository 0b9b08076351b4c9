"""HyperSpy files."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support.requirements import require_module

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def write_signal(names, navigation_count, title="__unnamed__", units=None):
    """Add a signal to a.hspy, and return its values. The step of axis i is i + 1."""
    shape = (5, 6, 7, 8)[: len(names)]
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    with require_module("h5py").File("a.hspy", "a") as file:
        group = file.create_group(f"Experiments/{title}")
        group["data"], group["metadata/Signal/variance"] = values, values + 1
        for index, name in enumerate(names):
            group.create_group(f"axis-{index}").attrs.update(
                name=name or "_None_",
                navigate=index < navigation_count,
                scale=index + 1.0,
                units=units[index] if units else "_None_",
            )
    return values


@pytest.mark.parametrize(
    ("names", "navigation_count", "axes"),
    [
        (["", ""], 0, "YX"),
        (["", "", ""], 1, "QYX"),
        (["time", "y", "x"], 1, "TYX"),
        (["z", "height", "width"], 1, "ZYX"),
        (["y", "x", "Energy loss"], 2, "YXC"),
        (["", "", ""], 2, "YXC"),
        (["x", "Energy"], 1, "QX"),
        (["y", "x", "qy", "qx"], 2, "QQYX"),
        (["x", "y"], 2, "XY"),
    ],
)
def test_hyperspy_axes_follow_navigation_and_names(names, navigation_count, axes):
    values = write_signal(names, navigation_count)
    image_file = tva.read("a.hspy")
    assert_array_equal(image_file, values)
    assert (image_file.axes, set(image_file.spacing)) == (axes, {1})


def test_hyperspy_units_are_converted():
    write_signal(["time", "y", "x"], 1, units=["ms", "nm", "µm"])
    image_file = tva.read("a.hspy")
    assert image_file.voxel == pytest.approx({"Y": 2e-9, "X": 3e-6}, rel=1e-9, abs=0)
    assert (image_file.metric, image_file.interval) == (True, 1e-3)


def test_hyperspy_signals_are_series():
    write_signal(["y", "x"], 0, "first")
    values = write_signal(["z", "y", "x"], 1, "second")
    with pytest.raises(ValueError, match="0 is first, 1 is second"):
        tva.read("a.hspy")
    assert_array_equal(tva.read("a.hspy", series="second"), values)
