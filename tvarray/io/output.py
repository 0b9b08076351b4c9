"""The destination of a write: one image, or a directory with a file per slice."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tvarray.io.dispatch import (
    estimate_write_bytes,
    image_exists,
    is_image_path,
    prepare_image,
    write_image,
)
from tvarray.io.extensions import is_zarr, split_hdf5_path
from tvarray.io.input_protection import ProtectedInputs
from tvarray.io.picture import Picture
from tvarray.io.slice_stack import split_into_slices
from tvarray.storage.atomic import make_exists_error, require_writable


@dataclass(frozen=True)
class OutputTarget:
    """An output image or slice directory. With `resume`, existing slices are skipped.

    It never replaces one of `inputs`, except for the `path` of the image that is written.
    """

    path: Path
    overwrite: bool = False
    resume: bool = False
    inputs: ProtectedInputs = field(default_factory=ProtectedInputs)

    @property
    def parent_directory(self) -> Path:
        """The nearest existing ancestor directory that is not part of a Zarr store."""
        path = split_hdf5_path(self.path)[0].resolve()
        return next(parent for parent in path.parents if parent.is_dir() and not is_zarr(parent))

    def exists(self, image: Picture) -> bool:
        return all(image_exists(path) for path, _ in self._list_members(image.drop_values()))

    def validate_image(self, image: Picture) -> tuple[str, ...]:
        """Raise any error that writing `image` would raise. Return the metadata it would drop."""
        dropped: dict[str, None] = {}
        for path, member in self._list_members(image.drop_values()):
            if path != self.path and not self.path.exists():  # The directory does not exist yet.
                require_writable(self.path)
                path = self.path.with_name(f".{self.path.name}-{path.name}")
            self._require_replaceable(path, member)
            dropped |= dict.fromkeys(prepare_image(path, member).dropped)
        return tuple(dropped)

    def can_store(self, image: Picture) -> bool:
        try:
            self.validate_image(image)
        except ValueError:
            return False
        return True

    def estimate_write_bytes(self, image: Picture) -> int:
        """Return the bytes that writing allocates, excluding a few slabs."""
        members = self._list_members(image.drop_values())
        return max(estimate_write_bytes(path, member) for path, member in members)

    def write_image(self, image: Picture) -> Picture:
        """Write `image`, and return it as converted for the format."""
        if not self._is_slice_directory(image):
            self._require_replaceable(self.path, image)
            return write_image(self.path, image, self.overwrite)
        dropped = self.validate_image(image)
        self.path.mkdir(exist_ok=True)
        for path, member in self._list_members(image):
            if not (self.resume and image_exists(path)):
                write_image(path, member, self.overwrite)
        return image.with_dropped(*dropped)

    def _require_replaceable(self, path: Path, image: Picture) -> None:
        if self.overwrite:
            self.inputs.validate_output(path, image.path)
        elif not self.resume and image_exists(path):
            raise make_exists_error(path)

    def _is_slice_directory(self, image: Picture) -> bool:
        has_directory_name = self.path.is_dir() or not self.path.suffix
        return "slices" in image.native and has_directory_name and not is_image_path(self.path)

    def _list_members(self, image: Picture) -> Iterable[tuple[Path, Picture]]:
        if self._is_slice_directory(image):
            return split_into_slices(self.path, image)
        return [(self.path, image)]
