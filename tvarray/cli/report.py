"""The --report file, in JSON or CSV."""

import codecs
import csv
import io
import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tvarray.cli.provenance import summarise_value
from tvarray.inverse.diagnostics import DeconvolutionDiagnostics
from tvarray.io import history
from tvarray.noise.model import Noise
from tvarray.pipeline.assessment import Assessment
from tvarray.storage.atomic import make_exists_error, open_atomic, require_writable

NOISE_COLUMNS = tuple(noise_field.name for noise_field in fields(Noise))
#: Maps attributes of `Assessment` to column names.
ASSESSMENT_COLUMNS = {"verdict": "verdict", "error": "rms_error", "noise": "rms_noise"}
ASSESSMENT_COLUMNS |= {"removed": "removed", "lost_share": "lost_share"}
ASSESSMENT_COLUMNS |= {"is_worse_than_input": "is_worse_than_input"}
#: Maps attributes of `DeconvolutionDiagnostics`, which are also column names, to status phrases.
FIT_COLUMNS = {
    "iteration_count": "{} iterations",
    "flux_ratio": "flux {:.1%} of the input's",
    "residual_ratio": "re-blurred residual {:.2f} times the noise",
}
COLUMNS = (
    *("input", "series", "output", "outcome", "error", "image", "type", "not_kept", "seconds"),
    *("version", "command", "model", "settings", *NOISE_COLUMNS),
    *ASSESSMENT_COLUMNS.values(),
    "psf",
    *FIT_COLUMNS,
)
#: A spreadsheet evaluates a cell with one of these prefixes as a formula.
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
#: A spreadsheet saves with one of these, depending on its locale.
DELIMITERS = (",", ";", "\t")


def serialise_assessment(assessment: Assessment) -> dict[str, Any]:
    columns = ASSESSMENT_COLUMNS.items()
    return {column: summarise_value(getattr(assessment, name)) for name, column in columns}


def serialise_fit(diagnostics: DeconvolutionDiagnostics) -> dict[str, Any]:
    return {name: summarise_value(getattr(diagnostics, name)) for name in FIT_COLUMNS}


def describe_fit(diagnostics: DeconvolutionDiagnostics) -> str:
    values = {phrase: getattr(diagnostics, name) for name, phrase in FIT_COLUMNS.items()}
    return ", ".join(phrase.format(value) for phrase, value in values.items() if value is not None)


@dataclass
class _ReportFile:
    """The `rows` of an existing report, and the CSV layout with which to write it again.

    `header` maps row keys to titles. A column that a user added has its index as the key.
    """

    rows: list[dict[Any, Any]] = field(default_factory=list)
    header: dict[Any, str] = field(default_factory=dict)
    delimiter: str = ","
    encoding: str = "utf-8"


class Report:
    """One row for each image of a run, written to `path` unless that is None.

    With `resume`, the rows of skipped images are copied from the existing file, and columns
    that were added to a CSV are kept.
    """

    def __init__(self, path: Path | None, overwrite: bool, resume: bool) -> None:
        self.rows: list[dict[str, Any]] = []
        self._path, self._overwrite = path, overwrite or resume
        self._previous = _ReportFile()
        if path is None:
            return
        if path.suffix.lower() not in (".json", ".csv"):
            raise ValueError(f"--report must name a .json or a .csv, got {path}.")
        require_writable(path)
        if path.exists() and not overwrite:
            if not resume:
                raise make_exists_error(path)
            self._previous = _read_report(path)

    def count_outcome(self, outcome: str) -> int:
        return sum(row["outcome"] == outcome for row in self.rows)

    def write_file(self) -> None:
        if self._path is None:
            return
        is_csv = self._path.suffix.lower() == ".csv"
        rows = [_flatten_row(row) for row in self.rows] if is_csv else self.rows
        rows, buffer = _merge_rows(rows, self._previous.rows), io.StringIO()
        if is_csv:
            header = self._previous.header | {name: name for name in COLUMNS}
            delimiter = self._previous.delimiter
            writer = csv.DictWriter(buffer, header, extrasaction="ignore", delimiter=delimiter)
            writer.writerows([header, *rows])
        else:
            json.dump(history.get_software_info() | {"files": rows}, buffer, indent=2)
        with open_atomic(self._path, overwrite=self._overwrite) as stream:
            stream.write(buffer.getvalue().encode(self._previous.encoding, "backslashreplace"))


def _merge_rows(rows: list[dict[Any, Any]], previous: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
    """Return `rows` updated from the `previous` row of each output, then the unmatched ones."""
    indices = {row["output"]: index for index, row in reversed(list(enumerate(previous)))}
    unmatched, merged = dict(enumerate(previous)), []
    for row in rows:
        old = unmatched.pop(indices.get(row["output"], -1), {})
        added_cells = {key: cell for key, cell in old.items() if isinstance(key, int)}
        is_unchanged = row["outcome"] == "skipped" and old.get("outcome") == "done"
        merged.append(old if is_unchanged else row | added_cells)
    return [*merged, *unmatched.values()]  # This run was interrupted, or had different inputs.


def _flatten_row(row: dict[str, Any]) -> dict[str, Any]:
    cells = {}
    nested = (row.get("noise") or {}) | row.get("assessment", {}) | row.get("fit", {})
    for name, value in (row | nested).items():
        cell = json.dumps(value) if isinstance(value, dict | list) else value
        is_formula = isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES)
        cells[name] = f"'{cell}" if is_formula else cell
    return cells


def _read_report(path: Path) -> _ReportFile:
    content = path.read_bytes()
    try:
        if path.suffix.lower() == ".csv":
            return _parse_csv(content)
        rows = json.loads(content)["files"]
        return _ReportFile([row | {"output": str(row["output"])} for row in rows])
    except (ValueError, LookupError, TypeError, csv.Error) as error:
        raise ValueError(f"{path} is not a tvarray report. Pass a different --report.") from error


def _parse_csv(content: bytes) -> _ReportFile:
    has_bom = content.startswith(codecs.BOM_UTF8)
    try:
        text, encoding = content.decode("utf-8-sig"), "utf-8-sig" if has_bom else "utf-8"
    except UnicodeDecodeError:  # Excel's plain CSV. It recognises UTF-8 only by the BOM.
        text, encoding = content.decode("cp1252"), "utf-8-sig"
    delimiter = max(DELIMITERS, key=text.partition("\n")[0].count)
    titles, *records = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    if not {"output", "outcome"} <= set(titles):
        raise ValueError("the columns output and outcome are missing")
    titles += [""] * (max(map(len, records), default=0) - len(titles))
    keys = [t if t in COLUMNS and titles.index(t) == i else i for i, t in enumerate(titles)]
    rows = [{"output": ""} | dict(zip(keys, cells, strict=False)) for cells in records if cells]
    return _ReportFile(rows, dict(zip(keys, titles, strict=True)), delimiter, encoding)
