"""Draws a sample of rows from files that are spread over a table."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.cache.cell_rules import CellRules
from evenkeel.jobs.data.cache.cell_types import decode
from evenkeel.jobs.data.cache.cells import convert_weighted_ids
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.headers import read_column_names
from evenkeel.jobs.data.cache.rows import read_chunks
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.inspect.drafting.sample import ColumnSample, TableSample
from evenkeel.jobs.data.parsing import MissingStrings, NumberFormat
from evenkeel.jobs.data.readers import json_lines, libsvm, reader_for
from evenkeel.jobs.data.readers.chunk import UnreadableType, has_column, normalize_name
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_FILES = 24
_KEPT_ROWS, _KEPT_BYTES = 200_000, 1 << 25
_READ_BYTES = 1 << 28
_MAX_SPLIT_INDICES = 1000


def choose_files(count: int) -> list[int]:
    """Return the positions of the files to sample. An even stride could meet the same hour of every day."""
    random = np.random.default_rng(0)
    return [int(random.choice(stretch)) for stretch in np.array_split(np.arange(count), min(count, _FILES))]


def take_sample(
    files: list[DataFile], options: Files, label: str | None, *, is_thorough: bool = False
) -> TableSample:
    """Draw rows at random from files spread over the table. If `is_thorough`, every row of every file may be drawn."""
    chosen = list(range(len(files))) if is_thorough else choose_files(len(files))
    names, unusable = _shared_names(_read_headers([files[at] for at in chosen], options, label))
    wide_vectors: list[str] = []
    while names:
        stored = [own for name in names for own in (_vector_parts(name) if name in wide_vectors else [name])]
        try:
            table = _draw(files, chosen, options, stored, is_thorough)
        except UnreadableType as error:
            if error.column not in names:
                raise
            if error.is_wide_vector and error.column not in wide_vectors:
                wide_vectors.append(error.column)
            else:
                names.remove(error.column)
                unusable[error.column] = f"it {error.problem.partition('. ')[0].rstrip('.')}"
            continue
        columns = table.columns | {name: _as_weighted_ids(name, table) for name in wide_vectors}
        columns = {name: columns[name] for name in names if name in columns}
        if reader_for(files[0], options) is libsvm:
            columns = {own.name: own for column in columns.values() for own in _split_unscaled(column)}
        return replace(table, columns=columns, unusable=unusable | table.unusable)
    raise InputError(f"{files[0]} has no column that can be read.")


def _read_headers(files: list[DataFile], options: Files, label: str | None) -> dict[DataFile, list[str]]:
    """Return the columns of each file but for empty parts. In JSON, a map is one column, and not one for each key."""
    cache = Cache(None)
    headers = {file: read_column_names(cache, file, options, [label] if label else []) for file in files}
    headers = {file: header for file, header in headers.items() if header}
    in_json = [file for file in headers if reader_for(file, options) is json_lines]
    maps = {name for file in in_json for name in json_lines.find_maps(file, options)}
    for file in in_json:
        names = (parent if (parent := own.rpartition(".")[0]) in maps else own for own in headers[file])
        headers[file] = list(dict.fromkeys(names))
    return headers


def _draw(
    files: list[DataFile], chosen: list[int], options: Files, names: list[str], is_thorough: bool
) -> TableSample:
    count, random, unusable = len(chosen), np.random.default_rng(0), {}
    pieces: list[_Piece] = []
    rows, share, is_counted, decimal_comma, is_typed = 0, 1.0, True, False, True
    for at in chosen:
        bytes_read = 0
        for chunk in read_chunks(files[at], options, [Column(name, "verbatim") for name in names], {}):
            if not is_thorough and bytes_read > _READ_BYTES / count:
                is_counted = False
                break
            batch = pa.record_batch([chunk.columns[name] for name in names], names=names)
            rows, bytes_read = rows + len(batch), bytes_read + batch.nbytes
            decimal_comma, is_typed = decimal_comma or chunk.decimal_comma, is_typed and chunk.is_typed
            if len(batch):
                pieces.append(_Piece(at, batch, random.random(len(batch))).below(share))
                share = _thin(pieces, share)
    if not rows:
        raise InputError(f"{files[0]} has no rows.")
    columns, number_format = {}, NumberFormat(suggests_comma=decimal_comma)
    rules = CellRules(MissingStrings(has_usual_words=not is_typed))
    for name in names:
        try:
            cells = pa.concat_arrays(list(_same_type(pieces, name)))
            columns[name] = ColumnSample(name, cells, number_format, rules)
        except pa.ArrowException:
            unusable[name] = "its type differs between files"
    positions = np.concatenate([np.full(len(piece.batch), piece.file) for piece in pieces])
    partition = frozenset(name for name in names if has_column(files[0].partition, name))
    return TableSample(columns, unusable, positions, round(rows * len(files) / count), is_counted, partition)


def _vector_parts(name: str) -> list[str]:
    return [f"{name}.indices", f"{name}.values"]


def _as_weighted_ids(name: str, table: TableSample) -> ColumnSample:
    """Join the indices and the values of a sparse vector that is too wide to be read as numbers."""
    indices, values = (table.columns[own] for own in _vector_parts(name))
    ids, weights, _ = convert_weighted_ids(
        {indices.name: indices.cells, values.name: values.cells},
        Column(indices.name, "ids", weights=values.name),
        values.number_format,
        values.rules,
    )
    cells = pa.MapArray.from_arrays(ids.offsets, ids.flatten().dictionary_decode(), weights.flatten())
    return replace(
        indices, name=name, cells=cells, read_from={"column": indices.name, "weights": values.name}
    )


def _split_unscaled(column: ColumnSample) -> Iterator[ColumnSample]:
    """Make each index of a LIBSVM column a number, with its own normalisation, if the values are not scaled."""
    if not pa.types.is_map(column.cells.type) or column.has_small_weights:
        yield column
        return
    keys, values = pc.dictionary_encode(column.cells.keys), column.cells.items.to_numpy()
    if len(keys.dictionary) > _MAX_SPLIT_INDICES:
        yield column
        return
    codes, size = keys.indices.to_numpy(), len(column.cells)
    rows = np.repeat(np.arange(size), np.diff(column.cells.offsets.to_numpy()))
    for code, index in sorted(enumerate(keys.dictionary.to_pylist()), key=lambda own: int(own[1])):
        numbers = np.bincount(rows[codes == code], values[codes == code], size).astype(np.float32)
        yield replace(column, name=f"{column.name}.{index}", cells=pa.array(numbers), is_number=True)


@dataclass(frozen=True)
class _Piece:
    file: int
    batch: pa.RecordBatch
    draws: Array
    """A uniform number for each row. The sample is the rows whose number is below its share."""

    def below(self, share: float) -> "_Piece":
        is_kept = self.draws < share
        return self if is_kept.all() else _Piece(self.file, self.batch.filter(is_kept), self.draws[is_kept])


def _thin(pieces: list[_Piece], share: float) -> float:
    """Drop rows until the sample is within its limits, and return the share that is kept from now on."""
    rows, size = sum(len(piece.batch) for piece in pieces), sum(piece.batch.nbytes for piece in pieces)
    if (excess := max(rows / _KEPT_ROWS, min(size / _KEPT_BYTES, rows / 1000))) > 1:
        share /= excess
        pieces[:] = [piece.below(share) for piece in pieces]
    return share


def _same_type(pieces: list[_Piece], name: str) -> Iterator[pa.Array]:
    arrays = [piece.batch.column(name) for piece in pieces]
    arrays = [own.dictionary_decode() if pa.types.is_dictionary(own.type) else own for own in arrays]
    kinds = {array.type for array in arrays if array.null_count < len(array)} or {arrays[0].type}
    if len(kinds) == 1:
        kind = kinds.pop()
    else:
        # Writers store the same values in different types, and a run reads all of those as their text.
        arrays = [decode(own, as_ids=True, is_legacy=False) for own in arrays]
        kind = pa.list_(pa.string()) if any(map(pa.types.is_nested, kinds)) else pa.string()
        if any(map(pa.types.is_map, kinds)):
            kind = pa.map_(pa.string(), pa.float64())
    for array in arrays:
        yield pa.nulls(len(array), kind) if array.null_count == len(array) else array.cast(kind)


def _shared_names(headers_by_file: dict[DataFile, list[str]]) -> tuple[list[str], dict[str, str]]:
    """Return the columns that every file has once, and the reason why each other one cannot be read."""
    files, headers = list(headers_by_file), list(headers_by_file.values())
    counts = [Counter(map(normalize_name, header)) for header in headers]
    for path, own in zip(files, counts, strict=True):
        if 2 * len(own.keys() & counts[0].keys()) < min(len(own), len(counts[0])):
            raise InputError(f"{files[0]} and {path} have different columns. Name the files of one table.")
    spellings = {normalize_name(name): name.strip() for header in headers[::-1] for name in header}
    names, unusable = [], {}
    for key in dict.fromkeys(key for own in counts for key in own):
        lacking = [path for path, own in zip(files, counts, strict=True) if key not in own]
        if not key:
            unusable[""] = "a column without a name"
        elif any(own[key] > 1 for own in counts):
            unusable[spellings[key]] = "several columns have this name"
        elif lacking:
            unusable[spellings[key]] = f"{len(lacking)} of {len(files)} sampled files lack it"
        else:
            names.append(spellings[key])
    return names, unusable
