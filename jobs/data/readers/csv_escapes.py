r"""Reads CSV as Spark writes it: in a quoted field, a quote is `\"` and a backslash is `\\`.

Outside quotes a backslash is a plain character, as it is everywhere in ordinary CSV, which doubles its quotes.
"""

import re
from collections.abc import Iterable
from functools import cache

QUOTE, BACKSLASH = '"', "\\"

_QUOTED_FIELDS = {QUOTE: r'"(?:[^"]++|"")*+"', BACKSLASH: r'"(?:[^"\\]++|\\["\\])*+"'}
_SPARK_PART_NAME = re.compile(r"part-\d+-.*[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}.*[-.]c\d{3}\.")


def depends_on_escape(text: str) -> bool:
    """Return whether the two conventions may read this text in different ways."""
    return "\\" in text and '"' in text and ('\\"' in text or "\\\\" in text)


def detect_escape(blocks: Iterable[str], delimiter: str, file_name: str = "") -> str:
    r"""Return the convention under which fewer lines are malformed, in the first block where those numbers differ.

    If none tells, as when the only backslashes in quotes are `\\`, the file's name shows whether Spark wrote it.
    """
    for block in filter(depends_on_escape, blocks):
        malformed = {escape: _count_malformed_lines(block, delimiter, escape) for escape in _QUOTED_FIELDS}
        if malformed[QUOTE] != malformed[BACKSLASH]:
            return min(malformed, key=malformed.__getitem__)
    return BACKSLASH if _SPARK_PART_NAME.match(file_name) else QUOTE


def double_quotes(text: str, delimiter: str) -> tuple[str, str]:
    """Rewrite whole lines with backslash escapes as ordinary CSV.

    Return the result up to a quoted field that is still open at the end, and that field as it was.
    """
    open_field = ""

    def rewrite(field: re.Match[str]) -> str:
        nonlocal open_field
        if not field[1]:
            open_field = field[0]
            return ""
        return "\\".join(piece.replace('\\"', '""') for piece in field[0].split("\\\\"))

    return _escaped_field_pattern(delimiter).sub(rewrite, text), open_field


def _count_malformed_lines(block: str, delimiter: str, escape: str) -> int:
    return sum(map(bool, _record_pattern(delimiter, escape).findall(block)))


@cache
def _record_pattern(delimiter: str, escape: str) -> re.Pattern[str]:
    """Match a well-formed record, or else capture one line."""
    between = re.escape(delimiter)
    padding = "" if delimiter == " " else " *+"
    field = rf'(?:{padding}{_QUOTED_FIELDS[escape]}{padding}|[^"{between}\n]*+)'
    return re.compile(rf"{field}(?:{between}{field})*+(?:\n|\Z)|([^\n]+\n?)")


@cache
def _escaped_field_pattern(delimiter: str) -> re.Pattern[str]:
    """Match a quoted field, and capture its closing quote. Doubled quotes and lone backslashes may occur too."""
    return re.compile(rf'(?<![^{re.escape(delimiter)}\n]) *+"(?:[^"\\]++|\\.?|"")*+("?)', re.DOTALL)
