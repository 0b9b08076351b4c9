"""HDF5 datasets. A path such as scan.h5/exchange/data selects one."""

from tvarray.io.formats.hdf5_reading import read_image
from tvarray.io.formats.hdf5_writing import has_dataset, prepare_image, save_image

__all__ = ["has_dataset", "prepare_image", "read_image", "save_image"]
