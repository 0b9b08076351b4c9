"""TV on a tiled image, certified to the same tolerance as an untiled one.

The tiles first iterate independently, for about as many steps as a sample of the image needs. This
leaves seams, because no fixed halo is exact. Exchange rounds then remove them: each tile reads the
dual with a halo, takes some steps, and writes its own box, until the global gap is small enough.

A round with as many steps as the halo width equals the untiled iteration exactly. A perturbation
effectively travels only ``2·√step_size`` pixels per step, so the first rounds can be longer.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tvarray.backend import Problem, Step, get_widest_float
from tvarray.inputs import PackedSize
from tvarray.progress import ProgressCallback
from tvarray.tiling.scratch import ScratchStore
from tvarray.tiling.tiled_image import TiledImage
from tvarray.tv.certificate import Tolerance
from tvarray.tv.memory_store import MemoryStore, estimate_solver_bytes, get_epsilon
from tvarray.tv.solver import (
    FLOAT64_EPSILON,
    generate_check_intervals,
    solve_certified,
    warn_unless_converged,
)
from tvarray.tv.tiled_dual import SUMS_HALO, ProblemBuilder, TiledDual

#: Halo of an exchange round. In 1-D a wide halo costs little.
ROUND_HALO, SIGNAL_HALO = 12, 1024
#: Halo of the independent steps, if an exchange round follows regardless.
NARROW_HALO = 4
#: Nominal propagation distance of a long round, in halo widths. Propagation starts slowly.
LONG_ROUND_DISTANCE = 1.15
#: Beyond this many independent steps, neighbouring tiles only diverge.
MAX_INDEPENDENT_STEPS = 512
#: Below this fraction of pixels at tile boundaries, an exchange round is rarely needed.
MIN_SEAM_FRACTION = 1 / 400


def solve_in_tiles(
    image: TiledImage,
    build_problem: ProblemBuilder,
    sample: Problem,
    tol: float,
    max_iter: int,
    progress: ProgressCallback | None,
) -> TiledDual:
    """Return the certified dual. `sample` is the problem on a representative sample of `image`."""
    epsilon, active = get_epsilon(sample.image), np.ones(1, bool)
    # The sample's tolerance is stricter, to leave a margin for the seams.
    sample_tolerance = Tolerance(0.85 * tol, MAX_INDEPENDENT_STEPS, epsilon)
    status = solve_certified(MemoryStore(image.validated.backend, sample), sample_tolerance, active)
    store = TiledStore(image, build_problem, sample, independent_steps=status.iterations.item())
    tolerance = Tolerance(tol, max_iter, epsilon)
    warn_unless_converged(solve_certified(store, tolerance, active, progress), tolerance)
    return store.dual


class TiledStore:
    """The `DualStore` for one tiled image."""

    def __init__(
        self,
        image: TiledImage,
        build_problem: ProblemBuilder,
        sample: Problem,
        independent_steps: int,
    ) -> None:
        def estimate_task_bytes(size: PackedSize) -> int:
            # A task also holds the scaled image, one component for file I/O, and any weight map.
            return estimate_solver_bytes(size) + (2 + sample.mapped) * size.nbytes

        self.rank, self.epsilon = len(image.grid_shape), get_epsilon(sample.image)
        self._halo = SIGNAL_HALO if self.rank == 1 else ROUND_HALO
        self._image = image.choose_tiling([self._halo + 1] * self.rank, estimate_task_bytes)
        self._independent_steps = independent_steps
        self._long_steps = round(LONG_ROUND_DISTANCE * self._halo / (2 * math.sqrt(sample.step)))
        self._can_promote = sample.image.dtype != get_widest_float(sample.image)
        self.dual = TiledDual(build_problem, ScratchStore(image.grid_shape, self._image.tile_shape))

    def schedule_checks(self, completed_steps: int, max_steps: int) -> Iterator[int]:
        if self.dual.step_count is None:
            yield min(self._independent_steps, max_steps)
            return
        early_steps = max(0, 4 * self._independent_steps - completed_steps)
        early_steps = min(max_steps, math.ceil(early_steps / self._long_steps) * self._long_steps)
        self._round_steps = self._long_steps
        yield from generate_check_intervals(early_steps, self._round_steps)
        self._round_steps = self._halo
        yield from generate_check_intervals(max_steps - early_steps, self._round_steps)

    def take_steps(self, steps: Sequence[Step], active: np.ndarray) -> np.ndarray:
        if self.dual.step_count is None:
            sides = zip(self._image.grid_shape, self._image.tile_shape, strict=True)
            seam_fraction = sum((length - 1) // side / length for length, side in sides)
            if len(steps) > self._long_steps and seam_fraction > MIN_SEAM_FRACTION:
                self._run_round(steps[: -self._long_steps], NARROW_HALO, has_momentum=False)
                steps = steps[: self._long_steps]
            self._run_round(steps, self._halo, has_momentum=False)
        else:
            for start in range(0, len(steps), self._round_steps):
                round_steps = steps[start : start + self._round_steps]
                self._run_round(round_steps, self._halo + 1, has_momentum=True)
        totals = np.sum(self._image.compute_tiles(self.dual.compute_sums, SUMS_HALO), axis=0)
        self._weight_norm = math.sqrt(totals[-1])
        return np.asarray(totals[:-1, None])

    def compute_weight_norm(self) -> float:
        return self._weight_norm

    def try_float64(self) -> bool:
        if not self._can_promote:
            return False
        self.dual, self.epsilon = replace(self.dual, is_float64=True), FLOAT64_EPSILON
        self._can_promote = False
        return True

    def reset_momentum(self, active: np.ndarray) -> None:
        self.dual = replace(self.dual, has_momentum=False)

    def _run_round(self, steps: Sequence[Step], halo: int, has_momentum: bool) -> None:
        step_count = (self.dual.step_count or 0) + len(steps)
        target = replace(self.dual, step_count=step_count, has_momentum=has_momentum)
        self._image.compute_tiles(partial(self.dual.take_steps, target, steps), halo)
        self.dual.remove_files()
        self.dual = target
