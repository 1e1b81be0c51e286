"""A folder of text files, each of which is one row."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from evenkeel.jobs.data.artifacts.read_options import ReadOptions, has_table_suffix
from evenkeel.jobs.data.readers import text_file
from evenkeel.monitor.common.errors import InputError

# Far more than the tokens that a feature can take.
_MAX_CHARACTERS = 1 << 20
_FILES_AT_ONCE, _CHARACTERS_AT_ONCE = 4096, 1 << 24


@dataclass
class Documents:
    names: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)


def find_documents(folder: Path) -> list[Path]:
    """List the files at any depth by name, without tables, hidden files and _SUCCESS markers."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not has_table_suffix(path)
        and path.name != "_SUCCESS"
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def read_documents(folder: Path, paths: list[Path], options: ReadOptions) -> Iterator[Documents]:
    block, characters = Documents(), 0
    for path in paths:
        content, problem = _read_text(path, options)
        if problem:
            block.problems[len(block.names)] = problem
        block.names.append(bytes(path.relative_to(folder)).decode(errors="backslashreplace"))
        block.texts.append(content)
        characters += len(content)
        if len(block.names) == _FILES_AT_ONCE or characters > _CHARACTERS_AT_ONCE or path is paths[-1]:
            yield block
            block, characters = Documents(), 0


def _read_text(path: Path, options: ReadOptions) -> tuple[str, str | None]:
    """Return the file's text, and the reason if it cannot be used."""
    try:
        with text_file.open_lines(path, options.encoding_for(path)) as lines:
            content = lines.read_lines(_MAX_CHARACTERS)
    except InputError as error:
        return "", str(error)
    except OSError as error:
        return "", f"{path} cannot be read: {error.strerror}"
    if "\0" in content:
        return "", f"{path} is not text"
    return content, None if content.strip() else f"{path} is empty"
