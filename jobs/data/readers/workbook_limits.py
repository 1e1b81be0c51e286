"""Measures a zipped workbook before it is loaded whole, and refuses one that would expand past the limits.

A small file can hold one huge cell, one long text that many cells share, or a stray cell so far out that the sheet
spans billions. The XML is streamed, so measuring takes little memory.
"""

import io
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from xml.parsers import expat

from evenkeel.jobs.data.readers import expansion
from evenkeel.jobs.data.readers.chunk import normalize_name
from evenkeel.jobs.data.readers.text_file import MAX_LINE_CHARACTERS
from evenkeel.monitor.common.errors import InputError

# Beyond this many cells, at least a tenth of what the sheets span must be filled.
MAX_SPARSE_CELLS, _MIN_FILLED_SHARE = 20_000_000, 0.1

_ADVICE = "If the workbook is real, save the sheet as CSV."
_DIGITS = "0123456789"
_CELL_TAGS = frozenset(("c", "si", "table-cell", "covered-table-cell"))
# A workbook is opened for its header and again for its rows, and measuring takes longer than loading.
_within_limits: set[tuple[int, ...]] = set()


def check_zipped_workbook(path: Path, file: BinaryIO, sheet: str | None) -> None:
    """Raise an `InputError` if the archive is no workbook, or if the sheets that will be loaded are past a limit."""
    stored = file.seek(0, io.SEEK_END)
    try:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            _refuse_other_archives(path, names)
            size = sum(member.file_size for member in archive.infolist())
            expansion.check_expansion(path, stored, size, 0, _ADVICE)
            parts = _parts_to_load(archive, sheet)
            checksums = (stored, *(archive.getinfo(name).CRC for name in parts))
            if checksums not in _within_limits:
                _Meter(path, stored).measure(archive, parts)
                _within_limits.add(checksums)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, expat.ExpatError) as error:
        raise InputError(f"{path} is cut off, damaged or not a workbook: {error}.") from None


def _check_extent(path: Path, spanned: int, filled: int) -> None:
    if spanned > max(MAX_SPARSE_CELLS, filled / _MIN_FILLED_SHARE):
        raise InputError(
            f"{path} spans more than {MAX_SPARSE_CELLS:,} cells, which is the limit for sheets that are nearly "
            "empty. Delete the stray cells far below or beside the table."
        )


def _refuse_other_archives(path: Path, names: list[str]) -> None:
    if any(name.lower().startswith(("xl/", "xl\\")) or name == "content.xml" for name in names):
        return
    if names and all(name.endswith(".npy") for name in names):
        kind = "a NumPy archive (.npz), which Evenkeel does not read. Save the table as Parquet or HDF5"
    else:
        kind = "a zip archive, and not a workbook. Unpack it first"
    raise InputError(f"{path} is {kind}.")


def _parts_to_load(archive: zipfile.ZipFile, sheet: str | None) -> list[str]:
    """Return the XML files with the shared strings and then the cells, without the sheets that are not chosen."""
    names = [name for name in archive.namelist() if name.lower().endswith(".xml")]
    shared = [name for name in names if name.lower().endswith("sharedstrings.xml")]
    sheets = [name for name in names if "sheet" in name.lower() or name == "content.xml"]
    if sheet is None:
        return shared + sheets
    targets = {
        own.get("Id"): own.get("Target", "") for own in _attributes(archive, "xl/_rels/workbook.xml.rels")
    }
    others = {
        PurePosixPath(targets.get(value, "")).name
        for own in _attributes(archive, "xl/workbook.xml")
        for key, value in own.items()
        if key.endswith(":id") and normalize_name(own.get("name", "")) != normalize_name(sheet)
    }
    return shared + [name for name in sheets if PurePosixPath(name).name not in others]


def _attributes(archive: zipfile.ZipFile, name: str) -> list[dict[str, str]]:
    """Return the attributes of each element of a file, or none if the archive lacks it."""
    found: list[dict[str, str]] = []
    parser = expat.ParserCreate()
    parser.StartElementHandler = lambda tag, attributes: found.append(attributes)
    with suppress(KeyError), archive.open(name) as part:
        parser.ParseFile(part)
    return found


class _Meter:
    """Adds up the characters and the extent of the cells, in Excel's XML and in OpenDocument's."""

    def __init__(self, path: Path, stored_bytes: int) -> None:
        self._path, self._stored_bytes = path, stored_bytes
        self._shared_lengths: list[int] = []
        self._characters = self._filled = self._earlier_extent = 0
        self._row = self._column = self._height = self._width = 0
        self._row_repeats = self._column_repeats = 1
        self._cell: dict[str, str] | None = None
        self._length, self._text = 0, ""

    def measure(self, archive: zipfile.ZipFile, names: list[str]) -> None:
        for name in names:
            parser = expat.ParserCreate()
            parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
            parser.CharacterDataHandler, parser.buffer_text = self._add_text, True
            with archive.open(name) as part:
                while block := part.read(1 << 20):
                    parser.Parse(block)
                    self._check_totals()

    def _check_totals(self) -> None:
        expansion.check_expansion(self._path, self._stored_bytes, self._characters, 0, _ADVICE)
        _check_extent(self._path, self._earlier_extent + self._height * self._width, self._filled)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        name = tag.rpartition(":")[2]
        if name in _CELL_TAGS:
            self._cell, self._length, self._text = attributes, 0, ""
            self._column_repeats = int(attributes.get("table:number-columns-repeated", 1))
            self._column += self._column_repeats
            if reference := attributes.get("r"):
                letters = reference.rstrip(_DIGITS)
                self._row, self._column = int(reference[len(letters) :]), 0
                for letter in letters[:8].upper():
                    self._column = 26 * self._column + ord(letter) - ord("A") + 1
        elif name in ("row", "table-row"):
            self._row_repeats = int(attributes.get("table:number-rows-repeated", 1))
            self._row, self._column = int(attributes.get("r", self._row + self._row_repeats)), 0
        elif name in ("sheetData", "table"):
            self._earlier_extent += self._height * self._width
            self._row = self._height = self._width = 0
        elif tag == "text:s":
            self._lengthen(int(attributes.get("text:c", 1)))

    def _add_text(self, text: str) -> None:
        if self._cell is not None:
            self._text = text if text.strip() else self._text
            self._lengthen(len(text))

    def _lengthen(self, characters: int) -> None:
        self._length += characters
        if self._length > MAX_LINE_CHARACTERS:
            place = f", row {self._row}" if self._row else ""
            raise InputError(
                f"{self._path}{place}: a cell is longer than {MAX_LINE_CHARACTERS:,} characters."
            )

    def _end(self, tag: str) -> None:
        name = tag.rpartition(":")[2]
        if self._cell is None or name not in _CELL_TAGS:
            return
        if name == "si":
            self._shared_lengths.append(self._length)
        elif self._length or "office:value-type" in self._cell:
            is_shared = self._cell.get("t") == "s" and self._text.isdecimal()
            if is_shared and int(self._text) < len(self._shared_lengths):
                self._length = self._shared_lengths[int(self._text)]
            # Each copy of a repeated cell takes memory, but only the first is in the file.
            self._characters += self._length * self._row_repeats * self._column_repeats
            self._filled += 1
            self._height, self._width = max(self._height, self._row), max(self._width, self._column)
        self._cell = None
