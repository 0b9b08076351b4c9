"""Writing and validation of OME-TIFF test files."""

import shutil
from pathlib import Path

import numpy as np
import ome_types
import tifffile
from ome_types import model

OME_STACK = np.random.default_rng(0).integers(0, 4000, (2, 3, 12, 14), np.uint16)


def describe_ome_image(files, index=0, **pixels):
    """Return the OME Image for channels of `OME_STACK`, with one channel in each of `files`."""
    blocks = [
        model.TiffData(first_c=c, plane_count=3, uuid={"file_name": name, "value": make_uuid(name)})
        for c, name in enumerate(files)
    ]
    sizes = {"size_c": len(files) or 1, "size_z": 3, "size_y": 12, "size_x": 14, "size_t": 1}
    pixels |= sizes | {"type": "uint16", "dimension_order": "XYZCT", "tiff_data_blocks": blocks}
    return model.Image(id=f"Image:{index}", pixels=model.Pixels(**pixels))


def make_uuid(name):
    return f"urn:uuid:00000000-0000-0000-0000-{sum(name.encode()):012}"


def write_ome_member(name, planes, **document):
    xml = ome_types.to_xml(model.OME(uuid=make_uuid(name), **document))
    options = {"description": xml.encode(), "metadata": None, "photometric": "minisblack"}
    tifffile.imwrite(name, planes, **options)


def write_ome_set(kind, directory="."):
    """Write `OME_STACK` as two files.

    `kind` locates the OME-XML: in "each" file, in the first ("master"), or in a "companion" file.
    """
    names, images = ["c0.ome.tif", "c1.ome.tif"], [describe_ome_image(["c0.ome.tif", "c1.ome.tif"])]
    metadata_name = "set.companion.ome" if kind == "companion" else names[0]
    link = {"binary_only": {"metadata_file": metadata_name, "uuid": make_uuid(metadata_name)}}
    for name, planes in zip(names, OME_STACK, strict=True):
        write_ome_member(
            name, planes, **{"images": images} if kind == "each" or name == metadata_name else link
        )
    if kind == "companion":
        Path(metadata_name).write_text(ome_types.to_xml(model.OME(images=images)), encoding="utf-8")
    for name in {*names, metadata_name}:
        shutil.move(name, Path(directory, name))


def validate_ome_tiff(path):
    """Assert that the OME-XML is valid and references no other file. Return the document."""
    xml = tifffile.tiffcomment(path)
    assert "OME/2016-06" in xml
    ome_types.validate_xml(xml.encode())
    assert "FileName" not in xml
    return ome_types.from_xml(xml.encode())
