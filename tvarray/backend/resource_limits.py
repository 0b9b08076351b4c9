"""The memory and CPUs available to this process under cgroup limits and ulimit."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

PROC_CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: The limit file, the usage file and the key prefix in memory.stat, for cgroups v2 and v1.
MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def get_free_memory() -> int:
    """Return the bytes that this process can still allocate."""
    import psutil

    free_bytes = [psutil.virtual_memory().available]
    for group in _iter_cgroups("memory"):
        for limit_file, usage_file, prefix in MEMORY_FILES:
            with suppress(OSError, ValueError):  # The other version, or "max" for no limit.
                limit = int((group / limit_file).read_text())
                unused = limit - int((group / usage_file).read_text())
                if unused < free_bytes[0]:
                    free_bytes.append(unused + _read_page_cache_bytes(group, prefix))
    if hasattr(psutil, "RLIMIT_AS"):  # ulimit -v
        process = psutil.Process()
        soft_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if soft_limit != psutil.RLIM_INFINITY:
            free_bytes.append(soft_limit - process.memory_info().vms)
    return max(0, min(free_bytes))


def count_usable_cpus() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quotas allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([count or 1, *_read_cpu_quotas()])


@cache
def _read_cpu_quotas() -> list[int]:
    quotas = []
    for group in _iter_cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = " ".join((group / name).read_text() for name in names).split()
                if int(quota) > 0:
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _read_page_cache_bytes(group: Path, prefix: str) -> int:
    """Return the page cache, which counts as usage although the kernel can reclaim it."""
    with suppress(OSError):
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return sum(int(stat.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return 0


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, since all their limits apply."""
    with suppress(OSError):
        for line in PROC_CGROUP_FILE.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                leaf = Path(name.lstrip("/"))
                yield from (CGROUP_ROOT / controllers / group for group in (leaf, *leaf.parents))
