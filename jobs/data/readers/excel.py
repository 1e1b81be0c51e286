"""Reads Excel and OpenDocument workbooks. A row's line is the number that the spreadsheet shows beside it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.readers import chunk, signatures, workbook_limits
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, count_wanted_names, normalize_name
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
FORMAT = FileFormat(("excel",), (".xlsx",), (_ZIP, _OLD_EXCEL), is_text=False)

# A spreadsheet keeps 15 digits of a number.
_MIN_ROUNDED = 1e15


@dataclass(frozen=True)
class _Sheet:
    name: str
    rows: list[list[Any]]
    names: list[str]
    lines: int
    """The number of lines before the first row."""


def columns(path: Readable, options: Files, wanted: Sequence[str]) -> list[str]:
    return _choose_sheet(path, options, wanted).names


def read(path: Readable, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    sheet = _choose_sheet(path, options, wanted)
    positions = chunk.find_columns(wanted, sheet.names, path)
    filled = [
        n for n in range(sheet.lines, len(sheet.rows)) if any(str(cell).strip() for cell in sheet.rows[n])
    ]
    step = chunk.rows_per_chunk(len(wanted))
    for start in range(0, len(filled), step):
        numbers = filled[start : start + step]
        rows = [sheet.rows[number] for number in numbers]
        cells = {name: [row[at] if at < len(row) else "" for row in rows] for name, at in positions.items()}
        found = {name: pa.array(map(_cell_to_text, own), pa.string()) for name, own in cells.items()}
        number_cells = {name: pa.array(map(_is_number, own), pa.bool_()) for name, own in cells.items()}
        yield Chunk(np.array(numbers, np.int64) + 1, found, number_cells=number_cells)


def _choose_sheet(path: Readable, options: Files, wanted: Sequence[str]) -> _Sheet:
    loaded = _load_sheets(path, options.sheet)
    sheets = [_find_header(name, rows, options, wanted) for name, rows in loaded if rows]
    if not sheets:
        raise InputError(f"{path} is empty.")
    most = max(count_wanted_names(sheet.names, wanted) for sheet in sheets)
    best = [sheet for sheet in sheets if count_wanted_names(sheet.names, wanted) == most]
    if len(best) > 1 and most:
        listed = ", ".join(sheet.name for sheet in best)
        raise InputError(f"{path} has the columns on several sheets: {listed}. Set the source's `sheet`.")
    return max(best, key=lambda sheet: len(sheet.rows))


def _find_header(name: str, rows: list[list[Any]], options: Files, wanted: Sequence[str]) -> _Sheet:
    top = [[_cell_to_text(cell) for cell in row] for row in rows[: chunk.MAX_LINES_ABOVE_HEADER + 1]]
    if options.columns:
        return _Sheet(name, rows, options.columns, int(chunk.are_same_names(top[0], options.columns)))
    filled = [sum(bool(cell.strip()) for cell in row) for row in top]
    position = max(
        range(len(top)), key=lambda n: (count_wanted_names(top[n], wanted), filled[n] * 2 > max(filled), -n)
    )
    return _Sheet(name, rows, top[position], position + 1)


def _load_sheets(path: Readable, sheet: str | None) -> list[tuple[str, list[list[Any]]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with _open_checked(path, sheet) as file, CalamineWorkbook.from_filelike(file) as book:
            names = book.sheet_names
            chosen = [
                name for name in names if sheet is None or normalize_name(name) == normalize_name(sheet)
            ]
            if not chosen:
                raise InputError(f"{path} has no sheet {sheet}. Its sheets are {', '.join(names)}.")
            return [(name, book.get_sheet_by_name(name).to_python(skip_empty_area=False)) for name in chosen]
    except (CalamineError, OSError) as error:
        raise InputError(f"{path} is cut off, damaged or not a workbook: {error}.") from None


@contextmanager
def _open_checked(path: Readable, sheet: str | None) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        start = file.read(signatures.SIGNATURE_BYTES)
        if start.startswith(_ZIP):
            workbook_limits.check_zipped_workbook(path, file, sheet)
        elif not start.startswith(_OLD_EXCEL):
            signatures.refuse_known_format(path, start)
        file.seek(0)
        yield file


def _is_number(cell: Any) -> bool:
    return isinstance(cell, int | float) and not isinstance(cell, bool)


def _cell_to_text(cell: Any) -> str:
    if not _is_number(cell):
        return str(cell)
    return f"{cell:.16e}" if abs(cell) >= _MIN_ROUNDED else repr(cell).removesuffix(".0")
