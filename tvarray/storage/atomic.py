"""Atomic writes of files and directories."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tvarray.storage.interrupts import raise_if_interrupted

PathLike: TypeAlias = str | os.PathLike[str]


def resolve_path(path: PathLike) -> Path:
    """Return the absolute path without symlinks. A symlink loop raises `OSError`."""
    with suppress(FileNotFoundError, NotADirectoryError):
        Path(path).stat()
    return Path(path).resolve()


def require_writable(path: PathLike, allow_directory: bool = False) -> None:
    """Raise `OSError` if `path` is not writable, so that a job fails before it computes."""
    # Resolving every ancestor is slow, and matters only for a link or for an error message.
    if not os.path.lexists(path) and os.access(f"{Path(path).parent}{os.sep}", os.W_OK):
        return
    directory = resolve_path(path).parent
    if Path(path).is_dir() and not allow_directory:
        raise IsADirectoryError(f"Cannot write {path}: it is a directory. Pass a file name.")
    if not directory.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: directory {directory} does not exist.")
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"Cannot write {path}: directory {directory} is read-only.")


def make_exists_error(path: PathLike) -> FileExistsError:
    return FileExistsError(
        f"{path} exists. Pass overwrite=True to replace it, or choose another name."
    )


@contextmanager
def open_atomic(path: PathLike, durable: bool = True, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path` if the block raises no exception.

    `stream.name` is a temporary file that a library may open directly. `durable=False` skips fsync.
    With `overwrite=False`, only the first of several concurrent writers succeeds.
    """
    require_writable(path)
    target = resolve_path(path)
    temporary = _make_temporary_path(target, "partial")
    try:
        with _translate_os_errors(path), temporary.open("x+b") as stream:
            if target.exists():  # Restrict access before any data is written.
                temporary.chmod(target.stat().st_mode | 0o600)
            yield stream
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
        raise_if_interrupted()
        with _translate_os_errors(path):
            if not overwrite:
                target.touch(exist_ok=False)
            elif target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def create_directory_atomic(path: PathLike, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary directory that replaces `path` if the block raises no exception."""
    target = resolve_path(path)
    temporary, backup = _make_temporary_path(target, "partial"), _make_temporary_path(target, "old")
    try:
        with _translate_os_errors(path):
            yield temporary
            raise_if_interrupted()
            if overwrite and target.exists():
                target.rename(backup)
            temporary.rename(target)  # Fails if a concurrent writer has created `target`.
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)
        for directory in (temporary, backup):
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _translate_os_errors(path: PathLike) -> Iterator[None]:
    """Re-raise an `OSError` with `path` as its file name instead of the temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            raise make_exists_error(path) from error
        reason = f"{os.strerror(error.errno) if error.errno else error}; nothing was written"
        raise OSError(error.errno, reason, str(path)) from error


def _make_temporary_path(target: Path, extension: str) -> Path:
    return target.with_name(f".{secrets.token_hex(8)}.{extension}")
