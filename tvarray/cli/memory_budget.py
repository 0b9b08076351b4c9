"""The --memory limit: whether an image fits, and chunked execution on Dask if it does not."""

import math
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click

from tvarray.backend import count_usable_cpus, get_free_memory
from tvarray.cli.options import combine_options
from tvarray.io.picture import Picture
from tvarray.pipeline.execution import require_dask
from tvarray.progress import Progress, ProgressCallback
from tvarray.storage.chunk_store import spill_input
from tvarray.tiling.tile_shape import TileMemoryError

#: The memory reserved for imported libraries, and the limit required for each concurrent task.
LIBRARY_BYTES, TASK_BYTES = 400 * 10**6, 480 * 10**6
#: The fraction of the limit that is usable even if `LIBRARY_BYTES` would leave less.
MIN_USABLE_FRACTION = 0.25
#: The maximum fraction of a task's memory for one block of the input file, and the minimum
#: fraction of the usable memory for one slab of a decoded input.
READ_FRACTION = 0.25


def parse_size(text: str) -> float:
    """Convert a size such as 1.5GB or 2GiB to bytes."""
    import humanfriendly

    try:
        return humanfriendly.parse_size(text)
    except humanfriendly.InvalidSize as error:
        raise ValueError(f"expected a size such as 800MB or 16GB, got {text!r}") from error


budget_options = combine_options(
    click.option(
        "--memory",
        type=parse_size,
        metavar="SIZE",
        help="Memory limit, as in 4GB. Larger jobs run in chunks. [default: half of free memory]",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run in chunks on this Dask cluster."),
)


class ChunkedInput(NamedTuple):
    """An `image` with cheap random access, and the resources for processing it in chunks."""

    image: Picture
    task_bytes: float
    scratch_directory: Path


@dataclass(frozen=True)
class MemoryBudget:
    """The values of `budget_options`."""

    memory: float | None = None
    scheduler: str | None = None

    def can_fit(self, nbytes: float) -> bool:
        """Return whether a job with a peak of `nbytes` runs without chunking."""
        return self.scheduler is None and nbytes <= self._usable_bytes

    def require_bytes(self, nbytes: float, operation: str) -> None:
        """Raise MemoryError if an `operation` that cannot be chunked exceeds the limit."""
        if nbytes > self._usable_bytes:
            raise self._make_error(nbytes, operation, ", or use a chunked format (TIFF or Zarr)")

    @contextmanager
    def open_chunked(
        self, image: Picture, source: Path, output_directory: Path
    ) -> Iterator[ChunkedInput]:
        """Configure Dask, create a scratch directory, and spill `image` to it if necessary."""
        require_dask()
        import dask

        with ExitStack() as stack:
            if self.scheduler:
                from distributed import Client

                client = stack.enter_context(Client(self.scheduler))
                task_count = max(client.nthreads().values(), default=1)
            else:
                task_count = int(min(count_usable_cpus(), max(1, self._limit // TASK_BYTES)))
                stack.enter_context(dask.config.set(scheduler=partial(_run_threaded, task_count)))
            # The system's temporary directory is often small, or backed by memory.
            parent = Path(dask.config.get("temporary-directory", None) or output_directory)
            directory = TemporaryDirectory(suffix=".partial", prefix=".", dir=parent.resolve())
            scratch = Path(stack.enter_context(directory))
            stack.enter_context(dask.config.set({"temporary-directory": str(scratch)}))
            task_bytes = self._usable_bytes / task_count
            # Without small blocks, every tile would decode the same planes again.
            needs_spill = image.read_bytes > (task_bytes * READ_FRACTION if image.in_blocks else 0)
            disk_bytes = image.to_float().nbytes
            if needs_spill:
                self.require_bytes(image.read_bytes / (1 - READ_FRACTION), f"Reading {source}")
                disk_bytes += image.nbytes
            _require_disk_space(scratch, disk_bytes, source)
            if needs_spill:
                slab_bytes = int(self._usable_bytes - image.read_bytes)
                values = spill_input(image.values, slab_bytes, scratch)
                image = replace(image, values=values, read_bytes=0)
            try:
                yield ChunkedInput(image, task_bytes - image.read_bytes, scratch)
            except TileMemoryError as error:
                nbytes = task_count * (error.args[0] + image.read_bytes)
                raise self._make_error(nbytes, "The smallest tile with its halo", "") from error

    def _make_error(self, nbytes: float, operation: str, alternative: str) -> MemoryError:
        required_limit = math.ceil(min(nbytes + LIBRARY_BYTES, nbytes / MIN_USABLE_FRACTION))
        return MemoryError(
            f"{operation} needs {required_limit:,} bytes, but the limit is {self._limit:,.0f}. "
            f"Increase --memory{alternative}."
        )

    @cached_property
    def _limit(self) -> float:
        if self.memory is None:
            return get_free_memory() / 2
        return self.memory if self.scheduler else min(self.memory, get_free_memory())

    @property
    def _usable_bytes(self) -> float:
        return max(self._limit - LIBRARY_BYTES, self._limit * MIN_USABLE_FRACTION)


def _require_disk_space(directory: Path, nbytes: int, source: Path) -> None:
    if nbytes > (free_bytes := shutil.disk_usage(directory).free):
        raise ValueError(
            f"{source} needs at least {nbytes:,} bytes of scratch files, but {directory.parent} "
            f"has {free_bytes:,} free. Set DASK_TEMPORARY_DIRECTORY to a larger disk."
        )


def report_task_progress(progress: ProgressCallback) -> AbstractContextManager[object]:
    """Return a context that calls `progress` after each Dask task in this process."""
    import dask.callbacks

    def on_task_done(key: Any, result: Any, graph: Any, state: Any, worker: Any) -> None:
        total = sum(len(state[stage]) for stage in ("waiting", "ready", "running", "finished"))
        progress(Progress(len(state["finished"]), total))

    return dask.callbacks.Callback(posttask=on_task_done)


def _run_threaded(thread_count: int, *args: Any, **kwargs: Any) -> Any:
    """Run Dask's threaded scheduler, and join its threads before scratch files can be deleted."""
    import dask.threaded

    with ThreadPoolExecutor(thread_count) as pool:
        return dask.threaded.get(*args, pool=pool, **kwargs)
