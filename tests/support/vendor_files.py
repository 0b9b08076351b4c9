"""Minimal writers for the vendor formats that have no writer library.

The tests also read the CZI, LIF and ND2 files with the format's library, to verify these writers.
"""

import struct

import imagecodecs
import numpy as np

from tests.support import requirements


def write_czi(path, tiles, zstd=False, dimensions=None):
    """Write `tiles`: pairs of a YX or YXS array and its starts, as in {"S": 1, "Z": 2, "X": 8}.

    A "zoom" entry marks a pyramid tile, and gives its downsampling factor. `dimensions` replaces
    the content of that XML element.
    """

    def pack_segment(name, content):
        return struct.pack("<16sqq", name, len(content), len(content)) + content

    body, entries, position = b"", [], 32 + 512
    for tile, starts in tiles:
        zoom, lengths = starts.get("zoom", 1), dict(zip("YX", tile.shape, strict=False))
        pixel_type = {("uint8", 2): 0, ("uint16", 2): 1, ("uint8", 3): 3}[
            tile.dtype.name, tile.ndim
        ]
        axes = "XYZCTS" + "M" * ("M" in starts)
        entry = struct.pack(
            "<2siqiiB5xi", b"DV", pixel_type, position, 0, 6 * zstd, zoom > 1, len(axes)
        )
        for axis in axes:
            stored_size = lengths.get(axis, 1)
            size = stored_size * zoom if axis in lengths else 1
            entry += struct.pack(
                "<4siifi", axis.encode(), starts.get(axis, 0), size, 0, stored_size
            )
        data = (tile[..., ::-1] if tile.ndim == 3 else tile).tobytes()
        if zstd:  # All low bytes precede all high bytes.
            data = b"\3\1\1" + imagecodecs.zstd_encode(data[::2] + data[1::2])
        start = (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0")
        body += pack_segment(b"ZISRAWSUBBLOCK", start + data)
        entries.append(entry)
        position = 32 + 512 + len(body)
    steps = "".join(
        f'<Distance Id="{axis}"><Value>{step}</Value></Distance>'
        for axis, step in {"X": 2e-7, "Y": 2e-7, "Z": 6e-7}.items()
    )
    channels = '<Channels><Channel Name="DAPI"/><Channel Name="GFP"/></Channels>'
    xml = (
        f"<ImageDocument><Metadata><Scaling><Items>{steps}</Items></Scaling><Information><Image>"
        f"<Dimensions>{dimensions or channels}</Dimensions>"
        "</Image></Information></Metadata></ImageDocument>"
    ).encode()
    metadata = pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    directory = pack_segment(
        b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries)
    )
    header = struct.pack("<ii8x32xiqqiq", 1, 0, 0, position + len(metadata), position, 0, 0)
    path.write_bytes(
        pack_segment(b"ZISRAWFILE", header.ljust(512, b"\0")) + body + metadata + directory
    )


def write_lif(path, images, extra_xml=""):
    """Write named uint16 arrays of ZCYX, with steps of 0.2 µm in X and Y and 0.6 µm in Z."""
    elements, blocks = "", b""
    for index, (name, image) in enumerate(images.items()):
        z, c, y, x = image.strides
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" Min="0" Max="65535" '
            f'NameOfMeasuredQuantity="" Unit="" LUTName="Green" IsLUTInverted="0" '
            f'BytesInc="{i * c}" BitInc="0"/>'
            for i in range(image.shape[1])
        )
        axes = [
            (1, image.shape[3], 2e-7, x),
            (2, image.shape[2], 2e-7, y),
            (3, len(image), 6e-7, z),
        ]
        dimensions = "".join(
            f'<DimensionDescription DimID="{code}" NumberOfElements="{n}" Origin="0" '
            f'Length="{(n - 1) * step}" Unit="m" BitInc="0" BytesInc="{stride}"/>'
            for code, n, step, stride in axes
        )
        block = f"MemBlock_{index}"
        elements += (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
            f"<Dimensions>{dimensions}</Dimensions></ImageDescription>{extra_xml}</Image></Data>"
            f'<Memory Size="{image.nbytes}" MemoryBlockID="{block}"/></Element>'
        )
        blocks += struct.pack(
            "<IIBQBI", 0x70, 14 + 2 * len(block), 42, image.nbytes, 42, len(block)
        )
        blocks += block.encode("utf-16-le") + image.tobytes()
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Data/>'
        f"<Children>{elements}</Children></Element></LMSDataContainerHeader>"
    )
    start = struct.pack("<IIBI", 0x70, 5 + 2 * len(xml), 42, len(xml))
    path.write_bytes(start + xml.encode("utf-16-le") + blocks)


def write_nd2(path, image, plane_fields=None, image_fields=None):
    """Write a uint16 array of PZYX, with steps of 0.2 µm in X and Y and 0.6 µm in Z."""
    positions, depth, height, width = image.shape
    stack = {"eType": 4, "uLoopPars": {"uiCount": depth, "dZStep": 0.6, "iType": 2}}
    stack["uLoopPars"] |= {"dZLow": 0.0, "dZHigh": 0.6 * (depth - 1), "dZHome": 0.0}
    point = {"dPosX": 0.0, "dPosY": 0.0, "dPosZ": 0.0, "dPFSOffset": 0.0}
    points = {"uiCount": positions, "bUseZ": 0, "Points": [point] * positions}
    attributes = {"uiWidth": width, "uiWidthBytes": 2 * width, "uiHeight": height, "uiComp": 1}
    attributes |= {"uiBpcInMemory": 16, "uiBpcSignificant": 16, "uiVirtualComponents": 1}
    plane = {"sDescription": "GFP", "uiCompCount": 1, "uiColor": 0x0000FF, "uiModalityMask": 1}
    plane["pFluorescentProbe"] = {"m_sName": "GFP"}
    plane |= plane_fields or {}
    planes = {"uiCount": 1, "uiCompCount": 1, "sPlaneNew": {"a0": plane}}
    metadata = {"dCalibration": 0.2, "dAspect": 1.0, "bCalibrated": 1, "sPicturePlanes": planes}
    metadata |= image_fields or {}
    chunks = {
        "ImageAttributesLV!": {
            "SLxImageAttributes": attributes | {"uiSequenceCount": positions * depth}
        },
        "ImageMetadataLV!": {
            "SLxExperiment": {"eType": 2, "uLoopPars": points, "ppNextLevelEx": [stack]}
        },
        "ImageMetadataSeqLV|0!": {"SLxPictureMetadata": metadata},
    }
    chunks = {name: _encode_variant(*next(iter(tree.items()))) for name, tree in chunks.items()}
    times_ms = 500.0 * np.arange(positions * depth)
    chunks["CustomData|AcqTimesCache!"] = times_ms.tobytes()
    for index, frame in enumerate(image.reshape(-1, height, width)):
        chunks[f"ImageDataSeq|{index}!"] = bytes(8) + frame.tobytes()

    def pack_chunk(name, content, name_bytes):
        start = struct.pack("<IIQ", 0x0ABECEDA, name_bytes, len(content))
        return start + name.encode().ljust(name_bytes, b"\0") + content

    body, chunk_map = (
        pack_chunk("ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32),
        b"",
    )
    for name, content in chunks.items():
        chunk_map += name.encode() + struct.pack("<QQ", len(body), len(content))
        body += pack_chunk(name, content, 4072)
    chunk_map += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(body))
    path.write_bytes(body + pack_chunk("ND2 FILEMAP SIGNATURE NAME 0001!", chunk_map, 32))


def _encode_variant(name, value):
    """Encode one entry of ND2's metadata."""
    type_code = {int: 3, float: 6, str: 8, dict: 11, list: 11}[type(value)]
    start = struct.pack("<BB", type_code, len(name) + 1) + f"{name}\0".encode("utf-16-le")
    if type_code == 8:
        return start + f"{value}\0".encode("utf-16-le")
    if type_code != 11:
        return start + struct.pack("<I" if type_code == 3 else "<d", value)
    items = value.items() if isinstance(value, dict) else [("", item) for item in value]
    content = b"".join(_encode_variant(*item) for item in items)
    size = struct.pack("<IQ", len(value), len(start) + 12 + len(content))
    return start + size + content + bytes(8 * len(value))


def write_dicom(path, plane, position, **tags):
    """Write an axial slice with steps of 0.5 mm in X and 0.25 mm in Y."""
    pydicom = requirements.require_module("pydicom")
    image = pydicom.Dataset()
    image.SOPClassUID, image.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    image.PixelSpacing, image.ImagePositionPatient = [0.25, 0.5], list(position)
    image.ImageOrientationPatient, image.PatientName = [1, 0, 0, 0, 1, 0], "Secret^Name"
    image.set_pixel_data(np.asarray(plane), "MONOCHROME2", 16)
    image.update(tags)
    image.save_as(path, enforce_file_format=True)
