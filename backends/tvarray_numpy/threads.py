"""A thread pool for kernels that release the GIL.

numba's ``parallel=True`` kills a forked child under OpenMP, and aborts on concurrent calls under
its work queue. An ordinary pool supports both.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numba
import numpy as np

from tvarray.backend import Backend, count_usable_cpus
from tvarray_numpy.memory import allocate_aligned

Result = TypeVar("Result")

#: The minimum work, in element updates, that outweighs the cost of waking a thread.
MIN_WORK_PER_THREAD = 400_000


class ThreadedBackend(Backend):
    """A backend with at most `threads` threads.

    The default is one for each CPU that the process may use, up to ``NUMBA_NUM_THREADS``.
    """

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, or None, got {threads}.")
        self._threads = threads

    @property
    def threads(self) -> int:
        return self._threads or min(int(numba.config.NUMBA_NUM_THREADS), count_usable_cpus())

    def single_threaded(self) -> Backend:
        return type(self)(threads=1)

    def run_ranges(
        self,
        kernel: Callable[..., None],
        length: int,
        work: float,
        *args: Any,
        buffers: Sequence[tuple[tuple[int, ...], np.dtype]] = (),
    ) -> None:
        """Call ``kernel(start, stop, *args, *arrays)`` on ranges that together cover `length`.

        Each call gets its own zeroed `arrays`, one for each shape and dtype in `buffers`.
        """
        tasks = [
            (*bounds, *args, *(allocate_aligned(*buffer, zeroed=True) for buffer in buffers))
            for bounds in split_range(length, work, self.threads)
        ]
        run_tasks(kernel, tasks)


def split_range(length: int, work: float, thread_count: int) -> list[tuple[int, int]]:
    """Split ``range(length)`` evenly into as many ranges as `work` and `thread_count` allow."""
    count = max(1, min(thread_count, length, int(work // MIN_WORK_PER_THREAD)))
    return list(pairwise(length * index // count for index in range(count + 1)))


def run_tasks(function: Callable[..., Result], tasks: Sequence[tuple[Any, ...]]) -> list[Result]:
    """Call `function` on each of `tasks` concurrently, the first on the calling thread."""
    futures = [_get_pool().submit(function, *task) for task in tasks[1:]]
    return [function(*tasks[0]), *(future.result() for future in futures)]


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tvarray")


if hasattr(os, "register_at_fork"):  # A child inherits the pool, but none of its threads.
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
