"""Reads Paddle's slot lines: `slot:value` pairs between spaces. A slot that repeats is a list."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from evenkeel.jobs.data.readers import records, text_file
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("slots",))


def is_slot_line(line: str) -> bool:
    """Tell a slot line from a header such as `user:token item:token`, which has the same shape but no number."""
    pairs = line.split()
    has_shape = len(pairs) > 1 and all(re.match(r"[^:,;]+:(?!:)", pair) for pair in pairs)
    return has_shape and any(re.fullmatch(r"[^:]+:-?\d[\d.eE+-]*", pair) for pair in pairs)


def columns(path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
    return records.field_names(_parse_records(path, options), options, wanted)


def read(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    return records.chunks(path, _parse_records(path, options), options, wanted)


def _parse_records(path: Path, options: Files) -> Iterator[records.Record]:
    with text_file.open_lines(path, options.encoding) as lines:
        for number, line in lines.numbered_lines():
            if not (pairs := line.split()):
                continue
            fields = _parse_pairs(pairs)
            if not line.endswith("\n") and (isinstance(fields, str) or pairs[-1].endswith(":")):
                raise InputError(f"{path} looks cut off: it ends in line {number} with {pairs[-1]!r:.40}.")
            yield number, fields


def _parse_pairs(pairs: list[str]) -> dict[str, list[str]] | str:
    fields: dict[str, list[str]] = {}
    for pair in pairs:
        slot, colon, value = pair.partition(":")
        if not (slot and colon):
            return f"holds {pair!r:.40}, which is not slot:value"
        fields.setdefault(slot, []).append(value)
    return fields
