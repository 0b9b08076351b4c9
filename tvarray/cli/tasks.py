"""Expansion of the INPUT and OUTPUT arguments into one task for each image."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tvarray.cli.console import print_status
from tvarray.io.dispatch import is_image_path, list_images, open_image
from tvarray.io.extensions import (
    READABLE_EXTENSIONS,
    build_output_name,
    detect_format,
    list_visible_entries,
    split_hdf5_path,
)
from tvarray.io.picture import Picture
from tvarray.io.slice_stack import open_stack
from tvarray.io.validation import SeriesSelector
from tvarray.storage.atomic import resolve_path


@dataclass(frozen=True)
class Task:
    """One `series` of `source`, or the volume made of `slices`, and its destination."""

    source: Path
    target: Path
    series: SeriesSelector
    #: If set, the output is a file in `target` that is named after `source`.
    is_target_directory: bool = False
    slices: tuple[Path, ...] = ()
    #: Whether this is one of several series of `source`, each with its own output.
    is_numbered: bool = False

    @property
    def name(self) -> str:
        name = self.source.name or self.source.resolve().name
        return f"{name}, series {self.series}" if self.is_numbered else name

    @cached_property
    def output_path(self) -> Path:
        if not self.is_target_directory:
            return self.target
        index = self.series if self.is_numbered and isinstance(self.series, int) else None
        return self.target / build_output_name(self.source, index)

    def open_source(self) -> Picture:
        if self.slices:
            return open_stack(self.slices, self.series)
        return open_image(self.source, self.series)

    def split_by_series(self, series_count: int) -> list["Task"]:
        return [replace(self, series=index, is_numbered=True) for index in range(series_count)]


def build_tasks(
    sources: Sequence[Path], target: str, series: SeriesSelector, stack: bool, recursive: bool
) -> list[Task]:
    """`target` is a string because a trailing separator marks a directory, and Path drops it."""
    path = Path(target)
    resolve_path(path)  # Raises on a cycle of symbolic links.
    if stack:
        slices = [p for s in sources for p in (list_images(s) if _is_plain_directory(s) else [s])]
        source = sources[0].parent if len(sources) > 1 else sources[0]
        return [Task(source, path, series, slices=tuple(slices))]
    if len(sources) == 1 and not _is_plain_directory(sources[0]):
        has_separator = target.endswith(("/", os.sep))
        is_directory = (has_separator or path.is_dir()) and not is_image_path(path)
        return [Task(sources[0], path, series, is_target_directory=is_directory)]
    tasks = [
        Task(source, path / subdirectory, series, is_target_directory=True)
        for root in sources
        for source, subdirectory in _find_images(root, recursive, path, keep_name=len(sources) > 1)
    ]
    if not tasks:
        hint = "" if recursive else ", or pass --recursive"
        raise ValueError(
            f"{sources[0]} contains no image files ({READABLE_EXTENSIONS}). Check the path{hint}."
        )
    if is_image_path(path) or path.is_file():
        if len(tasks) == 1 and _is_plain_directory(tasks[0].source):  # A DICOM series.
            return [Task(tasks[0].source, path, series)]
        raise ValueError(
            f"OUTPUT must be a directory for these inputs, got {path}. "
            "If they are the slices of one volume, pass --stack."
        )
    _require_distinct_outputs(tasks)
    return tasks


def _is_plain_directory(path: Path) -> bool:
    """Return whether `path` is a directory other than an image store such as Zarr."""
    return path.is_dir() and not is_image_path(path)


def _find_images(
    root: Path, recursive: bool, output_directory: Path, keep_name: bool
) -> Iterator[tuple[Path, Path]]:
    """Yield each image under `root`, and its subdirectory of `output_directory`.

    With `keep_name`, the subdirectories start with the name of `root`. The DICOM files of one
    directory count as one image.
    """
    if not _is_plain_directory(root):
        yield root, Path()
        return
    prefix = Path(root.resolve().name if keep_name else "")
    for directory, formats in _walk_directories(root, recursive, output_directory):
        relative = prefix / directory.relative_to(root)
        if "dicom" in formats.values():
            yield directory, relative.parent
        for path, name in formats.items():
            if name not in (None, "dicom"):
                yield path, relative


def _walk_directories(
    root: Path, recursive: bool, output_directory: Path
) -> Iterator[tuple[Path, dict[Path, str | None]]]:
    """Yield each directory once, with the formats of its entries. Symbolic links come last."""
    queue, links, visited = deque([root]), deque[Path](), set[Path]()
    real_root, real_output = root.resolve(), output_directory.resolve()
    while queue or links:
        directory = (queue or links).popleft()
        real = directory.resolve()
        is_output = real.is_relative_to(real_output) and not real_root.is_relative_to(real_output)
        if directory != root and (is_output or real in visited or real_root.is_relative_to(real)):
            if directory != output_directory and directory.is_symlink():
                reason = "is in OUTPUT" if is_output else "is already included or contains INPUT"
                print_status(f"{directory}: skipped: its target {real} {reason}")
            continue
        visited.add(real)
        formats = {path: detect_format(path) for path in list_visible_entries(directory)}
        yield directory, formats
        for path, name in formats.items():
            if recursive and name is None and path.is_dir():
                (links if path.is_symlink() else queue).append(path)


def _require_distinct_outputs(tasks: list[Task]) -> None:
    """Raise if the output of one task is the input or the output of another."""
    tasks_by_path = {os.path.realpath(split_hdf5_path(task.source)[0]): task for task in tasks}
    for task in tasks:
        other = tasks_by_path.setdefault(os.path.realpath(task.output_path), task)
        if other is not task and other.source != task.source:
            raise ValueError(
                f"The output for {task.source}, {task.output_path}, would overwrite "
                f"{other.source} or its output. Use a separate output directory for each."
            )
