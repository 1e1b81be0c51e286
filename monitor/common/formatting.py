"""Small turns of phrase that many messages share."""

import re

_LISTED_ROWS = 5
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A file's name or a cell may hold escape codes."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def list_rows(places: list[str], total: int | None = None) -> list[str]:
    """The first few, indented, and how many more there are."""
    more = (len(places) if total is None else total) - _LISTED_ROWS
    return [f"  {place}" for place in places[:_LISTED_ROWS]] + [f"  and {more:,} more"] * (more > 0)
