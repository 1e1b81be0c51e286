"""Converts the cells that a reader found into the typed columns of the cache."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data import parsing
from evenkeel.jobs.data.arrow import flatten_lists, is_list, list_lengths, to_lists, to_mask
from evenkeel.jobs.data.cache import cell_types
from evenkeel.jobs.data.cache.cell_rules import CellRules
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.dates import parse_times
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.spec.features import MAX_LIST_WIDTH, FeatureKind
from evenkeel.monitor.common.arrays import Array

MAX_LIST_ITEMS = 100_000

_USUAL_RULES = CellRules()
_PARSE_ERRORS = {
    "label": "is not a label; for class names, set data.label.positive",
    "time": "is neither a number nor a date such as 2024-01-31; for other dates, set the source's `date_format`",
}


class BadCells(NamedTuple):
    """Cells that are neither empty nor a value of their column's kind."""

    rows: Array
    source: str
    problem: str


class ListTooLong(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def convert_column(
    raw_columns: Mapping[str, pa.Array],
    column: Column,
    notation: NumberFormat,
    rules: CellRules = _USUAL_RULES,
) -> tuple[pa.Array, list[BadCells]]:
    """Return the typed column and its bad cells. Missing ids become null, and missing numbers NaN.

    Raises `UnreadableColumn`. Ids for which `has_weights` is true come without them: see `convert_weighted_ids`.
    """
    if column.gathered:
        return _gather_columns(raw_columns, column, notation, rules)
    if has_weights(raw_columns, column):
        ids, _, bad = convert_weighted_ids(raw_columns, column, notation, rules)
        return ids, bad
    cells, column = decode_cells(raw_columns[column.name], column, rules), _with_missing(column, rules)
    if column.kind == "verbatim":
        return _as_text(cells, "|"), []
    if column.tokens:
        return _convert_text(cells, column), []
    if column.kind in ("ids", "numbers"):
        items, rows = _list_items(cells, column, notation, rules)
        values, bad = _convert_items(items, column, notation, rules)
        return _as_lists(values, rows, len(cells)), _in_rows(bad, rows)
    bad = []
    if is_list(cells.type):
        cells, is_long = _unwrap_scalars(cells)
        bad.append(BadCells(np.flatnonzero(is_long), column.name, "is a list, and one value is expected"))
    values, others = _convert_items(cells, column, notation, rules)
    return values, bad + others


def has_weights(raw_columns: Mapping[str, pa.Array], column: Column) -> bool:
    if column.kind != "ids" or column.tokens or column.gathered:
        return False
    return bool(column.weights or pa.types.is_map(raw_columns[column.name].type))


def convert_weighted_ids(
    raw_columns: Mapping[str, pa.Array], column: Column, notation: NumberFormat, rules: CellRules
) -> tuple[pa.Array, pa.Array, list[BadCells]]:
    """Return lists of ids, lists of their weights, and the bad cells. A missing id is dropped with its weight."""
    cells, size = decode_cells(raw_columns[column.name], column, rules), len(raw_columns[column.name])
    as_numbers, bad = Column(column.weights or column.name, "numbers", column.separator), []
    if pa.types.is_map(cells.type):
        if column.weights:
            raise cell_types.UnreadableColumn("has weights of its own, so remove the feature's `weights`.")
        items, numbers, rows = _map_items(cells)
        if column.separator and not parsing.is_numeric(items.type):
            items, inner = _split_items(items, column.separator)
            numbers, rows = numbers.take(inner), rows[inner]
    else:
        items, rows = _list_items(cells, column, notation, rules)
        lists = decode_cells(raw_columns[column.weights], as_numbers, rules)
        numbers, number_rows = _list_items(lists, as_numbers, notation, rules)
        fits = np.bincount(rows, minlength=size) == np.bincount(number_rows, minlength=size)
        problem = f"does not hold one weight for each id of {column.name}"
        bad.append(BadCells(np.flatnonzero(~fits), column.weights, problem))
        items, numbers, rows = items.filter(fits[rows]), numbers.filter(fits[number_rows]), rows[fits[rows]]
    ids, bad_ids = _convert_items(items, _with_missing(column, rules), notation, rules)
    weights = _convert_items(numbers, as_numbers, notation, rules)[0].to_numpy()
    is_present = to_mask(ids.dictionary.is_valid())[ids.indices.to_numpy()]
    invalid = np.flatnonzero(is_present & np.isnan(weights))
    bad_weights = BadCells(invalid, as_numbers.name, "has a weight that is missing or not a finite number")
    id_lists = _as_lists(ids, rows, size)
    weight_lists = pa.ListArray.from_arrays(id_lists.offsets, np.nan_to_num(weights[is_present]))
    return id_lists, weight_lists, bad + _in_rows([*bad_ids, bad_weights], rows)


def decode_cells(cells: pa.Array, column: Column, rules: CellRules) -> pa.Array:
    """Return the cells in a type that the column's kind can be parsed from, or raise `UnreadableColumn`."""
    is_list_of_ids = column.kind == "ids" and not column.tokens
    as_ids = is_list_of_ids or column.kind in ("id", "verbatim") or bool(column.positive)
    if column.kind in ("ids", "numbers") and not column.tokens and is_list(cells.type):
        _check_lengths(list_lengths(cells))
    cells = cell_types.decode(cells, as_ids=as_ids, is_legacy=rules.is_legacy)
    cell_types.check_readable(cells, takes_maps=is_list_of_ids or column.kind == "verbatim")
    return cells


def single_values(cells: pa.Array, column: Column, rules: CellRules) -> pa.Array:
    """Return each row's one value as it is parsed, also where the file stores it as a list of one item."""
    cells = decode_cells(cells, column, rules)
    return _unwrap_scalars(cells)[0] if is_list(cells.type) else cells


def _with_missing(column: Column, rules: CellRules) -> Column:
    return (
        replace(column, missing=(*column.missing, *rules.missing.listed)) if rules.missing.listed else column
    )


def _in_rows(bad_items: list[BadCells], rows: Array) -> list[BadCells]:
    return [error._replace(rows=np.unique(rows[error.rows])) for error in bad_items]


def _map_items(maps: pa.MapArray) -> tuple[pa.Array, pa.Array, Array]:
    """Return the keys, the values and the row of each, of maps that `decode_cells` has returned."""
    return maps.keys, maps.items, np.repeat(np.arange(len(maps)), np.diff(maps.offsets.to_numpy()))


def _convert_items(
    cells: pa.Array, column: Column, notation: NumberFormat, rules: CellRules
) -> tuple[pa.Array, list[BadCells]]:
    if column.kind in ("id", "ids"):
        ids, rounded = _convert_ids(cells, column, rules)
        problem = "is an id that lost digits when it was saved as a float; save the column as text"
        return ids, [BadCells(rounded, column.name, problem)]
    if column.positive:
        return _convert_named_labels(cells, column, rules), []
    if column.kind == "time":
        parsed = parse_times(_null_if_listed(cells, column.missing), notation, rules.dates)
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


def _convert_ids(cells: pa.Array, column: Column, rules: CellRules) -> tuple[pa.DictionaryArray, Array]:
    """Return the dictionary-encoded canonical ids, and the rows whose id has lost digits."""
    if pa.types.is_float16(cells.type):
        cells = cells.cast(pa.float32())
    elif not parsing.is_numeric(cells.type):
        cells = cells.cast(pa.string())
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    names, is_rounded = parsing.canonicalize_ids(
        encoded.dictionary, strip_zeros=column.strip_zeros, has_usual_words=rules.missing.has_usual_words
    )
    if column.keeps_none and pa.types.is_string(encoded.dictionary.type):
        written = pc.utf8_trim_whitespace(encoded.dictionary)
        names = pc.if_else(pc.equal(pc.ascii_lower(written), "none"), written, names)
    if column.missing:
        missing = parsing.canonicalize_missing(column.missing, strip_zeros=column.strip_zeros)
        names = pc.if_else(pc.is_in(names, missing), None, names)
    rounded = np.flatnonzero(is_rounded[encoded.indices.to_numpy()] if is_rounded.any() else ())
    return pa.DictionaryArray.from_arrays(encoded.indices, names, safe=False), rounded


def _convert_named_labels(cells: pa.Array, column: Column, rules: CellRules) -> pa.Array:
    ids, _ = _convert_ids(cells, column, rules)
    positive, _ = parsing.canonicalize_ids(
        pa.array([column.positive]), strip_zeros=False, has_usual_words=False
    )
    is_positive = pc.equal(pc.utf8_lower(ids.dictionary), pc.utf8_lower(positive)[0])
    return is_positive.cast(pa.float32()).fill_null(np.nan).take(ids.indices)


def _convert_text(cells: pa.Array, column: Column) -> pa.ListArray:
    """Tokenize each cell. No word stands for a missing value here, unless the feature's `missing` lists it."""
    if column.window and is_list(cells.type):
        tokens, rows = flatten_lists(cells)
    else:
        texts = _null_if_listed(_as_text(cells, " "), column.missing)
        tokens, rows = column.tokenizer.tokenize(texts)
        is_kept = _positions_in_lists(rows) < MAX_LIST_WIDTH
        tokens, rows = tokens.filter(is_kept), rows[is_kept]
    return _as_lists(pc.dictionary_encode(tokens), rows, len(cells))


def _null_if_listed(cells: pa.Array, words: tuple[str, ...]) -> pa.Array:
    if not (words and pa.types.is_string(cells.type)):
        return cells
    return pc.if_else(pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(words)), None, cells)


def _as_text(cells: pa.Array, between_items: str) -> pa.Array:
    if pa.types.is_map(cells.type):
        keys, weights, rows = _map_items(cells)
        pairs = pc.binary_join_element_wise(
            keys.cast(pa.string()), weights.cast(pa.string()).fill_null(""), ":"
        )
        cells = to_lists(pairs, np.bincount(rows, minlength=len(cells)))
    if is_list(cells.type):
        return pc.binary_join(cells.cast(pa.list_(pa.string())), between_items)
    return cells.cast(pa.string())


def _positions_in_lists(rows: Array) -> Array:
    lengths = np.bincount(rows)
    return np.asarray(np.arange(len(rows)) - np.repeat(np.cumsum(lengths) - lengths, lengths))


def _gather_columns(
    raw_columns: Mapping[str, pa.Array], column: Column, notation: NumberFormat, rules: CellRules
) -> tuple[pa.Array, list[BadCells]]:
    kind: FeatureKind = "id" if column.kind == "ids" else "number"
    arrays, bad = [], []
    for name in column.gathered:
        scalar = replace(column, name=name, kind=kind, gathered=())
        values, errors = convert_column(raw_columns, scalar, notation, rules)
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
    _check_lengths(lengths)
    if pa.types.is_dictionary(items.type) and items.dictionary.null_count:
        is_present = to_mask(items.dictionary.is_valid())[items.indices.to_numpy()]
        items, lengths = items.filter(is_present), np.bincount(rows[is_present], minlength=size)
    return to_lists(items, lengths)


def _check_lengths(lengths: Array) -> None:
    if lengths.max(initial=0) > MAX_LIST_ITEMS:
        raise ListTooLong(int(lengths.argmax()))


def _unwrap_scalars(lists: pa.Array) -> tuple[pa.Array, Array]:
    """Unwrap lists of one item, as TFRecord and slot lines store scalars. Also return which lists are longer."""
    lengths = list_lengths(lists)
    return flatten_lists(lists)[0].take(pa.array(np.cumsum(lengths) - 1, mask=lengths != 1)), lengths > 1


def _list_items(
    cells: pa.Array, column: Column, notation: NumberFormat, rules: CellRules
) -> tuple[pa.Array, Array]:
    """Return the items of all cells, and the row of each."""
    if not is_list(cells.type):
        if parsing.is_numeric(cells.type) or pa.types.is_decimal(cells.type):
            return cells.drop_null(), np.flatnonzero(to_mask(cells.is_valid()))
        is_numbers = column.kind == "numbers"
        keeps_commas = is_numbers and (notation.decimal == "," or notation.suggests_comma)
        words = parsing.MISSING_WORDS if is_numbers or rules.missing.has_usual_words else ("",)
        texts = _null_if_listed(cells.cast(pa.string()), rules.missing.listed)
        return flatten_lists(_split_cells(texts, column.separator, keeps_commas, words))
    items, rows = flatten_lists(cells)
    if column.separator and not parsing.is_numeric(items.type):
        items, inner = _split_items(items, column.separator)
        rows = rows[inner]
    return items, rows


def _split_items(items: pa.Array, separator: str) -> tuple[pa.Array, Array]:
    return flatten_lists(pc.split_pattern(items.cast(pa.string()).fill_null(""), separator))


def _split_cells(
    text: pa.Array, separator: str, keeps_commas: bool, missing_words: tuple[str, ...]
) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    characters = bytes(text.buffers()[2] or b"")
    if b"[" in characters:
        # As pandas and JSON write a list.
        is_bracketed = pc.and_(pc.starts_with(text, "["), pc.ends_with(text, "]"))
        text = pc.if_else(is_bracketed, pc.replace_substring_regex(text, r"""^\[|\]$|['"]""", ""), text)
    if not separator:
        # Hive writes Ctrl-B between the items of an array.
        for mark in "\x02|;" if keeps_commas else "\x02|;,":
            if mark.encode() in characters:
                text = pc.replace_substring(text, mark, " ")
    text = pc.utf8_trim_whitespace(text)
    is_empty = pc.is_in(pc.ascii_lower(pc.utf8_slice_codeunits(text, 0, 6)), pa.array(missing_words))
    text = pc.if_else(is_empty, None, text) if pc.any(is_empty).as_py() else text
    if separator:
        return pc.split_pattern(text, separator)
    return pc.ascii_split_whitespace(text) if characters.isascii() else pc.utf8_split_whitespace(text)
