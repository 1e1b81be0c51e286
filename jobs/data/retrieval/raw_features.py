"""The features of users and items before any vocabulary, in which they outlast the run that read them.

They are what an export's signatures take: a string for an id or a text, a float for a number, and lists of those.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import flatten_lists, list_lengths, to_lists, to_mask
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import Part
from evenkeel.jobs.data.cache.tables import Table
from evenkeel.jobs.data.features import UNKNOWN_ROW, Feature, Rows
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.data.preprocessing.statistics import read_numbers
from evenkeel.jobs.data.retrieval.verbatim import VerbatimReader
from evenkeel.jobs.data.row_ids import gather_cells, read_column
from evenkeel.monitor.common.arrays import Array

# The keys of `RawCells` are one of these and a name, and run folders store them. A history is kept as the id of
# its owner, and the key of a join under the name of its column.
CELLS, WEIGHTS, OWNER, JOIN_KEY = "feature:", "weights:", "history of:", "join key:"
RawCells = dict[str, pa.Array]

FLOATS = pa.list_(pa.float32())


def raw_type(column: Column) -> pa.DataType:
    if column.tokens or column.kind == "id":
        return pa.string()
    return {"ids": pa.list_(pa.string()), "number": pa.float32(), "numbers": FLOATS}[column.kind]


def read_raw(table: Table, feature: Feature, rows: Array, verbatim: VerbatimReader) -> RawCells:
    """Return the cells of a feature that the table supplies. A negative row gives null."""
    column = table.columns[feature.name]
    if column.tokens:
        return {CELLS + feature.name: _read_text(table, column, rows, verbatim)}
    read = partial(_read_cells, column, feature.width)
    raw = {CELLS + feature.name: gather_cells(table, rows, read, raw_type(column))}
    if feature.is_weighted:
        raw[WEIGHTS + feature.name] = gather_cells(table, rows, partial(_read_weights, column), FLOATS)
    return raw


def encode(features: FittedFeatures, names: Sequence[str], raw: RawCells, size: int) -> Rows:
    """Return rows with the features `names` as the model gets them. One that `raw` lacks reads as missing."""
    layout = features.layout
    rows = Rows.blank(layout, size)
    rows.keys[:] = np.arange(size)
    for name, feature in layout.features.items():
        cells = rows.cells(layout, name)
        if name in names and CELLS + name in raw:
            _encode_cells(features, feature, raw, cells)
        elif name in names and OWNER + name in raw and name in features.histories:
            cells[:] = features.history_indexes[name].latest(raw[OWNER + name], feature.width)
        elif not feature.has_ids:
            cells[:] = feature.normalize(np.full(cells.shape, np.nan))
        elif feature.kind != "ids":
            cells[:] = UNKNOWN_ROW
    return rows


def _read_cells(column: Column, width: int, part: Part, rows: Array) -> pa.Array:
    if column.kind not in ("number", "numbers"):
        return part.stored(column).take(rows)
    numbers = pa.array(read_numbers(part, column, width, rows).reshape(-1), pa.float32())
    return numbers if column.kind == "number" else to_lists(numbers, np.full(len(rows), width))


def _read_weights(column: Column, part: Part, rows: Array) -> pa.Array:
    """A part whose lists are all empty may have no weights."""
    has_weights = part.has(column.item_weights)
    return part.stored(column.item_weights).take(rows) if has_weights else pa.nulls(len(rows), FLOATS)


def _read_text(table: Table, column: Column, rows: Array, verbatim: VerbatimReader) -> pa.Array:
    """Return the texts as the file spells them. Where the file is gone, they are put together from their tokens."""
    texts = verbatim.read([(table, rows)], column.name)
    texts = pa.nulls(len(rows), pa.string()) if texts is None else texts
    has_tokens = pc.greater(pc.binary_length(read_column(table, column, rows)), 0).fill_null(False)
    if (is_lost := pc.and_(has_tokens, texts.is_null())).true_count:
        read = partial(_read_cells, column, 0)
        tokens = gather_cells(table, rows[to_mask(is_lost)], read, pa.list_(pa.string())).to_pylist()
        texts = pc.replace_with_mask(
            texts, is_lost, pa.array(map(column.tokenizer.join, tokens), pa.string())
        )
    # A text without tokens may be one that the source lists as missing.
    return pc.if_else(has_tokens, texts, None)


def _encode_cells(features: FittedFeatures, feature: Feature, raw: RawCells, out: Array) -> None:
    cells, column = raw[CELLS + feature.name], features.columns[feature.name]
    if column.kind in ("number", "numbers"):
        numbers = np.full((len(cells), feature.width), np.nan, np.float32)
        present = cells.drop_null()
        values = (present if column.kind == "number" else present.flatten()).to_numpy()
        numbers[to_mask(cells.is_valid())] = values.reshape(-1, feature.width)
        with np.errstate(over="ignore"):
            out[:] = feature.bucketize(numbers) if feature.has_ids else feature.normalize(numbers)
        return
    look_up = features.lookup_for(feature.table or feature.name)
    if column.kind == "id":
        out[:, 0] = look_up(cells)
        return
    items, rows = column.tokenizer.tokenize(cells) if column.tokens else flatten_lists(cells)
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    if not column.tokens:
        # A text keeps its first tokens, and a list its last ids.
        places -= np.maximum(list_lengths(cells) - feature.width, 0)[rows]
    is_kept = (places >= 0) & (places < feature.width)
    out[rows[is_kept], places[is_kept]] = look_up(items.filter(is_kept))
    if feature.is_weighted:
        stored = raw.get(WEIGHTS + feature.name)
        weights = np.ones(len(rows), np.float32)
        if stored is not None:
            weights[list_lengths(stored)[rows] > 0] = stored.flatten().to_numpy()
        out[rows[is_kept], feature.width + places[is_kept]] = weights[is_kept].view(np.int32)
