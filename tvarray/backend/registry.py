"""Discovery and selection of backends."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import array_api_compat as compat

from tvarray.backend.arrays import Array, can_share_memory, get_dlpack_device_type, get_library_name
from tvarray.backend.base import Backend
from tvarray.backend.caller import warn_at_caller

PORTABLE = Backend()


class BackendUnavailableError(RuntimeError):
    """A backend is installed but cannot run on this machine."""


@dataclass(frozen=True)
class BackendStatus:
    """Whether a backend is `available` and, if not, the `reason`."""

    name: str
    available: bool
    reason: str | None = None


def backends() -> dict[str, BackendStatus]:
    """Return the status of each installed backend, by name.

    Returns
    -------
    dict
        For each name, a record with the fields ``name``, ``available`` and ``reason``.

    Examples
    --------
    >>> import tvarray as tva
    >>> tva.backends()["numpy"]
    BackendStatus(name='numpy', available=True, reason=None)
    """
    return {name: get_backend_status(name) for name in (PORTABLE.name, *_get_entry_points())}


def get_device_backends() -> dict[str, str]:
    """Return the name of the backend registered for each device type."""
    names = {entry.value: name for name, entry in _get_entry_points().items()}
    device_entries = _get_entry_points("tvarray.devices").items()
    return {device: names[entry.value] for device, entry in device_entries if entry.value in names}


def choose_backend(
    array: Array, choice: str | Backend | None, *others: Any, allow_dlpack: bool = True
) -> Backend:
    """Return the backend for `array`.

    With `allow_dlpack`, a PyTorch or JAX array gets the backend of its device if it and the
    `others` can all share their memory through DLPack.
    """
    if choice is not None:
        return _resolve_backend(choice)
    library_backend = _get_default_backend(get_library_name(array))
    if allow_dlpack and (library_backend is PORTABLE or library_backend.defers_to_device):
        arrays = (a for a in others if compat.is_torch_array(a) or compat.is_jax_array(a))
        if all(map(can_share_memory, arrays)):
            name = get_device_backends().get(get_dlpack_device_type(array) or "")
            if name and get_backend_status(name).available:
                return _get_default_backend(name)
    return library_backend


@contextmanager
def use_backend(array: Array, choice: str | Backend | None) -> Iterator[Backend]:
    """Yield the backend for `array`, inside its `Backend.scope`."""
    backend = choose_backend(array, choice)
    with backend.scope(array):
        yield backend


@cache
def _get_entry_points(group: str = "tvarray.backends") -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=group)}


@cache
def _load_backend(name: str) -> Backend | Exception:
    if name not in (names := [PORTABLE.name, *_get_entry_points()]):
        return LookupError(f"The installed backends are {', '.join(names)}.")
    try:
        return PORTABLE if name == PORTABLE.name else _get_entry_points()[name].load()()
    except Exception as error:  # A broken plugin must not disable the other backends.
        return error


def get_backend_status(name: str) -> BackendStatus:
    loaded = _load_backend(name)
    if isinstance(loaded, Exception):
        return BackendStatus(name, available=False, reason=str(loaded))
    return BackendStatus(name, available=True)


def _resolve_backend(choice: str | Backend) -> Backend:
    if isinstance(choice, Backend):
        return choice
    names = [PORTABLE.name, *_get_entry_points()]
    if choice not in names:
        raise ValueError(f"backend must be one of {names} or a Backend instance, got {choice!r}.")
    loaded = _load_backend(choice)
    if isinstance(loaded, Exception):
        raise BackendUnavailableError(f"The {choice!r} backend cannot run: {loaded}") from loaded
    return loaded


@cache  # So that a failure warns once.
def _get_default_backend(name: str) -> Backend:
    try:
        return _resolve_backend(name) if name in _get_entry_points() else PORTABLE
    except BackendUnavailableError as error:
        warn_at_caller(f"{error} Using the slower portable code.", RuntimeWarning)
        return PORTABLE
