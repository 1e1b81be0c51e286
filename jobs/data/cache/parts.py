"""Reads each input file once into memory-mapped parts, which depend on no vocabulary and no other file."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from evenkeel.jobs.data.cache import cells, text_windows
from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.profiling import LabelRule, profile_part
from evenkeel.jobs.data.cache.store import Cache, map_columns, write_columns
from evenkeel.jobs.data.files import file_key
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.data.profiles.profile import Profile, ProfileMerger
from evenkeel.jobs.data.readers import reader_for, tfrecord
from evenkeel.jobs.data.readers.chunk import Chunk
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

MAX_LISTED_ERRORS = 1000
MAX_SET_ASIDE_SHARE = 0.01
_LINE, _IS_BAD = "line", "is bad"
_PROFILE = "profile.json"
_CONVERTING_THREADS = 2

_LineError = tuple[int, str | None, str]


class RowError(NamedTuple):
    """The place of a row that is set aside, and the reason."""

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
            if column.kind in ("ids", "numbers"):
                stored, offsets = stored.values, stored.offsets.to_numpy()
            values = stored.indices if column.kind in ("id", "ids") else stored
            self._arrays[column] = offsets, values.to_numpy()
        return self._arrays[column]


@dataclass
class CachedFile:
    path: Path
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
    def malformed_lines(self) -> int:
        return int(self.index["malformed"])

    @property
    def row_errors(self) -> list[RowError]:
        """The file's first bad rows, up to the limit that it was stored with."""
        return [RowError(str(self.path), *row_error) for row_error in self.index["flaws"]]

    def parts(self) -> list[Part]:
        return [Part(self.folder / f"{n}.arrow", rows, self) for n, rows in enumerate(self.index["rows"])]

    def profile(self) -> Profile:
        """Load the file's profile. A run's copy of a side table has none, and gives an empty one."""
        path = self.folder / _PROFILE
        return Profile.model_validate_json(path.read_bytes()) if path.exists() else Profile()


def cache_file(
    cache: Cache,
    path: Path,
    options: Files,
    columns: Sequence[Column],
    constants: Mapping[str, str] | None = None,
    label: LabelRule | None = None,
) -> CachedFile:
    """Return the file's cache entry, reading it if needed. `constants` maps extra columns to their one value."""
    columns, constants = sorted(set(columns)), dict(constants or {})

    def read_into(folder: Path) -> dict[str, Any]:
        before = file_key(path, options)
        with ThreadPoolExecutor(1, "evenkeel-hash") as pool:
            fingerprint = pool.submit(hash_file, path)
            chunks = read_chunks(path, options, columns, constants)
            index = store_chunks(folder, chunks, columns, path, options, label)
        if file_key(path, options) != before:
            raise InputError(f"{path} changed while it was read. Wait until it is written whole.")
        return index | {"fingerprint": fingerprint.result()}

    key = [file_key(path, options), [column.key for column in columns], constants, label and label.at_least]
    return CachedFile(path, options, *cache.entry("files", key, read_into))


def read_chunks(
    path: Path, options: Files, columns: Sequence[Column], constants: Mapping[str, str]
) -> Iterator[Chunk]:
    wanted = list(dict.fromkeys(name for c in columns for name in c.sources if name not in constants))
    if windowed := next((column for column in columns if column.window), None):
        if others := [name for name in wanted if name != windowed.name]:
            raise InputError(f"{path} is read as plain text, so it has no column {others[0]}.")
        chunks = text_windows.read(path, options, windowed)
    else:
        chunks = (reader := reader_for(path, options)).read(path, options, wanted)
        if reader is tfrecord:
            as_text = [c for c in columns if c.kind not in ("number", "numbers", "label") or c.positive]
            names = {name for column in as_text for name in column.sources} & set(wanted)
            chunks = (tfrecord.with_floats_as_text(chunk, names) for chunk in chunks)
    for chunk in chunks:
        filled = {name: pa.repeat(value, len(chunk.lines)) for name, value in constants.items()}
        yield replace(chunk, columns=chunk.columns | filled)


def store_chunks(
    folder: Path,
    chunks: Iterator[Chunk],
    columns: Sequence[Column],
    path: Path,
    options: Files,
    label: LabelRule | None,
    max_errors: int = MAX_LISTED_ERRORS,
) -> dict[str, Any]:
    """Write a part for each chunk and the profile of them all, and return the index of a `CachedFile`."""
    rows: list[int] = []
    errors: list[_LineError] = []
    malformed, profiles = 0, ProfileMerger()
    pending: deque[Future[tuple[list[_LineError], Profile]]] = deque()

    def collect() -> None:
        chunk_errors, profile = pending.popleft().result()
        errors.extend(chunk_errors[: max_errors - len(errors)])
        profiles.add(profile)

    with ThreadPoolExecutor(_CONVERTING_THREADS, "evenkeel-prepare") as pool:
        for chunk in chunks:
            malformed += len(chunk.malformed)
            target = folder / f"{len(rows)}.arrow"
            pending.append(
                pool.submit(_store_chunk, chunk, columns, path, options, label, target, max_errors)
            )
            if len(chunk.lines):
                rows.append(len(chunk.lines))
            if len(pending) > _CONVERTING_THREADS:
                collect()
        while pending:
            collect()
    (folder / _PROFILE).write_text(profiles.result().model_dump_json(), encoding="utf-8")
    return {"rows": rows, "flaws": errors, "malformed": malformed}


def _store_chunk(
    chunk: Chunk,
    columns: Sequence[Column],
    path: Path,
    options: Files,
    label: LabelRule | None,
    target: Path,
    max_errors: int,
) -> tuple[list[_LineError], Profile]:
    """Write the chunk as a part, unless it has no rows, and return its first row errors and its profile."""
    errors: list[_LineError] = [(line, None, problem_text) for line, problem_text in chunk.malformed.items()]
    if not len(chunk.lines):
        return errors, Profile()
    is_bad, stored = np.isin(chunk.lines, list(chunk.malformed)), {}
    notation = NumberFormat(options.decimal, chunk.decimal_comma)
    for column in columns:
        try:
            stored[column], bad = cells.convert_column(chunk.columns, column, notation)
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
    return sorted(errors, key=lambda row_error: row_error[0]), profile_part(stored, chunk.lines, label)


def _format_cell(cell: pa.Scalar) -> str:
    try:
        value = cell.as_py()
    except (ValueError, OverflowError):
        return "the cell"
    return f"{value[0] if isinstance(value, list) and len(value) == 1 else value!r:.60}"


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
