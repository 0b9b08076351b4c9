"""Memory and CPU limits, on mock cgroup files as Slurm and Docker write them."""

import sys

import numpy as np
import pytest

import tvarray as tva
from tests.support import requirements
from tests.support.cli import run_cli
from tvarray.backend import count_usable_cpus, get_free_memory, resource_limits

MB = 10**6
CGROUP_FILES = {
    "v2": {
        "self": "0::/job/step",
        "job/memory.max": 50 * MB,
        "job/memory.current": 45 * MB,
        "job/memory.stat": f"anon 1\nactive_file {10 * MB}\ninactive_file {15 * MB}",
        "job/cpu.max": "50000 100000",
        "job/step/memory.max": "max",
        "job/step/memory.current": 45 * MB,
        "job/step/cpu.max": "max 100000",
    },
    # In a container, the cgroup is mounted at the root but listed under its path on the host.
    "v1": {
        "self": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
        "memory/memory.limit_in_bytes": 50 * MB,
        "memory/memory.usage_in_bytes": 45 * MB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {25 * MB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 100000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    },
}


@pytest.fixture(params=CGROUP_FILES)
def _mock_cgroup(request, tmp_path, monkeypatch):
    for name, content in CGROUP_FILES[request.param].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resource_limits, "PROC_CGROUP_FILE", tmp_path / "self")
    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 8)
    resource_limits._read_cpu_quotas.cache_clear()
    yield
    resource_limits._read_cpu_quotas.cache_clear()


@pytest.mark.usefixtures("_mock_cgroup", "temporary_working_directory")
def test_backend_reader_and_cli_respect_cgroup_limits():
    from tvarray_numpy import load

    assert (get_free_memory(), count_usable_cpus()) == (30 * MB, 1)
    assert (load().free_memory(), load().threads) == (30 * MB, 1)
    np.lib.format.open_memmap("large.npy", "w+", np.uint8, (10**4, 10**4))
    with pytest.raises(MemoryError, match="only 30,000,000 are free"):
        tva.read("large.npy")
    requirements.require_module("dask")
    np.save("in.npy", np.ones((700, 700), np.float32))
    assert "in chunks" in run_cli("denoise in.npy out.npy --weight 1 --memory 8GB")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_free_memory_respects_address_space_limit():
    code = """
        import psutil, resource
        from tvarray.backend import get_free_memory
        resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 10**8] * 2)
        print(get_free_memory())
    """
    assert int(requirements.run_python(code)) == pytest.approx(10**8, rel=0.1)
