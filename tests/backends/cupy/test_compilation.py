"""Every kernel compiles with NVRTC, within the limits of sm_75."""

import re
from collections import defaultdict
from importlib.resources import files
from itertools import cycle, product

import numpy as np
import pytest

from tests.support import requirements
from tvarray.backend import Problem, Step
from tvarray.testing.cases import FILTER_CASES, TV_CASES, FilterCase
from tvarray_cupy.backend import CupyBackend
from tvarray_cupy.tiling import plan_tiling

LARGE_SHAPES = [
    (1, 1, 4096, 4096),
    (1, 3, 2000, 3001),
    (1, 1, 384, 384, 384),
    (1, 2, 99, 99, 99),
    (1, 8, 500, 500),
    (1, 1, 10**7),
]
LARGE_LAYERS = [
    FilterCase((1, 3, 400, 400), 48, 5, gate_count=8),
    FilterCase((1, 4, 400, 400), 48, 3, gate_count=12),
    FilterCase((9, 8, 200, 200), 40, 2, gate_count=12),
    FilterCase((1, 1, 400, 400), 48, 7, gate_count=8, dtype="float64"),
    FilterCase((1, 1, 30, 30), 256, 15, gate_count=8, dtype="float64"),
]


class SourceRecorder:
    """A mock of CuPy that allocates nothing and records the source of each kernel."""

    ndarray = np.ndarray
    float32 = np.float32
    float64 = np.float64
    stack = staticmethod(np.stack)
    reshape = staticmethod(np.reshape)

    def __init__(self):
        self.sources = {}

    def empty(self, shape, dtype):
        return np.broadcast_to(np.zeros((), dtype), shape)

    def RawKernel(self, code, name):
        self.sources[code] = name
        return lambda *_: None

    zeros = empty
    ascontiguousarray = asarray = staticmethod(lambda array, copy=None: array)
    empty_like = staticmethod(lambda array: array)


class LargeGpuBackend(CupyBackend):
    sm_count, has_fast_tensor_cores = 132, True


def generate_problems(cupy):
    yield from (case.build_inputs()[0] for case in TV_CASES)
    for shape, dtype in product(LARGE_SHAPES, ("f4", "f8")):
        weight = np.ones((1,) * len(shape), dtype)
        yield Problem(cupy.empty(shape, dtype), weight, (1.0,) * (len(shape) - 2))


@pytest.fixture(scope="module")
def sources():
    cupy = SourceRecorder()
    backend = LargeGpuBackend(cupy)
    backend.to_aligned = backend.to_contiguous
    for problem in generate_problems(cupy):
        state = backend.dual_state(problem, None)
        backend.extremes(problem.image)
        backend.gradient(problem.image, problem.spacing)
        if len(problem.spacing) < 4:
            backend.dual_steps(problem, state, [Step(1, -0.5)] * 9)
            backend.dual_steps(
                problem, state, [Step(1, 0.5)] * (problem.image.shape in LARGE_SHAPES[:3:2])
            )
        if backend._is_resident(problem):
            backend.vertex_curvature(problem, state.dual)
            backend.vertex_step(problem, state.dual, 0.5)
    for case in FILTER_CASES + LARGE_LAYERS:
        image, bank, dual, threshold, gate = case.build_inputs()
        backend.analyse(image, bank)
        backend.synthesise(dual, bank)
        backend.filter_gradient(image, dual)
        backend.advance(*case.build_layer(), image, keep=True)
        if case.filter_count in (40, 48) and case.dtype == "float32":
            backend.advance(*case.build_layer(), image, keep=False)
        backend.layer_gradient(dual, threshold, gate, dual, gate and gate.activity)
        backend.matmul(bank[0], bank[0])
        backend.sort(bank)
        backend.ramp_sum(image, np.zeros((24, image.shape[1] + 1)), np.zeros(25))
    return cupy.sources


def test_sources_cover_all_kernel_files(sources):
    for path in (files("tvarray_cupy") / "kernels").iterdir():
        last_lines = path.read_text()[-200:]
        assert any(last_lines in code for code in sources), path.name


def test_kernels_compile(sources):
    """The variants of each kernel alternate between sm_90 and sm_75."""
    nvrtc, architectures = (
        requirements.require_module("cuda.bindings.nvrtc"),
        defaultdict(lambda: cycle((90, 75))),
    )
    for code, name in sources.items():
        architecture = 80 if name == "tensor_layer" else next(architectures[name])
        options = (
            f"-std=c++17 -ftz=true -Xptxas=-v -Ofc=mid -arch=sm_{architecture}".encode().split()
        )
        _, program = nvrtc.nvrtcCreateProgram(code.encode(), f"{name}.cu".encode(), 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(program)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, code[:400] + log.decode()
        assert all(int(size) <= 48 * 1024 for size in re.findall(rb"(\d+) bytes smem", log))


@pytest.mark.parametrize("seed", range(4))
def test_tiling_covers_random_shapes(seed):
    rng = np.random.default_rng(seed)
    for _ in range(500):
        rank, channels = int(rng.integers(1, 4)), int(2 ** rng.uniform(0, 5))
        shape = (
            int(2 ** rng.uniform(0, 8)),
            channels,
            *(2 ** rng.uniform(0, 24 / rank, rank)).astype(int).tolist(),
        )
        weight = (1, 1, *shape[2:]) if rng.integers(2) else (1,) * len(shape)
        bit_width, is_stepping = int(rng.choice([32, 64])), bool(rng.integers(2))
        tiling = plan_tiling(
            shape, weight, (1.0,) * rank, bit_width, is_stepping, int(rng.integers(1, 200))
        )
        counts = np.frombuffer(tiling.geometry, np.int64, 14)
        depth, height, width, *_, slab, halo_y, halo_x, slabs, tiles_y, tiles_x = counts[1:]
        defines = tiling.defines
        core_height, core_width = (
            defines["LINES"] * defines["ROWS"] - 2 * halo_y,
            defines["LANES"] * defines["COLUMNS"] - 2 * halo_x,
        )
        assert (
            slabs * slab >= depth,
            tiles_y * core_height >= height,
            tiles_x * core_width >= width,
        ) == (True,) * 3
        assert all(
            halo >= tiling.steps
            for halo, count in [(halo_y, tiles_y), (halo_x, tiles_x)]
            if count > 1
        )
        assert (
            width % defines["PACK"]
            == halo_x % defines["PACK"]
            == defines["COLUMNS"] % defines["PACK"]
            == 0
        )
        assert defines["ROWS"] * defines["COLUMNS"] <= 32 * defines["PACK"]
        assert tiling.threads[1] in (64, 128, 256, 512)
