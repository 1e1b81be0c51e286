"""Each message that docs/troubleshooting.md quotes is one that the source prints.

A quoted message is a heading in backticks. Its words in capitals are placeholders, and the rest is fixed.
"""

import ast
import re
from functools import cache

import pytest

from support.common import ROOT

MESSAGES = re.findall(r"(?m)^### `(.+)`$", (ROOT / "docs/troubleshooting.md").read_text())
PLACEHOLDER = re.compile(r"\b[A-Z][A-Z_]*\b")
# Stands for a field of an f-string. No fixed word of a message can match it.
FIELD = "\0"


@cache
def sources():
    return [
        path.read_text() for part in ("launcher", "jobs", "monitor") for path in (ROOT / part).rglob("*.py")
    ]


def strings_in(node):
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # A docstring is never printed.
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else FIELD for part in node.values)
    for child in ast.iter_child_nodes(node):
        yield from strings_in(child)


@cache
def strings_of(source):
    return list(strings_in(ast.parse(source)))


def is_printed(message):
    """Return whether one string of the source has all the message's fixed parts, in their order."""
    parts = PLACEHOLDER.split(message)
    pattern = re.compile(".+".join(map(re.escape, parts)), re.DOTALL)
    words = sorted(re.findall(r"\w+", " ".join(parts)), key=len, reverse=True)
    # Parsing all of the source would take seconds.
    likely = (source for source in sources() if all(word in source for word in words))
    return any(pattern.search(string) for source in likely for string in strings_of(source))


@pytest.mark.long
def test_every_quoted_message_is_in_the_source():
    assert len(MESSAGES) >= 40
    assert [message for message in MESSAGES if not is_printed(message)] == []


@pytest.mark.parametrize(
    "message",
    [
        "RUN is haunted by PROCESS",
        "There is no mpirun. Install one with: pip install mpirun",
        "mpirun no is There",
    ],
)
def test_a_made_up_message_is_noticed(message):
    assert not is_printed(message)
