"""Memory checks that run before a computation starts."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tvarray.backend import Backend

#: Smaller allocations are not checked: querying the free memory takes longer than such a job.
MIN_CHECKED_BYTES = 2**26


class PackedSize(NamedTuple):
    """The packed shape of an image, its bytes per value, and the backend that will hold it."""

    shape: tuple[int, ...]
    itemsize: int
    backend: Backend

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def with_shape(self, *shape: int) -> "PackedSize":
        return self._replace(shape=shape)


#: Returns the peak memory of a computation, in bytes, for an image of a given size.
MemoryEstimator: TypeAlias = Callable[[PackedSize], int]


def can_allocate(byte_count: float, backend: Backend) -> bool:
    return byte_count < MIN_CHECKED_BYTES or byte_count <= backend.free_memory()


def require_memory(byte_count: float, backend: Backend, operation: str, remedy: str) -> None:
    if not can_allocate(byte_count, backend):
        raise MemoryError(
            f"{operation} needs {byte_count:,.0f} bytes, and the {backend.name} backend has "
            f"{backend.free_memory():,.0f} free. {remedy}"
        )
