"""How a file on the command line is read, which no job file says."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.artifacts.inputs import Given, inputs_of
from evenkeel.jobs.data.artifacts.new_rows import NewRows, new_rows
from evenkeel.jobs.data.cache.parts import RowError
from evenkeel.jobs.data.cache.tables import source_column_names
from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.data.readers import delimited, detect_format, reader_for, text_file
from evenkeel.jobs.data.readers.chunk import normalize_name
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.spec.data import Files, Source
from evenkeel.jobs.spec.loading import load_overrides
from evenkeel.monitor.common.errors import InputError

TABLE_SUFFIXES = frozenset(
    ".csv .tsv .parquet .pq .jsonl .ndjson .json .tfrecord .tfrecords .h5 .hdf5 .xlsx".split()  # noqa: SIM905
)
_SAMPLED_LINES = 30
_CELLS_AT_ONCE, _MOST_ROWS_AT_ONCE = 1 << 22, 1 << 14


def is_named_as_table(path: Path) -> bool:
    return bool(TABLE_SUFFIXES & set(map(str.lower, path.suffixes)))


def stated_keys(settings: Sequence[str]) -> dict[str, Any]:
    """The keys of a source that `--read` sets."""
    try:
        given = load_overrides(Source, [*map(_as_yaml, settings), "files=."])
    except InputError as error:
        raise InputError(str(error).replace("--set", "--read")) from None
    return given.model_dump(include=given.model_fields_set - {"files"})


def source_of(run: TrainedRun, path: Path, settings: Sequence[str], only: str | None = None) -> Source:
    """`settings` are the user's KEY=VALUE, which have the last word.

    Where the column `only` is enough, plain text gives that column: one row a line.
    """
    stated = stated_keys(settings)
    source = Source(files=[str(path)], **stated)
    first, data = find_files(source)[0], run.job.data
    if run.job.model.windowed():
        is_lines = only and not (source.format or is_named_as_table(first))
        return source.model_copy(update={"format": "text", "columns": [only]}) if is_lines else source
    for own in (*data.train, *(own for sources in data.validation.sets.values() for own in sources)):
        if first.resolve() in map(Path.resolve, existing_files([own])):
            return Source(**own.model_dump() | stated | {"files": source.files})
    if only and _is_lines(first, source, only, data.train[0]):
        return source.model_copy(update={"format": "text", "columns": [only]})
    wanted = source_column_names(
        [*run.features.columns.values(), *filter(None, [run.features.label_encoder.column])]
    )
    wanted += [join.key for join in data.join]
    lent = (
        {}
        if source.columns
        else inputs_of(path, data.train[0], wanted)[0].options.model_dump(exclude_defaults=True)
    )
    if first.suffix == Path(data.train[0].files[0]).suffix:
        lent["quotes"] = data.train[0].quotes
    source = Source(**lent | stated | {"files": source.files})
    return _fitted(run, first, source) if "columns" in lent else source


def only_column(run: TrainedRun, features: Collection[str]) -> str | None:
    """The one column that these features read, if there is but one."""
    names = source_column_names(run.features.columns[name] for name in features)
    return names[0] if len(names) == 1 else None


def header_of(run: TrainedRun, source: Files, sought: Sequence[str] = ()) -> list[str]:
    wanted = [*source_column_names(run.features.columns.values()), *sought]
    return inputs_of(source, None, wanted)[0].header(wanted)


def has_column(header: Iterable[str], name: str) -> bool:
    return normalize_name(name) in map(normalize_name, header)


def existing_files(sources: Iterable[Files]) -> list[Path]:
    found = []
    for source in sources:
        for pattern in source.files:
            with suppress(InputError):
                found += find_files(Files(files=[pattern]))
    return found


@contextmanager
def rows_of(
    run: TrainedRun,
    given: Given,
    *,
    features: Collection[str] | None = None,
    labels: bool = False,
    keep: Sequence[str] = (),
    allow_absent: bool = False,
) -> Iterator[NewRows]:
    """`new_rows`, with its remarks told, and its errors in the terms of the command line."""
    opening = new_rows(
        run.features, run.job, given, features=features, labels=labels, keep=keep, allow_absent=allow_absent
    )
    with ExitStack() as stack:
        try:
            rows = stack.enter_context(opening)
        except InputError as error:
            raise InputError(f"{error}{_advice(run, str(error))}") from None
        for remark in rows.remarks:
            run.say(remark)
        yield rows


def rows_at_once(run: TrainedRun) -> int:
    width = run.layout.id_width + run.layout.number_width + len(run.features.classes)
    return max(1, min(_MOST_ROWS_AT_ONCE, _CELLS_AT_ONCE // width))


def reason(flaw: RowError, *, names_file: bool = False) -> str:
    place = f"{flaw.file}, " * names_file + f"line {flaw.line}"
    return f"{place}{f', column {flaw.column}:' if flaw.column else ''} {flaw.problem}{_flag(flaw.problem)}"


def _advice(run: TrainedRun, message: str) -> str:
    if any(message.startswith(file) for join in run.job.data.join for file in join.files):
        return " The run joins this side table: restore it, or add its columns to the input."
    return _flag(message)


def _flag(message: str) -> str:
    """Readers advise keys of the job file."""
    keys = [key for key in Files.model_fields if f"`{key}" in message]
    return f" (here: --read {keys[0]}=...)" if keys else ""


def _fitted(run: TrainedRun, path: Path, source: Source) -> Source:
    """Columns that the training files lend must fit, or each cell would be read as its neighbour."""
    if reader_for(path, source) is not delimited:
        return source
    with text_file.open_lines(path, source.encoding) as lines:
        top = [line for _ in range(_SAMPLED_LINES) if (line := lines.read_lines()).strip()]
    every = source.columns or []
    unlabelled = [name for name in every if normalize_name(name) != normalize_name(run.job.data.label.column)]
    # Text may split at its spaces into as many pieces by chance, so a space comes last.
    for delimiter in filter(None, (source.delimiter, *"\t,;|", "::", " ")):
        for columns in filter(None, (every, unlabelled)):
            header = delimited.Header(columns, delimiter, source.quotes, 0)
            widths = [len(header.split(line)) for line in top]
            if 2 * widths.count(len(columns)) >= len(top) and (len(columns) > 1 or len(every) == 1):
                return source.model_copy(update={"columns": columns, "delimiter": delimiter})
    raise InputError(
        f"{path} has no header, and its lines do not have the training files' {len(every)} columns. "
        "Add a header, or name its columns with --read columns=A,B."
    )


def _is_lines(path: Path, source: Source, column: str, trained_on: Source) -> bool:
    if source.format == "text":
        return True
    if source.columns or source.delimiter or is_named_as_table(path) or detect_format(path, source) != "csv":
        return False
    with text_file.open_lines(path, source.encoding) as lines:
        first = next((line.strip() for line in iter(lines.read_lines, "") if line.strip()), "")
    is_header = any(has_column((name.strip('"') for name in first.split(mark)), column) for mark in ",;|\t")
    is_a_training_row = len(trained_on.columns or ()) > 1 and (trained_on.delimiter or "\t") in first
    return not (is_header or is_a_training_row)


def _as_yaml(setting: str) -> str:
    """So that `decimal=,` and `columns=a,b` need no quotes or brackets."""
    key, equals, value = setting.partition("=")
    if key == "columns" and not value.startswith("["):
        return f"{key}={json.dumps(value.split(','), ensure_ascii=False)}"
    return f"{key}={json.dumps(value)}" if equals and len(value) <= 2 and not value.isalnum() else setting
