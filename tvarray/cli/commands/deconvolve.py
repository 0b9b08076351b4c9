"""``tvarray deconvolve``."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tvarray.api.deconvolve import plan_deconvolution
from tvarray.cli import options
from tvarray.cli.batch_runner import run_batch
from tvarray.cli.image_job import ImageJob, Method, job_options
from tvarray.cli.noise_description import describe_model, describe_noise_or_weight
from tvarray.cli.psf_source import OPTICS, ImagePsf, PsfSource, psf_options
from tvarray.inputs import AxisSpec, ValidatedInput
from tvarray.inverse.diagnostics import DeconvolutionDiagnostics
from tvarray.io.picture import Picture
from tvarray.noise.model import Noise
from tvarray.pipeline.execution import ExecutionPlan


@click.command()
@psf_options
@click.option(
    "--boundary",
    type=click.Choice(["unknown", "wrap"]),
    default="unknown",
    help="Boundary condition for values outside the image.",
)
@options.prior
@options.device
@job_options
def deconvolve(
    psf: tuple[Path, ...],
    beads: tuple[Path, ...],
    boundary: str,
    sigma: float | None,
    model: str | None,
    weight: float | None,
    backend: str | None,
    **arguments: Any,
) -> None:
    """Deconvolve and denoise each INPUT, an image file or a directory, into OUTPUT.

    A PSF from --psf or --beads is resampled to the image's voxel size. A 2-D PSF is applied to each
    plane of a volume. Otherwise the PSF is computed from the options and the file's metadata.
    """
    loaded_model = options.load_prior_model(sigma, model, weight)
    optics = {name: value for name in OPTICS if (value := arguments.pop(name)) is not None}
    source = PsfSource(psf, beads, optics, has_spacing=arguments["spacing"] is not None)

    def get_axis_spec(image: Picture, kernel: ImagePsf) -> AxisSpec:
        axes = [image.axes.index(axis) for axis in kernel.axes]
        spacing = [image.spacing[image.spatial_axes.index(axis)] for axis in kernel.axes]
        time_axis = image.time_axis if weight is None else None  # TV does not couple frames.
        return AxisSpec(image.geometry["channel_axis"], axes, spacing, time_axis)

    def build_plan(
        image: Picture,
        kernel: ImagePsf,
        noise: Noise | None = None,
        diagnostics: DeconvolutionDiagnostics | None = None,
    ) -> ExecutionPlan:
        axis_spec = get_axis_spec(image, kernel)
        validated = ValidatedInput.from_array(
            image.data_with_nan, axis_spec, backend, allow_lazy=True
        )
        return plan_deconvolution(
            validated,
            kernel.values,
            noise,
            weight,
            loaded_model,
            boundary,
            is_noise_estimated=sigma is None,
            diagnostics=diagnostics,
        )

    def select_method(image: Picture, task_bytes: float | None) -> Method:
        kernel, diagnostics = source.build_psf(image), DeconvolutionDiagnostics()
        axis_spec = get_axis_spec(image, kernel)
        noise = options.resolve_noise(image.data_with_nan, sigma, weight, **axis_spec._asdict())
        plan = replace(build_plan(image, kernel, noise, diagnostics), task_bytes=task_bytes)
        strength = describe_noise_or_weight(noise, weight)
        description = f"{kernel.description}; {strength}; {describe_model(plan.job.name, plan)}"
        return Method(
            description, plan.job.name, noise, plan.run_job, psf=kernel, diagnostics=diagnostics
        )

    def estimate_bytes(image: Picture) -> int:
        return build_plan(image, source.build_psf(image)).peak_bytes

    source.inputs.add_paths(options.list_model_files(model))
    callbacks: dict[str, Any] = {"select_method": select_method, "estimate_bytes": estimate_bytes}
    run_batch(ImageJob(**arguments, **callbacks, build_psf=source.build_psf, inputs=source.inputs))
