"""Execution of a job in memory, on chunks of complete items, or in tiles."""

import importlib.util
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from array_api_compat import is_dask_array

from tvarray.arrays.boxes import Box, join_blocks
from tvarray.backend import Array
from tvarray.inputs import MemoryEstimator, PackedSize, ValidatedInput, can_allocate
from tvarray.progress import ProcessLocalCallback, ProgressCallback
from tvarray.tiling.tiled_image import TiledImage, TileStage

DEFAULT_TASK_BYTES = 2**30
#: An item's chunks are joined if the job then needs at most this. Tiling would be far slower.
JOINED_BYTES = 2**27


class Job(Protocol):
    """The computation for each item of a batch. It is pickled for Dask workers."""

    @property
    def name(self) -> str:
        """The name of the method in reports."""

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        """Return the peak memory of `run_in_memory`."""

    def run_in_memory(self, validated: ValidatedInput, progress: ProgressCallback | None) -> Array:
        """Return the packed result."""

    def run_in_tiles(
        self, image: TiledImage, progress: ProgressCallback | None
    ) -> tuple[TileStage, MemoryEstimator]:
        """Run the eager passes, and return the final lazy stage with its memory estimator."""


AnyJob = TypeVar("AnyJob", bound=Job, covariant=True)


@dataclass(frozen=True)
class ExecutionPlan(Generic[AnyJob]):
    """A job and its input. `task_bytes` limits the memory of each task if the input is split."""

    validated: ValidatedInput
    job: AnyJob
    task_bytes: float | None = None

    @property
    def peak_bytes(self) -> int:
        """The peak memory of the job if the input is not split."""
        return self.job.estimate_peak_bytes(self.validated.size)

    def run_job(self, progress: ProgressCallback | None) -> Array:
        return self.validated.copy_array_mask(self._compute_result(progress))

    def _compute_result(self, progress: ProgressCallback | None) -> Array:
        validated, backend = self.validated, self.validated.backend
        if validated.is_lazy:
            return self._build_dask_result(progress, scheduler=None)
        if backend.offloads and isinstance(validated.image, np.ndarray):
            with backend.scope(validated.image):
                if not can_allocate(self.peak_bytes, backend):
                    # The synchronous scheduler keeps one chunk at a time on the device.
                    plan = replace(self, task_bytes=backend.free_memory() / 2)
                    lazy_result = plan._build_dask_result(progress, scheduler="synchronous")
                    result = np.empty(lazy_result.shape, lazy_result.dtype)
                    lazy_result.store(result, lock=False, scheduler="synchronous")
                    return result
        return _run_in_memory(self.job, progress, validated)

    def _build_dask_result(self, progress: ProgressCallback | None, scheduler: str | None) -> Any:
        require_dask()
        from tvarray.tiling.batches import map_batches, split_by_items

        validated, layout, source = self.validated, self.validated.layout, self.validated.image
        if layout.is_empty:
            return source.astype(validated.make_result_meta().dtype)
        run_batch = partial(_run_in_memory, self.job, progress and ProcessLocalCallback(progress))
        is_dask, task_bytes = is_dask_array(source), self.task_bytes or DEFAULT_TASK_BYTES
        if is_dask and all(
            count == 1 or axis in layout.batch_axes for axis, count in enumerate(source.numblocks)
        ):
            return map_batches(run_batch, validated, source)

        # Dask chunks are used as tiles, except that 1-D signals and small images are faster joined.
        prefers_tiles = is_dask and len(layout.grid_axes) > 1
        batch_bytes = min(task_bytes, JOINED_BYTES) if prefers_tiles else task_bytes
        item_size = validated.size.with_shape(1, *layout.packed_shape[1:])
        if item_count := int(batch_bytes // self.job.estimate_peak_bytes(item_size)):
            result = map_batches(run_batch, validated, split_by_items(validated, item_count))
            return result.rechunk(source.chunks) if is_dask else result

        blocks: dict[Box, Any] = {}
        limit = self.task_bytes if is_dask else task_bytes
        with validated.backend.scope(validated.prototype):
            for image in TiledImage.iterate_items(validated, task_bytes=limit, scheduler=scheduler):
                tiled = image.with_sample()
                blocks |= tiled.build_dask_blocks(*self.job.run_in_tiles(tiled, progress))
        return join_blocks(blocks)


def require_dask() -> None:
    if not importlib.util.find_spec("dask"):
        raise MemoryError("The image must be processed in chunks. Install tvarray's 'dask' extra.")


def _run_in_memory(job: Job, progress: ProgressCallback | None, validated: ValidatedInput) -> Array:
    compute = partial(job.run_in_memory, progress=progress)
    return validated.run_packed(compute, job.estimate_peak_bytes)
