"""The records that the algorithms and the backends exchange.

Images are laid out as ``(items, channels, *grid)``, and fields as ``(len(grid), items, channels,
*grid)``. An item is one image of a batch. Items are independent and channels are coupled. All
arrays of one call are non-empty and share one dtype, float32 or float64.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tvarray.backend.arrays import Array


@dataclass(frozen=True)
class Problem:
    """Minimise ``½‖u − image‖² + Σ weight·|∇u|`` for each item, within `bounds`.

    Attributes
    ----------
    image : (items, channels, *grid)
    weight : (items or 1, 1, *grid), or with ones in place of the whole grid
    spacing : the step of each grid axis. An infinite step leaves that axis uncoupled.
    isotropic : whether ``|·|`` is Euclidean over axes and channels, or only over channels
    bounds : the lower and the upper bound, each (items,), or None
    """

    image: Array
    weight: Array
    spacing: tuple[float, ...]
    isotropic: bool = True
    bounds: tuple[Array, Array] | None = None

    @property
    def mapped(self) -> bool:
        """Whether the weight has a value for each pixel."""
        return any(length > 1 for length in self.weight.shape[2:])

    @property
    def step(self) -> float:
        """The largest step size that guarantees FISTA converges: 1 / a bound on ``‖∇‖²``."""
        return 1 / sum(4 / h**2 for h in self.spacing)


class Step(NamedTuple):
    """One step on the dual: ``new = project(ahead + size · Problem.step · ∇u)``.

    With `momentum` β ≥ 0 this is a FISTA step: ``u`` is the primal image of `ahead`, `ahead`
    becomes ``new + β·(new − dual)``, and `dual` becomes ``new``. With −1 < β < 0 the step is
    *averaged*: the two fields swap those three roles, so `dual` is a running mean of `ahead`.
    """

    size: float
    momentum: float

    @property
    def averaged(self) -> bool:
        return self.momentum < 0


class State(NamedTuple):
    """The TV iterate. Both fields are zero at the far edge of each component's axis.

    Attributes
    ----------
    dual : the feasible field
    ahead : the field from which the next step starts. Initially it equals `dual`.
    result : ``clip(image + div dual, bounds)``, as of the last call to `Backend.dual_steps`
    """

    dual: Array
    ahead: Array
    result: Array


class Gate(NamedTuple):
    """The inputs that modulate a layer's thresholds by the local activity.

    Attributes
    ----------
    activity : (items, gates, rows, columns), on the grid of the dual
    spread : (filters, gates), maps the activity to each filter's threshold
    gather : (gates, filters), maps the magnitudes of the layer's responses to new activity
    """

    activity: Array
    spread: Array
    gather: Array


class Layer(NamedTuple):
    """The outputs of `Backend.layer`.

    Attributes
    ----------
    dual : `preactivation`, clipped
    activity : ``gate.activity + gate.gather @ |preactivation|``, or None without a gate
    preactivation : the dual before clipping, which the backward pass needs
    """

    dual: Array
    activity: Array | None
    preactivation: Array | None


class LayerParams(NamedTuple):
    """The weights of one layer.

    Attributes
    ----------
    analysis, synthesis : (filters, channels, size, size)
    threshold : (filters,)
    spread, gather : as in `Gate`, or None without gates
    blur : (gates, gates, 3, 3), or None without gates
    momentum : the factor by which the new dual is extrapolated, or None for no extrapolation
    """

    analysis: Array
    synthesis: Array
    threshold: Array
    spread: Array = None
    gather: Array = None
    blur: Array = None
    momentum: float | None = None


class LayerState(NamedTuple):
    """The state passed between layers. A dual of None is zero; no `activity` means no gates.

    Attributes
    ----------
    ahead : the `dual`, extrapolated
    blurred, preactivation : the gate's input activity and the dual before clipping,
        which the backward pass needs
    """

    image: Array
    activity: Array = None
    dual: Array = None
    ahead: Array = None
    blurred: Array = None
    preactivation: Array = None
