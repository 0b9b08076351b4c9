"""2-D textures that fill the frame, which are the scenes most easily mistaken for noise."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial import KDTree

from tvarray.simulate.random_fields import (
    Shape,
    apply_dct_filter,
    choose_weighted,
    compute_gaussian_response,
    make_coordinates,
    make_dct_frequencies,
    normalise_range,
    normalise_variance,
    sample_fractal_field,
    sample_log_uniform,
    sample_smooth_field,
    sample_white_noise,
)
from tvarray.simulate.specimens import render_points


def generate_texture(rng: Generator, grid: Shape, kind: str | None = None) -> np.ndarray:
    """Return one of the `TEXTURES` with values from 0 to 1, optionally shaded or partly covered."""
    kind = kind or choose_weighted(rng, {name: weight for name, (_, weight) in TEXTURES.items()})
    texture = normalise_range(TEXTURES[kind][0](rng, grid))
    if rng.random() < 0.3:
        shading = sample_smooth_field(rng, grid, max(grid) * sample_log_uniform(rng, 0.08, 0.4))
        texture = (texture + rng.uniform(0, 0.5)) * np.exp(rng.uniform(0, 0.4) * shading)
    if rng.random() < 0.15:
        boundary = sample_smooth_field(rng, grid, max(grid) / 6) + rng.uniform(0, 2)
        texture = texture * np.clip(boundary * sample_log_uniform(rng, 2, 30), 0, 1)
    return normalise_range(texture)


def generate_lattice(rng: Generator, grid: Shape) -> np.ndarray:
    """A crystal: a motif of atoms on a hexagonal, square or oblique lattice, with disorder."""
    period, angle = sample_log_uniform(rng, 3, 24), rng.uniform(0, math.pi) * (rng.random() < 0.8)
    opening = rng.choice([math.pi / 3, math.pi / 2, rng.uniform(0.9, 1.6)])
    lengths = period * np.array([[1], [rng.choice([1, rng.uniform(1, 1.7)])]])
    basis = lengths * [[math.cos(a), math.sin(a)] for a in (angle, angle + opening)]
    half_count = math.ceil(max(grid) / period) + 2
    cells = np.indices((2 * half_count,) * 2).reshape(2, -1).T - half_count
    motif = rng.random((rng.choice([1, 1, 2, 3]), 1, 2))
    positions = ((cells + motif) @ basis).reshape(-1, 2) + np.divide(grid, 2)
    positions += (
        rng.choice([0, sample_log_uniform(rng, 0.005, 0.1)])
        * period
        * (rng.standard_normal(positions.shape))
    )
    amplitudes = np.repeat(rng.uniform(0.3, 1, len(motif)), len(cells))
    amplitudes *= rng.lognormal(0, rng.choice([0, rng.uniform(0, 0.3)]), len(amplitudes))
    # Rendering at twice the resolution keeps the interpolation from modulating the atoms.
    width = max(0.55, period * rng.uniform(0.08, 0.28))
    atoms = render_points(tuple(2 * n for n in grid), 2 * positions, amplitudes, 2 * width)
    return atoms[::2, ::2] * rng.choice([1, 1, -1])


def generate_fringes(rng: Generator, grid: Shape) -> np.ndarray:
    """Up to six plane waves, optionally warped, chirped or sharpened into a ruled grating."""
    rows, columns = make_coordinates(grid)
    if rng.random() < 0.4:
        warp, width = sample_log_uniform(rng, 0.3, 6), sample_log_uniform(rng, 8, 50)
        rows, columns = (x + warp * sample_smooth_field(rng, grid, width) for x in (rows, columns))
    count = int(rng.choice([1, 1, 2, 3, 3, 4, 6]))
    angles = rng.uniform(0, math.pi) * (rng.random() < 0.8) + np.arange(count) * math.pi / count
    frequencies = np.full(count, 2 * math.pi / sample_log_uniform(rng, 2.4, 24))
    if rng.random() < 0.4:
        angles += rng.normal(0, 0.4, count)
        frequencies *= rng.uniform(0.4, 1, count)
    waves = sum(
        np.cos(f * (rows * math.cos(a) + columns * math.sin(a)) + rng.uniform(0, 2 * math.pi))
        for f, a in zip(frequencies, angles, strict=True)
    )
    sharpness = sample_log_uniform(rng, 0.5, 6) if rng.random() < 0.3 else 1e-3
    return np.asarray(np.tanh(sharpness * (waves + rng.normal(0, 0.4))))


def generate_mosaic(rng: Generator, grid: Shape) -> np.ndarray:
    """Packed grains, pebbles or blades, with relief, dark gaps and a rough surface."""
    size, elongation = sample_log_uniform(rng, 2.5, 20), rng.choice([1, rng.uniform(1, 5)])
    angle = rng.uniform(0, math.pi)
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    warp = np.stack([sample_smooth_field(rng, grid, size) for _ in grid], axis=-1)
    positions = np.moveaxis(np.indices(grid), 0, -1) + rng.uniform(0, 0.4) * size * warp
    count = 4 + int(math.prod(grid) / size**2 / elongation)
    metric = rotation / [1, elongation]
    centres = rng.uniform(0, grid, (count, 2)) @ metric
    distances, nearest = KDTree(centres).query(positions @ metric, 2)
    grain = nearest[..., 0]
    slopes = rng.normal(rng.normal(size=2), 1, (count, 2)) * rng.uniform(0, 0.5) / size
    relief = np.sum(slopes[grain] * (positions @ metric - centres[grain]), axis=-1)
    image = np.exp(rng.normal(0, rng.uniform(0.05, 0.5), count)[grain] + relief)
    gap = (distances[..., 1] - distances[..., 0]) / sample_log_uniform(rng, 0.5, 3)
    image *= 1 - rng.choice([0, rng.random(), 1]) * np.exp(-(gap**2))
    image *= np.exp(rng.uniform(0, 0.2) * sample_fractal_field(rng, grid, rng.uniform(0.9, 1.8)))
    return np.asarray(ndimage.gaussian_filter(image, rng.uniform(0.4, 1.1)))


def generate_crowded_spots(rng: Generator, grid: Shape) -> np.ndarray:
    """Overlapping stars, molecules or granules."""
    count = 1 + int(math.prod(grid) * sample_log_uniform(rng, 0.004, 0.08))
    amplitudes = rng.lognormal(0, rng.uniform(0, 1.3), count)
    width = sample_log_uniform(rng, 0.45, 2.2)
    return render_points(grid, rng.uniform(0, grid, (count, 2)), amplitudes, width)


def generate_fibres(rng: Generator, grid: Shape) -> np.ndarray:
    """A dense mat of short, straight fibres, as in fur, felt or a lawn."""
    length = int(sample_log_uniform(rng, 5, 40))
    count = 1 + int(math.prod(grid) / length * sample_log_uniform(rng, 0.15, 1.5))
    angles = rng.uniform(0, math.pi) + rng.normal(0, sample_log_uniform(rng, 0.2, 3), (count, 1))
    offsets = (np.arange(length) - length / 2) * np.stack([np.cos(angles), np.sin(angles)])
    paths = np.moveaxis(offsets, 0, -1) + rng.uniform(0, grid, (count, 1, 2))
    amplitudes = np.repeat(rng.normal(rng.uniform(0, 2), 1, count), length)
    image = render_points(grid, paths.reshape(-1, 2), amplitudes, sample_log_uniform(rng, 0.3, 1.2))
    return np.asarray(np.tanh(image / image.std() * rng.uniform(0.1, 0.6)))


def generate_layered_particles(rng: Generator, grid: Shape) -> np.ndarray:
    """Layers of particles or flakes that occlude and shade those below, as in a powder."""
    size, shift = sample_log_uniform(rng, 0.8, 5), rng.integers(-2, 3, 2)
    elongation, shadow = rng.choice([1, rng.uniform(1, 6)]), rng.uniform(0, 0.7)
    rows, columns = make_dct_frequencies(grid)
    image = np.zeros(grid, np.float32)
    for _ in range(rng.integers(3, 7)):
        stretch = elongation ** rng.uniform(-0.5, 0.5)
        response = compute_gaussian_response(np.hypot(rows * stretch, columns / stretch), size)
        height = normalise_variance(apply_dct_filter(sample_white_noise(rng, grid), response))
        coverage = np.clip((height - rng.uniform(0, 1)) * 2 * size, 0, 1)
        image *= 1 - shadow * ndimage.gaussian_filter(np.roll(coverage, shift, (0, 1)), size / 2)
        albedo = rng.uniform(0.5, 1) + 0.15 * np.roll(height, np.floor_divide(grid, 3), (0, 1))
        image += coverage * (albedo - image)
    return np.asarray(ndimage.gaussian_filter(image, rng.uniform(0.3, 0.8)))


def generate_random_field(rng: Generator, grid: Shape) -> np.ndarray:
    """A smooth or fractal Gaussian field, optionally thresholded, rectified or exponentiated."""
    if rng.random() < 0.6:
        field = sample_smooth_field(rng, grid, sample_log_uniform(rng, 1.3, 6))
    else:
        field = sample_fractal_field(rng, grid, rng.uniform(0.9, 2))
        field = ndimage.gaussian_filter(field, rng.uniform(0.4, 1))
    match choose_weighted(rng, {"gaussian": 4, "threshold": 2, "ridges": 1, "exponential": 2}):
        case "threshold":
            return np.tanh((field + rng.normal(0, 0.5)) * sample_log_uniform(rng, 1.5, 30))
        case "ridges":
            return np.abs(field) * rng.choice([-1, 1])
        case "exponential":
            return np.exp(field * rng.uniform(0.2, 0.8))
        case _:
            return field


#: Each texture's generator, and its relative probability.
TEXTURES: dict[str, tuple[Callable[[Generator, Shape], np.ndarray], float]] = {
    "lattice": (generate_lattice, 2),
    "fringes": (generate_fringes, 2),
    "mosaic": (generate_mosaic, 3),
    "spots": (generate_crowded_spots, 2),
    "fibres": (generate_fibres, 2),
    "particles": (generate_layered_particles, 2),
    "field": (generate_random_field, 3),
}
