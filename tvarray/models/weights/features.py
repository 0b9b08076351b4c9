"""Per-pixel features of the local model, for any number of axes and channels."""

import math
from itertools import islice

from tvarray.arrays import GAUSSIAN_TRUNCATION, smooth_gaussian
from tvarray.backend import Array, Backend, Problem, get_dtype_and_device, get_namespace
from tvarray.tv.step_schedules import generate_fista_steps
from tvarray.tv.weight import compute_unit_weight

#: Weight (in units of `compute_unit_weight`) and steps of the pilot TV denoising. Saved models
#: depend on these values.
PILOT_WEIGHT, PILOT_STEPS = 0.8, tuple(islice(generate_fista_steps(), 8))
#: Standard deviations of the Gaussian windows, in units of the finest grid spacing.
WINDOW_WIDTHS = (1.0, 4.0)
FEATURE_COUNT = 2 * (1 + len(WINDOW_WIDTHS))
HALO = len(PILOT_STEPS) + 2 + round(GAUSSIAN_TRUNCATION * max(WINDOW_WIDTHS))


def compute_local_features(backend: Backend, image: Array, spacing: tuple[float, ...]) -> Array:
    """Return (items, `FEATURE_COUNT`, *grid) for a packed image with unit noise sigma.

    The features are the gradient energies of the image and of the pilot estimate, relative to that
    of pure noise, at each pixel and averaged over each window. The minimum of `spacing` is 1.
    """
    xp, channel_count = get_namespace(image), image.shape[1]
    weight = PILOT_WEIGHT * compute_unit_weight(channel_count, spacing)
    weight_map = xp.full((1,) * image.ndim, weight, **get_dtype_and_device(image))
    problem = Problem(image, weight_map, spacing)
    pilot = backend.dual_steps(problem, backend.dual_state(problem, None), PILOT_STEPS)[0].result
    noise_gradient = math.sqrt(2 * channel_count * sum(h**-2 for h in spacing))
    scaled_spacing = [h * noise_gradient for h in spacing]
    planes = [
        xp.concat([backend.gradient_energy(u, scaled_spacing) for u in (image, pilot)], axis=1)
    ]
    for window in WINDOW_WIDTHS:
        planes.append(smooth_gaussian(backend, planes[0], [window / h for h in spacing]))
    return xp.concat(planes, axis=1)


def append_ones(rows: Array) -> Array:
    xp = get_namespace(rows)
    return xp.concat([rows, xp.ones((rows.shape[0], 1), **get_dtype_and_device(rows))], axis=1)
