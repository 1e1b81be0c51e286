"""Opens the files that a command names, with the options of `--read`."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from evenkeel.jobs.data.artifacts.inputs import Input, file_inputs
from evenkeel.jobs.data.artifacts.new_rows import NewRows, model_columns, new_rows
from evenkeel.jobs.data.artifacts.read_options import ReadOptions
from evenkeel.jobs.data.cache.tables import source_column_names
from evenkeel.jobs.data.findings.new_input import check_input
from evenkeel.jobs.data.storage.locations import Location
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.spec.data import LISTING_KEYS, Source
from evenkeel.jobs.spec.loading import load_overrides
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.journal.events import DataFinding

READ_HINT = "To set an option of the input's source, pass --read KEY=VALUE."
_CELLS_AT_ONCE, _MAX_ROWS_AT_ONCE = 1 << 22, 1 << 14


def read_options(
    run: TrainedRun, settings: Sequence[str], text_column: str | None = None, *, labels: bool = False
) -> ReadOptions:
    """`settings` are the KEY=VALUE arguments of `--read`."""
    given = load_overrides(Source, [*map(_as_yaml, settings), "files=."], "--read")
    overrides = given.model_dump(include=given.model_fields_set - LISTING_KEYS)
    selection = given.model_dump(include={"where", "version"})
    return ReadOptions(
        run.job, model_columns(run.features, run.job), overrides, labels, text_column, selection
    )


def find_inputs(run: TrainedRun, pattern: Location, options: ReadOptions) -> list[Input]:
    """Return the files of a path, a glob or a folder, and tell the user what they inherit from training."""
    with _with_read_hint():
        inputs = file_inputs(pattern, options)
    for key in sorted({"encoding", "decimal", "sheet", "group"} - options.overrides.keys()):
        for value in {getattr(file.options, key) for file in inputs if file.is_new} - {None}:
            run.notify(
                f"Reading {pattern} with {key} {value!r}, as in training. --read {key}=... changes that."
            )
    return inputs


def single_column(run: TrainedRun, features: Collection[str]) -> str | None:
    """Return the column that these features read, if there is only one."""
    names = source_column_names(run.features.columns[name] for name in features)
    return names[0] if len(names) == 1 else None


def read_header(run: TrainedRun, file: Input) -> list[str]:
    with _with_read_hint():
        return file.header(model_columns(run.features, run.job))


@contextmanager
def open_rows(run: TrainedRun, inputs: Sequence[Input], **options: Any) -> Iterator[NewRows]:
    """Open `new_rows` for the run with these options, and show its notices to the user."""
    with ExitStack() as stack:
        with _with_read_hint():
            rows = stack.enter_context(new_rows(run.features, run.job, inputs, **options))
        for notice in rows.notices:
            run.notify(notice)
        yield rows


def report_findings(run: TrainedRun, rows: NewRows) -> list[DataFinding]:
    """Compare the input with the training rows, and tell the user of each finding."""
    findings = check_input(run.features, rows.tables)
    if findings:
        heading = f"{counted(len(findings), 'finding')} in the input, so the results may be wrong:"
        run.notify("\n".join([heading, *(f"  {finding.describe()}" for finding in findings)]))
    return findings


def rows_at_once(run: TrainedRun) -> int:
    width = run.layout.id_width + run.layout.number_width + len(run.features.classes)
    return max(1, min(_MAX_ROWS_AT_ONCE, _CELLS_AT_ONCE // width))


@contextmanager
def _with_read_hint() -> Iterator[None]:
    """Add the hint about `--read` to errors, since the readers' messages name keys of the job file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}\n{READ_HINT}") from None


def _as_yaml(setting: str) -> str:
    """Quote the value, so that `decimal=,` and `columns=a,b` need no quotes or brackets."""
    key, equals, value = setting.partition("=")
    if key == "where":
        return f"{key}={json.dumps(value, ensure_ascii=False)}"
    if key == "columns" and not value.startswith("["):
        return f"{key}={json.dumps(value.split(','), ensure_ascii=False)}"
    return f"{key}={json.dumps(value)}" if equals and len(value) <= 2 and not value.isalnum() else setting
