"""`train_filters`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvarray.backend import Backend, use_backend
from tvarray.inputs import AxisSpec, Layout, require_memory, validate_integer, validate_number
from tvarray.models.filters.model import FilterModel
from tvarray.models.noise_calibration import NoiseCalibration
from tvarray.models.pretrained.loading import as_model
from tvarray.noise.estimator.estimation import estimate_packed_noise
from tvarray.progress import ProgressCallback
from tvarray.storage.atomic import PathLike
from tvarray.training.dataset import TrainingDataset
from tvarray.training.filters.architecture import Architecture
from tvarray.training.filters.checkpoint import HISTORY_COLUMNS
from tvarray.training.filters.parameters import init_parameters, to_network, to_parameters
from tvarray.training.filters.trainer import train_network

MAX_CALIBRATION_IMAGES = 32


def train_filters(
    clean: Any,
    noisy: Any = None,
    *,
    sigma: Any = None,
    kind: str | None = None,
    filters: int | None = None,
    size: int | None = None,
    layers: int | None = None,
    stride: int | None = None,
    planes: int | None = None,
    gates: int | None = None,
    steps: int = 5000,
    batch: int = 8,
    crop: int | Sequence[int] | None = None,
    rate: float | None = None,
    start: FilterModel | PathLike | None = None,
    validation: Any = None,
    validation_noisy: Any = None,
    checkpoint: PathLike | None = None,
    channel_axis: int | None = None,
    seed: int = 0,
    backend: str | Backend | None = None,
    progress: ProgressCallback | None = None,
) -> FilterModel:
    """Learn the filters of an unrolled dual FISTA, by minimising its squared error.

    Parameters
    ----------
    clean : sequence of arrays
        2-D images of any sizes; or volumes and time series, with depth or time as the first axis.
    noisy : sequence of arrays, optional
        The paired noisy images. If omitted, or where an entry is None, Gaussian noise is added
        to each crop.
    sigma : float, (lowest, highest) or a sequence of such pairs
        The noise's standard deviation, a range to sample it from, or a range for each image. For
        pairs it is measured by default. Each crop's loss is weighted by its sigma.
    kind : {"gated", "untied", "tied"}
        "gated" by default. "tied" is the form of Kamilov, Mansour and Liu.
    filters, size, layers : int, optional
        By default 8 filters for each channel and pixel of a stride, of 5×5, in 10 layers; without
        gates, 9 of 6×6. `size` must be a multiple of `stride`, and is rounded up to one by default.
    stride : {1, 2, 4}, optional
        The distance between filter positions, in pixels. By default 1, and 2 for stacks.
    planes : {1, 2, 4, 8}, optional
        The number of planes that a filter spans. By default 1, and 4 for stacks.
    gates : int, optional
        The number of activity maps of the gated kind, by default up to 8.
    steps, batch : int
        The number of steps, and of crops per step.
    crop : int or sequence of int, optional
        The side of a crop within a plane, by default about 60, or its full shape.
    rate : float, optional
        The peak learning rate: 0.006, or 0.002 with `start`.
    start : FilterModel, str or path, optional
        A model to fine-tune, which determines the architecture.
    validation : sequence of arrays, optional
        Clean validation images. By default 5% of `clean` is held out.
    validation_noisy : sequence of arrays, optional
        The paired noisy images, required if and only if `noisy` is given.
    checkpoint : path, optional
        A file for the training state. The same call resumes from it, with an identical result.
    channel_axis : int, optional
        The colour axis, to train a model that couples the channels.
    seed : int
        Makes the result reproducible on a given backend and processor.
    backend : str or Backend, optional
        By default, the kernels for the images' library and device.
    progress : callable, optional
        Called with a `Progress` after each step.

    Returns
    -------
    FilterModel
        The model with the best validation score. Its ``history`` has the ``"step"``, the training
        ``"loss"`` and the ``"validation"`` score, which is the PSNR gain in dB. If all images are
        paired, the model stores a noise calibration, and `denoise` needs no `sigma` with it.

    Raises
    ------
    ValueError
        If the images do not match each other, or the checkpoint is from another run.

    Warns
    -----
    DivergenceWarning
        If training diverges. The best earlier model is returned.

    References
    ----------
    U. S. Kamilov, H. Mansour and D. Liu, "Learning convolutional proximal filters".

    Examples
    --------
    >>> import numpy as np, tvarray as tva
    >>> stripes = np.tile(np.repeat([0.0, 100.0], 8), (48, 3))
    >>> model = tva.train_filters([stripes], sigma=20, layers=3, steps=20, crop=16)
    >>> bool(model.history["validation"][-1] > 5)
    True
    """
    dataset = TrainingDataset.from_images(clean, noisy, sigma, channel_axis)
    channel_count, rank = len(dataset.clean[0]), dataset.clean[0].ndim - 1
    if rank not in (2, 3):
        raise ValueError(f"clean must contain images or stacks, of 2 or 3 axes, got {rank}.")
    rng = np.random.default_rng(validate_integer(seed, "seed", 0))
    fields = {"kind": kind, "layers": layers, "filters": filters, "channels": channel_count}
    fields |= {"size": size, "stride": stride, "planes": planes, "gates": gates}
    requested = {name: value for name, value in fields.items() if value is not None}
    if start is None:
        architecture = Architecture.from_arguments(rank, requested)
        parameters = init_parameters(architecture, rng)
    else:
        model = as_model(start)
        if not isinstance(model, FilterModel):
            raise ValueError(f"start must be a FilterModel, got {model.name}.")
        architecture = Architecture.from_model(model, requested)
        parameters = to_parameters(model.network, model.kind)
    if architecture.planes > 1 and rank == 2:
        raise ValueError(f"planes={architecture.planes} requires stacks, but clean has 2-D images.")
    crop = architecture.validate_crop(crop, rank)
    if rate is None:
        rate = 0.002 if start else 0.006
    rate = validate_number(rate, "rate", positive=True)
    steps, batch = validate_integer(steps, "steps", 1), validate_integer(batch, "batch", 1)
    settings = dataset.get_metadata() | architecture._asdict()
    settings |= {"crop": crop, "rate": rate, "steps": steps, "batch": batch, "seed": int(seed)}
    if validation is None and validation_noisy is None:
        training, validation = dataset.split_validation(rng)
        held_out = dataset.describe_held_out(validation)
    else:
        training, held_out = dataset, {}
        validation = dataset.build_validation_set(validation, validation_noisy, sigma, channel_axis)
    with use_backend(dataset.prototype, backend) as backend:
        step_bytes = architecture.estimate_step_bytes(batch, crop)
        require_memory(step_bytes, backend, "A training step", "Lower batch or crop.")
        state = train_network(
            backend, parameters, training, validation, settings, rng, checkpoint, progress
        )
    history = dict(zip(HISTORY_COLUMNS, np.array(state.history, float).T, strict=True))
    if all(image is not None for image in dataset.noisy):
        settings |= {"noise": _calibrate_noise(dataset)._asdict()}
    network = to_network(state.best_parameters, architecture.cells)
    return FilterModel(
        kind=architecture.kind, network=network, info=settings | held_out, history=history
    )


def _calibrate_noise(dataset: TrainingDataset) -> NoiseCalibration:
    count = len(dataset.noisy)
    sample = dataset.select_images(range(0, count, 1 + count // MAX_CALIBRATION_IMAGES))
    axis_spec = AxisSpec(channel_axis=0)
    noises = [
        estimate_packed_noise(Backend(), image[None], Layout.from_array(image, axis_spec))
        for image in sample.noisy
        if image is not None
    ]
    lowest, highest = float(dataset.sigma.min()), float(dataset.sigma.max())
    calibration = NoiseCalibration.from_training_sigmas(sample.sigma, noises)
    return calibration._replace(lowest=lowest, highest=highest)
