"""The conformance suite."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from tvarray.api.tv import solve_tv
from tvarray.backend import (
    Array,
    Backend,
    LayerParams,
    LayerState,
    Problem,
    Step,
    to_host,
    use_backend,
)
from tvarray.testing.cases import FILTER_CASES, PATCH_CASES, TV_CASES, FilterCase, TVCase

PORTABLE = Backend()
#: The maximum rounding error, as a fraction of the largest absolute value.
TOLERANCE = {"float32": 2e-5, "float64": 1e-12}
FISTA_STEPS = tuple(Step(1 - beta / 4, beta) for beta in np.linspace(0.1, 0.8, 11).tolist())
AVERAGED_STEPS = tuple(Step(2 / rate, rate - 1) for rate in np.linspace(0.9, 0.3, 11).tolist())

parametrize_tv = pytest.mark.parametrize("case", TV_CASES, ids=str)
parametrize_patches = pytest.mark.parametrize("case", PATCH_CASES, ids=str)
parametrize_layers = pytest.mark.parametrize("case", FILTER_CASES, ids=str)


class BackendConformance:
    """Checks every primitive of a backend against the portable code, run in float64.

    Subclass it under a name that starts with ``Test``, and set `backend`. Override `asarray` if
    the backend does not take NumPy arrays.
    """

    #: The name of an installed backend, or an instance.
    backend: str | Backend

    def asarray(self, array: np.ndarray) -> Array:
        """Convert `array` to the backend's array type."""
        return self.resolved_backend.asarray(array)

    @property
    def resolved_backend(self) -> Backend:
        with use_backend(np.zeros(()), self.backend) as backend:
            return backend

    def assert_matches_portable(
        self, dtype: str, run_case: Callable[..., Any], *args: Any, readonly_count: int = 99
    ) -> None:
        """Compare ``run_case(backend, *args)`` with the portable code's result.

        The first `readonly_count` arguments must not be modified.
        """
        backend_args = _map_arrays(args, lambda array: self.asarray(array.copy()))
        result = run_case(self.resolved_backend, *backend_args)
        expected = run_case(PORTABLE, *_map_arrays(args, lambda array: array.astype(float)))
        for index, (actual, desired) in enumerate(_match_arrays(result, expected)):
            label = f"Result {index}"
            assert actual.shape == desired.shape, f"{label} has the wrong shape."
            if actual.ndim > 2:  # Sums may be wider than images.
                assert actual.dtype == dtype, f"{label} has the wrong precision."
            atol = TOLERANCE[dtype] * max(1, np.abs(desired).max())
            np.testing.assert_allclose(actual, desired, 0, atol, equal_nan=False, err_msg=label)
        for after, before in _match_arrays(backend_args[:readonly_count], args[:readonly_count]):
            np.testing.assert_array_equal(after, before, "An argument was modified.")

    @parametrize_tv
    def test_operators(self, case: TVCase) -> None:
        def run_case(backend: Backend, problem: Problem, field: Array) -> Any:
            return (
                backend.extremes(problem.image),
                backend.gradient(problem.image, problem.spacing),
                backend.divergence(field, problem.spacing),
                backend.project_ball(field, problem.weight, problem.isotropic),
            )

        self.assert_matches_portable(case.dtype, run_case, *case.build_inputs())

    def test_extremes_keep_nan(self) -> None:
        image = np.zeros((2, 1, 5000), np.float32)
        image[1, 0, 4321] = np.nan
        result = to_host(self.resolved_backend.extremes(self.asarray(image)))
        np.testing.assert_array_equal(result, [[0, np.nan], [0, np.nan]])

    @parametrize_tv
    def test_dual_steps(self, case: TVCase) -> None:
        def run_case(backend: Backend, problem: Problem, field: Array) -> Any:
            results = [backend.dual_steps(problem, backend.dual_state(problem, None), ())]
            for steps in (FISTA_STEPS, AVERAGED_STEPS):
                state = backend.dual_state(problem, field)
                results.append(backend.dual_steps(problem, state, steps))
            return results

        self.assert_matches_portable(case.dtype, run_case, *case.build_inputs())

    @pytest.mark.parametrize("steps", [FISTA_STEPS, AVERAGED_STEPS], ids=["FISTA", "averaged"])
    @pytest.mark.parametrize("case", [TV_CASES[4], TV_CASES[9]], ids=str)
    def test_steps_may_come_in_any_chunks(self, case: TVCase, steps: tuple[Step, ...]) -> None:
        def run_case(backend: Backend, problem: Problem) -> Any:
            state = backend.dual_state(problem, None)
            for chunk in [steps] if backend is PORTABLE else [steps[:2], (), steps[2:]]:
                state, sums = backend.dual_steps(problem, state, chunk)
            return state, sums

        self.assert_matches_portable(case.dtype, run_case, case.build_inputs()[0])

    @pytest.mark.parametrize("case", [TV_CASES[6], PATCH_CASES[0]], ids=str)
    def test_items_that_are_not_active_keep_their_state(self, case: TVCase) -> None:
        active = np.arange(case.shape[0]) % 5 == 1

        def run_case(backend: Backend, problem: Problem, field: Array) -> Any:
            state, _ = backend.dual_steps(
                problem, backend.dual_state(problem, field), FISTA_STEPS[:1]
            )
            state, sums = backend.dual_steps(problem, state, FISTA_STEPS[:3], active)
            return state.dual, state.result, to_host(sums)[:, active]

        self.assert_matches_portable(case.dtype, run_case, *case.build_inputs())

    def test_arguments_may_have_any_strides(self) -> None:
        def run_case(backend: Backend, problem: Problem, field: Array) -> Any:
            problem = replace(problem, image=problem.image.mT, weight=problem.weight.mT)
            result = backend.dual_steps(problem, backend.dual_state(problem, field.mT), FISTA_STEPS)
            return result, backend.divergence(field[..., 1:, ::2], problem.spacing)

        self.assert_matches_portable("float32", run_case, *PATCH_CASES[2].build_inputs())

    @parametrize_patches
    def test_vertex(self, case: TVCase) -> None:
        def run_case(backend: Backend, problem: Problem, field: Array) -> Any:
            dual = backend.dual_state(problem, field).dual
            return backend.vertex_curvature(problem, dual), backend.vertex_step(problem, dual, 0.3)

        self.assert_matches_portable(case.dtype, run_case, *case.build_inputs())

    def test_a_flat_patch_has_no_vertex(self) -> None:
        problem, field = PATCH_CASES[0].build_inputs()
        flat = replace(problem, image=np.ones_like(problem.image))
        self.assert_matches_portable(
            "float32", lambda b, *args: b.vertex_step(*args, 1.0), flat, 0 * field, readonly_count=1
        )

    def test_project_psd(self) -> None:
        def run_case(backend: Backend, matrix: Array) -> Any:
            factor = backend.project_psd(matrix)
            return factor @ factor.T

        matrix = np.random.default_rng(0).standard_normal((9, 9)).astype(np.float32)
        self.assert_matches_portable("float32", run_case, matrix + matrix.T)

    @pytest.mark.parametrize("case", [TV_CASES[1], *PATCH_CASES[1:]], ids=str)
    def test_local_features(self, case: TVCase) -> None:
        def run_case(backend: Backend, problem: Problem, taps: Array, slopes: Array) -> Any:
            image = problem.image
            return (
                backend.gradient_energy(image, problem.spacing),
                [backend.smooth(image, axis, taps) for axis in range(2, image.ndim)],
                backend.ramp_sum(image * image, slopes, taps[:6]),
            )

        rng = np.random.default_rng(0)
        taps, slopes = rng.normal(0.1, 0.3, 13), rng.normal(0.2, 0.5, (5, case.shape[1] + 1))
        self.assert_matches_portable(
            case.dtype,
            run_case,
            case.build_inputs()[0],
            *(a.astype(case.dtype) for a in (taps, slopes)),
        )

    @parametrize_layers
    def test_filtering(self, case: FilterCase) -> None:
        def run_case(backend: Backend, image: Array, bank: Array, dual: Array) -> Any:
            return (
                [backend.analyse(image, bank, onto) for onto in (None, dual)],
                [backend.synthesise(dual, bank, onto) for onto in (None, image)],
                backend.filter_gradient(image, dual),
                backend.combine(1.5, dual, -0.5, dual * dual),
                backend.frame(dual),
            )

        self.assert_matches_portable(case.dtype, run_case, *case.build_inputs()[:3])

    @parametrize_layers
    def test_layer(self, case: FilterCase) -> None:
        def run_case(
            backend: Backend, image: Array, bank: Array, dual: Array, threshold: Array, gate: Any
        ) -> Any:
            scratch_gates = [gate and gate._replace(activity=k * gate.activity) for k in (1, 2)]
            return (
                backend.layer(image, bank, dual, threshold, gate, keep=True),
                backend.layer(image, bank, None, threshold, scratch_gates[0], keep=False)[:2],
                backend.layer(image, bank, 2 * dual, threshold, scratch_gates[1], keep=False)[:2],
            )

        self.assert_matches_portable(case.dtype, run_case, *case.build_inputs())

    @parametrize_layers
    def test_advance(self, case: FilterCase) -> None:
        def run_case(backend: Backend, state: LayerState, params: LayerParams) -> Any:
            scratch_state = state._replace(ahead=2 * state.ahead)
            initial_state = LayerState(*state[:2])
            return (
                backend.advance(state, params, state.image, keep=True),
                backend.advance(state, params._replace(momentum=0.4), None, keep=True),
                backend.advance(initial_state, params, None, keep=False)[:4],
                backend.advance(scratch_state, params, state.image, keep=False)[:4],
            )

        self.assert_matches_portable(case.dtype, run_case, *case.build_layer())

    @pytest.mark.parametrize("items", [1, 2, 6])
    def test_overlap(self, items: int) -> None:
        def run_case(backend: Backend, slabs: Array) -> Any:
            return [backend.overlap(2 * slabs, items, onto) for onto in (None, slabs)]

        self.assert_matches_portable(
            "float32", run_case, FilterCase((6, 4, 5, 7), 1, 1).build_inputs()[0]
        )

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_matmul(self, dtype: str) -> None:
        def run_case(backend: Backend, left: Array, right: Array) -> Any:
            pairs = (left, right), (right.mT, left.mT), (left[0, ...], right), (left, right[0, ...])
            return [backend.matmul(*pair) for pair in (*pairs, (left, right[0, :, 0]))]

        rng = np.random.default_rng(0)
        shapes = (3, 5, 37), (3, 37, 20)
        self.assert_matches_portable(
            dtype, run_case, *(rng.normal(size=shape).astype(dtype) for shape in shapes)
        )

    @pytest.mark.parametrize("shape", [(3, 2, 64), (2, 131)])
    def test_sort(self, shape: tuple[int, ...]) -> None:
        rows = np.random.default_rng(0).integers(-20, 20, shape).astype(np.float32)
        np.testing.assert_array_equal(
            to_host(self.resolved_backend.sort(self.asarray(rows))), np.sort(rows)
        )

    def test_replayed_results_are_their_own(self) -> None:
        def compute_outputs(array: Array) -> list[Array]:
            return [self.resolved_backend.combine(2, array, 1, array * array), -array[0, :]]

        inputs = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
        results = [
            self.resolved_backend.replayed(compute_outputs, compute_outputs, self.asarray(x))
            for x in inputs
        ]
        for x, (polynomial, row) in zip(inputs, results, strict=True):
            np.testing.assert_array_equal(to_host(polynomial), 2 * x + x**2)
            np.testing.assert_array_equal(to_host(row), -x[0])

    def test_a_repeated_function_sees_each_vector(self) -> None:
        def compute_outputs(vector: Array) -> list[Array]:
            return [self.resolved_backend.combine(2, vector, 1, vector * vector), vector[::2]]

        repeated = self.resolved_backend.repeated(compute_outputs)
        for values in np.arange(15, dtype=np.float32).reshape(3, 5):
            expected = [*(2 * values + values**2), *values[::2]]
            np.testing.assert_array_equal(to_host(repeated(self.asarray(values))), expected)

    @parametrize_layers
    def test_layer_gradient(self, case: FilterCase) -> None:
        def run_case(backend: Backend, z: Array, threshold: Array, gate: Any) -> Any:
            grad_activity = gate and 1 - gate.activity
            return backend.layer_gradient(z, threshold, gate, z * z - 1, grad_activity)

        self.assert_matches_portable(case.dtype, run_case, *case.build_inputs()[2:])

    def test_solves_a_step_edge(self) -> None:
        """The exact solution shifts each side of the edge by weight / width = 0.1."""
        edge = np.tile(np.repeat(np.arange(2, dtype=np.float32), 4), (5, 1))
        solution = solve_tv(self.asarray(edge), 0.4, backend=self.backend, max_iter=1000)
        assert solution.backend == self.resolved_backend.name
        distance = np.sqrt(np.mean((to_host(solution.image) - (0.1 + 0.8 * edge)) ** 2))
        assert distance <= to_host(solution.error_bound) <= 0.02 * 0.101


def _map_arrays(value: Any, convert: Callable[[np.ndarray], Array]) -> Any:
    """Apply `convert` to every array in nested tuples and records."""
    if isinstance(value, Problem):
        return Problem(*_map_arrays(tuple(vars(value).values()), convert))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_map_arrays(element, convert) for element in value)
    return convert(value) if isinstance(value, np.ndarray) else value


def _match_arrays(first: Any, second: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(zip(_collect_arrays(first), _collect_arrays(second), strict=True))


def _collect_arrays(value: Any) -> list[np.ndarray]:
    """Return every array in nested sequences and records, on the host."""
    if isinstance(value, Problem):
        return _collect_arrays(tuple(vars(value).values()))
    if isinstance(value, tuple | list):
        return [array for element in value for array in _collect_arrays(element)]
    return [to_host(value)] if hasattr(value, "shape") else []
