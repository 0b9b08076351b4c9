"""`psf` and `psf_from_beads`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tvarray.backend import Array, convert_like, to_host
from tvarray.inputs import (
    Spacing,
    as_array,
    is_complex,
    select_real_dtype,
    validate_integer,
    validate_number,
    validate_option,
)
from tvarray.inputs.validation import require_finite

if TYPE_CHECKING:
    from tvarray.optics.microscope import Microscope

#: The arguments of `psf` that each kind uses, in addition to those that all kinds use.
ARGUMENTS_BY_KIND = {
    "widefield": ("wavelength",),
    "confocal": ("wavelength", "excitation", "pinhole"),
    "spinning-disk": ("wavelength", "excitation", "pinhole", "pinhole_spacing"),
    "two-photon": ("excitation",),
    "light-sheet": ("wavelength", "sheet_thickness"),
}
SCAN_DIRECTIONS = ("into-sample", "out-of-sample")
#: Typical ratios of the excitation to the emission wavelength: 488 and 920 nm for 520 nm.
ONE_PHOTON_RATIO, TWO_PHOTON_RATIO = 0.94, 1.77
#: Values beyond these limits indicate a wrong unit, such as a pinhole in µm or a length in nm.
PLAUSIBLE_RANGES = {
    "pinhole": (0, 30, "Airy units"),
    "pinhole_spacing": (1, 30, "pinhole diameters"),
    "sheet_thickness": (0.1, 100, "µm"),
}
MAX_VOXEL_COUNT, MAX_EXTENT_WAVELENGTHS, MAX_PIXEL_AIRY_RADII = 2**27, 1000, 50
#: In µm. A longer `wavelength` of a two-photon microscope is probably that of the laser.
MAX_TWO_PHOTON_EMISSION = 0.72


def psf(
    *,
    na: float,
    wavelength: float | None = None,
    spacing: float | Sequence[float],
    index: float,
    kind: str = "widefield",
    excitation: float | None = None,
    pinhole: float = 1.0,
    pinhole_spacing: float = 5.0,
    sheet_thickness: float | None = None,
    sample_index: float | None = None,
    depth: float = 0.0,
    scan_direction: str = "into-sample",
    image_shape: Sequence[int] | None = None,
    shape: Sequence[int] | None = None,
) -> np.ndarray:
    """Compute the point spread function of a fluorescence microscope. Lengths are in µm.

    Parameters
    ----------
    na : float
        The objective's numerical aperture.
    wavelength : float
        The emission wavelength in vacuum, such as 0.52 for GFP. A two-photon PSF needs only
        `excitation`.
    spacing : float or sequence of float
        The voxel size along (z, y, x). A scalar or a pair (y, x) gives the focal plane only.
    index : float
        The refractive index of the immersion medium: 1.0 for air, 1.33 for water, 1.515 for oil.
    kind : {"widefield", "confocal", "spinning-disk", "two-photon", "light-sheet"}
        The microscope type. "confocal" is a point scanner.
    excitation : float, optional
        The laser's wavelength, by default 0.94 times `wavelength`, or 1.77 times for two photons.
    pinhole : float
        The pinhole diameter of a confocal microscope or a spinning disk, in Airy units.
    pinhole_spacing : float
        The distance between the pinholes of a spinning disk, in pinhole diameters.
    sheet_thickness : float, optional
        The full width at half maximum of a light sheet. By default it is the distance between the
        objective's first axial zeros.
    sample_index : float, optional
        The refractive index of the sample, by default `index`.
    depth : float
        The depth of the emitter in the sample. If the indices differ, this adds spherical
        aberration, which is asymmetric along z.
    scan_direction : {"into-sample", "out-of-sample"}
        The direction in which the focus moves as the plane index increases. With "into-sample",
        the first plane is the one nearest the objective.
    image_shape : sequence of int, optional
        The shape of the image to deconvolve, along the axes of `spacing`. The result then extends
        as far as its light reaches within that image. A widefield stack needs this, because every
        plane receives light from all the others.
    shape : sequence of int, optional
        The shape of the result, instead of `image_shape`. Without either, it is a fixed multiple
        of the resolution along each axis.

    Returns
    -------
    numpy.ndarray
        The fraction of the flux in each voxel, in float32, with its focus at ``shape // 2``.

    Raises
    ------
    ValueError
        If `na` is not below `index`, or a length is implausible in µm.

    Notes
    -----
    The intensity is ``|I₀|² + 2|I₁|² + |I₂|²``, from the three integrals of Richards and Wolf, with
    Fresnel's transmission coefficients and the optical path of Gibson and Lanni. It is summed over
    the area of each pixel.

    References
    ----------
    B. Richards and E. Wolf, Proc. R. Soc. A 253, 358 (1959). :doi:`10.1098/rspa.1959.0200`

    S. F. Gibson and F. Lanni, J. Opt. Soc. Am. A 9, 154 (1992). :doi:`10.1364/JOSAA.9.000154`

    Examples
    --------
    >>> import tvarray as tva
    >>> oil = {"na": 1.4, "index": 1.515, "kind": "confocal"}
    >>> tva.psf(wavelength=0.52, spacing=(0.15, 0.05, 0.05), **oil).shape
    (21, 25, 25)
    >>> water = {"na": 1.2, "index": 1.33, "wavelength": 0.52}
    >>> len(tva.psf(**water, spacing=(0.3, 0.1, 0.1), image_shape=(20, 64, 64)))
    39
    """
    microscope = build_microscope(
        kind=kind,
        na=na,
        index=index,
        wavelength=wavelength,
        excitation=excitation,
        pinhole=pinhole,
        pinhole_spacing=pinhole_spacing,
        sheet_thickness=sheet_thickness,
        sample_index=sample_index,
        depth=depth,
        scan_direction=scan_direction,
    )
    return compute_psf(microscope, spacing, image_shape, shape)


def build_microscope(**given: Any) -> "Microscope":
    """Validate the optical arguments of `psf`, and resolve their defaults."""
    from tvarray.optics.microscope import Microscope

    given = (psf.__kwdefaults__ or {}) | given
    validate_option(kind := given["kind"], "kind", tuple(ARGUMENTS_BY_KIND))
    validate_option(given["scan_direction"], "scan_direction", SCAN_DIRECTIONS)
    na = validate_number(given["na"], "na", positive=True)
    index = validate_number(given["index"], "index", minimum=1)
    if na >= index:
        raise ValueError(f"na must be below the immersion index, got {na:g} and {index:g}.")
    sample_index = index if given["sample_index"] is None else given["sample_index"]
    optional = _resolve_wavelengths(kind, given["wavelength"], given["excitation"])
    for name, (low, high, unit) in PLAUSIBLE_RANGES.items():
        if name in ARGUMENTS_BY_KIND[kind] and given[name] is not None:
            optional[name] = validate_number(given[name], name)
            if not low <= optional[name] <= high:
                raise ValueError(f"{name} must be {low} to {high} {unit}, got {given[name]!r}.")
    microscope = Microscope(
        kind=kind,
        na=na,
        index=index,
        sample_index=validate_number(sample_index, "sample_index", minimum=1),
        depth=validate_number(given["depth"], "depth"),
        scan_direction=given["scan_direction"],
        **{name: optional.get(name) for name in ARGUMENTS_BY_KIND[kind]},
    )
    if kind == "light-sheet" and microscope.sheet_thickness is None:
        return replace(microscope, sheet_thickness=2 * microscope.objective.axial_zero)
    return microscope


def _resolve_wavelengths(kind: str, wavelength: Any, excitation: Any) -> dict[str, float]:
    given = {"wavelength": wavelength, "excitation": excitation}
    lengths = {name: _validate_wavelength(v, name) for name, v in given.items() if v is not None}
    if wavelength is None and (kind != "two-photon" or excitation is None):
        raise ValueError(f"A {kind} PSF requires {ARGUMENTS_BY_KIND[kind][0]}, in µm.")
    if kind != "two-photon":
        return {"excitation": ONE_PHOTON_RATIO * lengths["wavelength"]} | lengths
    if excitation is None and lengths["wavelength"] <= MAX_TWO_PHOTON_EMISSION:
        return {"excitation": TWO_PHOTON_RATIO * lengths["wavelength"]}
    if lengths.get("excitation", 0) < lengths.get("wavelength", 0):
        raise ValueError(
            "A two-photon PSF requires the laser's wavelength as excitation, which must exceed "
            f"the emission wavelength. Got excitation={excitation} and wavelength={wavelength}."
        )
    return lengths


def compute_psf(
    microscope: "Microscope",
    spacing: float | Sequence[float],
    image_shape: Sequence[int] | None,
    shape: Sequence[int] | None = None,
) -> np.ndarray:
    """Validate the grid arguments of `psf`, and sample the PSF of `microscope`."""
    from tvarray.optics.sampling import choose_default_shape, choose_shape_for_image, sample_psf

    steps = _validate_spacing([spacing, spacing] if np.isscalar(spacing) else spacing)
    if len(steps) not in (2, 3):
        raise ValueError(f"spacing must be (z, y, x) or (y, x) in µm, got {spacing}.")
    if shape is not None and image_shape is not None:
        raise ValueError("shape cannot be combined with image_shape.")
    sides = _validate_shape(shape, len(steps)) or choose_default_shape(microscope, steps)
    # At a low aperture, a long axial extent holds only a narrow cone.
    slope = min(1, math.tan(microscope.objective.half_angle))
    lengths = np.multiply(sides, steps) * (slope, 1, 1)[-len(steps) :]
    extent = max(microscope.depth, *lengths) / microscope.objective.wavelength
    if math.prod(sides) > MAX_VOXEL_COUNT or extent > MAX_EXTENT_WAVELENGTHS:
        raise ValueError(
            f"A PSF of shape {sides} at spacing {spacing} is too large. Give all lengths in µm, "
            "or a smaller shape."
        )
    if max(steps[-2:]) > MAX_PIXEL_AIRY_RADII * microscope.objective.airy_radius:
        raise ValueError(
            f"At spacing {spacing}, the PSF is far smaller than a pixel. Give all lengths in µm."
        )
    if image_sides := _validate_shape(image_shape, len(steps), "image_shape"):
        sides = choose_shape_for_image(microscope, steps, image_sides)
    return sample_psf(microscope, steps, sides)


def psf_from_beads(
    image: Any, *, spacing: Spacing = None, shape: Sequence[int] | None = None
) -> Array:
    """Measure the point spread function from an image of sub-resolution beads.

    Isolated beads are detected, centred with sub-voxel accuracy, and averaged. Clusters, saturated
    beads and beads at the border are excluded. The background and the noise in the tails are
    removed.

    Parameters
    ----------
    image : array
        A single-channel image or stack of one or more beads on a dark background.
    spacing : float or sequence of float, optional
        The grid spacing along each axis, of both `image` and the result.
    shape : sequence of int, optional
        The shape of the result, by default six times the beads' full width at half maximum.

    Returns
    -------
    array
        With the library and device of `image`, a sum of 1, and its centre at ``shape // 2``.

    Raises
    ------
    ValueError
        If there is no isolated, complete bead.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> from scipy import ndimage
    >>> points = np.zeros((64, 64))
    >>> points[16::32, 16::32] = 50_000
    >>> beads = np.random.default_rng(0).poisson(100 + ndimage.gaussian_filter(points, 2))
    >>> round(float(tva.psf_from_beads(beads).max()), 2)
    0.04
    """
    from tvarray.optics.beads import measure_psf

    image = as_array(image, "image")
    if not 1 <= image.ndim <= 3 or is_complex(image) or 0 in image.shape:
        raise ValueError(
            f"image must be real, with 1 to 3 axes, got {image.dtype} of shape {image.shape}. "
            "Pass one channel at a time."
        )
    require_finite(image, "image")
    steps = _validate_spacing(1.0 if spacing is None else spacing)
    if len(steps) not in (1, image.ndim):
        raise ValueError(f"spacing must have 1 or {image.ndim} entries, got {spacing}.")
    sides = _validate_shape(shape, image.ndim)
    values = measure_psf(to_host(image).astype(float), np.broadcast_to(steps, image.ndim), sides)
    return convert_like(values, image, select_real_dtype(image))


def _validate_spacing(spacing: Any) -> list[float]:
    return [validate_number(step, "spacing", positive=True) for step in np.ravel(spacing)]


def _validate_wavelength(value: Any, name: str) -> float:
    if not 0.1 <= (length := validate_number(value, name)) <= 20:
        raise ValueError(f"{name} must be in µm, such as 0.52 for 520 nm, got {value!r}.")
    return length


def _validate_shape(
    shape: Sequence[int] | None, ndim: int, name: str = "shape"
) -> tuple[int, ...] | None:
    if shape is None:
        return None
    if np.shape(shape) != (ndim,):
        raise ValueError(f"{name} must have {ndim} entries, got {shape}.")
    return tuple(validate_integer(side, name, 1) for side in shape)
