"""The conformance suite rejects faulty backends."""

import numpy as np
import pytest

import tvarray as tva
from tvarray.testing import BackendConformance
from tvarray.testing.cases import FILTER_CASES, TV_CASES


class PeriodicGradientBackend(tva.Backend):
    def gradient(self, image, spacing):
        return np.stack([(np.roll(image, -1, a) - image) / h for a, h in enumerate(spacing, 2)])


class MissingStepBackend(tva.Backend):
    def dual_steps(self, problem, state, steps, active=None):
        return super().dual_steps(problem, state, steps[:-1], active)


class MutatingBackend(tva.Backend):
    def project_ball(self, field, radius, isotropic):
        field[...] = super().project_ball(field, radius, isotropic)
        return field


class FlippedFilterBackend(tva.Backend):
    def analyse(self, image, bank, onto=None):
        return super().analyse(image, bank[..., ::-1, ::-1], onto)


@pytest.mark.parametrize(
    ("backend_class", "test_name", "case"),
    [
        (PeriodicGradientBackend, "test_operators", TV_CASES[4]),
        (MutatingBackend, "test_operators", TV_CASES[4]),
        (MissingStepBackend, "test_dual_steps", TV_CASES[4]),
        (FlippedFilterBackend, "test_filtering", FILTER_CASES[0]),
    ],
)
def test_suite_rejects_faulty_backend(backend_class, test_name, case):
    suite = BackendConformance()
    suite.backend = tva.Backend()
    getattr(suite, test_name)(case)
    suite.backend = backend_class()
    with pytest.raises(AssertionError):
        getattr(suite, test_name)(case)


def test_suite_rejects_widened_dtype():
    class Float64Backend(tva.Backend):
        def analyse(self, image, bank, onto=None):
            return super().analyse(image, bank, onto).astype(float)

    suite = BackendConformance()
    suite.backend = Float64Backend()
    with pytest.raises(AssertionError, match="wrong precision"):
        suite.test_filtering(FILTER_CASES[0])
