"""Refuses a number such as 1.234 where other chunks, columns or files have decimal commas.

Each column of a chunk is parsed alone, so one without a comma would take a thousands separator for a decimal point.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import CachedFile, Examples
from evenkeel.jobs.data.parsing import NumberReadings
from evenkeel.jobs.data.readers.chunk import Chunk
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

_Mark = Literal["point", "comma", "ambiguous"]

_PLAIN_DECIMAL = re.compile(r"-?(0\.\d+|\d+\.(\d{1,2}|\d{4,}))")
_FIRST_CELLS, _COUNTED_CELLS = 32, 1024


def find_mark_examples(chunk: Chunk, columns: Sequence[Column], options: Files) -> Examples:
    """For each column of numbers in text, return an example of its decimal mark, or else an `ambiguous` number."""
    if options.decimal == "." or options.legacy_types or chunk.is_typed:
        return {}
    names = [own.name for own in columns if own.kind in ("number", "label") and not own.positive]
    names += [name for own in columns if own.kind == "numbers" for name in own.gathered]
    examples: Examples = {}
    for name in names:
        texts = chunk.columns[name]
        if name in chunk.number_cells:
            texts = pc.if_else(chunk.number_cells[name], None, texts)
        if found := _find_mark(texts):
            mark, row = found
            if options.decimal == ",":
                mark = "comma"
            # Where the reader has seen a decimal comma, an ambiguous number is quarantined.
            if not (mark == "ambiguous" and chunk.decimal_comma):
                examples[name] = {mark: (int(chunk.lines[row]), texts[row].as_py()[:60])}
    return examples


def _find_mark(cells: pa.Array) -> tuple[_Mark, int] | None:
    """Return the mark that most cells need, so that a stray cell decides nothing, and a row that needs it."""
    if not pa.types.is_string(cells.type):
        return None
    characters = bytes(cells.buffers()[2] or b"")
    if b"," not in characters:
        if b"." not in characters:
            return None
        # This settles most columns of fractions without parsing them again.
        for row, cell in enumerate(cells[:_FIRST_CELLS].to_pylist()):
            if _PLAIN_DECIMAL.fullmatch(cell or ""):
                return "point", row
    marked = np.flatnonzero(to_mask(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ","))))
    for rows in (marked[:_COUNTED_CELLS], marked):
        readings = NumberReadings(cells.take(rows))
        if readings.only_point.sum() > readings.only_comma.sum():
            return "point", int(rows[readings.only_point.argmax()])
        if readings.only_comma.any():
            return "comma", int(rows[readings.only_comma.argmax()])
    is_ambiguous = readings.may_separate_thousands(".")
    return ("ambiguous", int(marked[is_ambiguous.argmax()])) if is_ambiguous.any() else None


def check_decimal_marks(files: Collection[CachedFile], in_training: Collection[str] = ()) -> None:
    """Raise `InputError` if an ambiguous number may be misread. `in_training` has a run's columns with commas."""
    with_commas = {name: file for file in files for name in find_comma_columns([file])}
    for file in files:
        for name in _columns_with("ambiguous", file):
            if reason := _reason_for_doubt(file, name, with_commas.get(name), name in in_training):
                line, cell = file.mark_examples[name]["ambiguous"]
                raise InputError(
                    f"{file.path}, line {line}, column {name}: {cell!r} can be read in two ways, since {reason}. "
                    "Set the source's `decimal` to ',' or '.'."
                )


def find_comma_columns(files: Collection[CachedFile]) -> list[str]:
    """Return the columns that some file has with a decimal comma, and nowhere with a decimal point."""
    return sorted(
        {
            name
            for file in files
            for name in _columns_with("comma", file)
            if "point" not in file.mark_examples[name]
        }
    )


def _reason_for_doubt(file: CachedFile, name: str, other: CachedFile | None, in_training: bool) -> str | None:
    """The nearest evidence decides, so a file that shows a decimal point may differ from the other files."""
    if "comma" in file.mark_examples[name]:
        return _describe_comma(file, name)
    if any(_columns_with("point", file)):
        return None
    if column := next(_columns_with("comma", file), None):
        return _describe_comma(file, column)
    if other:
        return _describe_comma(other, name)
    return "the training files have decimal commas" if in_training else None


def _columns_with(mark: _Mark, file: CachedFile) -> Iterator[str]:
    return (name for name, found in file.mark_examples.items() if mark in found)


def _describe_comma(file: CachedFile, name: str) -> str:
    line, cell = file.mark_examples[name]["comma"]
    return f"{cell!r} in line {line} of {file.path} is read with a decimal comma"
