"""A linear operator supplied by the user."""

import math
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from tvarray.backend import Array, convert_like, get_namespace
from tvarray.inputs import Layout, is_complex
from tvarray.inverse.operators.base import ArrayFunction, Operator, Schedule
from tvarray.tv.scaling import compute_item_rms

ADJOINT_RTOL = 0.01
MAX_POWER_STEPS, MAX_CG_STEPS = 30, 12
#: Relative residual energy at which CG stops. A mask or an orthogonal transform reaches it in one
#: or two steps, and further steps would compute with subnormal numbers, which is slow.
CG_RTOL = 1e-10


def as_function_pair(
    operator: Any, shape: tuple[int, ...], measured: Array
) -> tuple[ArrayFunction, ArrayFunction]:
    """Return (forward, adjoint) between images of `shape` and arrays like `measured`."""
    xp, size = get_namespace(measured), math.prod(measured.shape)
    if isinstance(operator, tuple | list) and len(operator) == 2 and all(map(callable, operator)):
        forward = _with_shape(operator[0], measured.shape, "operator")
        return forward, _with_shape(operator[1], shape, "adjoint")
    if len(getattr(operator, "shape", ())) != 2:
        raise TypeError(
            "operator must be a matrix, a LinearOperator or a pair of functions (forward, "
            f"adjoint), got {type(operator).__name__}."
        )
    if tuple(operator.shape) != (size, math.prod(shape)):
        raise ValueError(
            f"operator must have shape {(size, math.prod(shape))} to map an image of shape "
            f"{shape} to {size} measurements, got {tuple(operator.shape)}."
        )
    if hasattr(operator, "rmatvec"):
        forward, adjoint = operator.matvec, operator.rmatvec
    else:
        forward, adjoint = operator.__matmul__, operator.conj().T.__matmul__
    return (
        _with_shape(lambda image: forward(xp.reshape(image, (-1,))), measured.shape, "operator"),
        _with_shape(lambda values: adjoint(xp.reshape(values, (-1,))), shape, "adjoint"),
    )


class UserOperator(Operator):
    """Adapts (forward, adjoint) to packed arrays. It may mix items, so a batch is one problem.

    For real images it takes the real part of the adjoint. It is divided by `norm`, so that the
    solvers' sums neither overflow nor underflow.
    """

    #: Only the prior fills the null space of an undersampling operator, which takes many steps.
    #: They also fit more noise, which the higher penalty prevents.
    schedule = Schedule(20, 14, 0.6, penalty=0.37)
    warmup_step_count = 15

    def __init__(
        self,
        forward: ArrayFunction,
        adjoint: ArrayFunction,
        layout: Layout,
        data_layout: Layout,
        prototype: Array,
    ) -> None:
        self._forward, self._adjoint = forward, adjoint
        self._layout, self._data_layout = layout, data_layout
        # Sampled on the host, so that it is identical on every device.
        probe = np.random.default_rng(0).standard_normal(prototype.shape, np.float32)
        self._probe = convert_like(probe, prototype)
        self._check_adjoint()
        self.norm = math.sqrt(self._estimate_max_eigenvalue())

    def forward(self, image: Array) -> Array:
        return _pack_like(self._call_forward(image), self._data_layout, image) / self.norm

    def adjoint(self, values: Array) -> Array:
        return self._call_adjoint(self._data_layout.unpack_image(values)) / self.norm

    def compute_coverage(self) -> np.ndarray:
        xp, probe = get_namespace(self._probe), self._probe
        normal = self.adjoint(self.forward(probe))
        return np.array([float(xp.sum(probe * normal) / xp.sum(probe * probe))])

    def count_cg_steps(self, accuracy: int) -> int:
        return min(super().count_cg_steps(accuracy), MAX_CG_STEPS)

    def has_converged(self, energy: Array, initial: Array) -> bool:
        return bool(get_namespace(energy).all(energy <= CG_RTOL * initial))

    def sum_per_problem(self, image: Array) -> Array:
        xp = get_namespace(image)
        return xp.reshape(xp.sum(image), (1,))

    def _estimate_max_eigenvalue(self) -> float:
        """Power iteration on ``HᵀH``. It converges from below, so a margin is added."""
        vector, value = self._probe / compute_batch_rms(self._probe), 0.0
        for _ in range(MAX_POWER_STEPS):
            vector = self._call_adjoint(self._call_forward(vector))
            previous, value = value, compute_batch_rms(vector)
            if value - previous <= 1e-3 * value:
                break
            vector = vector / value
        return 1.1 * value

    def _check_adjoint(self) -> None:
        """Check ``⟨H x, H z⟩ = ⟨x, HᵀH z⟩`` on all pairs of two probe images."""
        xp = get_namespace(self._probe)
        images = self._probe, xp.abs(xp.flip(self._probe))
        values = [self._call_forward(image) for image in images]
        normals = [self._call_adjoint(value) for value in values]
        norms = [math.sqrt(_compute_real_dot(value, value)) for value in values]
        if not 0 < norms[0] < math.inf:
            raise ValueError(
                f"operator must return finite values that are not all zero, got norm {norms[0]}."
            )
        for i, j in combinations_with_replacement(range(2), 2):
            expected = _compute_real_dot(values[i], values[j])
            actual = _compute_real_dot(images[i], normals[j])
            if not abs(expected - actual) <= ADJOINT_RTOL * norms[i] * norms[j]:
                raise ValueError(
                    f"The adjoint is wrong: <H x, y> is {expected:.6g}, but <x, adjoint(y)> is "
                    f"{actual:.6g}. Check its scale, its conjugation, and that it flips a kernel."
                )

    def _call_forward(self, packed: Array) -> Array:
        return self._forward(self._layout.unpack_image(packed))

    def _call_adjoint(self, values: Array) -> Array:
        return _pack_like(self._adjoint(values), self._layout, self._probe)


def _pack_like(values: Array, layout: Layout, prototype: Array) -> Array:
    xp = get_namespace(values)
    if is_complex(values) != layout.is_complex:
        values = xp.real(values) if is_complex(values) else values + 0j
    return xp.astype(layout.pack_image(values), prototype.dtype, copy=False)


def compute_batch_rms(image: Array) -> float:
    return float(compute_item_rms(image[None, ...])[0])


def _compute_real_dot(left: Array, right: Array) -> float:
    xp = get_namespace(left)
    if is_complex(left):
        return float(xp.real(xp.sum(xp.conj(left) * right)))
    return float(xp.sum(left * right))


def _with_shape(function: ArrayFunction, shape: tuple[int, ...], name: str) -> ArrayFunction:
    def wrapper(values: Array) -> Array:
        result = function(values)
        if math.prod(result.shape) != math.prod(shape):
            raise ValueError(
                f"The {name} must return shape {tuple(shape)}, got {tuple(result.shape)}."
            )
        return get_namespace(result).reshape(result, tuple(shape))

    return wrapper
