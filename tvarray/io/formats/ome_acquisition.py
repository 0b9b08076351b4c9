"""The OME elements for `Picture.optics` and `Picture.acquisition`."""

import math
from typing import Any

import numpy as np
from ome_types import model

from tvarray.io import history
from tvarray.io.acquisition import Acquisition
from tvarray.io.optics_metadata import REFRACTIVE_INDICES
from tvarray.io.picture import Picture

#: A channel's map annotation for the `psf` arguments that OME has no attribute for: a pinhole in
#: Airy units, and an aperture or a refractive index that differs between channels.
OPTICS_NAMESPACE = f"{history.KEY}/optics"
ANNOTATED_OPTICS = ("pinhole", "na", "index")
#: The largest difference between a refractive index and that of the medium it is taken for.
INDEX_TOLERANCE = 0.02
Mode = model.Channel_AcquisitionMode
MODE_BY_KIND = {
    "widefield": Mode.WIDE_FIELD,
    "confocal": Mode.LASER_SCANNING_CONFOCAL_MICROSCOPY,
    "spinning-disk": Mode.SPINNING_DISK_CONFOCAL,
    "slit-scanning": Mode.SLIT_SCAN_CONFOCAL,
    "two-photon": Mode.MULTI_PHOTON_MICROSCOPY,
    "light-sheet": Mode.SPIM,
    "bright-field": Mode.BRIGHT_FIELD,
    "near-field": Mode.NEAR_FIELD_SCANNING_OPTICAL_MICROSCOPY,
    "localisation": Mode.STORM,
    "SHG": Mode.SECOND_HARMONIC_GENERATION_IMAGING,
    "SIM": Mode.STRUCTURED_ILLUMINATION,
    "STED": Mode.STED,
    "TIRF": Mode.TIRF,
}
Contrast = model.Channel_ContrastMethod
CONTRAST_BY_KIND = {
    "phase contrast": Contrast.PHASE,
    "DIC": Contrast.DIC,
    "dark-field": Contrast.DARKFIELD,
}


def add_acquisition(document: model.OME, image_file: Picture) -> None:
    """Add the optics, colours and time stamps of `image_file` to the only image of `document`."""
    (image,) = document.images
    acquisition, channels = image_file.acquisition or Acquisition(), image.pixels.channels
    optics = _broadcast_to_channels(image_file.optics, len(channels), {})
    shared = {
        name: value
        for name, value in optics[0].items()
        if name in ("na", "index") and all(other.get(name) == value for other in optics)
    }
    if shared:
        _add_objective(document, shared.get("na"), shared.get("index"))
    colours = _broadcast_to_channels(acquisition.colours, len(channels), None)
    for channel, arguments, colour in zip(channels, optics, colours, strict=True):
        _set_channel_optics(channel, arguments)
        if colour:
            channel.color = model.Color(colour)
        if names := [n for n in ANNOTATED_OPTICS if n in arguments and n not in shared]:
            _annotate_channel(document, channel, {name: str(arguments[name]) for name in names})
    if acquisition.start:
        image.acquisition_date = acquisition.start
    _add_planes(image.pixels, image_file, acquisition)


def parse_annotated_optics(document: model.OME, channel: model.Channel) -> dict[str, str]:
    """Return the `ANNOTATED_OPTICS` of `channel`."""
    linked_ids = {link.id for link in channel.annotation_refs}
    annotations: Any = document.structured_annotations
    return {
        entry.k: entry.value
        for annotation in (annotations.map_annotations if annotations else ())
        if annotation.namespace == OPTICS_NAMESPACE and annotation.id in linked_ids
        for entry in annotation.value.ms
    }


def _broadcast_to_channels(values: tuple[Any, ...], count: int, default: Any) -> tuple[Any, ...]:
    if len(values) == count:
        return values
    return (values[0] if len(values) == 1 else default,) * count


def _add_objective(document: model.OME, na: float | None, index: float | None) -> None:
    objective = model.Objective(id="Objective:0", lens_na=na)
    for medium, medium_index in REFRACTIVE_INDICES.items():
        if index and abs(index - medium_index) < INDEX_TOLERANCE:
            objective.immersion = model.Objective_Immersion(medium.capitalize())
            break
    document.instruments.append(model.Instrument(id="Instrument:0", objectives=[objective]))
    (image,) = document.images
    image.instrument_ref = model.InstrumentRef(id="Instrument:0")
    image.objective_settings = model.ObjectiveSettings(id=objective.id, refractive_index=index)


def _set_channel_optics(channel: model.Channel, arguments: dict[str, Any]) -> None:
    for name, key in (("emission", "wavelength"), ("excitation", "excitation")):
        if key in arguments:
            setattr(channel, f"{name}_wavelength", round(1e3 * arguments[key], 9))
            setattr(channel, f"{name}_wavelength_unit", model.UnitsLength.NANOMETER)
    if kind := arguments.get("kind"):
        channel.acquisition_mode = MODE_BY_KIND.get(kind)
        channel.contrast_method = CONTRAST_BY_KIND.get(kind)


def _annotate_channel(document: model.OME, channel: model.Channel, values: Any) -> None:
    name = f"Annotation:Optics:{channel.id}"
    annotations = document.structured_annotations or model.StructuredAnnotations()
    annotations.append(model.MapAnnotation(id=name, namespace=OPTICS_NAMESPACE, value=values))
    document.structured_annotations = annotations
    channel.annotation_refs.append(model.AnnotationRef(id=name))


def _add_planes(pixels: model.Pixels, image_file: Picture, acquisition: Acquisition) -> None:
    sizes = [
        (a, n) for a, n in zip(image_file.axes, image_file.shape, strict=True) if a not in "YXS"
    ]
    seconds = acquisition.broadcast_seconds(
        "".join(a for a, _ in sizes), tuple(n for _, n in sizes)
    )
    if seconds is None:
        return
    # OME folds any other axis into Z, C or T, so the indices follow from the order of the pages.
    order = pixels.dimension_order.value[:1:-1].lower()
    counts = {"z": pixels.size_z, "c": len(pixels.channels), "t": pixels.size_t}
    plane_indices = np.ndindex(*(counts[axis] for axis in order))
    for indices, time in zip(plane_indices, seconds.ravel().tolist(), strict=True):
        if math.isfinite(time):
            position: Any = {f"the_{a}": index for a, index in zip(order, indices, strict=True)}
            pixels.planes.append(model.Plane(delta_t=time, **position))
