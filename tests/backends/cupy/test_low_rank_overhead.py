"""The host's operations in the low-rank model, which on a GPU are launches, uploads and waits.

Each array that array-api-strict creates counts as a launch, views included, so the count is an
upper bound. A backend's filter counts as one. The filters run on NumPy, since the results steer the
model, and the CUDA harness would take minutes.
"""

from collections import Counter

import numpy as np
import pytest

import tvarray as tva
from tests.support import requirements
from tvarray.backend import Backend, choose_backend
from tvarray.simulate.calcium import simulate_calcium
from tvarray_cupy.backend import CupyBackend

#: The limits for one block, whatever the number of its patches.
LIMITS = {
    "time_axis": {"launches": 2600, "decompositions": 27, "uploads": 65, "synchronisations": 17},
    "channel_axis": {"launches": 1600, "decompositions": 11, "uploads": 70, "synchronisations": 14},
}


@pytest.fixture
def count_operations(monkeypatch):
    xp, counts = requirements.require_module("array_api_strict"), Counter()
    array_type, host_backend = type(xp.zeros(1)), choose_backend(np.zeros(1), "numpy")

    def patch_counter(owner, name, kind, predicate=lambda *_, **__: True):
        def call_and_count(*args, **options):
            counts[kind] += bool(predicate(*args, **options))
            return original(*args, **options)

        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, staticmethod(call_and_count) if name == "_new" else call_and_count
        )

    def predict_on_host(model, backend, image, spacing):
        return xp.from_dlpack(predict_noise(model, host_backend, np.from_dlpack(image), spacing))

    class CountedBackend(Backend):
        batch_pixels = CupyBackend.batch_pixels

        def smooth(self, image, axis, taps):
            values = np.ascontiguousarray(np.from_dlpack(image))
            return xp.from_dlpack(host_backend.smooth(values, axis, np.from_dlpack(taps)))

    predict_noise = tva.FilterModel.predict_noise
    monkeypatch.setattr(tva.FilterModel, "predict_noise", predict_on_host)
    patch_counter(array_type, "_new", "launches")
    for name in ("eigh", "eigvalsh", "solve"):
        patch_counter(xp.linalg, name, "decompositions")
    patch_counter(xp, "asarray", "uploads", lambda _, **options: "device" in options)
    patch_counter(
        array_type, "__dlpack__", "synchronisations", lambda *_, **to: to.get("dl_device")
    )
    for conversion in ("__bool__", "__float__", "__int__"):
        patch_counter(array_type, conversion, "synchronisations")

    def count_operations(image, **options):
        counts.clear()
        tva.denoise(xp.asarray(image), sigma=1, backend=CountedBackend(), **options)
        return dict(counts)

    return count_operations


@pytest.mark.parametrize("axis_name", LIMITS)
def test_operation_count_does_not_grow_with_patch_count(count_operations, rng, axis_name):
    clean = simulate_calcium(200, 32, photons=5).clean[: 200 if axis_name == "time_axis" else 40]
    for repeat_count in (1, 4):  # The first call uploads the weights.
        image = np.float32(rng.normal(np.tile(clean, (1, 2, 2 * repeat_count))))
        counts = count_operations(image, model="low-rank", **{axis_name: 0})
        assert min(counts.values()) > 0
        if repeat_count > 1:
            assert all(counts[kind] <= limit for kind, limit in LIMITS[axis_name].items()), counts
