"""The backend for NumPy arrays: numba kernels on a thread pool."""

from tvarray.backend import Backend


def load() -> Backend:
    """Import numba and return the backend."""
    import numba

    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set, but the kernels require numba's compiler.")

    from tvarray_numpy.backend import NumpyBackend

    return NumpyBackend()
