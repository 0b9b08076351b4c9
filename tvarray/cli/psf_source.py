"""The PSF for an image: read from a file, measured from beads, or computed from the optics."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import numpy as np

import tvarray as tva
from tvarray.api.psf import ARGUMENTS_BY_KIND, SCAN_DIRECTIONS, build_microscope, compute_psf
from tvarray.cli import options
from tvarray.cli.provenance import summarise_value
from tvarray.inputs import require_finite
from tvarray.io.axes import METRES_PER_UNIT
from tvarray.io.dispatch import read_image
from tvarray.io.input_protection import ProtectedInputs
from tvarray.io.picture import Picture
from tvarray.optics.kernels import clean_psf, resample_psf, stack_kernels

if TYPE_CHECKING:
    from tvarray.optics.microscope import Microscope

#: A PSF is resampled if its voxel size differs from the image's by more than this tolerance, and
#: rejected as miscalibrated beyond this ratio.
VOXEL_SIZE_TOLERANCE, MAX_VOXEL_SIZE_RATIO = 0.01, 30
OPTICS = (
    *("na", "wavelength", "index", "kind", "excitation", "pinhole", "pinhole_spacing"),
    *("sheet_thickness", "sample_index", "depth", "scan_direction"),
)

psf_options = options.combine_options(
    click.option(
        "--psf",
        type=options.PATH,
        multiple=True,
        help="An image file of the point spread function. Repeat for each channel.",
    ),
    click.option(
        "--beads", type=options.PATH, multiple=True, help="A bead image. Repeat for each channel."
    ),
    click.option("--na", type=float, help="Numerical aperture of the objective."),
    click.option(
        "--wavelength",
        type=options.make_float_parser(","),
        metavar="UM",
        help="Emission wavelength in µm, or one for each channel, as in 0.46,0.52.",
    ),
    click.option("--index", type=float, help="Refractive index of the immersion medium."),
    click.option(
        "--kind",
        type=click.Choice(list(ARGUMENTS_BY_KIND)),
        help="The type of microscope. [default: from the file, or widefield]",
    ),
    click.option(
        "--excitation",
        type=options.make_float_parser(","),
        metavar="UM",
        help="Laser wavelength in µm, or one for each channel.",
    ),
    click.option("--pinhole", type=float, help="Pinhole diameter in Airy units. [default: 1]"),
    click.option(
        "--pinhole-spacing",
        type=float,
        help="Distance between a spinning disk's pinholes, in pinhole diameters. [default: 5]",
    ),
    click.option(
        "--sheet-thickness",
        type=float,
        metavar="UM",
        help="Full width at half maximum of a light sheet, in µm.",
    ),
    click.option("--sample-index", type=float, help="Refractive index of the sample."),
    click.option("--depth", type=float, metavar="UM", help="Imaging depth in the sample, in µm."),
    click.option(
        "--scan-direction",
        type=click.Choice(SCAN_DIRECTIONS),
        help="Direction of the focus from the first plane to the last. [default: into-sample]",
    ),
    click.option(
        "--save-psf",
        type=options.PATH,
        metavar="FILE",
        help="Write the PSF that is used, as float32.",
    ),
)


class ImagePsf(NamedTuple):
    """A PSF whose `values` have one axis for each of the image's, and blur along `axes`."""

    values: np.ndarray
    axes: str
    description: str
    #: The shape and the resolved parameters, for the provenance record.
    record: dict[str, Any]
    #: The contents of --save-psf, which --psf can read.
    picture: Picture


class _Kernels(NamedTuple):
    """The `values` and the `parameters` of each channel, and a `suffix` for the description."""

    values: list[np.ndarray]
    axes: str
    suffix: str
    parameters: list[dict[str, Any]]


class PsfSource:
    """The values of `psf_options`. `has_spacing` is whether --spacing, in µm, was given."""

    def __init__(
        self, psf: Sequence[Path], beads: Sequence[Path], optics: dict[str, Any], has_spacing: bool
    ) -> None:
        if bool(psf) + bool(beads) + bool(optics) > 1:
            raise click.UsageError("Pass only one of --psf, --beads and the optics, such as --na.")
        self.optics, self.has_spacing, self.has_beads = optics, has_spacing, bool(beads)
        #: The file and the PSF of each channel.
        self.measured_psfs: list[tuple[Path, Picture]] = []
        #: The files that were read.
        self.inputs = ProtectedInputs()
        for path in psf or beads:
            self.inputs.add_image(image := read_image(path), is_replaceable=False)
            for channel in _split_channels(image):
                if beads:
                    values = tva.psf_from_beads(channel.values, spacing=channel.spacing)
                else:
                    require_finite(channel.values, str(path))
                    values = clean_psf(channel.values.astype(float))
                self.measured_psfs.append((path, replace(channel, values=values)))

    def build_psf(self, image: Picture) -> ImagePsf:
        channel_axis = next((axis for axis in "CS" if axis in image.axes), None)
        channel_count = image.data.shape[image.axes.index(channel_axis)] if channel_axis else 1
        get_kernels = self._resample_kernels if self.measured_psfs else self._compute_kernels
        kernels, axes, suffix, parameters = get_kernels(image)
        if len(kernels) not in (1, channel_count):
            raise ValueError(
                f"Got PSFs for {len(kernels)} channels, but the image has {channel_count}. "
                "Pass one PSF, or one for each channel."
            )
        voxel_um = {a: h for a, h in _get_voxel_um(image, self.has_spacing).items() if a in axes}
        voxel = {axis: 1e-6 * step for axis, step in voxel_um.items()}
        stacked = stack_kernels(kernels)
        stack = Picture(stacked, (channel_axis or "C") + axes).reorder_axes(image.axes + "*")
        lengths = dict(zip(stack.axes, stack.shape, strict=True))
        values = stack.values.reshape([lengths.get(axis, 1) for axis in image.axes])
        shape = [lengths[axis] for axis in axes]
        spacing = tuple(voxel_um.get(axis) for axis in axes)
        record = {
            "axes": axes,
            "shape": shape,
            "spacing": summarise_value(spacing),
            "channels": parameters,
        }
        saved = stacked.astype(np.float32, copy=False)
        picture = Picture(saved, "C" + axes) if len(saved) > 1 else Picture(saved[0], axes)
        description = f"PSF {axes} {'×'.join(map(str, shape))}{suffix}"
        return ImagePsf(
            values, axes, description, record, replace(picture, voxel=voxel, metric=bool(voxel))
        )

    def _resample_kernels(self, image: Picture) -> _Kernels:
        """Return the measured PSFs, on the grid of `image`."""
        kernels, notes = [], {" from beads"} if self.has_beads else set()
        psfs = [_align_axes(psf, image.spatial_axes, path) for path, psf in self.measured_psfs]
        if len({psf.axes for psf in psfs}) > 1:
            raise ValueError(f"All PSFs must have the same axes, got {[p.axes for p in psfs]}.")
        image_um = _get_voxel_um(image, self.has_spacing)
        for (path, _), psf in zip(self.measured_psfs, psfs, strict=True):
            psf_um = _get_voxel_um(psf, has_spacing=False)
            calibrated_axes = psf_um.keys() & image_um.keys()
            ratios = [image_um[a] / psf_um[a] if a in calibrated_axes else 1 for a in psf.axes]
            log_ratio = np.abs(np.log(ratios)).max()
            if log_ratio > math.log(MAX_VOXEL_SIZE_RATIO):
                raise ValueError(
                    f"{path} has voxels of {psf_um} µm, but the image has {image_um}. Correct the "
                    "calibration, or save the PSF as a .npy to use it without resampling."
                )
            values = psf.values
            if log_ratio > VOXEL_SIZE_TOLERANCE:
                values = resample_psf(values, ratios)
                notes.add(", resampled")
            kernels.append(values)
        parameters = [
            {"beads" if self.has_beads else "file": p.name} for p, _ in self.measured_psfs
        ]
        return _Kernels(kernels, psfs[0].axes, "".join(sorted(notes)), parameters)

    def _compute_kernels(self, image: Picture) -> _Kernels:
        """Return the PSFs for the file's optics, with the options as overrides."""
        axes = "".join(axis for axis in "ZYX" if axis in image.spatial_axes)
        if not axes.endswith("YX"):
            raise ValueError(f"A computed PSF requires the axes YX or ZYX, got {axes}. Pass --psf.")
        lengths = [np.size(value) for value in self.optics.values()]
        channel_count = max(len(image.optics), *lengths, 1)
        microscopes = [
            build_microscope(**self._merge_optics(image, channel, channel_count))
            for channel in range(channel_count)
        ]
        voxel_um = _get_voxel_um(image, self.has_spacing)
        if set(axes) - set(voxel_um):
            raise ValueError("The file has no voxel size. Pass --spacing, in µm.")
        spacing = tuple(voxel_um[axis] for axis in axes)
        image_shape = tuple(image.shape[image.axes.index(axis)] for axis in axes)
        kernels = [_compute_psf(microscope, spacing, image_shape) for microscope in microscopes]
        parameters = [
            {k: summarise_value(v) for k, v in m.get_arguments().items()} for m in microscopes
        ]
        return _Kernels(kernels, axes, f" ({_describe_optics(microscopes)})", parameters)

    def _merge_optics(self, image: Picture, channel: int, channel_count: int) -> dict[str, Any]:
        """Return the arguments of `psf` for a channel. Raise if they do not define a PSF."""
        overrides = {
            name: _select_channel(v, channel, channel_count) for name, v in self.optics.items()
        }
        optics = _select_channel(image.optics or {}, channel, channel_count) | overrides
        if (kind := optics.get("kind", "widefield")) not in ARGUMENTS_BY_KIND:
            subject = f"Channel {channel}" if len(image.optics) > 1 else "The image"
            raise ValueError(
                f"{subject} is from a {kind} microscope, whose PSF cannot be computed. Pass "
                "--psf or --beads; or --kind, if the file's acquisition mode is wrong."
            )
        required = ["na", "wavelength", "index"]
        if kind == "two-photon" and "wavelength" not in optics:
            required[1] = "excitation"
        if missing := [f"--{name}" for name in required if name not in optics]:
            raise ValueError(
                f"The file's optical metadata is incomplete. Pass {', '.join(missing)}; or "
                "pass --psf or --beads."
            )
        return dict(optics)


#: The PSFs are needed for the memory estimate, for the run, and for the next file of a batch.
_compute_psf = lru_cache(maxsize=4)(compute_psf)


def _describe_optics(microscopes: "Sequence[Microscope]") -> str:
    """Return each kind and aperture, with the range of its wavelengths."""
    groups: dict[str, set[float]] = {}
    for microscope in microscopes:
        name = f"{microscope.kind}, NA {microscope.na:g}"
        groups.setdefault(name, set()).add(round(microscope.objective.wavelength, 3))
    return " and ".join(
        f"{name}, {min(lengths):g}" + f" to {max(lengths):g}" * (len(lengths) > 1) + " µm"
        for name, lengths in groups.items()
    )


def _select_channel(values: Any, channel: int, channel_count: int) -> Any:
    if not isinstance(values, tuple):
        return values
    if len(values) not in (1, channel_count):
        raise ValueError(f"Expected optics for 1 or {channel_count} channels, got {len(values)}.")
    return values[channel % len(values)]


def _get_voxel_um(image: Picture, has_spacing: bool) -> dict[str, float]:
    """Return the known steps in µm, ignoring writers' defaults: 1 µm, 1 mm or an integer DPI."""
    if has_spacing:
        return image.voxel
    steps = {axis: 1e6 * step for axis, step in image.voxel.items() if step > 0 and image.metric}
    dpis = [1e6 * METRES_PER_UNIT["inch"] / step for step in steps.values()]
    is_print_resolution = all(dpi < 1300 and abs(dpi - round(dpi)) < 0.02 for dpi in dpis)
    is_unit_step = any(np.allclose(list(steps.values()), default) for default in (1, 1e3))
    return {} if is_print_resolution or is_unit_step else steps


def _split_channels(image: Picture) -> list[Picture]:
    """Return one grey image for each channel, or a single one if all channels are equal."""
    values, axes = image.data_with_nan, "ZYX" if image.axes == "???" else image.axes
    letter = next((axis for axis in "CS" if axis in axes), "C")
    channels = np.moveaxis(values, axes.index(letter), 0) if letter in axes else values[None]
    channels = channels[:1] if (channels == channels[0]).all() else channels
    calibration: dict[str, Any] = {"voxel": image.voxel, "metric": image.metric}
    return [Picture(channel, axes.replace(letter, ""), **calibration) for channel in channels]


def _align_axes(psf: Picture, spatial_axes: str, path: Path) -> Picture:
    """Reorder `psf` to `spatial_axes`, after removing any other axes of length 1."""
    extra = [i for i, axis in enumerate(psf.axes) if psf.shape[i] == 1 and axis not in spatial_axes]
    axes = "".join(axis for index, axis in enumerate(psf.axes) if index not in extra)
    if not axes or not set(axes) <= set(spatial_axes):
        raise ValueError(
            f"The PSF's axes must be among {spatial_axes}, but {path} is {psf}. "
            "Save it with those axes, or as a .npy."
        )
    values = psf.values.squeeze(tuple(extra))
    return replace(psf, values=values, axes=axes).reorder_axes(spatial_axes)
