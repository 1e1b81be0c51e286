"""A folder of text files, each of which is one row."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from evenkeel.jobs.data.artifacts.read_options import ReadOptions, has_table_suffix
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.readers import text_file
from evenkeel.jobs.data.storage.locations import Location, find_entry, list_folder
from evenkeel.monitor.common.errors import InputError

# Far more than the tokens that a feature can take.
_MAX_CHARACTERS = 1 << 20
_TABLE_FILES = ("_SUCCESS", "_temporary", "_delta_log", "_spark_metadata")
_FILES_AT_ONCE, _CHARACTERS_AT_ONCE = 4096, 1 << 24


@dataclass
class Documents:
    names: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)


def find_documents(folder: Location) -> list[DataFile]:
    """List a folder's files recursively, sorted by name. Tables, hidden files and Spark's metadata are ignored."""
    if not (entry := find_entry(folder)) or not entry.is_folder:
        return []
    found = []
    try:
        entries = sorted(list_folder(folder))
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    for entry in entries:
        location = folder / entry.name
        if entry.name.startswith(".") or entry.name in _TABLE_FILES:
            continue
        if entry.is_folder and not (isinstance(location, Path) and location.is_symlink()):
            found += find_documents(location)
        elif not entry.is_folder and not has_table_suffix(file := DataFile(location, entry)):
            found.append(file)
    return found


def read_documents(folder: Location, paths: list[DataFile], options: ReadOptions) -> Iterator[Documents]:
    block, characters = Documents(), 0
    for path in paths:
        content, problem = _read_text(path, options)
        if problem:
            block.problems[len(block.names)] = problem
        block.names.append(
            os.fsencode("/".join(path.location.parts[len(folder.parts) :])).decode(errors="backslashreplace")
        )
        block.texts.append(content)
        characters += len(content)
        if len(block.names) == _FILES_AT_ONCE or characters > _CHARACTERS_AT_ONCE or path is paths[-1]:
            yield block
            block, characters = Documents(), 0


def _read_text(path: DataFile, options: ReadOptions) -> tuple[str, str | None]:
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
