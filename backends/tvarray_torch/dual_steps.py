"""The TV iteration in place, with a third of the portable code's passes over memory."""

from collections.abc import Sequence

import numpy as np
import torch

from tvarray.backend import Problem, State, Step, convert_per_item, reshape_per_item, slice_axis


def take_steps(
    problem: Problem, state: State, steps: Sequence[Step], active: np.ndarray | None
) -> State:
    """Update the fields of the `active` items as `Backend.dual_steps` does, but not the result."""
    if not steps:
        return state
    is_masked = active is not None and not active.all()
    dual, ahead = (field.clone() if is_masked else field for field in state[:2])
    for step in steps:
        image = _compute_primal(problem, dual if step.averaged else ahead)
        for axis, h in enumerate(problem.spacing, start=2):
            component = slice_axis(ahead[axis - 2], axis, 0, -1)
            component.add_(image.diff(dim=axis), alpha=step.size * problem.step / h)
        _project_in_place(problem, ahead)
        dual.lerp_(ahead, 1 + step.momentum)
        if not step.averaged:
            dual, ahead = ahead, dual
    if active is not None and is_masked:
        mask = convert_per_item(active, problem.image, torch.bool)
        dual, ahead = dual.where(mask, state.dual), ahead.where(mask, state.ahead)
    return State(dual, ahead, state.result)


def _compute_primal(problem: Problem, field: torch.Tensor) -> torch.Tensor:
    divergence = torch.zeros_like(problem.image)
    for axis, h in enumerate(problem.spacing, start=2):
        divergence.add_(field[axis - 2], alpha=1 / h)
        preceding = slice_axis(field[axis - 2], axis, 0, -1)
        slice_axis(divergence, axis, 1, None).sub_(preceding, alpha=1 / h)
    image = divergence.add_(problem.image)  # Adding the large term last rounds it only once.
    if problem.bounds is None:
        return image
    return image.clamp_(*(reshape_per_item(bound, image) for bound in problem.bounds))


def _project_in_place(problem: Problem, field: torch.Tensor) -> None:
    norm = field.square().sum((0, 2) if problem.isotropic else 2, keepdim=True).sqrt_()
    norm.clamp_(min=torch.finfo(norm.dtype).tiny)
    field.mul_((problem.weight / norm).clamp_(max=1))
