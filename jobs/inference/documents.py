"""A folder of text files, each of which is one row."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from evenkeel.jobs.data.readers import text_file
from evenkeel.jobs.inference.reading import is_named_as_table
from evenkeel.monitor.common.errors import InputError

# Far more than the tokens that a feature can take.
_CHARACTERS_A_FILE = 1 << 20
_FILES_AT_ONCE, _CHARACTERS_AT_ONCE = 4096, 1 << 24


@dataclass
class Documents:
    names: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)


def documents_in(folder: Path) -> list[Path]:
    """At any depth, by name. Tables are none, nor are hidden files and marks such as _SUCCESS."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not is_named_as_table(path)
        and path.name != "_SUCCESS"
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def read_documents(folder: Path, paths: list[Path], encoding: str | None) -> Iterator[Documents]:
    some, characters = Documents(), 0
    for path in paths:
        content, problem = _content(path, encoding)
        if problem:
            some.problems[len(some.names)] = problem
        some.names.append(bytes(path.relative_to(folder)).decode(errors="backslashreplace"))
        some.texts.append(content)
        characters += len(content)
        if len(some.names) == _FILES_AT_ONCE or characters > _CHARACTERS_AT_ONCE or path is paths[-1]:
            yield some
            some, characters = Documents(), 0


def _content(path: Path, encoding: str | None) -> tuple[str, str | None]:
    """The text, or why there is none."""
    try:
        with text_file.open_lines(path, encoding) as lines:
            content = lines.read_lines(_CHARACTERS_A_FILE)
    except InputError as error:
        return "", str(error)
    except OSError as error:
        return "", f"{path} cannot be read: {error.strerror}"
    if "\0" in content:
        return "", f"{path} is not text"
    return content, None if content.strip() else f"{path} is empty"
