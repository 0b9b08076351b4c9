"""A filter model as a trainable PyTorch module. Importing this module imports PyTorch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tvarray.backend import Array, Backend, choose_backend, to_host
from tvarray.inputs import Axes, AxisSpec
from tvarray.models.filters.model import FilterModel
from tvarray.models.filters.network import Network


class FilterModule(torch.nn.Module):
    """The result of `FilterModel.to_torch`.

    Its parameters are the arrays of `Network`, with ``log_threshold`` in place of ``threshold``.
    """

    log_threshold: torch.Tensor

    def __init__(self, model: FilterModel) -> None:
        super().__init__()
        self._model = model
        tensors = {name: torch.tensor(array) for name, array in model.network.arrays.items()}
        tensors["log_threshold"] = tensors.pop("threshold").log()
        for name, tensor in tensors.items():
            self.register_parameter(name, torch.nn.Parameter(tensor))

    @torch.compiler.disable  # Tracing would replace the kernels with slower operations.
    def forward(
        self, image: Any, sigma: Any, *, channel_axis: int | None = None, axes: Axes = None
    ) -> Array:
        """Denoise the tensor `image`. The arguments are those of `Model.__call__`."""
        network = self._build_network()
        if not isinstance(image, torch.Tensor):
            raise TypeError(f"image must be a torch.Tensor, got {type(image).__name__}.")
        if image.device != network.analysis.device:
            raise ValueError(
                f"image is on {image.device}, and the module on {network.analysis.device}. "
                "Move one with .to()."
            )
        if not torch.is_grad_enabled():  # A parameter cannot be shared through DLPack.
            image, sigma = (x.detach() if torch.is_tensor(x) else x for x in (image, sigma))
            network = network.map_arrays(torch.Tensor.detach)
        model = _TensorModel(kind=self._model.kind, info=self._model.info, network=network)
        return model(image, sigma, channel_axis=channel_axis, axes=axes)

    def export_model(self) -> FilterModel:
        network = self._build_network().map_arrays(lambda tensor: to_host(tensor.float()).copy())
        for name, array in network.arrays.items():
            if not np.isfinite(array).all():
                raise ValueError(f"The module's {name} is not finite. Its training has diverged.")
        return replace(self._model, network=network, source="", history={})

    def _build_network(self) -> Network:
        template = self._model.network
        tensors = {name: getattr(self, name) for name in template.arrays if name != "threshold"}
        for name in ("analysis", "synthesis"):
            tensors[name] = template.cells.subtract_means(tensors[name])
        return replace(template, **tensors, threshold=self.log_threshold.exp())


class _TensorModel(FilterModel):
    """A model whose weights are tensors, so that they take part in the choice of a backend."""

    def _run_job(
        self, image: Any, sigma: Any, axis_spec: AxisSpec, backend: str | Backend | None
    ) -> Array:
        backend = choose_backend(image, backend, sigma, *self.network.arrays.values())
        return super()._run_job(image, sigma, axis_spec, backend)
