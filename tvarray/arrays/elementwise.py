"""Evaluation of an elementwise expression in cache-sized chunks, on the backend's threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tvarray.backend import Array, Backend

#: The temporaries of a chunk fit in the cache, and each operation outlasts a switch of threads.
CHUNK_SIZE = 2**16
#: Smaller arrays are in the cache already, and do not amortise starting the threads.
MIN_CHUNKED_SIZE = 2**19


def map_elements(backend: Backend, function: Callable[..., Array], *arrays: Array) -> Array:
    """Return ``function(*arrays)``, which must have the shape and dtype of the first array.

    The other arrays have that shape too, or lack its leading axes. NumPy would otherwise make one
    pass over the memory for each operation, on one thread.
    """
    if not isinstance(arrays[0], np.ndarray) or arrays[0].size < MIN_CHUNKED_SIZE:
        return function(*arrays)
    result, length = np.empty(arrays[0].shape, arrays[0].dtype), min(a.size for a in arrays)
    output, *inputs = (array.reshape(-1, length) for array in (result, *arrays))
    step = CHUNK_SIZE // len(output)

    def evaluate_chunks(starts: np.ndarray) -> None:
        for start in starts:
            chunk = np.s_[:, start : start + step]
            output[chunk] = function(*(rows[chunk] for rows in inputs))

    with ThreadPoolExecutor(backend.threads) as pool:
        list(pool.map(evaluate_chunks, np.array_split(range(0, length, step), backend.threads)))
    return result
