"""Seeded inputs for the primitives, with sizes that straddle vector, tile and thread boundaries."""

from dataclasses import dataclass

import numpy as np

from tvarray.backend import Gate, LayerParams, LayerState, Problem


@dataclass(frozen=True)
class TVCase:
    """A problem of `shape` (items, channels, *grid), whose weight is "one", "item" or "pixel"."""

    shape: tuple[int, ...]
    weight: str = "one"
    isotropic: bool = True
    spaced: bool = False
    bounded: bool = False
    dtype: str = "float32"

    def __str__(self) -> str:
        flags = {"aniso": not self.isotropic, "spaced": self.spaced, "bounded": self.bounded}
        names = [name for name, is_set in flags.items() if is_set]
        return "-".join(["x".join(map(str, self.shape)), self.weight, *names, self.dtype])

    def build_inputs(self) -> tuple[Problem, np.ndarray]:
        """Return the problem and an infeasible field."""
        rng, (item_count, _, *grid) = np.random.default_rng(0), self.shape
        ones = (1,) * len(grid)
        shapes = {
            "one": (1, 1, *ones),
            "item": (item_count, 1, *ones),
            "pixel": (item_count, 1, *grid),
        }
        weight = rng.uniform(0.2, 0.8, shapes[self.weight]).astype(self.dtype)
        weight.flat[2::5] = 0
        limits = rng.uniform(0.3, 0.9, (2, item_count)).astype(self.dtype)
        problem = Problem(
            rng.standard_normal(self.shape).astype(self.dtype),
            weight,
            tuple(rng.uniform(0.7, 2, len(grid)).tolist()) if self.spaced else (1.0,) * len(grid),
            self.isotropic,
            (-limits[0], limits[1]) if self.bounded else None,
        )
        return problem, 0.4 * rng.standard_normal((len(grid), *self.shape)).astype(self.dtype)


@dataclass(frozen=True)
class FilterCase:
    """A layer on an image of `shape` (items, channels, height, width)."""

    shape: tuple[int, int, int, int]
    filter_count: int
    kernel_size: int
    gate_count: int = 0
    dtype: str = "float32"

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{shape}-{self.filter_count}-{self.kernel_size}-{self.gate_count}-{self.dtype}"

    def build_inputs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Gate | None]:
        """Return an image, a bank, a dual, thresholds and a gate."""
        rng, (item_count, channel_count, height, width) = np.random.default_rng(0), self.shape
        size = self.kernel_size
        grid = height - size + 1, width - size + 1

        def sample_normal(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape).astype(self.dtype)

        gate = Gate(
            sample_normal(item_count, self.gate_count, *grid),
            sample_normal(self.filter_count, self.gate_count),
            sample_normal(self.gate_count, self.filter_count),
        )
        bank = sample_normal(self.filter_count, channel_count, size, size) / size
        dual = sample_normal(item_count, self.filter_count, *grid)
        threshold = 0.3 + np.abs(sample_normal(self.filter_count))
        return sample_normal(*self.shape), bank, dual, threshold, gate if self.gate_count else None

    def build_layer(self) -> tuple[LayerState, LayerParams]:
        image, bank, dual, threshold, gate = self.build_inputs()
        activity, *gate_weights = gate or [None]
        blur = np.sin(np.arange(9 * self.gate_count**2, dtype=self.dtype)) / 3
        gate_weights += [blur.reshape(self.gate_count, self.gate_count, 3, 3)] if gate else []
        params = LayerParams(bank, -np.roll(bank, 1), threshold, *gate_weights)
        return LayerState(image, activity, dual / 2, dual), params


PATCH_CASES = [
    TVCase((11, 1, 16, 16), "item"),
    TVCase((3, 1, 21, 30), "pixel", dtype="float64"),
    TVCase((2, 3, 9, 7), "pixel", spaced=True),
    TVCase((2, 1, 5, 6, 18), "pixel", spaced=True),
]
TV_CASES = [
    TVCase((1, 1, 1)),
    TVCase((2, 1, 1100), "item"),
    TVCase((3, 2, 333), "pixel", spaced=True, bounded=True, dtype="float64"),
    TVCase((1, 1, 2, 2)),
    TVCase((1, 1, 70, 132)),
    TVCase((2, 1, 67, 65), "pixel", isotropic=False, spaced=True, dtype="float64"),
    TVCase((2, 3, 37, 70), "item", bounded=True),
    TVCase((1, 2, 150, 3), isotropic=False),
    TVCase((1, 1, 3, 200), bounded=True),
    TVCase((2, 1, 7, 301), "pixel"),
    TVCase((1, 1, 3, 4, 258)),
    TVCase((1, 1, 67, 5, 36), spaced=True),
    TVCase((1, 1, 4, 35, 33), "pixel", bounded=True),
    TVCase((2, 2, 6, 19, 7), "item", isotropic=False, spaced=True, dtype="float64"),
    TVCase((1, 1, 3, 5, 4, 17), "pixel", spaced=True),
    *PATCH_CASES,
]
FILTER_CASES = [
    FilterCase((2, 1, 23, 75), 9, 6),
    FilterCase((1, 1, 5, 5), 8, 5, gate_count=4),
    FilterCase((1, 1, 73, 9), 13, 7, gate_count=8),
    FilterCase((3, 16, 7, 20), 7, 3, gate_count=2),
    FilterCase((2, 3, 8, 203), 5, 3, gate_count=3, dtype="float64"),
]
