"""Loading of a model by name or from a file."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tvarray.models.base import HISTORY_PREFIX, Model
from tvarray.models.filters.model import FilterModel
from tvarray.models.low_rank.factorisation import SpatialNetworks
from tvarray.models.low_rank.model import LowRankModel
from tvarray.models.noise_calibration import NoiseCalibration
from tvarray.models.serialisation import make_file_error, read_archive
from tvarray.models.weights.base import AutomaticWeight
from tvarray.models.weights.local import LocalWeights
from tvarray.models.weights.patches import PatchWeights
from tvarray.storage.atomic import PathLike

PRETRAINED_NAMES = (
    *("tv", "local-tv", "filters-small", "filters-fast", "filters-large", "filters-instrument"),
    *("filters-colour", "filters-camera", "filters-stack", "low-rank"),
)
MODEL_READERS: dict[str, Callable[..., Model]] = {
    "automatic": AutomaticWeight.from_arrays,
    "constant": PatchWeights.from_arrays,
    "quadratic": PatchWeights.from_arrays,
    "local": LocalWeights.from_arrays,
    "tied": FilterModel.from_arrays,
    "untied": FilterModel.from_arrays,
    "gated": FilterModel.from_arrays,
}


def load_model(name_or_path: PathLike) -> Model:
    """Load a pretrained model, or one that `Model.save` wrote.

    No code from the file is executed.

    Parameters
    ----------
    name_or_path : str or path
        A file, or one of the names that ``tvarray info`` lists: ``"tv"``, ``"local-tv"``,
        ``"low-rank"``, and ``"filters-"`` with ``small``, ``fast``, ``large``, ``instrument``,
        ``colour``, ``camera`` or ``stack``.

    Returns
    -------
    Model
        A `FilterModel`, a `WeightModel` or the low-rank model.

    Raises
    ------
    FileNotFoundError
        If there is no such name or file.
    ModelFileError
        If the file is damaged, is not a model, or has a newer format version.

    Examples
    --------
    >>> import tvarray as tva
    >>> tva.load_model("filters-small").kind
    'gated'
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(
            f"model must be a model, a path or one of {PRETRAINED_NAMES}, got {name_or_path!r}."
        )
    if name_or_path in PRETRAINED_NAMES:
        return _load_pretrained(name_or_path)
    if not Path(name_or_path).is_file():
        raise FileNotFoundError(
            f"There is no model file {name_or_path}. Pass a path, or one of {PRETRAINED_NAMES}."
        )
    return _read_model(name_or_path, source=str(name_or_path))


def as_model(model: Any) -> Model:
    return model if isinstance(model, Model) else load_model(model)


@cache
def _load_pretrained(name: str) -> Model:
    if name == "tv":
        return AutomaticWeight(kind="automatic", source=name)
    if name == "low-rank":
        networks = SpatialNetworks(load_model("filters-fast"), load_model("filters-stack"))
        return LowRankModel(kind=name, source=name, networks=networks)
    model = _read_model(Path(__file__).with_name(f"{name}.npz"), source=name)
    for array in model.arrays.values():  # All callers share the cached instance.
        array.flags.writeable = False
    return model


def _read_model(path: PathLike, source: str) -> Model:
    header, arrays = read_archive(path, "model")
    history = {
        key.removeprefix(HISTORY_PREFIX): array
        for key, array in arrays.items()
        if key.startswith(HISTORY_PREFIX)
    }
    try:
        kind, info = header["kind"], dict(header["info"])
        if kind not in MODEL_READERS:
            raise ValueError(f"kind {kind!r} is not one of {tuple(MODEL_READERS)}")
        if header["version"] == 1:  # Version 1 has no strided or multi-plane filters.
            arrays |= {"stride": np.array(1), "planes": np.array(1)}
        if "noise" in info and not all(0 < x < np.inf for x in NoiseCalibration(**info["noise"])):
            raise ValueError(f"info.noise must be positive and finite, got {info['noise']}")
        read = MODEL_READERS[kind]
        is_adapted = "adapted" in info
        return read(
            arrays, kind=kind, info=info, history=history, source=source, is_adapted=is_adapted
        )
    except (KeyError, TypeError, ValueError) as error:
        raise make_file_error(path, "model", error) from error
