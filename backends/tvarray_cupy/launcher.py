"""Compiling and launching the kernels."""

import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import numpy as np

from tvarray.backend import Array, Backend, Step

#: Threads in a warp, and in a block of independent warps.
WARP, BLOCK = 32, 128
#: Compute capabilities whose peak TF32 rate is about 8 times their float32 rate or more: A100,
#: H100, H200 and B200. On consumer GPUs the ratio is at most 2.
FAST_TF32_CAPABILITIES = ("80", "90", "100")


class KernelLauncher(Backend):
    """Allocates arrays and launches kernels through `cupy`, on the current device and stream."""

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self._kernels: dict[tuple[Any, ...], Any] = {}
        self._get_sm_count = cache(lambda i: cupy.cuda.Device(i).attributes["MultiProcessorCount"])
        self._get_capability = cache(lambda i: cupy.cuda.Device(i).compute_capability)

    @property
    def sm_count(self) -> int:
        """The number of streaming multiprocessors (SMs) of the current device."""
        return int(self._get_sm_count(self.cupy.cuda.runtime.getDevice()))

    @property
    def has_fast_tensor_cores(self) -> bool:
        """Whether three TF32 matrix products are faster than one in float32."""
        return self._get_capability(self.cupy.cuda.runtime.getDevice()) in FAST_TF32_CAPABILITIES

    def launch_kernel(
        self, name: str, like: Array, threads: tuple[int, int], *args: Any, **defines: int
    ) -> None:
        """Run the kernel `name`, "file" or "file.function", in the precision of `like`.

        `threads` is (total thread count, block size). Array arguments must be contiguous.
        """
        key = name, like.dtype, *defines, *defines.values()
        if (kernel := self._kernels.get(key)) is None:
            file, _, function = name.partition(".")
            source = build_source(file, self.get_bit_width(like), defines)
            kernel = self._kernels[key] = self.cupy.RawKernel(source, function or file)
        thread_count, block_size = threads
        kernel((math.ceil(thread_count / block_size),), (block_size,), args)

    def launch_per_value(self, name: str, output: Array, *args: Any, **defines: int) -> Array:
        """Run the kernel `name` with one thread per value of `output`, and return `output`."""
        self.launch_kernel(name, output, (output.size, 256), *args, **defines)
        return output

    def sum_partials(self, partials: Array) -> Array:
        """Sum `partials` along the first axis in one launch, accumulating in float64."""
        if partials.shape[0] == 1:
            return partials[0, ...]
        total = self.allocate_like(partials.shape[1:], partials)
        threads = math.ceil(total.size / 8) * 512, 512
        args = partials, total, partials.shape[0], total.size
        self.launch_kernel("reductions.total", partials, threads, *args)
        return total

    def get_bit_width(self, array: Array) -> int:
        return 32 if array.dtype == self.cupy.float32 else 64

    def allocate_like(self, shape: Sequence[int], like: Array) -> Array:
        return self.cupy.empty(shape, dtype=like.dtype)

    def to_contiguous(self, array: Array | None) -> Array | None:
        """Kernels ignore strides. None is passed on, and becomes a null pointer."""
        return None if array is None else self.cupy.ascontiguousarray(array)

    def to_aligned(self, array: Array) -> Array:
        """Return `array` contiguous and 16-byte aligned, as vector loads require."""
        array = self.cupy.ascontiguousarray(array)
        return self.cupy.asarray(array, copy=True) if array.data.ptr % 16 else array


def build_source(file: str, bit_width: int, defines: dict[str, int]) -> str:
    """Return a kernel's source with includes inlined, since CuPy's cache ignores included files."""
    lines = [f"using real = {'float' if bit_width == 32 else 'double'};"]
    lines += [f"constexpr int {name} = {int(value)};" for name, value in defines.items()]
    return "\n".join([*lines, _expand_includes(f"{file}.cu")])


def pack_struct(*members: np.ndarray) -> np.ndarray:
    """Return a struct without padding. CuPy passes a one-element NumPy array by value."""
    data = b"".join(member.tobytes() for member in members)
    return np.frombuffer(bytearray(data), f"V{len(data)}")  # Named fields would slow each launch.


def pack_axes(shape: Sequence[int], spacing: Sequence[float]) -> np.ndarray:
    """Return the struct ``Axes`` of `operators.cu`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return pack_struct(np.array([shape, strides], "i8"), np.array([1 / h for h in spacing]))


@lru_cache(maxsize=1024)
def pack_steps(steps: tuple[Step, ...], unit: float, length: int, bit_width: int) -> np.ndarray:
    """Return the struct ``Steps`` of `dual.cu`. Passing it by value avoids an upload."""
    rows = np.zeros((length, 2))
    rows[: len(steps)] = np.reshape(steps, (-1, 2)) * (unit, 1)
    return pack_struct(rows.T.astype(f"f{bit_width // 8}"))


@cache
def _expand_includes(name: str) -> str:
    """Return the source of `name`, with each header substituted at its first ``#include``."""
    included = set()

    def read_once(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        text = (files(__package__) / "kernels" / name).read_text(encoding="utf-8")
        return re.sub(r'#include "(.+)"', lambda match: read_once(match[1]), text)

    return read_once(name)
