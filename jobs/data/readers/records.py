"""Shared code for formats in which each record names its own fields, and may leave any of them out."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.readers.chunk import Chunk, column_hint, normalize_name
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

# A line number, with the record's fields or the reason why it is malformed. A value is text, None or a list of those.
Record = tuple[int, dict[str, Any] | str]

SAMPLED_RECORDS = 1000
_CHUNK_ROWS, _CHUNK_ITEMS = 1 << 16, 1 << 20


class WeightedIds(list[tuple[str, float | None]]):
    """A field's value that is handed on as a map: ids, each with its weight."""


def field_names(records: Iterable[Record], options: Files, wanted: Sequence[str]) -> list[str]:
    """Return the field names of the first records, reading on until all wanted names have appeared."""
    names = dict.fromkeys(options.columns or ())
    unseen = set(map(normalize_name, wanted)) - set(map(normalize_name, names))
    for count, (_, fields) in enumerate(records, 1):
        if isinstance(fields, dict) and not fields.keys() <= names.keys():
            names |= dict.fromkeys(fields)
            unseen -= set(map(normalize_name, fields))
        if count >= SAMPLED_RECORDS and not unseen:
            break
    return list(names)


def chunks(
    path: Readable, records: Iterator[Record], options: Files, wanted: Sequence[str]
) -> Iterator[Chunk]:
    matcher = FieldMatcher(wanted)
    rows = 0
    while True:
        lines: list[int] = []
        malformed: dict[int, str] = {}
        cells: dict[str, list[Any]] = {name: [] for name in wanted}
        items = 0
        for line, fields in islice(records, _CHUNK_ROWS):
            if isinstance(fields, str):
                malformed[line] = fields
                continue
            lines.append(line)
            for name, values in cells.items():
                value = fields[name] if name in fields else matcher.lookup_for(name, fields)
                values.append(value)
                items += len(value) if isinstance(value, list) else 1
            matcher.observe(fields)
            if items > _CHUNK_ITEMS:
                break
        if not (lines or malformed):
            break
        rows += len(lines)
        yield Chunk(np.array(lines, np.int64), {name: _to_arrow(cells[name]) for name in wanted}, malformed)
    if rows:
        matcher.check_all_seen(path, options)


class FieldMatcher:
    """Tracks the fields seen so far, and which of them differ from a wanted name only in case or padding."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self._seen: dict[str, None] = {}
        self._aliases: dict[str, list[str]] = {name: [] for name in wanted}
        self._by_normalized = {normalize_name(name): name for name in wanted}

    def observe(self, fields: dict[str, Any]) -> None:
        if fields.keys() <= self._seen.keys():
            return
        for field in fields:
            name = self._by_normalized.get(normalize_name(field))
            if name is not None and field not in self._seen and field not in self._aliases:
                self._aliases[name].append(field)
            self._seen[field] = None

    def spellings(self, name: str) -> list[str]:
        """Return the names under which a record may have a wanted field, the preferred one first."""
        return [name, *self._aliases[name]]

    def lookup_for(self, name: str, fields: dict[str, Any]) -> Any:
        self.observe(fields)
        return next((fields[other] for other in self._aliases[name] if other in fields), None)

    def check_all_seen(self, path: Readable, options: Files) -> None:
        optional = set(map(normalize_name, options.columns or ()))
        for name, aliases in self._aliases.items():
            if name not in self._seen and not aliases and normalize_name(name) not in optional:
                raise InputError(
                    f"{path} has no column {name} in any record. {column_hint(name, list(self._seen), header=False)} "
                    "If a whole file may lack it, list it in the source's `columns`."
                )


def _to_arrow(values: list[Any]) -> pa.Array:
    if WeightedIds in map(type, values):
        return pa.array(map(_to_weighted_ids, values), pa.map_(pa.string(), pa.float64()))
    if not any(isinstance(value, list) for value in values):
        return pa.array(values, pa.string())
    lists = [value if value is None or isinstance(value, list) else [value] for value in values]
    return pa.array(lists, pa.list_(pa.string()))


def _to_weighted_ids(value: Any) -> list[tuple[str, float | None]]:
    """Plain ids among weighted ones get a null weight, for which their row is quarantined."""
    if isinstance(value, WeightedIds):
        return value
    return [(item, None) for item in (value if isinstance(value, list) else [value]) if item is not None]
