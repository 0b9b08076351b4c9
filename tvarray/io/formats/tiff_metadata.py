"""TIFF metadata: tags, and the ImageJ, OME or tifffile description."""

import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tifffile
from PIL import ExifTags, Image
from tifffile import PHOTOMETRIC, RESUNIT

from tvarray.io import history
from tvarray.io.axes import METRES_PER_UNIT, convert_resolution_to_voxel
from tvarray.io.axis_resolver import convert_named_steps
from tvarray.io.formats import tiff_scanimage
from tvarray.io.formats.raster import EXIF_MARKER
from tvarray.io.picture import Picture
from tvarray.io.validation import format_names

ORIENTATION_TAG = ExifTags.Base.Orientation
METRES_PER_RESUNIT: dict[int, float] = {
    RESUNIT.INCH: METRES_PER_UNIT["inch"],
    RESUNIT.CENTIMETER: METRES_PER_UNIT["cm"],
}
#: Keys that tifffile derives from the array when it writes an ImageJ description.
DERIVED_IMAGEJ_KEYS = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack")
#: ImageJ's calibration function code for slope and intercept, which it uses for signed data.
LINEAR_CALIBRATION = 0
#: The prefix of the history record's line in ImageJ's Info property.
HISTORY_PREFIX = f"{history.KEY} = "


def _get_tag_codes(names: str) -> set[int]:
    return {tifffile.TIFF.TAGS[name] for name in names.split()}


#: Tags that the writer sets, or that describe the source's values.
REGENERATED_TAGS = _get_tag_codes(
    "NewSubfileType SubfileType ImageWidth ImageLength BitsPerSample Compression Thresholding "
    "PhotometricInterpretation FillOrder ImageDescription StripOffsets Orientation SamplesPerPixel "
    "RowsPerStrip StripByteCounts MinSampleValue MaxSampleValue XResolution YResolution "
    "PlanarConfiguration ResolutionUnit PageNumber Software Predictor ColorMap TileWidth "
    "TileLength TileOffsets TileByteCounts SubIFDs ExtraSamples SampleFormat SMinSampleValue "
    "SMaxSampleValue JPEGTables YCbCrCoefficients YCbCrSubSampling YCbCrPositioning "
    "ReferenceBlackWhite InterColorProfile IJMetadata IJMetadataByteCounts GDAL_NODATA"
)
#: Non-ASCII tags that are copied: position, colour, XMP, IPTC, GeoTIFF and SEM. Any other may
#: contain offsets into the source file.
COPIED_TAGS = _get_tag_codes(
    "XPosition YPosition WhitePoint PrimaryChromaticities TransferFunction InkSet XMP IPTCNAA "
    "ModelPixelScaleTag ModelTiepointTag ModelTransformationTag GeoKeyDirectoryTag "
    "GeoDoubleParamsTag RPCCoefficientTag CZ_SEM FEI_SFEG FEI_HELIOS FEI_TITAN"
)
#: Not copied: readers would look for Micro-Manager's index, which the output lacks.
MICRO_MANAGER_TAG = tifffile.TIFF.TAGS["MicroManagerMetadata"]


@dataclass(frozen=True)
class NativeMetadata:
    """The metadata needed to write an image with these `axes` like its source file.

    `options` are tifffile's page options. At most one of `imagej` (ImageJ's keys), `ome` (an
    `OmeSource`) and `shaped` (the keys of tifffile's JSON description) is set. `header` is the
    text of a ScanImage header, which becomes the description of the OME image.
    """

    axes: str
    options: dict[str, Any]
    tags: list[Any] = field(default_factory=list)
    imagej: dict[str, Any] | None = None
    ome: Any = None
    shaped: dict[str, Any] | None = None
    header: str | None = None


def add_metadata(image: Picture, tiff: tifffile.TiffFile, index: int) -> Picture:
    """Return `image` with the metadata of the series at `index`."""
    stack = tiff.series[index]
    page = stack.keyframe
    extra_tags = [tag for tag in page.tags.values() if tag.code not in REGENERATED_TAGS]
    copied = [tag for tag in extra_tags if tag.code in COPIED_TAGS or _is_copied_text(tag)]
    if dropped_tags := [tag.name for tag in extra_tags if tag not in copied]:
        image = image.with_dropped(f"the tags {format_names(dropped_tags)}")
    tags = _read_raw_tags(copied, page.parent)
    native = NativeMetadata(image.axes, _get_page_options(page, image), tags)
    voxel = convert_resolution_to_voxel(page.resolution, 1.0)
    # The resolution tags are mandatory, so writers use (1, 1) for an unknown resolution.
    fields = _build_voxel_fields(voxel, METRES_PER_RESUNIT.get(page.resolutionunit))
    if page.resolution == (1, 1):
        fields = _build_voxel_fields({}, None)
    names = [f"the tags {format_names([tag.name for tag in copied])}"] * bool(copied)

    if stack.kind == "imagej":
        keys = {
            k: v for k, v in (tiff.imagej_metadata or {}).items() if k not in DERIVED_IMAGEJ_KEYS
        }
        native, fields = replace(native, imagej=keys), _parse_imagej_fields(keys, voxel, image)
        names.append("the rest of ImageJ's description")
    elif stack.kind in ("ome", "mmstack") and tiff.is_ome:
        image, source, fields = _parse_ome_fields(image, tiff, index)
        native = replace(native, ome=source)
        names.append("the rest of the OME-XML")
    elif tiff_scanimage.is_scanimage_series(stack):
        native = replace(native, header=tiff_scanimage.read_header_text(page))
        fields = {"voxel": image.voxel}
        names.append("the ScanImage header")
    else:
        keys = (tiff.shaped_metadata or [{}])[index] if stack.kind == "shaped" else {}
        fields["history"] = history.decode_record(keys.get(history.KEY))
        regenerated = ("shape", "axes", "truncated", history.KEY)
        keys = {k: v for k, v in keys.items() if k not in regenerated}
        native = replace(native, shaped=keys)
        # A description of another page layout would be wrong in the output.
        is_stale = page.is_ome or page.is_imagej or page.shaped_description == page.description
        if page.description and not is_stale:
            native.options["description"] = page.description.encode()
        names += ["the description"] * bool(keys or "description" in native.options)

    if len(stack.levels) > 1:
        image = image.with_dropped("the smaller levels of the pyramid")
    fields["voxel"] = {a: step for a, step in fields["voxel"].items() if a in image.axes}
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = int(page.tags.valueof(ORIENTATION_TAG, 1))
    return replace(
        image,
        profile=page.iccprofile,
        exif=exif.tobytes().removeprefix(EXIF_MARKER) if exif[ORIENTATION_TAG] != 1 else None,
        native={"tiff": native},
        native_names=tuple(names),
        **fields,
    )


def _is_copied_text(tag: Any) -> bool:
    return bool(tag.dtype == tifffile.DATATYPE.ASCII and tag.code != MICRO_MANAGER_TAG)


def _get_page_options(page: Any, image: Picture) -> dict[str, Any]:
    is_converted = image.colour and page.photometric in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.PALETTE)
    options: dict[str, Any] = {
        "photometric": PHOTOMETRIC.RGB if is_converted else page.photometric,
        "extrasamples": page.extrasamples or None,
        "compression": None if page.compression == 1 else "zlib",
    }
    if page.colormap is not None and not is_converted:
        options["colormap"] = page.colormap
    if min(page.resolution) > 0:
        options |= {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
    return options


def _read_raw_tags(tags: list[Any], file: tifffile.TiffFile) -> list[Any]:
    """Return `tags` as tifffile's extratags. They are re-read, because it parses some to dicts."""
    raw_tags = []
    with Path(file.filehandle.path).open("rb") as stream:
        for tag in tags:
            stream.seek(tag.valueoffset)
            content: Any = stream.read(tag.valuebytecount)
            if (format_code := tifffile.TIFF.DATA_FORMATS[tag.dtype][-1]) not in "sB":
                content = [n for (n,) in struct.iter_unpack(file.byteorder + format_code, content)]
            raw_tags.append((tag.code, int(tag.dtype), tag.count, content, True))
    return raw_tags


def _build_voxel_fields(voxel: dict[str, float], unit: float | None) -> dict[str, Any]:
    return {"voxel": {a: h * (unit or 1) for a, h in voxel.items()}, "metric": unit is not None}


def _parse_imagej_fields(
    keys: dict[str, Any], voxel: dict[str, float], image: Picture
) -> dict[str, Any]:
    if "unit" in keys or "spacing" in keys:  # ImageJ omits a step of 1.
        voxel = voxel | {"Z": abs(keys.get("spacing", 1))}
    steps: dict[str, Any] = {
        a: (h, keys.get(f"{a.lower()}unit", keys.get("unit", ""))) for a, h in voxel.items()
    }
    steps["T"] = keys.get("finterval"), keys.get("tunit", "s")
    fields = convert_named_steps(image.axes, steps)
    if keys.get("cf") == LINEAR_CALIBRATION and keys.get("c1") and image.value_range:
        fields["scale"] = float(keys["c1"]), float(keys.get("c0", 0))
    for line in str(keys.get("Info", "")).splitlines():
        if line.startswith(HISTORY_PREFIX):
            fields["history"] = history.decode_record(line.removeprefix(HISTORY_PREFIX))
    return fields


def _parse_ome_fields(
    image_file: Picture, tiff: Any, index: int
) -> tuple[Picture, Any, dict[str, Any]]:
    from tvarray.io.formats import ome_xml

    stack, path = tiff.series[index], Path(tiff.filehandle.path)
    document, dropped = ome_xml.parse_document(tiff.ome_metadata)
    files = [
        [f for f in ome_xml.list_image_files(document, i, path) if f.exists()]
        for i in document.images
    ]
    # tifffile creates no series for an image without pixel data, such as MetadataOnly.
    ome_images = [i for i, paths in zip(document.images, files, strict=True) if paths]
    if stack.kind == "ome" and len(ome_images) != len(tiff.series):
        ome_images = [ome_image for ome_image in ome_images if (ome_image.name or "") == stack.name]
        index = 0
    # tifffile reads Micro-Manager's index, which joins the stage positions along an axis R.
    source = ome_xml.OmeSource(
        document, (ome_images or document.images)[index], has_same_layout=stack.kind == "ome"
    )
    members = (*image_file.files, *(file for paths in files for file in paths))
    image_file = replace(image_file, files=members).with_dropped(*dropped)
    return image_file, source, ome_xml.parse_image_fields(source, image_file.axes)
