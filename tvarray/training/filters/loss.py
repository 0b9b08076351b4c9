"""The training loss and its gradient."""

from collections.abc import Sequence
from typing import Any

import array_api_extra as xpx
import numpy as np

from tvarray.backend import Array, Backend, LayerState, get_namespace
from tvarray.models.filters.network import Network
from tvarray.models.filters.passes import backpropagate_layers, predict_noise
from tvarray.training.dataset import TrainingDataset

#: Clean crops, noisy crops and their sigmas, from `TrainingDataset.sample_crops`.
Batch = tuple[Array, Array, Array]


class MSELoss:
    """The MSE in units of sigma², for the architecture of `network` and batches of `shape`.

    Attributes
    ----------
    batch_shapes : the shapes of the arrays that `pack_crops` returns for one batch
    """

    def __init__(
        self, backend: Backend, dataset: TrainingDataset, network: Network, shape: tuple[int, ...]
    ) -> None:
        self.backend, self.cells = backend, network.cells
        self._dataset, self._filter_size, self._batch_size = dataset, network.size, shape[0]
        mask = self._pack_target(np.ones(shape, np.float32))
        self._mask = dataset.to_device(mask, backend)
        self._crop_values = int(mask.sum(dtype=float)) // self._batch_size
        self.batch_shapes = [shape[:1], mask.shape, mask.shape]

    def pack_crops(self, crops: Batch) -> list[Array]:
        """Return the loss weight of each crop, the network's input, and the target noise."""
        clean, noisy, sigma = (self._dataset.to_device(array, self.backend) for array in crops)
        # The MSE is roughly proportional to sigma, so these weights equalise the crops in dB.
        weights = sigma / float(self._dataset.sigma.mean() * self._batch_size)
        stack = _as_stack(noisy)
        centred = stack - get_namespace(stack).mean(stack, axis=(2, 3, 4), keepdims=True)
        padded = self.cells.pad_stack(centred, self._filter_size)
        return [weights, self.cells.split_cells(padded), self._pack_target(noisy - clean)]

    def upload_vector(self, arrays: Sequence[Any]) -> Array:
        """Upload `arrays` as one vector, because each transfer to a GPU has high latency."""
        vector = np.concatenate(arrays, axis=None, dtype=np.float32)
        return self._dataset.to_device(vector, self.backend)

    def compute_mean_error(self, network: Network, noisy: Array, noise: Array) -> Array:
        """Return the unweighted MSE of a packed batch."""
        xp, residual = get_namespace(noisy), self._compute_residual(network, noisy, noise, None)
        return xp.sum(residual * residual) / (self._crop_values * self._batch_size)

    def compute_gradient(
        self, network: Network, weights: Array, noisy: Array, noise: Array
    ) -> tuple[Array, Network]:
        """Return the weighted loss of a packed batch, and its gradient."""
        tape: list[LayerState] = []
        xp, residual = get_namespace(noisy), self._compute_residual(network, noisy, noise, tape)
        rows = xp.reshape(residual, (self._batch_size, -1))
        grad_noise = xp.reshape(2 / self._crop_values * weights[:, None] * rows, residual.shape)
        loss = xp.sum(grad_noise * residual) / 2
        _, grad = backpropagate_layers(self.backend, network, grad_noise, self._batch_size, tape)
        assert grad is not None
        return loss, grad

    def _compute_residual(
        self, network: Network, noisy: Array, noise: Array, tape: list[LayerState] | None
    ) -> Array:
        prediction = predict_noise(self.backend, network, noisy, self._batch_size, tape)
        return (prediction - noise) * self._mask

    def _pack_target(self, crops: Array) -> Array:
        """Return `crops` in the layout of the network's output, padded with zeros."""
        stack = _as_stack(crops)
        widths = [(0, 0), (0, 0), *self.cells.get_pad_widths(stack.shape[2:], self._filter_size)]
        return self.cells.split_cells(xpx.pad(stack, widths, xp=get_namespace(stack)))


def _as_stack(crops: Array) -> Array:
    return get_namespace(crops).reshape(crops, (*crops.shape[:2], -1, *crops.shape[-2:]))
