"""Reads CSV, TSV and other delimited text.

A block in which each line is one whole row goes through PyArrow. Any other block, with blank lines, short
rows or quoted line breaks, goes through Python's reader, which knows on which line each row begins.
"""

import csv
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from inspect import GEN_CLOSED, getgeneratorstate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from evenkeel.jobs.data.readers import chunk, csv_escapes, text_file
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, count_wanted_names, find_columns
from evenkeel.jobs.data.readers.csv_escapes import BACKSLASH, QUOTE
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("csv", "tsv"), (".csv", ".tsv"))

_BLOCK_CHARACTERS = 1 << 23
# Hive's default is Ctrl-A.
_DELIMITERS = (",", "\t", "\x01", ";", "|", "::", " ")
# Both parsers want one character, so a longer delimiter is swapped for the ASCII unit separator.
_UNIT_SEPARATOR = "\x1f"
_DECIMAL_COMMA = re.compile(r"""(?:^|;)[ "]*-?[\d.]+,\d+(?:[eE][-+]?\d+)?[ "]*(?:;|$)""", re.MULTILINE)
_SAMPLE_CHARACTERS = 1 << 16
_TOP_LINES = chunk.MAX_LINES_ABOVE_HEADER + 10


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    quotes: bool
    lines: int
    """The number of lines before the first row."""
    escape: str | None = None
    """The source's `escape`. Without it, `split` decides for each line."""

    @property
    def character(self) -> str:
        return self.delimiter if len(self.delimiter.encode()) == 1 else _UNIT_SEPARATOR

    def normalize(self, lines: str) -> str:
        return lines if self.character == self.delimiter else lines.replace(self.delimiter, _UNIT_SEPARATOR)

    def reader(self, lines: Iterable[str], *, strict: bool) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), text_file.MAX_LINE_CHARACTERS))
        quoting: Any = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.character, quoting=quoting, skipinitialspace=True, strict=strict
        )

    def split(self, line: str) -> list[str]:
        line = self.normalize(line.rstrip("\n"))
        if self.quotes and (self.escape or csv_escapes.detect_escape([line], self.character)) == BACKSLASH:
            line = "".join(csv_escapes.double_quotes(line, self.character))
        return next(self.reader([line], strict=False), [])


def columns(path: Readable, options: Files, wanted: Sequence[str]) -> list[str]:
    return find_header(path, options, wanted).names


def read(path: Readable, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    header = find_header(path, options, wanted)
    positions = find_columns(wanted, header.names, path)
    decimal_comma, escape = False, header.escape if header.quotes else QUOTE
    with text_file.open_lines(path, options.encoding) as lines:
        for _ in range(header.lines):
            lines.read_lines()
        for first, block in lines.numbered_blocks(_BLOCK_CHARACTERS):
            if header.delimiter == ";" and not decimal_comma:
                decimal_comma = bool(_DECIMAL_COMMA.search(block, 0, _SAMPLE_CHARACTERS))
            block = header.normalize(block)
            if not escape and csv_escapes.depends_on_escape(block):
                escape = _detect_escape(path, options, header)
            if escape == BACKSLASH:
                block = _with_doubled_quotes(block, header, lines)
            rows = _read_regular(block, range(first, lines.lines_read + 1), header, positions)
            rows = rows or _read_irregular(block, first, header, positions, lines, options.legacy_types)
            yield replace(rows, decimal_comma=decimal_comma)


def _detect_escape(path: Readable, options: Files, header: Header) -> str:
    """Decide once for the whole file, reading ahead as far as that takes."""
    with text_file.open_lines(path, options.encoding) as lines:
        blocks = (header.normalize(block) for _, block in lines.numbered_blocks(_BLOCK_CHARACTERS))
        return csv_escapes.detect_escape(blocks, header.character, path.name)


def _with_doubled_quotes(block: str, header: Header, rest: text_file.LineReader) -> str:
    """Rewrite a block with backslash escapes as ordinary CSV, and extend it to the end of its last record."""
    text, open_field = csv_escapes.double_quotes(block, header.character)
    pieces = [text]
    while open_field:
        line = rest.lines_read - open_field.removesuffix("\n").count("\n")
        # Doubling keeps a long field from being scanned again for each of its lines.
        more = header.normalize(rest.read_lines(len(open_field)))
        if not more or len(open_field) > text_file.MAX_LINE_CHARACTERS:
            raise _stray_quote_error(rest.path, line, "is never closed")
        text, open_field = csv_escapes.double_quotes(open_field + more, header.character)
        pieces.append(text)
    return "".join(pieces)


def find_header(path: Readable, options: Files, wanted: Sequence[str]) -> Header:
    """Choose the line and delimiter that give the most wanted names, or else that best fit the lines below."""
    with text_file.open_lines(path, options.encoding) as lines:
        top = {n: line for n in range(1, _TOP_LINES + 1) if (line := lines.read_lines()).strip()}
    if not top:
        raise InputError(f"{path} is empty.")
    if "\0" in next(iter(top.values())):
        raise InputError(
            f"{path} is neither text nor a format that Evenkeel recognises. To name its format, set `format`."
        )
    given = options.delimiter or ("\t" if options.format == "tsv" else None)
    escape = options.escape or (QUOTE if options.legacy_types else None)
    candidates: list[tuple[tuple[Any, ...], Header]] = []
    for delimiter in [given] if given else _DELIMITERS:
        splitter = Header([], delimiter, options.quotes, 0, escape)
        splits = [replace(splitter, names=splitter.split(line), lines=n) for n, line in top.items()]
        widths = Counter(len(split.names) for split in splits)
        if options.columns:
            is_header = chunk.are_same_names(splits[0].names, options.columns)
            named = replace(splitter, names=options.columns, lines=splits[0].lines if is_header else 0)
            candidates.append(((widths[len(options.columns)],), named))
            continue
        for split in splits:
            width, filled = len(split.names), sum(bool(name.strip()) for name in split.names)
            is_plausible = filled > 1 and filled * 2 > width
            usual_lines = widths[width] if widths[width] == max(widths.values()) else 0
            found = count_wanted_names(split.names, wanted)
            evidence = (
                (found, delimiter != " ") if found else (0, is_plausible, delimiter != " ", usual_lines)
            )
            candidates.append(((*evidence, -split.lines, not found and _is_outer(split), width), split))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _is_outer(split: Header) -> bool:
    """Return whether a delimiter that fits the lines as well as another one is the one between the cells.

    Cells hold vectors or decimal commas, but they do not hold tabs. A tab next to a comma is only padding.
    """
    if split.delimiter == ";":
        return all(_DECIMAL_COMMA.fullmatch(name) for name in split.names if "," in name) and any(
            "," in name for name in split.names
        )
    is_padding = any(name.endswith(tuple(",;|")) or name.startswith(tuple(",;|")) for name in split.names)
    return split.delimiter in ("\t", "\x01") and len(split.names) > 1 and not is_padding


def _read_regular(block: str, lines: range, header: Header, positions: dict[str, int]) -> Chunk | None:
    last_line = block[block.rfind("\n", 0, -1) + 1 :]
    if header.quotes and '"' in block and _needs_strict_quoting(block, last_line, header):
        return None
    if header.character == " " and ("  " in block or "\n " in block or block[0] == " "):
        return None
    kept = {str(position): pa.string() for position in positions.values()}
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block.encode()),
            pyarrow.csv.ReadOptions(
                column_names=[str(position) for position in range(len(header.names))],
                use_threads=False,
                block_size=4 * len(block) + 4,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.character, quote_char=header.quotes and '"', newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(include_columns=list(kept), column_types=kept, check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != len(lines) or not np.all(sum(pc.binary_length(c).to_numpy() for c in table.columns)):
        return None
    found = {name: table[str(position)].combine_chunks() for name, position in positions.items()}
    return Chunk(np.arange(lines.start, lines.stop), found)


def _needs_strict_quoting(block: str, last_line: str, header: Header) -> bool:
    """Detect what PyArrow misreads: a quote after a space, and a quote that is open at the end of the block."""
    if f'{header.character} "' in block or '\n "' in block or block.startswith(' "'):
        return True
    try:
        next(header.reader([last_line], strict=True), None)
    except csv.Error:
        return True
    return False


def _read_irregular(
    block: str,
    first: int,
    header: Header,
    positions: dict[str, int],
    rest: text_file.LineReader,
    is_legacy: bool,
) -> Chunk:
    width = len(header.names)
    starts: list[int] = []
    rows: list[list[str]] = []
    malformed: dict[int, str] = {}
    line = 0
    fields: list[str] = []
    for line, fields in _parse_records(block, first, header, rest):
        if not "".join(fields).strip(" \t"):
            continue
        if len(fields) > width and "".join(fields[width:]).strip():
            malformed[line] = f"has {len(fields)} fields, and the header has {width}"
            continue
        starts.append(line)
        rows.append(fields)
    if starts and starts[-1] == line and not block.endswith("\n"):
        # Columns that are not read show a truncation too, unless other rows omit them as well.
        is_shortest = any(header.names[len(fields) :]) and all(len(row) > len(fields) for row in rows[:-1])
        if len(fields) <= max(positions.values()) or (is_shortest and not is_legacy):
            raise InputError(
                f"{rest.path} looks cut off: it ends in line {line} after {len(fields)} of {width} fields. "
                "If that row is whole, end it with a line break."
            )
    # Some programs leave off a row's trailing empty fields.
    found = {
        name: pa.array([row[at] if at < len(row) else "" for row in rows], pa.string())
        for name, at in positions.items()
    }
    return Chunk(np.array(starts, np.int64), found, malformed)


def _parse_records(
    block: str, first: int, header: Header, rest: text_file.LineReader
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with the line that it begins on. The last one may reach past the block."""
    block_lines = block.removesuffix("\n").split("\n")

    def generate_lines() -> Generator[str, None, None]:
        yield from (f"{line}\n" for line in block_lines)
        yield from map(header.normalize, iter(rest.read_lines, ""))

    supplied = generate_lines()
    reader = header.reader(supplied, strict=True)
    while (done := reader.line_num) < len(block_lines):
        try:
            fields = next(reader)
        except csv.Error:
            if reader.line_num > done + 1 or getgeneratorstate(supplied) == GEN_CLOSED:
                raise _stray_quote_error(rest.path, first + done, "is never closed") from None
            # Text after a closing quote, as in "Weird Al" Yankovic.
            fields = replace(header, escape=QUOTE).split(block_lines[done])
        if reader.line_num > done + 1 and _look_like_rows(block_lines[done : reader.line_num], header):
            last = first + reader.line_num - 1
            raise _stray_quote_error(rest.path, first + done, f"takes in the rows up to line {last}")
        yield first + done, fields


def _look_like_rows(lines: list[str], header: Header) -> bool:
    """Detect rows that two stray quotes have made one field. Prose holds commas, but seldom tabs."""
    delimiters = len(header.names) - 1
    is_enough = delimiters > 0 and len(lines) >= (2 if header.delimiter == "\t" else 5)
    return is_enough and all(line.count(header.character) == delimiters for line in lines)


def _stray_quote_error(path: Readable, line: int, effect: str) -> InputError:
    return InputError(
        f"{path}, line {line}: a quote opens and {effect}. "
        "If the file is whole and its quotes are plain characters, set `quotes: false` on the source. "
        "If it writes a quote in a field as \\\", set `escape: '\\'`."
    )
