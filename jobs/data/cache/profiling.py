"""Profiles the typed columns of a part, while they are still in memory from being prepared."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.farmhash import fingerprint64
from evenkeel.jobs.data.order import scramble
from evenkeel.jobs.data.profiles.hash_sample import HashSample
from evenkeel.jobs.data.profiles.ids import Ids
from evenkeel.jobs.data.profiles.label_auc import LabelSample
from evenkeel.jobs.data.profiles.numbers import Numbers
from evenkeel.jobs.data.profiles.profile import WHOLE_ROWS, ColumnProfile, Profile
from evenkeel.monitor.common.arrays import Array

_MAX_GATHERED_COLUMNS, _MAX_JOINED_BYTES = 200, 1 << 22
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BINARY_NAMES = pa.array(["0", "1", None])


@dataclass(frozen=True)
class LabelRule:
    """Which column is the label, and from which value on it is positive if it is a rating."""

    column: Column
    at_least: float | None = None
    others: tuple["LabelRule", ...] | None = None
    """In a model with tasks, the other binary labels."""


@dataclass
class _Cells:
    """A column's numbers, or the positions of its ids in `names`. With `offsets`, they are the items of lists."""

    values: Array
    offsets: Array | None = None
    names: pa.Array | None = None
    name_hashes: Array | None = None


def profiled_names(column: Column) -> tuple[str, ...]:
    """Return the names under which a profile has the column. Numbers gathered from columns are profiled apart."""
    is_split = column.kind == "numbers" and 0 < len(column.gathered) <= _MAX_GATHERED_COLUMNS
    return column.gathered if is_split else (column.name,)


def profile_part(stored: Mapping[Column, pa.Array], lines: Array, label: LabelRule | None) -> Profile:
    """Profile the columns, and the whole rows. A column of the file that is read in two ways is profiled in one."""
    cells: dict[str, _Cells] = {}
    # Rows that differ only in the weights of their ids are no duplicates.
    weights: dict[str, _Cells] = {}
    rules = {rule.column: rule for rule in (*(label.others or ()), label)} if label else {}
    for column, array in sorted(stored.items(), key=lambda item: item[0].kind == "time"):
        if column in rules:
            cells[column.name] = _label_cells(array, rules[column])
        elif column.kind == "weights":
            weights[f"weights of {column.name}"] = _Cells(array.values.to_numpy(), array.offsets.to_numpy())
        elif column.kind != "verbatim":
            for name, own in _column_cells(column, array):
                cells.setdefault(name, own)
    _hash_names([own for own in cells.values() if own.names is not None])
    row_hashes = _hash_rows(weights | cells, len(lines))
    label_name = label.column.name if label and label.column in stored else None
    labels = _sample_labels(cells[label_name], row_hashes) if label_name else None
    label_names = {column.name for column in rules if column in stored}
    columns = {name: _profile_column(own, lines, labels, name in label_names) for name, own in cells.items()}
    columns[WHOLE_ROWS] = ColumnProfile(rows=len(lines), hashes=HashSample.of(row_hashes))
    return Profile(columns=columns)


def _column_cells(column: Column, array: pa.Array) -> Iterator[tuple[str, _Cells]]:
    offsets = None
    if column.kind in ("ids", "numbers"):
        array, offsets = array.values, array.offsets.to_numpy()
    if column.kind in ("id", "ids"):
        yield column.name, _Cells(array.indices.to_numpy(), offsets, array.dictionary)
    elif (sources := profiled_names(column)) == column.gathered:
        for number, name in enumerate(sources):
            yield name, _Cells(np.ascontiguousarray(array.to_numpy()[number :: len(sources)]))
    else:
        yield column.name, _Cells(array.to_numpy(), offsets)


def _label_cells(array: pa.Array, label: LabelRule) -> _Cells:
    """Return class names as they are, and any other label as the ids 0 and 1."""
    if label.column.kind == "id":
        return next(_column_cells(label.column, array))[1]
    raw = array.to_numpy()
    codes = (raw == 1 if label.at_least is None else raw >= np.float32(label.at_least)).astype(np.int32)
    codes[np.isnan(raw)] = 2
    return _Cells(codes, None, _BINARY_NAMES)


def _hash_names(columns: list[_Cells]) -> None:
    """Hash the ids of all columns in one call, which in a small file costs less than one for each."""
    dictionaries = [own.names for own in columns if own.names is not None]
    hashes = np.empty(0, np.uint64)
    if sum(own.nbytes for own in dictionaries) < _MAX_JOINED_BYTES and dictionaries:
        hashes = fingerprint64(pa.concat_arrays(dictionaries))
    elif dictionaries:
        hashes = np.concatenate(list(map(fingerprint64, dictionaries)))
    for own, names in zip(columns, dictionaries, strict=True):
        own.name_hashes, hashes = hashes[: len(names)], hashes[len(names) :]


def _hash_rows(cells: Mapping[str, _Cells], rows: int) -> Array:
    hashes = np.zeros(rows, np.uint64)
    for _, own in sorted(cells.items()):
        items = (
            own.values.view(f"u{own.values.itemsize}")
            if own.name_hashes is None
            else own.name_hashes.take(own.values)
        )
        if own.offsets is not None:
            sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(scramble(items.astype(np.uint64)))])
            items = np.diff(sums[own.offsets])
        hashes += items
        hashes *= _MULTIPLIER
    return scramble(hashes)


def _sample_labels(labels: _Cells, row_hashes: Array) -> LabelSample | None:
    """With several classes, every other one in the order of their names counts as positive.

    A column that gives the label away predicts any such grouping, and one that marks a single class does not.
    """
    assert labels.names is not None
    names = labels.names.to_pylist()
    ranks = {name: rank for rank, name in enumerate(sorted(set(names) - {None}))}
    sides = np.array([-1 if name is None else ranks[name] % 2 for name in names], np.int8).take(labels.values)
    sample = LabelSample(sides == 1, sides == 0, row_hashes)
    return sample if sample.minority else None


def _profile_column(cells: _Cells, lines: Array, labels: LabelSample | None, is_label: bool) -> ColumnProfile:
    lengths = None if cells.offsets is None else np.diff(cells.offsets)
    if cells.names is None:
        profile = _profile_numbers(cells.values, lengths, lines)
    else:
        profile = _profile_ids(cells, lengths, lines, is_label)
    # A list of ids is judged by its length or by its most telling id, and a vector not at all.
    if labels and not is_label and (lengths is None or cells.names is not None):
        if lengths is not None and cells.offsets is not None:
            profile.label_auc = max(
                labels.auc_of_numbers(lengths), labels.auc_of_items(cells.values, cells.offsets)
            )
        elif cells.names is not None:
            profile.label_auc = labels.auc_of_codes(cells.values)
        else:
            profile.label_auc = labels.auc_of_numbers(cells.values)
        profile.label_auc_rows = labels.minority
    return profile


def _profile_numbers(values: Array, lengths: Array | None, lines: Array) -> ColumnProfile:
    rows, width = len(lines), 1.0
    if lengths is not None and len(values):
        lines, width = np.repeat(lines, lengths), len(values) / int(np.count_nonzero(lengths))
    if (is_missing := np.isnan(values)).any():
        values, lines = values[~is_missing], lines[~is_missing]
    missing = max(rows - len(values) / width, 0)
    return ColumnProfile(
        rows=rows, missing=missing, changes=_count_changes(values), numbers=Numbers.of(values, lines)
    )


def _profile_ids(cells: _Cells, lengths: Array | None, lines: Array, is_label: bool) -> ColumnProfile:
    assert cells.names is not None and cells.name_hashes is not None
    codes, rows = cells.values, len(lines)
    if cells.names.null_count:
        codes = codes[to_mask(cells.names.is_valid())[codes]]
    return ColumnProfile(
        rows=rows,
        missing=rows - (len(codes) if lengths is None else int(np.count_nonzero(lengths))),
        changes=_count_changes(codes),
        ids=Ids.of(codes, cells.names, cells.name_hashes, names_all=is_label),
        lengths=None if lengths is None else Numbers.of(lengths[lengths > 0], lines[lengths > 0]),
    )


def _count_changes(values: Array) -> int:
    return int(np.count_nonzero(values[1:] != values[:-1]))
