"""Reads JSON Lines: one object a line. The fields of a nested object are named `outer.inner`."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from evenkeel.jobs.data.readers import records, text_file
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, UnreadableType, has_column, struct_fields
from evenkeel.jobs.data.readers.json_fields import FieldFlattener, flatten_as_legacy
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("jsonl",), (".jsonl", ".ndjson", ".json"), is_typed=True)

_MIN_MAP_KEYS = 8
_Fields = dict[str, Any]


def columns(path: Readable, options: Files, wanted: Sequence[str]) -> list[str]:
    filled: set[str] = set()

    def observe(record: records.Record) -> records.Record:
        if isinstance(fields := record[1], dict):
            filled.update(name for name, value in fields.items() if value)
        return record

    names = records.field_names(map(observe, _parse_records(path, options, wanted)), options, wanted)
    # An object that is null in some records, or a list of objects that is empty, is no column of its own.
    return [
        name for name in names if name in filled or has_column(wanted, name) or not struct_fields(name, names)
    ]


def find_maps(path: Readable, options: Files) -> list[str]:
    """Return the objects that look like maps and not like structs: each of the first records has few of their keys."""
    keys: dict[str, Counter[str]] = defaultdict(Counter)
    holders = Counter[str]()
    for _, fields in islice(_parse_records(path, options, ()), records.SAMPLED_RECORDS):
        names = [name.rpartition(".") for name in fields if "." in name] if isinstance(fields, dict) else []
        holders.update({parent for parent, _, _ in names})
        for parent, _, key in names:
            keys[parent][key] += 1
    return [
        name
        for name, own in keys.items()
        if len(own) >= _MIN_MAP_KEYS and 2 * own.total() < len(own) * holders[name]
    ]


def read(path: Readable, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    return records.chunks(path, _parse_records(path, options, wanted), options, wanted)


def _parse_records(path: Readable, options: Files, wanted: Sequence[str]) -> Iterator[records.Record]:
    # Numbers stay text, so that no digit of a 64-bit id is lost. Python writes a missing value as a bare NaN.
    constant = str if options.legacy_types else lambda word: None if word == "NaN" else word
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=constant, strict=False).decode
    flatten = flatten_as_legacy if options.legacy_types else FieldFlattener(wanted).flatten
    with text_file.open_lines(path, options.encoding) as lines:
        is_first = True
        for number, line in lines.numbered_lines():
            if not (stripped := line.strip("\x1e \t\n")):
                continue
            if is_first and (stripped.startswith("[") or stripped == "{"):
                raise InputError(
                    f"{path} is not JSON Lines, which has one whole object on each line. "
                    "Convert it, as with `jq -c '.[]'` for an array."
                )
            try:
                is_first, fields = False, _parse_line(stripped, decode, flatten)
            except UnreadableType as error:
                raise error.at(f"{path}, line {number}") from None
            if isinstance(fields, str) and not line.endswith("\n"):
                raise InputError(f"{path} looks cut off: its last line, line {number}, {fields}.")
            yield number, fields


def _parse_line(
    line: str, decode: Callable[[str], Any], flatten: Callable[[_Fields], _Fields | str]
) -> _Fields | str:
    try:
        value = decode(line)
        fields = flatten(value) if isinstance(value, dict) else None
        if "\\ud" in line or "\\uD" in line:
            json.dumps(fields, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        return f"is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except UnicodeEncodeError:
        return "holds half of a surrogate pair"
    except RecursionError:
        return "is nested too deeply"
    return "is not a JSON object" if fields is None else fields
