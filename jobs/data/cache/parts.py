"""Reads each input file once into memory-mapped parts, which depend on no vocabulary and no other file."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from evenkeel.jobs.data.cache import cells
from evenkeel.jobs.data.cache.cell_rules import ColumnOverrides, cell_rules, missing_strings
from evenkeel.jobs.data.cache.cell_types import UnreadableColumn, is_binary
from evenkeel.jobs.data.cache.cells import CellRules, Column
from evenkeel.jobs.data.cache.profiling import LabelRule, profile_part
from evenkeel.jobs.data.cache.rows import read_chunks
from evenkeel.jobs.data.cache.store import Cache, digest, map_columns, write_columns
from evenkeel.jobs.data.dates import classify_order
from evenkeel.jobs.data.files import DataFile, file_key
from evenkeel.jobs.data.parsing import MissingStrings, NumberFormat
from evenkeel.jobs.data.profiles.profile import Profile, ProfileMerger
from evenkeel.jobs.data.readers.chunk import Chunk, has_column
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.where import columns_of, describe_condition
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

MAX_LISTED_ERRORS = 1000
MAX_INVALID_SHARE = 0.01
_LINE, _IS_BAD = "line", "is bad"
_PROFILE = "profile.json"
_CONVERTING_THREADS = 2

_LineError = tuple[int, str | None, str]
_DateExamples = dict[str, dict[str, tuple[int, str]]]


class RowError(NamedTuple):
    """The place of a row that is quarantined, and the reason."""

    file: str
    line: int
    column: str | None
    problem: str

    def describe(self, *, with_file: bool = True) -> str:
        place = f"{self.file}, line {self.line}" if with_file else f"line {self.line}"
        return f"{place}, column {self.column}: {self.problem}" if self.column else f"{place} {self.problem}"


class Part:
    """Consecutive rows of one file, memory-mapped from the cache."""

    def __init__(self, path: Path, rows: int, file: "CachedFile") -> None:
        self.rows = rows
        self.file = file
        self.path = path
        self._arrays: dict[Column, tuple[Array | None, Array]] = {}

    @cached_property
    def _batch(self) -> pa.RecordBatch:
        return map_columns(self.path)

    @property
    def lines(self) -> Array:
        return np.asarray(self._batch[_LINE])

    @property
    def is_bad(self) -> Array:
        return np.asarray(self._batch[_IS_BAD])

    def has(self, column: Column) -> bool:
        return column in self._arrays or self._batch.schema.get_field_index(column.key) >= 0

    def place(self, row: int) -> str:
        return f"{self.file.path}, line {self.lines[row]}"

    def values(self, column: Column) -> Array:
        """Return the numbers, or the positions in the column's dictionary. The items of lists are concatenated."""
        return self._views(column)[1]

    def offsets(self, column: Column) -> Array:
        """Return where each row's list begins in `values`, and where the last one ends."""
        offsets = self._views(column)[0]
        assert offsets is not None
        return offsets

    def dictionary(self, column: Column) -> pa.Array:
        stored = self._batch[column.key]
        return (stored.values if column.kind == "ids" else stored).dictionary

    def stored(self, column: Column) -> pa.Array:
        return self._batch[column.key]

    def cell(self, column: Column, row: int) -> Any:
        return self._batch[column.key][row].as_py()

    def _views(self, column: Column) -> tuple[Array | None, Array]:
        if column not in self._arrays:
            stored, offsets = self._batch[column.key], None
            if column.kind in ("ids", "numbers", "weights"):
                stored, offsets = stored.values, stored.offsets.to_numpy()
            values = stored.indices if column.kind in ("id", "ids") else stored
            self._arrays[column] = offsets, values.to_numpy()
        return self._arrays[column]


@dataclass
class CachedFile:
    path: DataFile
    options: Files
    folder: Path
    index: dict[str, Any]

    @property
    def fingerprint(self) -> str:
        return str(self.index["fingerprint"])

    @property
    def rows(self) -> int:
        return sum(self.index["rows"])

    @property
    def presence(self) -> dict[str, bool]:
        """For a file of a table, whether it has each of the columns that were read from it."""
        return dict(self.index.get("presence", {}))

    @property
    def malformed_lines(self) -> int:
        return int(self.index["malformed"])

    @property
    def row_errors(self) -> list[RowError]:
        """The file's first bad rows, up to the limit that it was stored with."""
        return [RowError(str(self.path), *row_error) for row_error in self.index["flaws"]]

    def missing_strings(self, column: Column) -> MissingStrings:
        return missing_strings(
            self.path, self.options, column.name, is_typed=self.index.get("is_typed", False)
        )

    @property
    def binary_columns(self) -> list[str]:
        return list(self.index.get("binary", ()))

    @property
    def date_examples(self) -> dict[str, dict[str, tuple[int, str]]]:
        """For each column of times, the line and the cell of the first date of each class of `classify_order`."""
        return dict(self.index.get("dates", {}))

    def parts(self) -> list[Part]:
        return [Part(self.folder / f"{n}.arrow", rows, self) for n, rows in enumerate(self.index["rows"])]

    def profile(self) -> Profile:
        """Load the file's profile. A run's copy of a side table has none, and gives an empty one."""
        path = self.folder / _PROFILE
        return Profile.model_validate_json(path.read_bytes()) if path.exists() else Profile()


def cache_file(
    cache: Cache,
    path: DataFile,
    options: Files,
    columns: Sequence[Column],
    constants: Mapping[str, str] | None = None,
    label: LabelRule | None = None,
    month_first: Sequence[str] = (),
) -> CachedFile:
    """Return the file's cache entry, reading it if needed. `constants` maps extra columns to their one value.

    In the columns `month_first`, 01/02/2024 is in January.
    """
    columns, constants = sorted(set(columns)), dict(constants or {})
    context = _table_context(path, columns)

    def read_into(folder: Path) -> dict[str, Any]:
        with path.fetched(folder) as file, ThreadPoolExecutor(1, "evenkeel-hash") as pool:
            content = pool.submit(hash_file, file)
            required = label.column if label and label.others is None else None
            chunks = read_chunks(file, options, columns, constants, required)
            index = store_chunks(folder, chunks, columns, file, options, label, ColumnOverrides(month_first))
        return index | {"fingerprint": content.result() + (f":{digest(context)}" if context else "")}

    key = [file_key(path, options), [column.key for column in columns], constants, label and label.at_least]
    key += [month_first, context, path.table]
    if label and label.others is not None:
        key.append([(rule.column.key, rule.at_least) for rule in (label, *label.others)])
    return CachedFile(path, options, *cache.entry("files", key, read_into))


def content_of(fingerprint: str) -> str:
    """Return the part of a file's fingerprint that `hash_file` gives."""
    return fingerprint.partition(":")[0]


def _table_context(file: DataFile, columns: Sequence[Column]) -> dict[str, object]:
    """Return what decides the file's rows beside its content. Names of columns that are not read decide nothing."""
    read = [*(name for column in columns for name in column.sources), *columns_of(file.where)]
    context = {
        "partition": {name: value for name, value in file.partition.items() if has_column(read, name)},
        "names": {name: own for name, own in (file.stored_names or {}).items() if has_column(read, name)},
        "where": file.where and describe_condition(file.where),
        "kept rows": file.kept_rows and xxhash.xxh3_128_hexdigest(file.kept_rows),
    }
    return {name: value for name, value in context.items() if value}


def store_chunks(
    folder: Path,
    chunks: Iterator[Chunk],
    columns: Sequence[Column],
    path: DataFile,
    options: Files,
    label: LabelRule | None,
    overrides: ColumnOverrides,
    max_errors: int = MAX_LISTED_ERRORS,
) -> dict[str, Any]:
    """Write a part for each chunk and the profile of them all, and return the index of a `CachedFile`."""
    rows: list[int] = []
    errors: list[_LineError] = []
    malformed, profiles, presence = 0, ProfileMerger(), dict[str, bool]()
    pending: deque[Future[tuple[list[_LineError], Profile, _DateExamples]]] = deque()
    is_typed, binary, dates = False, set[str](), _DateExamples()

    def collect() -> None:
        chunk_errors, profile, examples = pending.popleft().result()
        dates.update({name: found | dates.get(name, {}) for name, found in examples.items()})
        errors.extend(chunk_errors[: max_errors - len(errors)])
        profiles.add(profile)

    with ThreadPoolExecutor(_CONVERTING_THREADS, "evenkeel-prepare") as pool:
        for chunk in chunks:
            malformed += len(chunk.malformed)
            is_typed, presence = chunk.is_typed, chunk.presence
            binary.update(name for name, raw in chunk.columns.items() if is_binary(raw.type))
            rules = {
                own: cell_rules(path, options, own.name, overrides, is_typed=is_typed) for own in columns
            }
            target = folder / f"{len(rows)}.arrow"
            pending.append(pool.submit(_store_chunk, chunk, rules, path, options, label, target, max_errors))
            if len(chunk.lines):
                rows.append(len(chunk.lines))
            if len(pending) > _CONVERTING_THREADS:
                collect()
        while pending:
            collect()
    (folder / _PROFILE).write_text(profiles.result().model_dump_json(), encoding="utf-8")
    spelling = {"is_typed": is_typed, "binary": sorted(binary), "dates": dates}
    return {"rows": rows, "flaws": errors, "malformed": malformed, "presence": presence, **spelling}


def _store_chunk(
    chunk: Chunk,
    columns: Mapping[Column, CellRules],
    path: DataFile,
    options: Files,
    label: LabelRule | None,
    target: Path,
    max_errors: int,
) -> tuple[list[_LineError], Profile, _DateExamples]:
    """Write the chunk as a part, unless it has no rows. Return its first row errors, its profile and its dates."""
    errors: list[_LineError] = [(line, None, problem_text) for line, problem_text in chunk.malformed.items()]
    if not len(chunk.lines):
        return errors, Profile(), {}
    is_bad, stored = np.isin(chunk.lines, list(chunk.malformed)), {}
    notation = NumberFormat(options.decimal, chunk.decimal_comma)
    for column, rules in columns.items():
        try:
            if cells.has_weights(chunk.columns, column):
                stored[column], stored[column.item_weights], bad = cells.convert_weighted_ids(
                    chunk.columns, column, notation, rules
                )
            else:
                stored[column], bad = cells.convert_column(chunk.columns, column, notation, rules)
        except UnreadableColumn as error:
            raise InputError(f"{path}: column {' or '.join(column.sources[:2])} {error}") from None
        except pa.ArrowException as error:
            found = chunk.columns[column.sources[0]].type
            raise InputError(
                f"{path}: column {column.name} holds {found}, not {column.kind} values: {error}"
            ) from None
        except cells.ListTooLong as error:
            raise InputError(
                f"{path}, line {chunk.lines[error.row]}, column {column.name}: "
                f"a list of more than {cells.MAX_LIST_ITEMS:,} items."
            ) from None
        for rows, source, problem in bad:
            for row in rows[~is_bad[rows]][:max_errors].tolist():
                cell = _format_cell(chunk.columns[source][row])
                errors.append((int(chunk.lines[row]), source, f"{cell} {problem}"))
            is_bad[rows] = True
    by_key = {column.key: array for column, array in stored.items()}
    write_columns(target, {_LINE: pa.array(chunk.lines), _IS_BAD: pa.array(is_bad), **by_key})
    errors.sort(key=lambda row_error: row_error[0])
    return errors, profile_part(stored, chunk.lines, label), _find_date_examples(chunk, columns)


def _find_date_examples(chunk: Chunk, columns: Mapping[Column, CellRules]) -> _DateExamples:
    examples: _DateExamples = {}
    for column, rules in columns.items():
        if column.kind == "time" and not (rules.dates.pattern or rules.is_legacy):
            texts = cells.single_values(chunk.columns[column.name], column, rules)
            for order, is_of_order in classify_order(texts).items():
                if is_of_order[row := int(is_of_order.argmax())]:
                    examples.setdefault(column.name, {})[order] = (
                        int(chunk.lines[row]),
                        texts[row].as_py()[:60],
                    )
    return examples


def _format_cell(cell: pa.Scalar) -> str:
    try:
        value = cell.as_py()
    except (ValueError, OverflowError):
        return "the cell"
    return f"{value[0] if isinstance(value, list) and len(value) == 1 else value!r:.60}"


def hash_file(path: Path | DataFile) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
