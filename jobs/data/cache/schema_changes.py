"""Columns that only some files of a table have."""

import re
from collections.abc import Sequence

from evenkeel.jobs.data.cache.parts import CachedFile
from evenkeel.jobs.data.files.names import natural_key
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted

_BEGINS_WITH_YEAR = re.compile(r"(19|20)[0-9]{2}")


def files_without(files: Sequence[CachedFile]) -> dict[str, list[CachedFile]]:
    """Return each column that some files lack, with those files."""
    found: dict[str, list[CachedFile]] = {}
    for file in files:
        for name, is_present in file.presence.items():
            if not is_present:
                found.setdefault(name, []).append(file)
    return found


def refuse_unknown_columns(files: Sequence[CachedFile]) -> None:
    """Raise `InputError` for a column that no file has, since it is misspelt and not merely new."""
    for name, lacking in files_without(files).items():
        if not any(file.presence.get(name) or not file.path.table for file in files):
            raise InputError(
                f"{lacking[0].path} has no column {name}, and no other file that is read has it."
            )


def added_columns(files: Sequence[CachedFile]) -> dict[str, list[CachedFile]]:
    """Return the columns that the table has gained, each with the older files. A lost column is not among them."""
    found = {}
    for name, lacking in files_without(files).items():
        having = [file for file in files if file.presence.get(name)]
        if having and (lacking[0].path.table == "delta" or _are_older(lacking, having)):
            found[name] = lacking
    return found


def describe_schema_changes(files: Sequence[CachedFile]) -> list[str]:
    return [
        f"The column {name} is not in {counted(len(lacking), 'file')} of {len(files):,}, such as "
        f"{lacking[0].path}. It is missing in their rows."
        for name, lacking in files_without(files).items()
    ]


def _are_older(first: list[CachedFile], second: list[CachedFile]) -> bool:
    """Return whether all of the first files lie in earlier partitions than the second.

    A file's time is its numeric partition columns in their order, from the year or the date on if there is one.
    """
    partitions = [file.path.partition for file in (*first, *second)]
    values = {column: [own.get(column) or "" for own in partitions] for column in partitions[0]}
    numeric = [own for own in values.values() if all(value[:1].isdecimal() for value in own)]
    start = next((n for n, own in enumerate(numeric) if all(map(_BEGINS_WITH_YEAR.match, own))), 0)
    times = [natural_key(own) for own in zip(*numeric[start:], strict=True)]
    return bool(times) and max(times[: len(first)]) < min(times[len(first) :])
