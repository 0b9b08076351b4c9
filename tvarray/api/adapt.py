"""`adapt`."""

from dataclasses import replace
from functools import partial
from typing import Any

from tvarray.api.denoise import denoise
from tvarray.api.train_filters import train_filters
from tvarray.backend import Backend, convert_like, get_namespace
from tvarray.inputs import AxisSpec, Spacing, ValidatedInput
from tvarray.models.filters.model import FilterModel
from tvarray.models.pretrained.loading import as_model
from tvarray.pipeline.denoising import plan_denoising
from tvarray.progress import ProgressCallback
from tvarray.storage.atomic import PathLike
from tvarray.training.comparison import estimate_gain, measure_gain
from tvarray.training.input_validation import to_image_list
from tvarray.training.self_supervised import (
    build_repeat_pairs,
    generate_pseudo_clean_pairs,
    select_start_model,
    split_pairs,
)

BATCH_SIZE = 4
#: These widths fill the kernels' vectors after padding.
CROP_2D, CROP_3D = (60, 116), (8, 28, 56)
#: By type of target. Longer training on a network's own results can degrade it.
DEFAULT_STEPS = {"results": 500, "repeats": 1000}
#: At a higher rate, the network fits the noise in its targets.
DEFAULT_RATE = 4e-4
#: Without repeats, a smaller estimated gain is within the error of SURE.
MIN_GAIN_DB = 0.02


def adapt(
    noisy: Any,
    *,
    repeats: Any = None,
    start: FilterModel | PathLike | None = None,
    channel_axis: int | None = None,
    time_axis: int | None = None,
    spacing: Spacing = None,
    steps: int | None = None,
    rate: float | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    backend: str | Backend | None = None,
    progress: ProgressCallback | None = None,
) -> FilterModel:
    """Fine-tune a network for an instrument and its specimens, from noisy images alone.

    Without `repeats`, the denoised images are the training targets, so the network adapts to the
    specimens. With `repeats`, it learns to predict each recording from the others, and so also
    removes noise that the estimator does not model, such as stripes and streaks.

    Parameters
    ----------
    noisy : sequence of arrays
        Images, volumes or time series of any sizes, all with the same axes. A 3-D array is a
        sequence of 2-D images, unless the other arguments describe all of its axes.
    repeats : sequence of arrays or True, optional
        For each image, a second recording of the same static scene. True means that all of `noisy`
        are recordings of one scene, such as the frames of a static time series.
    start : FilterModel, str or path, optional
        The network to start from. By default, the pretrained one that `denoise` selects.
    channel_axis, time_axis : int, optional
        The colour axis and the frame axis of each image.
    spacing : float or sequence of float, optional
        The grid step of each of the other axes.
    steps : int, optional
        The number of training steps: by default 500, or 1000 with `repeats`.
    rate : float, optional
        The peak learning rate: 0.0004 by default.
    checkpoint : path, optional
        A file for the training state. The same call resumes from it, with an identical result.
    seed : int
        Makes the result reproducible on a given backend and processor.
    backend : str or Backend, optional
        By default, the kernels for the images' library and device.
    progress : callable, optional
        Called with a `Progress` after each step.

    Returns
    -------
    FilterModel
        For ``denoise(image, model=…)``, which needs no `sigma` with it. Its
        ``info["held_out_gain"]`` is the gain in dB over `start`, on tiles that were held out.
        Without `repeats`, it has the network of `start` unless that gain exceeds 0.02 dB.

    Raises
    ------
    ValueError
        If the images have no noise or do not match each other, or a repeat shows another scene.

    References
    ----------
    J. Lehtinen et al., "Noise2Noise: learning image restoration without clean data", ICML (2018).
    https://doi.org/10.48550/arXiv.1803.04189

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> clean = np.tile(np.repeat([50.0, 150.0], 32), (64, 1))
    >>> first, second = np.random.default_rng(0).normal(clean, 20, (2, 64, 64))
    >>> model = tva.adapt([first], start="filters-small", steps=2)
    >>> bool(np.std(tva.denoise(second, model=model) - clean) < 5)
    True
    """
    axis_spec = AxisSpec(channel_axis, spacing=spacing, time_axis=time_axis)
    inputs = _validate_images(noisy, "noisy", axis_spec, backend)
    layout = inputs[0].layout
    job = plan_denoising(inputs[0], sigma=None, model=None).job
    model = as_model(select_start_model(job, inputs[0]) if start is None else start)
    if not isinstance(model, FilterModel) or len(layout.grid_axes) < 2:
        raise ValueError(
            "adapt requires images of two or three axes and a FilterModel as start, got shape "
            f"{layout.shape} and {model.name}."
        )
    model.check_layout(layout.packed_shape[1], layout.relative_spacing)

    if repeats is None:
        pairs = [pair for x in inputs for pair in generate_pseudo_clean_pairs(job, x)]
        calibration, target_type = None, "results"
    else:
        pairs, calibration = build_repeat_pairs(job, _group_scenes(inputs, repeats, axis_spec))
        target_type = "repeats"
    if not pairs:
        raise ValueError("The images have no noise: the estimated sigma is 0 for all of them.")

    images = split_pairs(pairs, layout.relative_spacing, model)
    # train_filters runs on the device of its first image.
    prototype = inputs[0].image
    dtype = get_namespace(prototype).float32
    images["clean"][0] = convert_like(images["clean"][0], prototype, dtype)
    trained = train_filters(
        **images,
        sigma=1,
        start=model,
        steps=DEFAULT_STEPS[target_type] if steps is None else steps,
        rate=DEFAULT_RATE if rate is None else rate,
        batch=BATCH_SIZE,
        crop=CROP_3D if model.is_3d else CROP_2D,
        channel_axis=0,
        checkpoint=checkpoint,
        seed=seed,
        backend=backend,
        progress=progress,
    )
    info = {name: value for name, value in trained.info.items() if name != "noise"}
    if calibration:
        info["noise"] = calibration._asdict()
    # A calibrated model gets images that are only scaled, whose noise the baseline must estimate.
    denoise_tile = partial(denoise, channel_axis=0, backend=backend)
    denoisers = (
        partial(denoise_tile, model=trained, sigma=1.0),
        partial(denoise_tile, model=start)
        if calibration
        else partial(denoise_tile, model=model, sigma=1.0),
    )
    tiles = zip(images["validation_noisy"], images["validation"], strict=True)
    noisy_tiles, targets = zip(*(pair for pair in tiles if pair[0] is not None), strict=True)
    if repeats is None:
        gain = round(estimate_gain(denoisers, noisy_tiles), 3)
        if not gain > MIN_GAIN_DB:
            trained = replace(trained, network=model.network)
    else:
        gain = measure_gain(denoisers, noisy_tiles, targets)
    info |= {"images": len(inputs), "adapted": target_type, "held_out_gain": round(gain, 3)}
    return replace(trained, info=info, is_adapted=True)


def _validate_images(
    images: Any, name: str, axis_spec: AxisSpec, backend: str | Backend | None
) -> list[ValidatedInput]:
    ndim = len(axis_spec.spacing) if isinstance(axis_spec.spacing, list | tuple) else 2
    ndim += (axis_spec.channel_axis is not None) + (axis_spec.time_axis is not None)
    is_single = len(getattr(images, "shape", ())) == ndim
    inputs = []
    for index, image in enumerate([images] if is_single else to_image_list(images, name)):
        label = f"{name}[{index}]"
        validated = ValidatedInput.from_array(image, axis_spec, backend, name=label)
        inputs.append(validated)
        layout, first = validated.layout, inputs[0].layout
        if layout.is_empty or layout.is_complex:
            raise ValueError(f"{label} must be real and not empty.")
        if len({(x.packed_shape[1], len(x.grid_axes)) for x in (layout, first)}) > 1:
            raise ValueError(
                f"{name} must contain images with the same axes and channels, got shapes "
                f"{first.shape} and, for {label}, {layout.shape}."
            )
    return inputs


def _group_scenes(
    inputs: list[ValidatedInput], repeats: Any, axis_spec: AxisSpec
) -> list[list[ValidatedInput]]:
    """Return the recordings of each scene."""
    if repeats is True:
        scenes = [inputs]
    else:
        repeats = _validate_images(repeats, "repeats", axis_spec, inputs[0].backend_argument)
        if len(repeats) != len(inputs):
            raise ValueError(
                f"repeats must contain {len(inputs)} images, like noisy, got {len(repeats)}."
            )
        scenes = [list(scene) for scene in zip(inputs, repeats, strict=True)]
    if len(scenes[0]) < 2 or any(len({x.layout.shape for x in scene}) > 1 for scene in scenes):
        raise ValueError("repeats requires two or more recordings of a scene, of the same shape.")
    return scenes
