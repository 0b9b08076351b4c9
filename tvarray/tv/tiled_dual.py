"""The dual field of a tiled image, stored in scratch files, and the per-tile operations on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tvarray.arrays.boxes import Box, compute_intersection, get_box_shape, replace_span, to_slices
from tvarray.backend import Array, Problem, State, Step, convert_like, get_namespace, to_host
from tvarray.backend.stencil import compute_gap_sums, slice_axis
from tvarray.tiling.scratch import ScratchStore
from tvarray.tiling.tiled_image import Tile
from tvarray.tv.memory_store import to_float64

ProblemBuilder: TypeAlias = Callable[[Tile], Problem]

#: The halos that `TiledDual.compute_result` and `TiledDual.compute_sums` need.
RESULT_HALO, SUMS_HALO = 1, 2
#: `compute_gap_sums` allocates about 12 temporaries, so it is applied to slabs of this size.
SLAB_PIXELS = 2**16


@dataclass(frozen=True)
class TiledDual:
    """The dual of the problem that `build_problem` returns for each tile.

    Attributes
    ----------
    step_count : the steps so far, which identify its files. None for the initial zero dual.
    has_momentum : whether `State.ahead` differs from the dual, and is stored too
    is_float64 : whether to compute in float64, regardless of the image's dtype
    """

    build_problem: ProblemBuilder
    scratch: ScratchStore
    step_count: int | None = None
    has_momentum: bool = False
    is_float64: bool = False

    def take_steps(self, target: "TiledDual", steps: Sequence[Step], tile: Tile) -> None:
        """Take `steps` on the tile's window, and write its box to `target`."""
        problem, window = self._get_problem(tile), tile.window
        if self.step_count is None:
            state = tile.backend.dual_state(problem, None)
        else:
            dual = self._read_field("dual", window, problem.image)
            problem = self._add_boundary_flux(problem, dual, window)
            ahead = self._read_field("ahead", window, dual) if self.has_momentum else 1.0 * dual
            result = get_namespace(dual).zeros_like(problem.image)
            state = State(_clear_far_edges(dual), _clear_far_edges(ahead), result)
        state = tile.backend.dual_steps(problem, state, steps)[0]
        target._write_field("dual", state.dual, tile)
        if target.has_momentum:
            target._write_field("ahead", state.ahead, tile)

    def compute_result(self, tile: Tile) -> Array:
        """Return the primal result. It is invalid at the outermost pixels of the window."""
        return self._load_state(self._get_problem(tile), tile).result

    def compute_divergence(self, tile: Tile, spacing: tuple[float, ...]) -> Array:
        """Return the dual's divergence. It is invalid at the outermost pixels of the window."""
        return tile.backend.divergence(self._read_field("dual", tile.window, tile.image), spacing)

    def compute_sums(self, tile: Tile) -> np.ndarray:
        """Return the five sums of `Backend.dual_steps` over the box, and then ``Σ weight²``."""
        problem, totals = self._get_problem(tile), np.zeros(6)
        dual, _, result = self._load_state(problem, tile)
        (box_start, box_stop), window = tile.box[0], tile.window
        thickness = max(1, SLAB_PIXELS // math.prod(get_box_shape(tile.box[1:])))
        for start in range(box_start, box_stop, thickness):
            stop = min(start + thickness, box_stop)
            slab = replace_span(tile.box, 0, start, stop)
            support = compute_intersection(window, replace_span(window, 0, start, stop + 1))
            gradient = tile.backend.gradient(result[to_slices(support, window)], problem.spacing)
            gradient, key = gradient[to_slices(slab, support)], to_slices(slab, window)
            weight = problem.weight[key] if problem.mapped else problem.weight
            slab_problem = replace(problem, image=problem.image[key], weight=weight)
            sums = compute_gap_sums(slab_problem, dual[key], result[key], gradient)
            mean_square = float(get_namespace(weight).mean(weight**2))
            totals += [*to_host(sums)[:, 0], mean_square * math.prod(get_box_shape(slab))]
        return totals

    def remove_files(self) -> None:
        for name in ("dual", "ahead"):
            self.scratch.remove_array(f"{name}{self.step_count}")

    def _get_problem(self, tile: Tile) -> Problem:
        problem = self.build_problem(tile)
        return to_float64(problem) if self.is_float64 else problem

    def _load_state(self, problem: Problem, tile: Tile) -> State:
        dual = _clear_far_edges(self._read_field("dual", tile.window, problem.image))
        state = State(dual, dual, get_namespace(dual).zeros_like(problem.image))
        return tile.backend.dual_steps(problem, state, ())[0]

    def _add_boundary_flux(self, problem: Problem, dual: Array, window: Box) -> Problem:
        """Add the dual's flux through the window's faces to the image, fixing it for this round.

        Setting that flux to zero would cause a boundary error as large as the weight.
        """
        image = 1.0 * problem.image
        for axis, ((start, _), step) in enumerate(zip(window, problem.spacing, strict=True)):
            outflow = slice_axis(dual[axis, ...], 2 + axis, -1, None)
            slice_axis(image, 2 + axis, -1, None)[...] += outflow / step
            if start:
                inflow = self._read_field(
                    "dual", replace_span(window, axis, start - 1, start), dual
                )
                slice_axis(image, 2 + axis, 0, 1)[...] -= inflow[axis, ...] / step
        return replace(problem, image=image)

    def _read_field(self, name: str, box: Box, prototype: Array) -> Array:
        return convert_like(self.scratch.read_box(f"{name}{self.step_count}", box), prototype)

    def _write_field(self, name: str, field: Array, tile: Tile) -> None:
        values = to_host(field[tile.box_slices])
        self.scratch.write_chunk(f"{name}{self.step_count}", tile.box, values)


def _clear_far_edges(field: Array) -> Array:
    """Zero each component at the last index of its axis, in place."""
    for axis in range(field.shape[0]):
        slice_axis(field[axis, ...], 2 + axis, -1, None)[...] = 0
    return field
