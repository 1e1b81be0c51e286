"""Reads ORC files, a stripe at a time. A row's line is its number in the file."""

from collections.abc import Iterator, Sequence
from io import SEEK_END
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from evenkeel.jobs.data.readers import record_batches
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat
from evenkeel.jobs.spec.data import Files

FORMAT = FileFormat(("orc",), (".orc",), is_text=False, is_typed=True)

_MAGIC = b"ORC"


def is_orc(file: BinaryIO) -> bool:
    """A header such as `ORCID` begins with the magic bytes too, so the file must be binary or end in a postscript."""
    file.seek(0)
    if not (start := file.read(256)).startswith(_MAGIC):
        return False
    file.seek(max(file.seek(0, SEEK_END) - 256, 0))
    return b"\0" in start or b"\x03" + _MAGIC in file.read()


def columns(path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
    with record_batches.open_file(path, "ORC") as stream:
        return record_batches.column_names(_open_orc(stream).schema, wanted)


def read(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    with record_batches.open_file(path, "ORC") as stream:
        file = _open_orc(stream)

        def read_stripes(names: list[str]) -> Iterator[pa.RecordBatch]:
            # PyArrow takes a dot in a name for a struct's field, so such a column comes only with all others.
            chosen = None if any("." in name for name in names) else names
            return (file.read_stripe(stripe, chosen) for stripe in range(file.nstripes))

        yield from record_batches.chunks(path, file.schema, read_stripes, wanted)


def _open_orc(stream: BinaryIO) -> Any:
    import pyarrow.orc

    return pyarrow.orc.ORCFile(stream)
