"""Errors, warnings, status lines and progress bars, all on standard error."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from tvarray.backend import BackendUnavailableError
from tvarray.progress import Progress, ProgressCallback
from tvarray.storage.interrupts import raise_if_interrupted, record_interrupts

#: Raised by invalid input or exhausted resources. Other exceptions are bugs and keep a traceback.
USER_ERRORS = (ValueError, OSError, MemoryError, BackendUnavailableError)
#: Matches the keyword arguments in library messages that are options on the command line.
KEYWORD_PATTERN = re.compile(r"\b(axes|memory|model|series|sigma|spacing|weight)=(?![\w(-])")
KEYWORD_FLAGS = {"overwrite=True": "--overwrite", "keep_type=True": "--keep-type"}
AXES_HINT = "To do so, replace Z with T in --axes."


class CommandGroup(click.Group):
    """Reports `USER_ERRORS` and interrupts in one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        # libpng logs harmless warnings, and nibabel logs errors that it also raises.
        logging.getLogger("imagecodecs").setLevel(logging.ERROR)
        logging.getLogger("nibabel").setLevel(logging.CRITICAL)
        logger = logging.getLogger("tvarray")
        logger.setLevel(logging.INFO)
        logger.handlers = [logging.StreamHandler(sys.stderr)]
        try:
            with record_interrupts(), warnings.catch_warnings():
                # ome-types warns for each invalid Micro-Manager identifier that it corrects.
                warnings.filterwarnings("ignore", "Casting invalid")
                warnings.showwarning = lambda message, *_, **__: print_status(f"Warning: {message}")
                return super().invoke(ctx)
        except USER_ERRORS as error:
            raise click.ClickException(format_error(error)) from error
        except KeyboardInterrupt:
            print_status("Interrupted. No partial file was left.")
            ctx.exit(130)
        finally:
            logger.handlers = []


def print_status(line: str) -> None:
    from tqdm import tqdm

    tqdm.write(escape_unprintable(line), file=sys.stderr)


def escape_unprintable(text: str) -> str:
    """Prevent file names and metadata from injecting terminal control codes or line breaks."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_error(error: Exception) -> str:
    """Return a one-line message in which keyword arguments are spelled as options."""
    if isinstance(error, OSError) and error.strerror:
        prefix = f"{error.filename}: " if error.filename else ""
        return escape_unprintable(f"{prefix}{error.strerror}.")
    if isinstance(error, MemoryError) and not str(error):
        return "Out of memory. If the file is not corrupt, pass a lower --memory."
    line = KEYWORD_PATTERN.sub(r"--\1", " ".join(str(error).split()))
    for keyword, flag in KEYWORD_FLAGS.items():
        line = line.replace(keyword, flag)
    return escape_unprintable(f"{line} {AXES_HINT}" if "with --axes to" in line else line)


@contextmanager
def show_progress(label: str, unit: str = "step") -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar, which appears after one second."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10  # In a log file, each update adds a line.
    label = escape_unprintable(label)
    with tqdm(desc=label, unit=unit, delay=1, leave=False, mininterval=interval) as bar:

        def update_bar(progress: Progress) -> None:
            raise_if_interrupted()
            if progress.step < bar.n:  # A new stage has started.
                bar.n = bar.last_print_n = 0
            bar.total = progress.total
            bar.set_postfix(progress.figures, refresh=False)
            bar.update(progress.step - bar.n)

        yield update_bar
