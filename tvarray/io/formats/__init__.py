"""One module per file format.

Each defines ``read_image(path, series)``, which returns a `Picture` with lazy values. A writable
format also defines ``prepare_image(image, path)``, which converts the image for the format or
raises, and ``write_image(stream, image, path)``. Container formats (HDF5, Zarr) manage their own
files, and define ``save_image(path, image, overwrite)`` instead of ``write_image``.
"""
