"""The trained filter network."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from tvarray.arrays.axis_order import find_depth_axis, fold_into_batch
from tvarray.backend import (
    Array,
    Backend,
    convert_like,
    get_dtype_and_device,
    get_namespace,
    to_host,
)
from tvarray.inputs import Axes, AxisSpec, PackedSize
from tvarray.models.base import Model, require_shape
from tvarray.models.denoiser import RelativeSpacing
from tvarray.models.filters.inference import estimate_inference_bytes, predict_in_tiles
from tvarray.models.filters.network import Network
from tvarray.models.filters.space_to_depth import PLANE_COUNTS, STRIDES, CellLayout
from tvarray.progress import ProgressCallback

if TYPE_CHECKING:
    from tvarray.models.filters.torch_module import FilterModule

#: Uploading a network to a GPU takes longer than denoising a small image.
_DEVICE_CACHE: WeakKeyDictionary[Network, dict[tuple[Backend, str], Network]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False, kw_only=True)
class FilterModel(Model):
    """An unrolled dual FISTA with learned filters, for 2-D images or for stacks.

    Parameters
    ----------
    kind, info, history, source, is_adapted : str, dict or bool
        As for `Model`.
    network : Network
        The filters and thresholds.

    Examples
    --------
    >>> import tvarray as tva
    >>> tva.load_model("filters-colour").channels
    3
    """

    network: Network = field(repr=False)
    is_traceable = True

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], *, kind: str, **fields: Any) -> Self:
        require_shape("analysis", arrays["analysis"], None, None, None, None, None)
        layers, filters, channels, _, size = arrays["analysis"].shape
        bank = layers, filters, channels, size, size
        shapes = {"analysis": bank, "synthesis": bank, "threshold": (layers, filters)}
        if kind == "gated":
            require_shape("spread", arrays["spread"], layers, filters, None)
            gates = arrays["spread"].shape[2]
            shapes["spread"], shapes["gather"] = (layers, filters, gates), (layers, gates, filters)
            shapes["blur"] = layers, gates, gates, 3, 3
        for name, shape in shapes.items():
            require_shape(name, arrays[name], *shape)
        require_shape("momentum", arrays["momentum"], layers - 1 if kind == "tied" else 0)
        stride, planes = arrays["stride"].item(), arrays["planes"].item()
        if stride not in STRIDES or planes not in PLANE_COUNTS or channels % (planes * stride**2):
            raise ValueError(f"{channels} channels cannot have {stride=} and {planes=}")
        network = Network(
            **{name: arrays[name].astype(np.float32) for name in shapes},
            momentum=tuple(arrays["momentum"].tolist()),
            cells=CellLayout(int(stride), int(planes)),
        )
        return cls(kind=kind, network=network, **fields)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        constants = {"momentum": self.network.momentum} | self.network.cells._asdict()
        return self.network.arrays | {name: np.array(x, float) for name, x in constants.items()}

    @property
    def channels(self) -> int:
        return self.network.colour_count

    @property
    def is_3d(self) -> bool:
        return self.network.cells.planes > 1

    @property
    def default_layout(self) -> tuple[int, int]:
        return 3 if self.is_3d else 2, self.channels

    def apply(
        self,
        image: Any,
        sigma: Any,
        *,
        channel_axis: int | None = None,
        axes: Axes = None,
        backend: str | Backend | None = None,
    ) -> Array:
        """Denoise `image` like `denoise` without reading its values, for ``jax.jit`` and autograd.

        Parameters
        ----------
        image : array
            With two spatial axes, or three for a stack model.
        sigma : float, array or Noise
            As for `denoise`. A scalar, or one value per image, may be traced or require a
            gradient. A sigma map or a `Noise` is read on the host, as is then the image's mean.
        channel_axis : int, optional
            The colour axis.
        axes : int or sequence of int, optional
            The spatial axes, by default all but `channel_axis`. The others are batch axes.
        backend : str or Backend, optional
            As for `denoise_tv`.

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
        >>> tva.load_model("filters-small").apply(np.full((1, 3), 7.0), 2.0)
        array([[7., 7., 7.]])
        """
        return self._run_job(image, sigma, AxisSpec(channel_axis, axes), backend)

    def to_torch(self) -> "FilterModule":
        """Return a trainable copy, which is called like this model: ``module(image, sigma)``.

        Returns
        -------
        torch.nn.Module
            On the CPU, in float32. Whatever values training gives its parameters, its filters
            have zero mean and its thresholds are positive.

        Raises
        ------
        ModuleNotFoundError
            If PyTorch is not installed.

        Examples
        --------
        >>> import torch, tvarray as tva
        >>> module = tva.load_model("filters-small").to_torch()
        >>> module(torch.zeros(2, 1, 8, 8), 0.1).requires_grad
        True
        """
        from tvarray.models.filters.torch_module import FilterModule

        return FilterModule(self)

    @staticmethod
    def from_torch(module: "FilterModule") -> "FilterModel":
        """Return a model with the current weights of `module`, which runs without PyTorch.

        Parameters
        ----------
        module : torch.nn.Module
            A result of `to_torch`, on any device. It is not modified.

        Returns
        -------
        FilterModel
            With the `info` of the model that `module` was made from.

        Raises
        ------
        TypeError
            If `module` is not a result of `to_torch`.
        ValueError
            If a weight is not finite.

        Examples
        --------
        >>> import tvarray as tva
        >>> tva.FilterModel.from_torch(tva.load_model("filters-small").to_torch()).kind
        'gated'
        """
        from tvarray.models.filters.torch_module import FilterModule

        if not isinstance(module, FilterModule):
            raise TypeError(
                f"module must be a result of FilterModel.to_torch, got {type(module).__name__}. "
                "If it contains one, pass that submodule."
            )
        return module.export_model()

    def check_layout(self, channels: int, spacing: RelativeSpacing) -> None:
        if self.is_3d and len(spacing) != 3:
            raise ValueError(
                f"This model takes a volume or a time series with three axes, got {len(spacing)}. "
                "Select them with axes= and time_axis=, or use the default model."
            )
        if not self.is_3d and (rank := sum(map(math.isfinite, spacing))) > 2:
            raise ValueError(
                f"This model takes two spatial axes, got {rank}. Select two with axes= to "
                "denoise each plane separately, or use the default model."
            )
        if self.channels not in (1, channels):
            raise ValueError(
                f"This model takes {self.channels} channels, got {channels}. "
                "Use a grey model, or specify the channel axis."
            )

    def compute_halo(self, spacing: RelativeSpacing) -> list[int]:
        depth_halo, plane_halo, _ = self.network.halo
        depth_axis = find_depth_axis(spacing)
        return [depth_halo if axis == depth_axis else plane_halo for axis in range(len(spacing))]

    def estimate_peak_bytes(self, size: PackedSize) -> int:
        grid = (1, 1, *size.shape[2:][-3 if self.is_3d else -2 :])[-3:]
        item_count = math.prod(size.shape) // max(1, self.channels * math.prod(grid))
        stack_size = size.with_shape(item_count, self.channels, *grid)
        return estimate_inference_bytes(self.network, stack_size) + size.nbytes

    def predict_noise(
        self,
        backend: Backend,
        image: Array,
        spacing: RelativeSpacing,
        progress: ProgressCallback | None = None,
    ) -> Array:
        stacks, unfold = self.to_stacks(image, spacing)
        network = _upload_network(self.network, backend, image)
        return unfold(predict_in_tiles(backend, network, stacks, progress))

    def to_stacks(
        self, image: Array, spacing: RelativeSpacing
    ) -> tuple[Array, Callable[[Array], Array]]:
        """Return a packed `image` as (items, colours, depth, height, width), and the inverse map.

        The planes of a stack become separate items for a 2-D model, as do the channels for a grey
        model.
        """
        depth_axis = find_depth_axis(spacing)
        axes = [axis for axis in range(len(spacing)) if axis != depth_axis]
        if self.is_3d and depth_axis is not None:
            axes.insert(0, depth_axis)
        batch, unfold = fold_into_batch(image, axes)
        grid = (1, 1, *batch.shape[2:])[-3:]
        return get_namespace(image).reshape(batch, (-1, self.channels, *grid)), unfold

    def render_parameters(self) -> dict[str, np.ndarray]:
        layer_count, filter_count = self.network.threshold.shape
        bank = np.concatenate(self.network.analysis)
        bank = self.network.cells.merge_cells(bank, len(bank))
        bank = bank / np.abs(bank).max(axis=(1, 2, 3, 4), keepdims=True)
        bank = bank[:, :3] if bank.shape[1] >= 3 else bank[:, [0, 0, 0]]
        # The planes of a filter are stacked vertically.
        bank = bank.reshape(layer_count, filter_count, 3, -1, bank.shape[-1])
        bank = np.pad(bank, [(0, 0)] * 3 + [(0, 1)] * 2, constant_values=1)
        montage = bank.transpose(0, 3, 1, 4, 2).reshape(layer_count * bank.shape[3], -1, 3)
        return {"analysis filters, one row per layer": (montage.repeat(4, 0).repeat(4, 1) + 1) / 2}


def _upload_network(network: Network, backend: Backend, image: Array) -> Network:
    """Return `network` with the dtype and on the device of `image`."""

    def upload_array(array: Array) -> Array:
        return backend.asarray(convert_like(array, image))

    if not backend.caches_weights:
        return network.map_arrays(upload_array)
    copies = _DEVICE_CACHE.setdefault(network, {})
    key = backend, repr(get_dtype_and_device(image))
    if key not in copies:
        copy = network.map_arrays(upload_array)
        to_host(copy.layers[-1].synthesis)  # Synchronise before other streams can use the copy.
        copies[key] = copy
    return copies[key]
