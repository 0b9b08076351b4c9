"""Priors as proximal maps on packed images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Self, TypeAlias

import numpy as np

from tvarray.backend import (
    Array,
    Backend,
    Problem,
    Step,
    convert_like,
    convert_per_item,
    get_namespace,
    reshape_per_item,
)
from tvarray.inputs import Layout
from tvarray.inverse.operators.base import Prox
from tvarray.models.denoiser import Denoiser, RelativeSpacing
from tvarray.noise.model import DARK_KNOT_COUNT, PackedNoise, broadcast_per_channel
from tvarray.noise.normaliser import WhiteNoiseNormaliser
from tvarray.noise.variance_stabilisation import VarianceStabiliser
from tvarray.tv.scaling import Scaling
from tvarray.tv.step_schedules import generate_fista_steps

#: Dual steps of one TV prox. The last has zero momentum, so none carries over to the next call.
TV_PROX_STEPS = (*islice(generate_fista_steps(), 15), Step(1.0, 0.0))


def build_tv_prox(backend: Backend, problem: Problem, step_size: Array) -> Prox:
    """Return the prox of `step_size` times the TV term of `problem`.

    Each call is warm-started from the previous dual, so the outer solver's fixed point is exact.
    """
    problem = replace(problem, weight=step_size * problem.weight)
    state = backend.dual_state(problem, None)

    def apply_prox(image: Array) -> Array:
        nonlocal state
        # The caller still holds the previous result, which the backend may overwrite.
        initial = state._replace(result=get_namespace(image).zeros_like(state.result))
        state, _ = backend.dual_steps(replace(problem, image=image), initial, TV_PROX_STEPS)
        return state.result

    return apply_prox


@dataclass(frozen=True)
class LearnedPrior:
    """A plug-and-play prior: `model` replaces the prox."""

    backend: Backend
    model: Denoiser
    spacing: RelativeSpacing

    def build_prox(self, sigma: np.ndarray, use_draft: bool = False) -> Prox:
        """Return a denoiser for white noise with per-problem `sigma`."""
        model = self.model.select_draft_model() if use_draft else self.model
        predict = partial(model.predict_noise, self.backend, spacing=self.spacing)
        return lambda image: WhiteNoiseNormaliser(convert_per_item(sigma, image)).denoise(
            self.backend, image, predict
        )


@dataclass(frozen=True)
class CallablePrior:
    """A user's ``denoiser(image, sigma)``, called in the input's layout and units."""

    denoiser: Callable[[Array, float], Array]
    layout: Layout
    scaling: Scaling

    def build_prox(self, sigma: np.ndarray, use_draft: bool = False) -> Prox:
        def apply_prox(packed: Array) -> Array:
            image = self.layout.unpack_image(self.scaling.inverse(packed))
            result = self.denoiser(image, float((sigma * self.scaling.scale)[0]))
            if tuple(getattr(result, "shape", ())) != self.layout.shape:
                raise ValueError(
                    f"model must return an image of shape {self.layout.shape}, got "
                    f"{getattr(result, 'shape', type(result).__name__)}."
                )
            return self.scaling.forward(self.layout.pack_image(convert_like(result, image)))

        return apply_prox


Prior: TypeAlias = LearnedPrior | CallablePrior


@dataclass(frozen=True)
class AnscombeTransform:
    """The Anscombe transform in the units of `scaling`, with slope 1 at the mean.

    Like Richardson–Lucy, a prior in this domain permits more structure at higher intensity. Dark
    backgrounds stay dark, and bright spots can sharpen.
    """

    stabiliser: VarianceStabiliser
    scaling: Scaling

    @classmethod
    def from_noise(cls, noise: PackedNoise, scaling: Scaling) -> Self:
        """Use a linear variance model: a restored image exceeds the range of a measured curve."""
        variance = noise.sigma**2
        if noise.variance.size:  # The line must not underestimate the variance at the dark knots.
            increase = noise.gain[..., None] * (noise.level[..., None] - noise.brightness)
            extrapolated = (variance[..., None] * noise.variance + increase)[..., :DARK_KNOT_COUNT]
            variance = np.maximum(np.median(extrapolated, axis=2), variance / 2)
        linear = replace(noise, sigma=np.sqrt(variance), variance=noise.variance[..., :0])
        return cls(VarianceStabiliser.from_noise(linear), scaling)

    def forward(self, image: Array) -> Array:
        return self._broadcast_scale(image) * self.stabiliser.forward(self.scaling.inverse(image))

    def inverse(self, values: Array) -> Array:
        stabilised = values / self._broadcast_scale(values)
        return self.scaling.forward(self.stabiliser.invert_algebraically(stabilised))

    def compute_inverse_slope(self, image: Array) -> Array:
        """Return the derivative of `inverse` at ``forward(image)``."""
        variance = self.stabiliser.compute_variance(self.scaling.inverse(image))
        return get_namespace(image).sqrt(variance)

    def _broadcast_scale(self, image: Array) -> Array:
        return broadcast_per_channel(self.stabiliser.scale / self.scaling.scale[:, None], image)


def clip_to_bounds(problem: Problem, image: Array) -> Array:
    if problem.bounds is None:
        return image
    lower, upper = (reshape_per_item(bound, image) for bound in problem.bounds)
    return get_namespace(image).clip(image, lower, upper)
