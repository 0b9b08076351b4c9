"""Runs a job on each image, overlapping computation with reading and writing."""

import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from tvarray.cli.console import USER_ERRORS, format_error, print_status
from tvarray.cli.image_job import ImageJob, PendingWrite, PreparedTask
from tvarray.cli.report import Report
from tvarray.cli.tasks import Task, build_tasks
from tvarray.io.dispatch import image_exists, is_image_path
from tvarray.io.extensions import detect_format
from tvarray.io.validation import SeriesSelectionError
from tvarray.storage.interrupts import raise_if_interrupted

#: PNG encoding or disk latency can exceed the computation time, so writes run in parallel.
WRITER_COUNT = 2
#: Formats whose pixels may be in other files, which only their metadata names.
LINKING_FORMATS = ("hdf5", "nrrd")


@dataclass
class TaskState:
    """A `task` and its report `row`. `prepared` is None once it is skipped, failed or done."""

    task: Task
    label: str
    prepared: PreparedTask | None = None
    error: Exception | None = None
    row: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def record_step(self) -> Iterator[None]:
        """Add the elapsed time to `row`, and store a user error instead of propagating it."""
        start = time.perf_counter()
        try:
            yield
        except USER_ERRORS as error:
            # The traceback's frames would keep the image in memory.
            self.error, self.prepared = error.with_traceback(None), None
        finally:
            self.row["seconds"] = round(self.row.get("seconds", 0) + time.perf_counter() - start, 4)


def run_batch(job: ImageJob) -> None:
    tasks = build_tasks(job.sources, job.target, job.series, job.stack, job.recursive)
    is_single = len(job.sources) == 1 and tasks[0].source == job.sources[0] and len(tasks) == 1
    _validate_extra_outputs(job, tasks)
    _protect_inputs(job, tasks)
    if job.report and tasks[0].is_target_directory:  # The report may be inside that directory.
        Path(job.target).mkdir(parents=True, exist_ok=True)
    report = Report(job.report, job.overwrite, job.skip_existing)
    try:
        _BatchRunner(job, report, is_single or job.stack).run_tasks(tasks)
    finally:
        report.write_file()
    if failure_count := report.count_outcome("failed"):
        raise click.ClickException(
            f"{failure_count} of {len(report.rows)} files failed. "
            "Pass --skip-existing to retry only those."
        )


def _validate_extra_outputs(job: ImageJob, tasks: list[Task]) -> None:
    """Raise if an option's output file needs a single image, or is also another output."""
    if not job.extra_outputs:
        return
    names = {os.path.realpath(task.output_path): "OUTPUT" for task in tasks}
    for option, path in job.extra_outputs.items():
        if option != "--report" and len(tasks) > 1:
            raise click.UsageError(f"{option} requires one input image, got {len(tasks)}.")
        if (other := names.setdefault(os.path.realpath(path), option)) != option:
            raise ValueError(f"{option} must name a file other than {other}, got {path}.")


def _protect_inputs(job: ImageJob, tasks: list[Task]) -> None:
    """Add every input to `job.inputs` before the first write, so that the order is irrelevant."""
    if job.mask_file:
        job.inputs.add_image(job.mask_file.image, is_replaceable=False)
    if not (job.overwrite or job.skip_existing):  # No file can be replaced.
        return
    for task in tasks:
        for path in task.slices or [task.source]:
            job.inputs.add_paths([path], owner=path)
        if job.overwrite and len(tasks) > 1 and detect_format(task.source) in LINKING_FORMATS:
            with suppress(*USER_ERRORS):  # The task reports its own error.
                job.inputs.add_image(task.open_source())
    if job.report:
        job.inputs.validate_output(job.report)


@dataclass
class _BatchRunner:
    job: ImageJob
    report: Report
    #: With a single image, its error is raised as the command's error.
    is_single_image: bool
    #: The files of the multi-file datasets that already have a task.
    visited_files: set[Path] = field(default_factory=set)
    reserved_outputs: set[Path] = field(default_factory=set)

    def run_tasks(self, tasks: list[Task]) -> None:
        self.reserved_outputs = {task.output_path for task in tasks}
        states = self._prepare_tasks(tasks)
        writes: deque[tuple[TaskState, Future[str]]] = deque()
        try:
            with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(WRITER_COUNT) as writers:
                state = next(states, None)
                while state:
                    raise_if_interrupted()
                    # A large image needs the whole memory budget, and must be written on the main
                    # thread so that SIGINT interrupts the write.
                    is_large = state.prepared is not None and not state.prepared.can_overlap
                    can_overlap = not (self.is_single_image or is_large)
                    prefetch = reader.submit(next, states, None) if can_overlap else None
                    self._wait_for_writes(writes, max_pending=WRITER_COUNT if can_overlap else 0)
                    if (write := self._process_task(state)) and can_overlap:
                        writes.append((state, writers.submit(self._run_write, state, write)))
                    else:
                        self._record_outcome(state, self._run_write(state, write) if write else "")
                    del write  # Release the result before the next image is read.
                    state = prefetch.result() if prefetch else next(states, None)
        finally:
            self._wait_for_writes(writes, max_pending=0)

    def _prepare_tasks(self, tasks: list[Task]) -> Iterator[TaskState]:
        for number, task in enumerate(tasks, start=1):
            if Path(os.path.realpath(task.source)) in self.visited_files:
                continue
            prefix = "" if self.is_single_image else f"[{number}/{len(tasks)}] "
            state = self._prepare_task(task, prefix)
            can_split = task.is_target_directory and task.series is None
            if can_split and isinstance(state.error, SeriesSelectionError):
                self.is_single_image = False
                subtasks = task.split_by_series(state.error.series_count)
                _validate_extra_outputs(self.job, subtasks)
                for subtask in subtasks:
                    yield self._prepare_task(subtask, prefix)
            else:
                yield state

    def _prepare_task(self, task: Task, prefix: str) -> TaskState:
        state = TaskState(task, prefix + task.name)
        with state.record_step():
            if self._should_skip(task):
                return state
            image = task.open_source()
            if self.job.overwrite:
                self.job.inputs.add_image(image)
            if task.is_target_directory:
                task.target.mkdir(parents=True, exist_ok=True)
            if task.is_target_directory and len(image.files) > 1 and is_image_path(task.source):
                # A multi-file dataset has one output, named after its first file.
                self.visited_files.update(image.files)
                state.task = task = replace(task, source=task.source.with_name(image.files[0].name))
            if task.is_numbered and task.output_path in self.reserved_outputs:
                raise ValueError(
                    f"{task.output_path} is the output of another input. Process them separately."
                )
            if not self._should_skip(task):
                state.prepared = self.job.prepare_task(task, image)
        return state

    def _should_skip(self, task: Task) -> bool:
        path = task.output_path
        return self.job.skip_existing and is_image_path(path) and image_exists(path)

    def _process_task(self, state: TaskState) -> PendingWrite | None:
        task, row = state.task, state.row
        row.update(input=str(task.source), series=task.series, output=str(task.output_path))
        row["outcome"] = "interrupted"
        self.report.rows.append(row)
        with state.record_step():
            if state.prepared:
                return self.job.process_task(state.prepared, state.label, row)
        return None

    def _run_write(self, state: TaskState, write: PendingWrite) -> str:
        with state.record_step():
            return write()
        return ""

    def _wait_for_writes(
        self, writes: deque[tuple[TaskState, Future[str]]], max_pending: int
    ) -> None:
        while len(writes) > max_pending:
            state, future = writes.popleft()
            self._record_outcome(state, future.result())

    def _record_outcome(self, state: TaskState, message: str) -> None:
        if state.error:
            state.row |= {"outcome": "failed", "error": format_error(state.error)}
            if self.is_single_image:
                raise state.error
            message = f"Error: {state.row['error']}"
        elif state.prepared:
            state.row["outcome"], state.prepared = "done", None
        else:
            state.row["outcome"], message = "skipped", f"skipped: {state.task.output_path} exists"
        if message:
            print_status(f"{state.label}: {message}")
