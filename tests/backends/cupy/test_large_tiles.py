"""The tile shapes for a saturated GPU, run on the CPU harness as a GPU with one SM."""

import pytest

import tvarray as tva
from tests.support import requirements
from tvarray.backend import LayerState
from tvarray.testing import BackendConformance
from tvarray.testing.cases import FilterCase, TVCase
from tvarray_cupy.filter_layers import _plan_tensor_layer


@pytest.fixture
def suite():
    suite = BackendConformance()
    suite.backend = requirements.get_cuda_on_cpu_backend(sm_count=1)
    return suite


@pytest.mark.parametrize(
    "case",
    [
        TVCase((1, 1, 70, 132)),
        TVCase((1, 1, 190, 132)),
        TVCase((3, 1, 65, 131), "item", spaced=True, bounded=True),
        TVCase((2, 1, 1800, 7)),
        TVCase((1, 1, 71, 131), "pixel", bounded=True),
        TVCase((1, 2, 66, 130)),
        TVCase((1, 1, 60, 130), dtype="float64"),
        TVCase((1, 9, 20, 40)),
        TVCase((1, 3, 5, 18, 34)),
    ],
    ids=str,
)
def test_large_tiles(suite, case):
    suite.test_dual_steps(case)


@pytest.mark.parametrize(
    "case",
    [FilterCase((2, 1, 40, 41), 7, 5, gate_count=4), FilterCase((1, 3, 35, 45), 41, 7)],
    ids=str,
)
def test_layer_with_several_rows_and_filter_chunks(suite, case):
    suite.test_advance(case)


@pytest.mark.parametrize(
    "case",
    [
        FilterCase((2, 4, 7, 37), 48, 3, gate_count=12),
        FilterCase((1, 3, 9, 38), 17, 5, gate_count=3),
        FilterCase((1, 8, 2, 2), 40, 2, gate_count=12),
    ],
    ids=str,
)
def test_tensor_cores_are_as_accurate_as_float32(suite, case, monkeypatch):
    def run_layers(backend, state, params):
        modified = state._replace(ahead=2 * state.ahead)
        return (
            backend.advance(modified, params, state.image, keep=False)[:4],
            backend.advance(LayerState(*state[:2]), params, None, keep=False)[:4],
        )

    suite.backend = requirements.get_cuda_on_cpu_backend(sm_count=1, capability="90")
    monkeypatch.setattr(suite.backend, "_launch_stages", None)  # The other kernel must not run.
    suite.assert_matches_portable("float32", run_layers, *case.build_layer())


@pytest.mark.parametrize("name", ["large", "colour", "stack", "fast"])
def test_white_noise_networks_fit_tensor_cores(name):
    network = tva.load_model(f"filters-{name}").network
    assert _plan_tensor_layer(*network.analysis.shape[1:4], network.blur.shape[1])
