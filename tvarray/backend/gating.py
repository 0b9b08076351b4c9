"""The pointwise operations of a gate, on the Array API."""

from tvarray.backend import correlation
from tvarray.backend.arrays import Array, get_namespace
from tvarray.backend.records import Gate


def mix_planes(matrix: Array, planes: Array) -> Array:
    """Apply `matrix` across the planes, at every pixel."""
    return correlation.correlate_valid(planes, matrix[..., None, None])


def compute_mix_gradient(planes: Array, grad_mixed: Array) -> Array:
    return correlation.compute_filter_gradient(planes, grad_mixed)[..., 0, 0]


def compute_threshold_scale(gate: Gate) -> tuple[Array, Array]:
    """Return the factor on the thresholds, in (0, 2), and its derivative in `logit`."""
    logit = mix_planes(gate.spread, gate.activity)
    inverse_norm = 1 / get_namespace(logit).sqrt(1 + logit * logit)
    return 1 + logit * inverse_norm, inverse_norm**3
