"""Splits the rows into training and validation rows, also by time or group, and applies downsampling."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evenkeel.jobs.data.cache.parts import Part
from evenkeel.jobs.data.cache.tables import Tables
from evenkeel.jobs.data.farmhash import fingerprint64
from evenkeel.jobs.data.order import ListedSplit, Split, hash_integers
from evenkeel.jobs.data.preprocessing.labels import LabelEncoder
from evenkeel.jobs.data.preprocessing.quantiles import quantiles
from evenkeel.jobs.spec.data import DataSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_KEPT, _HELD = "kept-rows.int64", "held-rows.int64"
_GROUP_STREAM, _SAMPLING_STREAM = 3, 4


class TrainingMasks(NamedTuple):
    """Packed bit masks, one for each part."""

    is_trained: list[Array]
    is_not_held_out: list[Array]
    """The rows that would train without downsampling."""


def load_split(folder: Path, tables: Tables, data: DataSpec, seed: int) -> Split | ListedSplit:
    """Return the split of a folder that `split_rows` has filled."""
    if not _needs_lists(data):
        return _random_split(tables, data, seed)
    kept, held = (
        np.memmap(path, np.int64, "r") if path.stat().st_size else np.empty(0, np.int64)
        for path in (folder / _KEPT, folder / _HELD)
    )
    return ListedSplit(seed, kept, held)


def split_rows(
    folder: Path, tables: Tables, data: DataSpec, seed: int, encoder: LabelEncoder, quarantined: Array
) -> TrainingMasks:
    """Choose the training rows. If the split cannot be computed from the seed alone, list its rows in `folder`.

    `quarantined` has the sorted keys of the rows that cannot be used.
    """
    is_held = _held_out_predicate(tables, data, seed, quarantined)
    # The last is for rows without a label.
    keep_shares = np.array([data.downsample.negatives, data.downsample.positives, 1])
    masks, kept, held = TrainingMasks([], []), 0, 0
    with (folder / _KEPT).open("wb") as kept_file, (folder / _HELD).open("wb") as held_file:
        for part, span in tables.train.spans():
            is_usable, is_validation = _usable_rows(span, quarantined), is_held(part, span)
            is_kept = is_usable & ~is_validation
            masks.is_not_held_out.append(bits := np.packbits(is_kept))
            if keep_shares.min() < 1:
                draws = _uniform(np.arange(span.start, span.stop), seed, _SAMPLING_STREAM)
                is_kept &= draws < keep_shares[encoder.encode(part).astype(int)]
                bits = np.packbits(is_kept)
            if _needs_lists(data):
                kept_file.write((span.start + np.flatnonzero(is_kept)).tobytes())
                held_file.write((span.start + np.flatnonzero(is_usable & is_validation)).tobytes())
            masks.is_trained.append(bits)
            kept, held = kept + int(is_kept.sum()), held + int(is_validation.sum())
    if not kept:
        is_all_held = held == tables.train.rows
        cause = "data.validation holds out" if is_all_held else "data.downsample and data.validation drop"
        raise InputError(f"{cause} all {tables.train.rows:,} rows, so none is left to train on.")
    if tables.split and data.validation.share and not held:
        raise InputError(
            f"data.validation holds out no row: {tables.split.name} has too few different values."
        )
    return masks


def _needs_lists(data: DataSpec) -> bool:
    return bool(data.validation.by_time or data.validation.by_group or data.downsample.drops_rows)


def _random_split(tables: Tables, data: DataSpec, seed: int) -> Split:
    return Split(tables.train.rows, round(tables.train.rows * (data.validation.share or 0)), seed)


def _held_out_predicate(
    tables: Tables, data: DataSpec, seed: int, quarantined: Array
) -> Callable[[Part, slice], Array]:
    column, share = tables.split, data.validation.share
    if column is None or not share:
        split = _random_split(tables, data, seed)
        return lambda part, span: split.is_held_in(span)
    if column.kind == "id":
        return lambda part, span: (
            _uniform(fingerprint64(part.dictionary(column)), seed, _GROUP_STREAM) < share
        )[part.values(column)]

    def times() -> Iterator[tuple[Array, Array]]:
        return ((part.values(column), _usable_rows(span, quarantined)) for part, span in tables.train.spans())

    # Rows of one moment stay together, and the earliest moment always trains.
    earliest, first_held = quantiles(times, [0, 1 - share], np.float64)
    first_held = max(first_held, np.nextafter(earliest, np.inf))
    return lambda part, span: part.values(column) >= first_held


def _usable_rows(span: slice, quarantined: Array) -> Array:
    is_usable = np.ones(span.stop - span.start, bool)
    first, stop = np.searchsorted(quarantined, [span.start, span.stop])
    is_usable[quarantined[first:stop] - span.start] = False
    return is_usable


def _uniform(values: Array, seed: int, stream: int) -> Array:
    return np.asarray((hash_integers(values, seed, stream) >> np.uint64(11)) / 2.0**53)
