"""The focus of an objective, by the vectorial theory of Richards and Wolf. Lengths are in µm."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

#: The number of radii that are evaluated at once, which bounds the memory.
RADIUS_BLOCK_SIZE = 256


@dataclass(frozen=True)
class OpticalSystem:
    """An objective that images a point at `depth` in a sample, at one vacuum `wavelength`.

    Defocus is the displacement of the objective towards the sample.
    """

    na: float
    wavelength: float
    index: float
    sample_index: float
    depth: float = 0.0

    @property
    def aperture(self) -> float:
        """The numerical aperture of the rays that propagate in the sample."""
        return min(self.na, 0.999 * self.sample_index)

    @property
    def half_angle(self) -> float:
        return math.asin(self.aperture / self.index)

    @property
    def airy_radius(self) -> float:
        return 0.61 * self.wavelength / self.aperture

    @property
    def axial_zero(self) -> float:
        return self.wavelength / (self.index * (1 - math.cos(self.half_angle)))

    def compute_intensity(self, defocus: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Return shape (defocus, radii), for unpolarised light or freely rotating dipoles.

        The flux through each infinite plane is 1.
        """
        wavenumber = 2 * math.pi * self.index / self.wavelength
        # Gauss-Legendre quadrature needs a node for every 4 radians at the highest phase rate.
        max_rate = radii.max() + np.abs(defocus).max() * math.sin(self.half_angle) + 4 * self.depth
        nodes, weights = special.roots_legendre(
            32 + math.ceil(wavenumber * max_rate * self.half_angle / 3)
        )
        angle, weights = (nodes + 1) / 2 * self.half_angle, weights / 2 * self.half_angle
        sine, cosine = np.sin(angle), np.cos(angle)
        index_ratio = self.sample_index / self.index
        sample_sine = sine / index_ratio
        sample_cosine = np.sqrt(1 - sample_sine**2)
        # Fresnel's transmission coefficients, from the immersion medium into the sample.
        s_wave = 2 * cosine / (cosine + index_ratio * sample_cosine)
        p_wave = 2 * cosine / (index_ratio * cosine + sample_cosine)
        in_plane, axial = p_wave * sample_cosine, math.sqrt(2) * p_wave * sample_sine
        amplitudes = np.array([s_wave + in_plane, axial, s_wave - in_plane])
        flux = 2 * math.pi / wavenumber**2 * np.sum(weights * sine * amplitudes**2)  # Parseval.
        aberration = self.depth * (index_ratio * sample_cosine - cosine)
        phase = wavenumber * (aberration - np.outer(defocus, cosine))
        pupil = weights * np.sqrt(cosine / flux) * sine * np.array([np.cos(phase), np.sin(phase)])
        intensity = np.zeros((len(defocus), len(radii)))
        for start in range(0, len(radii), RADIUS_BLOCK_SIZE):
            block = slice(start, start + RADIUS_BLOCK_SIZE)
            argument = np.maximum(wavenumber * np.outer(sine, radii[block]), 1e-12)
            j0, j1 = special.j0(argument), special.j1(argument)
            for amplitude, bessel in zip(amplitudes, [j0, j1, 2 * j1 / argument - j0], strict=True):
                intensity[:, block] += np.sum((pupil @ (amplitude[:, None] * bessel)) ** 2, axis=0)
        return intensity

    @cached_property
    def focal_shift(self) -> float:
        """The defocus of peak intensity, which an index mismatch moves from 0."""
        defocus = self.list_focus_candidates()
        return float(defocus[self.compute_intensity(defocus, np.zeros(1)).argmax()])

    def list_focus_candidates(self) -> np.ndarray:
        """Return finely spaced defocus values that span the aberration; only 0 without one."""
        max_shift = self.depth * abs(self.index / self.sample_index - 1) * 3
        return np.linspace(
            -max_shift, max_shift, 1 + 2 * math.ceil(20 * max_shift / self.axial_zero)
        )


def integrate_over_disc(profiles: np.ndarray, pitch: float, disc_radius: float) -> np.ndarray:
    """Convolve radial `profiles`, sampled every `pitch` from 0, with a disc.

    Results within `disc_radius` of the last sample lack the flux beyond it.
    """
    result, sample_count = np.empty_like(profiles), profiles.shape[1]
    halo = math.ceil(disc_radius / pitch) + 1
    for start in range(0, sample_count, RADIUS_BLOCK_SIZE):
        stop = min(start + RADIUS_BLOCK_SIZE, sample_count)
        low, high = max(start - halo, 0), min(stop + halo, sample_count)
        ring_edges = pitch * np.maximum(np.arange(low, high + 1) - 0.5, 0)[:, None]
        overlap = _compute_overlap_area(ring_edges, disc_radius, pitch * np.arange(start, stop))
        result[:, start:stop] = profiles[:, low:high] @ np.diff(overlap, axis=0)
    return result


def _compute_overlap_area(first: np.ndarray, second: float, distance: np.ndarray) -> np.ndarray:
    """Return the common area of two discs of radii `first` and `second`, `distance` apart."""
    chord_term = ((first + second) ** 2 - distance**2) * (distance**2 - (first - second) ** 2)
    kite = np.sqrt(np.maximum(chord_term, 0))
    first_angle = np.arctan2(kite, distance**2 + first**2 - second**2)
    second_angle = np.arctan2(kite, distance**2 + second**2 - first**2)
    lens = first**2 * first_angle + second**2 * second_angle - kite / 2
    is_nested = distance <= np.abs(first - second)
    return np.where(is_nested, math.pi * np.minimum(first, second) ** 2, lens)
