"""Reads an input file into the cache: it converts each chunk, profiles it, and writes it as a part."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from evenkeel.jobs.data.cache import cells
from evenkeel.jobs.data.cache.cell_rules import CellRules, ColumnOverrides, cell_rules
from evenkeel.jobs.data.cache.cell_types import UnreadableColumn, is_binary
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.decimal_marks import find_mark_examples
from evenkeel.jobs.data.cache.parts import (
    IS_BAD_COLUMN,
    LINE_COLUMN,
    MAX_LISTED_ERRORS,
    PROFILE_FILE,
    CachedFile,
    Examples,
    hash_file,
)
from evenkeel.jobs.data.cache.profiling import LabelRule, profile_part
from evenkeel.jobs.data.cache.rows import read_chunks
from evenkeel.jobs.data.cache.store import Cache, digest, write_columns
from evenkeel.jobs.data.dates import classify_order
from evenkeel.jobs.data.files import DataFile, file_key
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.data.profiles.profile import Profile, ProfileMerger
from evenkeel.jobs.data.readers.chunk import Chunk, has_column
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.where import columns_of, describe_condition
from evenkeel.monitor.common.errors import InputError

_CONVERTING_THREADS = 2

_LineError = tuple[int, str | None, str]


class _StoredChunk(NamedTuple):
    errors: list[_LineError]
    """The chunk's first row errors."""
    profile: Profile
    dates: Examples
    marks: Examples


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
    pending: deque[Future[_StoredChunk]] = deque()
    is_typed, binary, dates, marks = False, set[str](), Examples(), Examples()

    def collect() -> None:
        stored = pending.popleft().result()
        for known, new in ((dates, stored.dates), (marks, stored.marks)):
            known.update({name: found | known.get(name, {}) for name, found in new.items()})
        errors.extend(stored.errors[: max_errors - len(errors)])
        profiles.add(stored.profile)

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
    (folder / PROFILE_FILE).write_text(profiles.result().model_dump_json(), encoding="utf-8")
    spelling = {"is_typed": is_typed, "binary": sorted(binary), "dates": dates, "marks": marks}
    return {"rows": rows, "flaws": errors, "malformed": malformed, "presence": presence, **spelling}


def _store_chunk(
    chunk: Chunk,
    columns: Mapping[Column, CellRules],
    path: DataFile,
    options: Files,
    label: LabelRule | None,
    target: Path,
    max_errors: int,
) -> _StoredChunk:
    """Write the chunk as a part, unless it has no rows."""
    errors: list[_LineError] = [(line, None, problem_text) for line, problem_text in chunk.malformed.items()]
    if not len(chunk.lines):
        return _StoredChunk(errors, Profile(), {}, {})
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
    write_columns(target, {LINE_COLUMN: pa.array(chunk.lines), IS_BAD_COLUMN: pa.array(is_bad), **by_key})
    errors.sort(key=lambda row_error: row_error[0])
    dates, marks = _find_date_examples(chunk, columns), find_mark_examples(chunk, list(columns), options)
    return _StoredChunk(errors, profile_part(stored, chunk.lines, label), dates, marks)


def _find_date_examples(chunk: Chunk, columns: Mapping[Column, CellRules]) -> Examples:
    examples: Examples = {}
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
