"""The extent of a microscope's PSF, and its integration over a grid of pixels."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import interpolate, sparse

from tvarray.optics.microscope import Microscope

#: Samples per Airy radius: of the flux that determines the extent, of the computed radial profile,
#: of its spline, and of the integral over a pixel.
FLUX_SAMPLE_COUNT, PROFILE_SAMPLE_COUNT, SPLINE_SAMPLE_COUNT, AREA_SAMPLE_COUNT = 4, 12, 48, 6
#: Default (axial, lateral) radii, in units of the distance to the first zero. The PSF of a
#: microscope with a camera also includes the out-of-focus cone.
CAMERA_RADII, SCANNER_RADII, SCANNER_KINDS = (5, 4), (2.5, 2.5), ("confocal", "two-photon")
#: A PSF for an image omits the planes with less than this fraction of the brightest plane's flux,
#: and the radii that hold this fraction of the remaining flux.
NEGLIGIBLE_FLUX = 0.01
#: Limits on a PSF for an image: in voxels, and on its radius in Airy radii. They bound its memory
#: and time. Light that spreads further is nearly uniform, so it acts as a background.
MAX_SIZED_VOXEL_COUNT, MAX_SIZED_RADIUS = 2**24, 256


def choose_default_shape(microscope: Microscope, spacing: Sequence[float]) -> tuple[int, ...]:
    optics, has_camera = microscope.objective, microscope.kind not in SCANNER_KINDS
    axial, lateral = CAMERA_RADII if has_camera else SCANNER_RADII
    depth, radius = axial * optics.axial_zero * (len(spacing) == 3), lateral * optics.airy_radius
    if has_camera:  # The steepest rays carry little flux.
        radius += depth * math.tan(0.85 * optics.half_angle)
    return _convert_to_shape(depth, radius, spacing)


def choose_shape_for_image(
    microscope: Microscope, spacing: Sequence[float], image_shape: Sequence[int]
) -> tuple[int, ...]:
    """Return a shape that holds the light that one voxel of the image spreads to the others."""
    max_shape = [2 * length - 1 for length in image_shape]
    if len(spacing) == 2 or image_shape[0] == 1:
        plane_shape = (1, *choose_default_shape(microscope, spacing[-2:]))[-len(spacing) :]
        return tuple(map(min, plane_shape, max_shape))
    depth, radius = _measure_extent(microscope, spacing[0], image_shape[0])
    while True:
        shape = tuple(map(min, _convert_to_shape(depth, radius, spacing), max_shape))
        if math.prod(shape) <= MAX_SIZED_VOXEL_COUNT:
            return shape
        radius *= 0.97
        # Beyond this depth, most of the cone is outside the radius.
        depth = min(depth, 3 * radius / math.tan(microscope.objective.half_angle))


def _measure_extent(microscope: Microscope, step: float, plane_count: int) -> tuple[float, float]:
    """Return the axial and lateral radii outside which the flux is negligible."""
    optics = microscope.objective
    pitch, slope = optics.airy_radius / FLUX_SAMPLE_COUNT, math.tan(optics.half_angle)
    max_radius = MAX_SIZED_RADIUS * optics.airy_radius
    max_index = min(plane_count - 1, math.ceil(3 * max_radius / slope / step))
    offsets = step * np.arange(-max_index, max_index + 1)
    # The margin holds the diffraction rings and the aberrated rays.
    margin = 4 * CAMERA_RADII[1] * optics.airy_radius + optics.depth
    count = math.ceil(min(offsets[-1] * slope + margin, max_radius) / pitch)
    flux = microscope.compute_profiles(offsets, pitch, count) * np.maximum(np.arange(count), 1 / 12)
    plane_flux = flux.sum(axis=1)
    depth = np.abs(offsets[plane_flux >= NEGLIGIBLE_FLUX * plane_flux.max()]).max()
    enclosed = flux[np.abs(offsets) <= depth].sum(axis=0).cumsum()
    radius = pitch * np.searchsorted(enclosed, (1 - NEGLIGIBLE_FLUX) * enclosed[-1])
    min_depth, min_radius = np.multiply(SCANNER_RADII, (optics.axial_zero, optics.airy_radius))
    return max(depth, min_depth), max(radius, min_radius)


def _convert_to_shape(depth: float, radius: float, spacing: Sequence[float]) -> tuple[int, ...]:
    radii = (depth, radius, radius)[-len(spacing) :]
    return tuple(2 * math.ceil(r / h - 1e-9) + 1 for r, h in zip(radii, spacing, strict=True))


def sample_psf(
    microscope: Microscope, spacing: Sequence[float], shape: Sequence[int]
) -> np.ndarray:
    """Return the fraction of the flux in each voxel, in float32."""
    (step, *steps), (plane_count, *sides) = (0.0, *spacing)[-3:], (1, *shape)[-3:]
    airy_radius = microscope.objective.airy_radius
    # Integrate over each pixel of one quadrant, which matters if it is as wide as the Airy disc.
    oversampling = [1 + 2 * int(h * AREA_SAMPLE_COUNT / airy_radius / 2) for h in steps]
    y, x = (
        h * (np.arange(n // 2 + 1)[:, None] + (np.arange(k) - k // 2) / k)
        for n, h, k in zip(sides, steps, oversampling, strict=True)
    )
    pitch, spline_pitch = airy_radius / PROFILE_SAMPLE_COUNT, airy_radius / SPLINE_SAMPLE_COUNT
    radii = pitch * np.arange(math.hypot(y.max(), x.max()) // pitch + 4)
    offsets = step * (np.arange(plane_count) - plane_count // 2)
    offsets += microscope.find_peak_offset(pitch, math.prod(steps))
    profiles = microscope.compute_profiles(offsets, pitch, len(radii))
    spline = interpolate.CubicSpline(radii, profiles.T, bc_type=("clamped", "not-a-knot"))
    table = np.maximum(spline(np.arange(0, radii[-1], spline_pitch)), 0)
    rows = [
        _sum_interpolated(table, np.hypot(row[:, None], x[:, None]) / spline_pitch) for row in y
    ]
    quadrant = np.moveaxis(np.array(rows), -1, 0)
    y_indices, x_indices = (np.abs(np.arange(n) - n // 2) for n in sides)
    total = quadrant.sum(axis=0)[np.ix_(y_indices, x_indices)].sum()
    quadrant = (quadrant / total).astype(np.float32, order="C")
    return np.asarray(quadrant.take(y_indices, axis=1).take(x_indices, axis=2).reshape(shape))


def _sum_interpolated(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate the rows of `table` linearly, and sum over each ``positions[i]``."""
    fractions, lower = np.modf(positions.reshape(len(positions), -1))
    weights, indices = np.hstack([1 - fractions, fractions]), np.hstack([lower, lower + 1])
    row_starts = np.arange(0, weights.size + 1, weights.shape[1])
    entries = (weights.ravel(), indices.ravel().astype(int), row_starts)
    return np.asarray(sparse.csr_array(entries, (len(positions), len(table))) @ table)
