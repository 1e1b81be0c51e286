"""Columns that only some files of a table have."""

from collections.abc import Sequence

from evenkeel.jobs.data.cache.parts import CachedFile
from evenkeel.jobs.data.files.names import natural_key
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted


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
    """Return the columns that the table has gained, each with the older files. A column that was lost is no such."""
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
    """Return whether some partition column, such as the day, is lower in all of the first files than in the second."""

    def values(files: list[CachedFile], column: str) -> list[list[object]]:
        return [natural_key([file.path.partition.get(column) or ""]) for file in files]

    return any(max(values(first, own)) < min(values(second, own)) for own in first[0].path.partition)
