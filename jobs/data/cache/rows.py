"""Reads a file as its table means it: with partition columns, and without deleted rows or those that `where` drops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import is_list, list_lengths
from evenkeel.jobs.data.cache import cells, text_windows
from evenkeel.jobs.data.cache.cell_rules import ColumnOverrides, cell_rules
from evenkeel.jobs.data.cache.cell_types import UnreadableColumn
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.files import DataFile, conditions
from evenkeel.jobs.data.parsing import MISSING_WORDS, NumberFormat
from evenkeel.jobs.data.readers import reader_for, tfrecord
from evenkeel.jobs.data.readers.chunk import Chunk, has_column, normalize_name, struct_fields
from evenkeel.jobs.data.readers.compression import open_decompressed
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.where import Comparison, Condition, columns_of, comparisons
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_MAX_EMPTY_BYTES = 256


def stored_columns(file: DataFile, options: Files, wanted: Sequence[str]) -> list[str]:
    """Return the columns that the file itself holds, by the names that its table gives them."""
    if _is_empty_part(file):
        return []
    sought = [_stored_name(file, name) for name in wanted if not has_column(file.partition, name)]
    names = reader_for(file, options).columns(file, options, sought)
    if file.stored_names is None:
        return names
    # A column that the table has dropped is still in its files.
    logical = {stored: name for name, stored in file.stored_names.items()}
    return [logical[name] for name in names if name in logical]


def with_partition(file: DataFile, stored: Sequence[str]) -> list[str]:
    return [*stored, *(name for name in file.partition if not has_column(stored, name))]


def read_chunks(
    file: DataFile,
    options: Files,
    columns: Sequence[Column],
    constants: Mapping[str, str],
    label: Column | None = None,
) -> Iterator[Chunk]:
    """Yield the columns' cells. A column that a table's file lacks is missing in each row, unless it is the label."""
    if _is_empty_part(file):
        return
    wanted = list(dict.fromkeys(name for c in columns for name in c.sources if name not in constants))
    if windowed := next((column for column in columns if column.window), None):
        if others := [name for name in (*wanted, *columns_of(file.where)) if name != windowed.name]:
            raise InputError(f"{file} is read as plain text, so it has no column {others[0]}.")
        if file.where or file.kept_rows:
            raise InputError(f"{file} is read as running text, so its rows cannot be filtered.")
        yield from (_fill(chunk, constants) for chunk in text_windows.read(file, options, windowed))
        return
    wanted = list(dict.fromkeys([*wanted, *columns_of(file.where)]))
    read, filled, presence = wanted, dict[str, str | None](constants), {}
    if file.table:
        stored = stored_columns(file, options, wanted)
        partition = {normalize_name(name): value for name, value in file.partition.items()}
        names = set(map(normalize_name, stored))
        presence = {name: normalize_name(name) in names | partition.keys() for name in wanted}
        # Without any of the columns, the file is no part of this table, and the reader says what it lacks.
        is_foreign = not names.intersection(map(normalize_name, wanted)) and not all(presence.values())
        lacking = [
            own for own in wanted if normalize_name(own) not in names and not struct_fields(own, stored)
        ]
        filled |= {
            name: partition.get(normalize_name(name))
            for name in lacking
            if presence[name] or not (is_foreign or (label and name == label.name))
        }
        # Some column must be read, to count the rows.
        read = [name for name in wanted if name not in filled] or stored[:1]
    stored_as = {name: _stored_name(file, name) for name in read}
    reader = reader_for(file, options)
    as_text = [own for own in columns if own.kind not in ("number", "numbers", "label") or own.positive]
    text_names = {name for column in as_text for name in column.gathered or [column.name]} & set(read)
    number_names = {name for own in set(columns) - set(as_text) for name in own.sources}
    for chunk in reader.read(file, options, list(stored_as.values())):
        if reader is tfrecord:
            chunk = tfrecord.with_floats_as_text(chunk, text_names)
        if options.decimal == "," and not options.legacy_types:
            chunk = _with_decimal_commas(chunk, number_names | (set(read) - text_names))
        found = {name: chunk.columns[stored] for name, stored in stored_as.items()}
        chunk = _fill(
            replace(chunk, columns=found, presence=presence, is_typed=reader.FORMAT.is_typed), filled
        )
        if file.kept_rows:
            chunk = _keep(chunk, _is_live(file.kept_rows, chunk.lines))
        yield _apply_where(file, options, file.where, chunk) if file.where and len(chunk.lines) else chunk


def _is_empty_part(file: DataFile) -> bool:
    """A task without rows leaves a file without a header, which has a few bytes if it is compressed."""
    if not file.may_be_empty or file.size > _MAX_EMPTY_BYTES:
        return False
    with open_decompressed(file) as stream:
        return not stream.read(1)


def _stored_name(file: DataFile, name: str) -> str:
    mapping = (file.stored_names or {}).items()
    return next((stored for own, stored in mapping if normalize_name(own) == normalize_name(name)), name)


def _fill(chunk: Chunk, values: Mapping[str, str | None]) -> Chunk:
    filled = {name: pa.repeat(pa.scalar(own, pa.string()), len(chunk.lines)) for name, own in values.items()}
    return replace(chunk, columns=chunk.columns | filled)


def _with_decimal_commas(chunk: Chunk, names: set[str]) -> Chunk:
    """Write the number cells of a workbook as its text cells are, since 1.125 would be read as 1125."""
    rewritten = {
        name: pc.if_else(is_number, pc.replace_substring(chunk.columns[name], ".", ","), chunk.columns[name])
        for name, is_number in chunk.number_cells.items()
        if name in names
    }
    return replace(chunk, columns=chunk.columns | rewritten)


def _is_live(kept_rows: bytes, lines: Array) -> Array:
    bits, rows = np.frombuffer(kept_rows, np.uint8), lines - 1
    is_set = bits[np.minimum(rows >> 3, len(bits) - 1)] >> (7 - (rows & 7)) & 1
    return np.asarray((rows >= 8 * len(bits)) | (is_set == 1))


def _keep(chunk: Chunk, is_kept: Array) -> Chunk:
    return chunk if is_kept.all() else chunk.take(pa.array(np.flatnonzero(is_kept)), chunk.lines[is_kept])


def _apply_where(file: DataFile, options: Files, where: Condition, chunk: Chunk) -> Chunk:
    """Drop the rows that do not pass. One whose fate hangs on a cell that cannot be compared is malformed."""
    notation = NumberFormat(options.decimal, chunk.decimal_comma)
    outcomes = {
        own: conditions.compare(own, _single_values(file, options, own, chunk), notation, file)
        for own in comparisons(where)
    }
    passes = conditions.combine(where, {own: found.passes for own, found in outcomes.items()})
    may_pass = conditions.combine(
        where, {own: found.passes | found.is_bad for own, found in outcomes.items()}
    )
    malformed = dict(chunk.malformed)
    for own, found in outcomes.items():
        for row in np.flatnonzero(found.is_bad & may_pass & ~passes).tolist():
            cell, constant = f"{chunk.columns[own.column][row]}"[:60], conditions.describe_constant(own)
            problem = f"has {own.column} {cell!r}, which `where` cannot compare with {constant}"
            malformed.setdefault(int(chunk.lines[row]), problem)
    return _keep(replace(chunk, malformed=malformed), passes)


def _single_values(file: DataFile, options: Files, comparison: Comparison, chunk: Chunk) -> pa.Array:
    """Return one value a row, trimmed, and null where it is missing. A word that `where` names is never missing."""
    rules = cell_rules(file, options, comparison.column, ColumnOverrides(), is_typed=chunk.is_typed)
    values, column = chunk.columns[comparison.column], Column(comparison.column, "id")
    refusal = InputError(f"{file}: `where` compares single values, and column {column.name} holds more.")
    if is_list(values.type) and list_lengths(values).max() > 1:
        raise refusal
    try:
        values = cells.single_values(values, column, rules)
    except UnreadableColumn:
        raise refusal from None
    if not (pa.types.is_string(values.type) or pa.types.is_large_string(values.type)):
        return values
    text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    is_missing = pc.is_in(text, pa.array(["", *rules.missing.listed]))
    if rules.missing.has_usual_words or any(isinstance(value, Decimal) for value in comparison.values):
        is_missing = pc.or_(is_missing, pc.is_in(pc.utf8_lower(text), pa.array(MISSING_WORDS)))
    named = pa.array([value for value in comparison.values if isinstance(value, str)], pa.string())
    return pc.if_else(pc.and_not(is_missing, pc.is_in(text, named)), None, text)
