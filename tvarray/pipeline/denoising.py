"""Assembly of the model, its wrappers and the job that `denoise` runs."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

from tvarray.inputs import Layout, ValidatedInput
from tvarray.models.base import Model
from tvarray.models.denoiser import Denoiser
from tvarray.models.denoising_job import DenoisingJob
from tvarray.models.low_rank.model import LowRankModel
from tvarray.models.pretrained.loading import load_model
from tvarray.models.selection import build_default_model, resolve_model, suits_low_rank
from tvarray.models.wrappers.pyramid import Pyramid
from tvarray.models.wrappers.steep_guard import SteepGuard
from tvarray.pipeline.execution import ExecutionPlan


def plan_denoising(
    validated: ValidatedInput,
    sigma: Any,
    model: Any,
    outliers: bool = False,
    rician: bool = False,
    is_estimated: bool = False,
) -> ExecutionPlan[DenoisingJob]:
    """Validate the arguments of `denoise`. See `DenoisingJob` for `is_estimated`."""
    if rician and validated.layout.is_complex:
        raise ValueError("rician=True requires a magnitude image, got a complex one.")
    denoiser, validated = resolve_model(model, validated.with_sentinel_rule(has_outliers=outliers))
    is_noise_estimated = sigma is None or is_estimated
    build_model = partial(_build_default_denoiser, is_noise_estimated=is_noise_estimated)
    if model is None:
        denoiser = build_model(validated.layout)
    elif isinstance(denoiser, LowRankModel):
        denoiser = replace(denoiser, is_noise_estimated=is_noise_estimated)
    elif isinstance(denoiser, Model) and denoiser.is_adapted and not denoiser.noise_calibration:
        # An adapted model was trained at full resolution only.
        coarse_model = build_default_model(validated.layout).select_primary_model()
        denoiser = SteepGuard(Pyramid(denoiser, coarse_model), load_model("tv"))
    job, validated = DenoisingJob.from_arguments(
        denoiser, validated, sigma, outliers=outliers, rician=rician, is_estimated=is_estimated
    )
    if model is None:
        job = replace(job, build_model=build_model)
    return ExecutionPlan(validated, job)


def _build_default_denoiser(layout: Layout, is_noise_estimated: bool) -> Denoiser:
    denoiser = SteepGuard(Pyramid(build_default_model(layout)), load_model("tv"))
    if not suits_low_rank(layout):
        return denoiser
    low_rank = cast(LowRankModel, load_model("low-rank"))
    return replace(low_rank, fallback=denoiser, is_noise_estimated=is_noise_estimated)
