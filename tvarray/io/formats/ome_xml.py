"""The OME-XML of a TIFF file, parsed and serialised with ome-types."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import ome_types
import tifffile
from ome_types import model
from xsdata.formats.dataclass.parsers.config import ParserConfig

from tvarray.io import history
from tvarray.io.axes import METRES_PER_UNIT
from tvarray.io.axis_resolver import convert_named_steps
from tvarray.io.formats.ome_acquisition import add_acquisition, parse_annotated_optics
from tvarray.io.optics_metadata import build_optics
from tvarray.io.picture import Picture

#: OME's unit for relative lengths.
NO_UNIT = model.UnitsLength.REFERENCEFRAME
#: Elements that group several images, and are dropped when only one image is written.
CONTAINER_FIELDS = {
    "plates": "the plate",
    "screens": "the screen",
    "projects": "the project",
    "datasets": "the OME dataset",
    "folders": "the OME folders",
}


class OmeSource(NamedTuple):
    """One `image` of a `document`, and whether its axes match the `Picture` read from the file."""

    document: model.OME
    image: model.Image
    has_same_layout: bool


def parse_document(xml: str) -> tuple[model.OME, tuple[str, ...]]:
    """Parse any schema version. Return the document and descriptions of the dropped metadata."""
    lenient: Any = {"config": ParserConfig(fail_on_unknown_properties=False)}
    try:
        return ome_types.from_xml(xml.encode(), parser_kwargs=lenient), ()
    except Exception:  # Instruments often violate the schema, but rarely in the geometry.
        document = ome_types.from_xml(
            xml.encode(), parser_kwargs=lenient, transformations=[_extract_geometry]
        )
        return document, ("the rest of the OME-XML, which is invalid",)


def list_image_files(document: model.OME, image: model.Image, path: Path) -> list[Path]:
    """Return the files that contain the planes of `image`. `path` contains the `document`."""
    links = [block.uuid for block in image.pixels.tiff_data_blocks]
    names = [
        link.file_name if link and link.file_name and link.value != document.uuid else path.name
        for link in links
    ]
    return [path.with_name(Path(name).name) for name in dict.fromkeys(names)]


def parse_image_fields(source: OmeSource, axes: str) -> dict[str, Any]:
    """Return the `Picture` fields that `source` defines for an image with these `axes`."""
    pixels = source.image.pixels
    attributes = {"T": "time_increment"} | {a: f"physical_size_{a.lower()}" for a in "ZYX"}
    steps = {
        axis: (getattr(pixels, name), getattr(pixels, f"{name}_unit").value)
        for axis, name in attributes.items()
    }
    names = tuple(channel.name or "" for channel in pixels.channels)
    records = [history.decode_record(a.value) for a in _find_history_annotations(source)]
    return convert_named_steps(axes, steps) | {
        "channels": names if any(names) and "C" in axes else (),
        "optics": _parse_optics(source),
        "history": records[-1] if records else None,
    }


def _parse_optics(source: OmeSource) -> tuple[dict[str, Any], ...]:
    settings = source.image.objective_settings
    objectives = [o for instrument in source.document.instruments for o in instrument.objectives]
    matches = [o for o in objectives if settings is None or o.id == settings.id]
    objective = matches[0] if len(matches) == 1 else None

    def get_wavelength_nm(channel: model.Channel, name: str) -> float:
        length, unit = (getattr(channel, f"{name}_wavelength{suffix}") for suffix in ("", "_unit"))
        return float(1e9 * (length or 0) * METRES_PER_UNIT.get(unit.value, 0))

    def parse_channel(channel: model.Channel) -> dict[str, Any]:
        annotated = parse_annotated_optics(source.document, channel)
        modes = (channel.acquisition_mode, channel.contrast_method, channel.illumination_type)
        return build_optics(
            annotated.get("na", objective and objective.lens_na),
            annotated.get("index", settings and settings.refractive_index),
            objective.immersion.value if objective and objective.immersion else None,
            " ".join(mode.value for mode in modes if mode),
            (get_wavelength_nm(channel, "emission"), get_wavelength_nm(channel, "excitation")),
            annotated.get("pinhole"),
        )

    return tuple(map(parse_channel, source.image.pixels.channels or [model.Channel()]))


def list_dropped_metadata(source: OmeSource) -> list[str]:
    """Describe the metadata that `build_xml` omits."""
    is_single_image = len(source.document.images) == 1
    names = [name for key, name in CONTAINER_FIELDS.items() if getattr(source.document, key)]
    names = [] if is_single_image else names
    return names + ["the times and positions of the planes"] * (not source.has_same_layout)


def build_xml(
    image_file: Picture, source: OmeSource | None, description: str | None = None
) -> bytes:
    """Return the XML for a file that contains only `image_file`, with the metadata of `source`."""
    if source and source.has_same_layout:
        document, image = source.document, source.image
    else:
        document, image = _rebuild_layout(image_file, source)
    if description:  # XML cannot contain control characters.
        text = re.sub(r"[\x00-\x08\x0b-\x1f]", "", description)
        image = image.model_copy(update={"description": text})
    lengths = zip(image_file.axes, image_file.shape, strict=True)
    plane_count = math.prod(length for axis, length in lengths if axis not in "YXS")
    pixel_type = model.PixelType(get_pixel_type(image_file))
    pixels = image.pixels.model_copy(
        update={
            "type": pixel_type,
            "big_endian": False,
            "significant_bits": _verify_significant_bits(image_file, image.pixels.significant_bits),
            "tiff_data_blocks": [model.TiffData(ifd=0, plane_count=plane_count)],
            "metadata_only": None,
            "bin_data_blocks": [],
        }
    )
    stale_ids = {a.id for a in _find_history_annotations(OmeSource(document, image, True))}
    links = [link for link in image.annotation_refs if link.id not in stale_ids]
    annotations = [a for a in document.structured_annotations or () if a.id not in stale_ids]
    if image_file.history:
        text, name = history.encode_record(image_file.history), _generate_annotation_id(annotations)
        annotations.append(model.CommentAnnotation(id=name, namespace=history.KEY, value=text))
        links.append(model.AnnotationRef(id=name))
    changes: dict[str, Any] = {
        "uuid": None,
        "images": [image.model_copy(update={"pixels": pixels, "annotation_refs": links})],
        "structured_annotations": _build_structured_annotations(annotations),
    }
    if len(document.images) > 1:
        manipulations = [m for e in document.experiments for m in e.microbeam_manipulations]
        roi_ids = {link.id for owner in (image, *manipulations) for link in owner.roi_refs}
        changes["rois"] = [roi for roi in document.rois if roi.id in roi_ids]
        changes |= {key: [] for key in CONTAINER_FIELDS}
    xml = ome_types.to_xml(document.model_copy(update=changes))
    return b'<?xml version="1.0" encoding="UTF-8"?>\n' + xml.strip().encode()


def get_pixel_type(image_file: Picture) -> str:
    names = {"float32": "float", "float64": "double", "complex64": "complex", "bool": "bit"}
    name: str = image_file.values.dtype.name
    return (names | {"complex128": "double-complex"}).get(name, name)


def _rebuild_layout(image_file: Picture, source: OmeSource | None) -> tuple[model.OME, model.Image]:
    """Build a new Pixels element, and combine it with the acquisition metadata of `source`."""
    document = ome_types.from_xml(build_layout_xml(image_file).encode())
    (image,) = document.images
    for axis, step in image_file.voxel.items():
        if 0 < step < math.inf:
            setattr(image.pixels, f"physical_size_{axis.lower()}", step * 1e6**image_file.metric)
            unit = model.UnitsLength.MICROMETER if image_file.metric else NO_UNIT
            setattr(image.pixels, f"physical_size_{axis.lower()}_unit", unit)
    if image_file.interval:
        image.pixels.time_increment = image_file.interval
    if len(image_file.channels) == len(image.pixels.channels):
        for channel, name in zip(image.pixels.channels, image_file.channels, strict=True):
            channel.name = name
    if source is None:
        add_acquisition(document, image_file)
        return document, image
    if source.image.pixels.size_c == image.pixels.size_c:
        image.pixels.channels = source.image.pixels.channels or image.pixels.channels
    annotations = list(source.document.structured_annotations or ())
    # These describe axes beyond OME's five.
    for annotation in document.structured_annotations or ():
        new_id = _generate_annotation_id(annotations)
        annotations.append(annotation.model_copy(update={"id": new_id}))
    added = annotations[len(source.document.structured_annotations or ()) :]
    # tifffile looks for those axes in the first annotation only.
    links = [*(model.AnnotationRef(id=a.id) for a in added), *source.image.annotation_refs]
    changes = {"pixels": image.pixels, "annotation_refs": links, "stage_label": None}
    structured = _build_structured_annotations(annotations)
    document = source.document.model_copy(update={"structured_annotations": structured})
    return document, source.image.model_copy(update=changes)


def build_layout_xml(image_file: Picture) -> str:
    """Return OME-XML with only the axes and dtype. Raise if OME cannot represent them."""
    lengths = dict(zip(image_file.axes, image_file.shape, strict=True))
    height, width = lengths["Y"], lengths["X"]
    plane_count = math.prod(image_file.shape) // (height * width * image_file.sample_count)
    xml = tifffile.OmeXml(Creator=history.KEY)
    stored_shape = (plane_count, 1, 1, height, width, image_file.sample_count)
    xml.addimage(image_file.values.dtype, image_file.shape, stored_shape, axes=image_file.axes)
    return xml.tostring()


def _verify_significant_bits(image_file: Picture, bits: int | None) -> int | None:
    """Return `bits` if the values are in memory and fit in that bit depth, otherwise None."""
    values = image_file.values
    is_verifiable = bits and values.dtype.kind == "u" and hasattr(values, "max")
    return bits if is_verifiable and int(values.max()).bit_length() <= (bits or 0) else None


def _find_history_annotations(source: OmeSource) -> list[Any]:
    linked = {link.id for link in source.image.annotation_refs}
    annotations = source.document.structured_annotations or ()
    return [a for a in annotations if a.namespace == history.KEY and a.id in linked]


def _build_structured_annotations(annotations: list[Any]) -> model.StructuredAnnotations:
    structured = model.StructuredAnnotations()
    structured.extend(annotations)
    return structured


def _generate_annotation_id(annotations: list[Any]) -> str:
    used_ids = {annotation.id for annotation in annotations}
    names = (f"Annotation:{number}" for number in range(len(used_ids) + 1))
    return next(name for name in names if name not in used_ids)


def _extract_geometry(tree: Any) -> Any:
    """Remove everything except the image sizes and the locations of the planes."""
    kept_tags = {"OME", "Image", "Pixels", "TiffData", "UUID", "BinaryOnly"}
    for parent in list(tree.getroot().iter("{*}*")):
        parent[:] = [child for child in parent if str(child.tag).rpartition("}")[2] in kept_tags]
        for name, value in list(parent.attrib.items()):
            if name.startswith(("PhysicalSize", "Significant")) and not value.strip("0.-"):
                del parent.attrib[name]  # 0 means unknown.
    return tree
