"""Progress reports from long computations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar


@dataclass(frozen=True)
class Progress:
    """The progress of a computation.

    Parameters
    ----------
    step : int
        The number of completed steps.
    total : int or None
        The number of planned steps, or None if a stopping test ends the computation.
    figures : dict
        Monitored values, such as ``"loss"`` or ``"residual"``.

    Examples
    --------
    >>> import tvarray as tva
    >>> _ = tva.denoise_tv([0.0, 1.0], 0.1, progress=print)
    Progress(step=16, total=None, figures={})
    """

    step: int
    total: int | None
    figures: dict[str, float] = field(default_factory=dict)


ProgressCallback: TypeAlias = Callable[[Progress], None]
Report = TypeVar("Report")


class ProcessLocalCallback(Generic[Report]):
    """A callback for Dask tasks. It is pickled as None, so other processes do not report."""

    def __init__(self, callback: Callable[[Report], None]) -> None:
        self._callback = callback

    def __call__(self, report: Report) -> None:
        self._callback(report)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()
