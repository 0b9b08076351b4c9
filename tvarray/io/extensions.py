"""Format detection from file names."""

from pathlib import Path

#: The file extensions of each module in `tvarray.io.formats`.
EXTENSIONS = {
    "png": (".png",),
    "jpeg": (".jpg", ".jpeg"),
    "tiff": (".tif", ".tiff", ".btf", ".tf8", ".companion.ome"),
    "npy": (".npy",),
    "nifti": (".nii", ".nii.gz"),
    "zarr_store": (".zarr",),
    "mrc": (".mrc", ".mrcs", ".map", ".ccp4", ".rec", ".st", ".mrc.gz", ".map.gz", ".ccp4.gz"),
    "hdf5": (".h5", ".hdf5", ".nxs"),
    "nrrd": (".nrrd", ".nhdr"),
    "fits": tuple(e + suffix for suffix in ("", ".gz", ".fz") for e in (".fits", ".fit", ".fts")),
    "hyperspy": (".hspy",),
    "imaris": (".ims",),
    "czi": (".czi",),
    "nd2": (".nd2",),
    "lif": (".lif",),
    "dicom": (".dcm",),
}
#: The output extension for each read-only extension.
OUTPUT_EXTENSIONS = {
    **dict.fromkeys((".czi", ".nd2", ".lif", ".ims", ".companion.ome"), ".ome.tif"),
    ".dcm": ".nii.gz",
    ".mrc.gz": ".mrc",
    ".map.gz": ".map",
    ".ccp4.gz": ".ccp4",
    ".nhdr": ".nrrd",
    ".hspy": ".h5",
}
#: One extension per format, for error messages.
READABLE_EXTENSIONS = ", ".join(extensions[0] for extensions in EXTENSIONS.values())
WRITABLE_EXTENSIONS = ", ".join(e[0] for e in EXTENSIONS.values() if e[0] not in OUTPUT_EXTENSIONS)
#: DICOM files may have any name, so they are detected by their signature.
DICOM_SIGNATURE, DICOM_OFFSET = b"DICM", 128


def detect_format(path: Path) -> str | None:
    """Return the format of `path`, which need not exist, or None if it has no known format."""
    if is_zarr(path):
        return "zarr_store"
    if split_hdf5_path(path)[1]:
        return "hdf5"
    for module, extensions in EXTENSIONS.items():
        if path.name.lower().endswith(extensions) and (module == "zarr_store" or not path.is_dir()):
            return module
    if not path.exists():
        return "zarr_store" if is_zarr(path.parent) else None
    return "dicom" if path.is_file() and _has_dicom_signature(path) else None


def split_extension(path: Path) -> tuple[str, str]:
    """Split a file name into its stem and its format's extension, including any .ome prefix."""
    name = path.name.lower()
    matches = [e for extensions in EXTENSIONS.values() for e in extensions if name.endswith(e)]
    extension = max(matches, key=len, default="")
    stem_length = len(name) - len(extension) - len(".ome") * name.endswith(".ome" + extension)
    return path.name[:stem_length], path.name[stem_length:]


def build_output_name(path: Path, series: int | None = None) -> str:
    """Return the output file name for the input `path`, or for one `series` of it."""
    if detect_format(path) in (None, "dicom"):  # A directory of slices has no format.
        path = path.resolve() if path.is_dir() else path
        stem, extension = split_extension(path)[0], OUTPUT_EXTENSIONS[".dcm"]
    else:
        stem, extension = split_extension(path)
        default = extension or EXTENSIONS[detect_format(path) or ""][0]
        extension = OUTPUT_EXTENSIONS.get(extension.lower(), default)
    return stem + ("" if series is None else f"-series{series}") + extension


def split_hdf5_path(path: Path) -> tuple[Path, str]:
    """Split scan.h5/exchange/data into the file path and the dataset name, which may be ""."""
    for index, name in enumerate(path.parts[:-1], start=1):
        if name.lower().endswith(EXTENSIONS["hdf5"]) and not Path(*path.parts[:index]).is_dir():
            return Path(*path.parts[:index]), "/".join(path.parts[index:])
    return path, ""


def is_zarr(path: Path) -> bool:
    return path.is_dir() and any((path / n).exists() for n in ("zarr.json", ".zarray", ".zgroup"))


def list_dicom_files(directory: Path) -> list[Path]:
    return [path for path in list_visible_entries(directory) if detect_format(path) == "dicom"]


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, excluding hidden ones."""
    return sorted(path for path in directory.iterdir() if not path.name.startswith("."))


def _has_dicom_signature(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            prefix = stream.read(DICOM_OFFSET + len(DICOM_SIGNATURE))
    except OSError:
        return False
    # DICOMDIR has the signature, but is an index file.
    return prefix[DICOM_OFFSET:] == DICOM_SIGNATURE and path.name.upper() != "DICOMDIR"
