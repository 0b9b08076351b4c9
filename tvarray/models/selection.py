"""Selection of the default model from the pretrained ones.

A grey 2-D image uses filters-large, or filters-instrument if its noise is coloured or photon noise.
For stacks and colour, the best model depends on the correlation between planes or channels, so
the candidates are blended with weights fitted on a sample.
"""

import math
from typing import Any

import numpy as np

from tvarray.arrays.axis_order import MIN_PLANE_SIDE, sort_axes_for_plane
from tvarray.inputs import Layout, ValidatedInput
from tvarray.inputs.layout import has_short_rows
from tvarray.models.denoiser import Denoiser
from tvarray.models.low_rank.series import SeriesLayout
from tvarray.models.pretrained.loading import as_model, load_model
from tvarray.models.wrappers.blend import Blend
from tvarray.models.wrappers.on_axes import OnAxes
from tvarray.models.wrappers.switch import Switch
from tvarray.noise.model import PackedNoise

#: With fewer frames or channels, a factorisation saves too few degrees of freedom.
MIN_SERIES_LENGTH = 16


def resolve_model(model: Any, validated: ValidatedInput) -> tuple[Denoiser, ValidatedInput]:
    """Return `model` or the default, and the input with its axes in the fastest order."""
    layout = validated.layout
    denoiser = build_default_model(layout) if model is None else as_model(model)
    denoiser.check_layout(layout.packed_shape[1], layout.relative_spacing)
    return denoiser, validated.with_long_rows() if denoiser.is_symmetric else validated


def build_default_model(layout: Layout) -> Blend:
    _, channel_count, *grid = layout.packed_shape
    spacing = layout.relative_spacing
    spatial_axes = [a for a in sort_axes_for_plane(grid, spacing) if math.isfinite(spacing[a])]
    plane = tuple(sorted(spatial_axes[-2:]))
    tv_models: list[Denoiser] = [load_model("local-tv"), load_model("tv")]
    if len(plane) == 1 or min(grid[axis] for axis in plane) < MIN_PLANE_SIDE:
        return Blend(tv_models, drafts=tv_models)
    if has_short_rows(grid[plane[1]], grid[plane[0]]):
        plane = plane[::-1]

    def load_network(name: str, *depth_axis: int) -> OnAxes:
        return OnAxes(load_model(f"filters-{name}"), (*depth_axis, *plane))

    depth_axes = spatial_axes[-3:-2] + ([0] if layout.time_axes else [])
    joint: list[Denoiser] = [load_network("stack", axis) for axis in depth_axes]
    if channel_count == 3:
        joint.append(Switch(load_network("colour"), load_network("camera"), _has_camera_noise))
    grey = Switch(load_network("large"), load_network("instrument"), _has_instrument_noise)
    # TV remains the best model for a piecewise constant volume.
    volume_models = tv_models if len(spatial_axes) > 2 else []
    return Blend(
        [*joint, grey, *volume_models],
        # filters-small has stride 1, which is best in the early iterations of inverse problems.
        drafts=[*joint, load_network("small"), *volume_models],
        depth_axis=depth_axes[0] if depth_axes else None,
    )


def suits_low_rank(layout: Layout) -> bool:
    """Return whether there are enough frames or channels, and planes that hold a patch."""
    shape, spacing = layout.packed_shape, layout.relative_spacing
    if sum(map(math.isfinite, spacing)) < 2:
        return False
    series = SeriesLayout.from_shape(shape, spacing)
    plane_side = min(shape[axis] for axis in series.order[-3:-1])
    return series.length >= MIN_SERIES_LENGTH and plane_side >= MIN_PLANE_SIDE


def _has_camera_noise(noise: PackedNoise) -> np.ndarray:
    return noise.has_cross_channel_noise


def _has_instrument_noise(noise: PackedNoise) -> np.ndarray:
    return ~(noise.is_scaled_white if noise.rank == 2 else noise.is_uniform_white)
