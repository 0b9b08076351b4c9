"""The file format of models and checkpoints: an ``.npz`` archive with a JSON header."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tvarray.storage.atomic import PathLike, open_atomic

FORMAT_VERSION = 2
#: Guards against zip bombs. The largest pretrained model is under 1 MB.
MAX_UNPACKED_BYTES = 2**28


class ModelFileError(ValueError):
    """A file is damaged, has a newer format version, or is not a model."""


def write_archive(
    path: PathLike, content: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write an archive atomically. `content` is "model" or "checkpoint"."""
    text = json.dumps({"format": f"tvarray {content}", "version": FORMAT_VERSION, **header})
    with open_atomic(path) as stream:
        np.savez(stream, allow_pickle=False, header=np.array(text), **arrays)


def read_archive(path: PathLike, content: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays."""
    with Path(path).open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                    raise ValueError(f"its size exceeds the limit of {MAX_UNPACKED_BYTES:,} bytes")
                if name := archive.testzip():
                    raise ValueError(f"checksum mismatch in {name!r}")
            stream.seek(0)
            with np.load(stream, allow_pickle=False) as members:
                arrays = dict(members)
            header = json.loads(str(arrays.pop("header", "{}")))
            if header.get("format") != f"tvarray {content}":
                raise ValueError(f"the header's format is {header.get('format')!r}")
            is_newer = header["version"] > FORMAT_VERSION
        except Exception as error:  # zipfile, zlib, NumPy and json raise many different types.
            raise make_file_error(path, content, error) from error
    if is_newer:
        raise ModelFileError(
            f"{path} has format version {header['version']}, but this tvarray reads up to "
            f"{FORMAT_VERSION}. Upgrade tvarray."
        )
    return header, arrays


def make_file_error(path: PathLike, content: str, cause: Exception) -> ModelFileError:
    reason = f"{cause} is missing" if isinstance(cause, KeyError) else cause
    return ModelFileError(
        f"{path} is damaged or is not a tvarray {content}: {reason}. Check the path, or replace "
        "the file."
    )
