"""``tvarray selftest``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click
import numpy as np

import tvarray as tva
from tvarray.cli import options

SIGMA = 10.0
#: The limit on the RMS difference from the portable code, as a fraction of `SIGMA`. Rounding
#: differences are far smaller, except that training amplifies them.
TOLERANCE, TRAINING_TOLERANCE = 0.005, 0.05
#: A GPU backend replays a CUDA graph from the third call on.
CALL_COUNT = 4


def _build_checks() -> dict[str, tuple[Callable[..., Any], float]]:
    """Return each check's function, which takes ``backend=``, and its tolerance."""
    rng = np.random.default_rng(0)
    z, y, x = np.indices((12, 67, 93))  # Odd sizes reach the kernels' partial tiles.
    clean = np.where(np.sin(x / 7 + z / 5) * np.cos(y / 9) > 0, 150, 50).astype(np.float32)
    volume = rng.normal(clean, SIGMA).astype(np.float32)
    image, colour = volume[0], np.moveaxis(volume[:3], 0, -1)
    denoise_tv = partial(tva.denoise_tv, weight=SIGMA)

    def run_trainer(trainer: Callable[..., tva.Model], backend: str) -> Any:
        model = trainer([clean[0]], sigma=SIGMA, steps=10, backend=backend)
        return tva.denoise(image, sigma=SIGMA, model=model, backend=backend)

    calls: dict[str, Callable[..., Any]] = {
        "denoise_tv, image": partial(denoise_tv, image, tol=1e-3),
        "denoise_tv, colour": partial(denoise_tv, colour, channel_axis=-1, tol=None, max_iter=50),
        "denoise_tv, volume": partial(denoise_tv, volume, tol=None, max_iter=50),
        "denoise_tv, automatic weight": partial(tva.denoise_tv, image, tol=1e-3),
        "denoise, image": partial(tva.denoise, image),
        "denoise, colour": partial(tva.denoise, colour, channel_axis=-1),
        "denoise, volume": partial(tva.denoise, volume[:, :33, :45]),
        "deconvolve": partial(tva.deconvolve, image, np.ones((3, 3))),
    }
    trainers: dict[str, Callable[..., tva.Model]] = {
        "train_filters": partial(tva.train_filters, layers=3, batch=2, crop=32),
        "train_weights": partial(tva.train_weights, kind="constant"),
    }
    return {name: (call, TOLERANCE) for name, call in calls.items()} | {
        name: (partial(run_trainer, trainer), TRAINING_TOLERANCE)
        for name, trainer in trainers.items()
    }


def _measure_difference(call: Callable[..., Any], backend: str) -> float:
    """Return the largest RMS difference from the portable code over `SIGMA`. NaN propagates."""
    expected = call(backend="portable")
    errors = [np.mean((call(backend=backend) - expected) ** 2) for _ in range(CALL_COUNT)]
    return float(np.sqrt(np.max(errors))) / SIGMA


@click.command()
@options.device
def selftest(backend: str | None) -> None:
    """Compare the main calls on this machine's device with the portable code.

    Each line gives the RMS difference as a fraction of the noise. The exit status is 1 if a
    difference exceeds its limit, or if a call raises an error.
    """
    backend = backend or tva.solve_tv(np.zeros(2, np.float32), 1).backend
    click.echo(f"Comparing the {backend} backend with the portable code.")
    checks, failure_count = _build_checks(), 0
    for name, (call, tolerance) in checks.items():
        try:
            difference = _measure_difference(call, backend)
            has_passed = difference <= tolerance
            detail = f"difference {difference:.1e}, limit {tolerance:g}"
        except Exception as error:  # A driver may raise any type, and later checks still inform.
            has_passed, detail = False, f"{type(error).__name__}: {error}"
        failure_count += not has_passed
        click.echo(f"{'ok' if has_passed else 'FAILED':6}  {name}: {detail}")
    if failure_count:
        raise click.ClickException(f"{failure_count} of {len(checks)} checks failed.")
