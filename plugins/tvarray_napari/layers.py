"""Conversion of an image layer to tvarray's arguments, and of a result to an aligned layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from napari.layers import Image
from napari.utils.transforms import Affine

from tvarray.io.axis_resolver import Dimension, convert_steps, identify_dimension, resolve_letters

#: The maximum side of a preview, and the number of planes on each side of the displayed one.
MAX_PREVIEW_SIDE, PREVIEW_HALO = 512, 8
GEOMETRY_ATTRIBUTES = ("scale", "rotate", "shear", "affine", "axis_labels", "units")
COLOUR_ATTRIBUTES = ("rgb", "colormap", "gamma", "contrast_limits", "blending", "opacity")
RENDERING_ATTRIBUTES = ("interpolation2d", "interpolation3d", "rendering", "projection_mode")
COPIED_ATTRIBUTES = (*GEOMETRY_ATTRIBUTES, *COLOUR_ATTRIBUTES, *RENDERING_ATTRIBUTES)
#: The maximum relative difference between the steps of a PSF and those of the image.
PSF_STEP_TOLERANCE = 0.02


def describe_dimensions(layer: Image) -> list[Dimension]:
    """Return the label, unit and step of each axis, with lengths in µm."""
    dimensions = []
    for label, scale, unit in zip(layer.axis_labels, layer.scale, layer.units, strict=True):
        step = scale * unit
        step = step.to("µm") if step.check("[length]") else step
        dimensions.append(Dimension(label, unit=f"{step.units:D}", step=float(step.magnitude)))
    return dimensions


def infer_axis_letters(layer: Image) -> str:
    """Return a letter for each axis: from its label or unit, or else from TZYX by position."""
    dimensions = describe_dimensions(layer)
    by_position = "TZYX".rjust(layer.ndim, "Q")[-layer.ndim :]
    letters = resolve_letters(dimensions, tuple(layer.level_shapes[0][: layer.ndim]))
    if "?" in letters:
        if any(identify_dimension(dimension)[0] for dimension in dimensions):
            raise ValueError(
                f"None of the axis labels {layer.axis_labels} is space or time. Enter the Axes."
            )
        return by_position
    return "".join(
        default if letter == "Q" and dimension.is_unnamed and default not in letters else letter
        for letter, default, dimension in zip(letters, by_position, dimensions, strict=True)
    ).replace("S", "C")


@dataclass(frozen=True)
class LayerRegion:
    """A `box` of a `layer`, with one of the `letters` TCZYXQ for each axis."""

    layer: Image
    letters: str
    box: tuple[slice, ...]

    @classmethod
    def from_layer(cls, layer: Image | None, letters: str) -> "LayerRegion":
        if layer is None:
            raise ValueError("No image layer is selected.")
        letters = letters.upper() or infer_axis_letters(layer)
        is_unique = all(letters.count(letter) <= 1 for letter in "TZYX")
        is_valid = is_unique and bool(set(letters) & set("ZYX")) and set(letters) <= set("TCZYXQ")
        if len(letters) != layer.ndim or not is_valid:
            raise ValueError(
                f"Axes must have a letter for each of the layer's {layer.ndim} axes, got "
                f"{letters!r}. Use Z, Y and X for space, T for time, C or Q for independent images."
            )
        return cls(layer, letters, tuple(slice(0, n) for n in layer.level_shapes[0][: layer.ndim]))

    def crop_to_view(self, dims: Any) -> "LayerRegion":
        """Return the region that a viewer with `dims` displays, and the adjacent planes."""
        layer, box = self.layer, []
        point = np.round(layer.world_to_data(dims.point))
        corners = layer.corner_pixels * layer.downsample_factors[layer.data_level]
        for axis, (extent, letter) in enumerate(zip(self.box, self.letters, strict=True)):
            if axis + dims.ndim - layer.ndim in dims.displayed:
                low, high = corners[:, axis] if np.ptp(corners[:, axis]) else (0, extent.stop)
                centre, radius = (low + high) // 2, min(high - low + 2, MAX_PREVIEW_SIDE) // 2
            else:
                centre, radius = point[axis], PREVIEW_HALO * (letter in "TZYX")
            centre = np.clip(centre, 0, extent.stop - 1)
            start, stop = max(centre - radius, 0), min(centre + radius + 1, extent.stop)
            box.append(slice(int(start), int(stop)))
        return LayerRegion(layer, self.letters, tuple(box))

    def read_values(self) -> np.ndarray:
        data = self.layer.data[0] if self.layer.multiscale else self.layer.data
        return np.asarray(data[self.box])

    def get_spatial_axes(self, rank: int = 3) -> list[int]:
        """Return the indices of the last `rank` of the axes Z, Y and X."""
        return [self.letters.index(letter) for letter in "ZYX" if letter in self.letters][-rank:]

    def get_axis_arguments(self, rank: int = 3) -> dict[str, Any]:
        axes = self.get_spatial_axes(rank)
        steps = np.array(self._get_steps(axes)[0])
        return {
            "axes": axes,
            "spacing": None if np.isnan(steps).any() else (steps / steps.min()).tolist(),
            "time_axis": self.letters.index("T") if "T" in self.letters else None,
            "channel_axis": -1 if self.layer.rgb else None,
        }

    def get_spacing_um(self) -> list[float]:
        """Return the step of each spatial axis. A scale without a unit is assumed to be in µm."""
        axes = self.get_spatial_axes()
        if "Z" in self.letters and len(axes) < 3:
            raise ValueError(f"The PSF requires the axes YX or ZYX, got {self.letters}.")
        steps, is_metric = self._get_steps(axes)
        if np.isnan(steps).any():
            units = [str(self.layer.units[axis]) for axis in axes]
            raise ValueError(
                f"The PSF requires a length unit for each spatial axis, got {units}. "
                "Set the layer's units."
            )
        if not is_metric and set(steps) == {1}:
            raise ValueError("The PSF requires the voxel size. Set the layer's scale, in µm.")
        return steps

    def read_psf(self, layer: Image) -> np.ndarray:
        """Return the values of a PSF `layer`, in the order of `get_spatial_axes`."""
        axes = self.get_spatial_axes(layer.ndim)
        if layer is self.layer or layer.ndim > len(axes):
            raise ValueError("Choose a PSF layer other than the image, with only spatial axes.")
        letters = "".join(self.letters[axis] for axis in sorted(axes))
        if any(identify_dimension(dimension)[0] for dimension in describe_dimensions(layer)):
            image_letters, letters = letters, infer_axis_letters(layer)
            if sorted(letters) != sorted(image_letters):
                raise ValueError(f"The PSF's axes are {letters}; expected {image_letters}.")
        psf = LayerRegion.from_layer(layer, letters)
        psf_axes = psf.get_spatial_axes()
        steps = self._get_steps(axes)[0]
        psf_steps, is_psf_metric = psf._get_steps(psf_axes)
        if not is_psf_metric:  # A scale without a unit is in the units of the image.
            steps = np.abs(self.layer.scale[axes]).tolist()
        is_different = np.abs(np.divide(psf_steps, steps) - 1) > PSF_STEP_TOLERANCE
        if (is_psf_metric or (layer.scale != 1).any()) and is_different.any():
            unit = " µm" * is_psf_metric
            raise ValueError(
                f"The PSF's scale is {np.array(psf_steps)}{unit}. "
                f"Resample it to {np.array(steps)}{unit}."
            )
        return psf.read_values().transpose(psf_axes)

    def make_result_layer(self, result: np.ndarray, name: str) -> Image:
        layer = self.layer
        transform = Affine(layer.scale, layer.translate, rotate=layer.rotate, shear=layer.shear)
        if layer.rgb and layer.dtype.kind == "u":  # napari displays float RGB only from 0 to 1.
            result = result.round().clip(0, np.iinfo(layer.dtype).max).astype(layer.dtype)
        return Image(
            result,
            name=name,
            translate=transform([span.start for span in self.box]),
            **{attribute: getattr(layer, attribute) for attribute in COPIED_ATTRIBUTES},
        )

    def _get_steps(self, axes: list[int]) -> tuple[list[float], bool]:
        """Return the steps of spatial `axes`, with NaN if unknown, and whether they are in µm."""
        fields = convert_steps(self.letters, describe_dimensions(self.layer))
        factor = 1e6 if fields["metric"] else 1
        steps = [factor * fields["voxel"].get(self.letters[axis], np.nan) for axis in axes]
        return steps, fields["metric"]
