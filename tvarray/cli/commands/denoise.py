"""``tvarray denoise``."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

import tvarray as tva
from tvarray.api.assess import estimate_assessment_bytes
from tvarray.api.tv import plan_tv_denoising
from tvarray.cli import options
from tvarray.cli.batch_runner import run_batch
from tvarray.cli.image_job import ImageJob, Method, job_options
from tvarray.cli.memory_budget import MemoryBudget
from tvarray.cli.noise_description import describe_model, describe_noise_or_weight
from tvarray.cli.pixel_maps import PixelMap
from tvarray.cli.sigma_map import plan_sigma_map, read_sigma_map
from tvarray.inputs import AxisSpec, ValidatedInput
from tvarray.io.input_protection import ProtectedInputs
from tvarray.io.picture import Picture
from tvarray.noise.camera_calibration import apply_camera_calibration
from tvarray.pipeline.denoising import plan_denoising
from tvarray.pipeline.execution import ExecutionPlan


@click.command()
@options.prior
@click.option(
    "--gain",
    type=click.FloatRange(0, min_open=True),
    help="Camera gain, in pixel values per photoelectron. --sigma is then the read noise.",
)
@click.option("--offset", type=float, help="Camera dark offset. [default: 0]")
@click.option("--outliers", is_flag=True, help="Replace hot and dead pixels.")
@click.option("--rician", is_flag=True, help="Remove the noise floor of magnitude images (MRI).")
@click.option(
    "--sigma-map",
    type=options.PATH,
    metavar="FILE",
    help="An image of the noise's standard deviation at each pixel, instead of --sigma.",
)
@click.option(
    "--save-sigma-map",
    type=options.PATH,
    metavar="FILE",
    help="Write the noise's standard deviation at each pixel, as float32.",
)
@options.device
@job_options
def denoise(
    sigma: float | None,
    model: str | None,
    weight: float | None,
    gain: float | None,
    offset: float | None,
    outliers: bool,
    rician: bool,
    sigma_map: Path | None,
    backend: str | None,
    **arguments: Any,
) -> None:
    """Denoise each INPUT, an image file or a directory, into OUTPUT.

    PNG, JPEG, TIFF, NPY, NIfTI, Zarr, MRC, HDF5, NRRD and FITS are read and written. CZI, ND2, LIF,
    Imaris, HyperSpy and DICOM are read only. The extension selects the format.
    """
    loaded_model = options.load_prior_model(sigma, model, weight)
    if weight is not None and (gain or outliers or rician):
        raise click.UsageError("--weight cannot be combined with --gain, --outliers or --rician.")
    if offset is not None and gain is None:
        raise click.UsageError("--offset requires --gain.")
    if sigma_map and (sigma is not None or weight is not None):
        raise click.UsageError("--sigma-map cannot be combined with --sigma or --weight.")
    if arguments["save_sigma_map"] and weight is not None:
        raise click.UsageError("--save-sigma-map cannot be combined with --weight.")
    inputs, sigma_file = ProtectedInputs(options.list_model_files(model)), None
    if sigma_map:
        sigma_file = PixelMap.from_file("--sigma-map", sigma_map, MemoryBudget(arguments["memory"]))
        inputs.add_image(sigma_file.image, is_replaceable=False)

    def get_axis_spec(image: Picture, time_axis: int | None) -> AxisSpec:
        return AxisSpec(spacing=image.spacing, time_axis=time_axis, **image.geometry)

    def validate_image(image: Picture, time_axis: int | None) -> ValidatedInput:
        axis_spec = get_axis_spec(image, time_axis)
        return ValidatedInput.from_array(image.data_with_nan, axis_spec, backend, allow_lazy=True)

    def build_plan(image: Picture, noise: tva.Noise | None = None) -> ExecutionPlan:
        if weight is not None:  # TV does not couple frames.
            return plan_tv_denoising(validate_image(image, None), weight)
        validated = validate_image(image, image.time_axis)
        is_estimated = sigma is None and not (gain or sigma_map)
        return plan_denoising(validated, noise, loaded_model, outliers, rician, is_estimated)

    def estimate_bytes(image: Picture) -> int:
        peak_bytes = build_plan(image).peak_bytes
        if not (arguments["report"] or arguments["compare"]):
            return peak_bytes
        default_plan = plan_denoising(validate_image(image, image.time_axis), None, None)
        result_bytes = default_plan.validated.size.nbytes
        return max(peak_bytes, estimate_assessment_bytes(default_plan) + result_bytes)

    def select_method(image: Picture, task_bytes: float | None) -> Method:
        given_sigma = read_sigma_map(sigma_file, image) if sigma_file else sigma
        noise = options.resolve_noise(image.data_with_nan, given_sigma, weight, **image.roles)
        if noise and gain and given_sigma is None:
            noise = apply_camera_calibration(noise, gain, offset or 0.0)
        elif gain:
            noise = tva.Noise(given_sigma, gain=gain, level=offset or 0.0)
        plan = replace(build_plan(image, noise), task_bytes=task_bytes)
        name = plan.job.get_selected_model_name(plan.validated) if noise else plan.job.name
        strength = describe_noise_or_weight(noise, weight)
        description = f"{strength}; {describe_model(name, plan)}"
        # Only the centre of a chunked image is assessed, so full-size noise maps do not apply.
        known_noise = noise if task_bytes is None else sigma
        assess = partial(tva.assess, sigma=known_noise, backend=backend, **image.roles)

        def compute_sigma_map(result: Any) -> Any:
            map_plan = plan_sigma_map(result, noise, get_axis_spec(image, image.time_axis), backend)
            return replace(map_plan, task_bytes=task_bytes).run_job(None)

        return Method(description, name, noise, plan.run_job, assess, compute_sigma_map)

    callbacks: dict[str, Any] = {"select_method": select_method, "estimate_bytes": estimate_bytes}
    run_batch(ImageJob(**arguments, **callbacks, inputs=inputs))
