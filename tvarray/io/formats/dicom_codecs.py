"""A pydicom decoding plugin for the JPEG, JPEG-LS and JPEG 2000 codecs of imagecodecs."""

from functools import cache
from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

#: The last marker of a codestream in all three formats.
END_MARKER = b"\xff\xd9"
SUPPORTED_SYNTAXES = (
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
)
#: pydicom's Pillow plugin is available for these, but fails on 12-bit JPEG and on 16-bit colour.
INCOMPLETE_SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEG2000Lossless, uid.JPEG2000)


@cache
def select_decoder(syntax: uid.UID) -> Decoder:
    """Return a decoder for the transfer `syntax`, or raise `NotImplementedError`."""
    decoder = get_decoder(syntax)
    if not decoder.is_available or syntax in INCOMPLETE_SYNTAXES:
        decoder = Decoder(syntax)  # A private instance leaves pydicom's global decoders unchanged.
        decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return decoder


def is_available(syntax: str) -> bool:
    """Return whether this plugin decodes the transfer `syntax`. pydicom requires this name."""
    return syntax in SUPPORTED_SYNTAXES


def decode_frame(codestream: bytes, runner: DecodeRunner) -> bytearray:
    """Return the interleaved samples of one frame, in the dtype that the header declares."""
    if END_MARKER not in codestream:  # libjpeg would fill the missing rows with grey.
        raise ValueError("the compressed frame has no end marker")
    # A fixed buffer rejects a codestream that declares a larger image than the header does.
    sample_count = runner.rows * runner.columns * runner.samples_per_pixel
    buffer: Any = bytearray(sample_count * max(runner.pixel_dtype.itemsize, 2))
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        samples = imagecodecs.jpeg2k_decode(codestream, planar=False, out=buffer)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(codestream, out=buffer)
    else:
        # Equal colour spaces disable libjpeg's conversion. pydicom converts, following the header.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        samples = imagecodecs.jpeg_decode(
            codestream, colorspace=space, outcolorspace=space, out=buffer
        )
    if samples.shape[:2] != (runner.rows, runner.columns):
        raise ValueError(
            f"the compressed frame has shape {samples.shape}, but the header declares "
            f"{runner.rows} rows and {runner.columns} columns"
        )
    runner.set_option("planar_configuration", 0)
    # pydicom corrects the sign in place, so the buffer must be writable.
    return bytearray(samples.astype(runner.pixel_dtype, copy=False).tobytes())
