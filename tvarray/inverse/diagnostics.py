"""Figures with which to check a deconvolution."""

import math
from typing import NamedTuple

import numpy as np

from tvarray.backend import get_namespace, sum_per_item, to_host
from tvarray.inverse.algorithms import Restoration
from tvarray.inverse.likelihood import Likelihood
from tvarray.inverse.operators.base import Operator
from tvarray.tiling.tiled_image import Tile
from tvarray.tv.scaling import Scaling


class FitSums(NamedTuple):
    """The figures of one group of images, or of one tile, over its measured pixels.

    `misfit` is the sum of the squared residuals over the noise variance, or NaN if that is unknown.
    """

    iteration_count: int
    pixel_count: float
    input_flux: float
    result_flux: float
    misfit: float


def sum_fit(
    tile: Tile, solved: Restoration, blur: Operator, likelihood: Likelihood, scaling: Scaling
) -> FitSums:
    """Sum the figures over the box of `tile`, which excludes its halo."""
    xp, prediction = get_namespace(tile.image), blur.forward(solved.unknowns)
    weight = likelihood.with_variance_at(prediction).weight * xp.ones_like(prediction)
    known, squares = xp.astype(weight > 0, weight.dtype), (likelihood.measured - prediction) ** 2
    terms = known, known * tile.image, known * solved.image, weight * squares
    box = tile.box_slices if tile.box else ...
    *sums, misfit = to_host(xp.stack([sum_per_item(term[box]) for term in terms])).astype(float)
    sigma = math.nan if likelihood.sigma is None else likelihood.sigma / scaling.scale
    misfit = misfit / np.where(sigma == 0, math.nan, sigma) ** 2
    return FitSums(solved.iteration_count, *np.sum([*sums, misfit], axis=1).tolist())


class DeconvolutionDiagnostics:
    """Collects figures from the calls of `deconvolve` that receive it.

    Each attribute covers all images and tiles that have been solved in this process, and is None
    until there is one. For a Dask array, read them after computing the result.

    Attributes
    ----------
    iteration_count : int or None
        The largest number of iterations of any image or tile.
    flux_ratio : float or None
        The sum of the result over that of the input, on the measured pixels. It exceeds 1 if the
        PSF spreads light beyond the image, and is below 1 if light came from outside.
    residual_ratio : float or None
        The RMS difference between the input and the re-blurred result, over the noise's sigma.
        Well above 1, the PSF or the noise model is wrong. None for a call with a `weight`.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> image = np.random.default_rng(0).normal(100, 5, (64, 64))
    >>> diagnostics = tva.DeconvolutionDiagnostics()
    >>> _ = tva.deconvolve(image, np.ones((3, 3)), sigma=5, diagnostics=diagnostics)
    >>> round(diagnostics.flux_ratio, 2), round(diagnostics.residual_ratio, 1)
    (1.0, 1.0)
    """

    def __init__(self) -> None:
        self._records: list[FitSums] = []

    def __repr__(self) -> str:
        names = "iteration_count", "flux_ratio", "residual_ratio"
        return f"DeconvolutionDiagnostics({', '.join(f'{n}={getattr(self, n)}' for n in names)})"

    @property
    def iteration_count(self) -> int | None:
        return max((record.iteration_count for record in self._records), default=None)

    @property
    def flux_ratio(self) -> float | None:
        return self._divide_sums("result_flux", "input_flux")

    @property
    def residual_ratio(self) -> float | None:
        ratio = self._divide_sums("misfit", "pixel_count")
        return ratio and math.sqrt(ratio)

    def add_record(self, record: FitSums) -> None:
        """Include `record`. The solver calls this, from any thread."""
        self._records.append(record)

    def _divide_sums(self, *names: str) -> float | None:
        numerator, denominator = (sum(getattr(r, name) for r in self._records) for name in names)
        return numerator / denominator if denominator and math.isfinite(numerator) else None
