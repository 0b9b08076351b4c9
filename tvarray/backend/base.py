"""The backend primitives. Their portable implementations are also their specification."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from tvarray.backend import correlation, gating, stencil
from tvarray.backend.arrays import (
    Array,
    concatenate_flat,
    convert_like,
    convert_per_item,
    get_namespace,
    pad_axis,
    reshape_per_item,
    slice_axis,
    sum_per_item,
    use_device_of,
)
from tvarray.backend.records import Gate, Layer, LayerParams, LayerState, Problem, State, Step


class Differentiable(Protocol):
    """A function of arrays with its own backward pass, both written in any backend's primitives."""

    def forward(
        self, backend: "Backend", arrays: Sequence[Array], tape: list[Array] | None
    ) -> Array:
        """Return the result. Append to `tape` the arrays, or None, that `backward` needs."""

    def backward(
        self,
        backend: "Backend",
        arrays: Sequence[Array],
        tape: Sequence[Array],
        grad_result: Array,
        needs_grad: Sequence[bool],
    ) -> list[Array]:
        """Return each array's gradient, or None if not needed. `grad_result` may be overwritten."""


class Backend:
    """The arithmetic of every algorithm, on the Array API.

    A primitive does a fixed amount of work and has no stopping test or other policy. This class is
    the fallback for any array library, and the reference for subclasses, which override the methods
    that they can accelerate. Shapes follow `tvarray.backend.records`. Arguments may have any
    strides, and are not modified unless a method says so.

    Examples
    --------
    >>> import tvarray as tva
    >>> class MyBackend(tva.Backend):
    ...     name = "mine"
    >>> tva.solve_tv([0.0, 1.0], 0.1, backend=MyBackend()).backend
    'mine'
    """

    name = "portable"
    #: The peak memory of `dual_steps`, in fields the size of the dual.
    fields_held = 8
    #: Whether an array that needs no gradient goes to the backend of its device, if there is one.
    defers_to_device = False
    #: Whether NumPy arrays are copied to a device, which may have less memory than the host.
    offloads = False
    #: Whether to keep a network's weights on the device between calls.
    caches_weights = False
    #: The maximum pixel count of a batch of small images. The default fits a CPU cache.
    batch_pixels = 2**17
    #: The minimum number of TV steps between gap checks: about four times the cost of a check.
    check_steps = 8

    @property
    def threads(self) -> int:
        """The number of CPU threads available for work on host arrays."""
        return 1

    def single_threaded(self) -> "Backend":
        """Return the backend for a task that runs concurrently with others."""
        return self

    def repeated(self, function: Callable[[Array], Sequence[Array]]) -> Callable[[Array], Array]:
        """Prepare `function` for many calls on vectors of one size and dtype.

        It must run the same operations on each call, with no host transfers. Its results are
        flattened into one vector, which the next call may overwrite.
        """
        return lambda vector: concatenate_flat(function(vector))

    def replayed(
        self, key: Hashable, function: Callable[[Array], Sequence[Array]], array: Array
    ) -> Sequence[Array]:
        """Return the arrays of ``function(array)``, possibly converted to the dtype of `array`.

        Calls with an equal `key` must run the same operations, with no host transfers after the
        first call.
        """
        return function(array)

    def run_differentiable(self, function: Differentiable, arrays: Sequence[Array]) -> Array:
        """Return ``function.forward``. A backend with autograd may register ``backward`` for it."""
        return function.forward(self, arrays, None)

    def matmul(self, left: Array, right: Array) -> Array:
        """Return ``left @ right`` inside `repeated` or `replayed`. Batch sizes must be equal."""
        return left @ right

    def sort(self, rows: Array) -> Array:
        """Sort short, NaN-free `rows` along the last axis, inside `repeated` or `replayed`."""
        return get_namespace(rows).sort(rows, axis=-1, stable=False)

    # Memory

    def scope(self, array: Array) -> AbstractContextManager[object]:
        """Return a context for work on `array`, which restores the device state on exit."""
        return use_device_of(array)

    def asarray(self, array: Array) -> Array:
        """Return `array` on this backend's device and in its layout, or raise TypeError."""
        return array

    def free_memory(self) -> float:
        """Return the bytes that can still be allocated, or infinity if that is unknown."""
        return math.inf

    def layer_planes(self, state: int, window: int) -> int:
        """Return the peak plane count of `layer`, given `state` planes and `window` taps."""
        return 6 * state + 2 * window

    # Operators

    def extremes(self, image: Array) -> Array:
        """Return the minimum and maximum of each item, (2, items). NaN propagates."""
        xp, axes = get_namespace(image), tuple(range(1, image.ndim))
        return xp.stack([xp.min(image, axis=axes), xp.max(image, axis=axes)])

    def gradient(self, image: Array, spacing: Sequence[float]) -> Array:
        """Return the field of forward differences over `spacing`, zero at the far edges."""
        return stencil.compute_gradient(image, spacing)

    def divergence(self, field: Array, spacing: Sequence[float]) -> Array:
        """Return the negative adjoint of `gradient`, which ignores the field's far edges."""
        return stencil.compute_divergence(stencil.clear_far_edges(field), spacing)

    def project_ball(self, field: Array, radius: Array, isotropic: bool) -> Array:
        """Scale each vector of `field` to a norm of at most `radius`, shaped like a weight."""
        return stencil.project_ball(field, radius, isotropic)

    # Total variation

    def dual_state(self, problem: Problem, start: Array | None) -> State:
        """Return an initial state: zero, or the feasible field nearest to `start`."""
        xp = get_namespace(problem.image)
        if start is None:
            dual = xp.stack([xp.zeros_like(problem.image)] * len(problem.spacing))
        else:
            cleared = stencil.clear_far_edges(start)
            dual = self.project_ball(cleared, problem.weight, problem.isotropic)
        return State(dual, 1.0 * dual, xp.zeros_like(problem.image))

    def dual_steps(
        self,
        problem: Problem,
        state: State,
        steps: Sequence[Step],
        active: np.ndarray | None = None,
    ) -> tuple[State, Array]:
        """Take the `steps`, then compute the sums for the duality gap.

        Parameters
        ----------
        state : may be overwritten, so use only the state that is returned.
        steps : either all averaged or all FISTA. May be empty.
        active : (items,) booleans on the host, by default all true. The other items keep their
            dual and their result, and their sums are undefined.

        Returns
        -------
        state
        sums : (5, items). With ``u = state.result`` and ``v = state.dual``, the gap
            ``Σ weight·|∇u| − ⟨∇u, v⟩``, the penalty ``Σ weight·|∇u|``, ``‖u − image‖²``,
            ``‖u‖²`` and ``‖v‖²``.
        """
        xp = get_namespace(problem.image)
        dual, ahead, _ = state
        for step in steps:
            image = stencil.compute_primal(problem, dual if step.averaged else ahead)
            ascended = ahead + step.size * problem.step * self.gradient(image, problem.spacing)
            projected = self.project_ball(ascended, problem.weight, problem.isotropic)
            extrapolated = projected + step.momentum * (projected - dual)
            dual, ahead = (extrapolated, projected) if step.averaged else (projected, extrapolated)
        updated = State(dual, ahead, stencil.compute_primal(problem, dual))
        if active is not None and not active.all():
            mask = convert_per_item(active, problem.image, xp.bool)
            updated = State(*(xp.where(mask, *pair) for pair in zip(updated, state, strict=True)))
        gradient = self.gradient(updated.result, problem.spacing)
        return updated, stencil.compute_gap_sums(problem, updated.dual, updated.result, gradient)

    # The hybrid trainer. With ``u = image + div dual``, the vertex of an isotropic, unbounded
    # problem is ``weight · ∇u / |∇u|``, and zero where ``∇u`` is.

    def vertex_curvature(self, problem: Problem, dual: Array) -> Array:
        """Return ``‖div(vertex − dual)‖²`` for each item."""
        vertex = stencil.compute_vertex(problem, dual)
        direction = stencil.compute_divergence(vertex - dual, problem.spacing)
        return sum_per_item(direction * direction)

    def vertex_step(self, problem: Problem, dual: Array, fraction: float) -> tuple[Array, ...]:
        """Move `dual`, which may be overwritten, a `fraction` of the way to its vertex.

        Returns
        -------
        dual : the updated dual, to which the other results refer
        variation : ``|∇u|``, (items, 1, *grid), summed over the grid unless `problem.mapped`
        sums : (2, items), ``⟨∇u, dual⟩`` and ``‖div dual‖²``
        """
        xp = get_namespace(dual)
        dual = dual + fraction * (stencil.compute_vertex(problem, dual) - dual)
        residual = stencil.compute_divergence(dual, problem.spacing)
        gradient = stencil.compute_gradient(problem.image + residual, problem.spacing)
        variation = stencil.compute_magnitude(gradient, isotropic=True)[0, ...]
        if not problem.mapped:
            variation = reshape_per_item(sum_per_item(variation), variation)
        sums = sum_per_item(xp.sum(gradient * dual, axis=0)), sum_per_item(residual * residual)
        return dual, variation, xp.stack(sums)

    def project_psd(self, matrix: Array) -> Array:
        """Return a factor ``R``, (n, n), where ``R Rᵀ`` is the nearest semidefinite matrix.

        The columns are in ascending order of norm, so the non-zero ones come last.
        """
        xp = get_namespace(matrix)
        eigenvalues, eigenvectors = xp.linalg.eigh(matrix)
        return eigenvectors * xp.sqrt(xp.where(eigenvalues > 0, eigenvalues, 0.0))

    # The local weight model

    def gradient_energy(self, image: Array, spacing: Sequence[float]) -> Array:
        """Return ``|∇image|²``, summed over the channels: (items, 1, *grid)."""
        xp, gradient = get_namespace(image), self.gradient(image, spacing)
        return xp.sum(xp.sum(gradient * gradient, axis=0), axis=1, keepdims=True)

    def smooth(self, image: Array, axis: int, taps: Array) -> Array:
        """Correlate `image` along `axis` with an odd number of `taps`, repeating its edges."""
        xp, length, tap_count = get_namespace(image), image.shape[axis], taps.shape[0]
        indices = np.pad(np.arange(length), tap_count // 2, mode="edge")
        extended = xp.take(image, convert_like(indices, image, xp.int32), axis=axis)
        return sum(taps[i] * slice_axis(extended, axis, i, i + length) for i in range(tap_count))

    def ramp_sum(self, energies: Array, slopes: Array, heights: Array) -> Array:
        """Return ``max(0, heights · (clip(slopes @ (energies^¼, 1), 0, 1), 1))`` at each pixel.

        `energies` is (items, features, *grid), `slopes` (ramps, features + 1), `heights`
        (ramps + 1,), and the result (items, 1, *grid).
        """
        xp, (item_count, feature_count, *grid) = get_namespace(energies), energies.shape
        roots = xp.sqrt(xp.sqrt(xp.reshape(energies, (item_count, feature_count, -1))))
        ramps = xp.clip(slopes[:, :-1] @ roots + slopes[:, -1:], 0.0, 1.0)
        total = heights[None, :-1] @ ramps + heights[-1]
        return xp.reshape(xp.where(total > 0, total, 0.0), (item_count, 1, *grid))

    # The filter network. A bank is (filters, channels, size, size); an image (items, channels,
    # height, width) has a dual (items, filters, height − size + 1, width − size + 1).

    def analyse(self, image: Array, bank: Array, onto: Array | None = None) -> Array:
        """Return the valid correlation of `image` with each filter, added to the dual `onto`."""
        responses = correlation.correlate_valid(image, bank)
        return responses if onto is None else onto + responses

    def synthesise(self, dual: Array, bank: Array, onto: Array | None = None) -> Array:
        """Return the adjoint of `analyse`, added to the image `onto`."""
        image = correlation.correlate_adjoint(dual, bank)
        return image if onto is None else onto + image

    def filter_gradient(self, image: Array, dual: Array) -> Array:
        """Return the gradient of ``⟨analyse(image, bank), dual⟩`` with respect to the bank."""
        return correlation.compute_filter_gradient(image, dual)

    def blur(self, activity: Array, bank: Array) -> Array:
        """Return `synthesise` with a 3×3 `bank`, cropped to the size of `activity`."""
        return self.asarray(self.synthesise(activity, bank)[..., 1:-1, 1:-1])

    def combine(self, a: float, first: Array, b: float, second: Array) -> Array:
        """Return ``a·first + b·second``."""
        return a * first + b * second

    def layer(
        self,
        image: Array,
        bank: Array,
        dual: Array | None,
        threshold: Array,
        gate: Gate | None,
        keep: bool,
    ) -> Layer:
        """Clip the preactivation ``z = analyse(image, bank, dual)`` to each filter's limit.

        The limit is `threshold`, (filters,), times ``1 + h / √(1 + h²)`` if there is a `gate`,
        where ``h = spread @ activity``. Unless `keep` is set, `dual` and the activity may be
        overwritten, and the result may omit `z`.
        """
        xp, z = get_namespace(image), self.analyse(image, bank, dual)
        limit, activity = threshold[:, None, None], None
        if gate is not None:
            limit = limit * gating.compute_threshold_scale(gate)[0]
            activity = gate.activity + gating.mix_planes(gate.gather, xp.abs(z))
        return Layer(xp.minimum(xp.maximum(z, -limit), limit), activity, z)

    def advance(
        self, state: LayerState, params: LayerParams, onto: Array | None, keep: bool
    ) -> LayerState:
        """Run one complete layer, and add its synthesis to the image `onto`.

        Unless `keep` is set, the duals of `state` may be overwritten, and the result may omit
        `blurred` and `preactivation`.
        """
        blurred = gate = None
        if state.activity is not None:
            blurred = self.blur(state.activity, params.blur)
            gate = Gate(blurred, params.spread, params.gather)
        dual, activity, z = self.layer(
            state.image, params.analysis, state.ahead, params.threshold, gate, keep
        )
        ahead, beta = dual, params.momentum
        if beta is not None:
            previous = (0.0, dual) if state.dual is None else (-beta, state.dual)
            ahead = self.combine(1 + beta, dual, *previous)
        image = self.synthesise(ahead, params.synthesis, onto)
        return LayerState(image, activity, dual, ahead, blurred, z)

    def overlap(self, slabs: Array, items: int, onto: Array | None = None) -> Array:
        """Sum the planes that adjacent slabs have in common, and add `onto`.

        `slabs` is (items · slabs, channels, rows, columns), and may be overwritten. The second half
        of a slab's channels overlaps the first half of the next slab's. The map is self-adjoint.
        """
        xp = get_namespace(slabs)
        halves = xp.reshape(slabs, (items, slabs.shape[0] // items, 2, -1))
        first, second = halves[:, :, 0, :], halves[:, :, 1, :]
        sums = pad_axis(first, 1, 0, 1) + pad_axis(second, 1, 1, 0)
        result = xp.reshape(xp.stack([sums[:, :-1, :], sums[:, 1:, :]], axis=2), slabs.shape)
        return result if onto is None else onto + result

    def frame(self, planes: Array) -> Array:
        """Extend the last two axes by one zero on each side."""
        return pad_axis(pad_axis(planes, -1, 1, 1), -2, 1, 1)

    def layer_gradient(
        self,
        z: Array,
        threshold: Array,
        gate: Gate | None,
        grad_dual: Array,
        grad_activity: Array | None,
    ) -> tuple[Array, Array, Gate | None]:
        """Backpropagate through `layer`, and return the gradients of `z`, `threshold` and `gate`.

        `grad_dual` may be overwritten.
        """
        xp, limit = get_namespace(z), threshold[:, None, None]
        scale, derivative = (1.0, None) if gate is None else gating.compute_threshold_scale(gate)
        grad_z = xp.where(xp.abs(z) < limit * scale, grad_dual, 0.0)
        grad_limit = (grad_dual - grad_z) * xp.sign(z)
        grad_threshold = xp.sum(grad_limit * scale, axis=(0, 2, 3))
        if gate is None:
            return grad_z, grad_threshold, None
        grad_logit = grad_limit * limit * derivative
        grad_gate = Gate(
            activity=grad_activity + gating.mix_planes(gate.spread.T, grad_logit),
            spread=gating.compute_mix_gradient(gate.activity, grad_logit),
            gather=gating.compute_mix_gradient(xp.abs(z), grad_activity),
        )
        grad_magnitude = gating.mix_planes(gate.gather.T, grad_activity)
        return grad_z + xp.sign(z) * grad_magnitude, grad_threshold, grad_gate
