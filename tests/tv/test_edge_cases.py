"""Edge cases of TV denoising, compared with their exact solutions."""

import itertools
import os
import tracemalloc
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.samples import STEP, add_noise, load_camera
from tvarray.backend import to_host

EDGE = np.tile(STEP, (5, 1))


def run_solver(library, image, weight, **options):
    array = library.array(image)
    result = tva.denoise_tv(array, weight, backend=library.backend, **{"tol": 1e-3} | options)
    assert (type(result), result.device, result.shape) == (type(array), array.device, array.shape)
    return to_host(result)


def assert_step_shrunk(result, image, shift, scale=1.0):
    assert_allclose(result / scale, shift + (1 - 2 * shift) * image, atol=1e-3)


@pytest.mark.parametrize(("weight", "shift"), [(0.4, 0.1), (0.8, 0.2), (3, 0.5), (1e30, 0.5)])
def test_weight_shrinks_step_by_closed_form_amount(library, weight, shift):
    assert_step_shrunk(run_solver(library, EDGE, weight), EDGE, shift)


def test_step_is_solved_in_each_library(each_library):
    assert_step_shrunk(run_solver(each_library, EDGE, 0.4, tol=5e-3), EDGE, 0.1)


@pytest.mark.parametrize("offset", [0, 1000.1])
def test_zero_weight_returns_copy_of_input(library, offset):
    image = add_noise(EDGE + offset, 0.1)
    result = run_solver(library, image, 0)
    assert_array_equal(result, image)
    assert not np.shares_memory(tva.denoise_tv(image, 0), image)


def test_spacing_and_coupled_channels_scale_shrinkage(library):
    assert_step_shrunk(run_solver(library, EDGE, 0.4, spacing=2), EDGE, 0.05)
    four_channels = np.stack([EDGE] * 4, axis=-1)
    assert_step_shrunk(
        run_solver(library, four_channels, 0.4, channel_axis=-1), four_channels, 0.05
    )


def test_square_batch_uses_per_item_weights(library):
    batch, weights = np.tile(STEP, (8, 1)), np.linspace(0, 1.4, 8)[:, None]
    assert_step_shrunk(
        run_solver(library, batch, library.array(weights), axes=1), batch, weights / 4
    )


def test_item_result_is_independent_of_batch(library):
    images = np.stack(
        [
            add_noise(load_camera(20), 10),
            add_noise(load_camera(20), 1) + 1e4,
            1e-12 * load_camera(20),
        ]
    )
    weights = np.float32([3, 300, 1e-11])[:, None, None]
    combined = tva.solve_tv(library.array(images), weights, axes=(1, 2))
    assert len(set(to_host(combined.iterations))) == 3
    for index, (image, weight) in enumerate(zip(images, weights, strict=True)):
        separate = tva.solve_tv(library.array(image), weight)
        assert_allclose(to_host(combined.image)[index], to_host(separate.image), rtol=1e-6)
        assert to_host(combined.iterations)[index] == to_host(separate.iterations)


def test_scalar_and_array_weights_agree(library):
    weights = [
        np.float64(1),
        np.array(1.0),
        library.array(np.float32(1)),
        np.ones((5, 8)),
        np.ones((5, 1), int),
    ]
    expected = run_solver(library, EDGE, 1)
    for weight in weights:
        result = run_solver(library, EDGE, weight)
        assert result.dtype == np.float32
        assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("input_dtype", "result_dtype"),
    [
        ("?", "f4"),
        ("i1", "f4"),
        ("u2", "f4"),
        ("f2", "f4"),
        ("i4", "f8"),
        ("u8", "f8"),
        ("c8", "c8"),
        (">f4", "f4"),
        ("g", "f8"),
    ],
)
def test_result_dtype_follows_input_dtype(input_dtype, result_dtype):
    result = tva.denoise_tv(EDGE.astype(input_dtype), 1, tol=1e-3)
    assert result.dtype == result_dtype
    assert_step_shrunk(result, EDGE, 0.25)


def test_integers_are_not_rescaled(library):
    image = (255 * EDGE).astype(np.uint8)
    assert_step_shrunk(run_solver(library, image, 102), EDGE, 0.1, 255)
    with pytest.warns(UserWarning, match=r"scikit-image is 25\.5"):
        assert_allclose(run_solver(library, image, 0.1)[0, 0], 0.025, atol=1e-3)


@pytest.mark.parametrize("tol", [1e-3, None])
@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e4), (3e38, -0.5)])
def test_solver_handles_extreme_magnitudes(library, scale, offset, tol):
    image = (scale * (EDGE.astype(float) + offset)).astype(np.float32)
    result = run_solver(library, image, 0.4 * scale, tol=tol, max_iter=1000).astype(float)
    assert_step_shrunk(result / scale - offset, EDGE, 0.1)


def test_result_is_equivariant_to_complex_phase(each_library):
    phase = np.complex64(np.exp(0.7j))
    assert_step_shrunk(run_solver(each_library, phase * EDGE, 0.4, tol=5e-3), EDGE, 0.1, phase)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_result_is_independent_of_axis_order(library, order):
    volume = np.broadcast_to(STEP[:, None], (5, 8, 11)).transpose(order)
    assert_step_shrunk(run_solver(library, volume, 0.4), volume, 0.1)


def test_solver_handles_short_and_empty_axes(library):
    assert_array_equal(
        run_solver(library, STEP.reshape(1, 8, 1), 0.4).ravel(), run_solver(library, STEP, 0.4)
    )
    assert_step_shrunk(run_solver(library, np.float32([0, 1]), 0.1), np.array([0, 1]), 0.1)
    assert run_solver(library, np.float32([[5]]), 1, bounds=(None, 2)) == 2
    empty = tva.solve_tv(library.array(np.zeros((0, 5, 6))), 1, axes=(1, 2))
    assert (empty.image.shape, empty.dual.shape, empty.converged.shape) == (
        (0, 5, 6),
        (2, 0, 5, 6),
        (0,),
    )


@pytest.mark.parametrize("width", [15, 16, 17, 31, 33, 127, 129])
def test_solver_handles_widths_near_vector_and_tile_sizes(library, width):
    image = np.tile(np.arange(width) >= 3, (2, 1))
    assert_allclose(
        run_solver(library, image, 0.3), np.where(image, 1 - 0.3 / (width - 3), 0.1), atol=1e-3
    )


@pytest.mark.parametrize("axes", [1, (0, 1)])
def test_solver_handles_over_65535_items_or_rows(library, axes):
    assert_step_shrunk(
        run_solver(library, np.tile(STEP, (66_000, 1)), 0.4, axes=axes, tol=5e-3)[-1], STEP, 0.1
    )


@pytest.mark.skipif(not os.environ.get("TVARRAY_HUGE"), reason="needs 18 GB; set TVARRAY_HUGE=1")
def test_divergence_handles_indices_beyond_int32():
    field = np.zeros((1, 2**15 + 1, 2**16), np.float32)
    field[0, -1, -3] = 1
    assert_array_equal(tva.divergence(field, axes=1)[-1, -4:], [0, 1, -1, 0])


def test_result_is_independent_of_memory_layout(tmp_path, rng):
    image = rng.normal(size=(9, 20)).astype(np.float32)
    np.save(tmp_path / "image.npy", image)
    unaligned = np.frombuffer(b" " + image.tobytes(), np.float32, offset=1).reshape(9, 20)
    views = [image[::2, 1::3], image[::-1], image.T, np.broadcast_to(image[0], (4, 20)), unaligned]
    for view in [*views, np.load(tmp_path / "image.npy", mmap_mode="r"), np.ma.array(image)]:
        result = tva.denoise_tv(view, 0.5)
        assert type(result) is (np.ma.MaskedArray if np.ma.isMaskedArray(view) else np.ndarray)
        assert_array_equal(result, tva.denoise_tv(np.array(view, order="C"), 0.5))


def test_constant_image_is_unchanged(library):
    for value in (0, 3.3, -1e30):
        assert_array_equal(
            run_solver(library, np.full((4, 5), value, np.float32), 1), np.float32(value)
        )


def test_wide_step_matches_closed_form(library):
    step = np.repeat(STEP, 16)
    assert_step_shrunk(run_solver(library, step, 6.4), step, 0.1)


def test_infeasible_start_is_projected_and_not_modified(library):
    start = tva.solve_tv(library.array(EDGE), 0.8)
    dual = to_host(start.dual).copy()
    assert_step_shrunk(
        to_host(tva.solve_tv(library.array(EDGE), 0.4, start=start, tol=1e-3).image), EDGE, 0.1
    )
    assert_array_equal(to_host(start.dual), dual)
    with pytest.raises(FrozenInstanceError):
        start.image = None


def test_converged_start_takes_zero_steps(library):
    image, options = library.array(add_noise(load_camera(32), 20) + 5000), {"spacing": (0.1, 0.2)}
    solution = tva.solve_tv(image, 2, tol=0.01, **options)
    assert int(tva.solve_tv(image, 2, start=solution, **options).iterations) == 0


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 0), ("u2", 100), ("u2", 30_000)])
@pytest.mark.parametrize("function", [tva.denoise_tv, tva.solve_tv])
def test_peak_memory_is_at_most_36_bytes_per_voxel(function, dtype, offset):
    volume = add_noise(np.full((64, 64, 64), offset), 10).astype(dtype)
    function(volume, 5, spacing=(2, 1, 1))  # Exclude the memory for compilation.
    tracemalloc.start()
    function(volume, 5, spacing=(2, 1, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / volume.size <= 36


def test_short_rows_preserve_axis_order_of_solution(rng):
    image, weight = rng.normal(size=(60, 5, 2)), rng.uniform(0.1, 0.5, (60, 5, 1))
    options = {"channel_axis": -1, "spacing": (2, 1)}
    solution = tva.solve_tv(image, weight, **options)
    assert_allclose(solution.image, image + tva.divergence(solution.dual, **options), atol=1e-12)
    assert (np.linalg.norm(solution.dual, axis=(0, 3)) <= weight[..., 0] + 1e-12).all()
    assert tva.solve_tv(image, weight, start=solution, **options).iterations == 0
