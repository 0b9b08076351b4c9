"""TIFF, including ImageJ hyperstacks and OME-TIFF."""

from tvarray.io.formats.tiff_reading import read_image
from tvarray.io.formats.tiff_writing import prepare_image, write_image

__all__ = ["prepare_image", "read_image", "write_image"]
