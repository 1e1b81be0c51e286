"""Detects changes to a run's files. Files are identified by a hash of their content, so they may move."""

from evenkeel.jobs.data.cache.tables import Tables
from evenkeel.jobs.spec.loading import IDENTITY_FORMAT
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import read_record

# For each table, each file's path and fingerprint.
FileRecord = dict[str, list[list[str]]]


def recorded_files(folder: RunFolder) -> FileRecord:
    """Return the files that the run began with."""
    record: FileRecord = read_record(folder.identity, IDENTITY_FORMAT)["files"]
    return record


def file_record(tables: Tables) -> FileRecord:
    return {table.name: [[str(file.path), file.fingerprint] for file in table.files] for table in tables.all}


def changed_files(before: FileRecord, now: FileRecord) -> list[str]:
    return [
        change
        for table in before | now
        for change in _describe_changes(before.get(table, []), now.get(table, []))
    ]


def refuse_changed_files(before: FileRecord, tables: Tables) -> None:
    """Raise `InputError` if the files have changed. Ranks call it, since they read the data again at each restart."""
    if changes := changed_files(before, file_record(tables)):
        advice = "Put the files back and run it again, or start a new run with another --run-dir."
        raise InputError(
            "\n".join(["The data has changed since the run began:", *list_rows(changes), advice])
        )


def _describe_changes(before: list[list[str]], after: list[list[str]]) -> list[str]:
    old, new = [content for _, content in before], [content for _, content in after]
    if old == new:
        return []
    old_paths, new_paths = {path for path, _ in before}, {path for path, _ in after}
    found = [
        f"{path} {'has changed' if path in old_paths else 'is new'}"
        for path, content in after
        if content not in old
    ]
    found += [
        f"{path} is no longer read"
        for path, content in before
        if content not in new and path not in new_paths
    ]
    return found or ["the files come in another order"]
