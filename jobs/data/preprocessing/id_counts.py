"""Counts the ids of the training rows in bounded memory, by an external merge sort."""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.scratch import ArrayWriter, StringWriter
from evenkeel.jobs.data.preprocessing import id_sets
from evenkeel.jobs.data.preprocessing.statistics import RowCounts
from evenkeel.monitor.common.arrays import Array

# Ids are merged whenever they take about this much memory, which merging needs several times over.
_MERGE_BYTES = 1 << 26
_BYTES_AN_ID = 16


class IdCounter:
    """Whatever does not fit in memory is written to temporary files in `scratch`, as sorted runs."""

    def __init__(self, scratch: Path) -> None:
        self._ids: list[pa.Array] = []
        self._counts: list[Array] = []
        self._pending_bytes = self._spilled_bytes = 0
        self._spilled_ids, self._spilled_counts = StringWriter(scratch), ArrayWriter(scratch, np.float64)
        self._run_ends = [0]

    def add_column(self, column: Column, max_length: int, row_counts: RowCounts) -> None:
        """Count a column's ids. Of a longer list, only the `max_length` items that the model gets count."""
        for part, counts in row_counts():
            if column.kind == "ids":
                offsets = part.offsets(column)
                lengths = np.diff(offsets)
                counts = np.repeat(counts, lengths)
                if lengths.max() > max_length:
                    firsts = offsets[:-1] if column.tokens else offsets[1:] - max_length
                    positions = np.arange(len(counts)) - np.repeat(firsts, lengths)
                    counts[(positions < 0) | (positions >= max_length)] = 0
            dictionary = part.dictionary(column)
            self.add(dictionary, np.bincount(part.values(column), counts, len(dictionary)))

    def add(self, ids: pa.Array, counts: Array) -> None:
        is_seen = (counts > 0) & to_mask(ids.is_valid())
        self._ids.append(ids.filter(is_seen).cast(pa.large_string()))
        self._counts.append(counts[is_seen].astype(np.float64))
        self._pending_bytes += _memory_of(self._ids[-1])
        if self._pending_bytes > _MERGE_BYTES:
            ids, counts = _merge(self._ids, self._counts)
            self._ids, self._counts, self._pending_bytes = [ids], [counts], _memory_of(ids)
            if self._pending_bytes > _MERGE_BYTES // 2:
                self._spill(ids, counts)

    def finish(self) -> Iterator[tuple[pa.Array, Array]]:
        """Yield each id once with its count, in blocks, sorted by the ids' UTF-8 bytes. Call it once."""
        self._spill(*_merge(self._ids, self._counts))
        ids, counts = self._spilled_ids.finish(), self._spilled_counts.finish()
        starts, ends = self._run_ends[:-1], self._run_ends[1:]
        for limit in _range_limits(ids, len(starts), -(-self._spilled_bytes // _MERGE_BYTES)):
            stops = ends
            if limit is not None:
                runs = zip(starts, ends, strict=True)
                stops = [bisect_left(ids, limit, *run, key=lambda name: name.as_py()) for run in runs]
            spans = list(map(slice, starts, stops))
            if len(spans) == 1:
                yield ids[spans[0]], counts[spans[0]]
            else:
                yield _sort(*_merge([ids[span] for span in spans], [counts[span] for span in spans]))
            starts = stops

    def _spill(self, ids: pa.Array, counts: Array) -> None:
        ids, counts = _sort(ids, counts)
        self._spilled_ids.append(ids)
        self._spilled_counts.append(counts)
        self._spilled_bytes += _memory_of(ids)
        self._run_ends.append(self._spilled_ids.size)
        self._ids, self._counts, self._pending_bytes = [], [], 0


def _range_limits(ids: pa.Array, runs: int, ranges: int) -> list[str | None]:
    """Return the ids that cut sorted runs into ranges of about equal size. The last range has no limit.

    Python orders text by code point, which is the order of its UTF-8 bytes too.
    """
    if ranges < 2:
        return [None]
    sample = ids.take(np.arange(0, len(ids), max(1, len(ids) // (4 * runs * ranges)))).sort()
    return [*sample.take(np.arange(1, ranges) * len(sample) // ranges).to_pylist(), None]


def _memory_of(ids: pa.Array) -> int:
    return int(ids.nbytes) + _BYTES_AN_ID * len(ids)


def _merge(ids: list[pa.Array], counts: list[Array]) -> tuple[pa.Array, Array]:
    joined = pa.concat_arrays([pa.array([], pa.large_string()), *ids])
    return id_sets.sum_counts(joined, np.concatenate([np.zeros(0), *counts]))


def _sort(ids: pa.Array, counts: Array) -> tuple[pa.Array, Array]:
    order = id_sets.sort_order(ids)
    return ids.take(order), counts[order]
