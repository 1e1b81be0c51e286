"""Where new rows come from: files, or columns in memory. Unlike in training, every line becomes a row."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.read_options import ReadOptions
from evenkeel.jobs.data.cache.cell_rules import ColumnOverrides
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.ingest import store_chunks
from evenkeel.jobs.data.cache.parts import CachedFile
from evenkeel.jobs.data.cache.profiling import LabelRule
from evenkeel.jobs.data.cache.rows import read_chunks, stored_columns, with_partition
from evenkeel.jobs.data.cache.tables import source_column_names
from evenkeel.jobs.data.files import DataFile, find_files
from evenkeel.jobs.data.preprocessing.spelling import Spelling
from evenkeel.jobs.data.readers import record_batches
from evenkeel.jobs.data.readers.chunk import Chunk
from evenkeel.jobs.data.storage.locations import Location
from evenkeel.jobs.spec.data import Files, Source
from evenkeel.monitor.common.errors import InputError

_IN_MEMORY = DataFile(Path("the input"))


@dataclass(frozen=True)
class Input:
    """One file with its own options, or else `cells` in memory."""

    path: DataFile
    options: Source
    cells: pa.Table | None = None
    is_new: bool = False
    """Whether the job does not name the file, so that its options are inherited from the training files."""
    may_have_decimal_comma: bool = False
    """If so, a cell such as `1.234` is an error unless the other cells show what it means."""

    def header(self, wanted: Sequence[str]) -> list[str]:
        if self.cells is not None:
            return record_batches.column_names(self.cells.schema, wanted)
        return with_partition(self.path, stored_columns(self.path, self.options, wanted))

    def parse(
        self,
        scratch: Path,
        columns: Sequence[Column],
        constants: Mapping[str, str],
        label: LabelRule | None = None,
        spelling: Spelling | None = None,
        month_first: Sequence[str] = (),
    ) -> CachedFile:
        """Convert the columns as training does, but into a folder under `scratch`.

        In a new input of any format, the same strings are missing as in training, unless its options list others.
        """
        missing = {}
        if spelling and self.options.missing is None and (self.is_new or self.cells is not None):
            missing = {column.name: spelling.missing_in(column) for column in columns}
        overrides = ColumnOverrides(month_first, missing)
        columns, folder = sorted(set(columns)), Path(mkdtemp(dir=scratch))
        chunks: Iterator[Chunk] = map(_with_malformed_lines, self._chunks(columns, constants))
        if self.may_have_decimal_comma:
            chunks = (replace(chunk, decimal_comma=True) for chunk in chunks)
        index = store_chunks(
            folder, chunks, columns, self.path, self.options, label, overrides, max_errors=sys.maxsize
        )
        return CachedFile(self.path, self.options, folder, index)

    def _chunks(self, columns: Sequence[Column], constants: Mapping[str, str]) -> Iterator[Chunk]:
        if self.cells is None:
            return read_chunks(self.path, self.options, columns, constants)
        table, wanted = self.cells, source_column_names(columns)
        return record_batches.table_chunks(self.path, table.schema, lambda names, rows: [table], wanted)


def file_inputs(pattern: Location, options: ReadOptions) -> list[Input]:
    """Return an input for each file of a path, a glob or a folder."""
    trained_with_comma = any(source.decimal == "," for source in options.job.data.train)
    inputs = []
    for path in find_files(Files(files=[str(pattern)], **options.selection)):
        if source := options.for_job_file(path):
            inputs.append(Input(path, source))
        else:
            inputs.append(Input(path, options.for_new_file(path), None, True, trained_with_comma))
    return inputs


def header_of(inputs: Sequence[Input], wanted: Sequence[str]) -> list[str]:
    """Return the first input's columns. If it is a table's file, add the last one's, which may have gained some."""
    header = inputs[0].header(wanted)
    if len(inputs) > 1 and inputs[0].path.table:
        header += [name for name in inputs[-1].header(wanted) if name not in header]
    return header


def memory_input(columns: pa.Table | Mapping[str, pa.Array | Sequence[object]]) -> Input:
    """Wrap a table, or columns of equal length. Their types are read as those of a Parquet file are."""
    try:
        cells = pa.table(columns)
    except UnicodeError:
        raise InputError("The input is not valid text. Check the terminal's encoding.") from None
    return Input(_IN_MEMORY, Source(files=[str(_IN_MEMORY)]), cells)


def _with_malformed_lines(chunk: Chunk) -> Chunk:
    """Add a row of empty cells for each malformed line."""
    if not chunk.malformed:
        return chunk
    lines = np.concatenate([chunk.lines, list(chunk.malformed)]).astype(np.int64)
    order = np.argsort(lines)
    return chunk.take(pa.array(order, mask=order >= len(chunk.lines)), lines[order])
