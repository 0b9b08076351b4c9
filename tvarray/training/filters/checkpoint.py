"""The state of a training run, and its checkpoint file."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tvarray.models.serialisation import make_file_error, read_archive, write_archive
from tvarray.storage.atomic import PathLike
from tvarray.training.filters.parameters import Parameters
from tvarray.training.filters.soap import OptimiserStates, init_state

HISTORY_COLUMNS = ("step", "loss", "validation")


@dataclass(frozen=True)
class TrainingState:
    """The state after `step` steps.

    Attributes
    ----------
    best_parameters : those with the highest validation score so far
    losses : the training losses since the last validation
    history : one row of `HISTORY_COLUMNS` per validation
    """

    step: int
    parameters: Parameters
    optimiser_states: OptimiserStates
    best_parameters: Parameters
    losses: tuple[float, ...] = ()
    history: tuple[tuple[float, ...], ...] = ()

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        states = {name: init_state(name, values) for name, values in parameters.items()}
        return cls(0, parameters, states, best_parameters=parameters)

    @classmethod
    def from_checkpoint(cls, path: PathLike, settings: dict[str, Any]) -> Self:
        header, arrays = read_archive(path, "checkpoint")
        try:
            changed = [name for name in settings if header["settings"][name] != settings[name]]
            parameters = _extract_group(arrays, "parameters")
            state = cls(
                header["step"],
                parameters,
                optimiser_states={name: _extract_group(arrays, name) for name in parameters},
                best_parameters=_extract_group(arrays, "best"),
                losses=tuple(header["losses"]),
                history=tuple(map(tuple, header["history"])),
            )
        except (KeyError, TypeError) as error:
            raise make_file_error(path, "checkpoint", error) from error
        if changed:
            raise ValueError(
                f"The checkpoint {path} is from a run with different {', '.join(changed)}. "
                "Pass that run's arguments to resume it, or delete the file to restart."
            )
        return state

    def save_checkpoint(self, path: PathLike, settings: dict[str, Any]) -> None:
        groups = {"parameters": self.parameters, "best": self.best_parameters}
        arrays = {
            f"{prefix}.{name}": array
            for prefix, group in (groups | self.optimiser_states).items()
            for name, array in group.items()
        }
        header = {"step": self.step, "losses": self.losses, "history": self.history}
        write_archive(path, "checkpoint", header | {"settings": settings}, arrays)

    @property
    def best_score(self) -> float:
        return max((row[-1] for row in self.history if np.isfinite(row[-1])), default=-np.inf)

    def record_steps(
        self, parameters: Parameters, states: OptimiserStates, new_losses: list[float]
    ) -> Self:
        step, losses = self.step + len(new_losses), (*self.losses, *new_losses)
        return replace(
            self, step=step, parameters=parameters, optimiser_states=states, losses=losses
        )

    def record_validation(self, score: float) -> Self:
        row = self.step, float(np.mean(self.losses or np.nan)), score
        best = self.parameters if score > self.best_score else self.best_parameters
        return replace(self, best_parameters=best, losses=(), history=(*self.history, row))


def _extract_group(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {key.partition(".")[2]: x for key, x in arrays.items() if key.startswith(f"{prefix}.")}
