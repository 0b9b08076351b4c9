"""Errors, size checks and series selection, shared by all readers."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from tvarray.backend.resource_limits import get_free_memory
from tvarray.inputs.memory import MIN_CHECKED_BYTES

#: The index or name of one image in a multi-image file.
SeriesSelector: TypeAlias = int | str | None
MAX_LISTED_NAMES = 8


class UnsupportedFileError(ValueError):
    """A file cannot be read: it is corrupt, or uses an unsupported feature."""


class SeriesSelectionError(UnsupportedFileError):
    """A file contains `series_count` images, and `series` selects none of them."""

    series_count: int


def select_series(path: Path, names: Sequence[str], series: SeriesSelector) -> int:
    """Return the index that `series` selects. An unnamed series has "" in `names`."""
    if not names:
        raise UnsupportedFileError(f"{path} contains no image.")
    if series is None and len(names) == 1:
        return 0
    if isinstance(series, str) and series.strip("/") in names:
        return names.index(series.strip("/"))
    if not isinstance(series, str | None) and 0 <= series < len(names):
        return series
    choices = format_names([f"{index} is {name}" for index, name in enumerate(names) if name])
    error = SeriesSelectionError(
        f"{path} contains {len(names)} series. Choose one with series=, from 0 to {len(names) - 1}"
        + (f": {choices}." if choices else ".")
    )
    error.series_count = len(names)
    raise error


def format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix


def require_free_memory(path: Path, shape: tuple[int, ...], byte_count: int) -> None:
    """Raise `MemoryError` before decoding if `byte_count` exceeds the free memory."""
    if byte_count >= MIN_CHECKED_BYTES and byte_count > (free_bytes := get_free_memory()):
        raise MemoryError(
            f"{path} declares shape {shape}, which needs {byte_count:,} bytes, but only "
            f"{free_bytes:,} are free. If the header is correct, split the file or use more memory."
        )


def require_file_size(path: Path, min_bytes: int) -> None:
    if min_bytes > path.stat().st_size:
        raise ValueError("the data extends past the end of the file")
