"""Failures of graphs and of tensor cores, injected into the CPU harness."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace as Module

import numpy as np
import pytest

from tests.support import requirements
from tvarray.backend import to_host
from tvarray.testing import BackendConformance
from tvarray.testing.cases import FilterCase
from tvarray_cupy.backend import CupyBackend

TENSOR_CASE = FilterCase((1, 1, 6, 7), 16, 2, gate_count=1)
GRAPH_STAGES = ["MemoryPool", "begin_capture", "kernel", "end_capture", "launch"]


class FailingCuda:
    """A backend on the harness that raises in each of `failing_stages`, and logs every stage."""

    def __init__(self, *failing_stages):
        requirements.get_cuda_on_cpu_backend()
        from tests.support.cuda_on_cpu import FakeCupy

        self.failing_stages, self.stages, self.is_capturing = failing_stages, [], False
        cupy = FakeCupy(sm_count=1, capability="90")
        cupy.cuda.MemoryPool = lambda: self.enter_stage("MemoryPool") or Module(malloc=None)
        cupy.cuda.using_allocator, cupy.cuda.Stream = nullcontext, self.open_stream
        cupy.stream.is_capturing = lambda: self.is_capturing
        self._build_real_kernel, cupy.RawKernel = cupy.RawKernel, self.build_kernel
        self.backend = CupyBackend(cupy)

    def enter_stage(self, stage):
        self.stages.append(stage)
        if stage in self.failing_stages:
            raise RuntimeError(f"injected in {stage}")

    def build_kernel(self, code, name):
        def launch_kernel(*args):
            if name == "tensor_layer":
                self.enter_stage("tensor launch")
            if self.is_capturing:
                self.enter_stage("kernel")  # A captured kernel does not run.
            else:
                self._build_real_kernel(code, name)(*args)

        if name == "tensor_layer":
            self.enter_stage("tensor compilation")
        return launch_kernel

    @contextmanager
    def open_stream(self, non_blocking):
        def begin_capture():
            self.enter_stage("begin_capture")
            self.is_capturing = True

        def end_capture():
            self.is_capturing = False
            self.enter_stage("end_capture")
            return Module(launch=lambda: self.enter_stage("launch"))

        yield Module(begin_capture=begin_capture, end_capture=end_capture)


def build_suite(backend):
    suite = BackendConformance()
    suite.backend = backend
    return suite


@pytest.mark.parametrize(
    "stages", [*([stage] for stage in GRAPH_STAGES), ["kernel", "end_capture"]], ids="+".join
)
def test_failed_graph_falls_back_with_one_warning(stages):
    cuda = FailingCuda(*stages)
    suite = build_suite(cuda.backend)

    def run_two_graphs():
        suite.test_a_repeated_function_sees_each_vector()
        suite.test_replayed_results_are_their_own()

    with pytest.warns(RuntimeWarning, match=f"CUDA graph.*injected in {stages[0]}") as caught:
        run_two_graphs()
    assert len(caught) == 1
    assert cuda.stages.count(stages[0]) == 2  # Neither graph is retried.
    assert not cuda.is_capturing


@pytest.mark.parametrize("stage", ["tensor compilation", "tensor launch"])
def test_failed_tensor_kernel_falls_back_with_one_warning(stage):
    cuda = FailingCuda(stage)
    with pytest.warns(RuntimeWarning, match=f"tensor core.*injected in {stage}") as caught:
        build_suite(cuda.backend).test_advance(TENSOR_CASE)
    assert (len(caught), cuda.stages.count(stage)) == (1, 1)


def test_invalidated_capture_keeps_tensor_cores():
    cuda = FailingCuda("kernel")
    state, params = (
        record._make(None if array is None else cuda.backend.asarray(array) for array in record)
        for record in TENSOR_CASE.build_layer()
    )

    def run_layer(image):
        initial_state = state._replace(image=image, ahead=None)
        return [cuda.backend.advance(initial_state, params, None, keep=False).image]

    expected = to_host(run_layer(state.image)[0]).ravel()
    with pytest.warns(RuntimeWarning, match="CUDA graph") as caught:
        result = cuda.backend.repeated(run_layer)(state.image)
    np.testing.assert_array_equal(to_host(result), expected)
    assert (len(caught), cuda.stages[-1]) == (1, "tensor launch")


def test_error_of_function_propagates_without_capture():
    cuda = FailingCuda()
    with pytest.raises(IndexError):
        cuda.backend.repeated(lambda vector: [vector[9]])(cuda.backend.asarray(np.zeros(3)))
    assert cuda.stages == []


def test_worker_thread_captures_no_graph():
    cuda = FailingCuda()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(build_suite(cuda.backend).test_replayed_results_are_their_own).result()
    assert cuda.stages == []
