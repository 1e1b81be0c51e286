"""Reads JSON Lines: one object a line. The fields of a nested object are named `outer.inner`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.readers import records, text_file
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("jsonl",), (".jsonl", ".ndjson", ".json"))

# Numbers stay text, so that no digit of a 64-bit id is lost.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False).decode


def columns(path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
    return records.field_names(_parse_records(path, options), options, wanted)


def read(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    return records.chunks(path, _parse_records(path, options), options, wanted)


def _parse_records(path: Path, options: Files) -> Iterator[records.Record]:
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
            is_first, fields = False, _parse_line(stripped)
            if isinstance(fields, str) and not line.endswith("\n"):
                raise InputError(f"{path} looks cut off: its last line, line {number}, {fields}.")
            yield number, fields


def _parse_line(line: str) -> dict[str, Any] | str:
    try:
        value = _decode(line)
        fields = dict(_flatten(value, "")) if isinstance(value, dict) else None
        if "\\ud" in line or "\\uD" in line:
            json.dumps(fields, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        return f"is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except UnicodeEncodeError:
        return "holds half of a surrogate pair"
    except RecursionError:
        return "is nested too deeply"
    return "is not a JSON object" if fields is None else fields


def _flatten(value: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _flatten(item, f"{prefix}{key}.")
        elif isinstance(item, list):
            yield prefix + key, [_to_text(inner) for inner in item]
        else:
            yield prefix + key, _to_text(item)


def _to_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
