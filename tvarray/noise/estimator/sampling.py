"""Selection of the patches from which the noise is estimated."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from tvarray.arrays import limit_sample_counts, mirror_indices, sample_run_indices, take_indices
from tvarray.arrays.axis_order import sort_axes_for_plane
from tvarray.arrays.interpolation import build_interpolation_matrix
from tvarray.backend import Array, get_namespace

#: Side lengths. A patch resolves 1/64 cycle per pixel; a block fits between the edges of a scene.
PATCH, BLOCK = 32, 8
BLOCKS_PER_SIDE = PATCH // BLOCK
#: Per channel. More patches do not improve the estimate.
MAX_PATCH_COUNT = 144
#: Knot spacing of the sigma map in pixels, and its maximum knot count per axis.
KNOT_PITCH, MAX_KNOT_COUNT = 24, 12
#: Along a longer axis, patches are clustered, so that few chunks of a large array are read.
MAX_UNCLUSTERED_LENGTH, CLUSTER_COUNT = 1024, 6


@dataclass(frozen=True, eq=False)
class PatchSampler:
    """The sampled indices of a grid, and their arrangement into patches.

    Attributes
    ----------
    plane_axes : the two axes of a patch, or one if the grid is so thin that 1-D runs are folded
    depth_axis : the axis along which each patch is paired with that of the next plane, if any
    indices : the sampled indices along each axis
    knot_shape : the shape of the sigma map, which has length 1 outside `plane_axes`
    """

    grid: tuple[int, ...]
    plane_axes: tuple[int, ...]
    depth_axis: int | None
    indices: tuple[np.ndarray, ...]
    knot_shape: tuple[int, ...]

    @classmethod
    @lru_cache(maxsize=16)
    def from_grid(cls, grid: tuple[int, ...], spacing: tuple[float, ...]) -> Self:
        """Space patches evenly over the two finest long spatial axes."""
        axes = sort_axes_for_plane(grid, spacing, preferred_side=PATCH)
        if len(grid) < 2 or grid[axes[-2]] < BLOCK:
            return cls._from_single_axis(grid, axes[-1])
        plane = tuple(sorted(axes[-2:]))
        depth = axes[-3] if len(grid) > 2 and grid[axes[-3]] > 1 else None
        runs = [PATCH if a in plane else 2 if a == depth else 1 for a in range(len(grid))]
        available = [
            max(1, math.ceil((n - BLOCK) / PATCH)) if a in plane else math.ceil(n / (2 * run))
            for a, (n, run) in enumerate(zip(grid, runs, strict=True))
        ]
        counts = limit_sample_counts(available, MAX_PATCH_COUNT)
        for axis in plane:
            if grid[axis] > MAX_UNCLUSTERED_LENGTH and counts[axis] > CLUSTER_COUNT:
                runs[axis], counts[axis] = PATCH * (counts[axis] // CLUSTER_COUNT), CLUSTER_COUNT
        # If patches cover under half of an axis, more knots than runs would be unconstrained.
        max_knots = [
            count if count * run < n / 2 else MAX_KNOT_COUNT
            for count, run, n in zip(counts, runs, grid, strict=True)
        ]
        knots = [
            min(_count_knots(n / KNOT_PITCH), max_knots[a]) if a in plane else 1
            for a, n in enumerate(grid)
        ]
        indices = tuple(map(sample_run_indices, grid, counts, runs))
        return cls(grid, plane, depth, indices, tuple(knots))

    @classmethod
    def _from_single_axis(cls, grid: tuple[int, ...], axis: int) -> Self:
        runs = [min(n, PATCH**2) if a == axis else 1 for a, n in enumerate(grid)]
        available = [math.ceil(n / run) for n, run in zip(grid, runs, strict=True)]
        counts = limit_sample_counts(available, MAX_PATCH_COUNT * PATCH**2 // runs[axis])
        knots = [_count_knots(n / KNOT_PITCH**2) if a == axis else 1 for a, n in enumerate(grid)]
        indices = tuple(map(sample_run_indices, grid, counts, runs))
        return cls(grid, (axis,), None, indices, tuple(knots))

    @property
    def is_folded(self) -> bool:
        return len(self.plane_axes) == 1

    @property
    def value_count(self) -> int:
        """The approximate number of values in the patches of one channel."""
        return max(math.prod(map(len, self.indices)), PATCH**2)

    @property
    def repeat_factor(self) -> float:
        """How often each value is repeated to fill a patch that is larger than the grid."""
        if self.is_folded:
            return max(1, PATCH**2 / math.prod(self.grid))
        return math.prod(max(1, PATCH / self.grid[axis]) for axis in self.plane_axes)

    def take_sample(self, packed: Array) -> Array:
        """Return `packed` at `indices`. The sparsest axis goes first, to keep copies small."""
        fractions = [len(indices) / n for indices, n in zip(self.indices, self.grid, strict=True)]
        for axis in np.argsort(fractions).tolist():
            packed = take_indices(packed, self.indices[axis], 2 + axis)
        return packed

    def split_patches(self, sample: Array) -> Array:
        """Reshape a sample to (items × channels, 1 or 2 planes, patches, rows, columns)."""
        xp, image_count = get_namespace(sample), sample.shape[0] * sample.shape[1]
        last = [*([] if self.depth_axis is None else [self.depth_axis]), *self.plane_axes]
        order = [axis for axis in range(len(self.grid)) if axis not in last] + last
        sample = xp.permute_dims(sample, (0, 1, *(2 + axis for axis in order)))
        if self.is_folded:
            values = xp.reshape(sample, (image_count, -1))
            length = PATCH**2 * max(1, round(values.shape[1] / PATCH**2))
            values = take_indices(values, mirror_indices(np.arange(length), values.shape[1]), 1)
            blocks = xp.reshape(values, (image_count, -1, BLOCK**2))
            return merge_blocks(blocks)[:, None, ...]
        rows, columns = (n // PATCH for n in sample.shape[-2:])
        plane_count = 1 if self.depth_axis is None else 2
        patches = xp.reshape(sample, (image_count, -1, plane_count, rows, PATCH, columns, PATCH))
        patches = xp.permute_dims(patches, (0, 2, 1, 3, 5, 4, 6))
        return xp.reshape(patches, (image_count, plane_count, -1, PATCH, PATCH))

    @cached_property
    def spatial_weights(self) -> np.ndarray:
        """(blocks, knots), which interpolates the sigma map at the centre of each block."""
        shape = tuple(map(len, self.indices))
        weights = np.ones((1, 1))
        for axis in self.plane_axes:
            ramp = np.ix_(*self.indices)[axis].astype(np.float32)
            blocks = split_blocks(self.split_patches(np.broadcast_to(ramp, (1, 1, *shape)))[:, 0])
            centres = blocks[0].mean(axis=1) / max(self.grid[axis] - 1, 1)
            matrix = build_interpolation_matrix(centres, self.knot_shape[axis])
            weights = (weights[:, :, None] * matrix[:, None, :]).reshape(len(matrix), -1)
        return weights


def split_blocks(patches: Array) -> Array:
    """Reshape (images, patches, rows, columns) to (images, blocks, pixels)."""
    xp, image_count = get_namespace(patches), patches.shape[0]
    blocks = xp.reshape(patches, (image_count, -1, BLOCKS_PER_SIDE, BLOCK, BLOCKS_PER_SIDE, BLOCK))
    return xp.reshape(xp.permute_dims(blocks, (0, 1, 2, 4, 3, 5)), (image_count, -1, BLOCK**2))


def merge_blocks(blocks: Array) -> Array:
    """Invert `split_blocks`."""
    xp, image_count = get_namespace(blocks), blocks.shape[0]
    blocks = xp.reshape(blocks, (image_count, -1, BLOCKS_PER_SIDE, BLOCKS_PER_SIDE, BLOCK, BLOCK))
    return xp.reshape(xp.permute_dims(blocks, (0, 1, 2, 4, 3, 5)), (image_count, -1, PATCH, PATCH))


def _count_knots(interval_count: float) -> int:
    return min(1 + max(1, round(interval_count)), MAX_KNOT_COUNT)
