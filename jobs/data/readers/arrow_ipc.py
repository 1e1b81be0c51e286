"""Reads Arrow IPC files (Feather) and streams. A row's line is its number in the file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from evenkeel.jobs.data.readers import record_batches
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat
from evenkeel.jobs.spec.data import Files

_FILE, _STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
FORMAT = FileFormat(("arrow",), (), (_FILE, _STREAM), is_text=False, is_typed=True)


def columns(path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
    with record_batches.open_file(path, "Arrow") as stream:
        return record_batches.column_names(_open_batches(stream)[0], wanted)


def read(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    with record_batches.open_file(path, "Arrow") as stream:
        schema, batches = _open_batches(stream)
        yield from record_batches.chunks(
            path, schema, lambda names: (batch.select(names) for batch in batches), wanted
        )


def _open_batches(stream: BinaryIO) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    is_file = stream.read(len(_FILE)) == _FILE
    stream.seek(0)
    if is_file:
        file = pa.ipc.open_file(stream)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    return reader.schema, iter(reader)
