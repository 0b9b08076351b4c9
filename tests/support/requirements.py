"""Requirements of tests. A missing one skips the test, or fails it where it is mandatory."""

import functools
import importlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tvarray as tva

#: Model files as each released version wrote them. Every later release must load them.
RELEASED_MODELS = Path(__file__).parents[1] / "released_models"


def skip_or_fail(reason, variable="CI"):
    (pytest.fail if os.environ.get(variable) else pytest.skip)(reason)


def require_module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return skip_or_fail(f"{name} is not installed: {error}")


def require_deepinv():
    """deepinv imports torchvision, which lacks its compiled operators with a CPU-only PyTorch."""
    torch = require_module("torch")
    try:
        return importlib.import_module("deepinv")
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        for name in [name for name in sys.modules if name.startswith(("torchvision", "deepinv"))]:
            del sys.modules[name]
    except ImportError:
        pass
    return require_module("deepinv")


def require_compiler():
    if sys.platform != "linux" or not shutil.which("g++"):
        skip_or_fail("Running CUDA kernels on the CPU needs Linux and g++.")


@functools.cache
def get_cuda_on_cpu_backend(sm_count=8, capability="75"):
    require_compiler()
    require_module("array_api_strict")
    from tests.support.cuda_on_cpu import FakeCupy
    from tvarray_cupy.backend import CupyBackend

    class CudaOnCpuBackend(CupyBackend):
        def repeated(self, function):
            """The harness has no CUDA graphs. Like a graph, this reuses one output buffer."""
            call, outputs = tva.Backend.repeated(self, function), []

            def replay_graph(vector):
                outputs.append(call(vector))
                outputs[0][...] = outputs[-1]
                del outputs[1:]
                return outputs[0]

            return replay_graph

    return CudaOnCpuBackend(FakeCupy(sm_count, capability))


def require_gpu():
    status = tva.backends()["cupy"]
    if not status.available:
        skip_or_fail(status.reason, "TVARRAY_REQUIRE_GPU")
    return importlib.import_module("cupy")


def run_python(code, **environment):
    """Run `code` in a fresh interpreter, and return what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout
