"""The sections that the deconvolution figure displays."""

import numpy as np
import pytest
from PIL import Image

import tvarray as tva
from tvarray.plotting import deconvolution_figure
from tvarray.plotting.deconvolution_figure import save_deconvolution_figure
from tvarray.storage.lazy_array import LazyArray


@pytest.mark.parametrize("axes", ["ZYX", "XYZ"])
def test_sections_pass_through_structure(axes, monkeypatch):
    values, rows = np.zeros((11, 24, 48)), []
    values[3:5, 6:9, 30:34] = 1
    values[3, 6, 34] = 1
    image = tva.Picture(values, "ZYX", voxel={"Z": 2, "Y": 1, "X": 1}).reorder_axes(axes)
    monkeypatch.setattr(deconvolution_figure, "save_panels", lambda _, *r, **__: rows.extend(r))
    result = LazyArray(
        image.shape,
        values.dtype,
        lambda key: image.values[tuple(slice(s.start, s.stop) for s in key)],
    )
    save_deconvolution_figure(None, image, result, np.ones((1, 1, 1)), "")
    for row, label, plane, height in zip(
        rows, ["xy, Z = 3", "xz, Y = 6"], [values[3], values[:, 6]], [8, 16], strict=True
    ):
        assert label in next(iter(row))
        _, result, psf = row.values()
        assert np.array_equal(result[::height, ::8] > 0, plane > 0)
        assert np.argwhere(psf[::height, ::8]).tolist() == [[len(plane) // 2, 24]]


@pytest.mark.parametrize(
    ("axes", "shape", "row_count"),
    [("X", (96,), 1), ("YXS", (96, 96, 3), 1), ("TCYX", (3, 6, 96, 96), 4)],
)
def test_figure_supports_other_layouts(axes, shape, row_count, rng, tmp_path):
    values = rng.normal(size=shape)
    values.flat[5] = np.nan
    image = tva.Picture(values, axes, colour="S" in axes)
    psf = np.ones([3 if axis in "YX" else 1 for axis in axes])
    save_deconvolution_figure(tmp_path / "a.png", image, values, psf, "")
    panel_height = 384 if "Y" in axes else 128
    assert Image.open(tmp_path / "a.png").height == row_count * (panel_height + 22)
