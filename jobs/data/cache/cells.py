"""Converts the cells that a reader found into the typed columns of the cache."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data import parsing
from evenkeel.jobs.data.arrow import flatten_lists, is_list, to_mask
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.data.text.tokenizer import Tokenizer
from evenkeel.jobs.spec.features import MAX_LIST_WIDTH, FeatureKind, Tokens
from evenkeel.monitor.common.arrays import Array

MAX_LIST_ITEMS = 100_000

_PARSE_ERRORS = {
    "label": "is not a label; for class names, set data.label.positive",
    "time": "is neither a number nor a date such as 2024-01-31",
}


@dataclass(frozen=True, order=True)
class Column:
    """A column of a file, and how its cells are parsed. Its field names are stored in runs and in cache keys."""

    name: str
    kind: FeatureKind | Literal["label", "time", "verbatim"]
    separator: str = ""
    missing: tuple[str, ...] = ()
    gathered: tuple[str, ...] = ()
    """If set, this is a list with one item from each of these columns of the file."""
    positive: str = ""
    """The name of the positive class, if labels are names."""
    strip_zeros: bool = False
    keeps_none: bool = False
    """Whether `none` is a name, as it may be for a class, and not a missing value."""
    tokens: Tokens | Literal[""] = ""
    """If set, the cell is a text, and its tokens are the ids of the list."""
    lowercase: bool = False
    window: int = 0
    """If set, whole files are split into rows of this many tokens."""

    @cached_property
    def key(self) -> str:
        """The column's name in the cache. It omits defaults, so that a new field leaves stored keys as they are."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return json.dumps({name: value for name, value in values.items() if value})

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.tokens
        return Tokenizer(self.tokens, self.lowercase, keeps_lines=bool(self.window))

    @property
    def sources(self) -> tuple[str, ...]:
        return self.gathered or (self.name,)


class BadCells(NamedTuple):
    """Cells that are neither empty nor a value of their column's kind."""

    rows: Array
    source: str
    problem: str


class ListTooLong(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def convert_column(
    raw_columns: Mapping[str, pa.Array], column: Column, notation: NumberFormat
) -> tuple[pa.Array, list[BadCells]]:
    """Return the typed column and its bad cells. Missing ids become null, and missing numbers NaN."""
    if column.gathered:
        return _gather_columns(raw_columns, column, notation)
    cells = raw_columns[column.name]
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if column.kind == "verbatim":
        return _as_text(cells, "|"), []
    if column.tokens:
        return _convert_text(cells, column), []
    if column.kind in ("ids", "numbers"):
        return _convert_lists(cells, column, notation)
    bad = []
    if is_list(cells.type):
        cells, is_long = unwrap_scalars(cells)
        bad.append(BadCells(np.flatnonzero(is_long), column.name, "is a list, and one value is expected"))
    values, others = _convert_items(cells, column, notation)
    return values, bad + others


def _convert_items(
    cells: pa.Array, column: Column, notation: NumberFormat
) -> tuple[pa.Array, list[BadCells]]:
    if column.kind in ("id", "ids"):
        ids, rounded = _convert_ids(cells, column)
        problem = "is an id that lost digits when it was saved as a float; save the column as text"
        return ids, [BadCells(rounded, column.name, problem)]
    if column.positive:
        return _convert_named_labels(cells, column), []
    if column.kind == "time":
        parsed = parsing.parse_times(cells, notation)
    else:
        parsed = parsing.parse_numbers(cells, notation, column.missing, is_label=column.kind == "label")
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = parsed.values.astype(np.float64 if column.kind == "time" else np.float32)
        for word in column.missing:
            with suppress(ValueError):
                numbers[numbers == np.float32(word)] = np.nan
    is_bad = parsed.is_bad | np.isinf(numbers)
    numbers[is_bad] = np.nan
    ambiguous = "can be read in two ways; set the source's `decimal`"
    invalid = _PARSE_ERRORS.get(column.kind, "is not a finite number")
    problems = [(parsed.is_ambiguous, ambiguous), (is_bad, invalid)]
    return pa.array(numbers), [BadCells(np.flatnonzero(mask), column.name, text) for mask, text in problems]


def _convert_ids(cells: pa.Array, column: Column) -> tuple[pa.DictionaryArray, Array]:
    """Return the dictionary-encoded canonical ids, and the rows whose id has lost digits."""
    if pa.types.is_float16(cells.type):
        cells = cells.cast(pa.float32())
    elif not parsing.is_numeric(cells.type):
        cells = cells.cast(pa.string())
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    names, is_rounded = parsing.canonicalize_ids(encoded.dictionary, strip_zeros=column.strip_zeros)
    if column.keeps_none and pa.types.is_string(encoded.dictionary.type):
        written = pc.utf8_trim_whitespace(encoded.dictionary)
        names = pc.if_else(pc.equal(pc.ascii_lower(written), "none"), written, names)
    if column.missing:
        missing, _ = parsing.canonicalize_ids(pa.array(column.missing), strip_zeros=column.strip_zeros)
        names = pc.if_else(pc.is_in(names, missing), None, names)
    rounded = np.flatnonzero(is_rounded[encoded.indices.to_numpy()] if is_rounded.any() else ())
    return pa.DictionaryArray.from_arrays(encoded.indices, names, safe=False), rounded


def _convert_named_labels(cells: pa.Array, column: Column) -> pa.Array:
    ids, _ = _convert_ids(cells, column)
    positive = parsing.canonicalize_ids(pa.array([column.positive]), strip_zeros=False)[0]
    is_positive = pc.equal(pc.utf8_lower(ids.dictionary), pc.utf8_lower(positive)[0])
    return is_positive.cast(pa.float32()).fill_null(np.nan).take(ids.indices)


def _convert_lists(
    cells: pa.Array, column: Column, notation: NumberFormat
) -> tuple[pa.Array, list[BadCells]]:
    keeps_commas = column.kind == "numbers" and (notation.decimal == "," or notation.suggests_comma)
    items, rows = _list_items(cells, column.separator, keeps_commas)
    values, bad = _convert_items(items, column, notation)
    bad = [error._replace(rows=np.unique(rows[error.rows])) for error in bad]
    return _as_lists(values, rows, len(cells)), bad


def _convert_text(cells: pa.Array, column: Column) -> pa.ListArray:
    """Tokenize each cell. No word stands for a missing value here, unless the feature's `missing` lists it."""
    if column.window and is_list(cells.type):
        tokens, rows = flatten_lists(cells)
    else:
        texts = _as_text(cells, " ")
        if column.missing:
            is_missing = pc.is_in(pc.utf8_trim_whitespace(texts), pa.array(column.missing))
            texts = pc.if_else(is_missing, None, texts)
        tokens, rows = column.tokenizer.tokenize(texts)
        is_kept = _positions_in_lists(rows) < MAX_LIST_WIDTH
        tokens, rows = tokens.filter(is_kept), rows[is_kept]
    return _as_lists(pc.dictionary_encode(tokens), rows, len(cells))


def _as_text(cells: pa.Array, between_items: str) -> pa.Array:
    if is_list(cells.type):
        return pc.binary_join(cells.cast(pa.list_(pa.string())), between_items)
    return cells.cast(pa.string())


def _positions_in_lists(rows: Array) -> Array:
    lengths = np.bincount(rows)
    return np.asarray(np.arange(len(rows)) - np.repeat(np.cumsum(lengths) - lengths, lengths))


def _gather_columns(
    raw_columns: Mapping[str, pa.Array], column: Column, notation: NumberFormat
) -> tuple[pa.Array, list[BadCells]]:
    kind: FeatureKind = "id" if column.kind == "ids" else "number"
    arrays, bad = [], []
    for name in column.gathered:
        scalar = replace(column, name=name, kind=kind, gathered=())
        values, errors = convert_column(raw_columns, scalar, notation)
        arrays.append(values.dictionary_decode() if kind == "id" else values)
        bad += errors
    items, width, size = pa.concat_arrays(arrays), len(arrays), len(arrays[0])
    items = items.take(np.arange(width * size).reshape(width, size).T.ravel())
    if kind == "id":
        items = pc.dictionary_encode(items, null_encoding="encode")
    return _as_lists(items, np.repeat(np.arange(size), width), size), bad


def _as_lists(items: pa.Array, rows: Array, size: int) -> pa.ListArray:
    """Group the items by row. A missing id is dropped, and a missing number keeps its position."""
    lengths = np.bincount(rows, minlength=size)
    if lengths.max(initial=0) > MAX_LIST_ITEMS:
        raise ListTooLong(int(lengths.argmax()))
    if pa.types.is_dictionary(items.type) and items.dictionary.null_count:
        is_present = to_mask(items.dictionary.is_valid())[items.indices.to_numpy()]
        items, lengths = items.filter(is_present), np.bincount(rows[is_present], minlength=size)
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), items)


def unwrap_scalars(lists: pa.Array) -> tuple[pa.Array, Array]:
    """Unwrap lists of one item, as TFRecord and slot lines store scalars. Also return which lists are longer."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return flatten_lists(lists)[0].take(pa.array(np.cumsum(lengths) - 1, mask=lengths != 1)), lengths > 1


def _list_items(cells: pa.Array, separator: str, keeps_commas: bool) -> tuple[pa.Array, Array]:
    if not is_list(cells.type):
        if parsing.is_numeric(cells.type):
            return cells.drop_null(), np.flatnonzero(to_mask(cells.is_valid()))
        return flatten_lists(_split_cells(cells.cast(pa.string()), separator, keeps_commas))
    items, rows = flatten_lists(cells)
    if separator and not parsing.is_numeric(items.type):
        items, inner = flatten_lists(pc.split_pattern(items.cast(pa.string()).fill_null(""), separator))
        rows = rows[inner]
    return items, rows


def _split_cells(text: pa.Array, separator: str, keeps_commas: bool) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    characters = bytes(text.buffers()[2] or b"")
    if b"[" in characters:
        # As pandas and JSON write a list.
        is_bracketed = pc.and_(pc.starts_with(text, "["), pc.ends_with(text, "]"))
        text = pc.if_else(is_bracketed, pc.replace_substring_regex(text, r"""^\[|\]$|['"]""", ""), text)
    if not separator:
        for mark in "|;" if keeps_commas else "|;,":
            if mark.encode() in characters:
                text = pc.replace_substring(text, mark, " ")
    text = pc.utf8_trim_whitespace(text)
    is_empty = pc.is_in(pc.ascii_lower(pc.utf8_slice_codeunits(text, 0, 6)), pa.array(parsing.MISSING_WORDS))
    text = pc.if_else(is_empty, None, text) if pc.any(is_empty).as_py() else text
    if separator:
        return pc.split_pattern(text, separator)
    return pc.ascii_split_whitespace(text) if characters.isascii() else pc.utf8_split_whitespace(text)
