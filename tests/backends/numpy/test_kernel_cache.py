"""A failing kernel cache costs only a compilation."""

import errno
from unittest.mock import Mock

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from tvarray_numpy.jit import compile_kernel


def compile_increment():
    def increment_value(value):
        return value + 1

    return compile_kernel(increment_value)


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(("method", "code"), [("save", errno.ENOSPC), ("load", errno.EACCES)])
def test_kernel_runs_if_cache_access_fails(method, code, monkeypatch):
    monkeypatch.setattr(IndexDataCacheFile, method, Mock(side_effect=OSError(code, "failed")))
    assert compile_increment()(1) == 2


def test_truncated_cache_is_rebuilt(tmp_path):
    compile_increment()(1)
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:30])
    kernels = [compile_increment(), compile_increment()]
    assert [(kernel(1), len(kernel.stats.cache_hits)) for kernel in kernels] == [(2, 0), (2, 1)]
