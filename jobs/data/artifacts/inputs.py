"""Where new rows come from: files, or columns in memory. Unlike in training, every line becomes a row."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.parts import CachedFile, read_chunks, store_chunks
from evenkeel.jobs.data.cache.tables import source_column_names
from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.data.readers import delimited, reader_for
from evenkeel.jobs.data.readers.chunk import Chunk, count_wanted_names, find_columns
from evenkeel.jobs.spec.data import Files, Source
from evenkeel.monitor.common.errors import InputError

Given = Path | Files | Sequence[Files] | Mapping[str, Any]

_IN_MEMORY = Path("the input")


@dataclass(frozen=True)
class Input:
    path: Path
    options: Source
    cells: dict[str, pa.Array] | None = None
    """Instead of a file's."""

    def header(self, wanted: Sequence[str]) -> list[str]:
        if self.cells is not None:
            return list(self.cells)
        return reader_for(self.path, self.options).columns(self.path, self.options, wanted)

    def prepared(self, scratch: Path, columns: Sequence[Column], constants: Mapping[str, str]) -> CachedFile:
        columns, folder = sorted(set(columns)), Path(mkdtemp(dir=scratch))
        chunks = map(_with_malformed_lines, self._chunks(columns, constants))
        index = store_chunks(folder, chunks, columns, self.path, self.options, max_errors=sys.maxsize)
        return CachedFile(self.path, self.options, folder, index)

    def _chunks(self, columns: Sequence[Column], constants: Mapping[str, str]) -> Iterator[Chunk]:
        if self.cells is None:
            return read_chunks(self.path, self.options, columns, constants)
        arrays = list(self.cells.values())
        positions = find_columns(source_column_names(columns), list(self.cells), self.path)
        lines = np.arange(1, len(arrays[0]) + 1 if arrays else 2)
        return iter([Chunk(lines, {name: arrays[position] for name, position in positions.items()})])


def inputs_of(given: Given, trained_on: Files | None, wanted: Sequence[str]) -> list[Input]:
    """A path whose header has no wanted name is read as `trained_on` was, if that had no header either."""
    if isinstance(given, Mapping):
        cells = {name: _array(values) for name, values in given.items()}
        if len({len(array) for array in cells.values()}) > 1:
            raise InputError(f"The columns {', '.join(cells)} must have equally many values.")
        return [Input(_IN_MEMORY, Source(files=[str(_IN_MEMORY)]), cells)]
    if not isinstance(given, Path):
        sources = [given] if isinstance(given, Files) else given
        kept = set(Source.model_fields)
        as_sources = [Source(**source.model_dump(include=kept)) for source in sources]
        return [Input(path, source) for source in as_sources for path in find_files(source)]
    plain = Source(files=[str(given)])
    inputs = [Input(path, plain) for path in find_files(plain)]
    if not (trained_on and (trained_on.columns or trained_on.format == "text")):
        return inputs
    if _has_a_header(inputs[0], wanted):
        return inputs
    reading = trained_on.model_dump(include=Files.model_fields.keys() - {"files"})
    return [replace(own, options=plain.model_copy(update=reading)) for own in inputs]


def _has_a_header(first: Input, wanted: Sequence[str]) -> bool:
    """A sentence that holds the word `text` is no header, so one split at spaces must have several names."""
    names = first.header(wanted)
    if delimited is reader_for(first.path, first.options):
        header = delimited.find_header(first.path, first.options, wanted)
        if header.lines > 1 or (header.delimiter == " " and len(names) > 1):
            return count_wanted_names(names, wanted) > 1
    return count_wanted_names(names, wanted) > 0


def _array(values: Any) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    values = [values] if isinstance(values, str | int | float) else list(values)
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if value is None else str(value) for value in values], pa.string())
    except UnicodeError:
        raise InputError("The input is not valid text. Check the terminal's encoding.") from None


def _with_malformed_lines(chunk: Chunk) -> Chunk:
    """Each becomes a row of empty cells."""
    if not chunk.malformed:
        return chunk
    lines = np.concatenate([chunk.lines, list(chunk.malformed)]).astype(np.int64)
    order = np.argsort(lines)
    rows = pa.array(order, mask=order >= len(chunk.lines))
    return replace(chunk, lines=lines[order], columns={k: v.take(rows) for k, v in chunk.columns.items()})
