"""File formats. A new one is a module with `columns` and `read`, and a line in `_READERS`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from evenkeel.jobs.data.readers import (
    delimited,
    excel,
    hdf5,
    json_lines,
    parquet,
    plain_text,
    slots,
    text_file,
    tfrecord,
)
from evenkeel.jobs.data.readers.chunk import Chunk
from evenkeel.jobs.spec.data import Files, Format


class Reader(Protocol):
    def columns(self, path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
        """The names of the file's columns. `wanted` helps to find the header."""

    def read(self, path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
        """The wanted columns of all rows, in bounded chunks. Raises `InputError`."""


_READERS: dict[Format, Reader] = {
    "csv": delimited,
    "tsv": delimited,
    "parquet": parquet,
    "jsonl": json_lines,
    "tfrecord": tfrecord,
    "hdf5": hdf5,
    "excel": excel,
    "slots": slots,
    "text": plain_text,
}
_MARKS: dict[bytes, Format] = {
    b"PAR1\x15": "parquet",
    b"\x89HDF": "hdf5",
    b"PK\x03\x04": "excel",
    b"\xd0\xcf\x11\xe0": "excel",
}
_SUFFIXES: dict[str, Format] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".tfrecord": "tfrecord",
    ".tfrecords": "tfrecord",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".xlsx": "excel",
    ".csv": "csv",
    ".tsv": "csv",
}


def reader_for(path: Path, options: Files) -> Reader:
    return _READERS[detect_format(path, options)]


def detect_format(path: Path, options: Files) -> Format:
    if options.format:
        return options.format
    with path.open("rb") as file:
        start = file.read(8)
    marked = [name for mark, name in _MARKS.items() if start.startswith(mark)]
    named = [_SUFFIXES[suffix] for suffix in map(str.lower, path.suffixes[::-1]) if suffix in _SUFFIXES]
    if marked or named or options.delimiter:
        return [*marked, *named][0] if marked or named else "csv"
    if tfrecord.is_tfrecord(path):
        return "tfrecord"
    with text_file.open_lines(path, options.encoding) as lines:
        first = next((line.strip() for line in iter(lines.line, "") if line.strip()), "")
    return "jsonl" if first.startswith("{") else "slots" if slots.is_slot_line(first) else "csv"
