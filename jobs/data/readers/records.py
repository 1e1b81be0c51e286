"""Formats in which each record names its own fields, and may leave any of them out."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.readers.chunk import Chunk, column_hint, normalize_name
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

# A line, and its fields or why it has none. A value is text, None or a list of those.
Record = tuple[int, dict[str, Any] | str]

_RECORDS_THAT_SHOW_THE_FIELDS = 1000
_CHUNK_ROWS, _CHUNK_ITEMS = 1 << 16, 1 << 20


def field_names(records: Iterable[Record], options: Files, wanted: Sequence[str]) -> list[str]:
    """Those of the first records, and of as many more as it takes to meet the wanted ones."""
    names = dict.fromkeys(options.columns or ())
    sought = set(map(normalize_name, wanted)) - set(map(normalize_name, names))
    for count, (_, fields) in enumerate(records, 1):
        if isinstance(fields, dict) and not fields.keys() <= names.keys():
            names |= dict.fromkeys(fields)
            sought -= set(map(normalize_name, fields))
        if count >= _RECORDS_THAT_SHOW_THE_FIELDS and not sought:
            break
    return list(names)


def chunks(path: Path, records: Iterator[Record], options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    spellings = _Spellings(wanted)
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
                value = fields[name] if name in fields else spellings.lookup_for(name, fields)
                values.append(value)
                items += len(value) if isinstance(value, list) else 1
            spellings.learn(fields)
            if items > _CHUNK_ITEMS:
                break
        if not (lines or malformed):
            break
        rows += len(lines)
        yield Chunk(np.array(lines, np.int64), {name: _array(cells[name]) for name in wanted}, malformed)
    if rows:
        spellings.refuse_absent(path, options)


class _Spellings:
    """The fields met so far, and which of them differ from a wanted name only in case or padding."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self._wanted = wanted
        self._met: dict[str, None] = {}
        self._others: dict[str, list[str]] = {name: [] for name in wanted}
        self._by_folded = {normalize_name(name): name for name in wanted}

    def learn(self, fields: dict[str, Any]) -> None:
        if fields.keys() <= self._met.keys():
            return
        for field in fields:
            if (
                field not in self._met
                and field not in self._others
                and normalize_name(field) in self._by_folded
            ):
                self._others[self._by_folded[normalize_name(field)]].append(field)
            self._met[field] = None

    def lookup_for(self, name: str, fields: dict[str, Any]) -> Any:
        self.learn(fields)
        return next((fields[other] for other in self._others[name] if other in fields), None)

    def refuse_absent(self, path: Path, options: Files) -> None:
        optional = set(map(normalize_name, options.columns or ()))
        for name in self._wanted:
            if name not in self._met and not self._others[name] and normalize_name(name) not in optional:
                raise InputError(
                    f"{path} has no column {name} in any record. {column_hint(name, list(self._met), header=False)} "
                    "If a whole file may lack it, list it in the source's `columns`."
                )


def _array(values: list[Any]) -> pa.Array:
    if not any(isinstance(value, list) for value in values):
        return pa.array(values, pa.string())
    lists = [value if value is None or isinstance(value, list) else [value] for value in values]
    return pa.array(lists, pa.list_(pa.string()))
