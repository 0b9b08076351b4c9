"""Convolution with a point spread function."""

import math
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import array_api_extra as xpx
import numpy as np

from tvarray.arrays import take_indices
from tvarray.backend import Array, Backend, convert_like, get_namespace, sum_per_item, to_host
from tvarray.inverse.likelihood import Likelihood
from tvarray.inverse.operators.base import ArrayFunction, Operator, Prox, Schedule

#: Inner ADMM: ratio of its penalty to the square root of the outer one; over-relaxation factor.
COUPLING, RELAXATION = 0.6, 1.9
#: A denoiser fills the margins slowly, and errors there cause ringing far into the image.
WARMUP_STEP_COUNT = 15
#: Smaller arrays do not amortise the import of `scipy.fft` and its threads.
MIN_THREADED_SIZE = 2**15


class BlurOperator(Operator):
    """Circular convolution on `domain`, cropped to the grid of the packed image `prototype`.

    `psf` is packed, and centred as in `scipy.ndimage.convolve`. Where it exceeds `domain` it
    wraps around, which conserves its flux.
    """

    schedule = Schedule(9, 2, 0.0)

    def __init__(
        self, backend: Backend, psf: np.ndarray, domain: tuple[int, ...], prototype: Array
    ) -> None:
        self.domain = domain
        self._margins = _compute_margins(prototype.shape[2:], domain)
        self.warmup_step_count = WARMUP_STEP_COUNT * bool(np.any(self._margins))
        # The axes along which the PSF has one sample, such as time, need no transform.
        axes = [axis for axis in range(2, psf.ndim) if psf.shape[axis] > 1] or [psf.ndim - 1]
        lengths = [domain[axis - 2] for axis in axes]
        self._fft, self._ifft = _build_transforms(backend, axes, lengths, prototype)
        for axis, length in zip(axes, lengths, strict=True):
            psf = _wrap_kernel(psf, axis, length)
        # The factor cancels the FFT's normalisation.
        self._transfer = self._fft(convert_like(psf, prototype) * math.sqrt(math.prod(lengths)))
        self._conjugate = get_namespace(prototype).conj(self._transfer)

    @cached_property
    def _power(self) -> Array:
        return get_namespace(self._transfer).abs(self._transfer) ** 2

    @cached_property
    def lipschitz(self) -> float:  # type: ignore[override]
        return float(get_namespace(self._power).max(self._power))

    def convolve(self, image: Array) -> Array:
        """Return `forward` on the whole domain."""
        return self._apply_filter(image, self._transfer)

    def correlate(self, values: Array) -> Array:
        """Return the adjoint of `convolve`."""
        return self._apply_filter(values, self._conjugate)

    def forward(self, image: Array) -> Array:
        return self.crop_margins(self.convolve(image))

    def adjoint(self, values: Array) -> Array:
        return self.correlate(self.pad_zeros(values))

    def compute_coverage(self) -> np.ndarray:
        power = to_host(sum_per_item(self._power)) / np.prod(self._power.shape[1:])
        return np.asarray(power / self.lipschitz)

    def crop_margins(self, image: Array) -> Array:
        return image[:, :, *(slice(before, -after or None) for before, after in self._margins)]

    def count_cg_steps(self, accuracy: int) -> int:
        return 2 + accuracy

    def build_preconditioner(self, penalty: Array) -> ArrayFunction:
        return partial(self._apply_filter, response=1 / (self._power + penalty))

    def build_direct_prox(
        self, likelihood: Likelihood, penalty: Array, start: Array, accuracy: int
    ) -> Prox:
        """With uniform weights and no margins, solve in the Fourier domain. Otherwise run an inner
        ADMM with the uncropped blur as auxiliary variable (Almeida and Figueiredo)."""
        xp, measured, weight = get_namespace(start), likelihood.measured, likelihood.weight
        if isinstance(weight, float) and measured.shape == start.shape:
            response = 1 / (self._power + penalty)
            from_data = response * self._conjugate * self._fft(measured)
            return lambda image: self._ifft(from_data + penalty * response * self._fft(image))
        # Weak coupling converges faster in the margins, and strong coupling on the measured pixels.
        coupling = COUPLING * (accuracy * penalty) ** 0.5
        response = 1 / (coupling * self._power + penalty)
        blur_gain, centre_gain = coupling * response * self._conjugate, penalty * response
        data_gain = self.pad_zeros(xp.broadcast_to(weight / (weight + coupling), measured.shape))
        measured, target = self.pad_zeros(measured), self.convolve(start)

        def apply_prox(centre: Array) -> Array:
            nonlocal target
            from_centre = centre_gain * self._fft(centre)
            # As in `iterate_admm`, `blurred` is the prox of `target`.
            for _ in range(accuracy):
                multiplier = data_gain * (measured - target)
                blurred = target + multiplier
                spectrum = from_centre + blur_gain * self._fft(blurred + multiplier)
                target = target + RELAXATION * (self._ifft(spectrum * self._transfer) - blurred)
            return self._ifft(spectrum)

        return apply_prox

    def _apply_filter(self, image: Array, response: Array) -> Array:
        return self._ifft(self._fft(image) * response)

    def pad_zeros(self, values: Array) -> Array:
        """Return the adjoint of `crop_margins`."""
        if not np.any(self._margins):
            return values
        return xpx.pad(values, [(0, 0), (0, 0), *self._margins], xp=get_namespace(values))


def _wrap_kernel(kernel: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Move the centre of `axis` to index 0 of a period of `length`, and sum what overlaps."""
    source = np.moveaxis(kernel, axis, 0)
    wrapped = np.zeros((*kernel.shape[:axis], length, *kernel.shape[axis + 1 :]))
    for offset, values in enumerate(source, start=-(len(source) // 2)):
        np.moveaxis(wrapped, axis, 0)[offset % length] += values
    return wrapped


def _build_transforms(
    backend: Backend, axes: list[int], lengths: list[int], prototype: Array
) -> tuple[ArrayFunction, ArrayFunction]:
    """Return the real FFT and its inverse."""
    fft = get_namespace(prototype).fft
    # With its default norm, NumPy would transform float32 input in float64.
    options: dict[str, Any] = {"s": tuple(lengths), "axes": tuple(axes), "norm": "ortho"}
    if isinstance(prototype, np.ndarray) and prototype.size >= MIN_THREADED_SIZE:
        fft, options["workers"] = import_module("scipy.fft"), backend.threads
    return partial(fft.rfftn, **options), partial(fft.irfftn, **options)


def _compute_margins(grid: tuple[int, ...], domain: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return the padding (before, after) per axis that centres `grid` in `domain`."""
    return [((m - n) // 2, (m - n + 1) // 2) for n, m in zip(grid, domain, strict=True)]


def pad_edges(image: Array, domain: tuple[int, ...]) -> Array:
    """Centre `image` in `domain` by replicating its edges."""
    for axis, (before, after) in enumerate(_compute_margins(image.shape[2:], domain), start=2):
        if before or after:
            indices = np.pad(np.arange(image.shape[axis]), (before, after), "edge")
            image = take_indices(image, indices, axis)
    return image
