"""The base class of the denoisers that can be saved and loaded."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tvarray.backend import Array, Backend, reshape_per_item
from tvarray.inputs import Axes, AxisSpec, ValidatedInput, as_array
from tvarray.inputs.layout import find_colour_axis
from tvarray.models.denoiser import Denoiser
from tvarray.models.denoising_job import DenoisingJob
from tvarray.models.noise_calibration import NoiseCalibration
from tvarray.models.serialisation import write_archive
from tvarray.noise.model import PackedNoise
from tvarray.storage.atomic import PathLike

HISTORY_PREFIX = "history."


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(Denoiser):
    """A denoiser for any sigma. Its parameters are NumPy arrays, whichever backend trained it.

    Models come from `load_model`, `adapt`, `train_filters` and `train_weights`.

    Parameters
    ----------
    kind : str
        The architecture.
    info : dict
        The training settings, as JSON values.
    history : dict
        The training curves, as arrays of equal length.
    source : str
        The name or path that the model was loaded from.
    is_adapted : bool
        Whether the model comes from `adapt`. `denoise` then runs it like the default model.

    Examples
    --------
    >>> import tvarray as tva
    >>> tva.load_model("local-tv").kind
    'local'
    """

    kind: str
    info: dict[str, Any] = field(default_factory=dict)
    history: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    source: str = field(default="", repr=False)
    is_adapted: bool = field(default=False, repr=False)
    #: Whether `predict_noise` reads no array values, as ``jax.jit`` requires.
    is_traceable: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.source or f"a {self.kind} model"

    @property
    @abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """The parameters, keyed by their names in the model file."""

    @abstractmethod
    def render_parameters(self) -> dict[str, np.ndarray]:
        """Return grey or RGB images of the parameters, in [0, 1], keyed by title."""

    @property
    def noise_calibration(self) -> NoiseCalibration | None:
        """The calibration of a model that was trained on pairs."""
        return NoiseCalibration(**self.info["noise"]) if "noise" in self.info else None

    def calibrate_noise(self, measured: PackedNoise) -> PackedNoise:
        calibration = self.noise_calibration
        return calibration.calibrate_noise(measured) if calibration else measured

    def __call__(
        self, image: Any, sigma: Any, *, channel_axis: int | None = None, axes: Axes = None
    ) -> Array:
        """Remove white noise of known `sigma`, as the denoiser of a plug-and-play method.

        Parameters
        ----------
        image : array
            In NCHW order. The last two axes are spatial, or the last three for a stack model.
            The axis before them holds the channels if it is not the first axis, or if the model
            is for colour. Any other axes are batch axes.
        sigma : float or array
            A scalar, one value per index of the first axis, or any `sigma` of `denoise`.
        channel_axis, axes : optional
            As for `denoise`, for any other layout.

        Returns
        -------
        array
            With the library, device and shape of `image`, and a floating-point type.

        Raises
        ------
        ValueError
            If the model does not support the axes or channels of `image`.

        Examples
        --------
        >>> import numpy as np, tvarray as tva
        >>> batch = np.random.default_rng(0).normal(size=(2, 1, 32, 32))
        >>> tva.load_model("filters-small")(batch, [1.0, 0.5]).shape
        (2, 1, 32, 32)
        """
        image = image if np.ma.isMaskedArray(image) else as_array(image, "image")
        rank, channel_count = self.default_layout
        if channel_axis is None and axes is None:
            if find_colour_axis(tuple(image.shape)) == -1:
                channel_axis = -1
            else:
                axes = range(max(0, image.ndim - rank), image.ndim)
                channel_axis = -1 - rank if image.ndim > rank + (channel_count == 1) else None
        if np.ndim(sigma) == 1 and image.ndim > 1:
            sigma = reshape_per_item(as_array(sigma, "sigma"), image)
        return self._run_job(image, sigma, AxisSpec(channel_axis, axes), backend=None)

    @property
    def default_layout(self) -> tuple[int, int]:
        """The spatial rank and the channel count that `__call__` assumes."""
        return 2, 1

    def _run_job(
        self, image: Any, sigma: Any, axis_spec: AxisSpec, backend: str | Backend | None
    ) -> Array:
        validated = ValidatedInput.from_array(
            image, axis_spec, backend, sigma, can_read_values=not self.is_traceable
        )
        if sigma is None and self.is_traceable:
            raise TypeError("sigma is required, got None. Call denoise to estimate it.")
        self.check_layout(validated.layout.packed_shape[1], validated.layout.relative_spacing)
        job, validated = DenoisingJob.from_arguments(self, validated, sigma)
        run = partial(job.run_in_memory, progress=None)
        return validated.copy_array_mask(validated.run_packed(run, job.estimate_peak_bytes))

    def save(self, path: PathLike) -> None:
        """Write the model atomically, for `load_model`.

        Parameters
        ----------
        path : str or path
            The file name. No extension is added.

        Raises
        ------
        OSError
            If the file cannot be written. An existing file is then left unchanged.

        Examples
        --------
        >>> import tempfile, tvarray as tva
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     tva.load_model("local-tv").save(f"{directory}/copy.npz")
        """
        info = dict(self.info)
        if self.is_adapted:
            info.setdefault("adapted", True)  # The file format stores the flag as this key.
        if invalid := [name for name, array in self.arrays.items() if not np.isfinite(array).all()]:
            raise ValueError(f"{path} was not written: the model's {invalid[0]} is not finite.")
        history = {HISTORY_PREFIX + name: values for name, values in self.history.items()}
        write_archive(path, "model", {"kind": self.kind, "info": info}, self.arrays | history)


def require_shape(name: str, array: np.ndarray | None, *shape: int | None) -> None:
    """Raise unless `array` is finite and has `shape`, in which None is any positive length."""
    if array is None or array.dtype.kind != "f" or not np.isfinite(array).all():
        raise ValueError(f"{name} must be an array of finite numbers")
    if array.ndim != len(shape) or any(
        length == 0 if expected is None else length != expected
        for length, expected in zip(array.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
