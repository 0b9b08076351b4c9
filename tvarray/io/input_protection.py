"""Rejection of an output that would replace something that the same run reads."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tvarray.io.dispatch import image_exists
from tvarray.io.extensions import is_zarr, split_hdf5_path
from tvarray.io.picture import Picture

#: The device and inode numbers, which all names and links of a file or directory share.
FileId: TypeAlias = tuple[int, int]


class _Input(NamedTuple):
    """A `path` that is read for the image at `owner`, or for an option if that is None."""

    path: Path
    owner: Path | None


class ProtectedInputs:
    """The paths that a run reads, indexed by file identity so that a check takes constant time."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._inputs: dict[FileId, list[_Input]] = {}
        self._added: set[_Input] = set()
        self.add_paths(paths)

    def add_paths(self, paths: Iterable[Path], owner: Path | None = None) -> None:
        """Protect `paths` from every output except that of `owner` to its own name."""
        for path in paths:
            entry = _Input(path.absolute(), owner and owner.absolute())
            if entry not in self._added:
                self._added.add(entry)
                for file_id in _iterate_file_ids(path):
                    self._inputs.setdefault(file_id, []).append(entry)

    def add_image(self, image: Picture, is_replaceable: bool = True) -> None:
        """Protect every path that was opened for `image`, or for the slices that it stacks.

        If `is_replaceable`, its own result may still be written in place.
        """
        slices = [member.image for member in image.native.get("slices", []) if member.image]
        for member in slices or [image]:
            paths = filter(None, (member.path, *member.files, *member.linked_paths))
            self.add_paths(paths, member.path if is_replaceable else None)

    def validate_output(self, output: Path, source: Path | None = None) -> None:
        """Raise if `output` replaces an input, other than its `source` under the same name."""
        if path := self.find_replaced_input(output, source):
            raise ValueError(
                f"Writing {output} would destroy {path}, which is an input. Choose another "
                "output. Only an image's own result can replace it, under the same path."
            )

    def find_replaced_input(self, output: Path, source: Path | None = None) -> Path | None:
        """Return the input for which `validate_output` rejects `output`, or None."""
        file_id = _get_file_id(split_hdf5_path(output)[0])
        if file_id not in self._inputs or not image_exists(output):
            return None
        is_in_place = source is not None and _get_file_name(source) == _get_file_name(output)
        for path, owner in self._inputs[file_id]:
            if is_in_place and owner and source:
                # Replacing a file leaves the content of its other hard links unchanged.
                is_own = _get_file_name(owner) == _get_file_name(source)
                if is_own or not _resolve_file(path).is_relative_to(_resolve_file(output)):
                    continue
            if not _are_distinct_datasets(path, output):
                return path
        return None


def _get_file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _iterate_file_ids(path: Path) -> Iterator[FileId]:
    """Yield the identities of `path`, and of the Zarr groups whose replacement would delete it."""
    file = split_hdf5_path(path)[0]
    if file_id := _get_file_id(file):
        yield file_id
        for parent in file.resolve().parents:
            if not is_zarr(parent):
                return
            yield from filter(None, [_get_file_id(parent)])


def _get_file_name(path: Path) -> str:
    """Return the absolute name of the file that contains `path`, without following links."""
    return os.path.abspath(split_hdf5_path(path)[0])  # noqa: PTH100


def _resolve_file(path: Path) -> Path:
    return split_hdf5_path(path)[0].resolve()


def _are_distinct_datasets(first: Path, second: Path) -> bool:
    """Return whether two paths into one HDF5 file name different objects, following its links."""
    (file_path, first_name), (_, second_name) = split_hdf5_path(first), split_hdf5_path(second)
    if not (first_name and second_name):
        return False
    import h5py

    with h5py.File(file_path) as file:
        return bool(file.get(first_name) != file.get(second_name))
