"""Discovery and selection of backends."""

import os
import sys

import numpy as np
import pytest

import tvarray as tva
from tests.support import requirements

PLUGIN = """
import tvarray as tva

class CountingBackend(tva.Backend):
    name = "array_api_strict"
    call_count = 0

    def gradient(self, image, spacing):
        CountingBackend.call_count += 1
        return super().gradient(image, spacing)

def load_broken():
    raise OSError("no licence server")
"""


@pytest.fixture
def install_plugin(tmp_path):
    """Return a function that installs entry points and returns the environment that finds them."""

    def install_entries(entries):
        (tmp_path / "plugin.py").write_text(PLUGIN)
        dist_info = tmp_path / "plugin-1.0.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
        (dist_info / "entry_points.txt").write_text(f"[tvarray.backends]\n{entries}\n")
        return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    return install_entries


def test_plugin_backend_is_discovered_and_selected(install_plugin):
    requirements.require_module("array_api_strict")
    code = """
        import array_api_strict as xp, plugin, tvarray as tva
        assert tva.backends()["array_api_strict"].available
        assert tva.solve_tv(xp.asarray([0.0, 1.0]), 0.1).backend == "array_api_strict"
        assert plugin.CountingBackend.call_count > 0
    """
    requirements.run_python(code, **install_plugin("array_api_strict = plugin:CountingBackend"))


def test_cli_selects_plugin_backend_by_device(install_plugin, tmp_path):
    np.save(tmp_path / "in.npy", np.eye(9))
    paths = [str(tmp_path / name) for name in ("in.npy", "out.npy")]
    code = f"""
        import plugin
        from tvarray.backend.registry import get_device_backends
        from tvarray.cli import main
        assert get_device_backends()["rocm"] == "third"
        main(["denoise", *{paths}, "--weight", "1", "--device", "rocm"], standalone_mode=False)
        assert plugin.CountingBackend.call_count > 0
    """
    entries = "third = plugin:CountingBackend\n[tvarray.devices]\nrocm = plugin:CountingBackend"
    requirements.run_python(code, **install_plugin(entries))


def test_broken_backend_warns_once_and_falls_back(install_plugin):
    code = """
        import warnings, array_api_strict as xp, tvarray as tva
        assert tva.backends()["array_api_strict"].reason == "no licence server"
        with warnings.catch_warnings(record=True, action="always") as caught:
            names = [tva.solve_tv(xp.asarray([0.0, 1.0]), 0.1).backend for _ in range(2)]
        assert names == ["portable"] * 2
        assert len(caught) == 1 and "no licence server" in str(caught[0].message)
    """
    requirements.run_python(code, **install_plugin("array_api_strict = plugin:load_broken"))


NO_CUPY = """
    class MissingCupyFinder:
        def find_spec(name, *_):
            if name == "cupy": raise ModuleNotFoundError(name)
    sys.meta_path.insert(0, MissingCupyFinder)
"""
NO_DRIVER = """
    class CUDARuntimeError(RuntimeError): pass
    def getDeviceCount(): raise CUDARuntimeError("cudaErrorInsufficientDriver")
    from types import SimpleNamespace as Module
    runtime = Module(CUDARuntimeError=CUDARuntimeError, getDeviceCount=getDeviceCount)
    sys.modules["cupy"] = Module(cuda=Module(runtime=runtime), ndarray=Module)
"""
GPU_TEMPLATE = """
    from types import SimpleNamespace as Module
    cuda = Module(runtime=Module(getDeviceCount=lambda: 1), nvrtc=Module(getSupportedArchs={}))
    cuda.Device = lambda: Module(compute_capability="70")
    sys.modules["cupy"] = Module(cuda=cuda, ndarray=Module)
"""
NO_NVRTC, OLD_GPU = map(GPU_TEMPLATE.format, ["lambda: open('libnvrtc.so')", "lambda: (75, 90)"])


@pytest.mark.parametrize(
    ("setup", "cause"),
    [(NO_CUPY, "not installed"), (NO_DRIVER, "driver"), (NO_NVRTC, "NVRTC"), (OLD_GPU, "sm_70")],
    ids=["no CuPy", "no driver", "no NVRTC", "old GPU"],
)
def test_unavailable_gpu_error_names_cause_and_extra(setup, cause):
    output = requirements.run_python(f"""
    import sys, tvarray as tva
    from tvarray.cli import options
    {setup}
    try:
        tva.denoise_tv([0.0, 1.0], 0.1, backend="cupy")
    except tva.BackendUnavailableError as error:
        print(error, "With --device auto:", options._resolve_backend(None, None, "auto"))
        print(tva.solve_tv([0.0, 1.0], 0.1).backend)
    """)
    assert cause in output
    assert ("'cuda12' extra" if setup == OLD_GPU else "'cuda12' or 'cuda13'") in output
    assert output.endswith("auto: None\nnumpy\n")


def test_numpy_backend_rejects_foreign_arrays():
    xp = requirements.require_module("array_api_strict")
    with pytest.raises(TypeError, match="takes NumPy arrays"):
        tva.denoise_tv(xp.asarray(np.ones(3)), 1, backend="numpy")


def test_import_defers_heavy_dependencies():
    heavy_modules = "numba cupy dask zarr scipy PIL tifffile imagecodecs nibabel torch tqdm"
    loaded = requirements.run_python("import sys, tvarray, tvarray.cli; print(*sys.modules)")
    assert not set(heavy_modules.split()) & set(loaded.split())


XFAIL_DISTRIBUTED_IMPORT = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="Dask's rechunk imports distributed, which adds 1 key to dask.config; expected 0.",
)


@pytest.mark.parametrize(
    "preloaded", ["distributed", pytest.param("dask", marks=XFAIL_DISTRIBUTED_IMPORT)]
)
def test_solver_preserves_global_settings(preloaded):
    requirements.require_module("dask.array")
    requirements.run_python(f"""
        import copy, xml.etree.ElementTree as xml
        import dask.array as da, dask.config, {preloaded}, numba, numba.core.event as event

        def get_settings():
            listeners = [(kind, list(items)) for kind, items in event._registered.items() if items]
            return copy.deepcopy(dask.config.config), dict(xml._namespace_map), listeners

        before, during = get_settings(), []
        import tvarray as tva
        from tvarray.pipeline import execution
        tva.backends()
        assert execution.JOINED_BYTES > 0
        execution.JOINED_BYTES = 0
        image = da.ones((40, 40), chunks=20)
        tva.denoise_tv(image, 1, progress=lambda _: during.append(get_settings()))
        assert during and all(settings == before for settings in [*during, get_settings()])
        exec("def double(x): return 2 * x", scope := dict())
        assert numba.njit(scope["double"])(2) == 4
    """)


def test_disabled_jit_selects_portable_backend():
    code = "import tvarray as tva; print(tva.solve_tv([0.0, 1.0], 0.1).backend)"
    assert requirements.run_python(code, NUMBA_DISABLE_JIT="1") == "portable\n"
