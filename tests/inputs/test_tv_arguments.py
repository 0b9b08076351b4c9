"""Validation of the arguments of `denoise_tv` and `solve_tv`."""

import numpy as np
import pytest

import tvarray as tva
from tests.support.samples import STEP
from tvarray.tv.memory_store import BUFFER_LENGTH
from tvarray_numpy.backend import NumpyBackend

EDGE = np.tile(STEP, (5, 1))


@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_denoise_tv_rejects_infinite_values(each_library, value):
    image = EDGE.copy()
    image[2, 3] = image[4, 0] = value
    with pytest.raises(ValueError, match=r"2 of 40, the first at index \(2, 3\).*inpaint"):
        tva.denoise_tv(each_library.array(image), 0.4, tol=1e-3, backend=each_library.backend)


def test_denoise_tv_ignores_masked_values():
    result = tva.denoise_tv(np.ma.masked_equal(EDGE, 1), 0.4)
    np.testing.assert_array_equal(result.mask, EDGE == 1)
    np.testing.assert_array_equal(result.data, EDGE)


def test_denoise_tv_rejects_oversized_input():
    buffer_bytes = 4 * BUFFER_LENGTH * NumpyBackend().threads
    with pytest.raises(MemoryError, match=f"needs {32 * 10**15 + buffer_bytes:,} bytes"):
        tva.denoise_tv(np.broadcast_to(np.uint8(0), (10**5,) * 3), 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": -1}, "weight must be a finite number, at least 0, got -1"),
        ({"weight": np.full((5, 8), np.nan)}, "weight must be a finite number.*nan"),
        ({"weight": "1"}, "weight must be an array of numbers"),
        ({"weight": np.ones(8)}, r"as many axes as the image.*\(5, 8\), got shape \(8,\)"),
        ({"weight": np.arange(5.0)[:, None], "channel_axis": 0}, "must not vary across coupled"),
        ({"weight": None, "tol": None}, "weight is required with tol=None"),
        ({"norm": "l1"}, "norm must be 'isotropic' or 'anisotropic', got 'l1'"),
        ({"axes": (0, 0)}, "distinct axes"),
        ({"axes": 2}, r"axes must name an axis of shape \(5, 8\), got 2"),
        ({"axes": 1, "channel_axis": -1}, "other than channel_axis"),
        ({"channel_axis": 0.5}, "channel_axis must be given as integers"),
        ({"spacing": (1, 2, 3)}, "spacing must give a step for each"),
        ({"spacing": 0}, "spacing must be a finite number, above 0"),
        ({"bounds": (1, 0)}, "lower <= upper"),
        ({"bounds": 1}, r"bounds must be \(lower, upper\)"),
        ({"bounds": (0, 1), "image": EDGE * 1j}, "bounds must be None for a complex image"),
        ({"tol": -1}, "tol must be"),
        ({"max_iter": 2.5}, "max_iter must be an integer"),
        ({"backend": "gpu"}, "backend must be one of.*got 'gpu'"),
        ({"image": np.zeros((5, 5, 3))}, r"channel_axis=-1 for colour, or axes=\(0, 1, 2\)"),
        ({"image": np.zeros((3, 5, 5))}, "channel_axis=0 for colour"),
        ({"image": "photo.png"}, "image must be an array of numbers, got str"),
        ({"image": 1.0}, "one or more distinct axes"),
    ],
)
def test_denoise_tv_rejects_invalid_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tva.denoise_tv(**{"image": EDGE, "weight": 0.4} | arguments)


def test_solve_tv_rejects_mismatched_start():
    with pytest.raises(ValueError, match=r"shape \(2, 5, 8\), got.*\(1, 8\)"):
        tva.solve_tv(EDGE, 0.4, start=tva.solve_tv(STEP, 0.4))
    with pytest.raises(TypeError, match="start must be a Solution"):
        tva.solve_tv(EDGE, 0.4, start=EDGE)
