"""Local redistribution of a flux residual."""

import numpy as np
import pytest

from tvarray.backend import Backend
from tvarray.noise.flux_correction import distribute_residual


def test_distributed_residual_is_conserved_and_local(rng):
    residual = np.zeros((1, 1, 40, 40))
    residual[..., 1, 2] = 7
    result = distribute_residual(Backend(), residual, rng.uniform(0.1, 9, residual.shape), [2, 2])
    assert result.sum() == pytest.approx(7)
    assert not result[..., 10:, :].any()
