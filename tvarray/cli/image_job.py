"""Processing of one image: validate the output, compute the result, and write it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import click

from tvarray.arrays import limit_sample_counts
from tvarray.cli import options
from tvarray.cli.console import print_status, show_progress
from tvarray.cli.memory_budget import MemoryBudget, budget_options, report_task_progress
from tvarray.cli.pixel_maps import PixelMap, add_mask, add_nodata, mask_options
from tvarray.cli.provenance import build_provenance, serialise_command
from tvarray.cli.psf_source import ImagePsf
from tvarray.cli.report import describe_fit, serialise_assessment, serialise_fit
from tvarray.cli.sigma_map import wrap_sigma_map
from tvarray.cli.tasks import Task
from tvarray.inverse.diagnostics import DeconvolutionDiagnostics
from tvarray.io import history
from tvarray.io.input_protection import ProtectedInputs
from tvarray.io.output import OutputTarget
from tvarray.io.output_dtype import require_finite_result, select_output_dtype
from tvarray.io.picture import Picture
from tvarray.io.validation import SeriesSelector
from tvarray.noise.model import Noise
from tvarray.pipeline.assessment import Assessment
from tvarray.storage.chunk_store import spill_result

#: Images up to this size are read and written while another is processed.
MAX_OVERLAP_BYTES = 2**25
#: One image is being read, one processed and two written.
IN_FLIGHT_COUNT = 4
#: An error of this size in a memory estimate is irrelevant under the default limit.
NEGLIGIBLE_BYTES = 2**23
#: The number of values at the centre of a chunked image that are assessed.
MAX_ASSESSED_SIZE = 2**18
#: The default denoiser, which `assess` compares with, needs long runs of frames. Space is cropped
#: first, down to `MIN_ASSESSED_SIDE`.
MAX_ASSESSED_FRAME_COUNT, MIN_ASSESSED_SIDE = 600, 16


class Method(NamedTuple):
    """How to restore one image: ``run(progress=...)``, then ``assess(data, result)``."""

    description: str
    model: str
    noise: Noise | None
    run: Callable[..., Any]
    assess: Callable[[Any, Any], Assessment] | None = None
    #: Takes the result, and returns the noise's standard deviation at each pixel.
    compute_sigma_map: Callable[[Any], Any] | None = None
    psf: ImagePsf | None = None
    #: Is filled in as the result is computed.
    diagnostics: DeconvolutionDiagnostics | None = None


#: Writes a result, and returns a status message.
PendingWrite: TypeAlias = Callable[[], str]

job_options = options.combine_options(
    click.argument("sources", metavar="INPUT...", type=options.PATH, nargs=-1, required=True),
    click.argument("target", metavar="OUTPUT", type=click.Path()),
    budget_options,
    options.axes,
    options.spacing,
    options.series,
    mask_options,
    click.option("--stack", is_flag=True, help="Read the inputs as the slices of one volume."),
    click.option("--recursive", is_flag=True, help="Include subdirectories."),
    click.option("--float", "as_float", is_flag=True, help="Write floating point, unrounded."),
    click.option(
        "--keep-type",
        is_flag=True,
        help="Round and clip to the input's dtype. [default: if the added error is negligible]",
    ),
    click.option(
        "--compare",
        type=options.PATH,
        metavar="PNG",
        help="Draw the input beside the result, with the lost structure or the PSF.",
    ),
    click.option(
        "--report",
        type=options.PATH,
        metavar="FILE",
        help="Write each image's outcome, model, noise and assessment to a .json or a .csv.",
    ),
    options.overwrite,
    click.option("--skip-existing", is_flag=True, help="Skip inputs whose output exists."),
)


@dataclass(frozen=True)
class PreparedTask:
    """An `image` without overrides, and a validated `output` that omits the `dropped` metadata."""

    task: Task
    image: Picture
    output: OutputTarget
    dropped: tuple[str, ...]
    is_chunked: bool
    can_overlap: bool


@dataclass(frozen=True)
class ImageJob:
    """The values of `job_options`, and the steps that apply them to one image."""

    sources: tuple[Path, ...]
    target: str
    axes: str | None
    spacing: tuple[float, ...] | None
    series: SeriesSelector
    mask: Path | None
    nodata: tuple[float, ...]
    stack: bool
    recursive: bool
    as_float: bool
    keep_type: bool
    compare: Path | None
    report: Path | None
    overwrite: bool
    skip_existing: bool
    memory: float | None
    scheduler: str | None
    #: Takes an image and the bytes available to each Dask task, or None if it is not chunked.
    select_method: Callable[[Picture, float | None], Method]
    #: Returns the peak memory for processing an image without chunking.
    estimate_bytes: Callable[[Picture], int]
    #: The files that options read. Each input is added to it.
    inputs: ProtectedInputs
    save_sigma_map: Path | None = None
    save_psf: Path | None = None
    #: Returns the PSF for an image, if the job is a deconvolution.
    build_psf: Callable[[Picture], ImagePsf] | None = None
    command: dict[str, Any] = field(default_factory=serialise_command)

    def __post_init__(self) -> None:
        if self.overwrite and self.skip_existing:
            raise click.UsageError("--overwrite cannot be combined with --skip-existing.")
        if self.as_float and self.keep_type:
            raise click.UsageError("--float cannot be combined with --keep-type.")
        if self.stack and self.recursive:
            raise click.UsageError("--stack cannot be combined with --recursive.")

    @cached_property
    def budget(self) -> MemoryBudget:
        return MemoryBudget(self.memory, self.scheduler)

    @cached_property
    def mask_file(self) -> PixelMap | None:
        return PixelMap.from_file("--mask", self.mask, self.budget) if self.mask else None

    @property
    def extra_outputs(self) -> dict[str, Path]:
        """The files other than results that the run writes, by option."""
        paths = {"--compare": self.compare, "--save-sigma-map": self.save_sigma_map}
        paths |= {"--save-psf": self.save_psf, "--report": self.report}
        return {name: path for name, path in paths.items() if path}

    def prepare_task(self, task: Task, image: Picture) -> PreparedTask | None:
        """Validate the output and the memory, and load a small image. Return None to skip it."""
        image = add_nodata(image, self.nodata)
        header = self._make_input(image.drop_values())
        template = self._make_output_template(image.drop_values())
        output = OutputTarget(task.output_path, self.overwrite, self.skip_existing, self.inputs)
        if self.skip_existing and output.exists(template):
            return None
        dropped = output.validate_image(template)
        if self.compare:
            options.validate_figure_path("--compare", self.compare, self.overwrite, self.inputs)
        write_bytes = self._estimate_write_bytes(output, template)
        if self.save_sigma_map:
            map_output = self._get_extra_output(self.save_sigma_map)
            map_template = wrap_sigma_map(header.data, header)
            map_output.validate_image(map_template)
            write_bytes = max(write_bytes, map_output.estimate_write_bytes(map_template))
        if self.save_psf and self.build_psf:
            self._get_extra_output(self.save_psf).validate_image(self.build_psf(header).picture)
        # `data` is a copy of `values` if the file has a scale, an alpha channel or missing pixels.
        copy_bytes = 0 if header.data is header.values else header.to_float().nbytes
        io_bytes = image.nbytes + copy_bytes + max(image.read_bytes, write_bytes)
        peak_bytes = io_bytes + self.estimate_bytes(header)
        is_chunked = not self.budget.can_fit(peak_bytes)
        if is_chunked:
            self.budget.require_bytes(write_bytes, f"Writing {output.path}")
            if self.compare and not self.build_psf:  # A deconvolution's figure reads few planes.
                raise ValueError("--compare requires the whole image in memory. Increase --memory.")
        is_small = image.nbytes <= MAX_OVERLAP_BYTES
        can_overlap = is_small and self.budget.can_fit(IN_FLIGHT_COUNT * peak_bytes)
        if can_overlap:
            image = image.load_values(task.source)
        return PreparedTask(task, image, output, dropped, is_chunked, can_overlap)

    def process_task(self, prepared: PreparedTask, label: str, row: dict[str, Any]) -> PendingWrite:
        """Compute the result, and record its provenance in the report's `row`."""

        def select_and_log(image: Picture, task_bytes: float | None) -> Method:
            image = self._make_input(image)
            method = self.select_method(image, task_bytes)
            row.update(self._build_provenance(method), image=str(image))
            description = method.description + (", in chunks" if prepared.is_chunked else "")
            phrases = [str(image), description, *_describe_dropped(prepared.dropped)]
            print_status(f"{label}: {'; '.join(phrases)}")
            return method

        task, output_directory = prepared.task, prepared.output.parent_directory
        if not prepared.is_chunked:
            prepared = replace(prepared, image=prepared.image.load_values(task.source))
            method = select_and_log(prepared.image, None)
            with show_progress(task.name) as progress:
                result = method.run(progress=progress)
            sigma_map = self._compute_sigma_map(method, result)
            return partial(self._write_result, prepared, method, result, sigma_map, row)
        with self.budget.open_chunked(prepared.image, task.source, output_directory) as chunked:
            prepared = replace(prepared, image=chunked.image)
            method = select_and_log(prepared.image, chunked.task_bytes)
            with show_progress(task.name) as progress, report_task_progress(progress):
                result = spill_result(method.run(progress=progress), chunked.scratch_directory)
                if (sigma_map := self._compute_sigma_map(method, result)) is not None:
                    (directory := chunked.scratch_directory / "sigma").mkdir()
                    sigma_map = spill_result(sigma_map, directory)
            # Write now, because the scratch directory is deleted at the end of this block.
            message = self._write_result(prepared, method, result, sigma_map, row)
        return lambda: message

    def _build_provenance(self, method: Method) -> dict[str, Any]:
        provenance = build_provenance(self.command, method.model, method.noise)
        return provenance | ({"psf": method.psf.record} if method.psf else {})

    def _get_extra_output(self, path: Path) -> OutputTarget:
        return OutputTarget(path, self.overwrite, inputs=self.inputs)

    def _make_input(self, image: Picture) -> Picture:
        return add_mask(image.with_overrides(self.axes, self.spacing), self.mask_file)

    def _compute_sigma_map(self, method: Method, result: Any) -> Any:
        compute = method.compute_sigma_map if self.save_sigma_map else None
        return compute(result) if compute else None

    def _make_output_template(self, image: Picture) -> Picture:
        """Apply the overrides, except that `spacing` never replaces a file's own calibration."""
        template = image.with_overrides(self.axes, None if image.voxel else self.spacing)
        return template.to_float() if self.as_float else template

    def _estimate_write_bytes(self, output: OutputTarget, template: Picture) -> int:
        nbytes = output.estimate_write_bytes(template)
        if not nbytes or self.keep_type:
            return nbytes
        widened = template.to_float()
        widened_bytes = output.estimate_write_bytes(widened)
        # Validating the format takes longer than a small overestimate can matter.
        is_negligible = widened_bytes < NEGLIGIBLE_BYTES and self.memory is None
        return widened_bytes if is_negligible or output.can_store(widened) else nbytes

    def _write_result(
        self,
        prepared: PreparedTask,
        method: Method,
        result: Any,
        sigma_map: Any,
        row: dict[str, Any],
    ) -> str:
        source = self._make_input(prepared.image).with_nan()
        require_finite_result(source.data, result)
        if sigma_map is not None:
            sigma_image = wrap_sigma_map(sigma_map, source)
            require_finite_result(source.data, sigma_image.values)
        template, output = self._make_output_template(prepared.image), prepared.output
        if self.as_float or self.keep_type:
            image, dtype_message = template.with_data(result), ""
        else:
            image, dtype_message = select_output_dtype(template, result, output.can_store)
        record = history.build_record(self._build_provenance(method), template.history)
        written = output.write_image(replace(image, history=record))
        row.update(type=written.values.dtype.name, not_kept=list(written.dropped))
        if self.save_sigma_map and sigma_map is not None:
            self._get_extra_output(self.save_sigma_map).write_image(
                replace(sigma_image, history=record)
            )
        if self.save_psf and method.psf:
            psf_image = replace(method.psf.picture, history=record)
            self._get_extra_output(self.save_psf).write_image(psf_image)
        if method.psf:
            summary = self._report_fit(method, source, result, row)
        else:
            summary = self._report_assessment(method, source, result, row, prepared.is_chunked)
        unreported = [name for name in written.dropped if name not in prepared.dropped]
        return "; ".join(filter(None, [dtype_message, *_describe_dropped(unreported), summary]))

    def _report_fit(self, method: Method, source: Picture, result: Any, row: dict[str, Any]) -> str:
        """Add a deconvolution's diagnostics to `row`, draw --compare, and return a summary."""
        assert method.psf is not None
        assert method.diagnostics is not None
        row["fit"], summary = serialise_fit(method.diagnostics), describe_fit(method.diagnostics)
        if self.compare:
            from tvarray.plotting.deconvolution_figure import save_deconvolution_figure

            save_deconvolution_figure(self.compare, source, result, method.psf.values, summary)
        return summary

    def _report_assessment(
        self, method: Method, source: Picture, result: Any, row: dict[str, Any], is_chunked: bool
    ) -> str:
        """Add a denoiser's assessment to `row`, draw --compare, and return a summary."""
        assessment = None
        if method.assess and (self.compare or self.report):
            box = _get_central_box(result.shape, source.time_axis) if is_chunked else ...
            assessment = method.assess(source.data[box], result[box])
            row["assessment"] = serialise_assessment(assessment)
        if self.compare:
            from tvarray.plotting.comparison import save_comparison

            save_comparison(self.compare, source, result, assessment)
        return str(assessment or "")


def _get_central_box(shape: tuple[int, ...], time_axis: int | None) -> tuple[slice, ...]:
    """Return about `MAX_ASSESSED_SIZE` values. Short axes, such as colour, are not cropped."""
    is_cropped = [n > 4 and axis != time_axis for axis, n in enumerate(shape)]
    lengths = [n if is_long else 1 for n, is_long in zip(shape, is_cropped, strict=True)]
    frame_count = 1
    if time_axis is not None:
        min_frame_size = math.prod(min(n, MIN_ASSESSED_SIDE) for n in lengths)
        max_count = max(1, MAX_ASSESSED_SIZE // min_frame_size)
        frame_count = min(shape[time_axis], MAX_ASSESSED_FRAME_COUNT, max_count)
    limits = limit_sample_counts(lengths, MAX_ASSESSED_SIZE // frame_count)
    sides = [
        limits[axis] if is_cropped[axis] else frame_count if axis == time_axis else n
        for axis, n in enumerate(shape)
    ]
    return tuple(slice((n - s) // 2, (n + s) // 2) for n, s in zip(shape, sides, strict=True))


def _describe_dropped(names: Sequence[str]) -> list[str]:
    return [f"not kept: {', '.join(names)}"] if names else []
