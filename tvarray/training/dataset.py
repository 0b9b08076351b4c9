"""Validated training images, concatenated in one vector so that any device can crop them."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tvarray.backend import Array, Backend, convert_like, get_namespace, reshape_per_item
from tvarray.inputs import AxisSpec, Layout, Spacing, as_array
from tvarray.training.comparison import select_evenly
from tvarray.training.cropping import compute_crop_offsets, extract_crops
from tvarray.training.input_validation import (
    measure_sigma,
    to_image_list,
    validate_image,
    validate_noisy_images,
    validate_sigma_ranges,
)


@dataclass(frozen=True)
class TrainingDataset:
    """Clean images, each (channels, *grid) in float32, and their noise.

    Attributes
    ----------
    noisy : the paired noisy image of each clean image, or None to add synthetic noise
    sigma : (images, 2), the sigma range of each image
    prototype : an array with the library and device of the input
    values : all images, concatenated. On the host, `clean` and `noisy` are views of it.
    starts : (images, 2), the offsets in `values` of the clean and noisy image; equal if unpaired
    """

    clean: list[np.ndarray]
    noisy: list[np.ndarray | None]
    sigma: np.ndarray
    spacing: tuple[float, ...]
    prototype: Array
    values: Array
    starts: np.ndarray

    @classmethod
    def from_images(
        cls,
        clean: Any,
        noisy: Any,
        sigma: Any,
        channel_axis: int | None,
        spacing: Spacing = None,
        argument_names: tuple[str, str] = ("clean", "noisy"),
    ) -> Self:
        name, noisy_name = argument_names
        arrays = [as_array(a, f"{name}[{i}]") for i, a in enumerate(to_image_list(clean, name))]
        clean = [validate_image(a, f"{name}[{i}]", channel_axis) for i, a in enumerate(arrays)]
        for index, image in enumerate(clean):
            if (image.ndim, len(image)) != (clean[0].ndim, len(clean[0])):
                raise ValueError(
                    f"{name} must contain images with the same axes and channels, got shapes "
                    f"{tuple(arrays[0].shape)} and, at index {index}, {tuple(arrays[index].shape)}."
                )
        axis_spec = AxisSpec(channel_axis, spacing=spacing)
        steps = Layout.from_array(arrays[0], axis_spec, assume_volume=True).spatial_steps
        noisy = validate_noisy_images(noisy, noisy_name, clean, channel_axis)
        if sigma is not None:
            sigma_ranges = validate_sigma_ranges(sigma, len(clean))
        elif all(image is not None for image in noisy):
            sigmas = map(measure_sigma, clean, noisy, range(len(clean)))
            sigma_ranges = np.array([(value, value) for value in sigmas])
        else:
            raise ValueError("Pass noisy images, or sigma to add noise of that standard deviation.")
        values, starts, views = _concatenate_images(clean, noisy)
        return cls(
            clean=views[: len(clean)],
            noisy=views[len(clean) :],
            sigma=sigma_ranges,
            spacing=tuple(step / min(steps) for step in steps),
            prototype=arrays[0],
            values=values,
            starts=starts,
        )

    @property
    def has_pairs(self) -> bool:
        return any(image is not None for image in self.noisy)

    def select_images(self, indices: Iterable[int]) -> Self:
        rows = list(indices)
        clean, noisy = [self.clean[i] for i in rows], [self.noisy[i] for i in rows]
        sigma, starts = self.sigma[rows], self.starts[rows]
        return replace(self, clean=clean, noisy=noisy, sigma=sigma, starts=starts)

    def split_validation(self, rng: np.random.Generator) -> tuple[Self, Self]:
        """Hold out 5% of the images. With fewer than five, both sets contain all of them."""
        order = rng.permutation(len(self.clean))
        if len(order) < 5:
            return self, self
        count = math.ceil(len(order) / 20)
        return self.select_images(sorted(order[count:])), self.select_images(sorted(order[:count]))

    def describe_held_out(self, validation: Self) -> dict[str, Any]:
        """Return the entry of `Model.info` for the `validation` set of `split_validation`."""
        indices = np.flatnonzero(np.isin(self.starts[:, 0], validation.starts[:, 0])).tolist()
        return {} if validation is self else {"held_out": select_evenly(indices)}

    def build_validation_set(
        self, clean: Any, noisy: Any, sigma: Any, channel_axis: int | None
    ) -> Self:
        if (noisy is not None) != self.has_pairs:
            raise ValueError("Pass validation_noisy with validation if and only if noisy is given.")
        names = "validation", "validation_noisy"
        other = self.from_images(clean, noisy, sigma, channel_axis, argument_names=names)
        if (other.clean[0].ndim, len(other.clean[0])) != (self.clean[0].ndim, len(self.clean[0])):
            raise ValueError("validation must have the same axes and channels as clean.")
        return replace(other, spacing=self.spacing, prototype=self.prototype)

    def get_metadata(self) -> dict[str, Any]:
        """Return the entries of `Model.info` that describe the dataset."""
        sigma_range = [float(self.sigma.min()), float(self.sigma.max())]
        return {"images": len(self.clean), "pairs": self.has_pairs, "sigma": sigma_range}

    def compute_digest(self) -> str:
        digest = hashlib.sha256()
        for image in self.clean + [image for image in self.noisy if image is not None]:
            digest.update(image.data)
        return digest.hexdigest()[:16]

    def sample_crops(
        self, count: int, shape: tuple[int, ...], rng: np.random.Generator, noise: Array = None
    ) -> tuple[Array, Array, Array]:
        """Return clean and noisy crops, (count, channels, *shape), divided by sigma; and sigma.

        The crops are on the device of `values`. Images smaller than `shape` are reflected.
        `noise` is standard normal with the size of the crops, and is drawn here by default.
        """
        xp, sizes = get_namespace(self.values), self._shapes.prod(axis=1)
        indices = rng.choice(len(sizes), count, p=sizes / sizes.sum())
        sigma = rng.uniform(*self.sigma[indices].T).astype(np.float32)
        corners = rng.random((count, len(shape)))
        is_synthetic = np.equal(*self.starts[indices].T)
        # Real noise may be anisotropic, so pairs are neither flipped nor transposed.
        flags = (rng.random((count, len(shape) + 1)) < 0.5) & is_synthetic[:, None]
        flags[:, 0] &= len(shape) > 1 and len({*self.spacing[-2:]}) == 1
        offsets = compute_crop_offsets(self._shapes[indices], shape, corners, flags)
        sigma, noise_scale = xp.unstack(convert_like(np.stack([sigma, is_synthetic]), self.values))
        starts = self.starts[indices, : 1 if is_synthetic.all() else 2]
        crops = extract_crops(self.values, starts, offsets)
        crops = crops / reshape_per_item(sigma, crops)
        clean, noisy = crops[:, 0, ...], crops[:, -1, ...]
        if noise is None:
            noise = convert_like(rng.standard_normal(clean.shape, np.float32), clean)
        noisy = noisy + reshape_per_item(noise_scale, clean) * xp.reshape(noise, clean.shape)
        return clean, noisy, sigma

    @cached_property
    def _shapes(self) -> np.ndarray:
        return np.array([image.shape for image in self.clean])

    def to_device(self, values: Array, backend: Backend) -> Array:
        """Convert `values` to the library and device on which `backend` processes the input."""
        if isinstance(values, np.ndarray):
            values = convert_like(values, self.prototype, get_namespace(self.prototype).float32)
        return backend.asarray(values)

    def with_device_values(self, backend: Backend) -> Self:
        """Move `values` to the device if they need less than half of its free memory."""
        if self.values.nbytes >= backend.free_memory() / 2:
            return self
        return replace(self, values=self.to_device(self.values, backend))


def _concatenate_images(
    clean: list[np.ndarray], noisy: list[np.ndarray | None]
) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    """Return `values` and `starts` of a dataset, and a view of each image in `clean + noisy`."""
    images = clean + noisy
    values = np.concatenate([image for image in images if image is not None], axis=None)
    offsets = np.cumsum([0] + [0 if image is None else image.size for image in images])
    segments = zip(images, np.split(values, offsets[1:-1]), strict=True)
    views = [None if image is None else flat.reshape(image.shape) for image, flat in segments]
    clean_starts, noisy_starts = offsets[:-1].reshape(2, -1)
    noisy_starts = np.where([image is None for image in noisy], clean_starts, noisy_starts)
    return values, np.stack([clean_starts, noisy_starts], axis=1), views
