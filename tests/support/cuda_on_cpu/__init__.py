"""A mock of CuPy that runs the real kernels, through the real launch code, on the CPU.

Its device arrays are array-api-strict's, so that passing a host array is an error. Each
launch checks what CuPy does not: the number, types and layout of the arguments, writes outside
them, and that the result does not depend on the order of the threads.
"""

import ctypes
import shutil
import subprocess
import tempfile
import uuid
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import array_api_strict as xp
import numpy as np

Array = type(xp.zeros(1))
GUARD_BYTES = 4096

# CuPy's arrays expose their address as `data.ptr`.
Array.data = property(lambda self: SimpleNamespace(ptr=np.from_dlpack(self).ctypes.data))


class FakeCupy:
    ndarray = Array

    def __init__(self, sm_count, capability):
        runtime = SimpleNamespace(memGetInfo=lambda: (2**33, 2**33), getDevice=lambda: 0)
        device = SimpleNamespace(attributes={"MultiProcessorCount": sm_count})
        device.compute_capability = capability
        self.cuda = SimpleNamespace(runtime=runtime, Device=lambda _: device)
        self.stream = SimpleNamespace(ptr=0, is_capturing=bool)
        self.cuda.get_current_stream = lambda: self.stream

    def __getattr__(self, name):
        return getattr(xp, name)

    def get_default_memory_pool(self):
        return SimpleNamespace(free_bytes=lambda: 0, used_bytes=lambda: 0, get_limit=lambda: 0)

    def empty(self, shape, dtype):
        return xp.full(shape, xp.nan, dtype=dtype)  # Pooled memory is uninitialised.

    def empty_like(self, array):
        return self.empty(array.shape, array.dtype)

    def ascontiguousarray(self, array):
        assert isinstance(array, Array), "A host array reached the device."
        return xp.asarray(np.ascontiguousarray(np.from_dlpack(array)))

    def RawKernel(self, code, name):
        return lambda grid, block, args: _launch_kernel(
            _compile_kernel(code, name), *grid, *block, args
        )


@cache
def _prepare_compiler():
    """Return the build directory and the compiler command, with the header precompiled."""
    directory = tempfile.TemporaryDirectory()
    header = shutil.copy(Path(__file__).with_name("cuda.h"), directory.name)
    command = ["g++", "-std=c++17", "-O1", "-fPIC", "-fno-gnu-unique"]
    command += ["-fsanitize=alignment,bounds,shift", "-fno-sanitize-recover"]
    subprocess.run([*command, "-xc++-header", header], check=True)
    return directory, [*command, "-shared", "-Wl,-Bsymbolic", "-include", header, "-xc++", "-"]


@cache
def _compile_kernel(code, name):
    directory, command = _prepare_compiler()
    library, text = Path(directory.name, f"{uuid.uuid4().hex}.so"), f"{code}\nEXPORT({name})"
    subprocess.run([*command, "-o", library], input=text, text=True, check=True)
    return ctypes.CDLL(str(library))


def _launch_kernel(library, grid, block, args):
    assert 0 < grid < 2**31
    assert block % 32 == 0
    assert 0 < block <= 1024
    _check_types(library, args)
    arrays = {arg.data.ptr: np.from_dlpack(arg) for arg in args if isinstance(arg, Array)}
    forward, backward = (
        _run_guarded(library, grid, block, args, arrays, order) for order in (0, 1)
    )
    for address, array in arrays.items():
        np.testing.assert_array_equal(
            forward[address], backward[address], "The result depends on thread order."
        )
        if not np.array_equal(array, forward[address], equal_nan=True):
            array[...] = forward[address]


def _check_types(library, args):
    signature = np.zeros((64, 3), np.intc)
    assert library.describe(signature.ctypes) == len(args)
    for index, (arg, (pointer, kind, size)) in enumerate(zip(args, signature, strict=False)):
        assert pointer == (arg is None or isinstance(arg, Array)), f"Argument {index}"
        if arg is not None:
            value = np.from_dlpack(arg) if pointer else np.asarray(arg)
            assert value.flags.c_contiguous if pointer else value.size == 1, f"Argument {index}"
            assert (value.dtype.kind, value.itemsize) == (chr(kind), size), f"Argument {index}"


def _run_guarded(library, grid, block, args, arrays, reverse):
    """Run on copies of `arrays` between guard bands of NaN, and return the copies."""
    buffers, copies = [], {}
    for address, array in arrays.items():
        buffer = np.full(array.nbytes + 2 * GUARD_BYTES + 16, 0xFF, np.uint8)
        start = GUARD_BYTES + (address - buffer.ctypes.data) % 16
        copies[address] = (
            buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        )
        copies[address][...] = array
        buffers += [buffer[:start], buffer[start + array.nbytes :]]
    values = [
        np.array(
            copies[arg.data.ptr].ctypes.data
            if isinstance(arg, Array)
            else 0
            if arg is None
            else arg
        )
        for arg in args
    ]
    pointers = np.array([value.ctypes.data for value in values])
    library.launch.restype = ctypes.c_bool
    assert library.launch(grid, block, pointers.ctypes, reverse), "Threads missed a barrier."
    assert all((guard == 0xFF).all() for guard in buffers), "A kernel wrote outside its arrays."
    return copies
