"""The lifetime of scratch directories."""

import pytest

from tests.support import requirements
from tvarray.tiling.scratch import ScratchStore


@pytest.mark.parametrize("scheduler", ["threads", "distributed", "client", "client.get"])
def test_directory_outlives_store_only_on_cluster(scheduler, tmp_path):
    dask, distributed = map(requirements.require_module, ("dask", "distributed"))
    client = object.__new__(distributed.Client)  # Not connected.
    setting = {"client": client, "client.get": client.get}.get(scheduler, scheduler)
    with dask.config.set(scheduler=setting, temporary_directory=str(tmp_path)):
        directory = ScratchStore((8,), (8,)).directory
    assert directory.exists() == (scheduler != "threads")
