"""Axis letters, and the names that file formats use for units."""

from collections.abc import Iterable

from tvarray.inputs.layout import find_colour_axis

#: Time, fluorescence channel, the spatial axes, and the samples of a colour pixel. Any other
#: tifffile letter, such as Q (unknown), denotes a batch axis.
AXIS_LETTERS, SPATIAL_LETTERS = "TCZYXS", "ZYX"


def invert_aliases(table: dict) -> dict:
    """Return a mapping to each key of `table` from each of its space-separated names."""
    return {name: value for value, names in table.items() for name in names.split()}


#: The unit names of OME, ImageJ, OME-Zarr, NIfTI and NRRD.
METRES_PER_UNIT: dict[str, float] = invert_aliases(
    {
        1e3: "km kilometer",
        1.0: "m meter",
        0.3048: "ft foot feet",
        0.1: "dm decimeter",
        0.0254: "in inch",
        1e-2: "cm centimeter",
        1e-3: "mm millimeter",
        1e-6: r"µm μm um \u00B5m micron microns micrometer",
        1e-9: "nm nanometer",
        1e-10: r"Å \u00C5 angstrom",
        1e-12: "pm picometer",
    }
)
SECONDS_PER_UNIT: dict[str, float] = invert_aliases(
    {
        86400.0: "d day",
        3600.0: "h hr hour",
        60.0: "min minute",
        1.0: "s sec second",
        1e-3: "ms msec millisecond",
        1e-6: "µs μs us usec microsecond",
        1e-9: "ns nanosecond",
        1e-12: "ps picosecond",
        1e-15: "fs femtosecond",
    }
)


def infer_axes_from_shape(shape: tuple[int, ...]) -> str:
    """Return the letters for unnamed axes: spatial ones, or "?" if `shape` is ambiguous."""
    is_ambiguous = find_colour_axis(shape) is not None or len(shape) > 3
    return "?" * len(shape) if is_ambiguous else "ZYX"[3 - len(shape) :]


def resolve_duplicate_axes(letters: Iterable[str]) -> str:
    """Keep the last occurrence of each letter, and replace earlier ones with the batch letter Q."""
    axes = "".join(letters)
    return "".join("Q" if c in axes[index + 1 :] else c for index, c in enumerate(axes))


def convert_resolution_to_voxel(resolution: Iterable[float], unit: float) -> dict[str, float]:
    """Return the X and Y steps for a `resolution` in pixels per `unit`. Omit those that are 0."""
    return {axis: unit / float(n) for axis, n in zip("XY", resolution, strict=True) if n > 0}
