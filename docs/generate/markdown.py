"""The pieces of Markdown that the generated pages share."""

import re
from collections.abc import Iterable, Sequence

NOTICE = "<!-- Written by `python -m docs.generate`. Edit the source, not this file. -->"


def page(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join([f"# {title}", NOTICE, *filter(None, blocks)]) + "\n"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or an empty string if there are no rows."""
    lines = [_row(cells) for cells in rows]
    return "\n".join([_row(columns), "|---" * len(columns) + "|", *lines]) if lines else ""


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def fenced(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def link_to(heading: str, text: str | None = None) -> str:
    """Return a link to a heading of the same page, with the anchor that GitHub gives it."""
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text or heading}](#{anchor})"
