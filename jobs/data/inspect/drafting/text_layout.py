"""Tells from the top of a text file whether it is a table, and whether it has a header."""

import re
from collections import Counter
from typing import Any

from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.inspect.drafting.sampling import choose_files
from evenkeel.jobs.data.parsing import MISSING_WORDS
from evenkeel.jobs.data.readers import delimited, reader_for, text_file
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

_TOP_LINES = 50
_NUMBERS = re.compile(r"[-+\[]?[.,]?\d[-+\d.,;|eE ]*\]?")
_SENTENCE = re.compile(r".{60,}|.+[.?!\u3002\uff1f\uff01]|(\S+ ){6,}\S+")


def guess_text_options(files: list[DataFile], options: Files, label: str | None) -> dict[str, Any]:
    """Return the source options that the files need if they are plain text, or a table without a header."""
    guesses, errors = {}, []
    for path in (files[at] for at in choose_files(len(files))):
        try:
            guesses[path] = _guess_for_file(path, options, label)
        except InputError as error:
            # An empty part says nothing of the layout. Whether it is an error is for its reader to say.
            errors.append(error)
    if not guesses:
        raise errors[0]
    texts = [path for path, guess in guesses.items() if "format" in guess]
    tables = [path for path, guess in guesses.items() if not guess.keys() & {"format", "columns"}]
    if texts and tables:
        raise InputError(f"{texts[0]} is plain text and {tables[0]} is a table. Name the files of one table.")
    if texts:
        return guesses[texts[0]]
    usual = max(guesses.values(), key=list(guesses.values()).count)
    return usual | ({"quotes": False} if any("quotes" in guess for guess in guesses.values()) else {})


def _guess_for_file(path: DataFile, options: Files, label: str | None) -> dict[str, Any]:
    if reader_for(path, options) is not delimited:
        return {}
    header = delimited.find_header(path, options, [label] if label else [])
    with text_file.open_lines(path, None) as lines:
        top = [lines.read_lines() for _ in range(header.lines + _TOP_LINES)][header.lines :]
    rows = [[cell.strip() for cell in header.split(line)] for line in top if line.strip()]
    names = [name.strip() for name in header.names]
    is_ragged = 2 * sum(len(row) == len(names) for row in rows) < len(rows)
    if is_ragged and all(re.fullmatch(r"[\d\s,]*", line) for line in top):
        raise InputError(
            f"{path} is no table: its lines are lists of numbers of different lengths. "
            "If a line is a user and then their items, write one row for each pair of a user and an item."
        )
    if (is_ragged or len(names) == 1) and not (label or {".csv", ".tsv"} & set(path.suffixes)):
        if any("\0" in line for line in top):
            raise InputError(f"{path} is neither a table nor text. Save it as CSV, Parquet or Excel.")
        return {"format": "text"}
    found: dict[str, Any] = {}
    cells = (cell for line in top for cell in line.rstrip("\n").split("\t"))
    if header.delimiter == "\t" and any(cell.startswith('"') and not cell.endswith('"') for cell in cells):
        found["quotes"] = False
    if label and has_column(names, label) and header.lines > 1 and _is_row(names, rows):
        raise InputError(f"{path}: {label} is a value in line {header.lines}. --label takes a column's name.")
    is_counting = names == [str(number) for number in range(len(names))]
    if is_counting or (label and has_column(names, label)) or not _is_row(names, rows):
        return found
    columns = [f"c{number}" for number in range(1, len(names) + 1)]
    return found | {"columns": columns, "delimiter": header.delimiter}


def _is_row(first: list[str], rows: list[list[str]]) -> bool:
    """Return whether the first line is a row like those below it, and so no header."""
    like_row = like_header = 0
    for position, name in enumerate(first):
        below = [row[position] for row in rows if row != first and position < len(row)]
        below = [cell for cell in below if cell.lower() not in MISSING_WORDS]
        if name.lower() in MISSING_WORDS or not below:
            continue
        shape, count = Counter(map(_shape, below)).most_common(1)[0]
        if name in below or (_shape(name) == shape and shape != name):
            like_row += 1
        elif shape == "9" and count > 0.9 * len(below):
            # A name above numbers, which outweighs columns that are named by numbers, such as years.
            like_header += 2
    return like_row > like_header


def _shape(cell: str) -> str:
    """Reduce a cell to what the cells of one column have in common: `u17` and `u4` are both `u9`."""
    if _NUMBERS.fullmatch(cell):
        return "9"
    if _SENTENCE.fullmatch(cell):
        return "a sentence"
    return "hex" if re.fullmatch(r"[0-9a-f-]{8,}", cell) else re.sub(r"\d+", "9", cell)
