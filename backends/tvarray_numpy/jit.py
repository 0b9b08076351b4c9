"""Compilation options and the kernel cache."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.types import unliteral

from tvarray_numpy.compiler import HelperCompiler, KernelCompiler

#: Without reference counting, a kernel compiles faster but cannot allocate: callers pass buffers.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]


class _OptionalCache(FunctionCache):
    """A cache whose failures, such as a full disk or a truncated file, only cost a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling a damaged file can raise any type.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # Saving also unpickles the index.
            super().save_overload(sig, data)


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that is always inlined, so that its constant arguments fold."""
    options = _OPTIONS | {"pipeline_class": HelperCompiler, "no_cpython_wrapper": True}
    helper: Any = numba.njit(function, forceinline=True, **options)
    # numba would compile the helper again for each integer constant that it is called with.
    get_template = helper.get_call_template
    helper.get_call_template = lambda args, kws: get_template(tuple(map(unliteral, args)), kws)
    return helper


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that releases the GIL, and cache it on disk if possible."""
    # numba's cache ignores edits to helpers in other files, so key it on all the sources.
    function.__qualname__ += f"_{_DIGEST}"
    options = _OPTIONS | {"nogil": True, "pipeline_class": KernelCompiler}
    kernel: Any = numba.njit(function, **options)
    with suppress(RuntimeError, OSError):  # No cache directory is writable.
        kernel._cache = _OptionalCache(function)  # As ``cache=True`` does with `FunctionCache`.
    return kernel
