"""`train_weights`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvarray.backend import Array, Backend, use_backend
from tvarray.inputs import (
    Spacing,
    require_memory,
    validate_integer,
    validate_number,
    validate_option,
)
from tvarray.models.weights.base import WeightModel
from tvarray.progress import ProgressCallback
from tvarray.training.dataset import TrainingDataset
from tvarray.training.weights.refinement import calibrate_model, refine_model
from tvarray.training.weights.trainer import (
    prepare_local_training,
    prepare_patch_training,
    run_until_converged,
)

#: Upper limit on the default patch count, from the paper.
PAPER_PATCH_COUNT = 101_440
#: Pixels in one crop of the local model, in all its training crops, and in the validation crops.
CROP_PIXEL_COUNT, LOCAL_PIXEL_COUNT, VALIDATION_PIXEL_COUNT = 4096, 2**18, 2**20


def train_weights(
    clean: Any,
    noisy: Any = None,
    *,
    sigma: float | Sequence[float] | None = None,
    kind: str = "local",
    patch: int | None = None,
    patches: int | None = None,
    damping: float = 50.0,
    tol: float = 1e-4,
    max_iter: int = 10_000,
    steps: int = 1000,
    calibrate: bool = True,
    extend: WeightModel | None = None,
    channel_axis: int | None = None,
    spacing: Spacing = None,
    seed: int = 0,
    backend: str | Backend | None = None,
    progress: ProgressCallback | None = None,
) -> WeightModel:
    """Train a model of the TV weight with the hybrid method of Bredies and Chenchene.

    Parameters
    ----------
    clean : sequence of arrays
        Images of any sizes. The local and the constant kind also accept 1-D signals and volumes.
    noisy : sequence of arrays, optional
        The matching noisy images. By default, Gaussian noise is added to `clean`.
    sigma : float or (lowest, highest)
        The noise standard deviation, or a range to sample it from. For pairs it is measured by
        default.
    kind : {"local", "quadratic", "constant"}
        A weight for each pixel; the paper's weight for each patch of a 2-D image; or one weight.
    patch, patches : int, optional
        The side length and number of the patches. For the quadratic and constant kinds, the
        defaults are 16 and a count proportional to the data size, up to 101,440.
    damping, tol : float
        The paper's λ, and the residual at which to stop. The data are scaled to a noise sigma of
        0.05, which the defaults assume.
    max_iter : int
        The maximum number of hybrid iterations.
    steps : int
        The number of Adam steps that then refine the local kind on the squared error.
    calibrate : bool
        Whether to minimise the squared error on validation images afterwards, so that the model is
        no worse there than the best constant. False returns the result of the hybrid method.
    extend : WeightModel, optional
        A local model for other axes, spacing or channels, whose branches are added to the result.
    channel_axis : int, optional
        The axis of channels with common edges.
    spacing : float or sequence of float, optional
        The grid spacing along each spatial axis.
    seed : int
        Makes the result reproducible for a given backend and processor.
    backend : str or Backend, optional
        By default, the kernels for the images' library and device.
    progress : callable, optional
        Called with a `Progress` after each iteration and each step.

    Returns
    -------
    WeightModel
        Its ``history`` has the ``"objective"`` and the ``"residual"`` of each hybrid iteration.

    Raises
    ------
    ValueError
        If the images do not match each other or the `kind`.

    Warns
    -----
    ConvergenceWarning
        If `max_iter` is reached before the residual is below `tol`.

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> stripes = np.tile(np.repeat([0.0, 100.0], 8), (48, 3))
    >>> model = tva.train_weights([stripes], sigma=20, kind="constant")
    >>> bool(model.history["residual"][-1] < 1e-4)
    True
    """
    validate_option(kind, "kind", ("local", "quadratic", "constant"))
    if extend is not None and not (kind == "local" and getattr(extend, "kind", None) == kind):
        raise ValueError("extend requires kind='local', and must be a local model.")
    dataset = TrainingDataset.from_images(clean, noisy, sigma, channel_axis, spacing)
    shape, patches = _choose_sampling(dataset, kind, patch, patches)
    damping, tol = validate_number(damping, "damping", positive=True), validate_number(tol, "tol")
    max_iter, steps = validate_integer(max_iter, "max_iter", 1), validate_integer(steps, "steps", 0)
    rng = np.random.default_rng(validate_integer(seed, "seed", 0))
    training, validation = dataset.split_validation(rng) if calibrate else (dataset, dataset)
    info = dataset.get_metadata() | {"patch": list(shape), "patches": patches, "seed": int(seed)}
    info |= {"damping": damping, "tol": tol} | dataset.describe_held_out(validation)

    with use_backend(dataset.prototype, backend) as active_backend:

        def sample_crops(source: TrainingDataset, crop_count: int) -> list[Array]:
            pair = source.sample_crops(crop_count, shape, rng)[:2]
            if kind == "quadratic":  # The model is applied per channel.
                pair = pair[0].reshape(-1, 1, *shape), pair[1].reshape(-1, 1, *shape)
            return [source.to_device(values, active_backend) for values in pair]

        value_count = patches * math.prod(shape) * len(dataset.clean[0])
        copy_count = 64 if kind == "local" else 6 + (1 + active_backend.fields_held) * len(shape)
        require_memory(
            4 * value_count * copy_count, active_backend, "Training", "Use fewer patches."
        )
        prepare = prepare_local_training if kind == "local" else prepare_patch_training
        iterates, build_model = prepare(
            active_backend, kind, dataset.spacing, damping, *sample_crops(training, patches)
        )
        last, history = run_until_converged(iterates, tol, max_iter, progress)
        model = build_model(last.parameters)
        del iterates, build_model  # They hold the patches.

        if calibrate:
            if kind == "local":
                model = refine_model(active_backend, model, training, shape, steps, rng, progress)
                info["steps"] = steps
            max_crop_count = math.ceil(VALIDATION_PIXEL_COUNT / math.prod(shape))
            crops = sample_crops(validation, min(max(4 * patches, 256), max_crop_count))
            model, errors = calibrate_model(active_backend, model, dataset.spacing, *crops)
            info |= errors
    trained: Any = replace(model, info=info, history=history)
    return trained if extend is None else trained.merge_branches(extend)


def _choose_sampling(
    dataset: TrainingDataset, kind: str, patch: int | None, patches: int | None
) -> tuple[tuple[int, ...], int]:
    """Return the patch shape and the patch count."""
    shapes = np.array([image.shape[1:] for image in dataset.clean])
    ndim = shapes.shape[1]
    if kind == "quadratic" and ndim != 2:
        raise ValueError(f"kind='quadratic' requires 2 axes, got {ndim}. Use kind='local'.")
    if patch is None:
        patch = max(24, round(CROP_PIXEL_COUNT ** (1 / ndim))) if kind == "local" else 16
    side = validate_integer(patch, "patch", 2, 32 if kind == "quadratic" else 4096)
    max_shape = [side] * ndim if kind == "quadratic" else shapes.max(axis=0).tolist()
    shape = tuple(min(side, length) for length in max_shape)
    if patches is None:
        max_pixel_count = LOCAL_PIXEL_COUNT if kind == "local" else PAPER_PATCH_COUNT * 256
        pixel_count = int(np.clip(3 * shapes.prod(axis=1).sum(), 2**16, max_pixel_count))
        patches = math.ceil(pixel_count / math.prod(shape))
    return shape, validate_integer(patches, "patches", 1)
