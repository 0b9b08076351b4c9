"""The step sizes and momenta of the dual iteration. They do not depend on the data."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, islice

from tvarray.backend import Step

FIRST_RESTART_STEPS = 256


def generate_averaged_steps() -> Iterator[Step]:
    """Yield the steps of Zhu and Chan's primal-dual hybrid gradient method, in its dual form.

    The dual moves a fraction θ towards an auxiliary field that takes long steps. The pair obeys a
    wave equation, which is stable for ``θ·size < 4 − 2θ`` and propagates twice as fast as FISTA's.
    The constants were tuned on small photographs and generated volumes.
    """
    yield Step(1.0, -0.01)  # A longer first step would oscillate at the Nyquist frequency.
    yield from map(_compute_averaged_step, count(1))


@lru_cache(maxsize=1024)
def _compute_averaged_step(k: int) -> Step:
    theta = min(1.42 / (k + 1.43) ** 0.71, 10 / k)
    return Step(3.98 * (1 - theta / 2) * (1 - theta / 10) / theta, theta - 1)


def generate_fista_momentum() -> Iterator[float]:
    """Yield the momentum that follows each step: β₂, β₃, … (the first step has β₁ = 0)."""
    q = (1 + math.sqrt(5)) / 2
    while True:
        previous, q = q, (1 + math.sqrt(1 + 4 * q * q)) / 2
        yield (previous - 1) / q


def generate_fista_steps() -> Iterator[Step]:
    """Yield FISTA's steps, with momentum restarts at doubling intervals.

    Undamped momentum oscillates near the solution, so restarts reduce the step count several-fold
    at large weights. Unlike an adaptive restart, a fixed schedule needs no sum over the image.
    """
    for doublings in count():
        for beta in islice(generate_fista_momentum(), FIRST_RESTART_STEPS * 2**doublings - 1):
            yield Step(1.0, beta)
        yield Step(1.0, 0.0)
