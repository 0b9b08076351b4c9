"""The metadata that can be converted between formats, and the report of what a format drops."""

from dataclasses import replace

from tvarray.io.picture import Picture

#: The fields of `Picture` that can be converted, and their descriptions in `Picture.dropped`.
PORTABLE_FIELDS = {
    "voxel": "the voxel sizes",
    "affine": "the orientation in space",
    "interval": "the time step",
    "channels": "the channel names",
    "profile": "the colour profile",
    "exif": "the EXIF block",
    "inverted": "the min-is-white flag",
    "premultiplied": "the premultiplied-alpha flag",
    "nodata": "the declaration of the fill value",
    "mask": "the mask of missing pixels",
}


def filter_metadata(image: Picture, *supported_fields: str) -> Picture:
    """Remove native metadata, and add to `dropped` all but the `supported_fields`."""
    dropped = [
        description
        for name, description in PORTABLE_FIELDS.items()
        if name not in supported_fields and _has_field(image, name)
    ]
    mask = image.mask if "mask" in supported_fields else None
    filtered = replace(image, native={}, native_names=(), mask=mask)
    return filtered.with_dropped(*dropped, *image.native_names)


def compute_resolution(image: Picture, unit: float) -> list[float]:
    """Return the X and Y pixels per `unit` metres, or [] if either step is unknown."""
    steps = [image.voxel.get(axis, 0.0) for axis in "XY"]
    return [unit / step for step in steps] if all(steps) else []


def _has_field(image: Picture, name: str) -> bool:
    if name == "voxel" and not image.metric:  # Equal unitless steps carry no information.
        return bool(set(image.spacing) - {1})
    value = getattr(image, name)
    return value is not None if name in ("affine", "mask") else bool(value)
