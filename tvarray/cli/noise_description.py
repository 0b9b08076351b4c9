"""One-line descriptions of a noise model, and of the model that removes the noise."""

import numpy as np

from tvarray.noise.model import Noise
from tvarray.pipeline.execution import ExecutionPlan


def describe_model(name: str, plan: ExecutionPlan) -> str:
    return f"{name} on the {plan.validated.backend.name} backend"


def describe_noise_or_weight(noise: Noise | None, weight: float | None) -> str:
    return describe_noise(noise) if noise else f"weight {weight:g}"


def describe_noise(noise: Noise) -> str:
    phrases = [f"noise {_format_range(noise.sigma)}"]
    if np.any(noise.gain):
        phrases.append(f"signal-dependent (gain {_format_range(noise.gain)})")
    if np.any(noise.correlation):
        phrases.append(f"spatially correlated (up to {np.max(noise.correlation):.2f})")
    if noise.field is not None:
        phrases.append(f"spatially varying (factor {_format_range(noise.field)})")
    if noise.basis is not None:
        phrases.append("correlated across channels")
    if noise.tails is not None:
        phrases.append("heavy-tailed")
    if np.any(noise.spiky):
        phrases.append("with hot or dead pixels")
    return ", ".join(phrases)


def _format_range(values: float | np.ndarray) -> str:
    low, high = (f"{float(value):.3g}" for value in (np.min(values), np.max(values)))
    return low if low == high else f"{low} to {high}"
