"""Temporary storage for the intermediate results of a tiled computation."""

import shutil
import tempfile
import weakref
from pathlib import Path

from tvarray.arrays.boxes import Shape
from tvarray.storage.chunk_store import ChunkStore


class ScratchStore(ChunkStore):
    """A store in Dask's ``temporary-directory``, which every worker must be able to access.

    It is deleted with the last graph that references it or, on a cluster, at interpreter exit.
    """

    def __init__(self, grid_shape: Shape, tile_shape: Shape) -> None:
        import dask

        parent = dask.config.get("temporary-directory", None)
        starts = [range(0, n, side) for n, side in zip(grid_shape, tile_shape, strict=True)]
        super().__init__(Path(tempfile.mkdtemp(prefix="tvarray-", dir=parent)), starts)
        # A cluster may still be running a graph that this process no longer references.
        owner = dask if _is_distributed(dask.config.get("scheduler", "")) else self
        weakref.finalize(owner, shutil.rmtree, self.directory, ignore_errors=True)


def _is_distributed(scheduler: object) -> bool:
    """Return whether Dask's setting `scheduler` is a cluster's name, client or `Client.get`."""
    if isinstance(scheduler, str):
        return "distributed" in scheduler.lower()
    client = getattr(scheduler, "__self__", scheduler)
    return any(base.__module__.startswith("distributed.") for base in type(client).__mro__)
