"""The record of how a result was made, for its metadata and for --report.

Paths are reduced to file names, because outputs may be published.
"""

import math
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from tvarray.io import history
from tvarray.noise.model import Noise

#: These options select files or hardware, and do not determine the result.
UNRECORDED_OPTIONS = (
    *("sources", "target", "recursive", "overwrite", "skip_existing", "compare", "report"),
    *("scheduler", "backend", "save_sigma_map", "save_psf"),
)
#: A larger array is recorded as its minimum, mean and maximum.
MAX_RECORDED_SIZE = 64


def serialise_command() -> dict[str, Any]:
    """Return the name and the settings of the running command."""
    context = click.get_current_context()
    settings = {}
    for name, value in context.params.items():
        is_set = value is not None and value is not False and value != ()
        if is_set and name not in UNRECORDED_OPTIONS:
            settings[name] = _serialise_setting(Path(value) if name == "model" else value)
    return {"command": context.command.name, "settings": settings}


def build_provenance(command: dict[str, Any], model: str, noise: Noise | None) -> dict[str, Any]:
    method = {"model": Path(model).name, "noise": summarise_value(noise)}
    return history.get_software_info() | command | method


def summarise_value(value: Any) -> Any:
    """Convert a dataclass, tuple or array to JSON types, with six significant digits."""
    if is_dataclass(value):
        return {field.name: summarise_value(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple):
        return list(map(summarise_value, value))
    if value is None or isinstance(value, str | int):
        return value
    array = value if hasattr(value, "mean") else np.asarray(value)  # A Dask array stays lazy.
    if array.size > MAX_RECORDED_SIZE:
        return {
            name: float(f"{float(getattr(array, name)()):.6g}") for name in ("min", "mean", "max")
        }
    numbers = np.asarray(array).ravel().tolist()
    numbers = [n if isinstance(n, bool) else float(f"{n:.6g}") for n in numbers]
    return numbers[0] if len(numbers) == 1 else numbers


def _serialise_setting(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_serialise_setting, value))
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers.
        return str(value)
    return value.name if isinstance(value, Path) else value
