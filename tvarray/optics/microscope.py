"""Image formation in each kind of fluorescence microscope. Lengths are in µm."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tvarray.optics.diffraction import OpticalSystem, integrate_over_disc

#: In Airy units. A smaller pinhole gives the same PSF as a point detector.
MIN_PINHOLE = 1e-3
#: The radius of a disc with the area of seven cells of a hexagonal lattice, relative to its pitch.
NEIGHBOURHOOD_RADIUS = math.sqrt(7 * math.sqrt(3) / (2 * math.pi))


@dataclass(frozen=True)
class Microscope:
    """The validated arguments of `psf`. Those that `kind` does not use are None."""

    kind: str
    na: float
    index: float
    sample_index: float
    depth: float
    scan_direction: str
    wavelength: float | None = None
    excitation: float | None = None
    pinhole: float | None = None
    pinhole_spacing: float | None = None
    sheet_thickness: float | None = None

    @cached_property
    def objective(self) -> OpticalSystem:
        """The objective, at the wavelength that determines the extent of the PSF."""
        wavelength = self.wavelength or self.excitation
        assert wavelength is not None
        return OpticalSystem(self.na, wavelength, self.index, self.sample_index, self.depth)

    def get_arguments(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def compute_profiles(self, offsets: np.ndarray, pitch: float, count: int) -> np.ndarray:
        """Return the PSF at axial `offsets` from the focus, and `count` radii `pitch` apart."""
        sign = 1 if self.scan_direction == "into-sample" else -1
        defocus = self.objective.focal_shift + sign * offsets
        profiles = self.objective.compute_intensity(defocus, pitch * np.arange(count))
        if self.kind == "two-photon":
            return profiles**2
        if self.kind == "light-sheet":
            assert self.sheet_thickness is not None
            return np.asarray(profiles * 0.5 ** (2 * offsets[:, None] / self.sheet_thickness) ** 2)
        if self.kind == "widefield":
            return profiles
        return self._apply_pinholes(profiles, defocus, pitch)

    def find_peak_offset(self, pitch: float, pixel_area: float) -> float:
        """Return the axial offset at which a centred pixel receives the most light."""
        offsets, radius = self.objective.list_focus_candidates(), math.sqrt(pixel_area / math.pi)
        profiles = self.compute_profiles(offsets, pitch, math.ceil(radius / pitch) + 2)
        return float(offsets[integrate_over_disc(profiles, pitch, radius)[:, 0].argmax()])

    def _apply_pinholes(
        self, emission: np.ndarray, defocus: np.ndarray, pitch: float
    ) -> np.ndarray:
        assert self.excitation is not None
        assert self.pinhole is not None
        count = emission.shape[1]
        radius = max(self.pinhole, MIN_PINHOLE) * self.objective.airy_radius
        lattice_pitch = 2 * radius * (self.pinhole_spacing or 0)
        halo = 2 * radius + NEIGHBOURHOOD_RADIUS * lattice_pitch
        radii = pitch * np.arange(count + math.ceil(halo / pitch) + 2)
        laser = replace(self.objective, wavelength=self.excitation).compute_intensity(
            defocus, radii
        )
        if self.kind == "confocal":
            detection = self.objective.compute_intensity(defocus, radii)
            return np.asarray(laser * integrate_over_disc(detection, pitch, radius))[:, :count]
        # A camera resolves the emission, weighted by the overlap of one pinhole's illumination
        # with all pinholes.
        illumination = integrate_over_disc(laser, pitch, radius) / (math.pi * radius**2)
        overlap = _integrate_over_lattice(illumination, pitch, radius, lattice_pitch)
        return np.asarray(emission * overlap[:, :count])


def _integrate_over_lattice(
    profiles: np.ndarray, pitch: float, radius: float, lattice_pitch: float
) -> np.ndarray:
    """Convolve `profiles` of unit flux with a hexagonal lattice of discs of `radius`.

    The six nearest discs are averaged to a ring, and the others to a uniform transmission.
    """
    integrate = partial(integrate_over_disc, profiles, pitch)
    ring = integrate(lattice_pitch + radius) - integrate(lattice_pitch - radius)
    ring_transmission = 6 * radius / (4 * lattice_pitch)
    neighbourhood = NEIGHBOURHOOD_RADIUS * lattice_pitch
    distant = 7 * (radius / neighbourhood) ** 2 * np.maximum(1 - integrate(neighbourhood), 0)
    return np.asarray(integrate(radius) + ring_transmission * ring + distant)
