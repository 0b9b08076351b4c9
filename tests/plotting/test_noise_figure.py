"""The plots of a noise model."""

from unittest.mock import patch

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import tvarray as tva
from tvarray.plotting.noise_figure import save_noise_figure


@pytest.mark.parametrize("axes", ["YX", "XY"])
def test_sigma_map_is_drawn_with_x_horizontal(tmp_path, axes):
    values, factors = np.zeros((20, 30)), np.array([[1.0, 3.0]])
    if axes == "XY":
        values, factors = values.T, factors.T
    image, noise = tva.Picture(values, axes), tva.Noise(2, field=factors)
    with patch.object(Figure, "savefig", autospec=True) as savefig:
        save_noise_figure(tmp_path / "noise.png", image, noise)
    (heat_map,) = savefig.call_args.args[0].axes[2].images
    assert heat_map.get_extent() == [0, 30, 20, 0]
    assert_allclose(heat_map.get_array()[[0, -1]][:, [0, -1]], [[2, 6], [2, 6]])
