"""Capturing a function's launches as a CUDA graph, which replays without Python overhead."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tvarray.backend import Array, split_flat
from tvarray_cupy.optional_path import OptionalPath

#: A graph retains about 100 bytes of workspace per input value, so the cache is small and only
#: takes inputs whose launch overhead is comparable to their run time.
MAX_CACHED_GRAPHS, MAX_INPUT_SIZE = 8, 2**19
#: A capture costs as much as several calls, so it is deferred until the call has recurred.
CALLS_BEFORE_CAPTURE = 2

Function = Callable[[Array], Sequence[Array]]


class CapturedGraph:
    """The callable that `Backend.repeated` returns. If its graph fails, it calls `function`."""

    def __init__(self, cupy: Any, function: Function, path: OptionalPath) -> None:
        self._cupy, self._function, self._path = cupy, function, path
        self._graph: Any = None
        self._pool: Any = None
        self._output: Array = None
        self._has_failed = False

    def __call__(self, vector: Array) -> Array:
        if self._output is None:
            # This call compiles the kernels, and raises any error that is not due to the graph.
            self._write_output(self._function(vector), vector.dtype)
        if not self._has_failed:
            try:
                self._launch_graph(vector)
            except Exception as error:  # CuPy's exceptions have no narrower common base.
                self._graph, self._pool, self._has_failed = None, None, True
                self._path.record_failure(error)
        if self._has_failed:
            self._write_output(self._function(vector), vector.dtype)
        return self._output

    def _launch_graph(self, vector: Array) -> None:
        if self._graph is None:
            self._input = self._cupy.empty(vector.shape, vector.dtype)
            self._graph = self._capture_graph()
        self._input[...] = vector
        self._graph.launch()

    def _capture_graph(self) -> Any:
        cuda = self._cupy.cuda
        # The graph stores raw addresses, so its workspace needs a private pool.
        self._pool = cuda.MemoryPool()
        with cuda.using_allocator(self._pool.malloc), cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                self._write_output(self._function(self._input), self._input.dtype)
            except BaseException:
                with suppress(Exception):  # Ending an invalidated capture raises a vaguer error.
                    stream.end_capture()
                raise
            return stream.end_capture()

    def _write_output(self, outputs: Sequence[Array], dtype: Any) -> None:
        """Concatenate `outputs`. `cupy.concatenate` does an upload, which a graph cannot hold."""
        if self._output is None:
            self._output = self._cupy.empty(sum(output.size for output in outputs), dtype)
        start = 0
        for output in outputs:
            view = self._output[start : start + output.size]
            self._cupy.reshape(view, output.shape)[...] = output
            start += output.size


@dataclass
class _CacheEntry:
    call: Callable[[Array], Array]
    shapes: Sequence[tuple[int, ...]] = ()
    direct_call_count: int = 0


class GraphCache:
    """Implements `Backend.replayed`, as an LRU cache of the graphs that `repeated` captures."""

    def __init__(self, cupy: Any, repeated: Callable[[Function], Callable[[Array], Array]]) -> None:
        self._cupy, self._repeated = cupy, repeated
        self._entries: dict[Hashable, _CacheEntry] = {}

    def run_function(self, key: Hashable, function: Function, array: Array) -> Sequence[Array]:
        cuda = self._cupy.cuda
        # A capture makes a device-wide synchronisation fail in every other thread. A caller
        # outside the main thread probably has sibling threads that use the device.
        is_worker = threading.current_thread() is not threading.main_thread()
        stream = cuda.get_current_stream()
        if array.size > MAX_INPUT_SIZE or is_worker or stream.is_capturing():
            return function(array)
        # A graph's workspace serves one call at a time, so each stream has its own.
        key = key, array.shape, array.dtype, cuda.runtime.getDevice(), stream.ptr
        entry = self._entries.pop(key, None) or _CacheEntry(self._repeated(function))
        self._entries[key] = entry
        if len(self._entries) > MAX_CACHED_GRAPHS:
            del self._entries[next(iter(self._entries))]
        if entry.direct_call_count < CALLS_BEFORE_CAPTURE:
            outputs = function(array)
            entry.shapes = [output.shape for output in outputs]
            entry.direct_call_count += 1
            return outputs
        return split_flat(self._cupy.asarray(entry.call(array), copy=True), entry.shapes)
