"""Walks folders and globs level by level, so that hidden folders and partitions that are ruled out are never listed."""

import glob
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from evenkeel.jobs.data.files import names
from evenkeel.jobs.data.files.conditions import narrow
from evenkeel.jobs.data.files.data_file import DataFile, Partition
from evenkeel.jobs.data.storage.locations import Entry, Location, list_folder
from evenkeel.jobs.spec.where import Condition
from evenkeel.monitor.common.errors import InputError

MAX_DEPTH = 32
SUCCESS = "_SUCCESS"
_CONCURRENT_LISTINGS = 16


@dataclass(frozen=True)
class Folder:
    location: Location
    partition: Partition = field(default_factory=dict)
    where: Condition | None = None
    """What the partition leaves of the source's `where`."""
    is_table: bool = False

    @classmethod
    def named(cls, location: Location, where: Condition | None) -> "Folder | None":
        """Return the folder that a walk begins with, or None if `where` rules its own partition out."""
        partition = names.partition_of(location)
        for column, value in partition.items():
            (left,) = narrow(where, column, [value], location)
            if left is False:
                return None
            where = None if left is True else left
        return cls(location, partition, where, bool(partition))

    def file(self, entry: Entry, *, is_by_folder: bool = False) -> DataFile:
        table: Literal["folder"] | None = "folder" if self.is_table else None
        return DataFile(self.location / entry.name, entry, table, self.partition, is_by_folder, self.where)


@dataclass
class Walk:
    """Collects what the walk passes. Its methods raise `InputError`, or `OSError` for a local folder."""

    leaves: list[Location] = field(default_factory=list)
    """The folders in which files were looked for, also those that have none yet."""
    logs: dict[Location, set[str]] = field(default_factory=dict)
    """For each folder that was listed and has hidden folders, their names. A table's log is among those."""
    ignored: list[Location] = field(default_factory=list)
    """The files and folders that could be taken for data, and are not read."""
    subfolders: list[Location] = field(default_factory=list)
    """The folders that were entered although they are neither partitions nor numbered."""
    ruled_out: int = 0

    def read_folders(self, folders: list[Folder]) -> list[DataFile]:
        """Return the files of these folders, and of the partitions in them at any depth."""
        files, visited = [], set[Location]()
        for _ in range(MAX_DEPTH):
            below = []
            for folder, entries in self._list(_unvisited(folders, visited)):
                own, inner = self._choose(folder, [entry for entry in entries if self._shows(folder, entry)])
                files += [folder.file(entry, is_by_folder=True) for entry in own]
                below += self._enter(folder, inner)
                if own or not inner:
                    self.leaves.append(folder.location)
            if not (folders := below):
                return files
        raise _too_deep(folders[0])

    def read_glob(self, root: Folder, parts: Sequence[str]) -> list[DataFile]:
        """Return the files that match, with those of matching partitions. Other folders count if no file matches."""
        folders = [root]
        *inner, last = [*parts, "*"] if parts[-1] == "**" else parts
        for part in inner:
            if part == "**":
                folders = self._descendants(folders)
            else:
                folders = [own for pair in self._list(folders) for own in self._match(*pair, part)[1]]
        matches = [self._match(*pair, last) for pair in self._list(folders)]
        files = [file for own, _ in matches for file in own]
        matched = [] if "**" in parts and files else [folder for _, own in matches for folder in own]
        tables = [folder for folder in matched if not files or names.partition_column(folder.location.name)]
        if not tables and "**" not in parts:
            self.leaves += [folder.location for folder in folders]
        return files + self.read_folders(tables)

    def _descendants(self, folders: list[Folder]) -> list[Folder]:
        found, visited = [], set[Location]()
        for _ in range(MAX_DEPTH):
            listed = list(self._list(_unvisited(folders, visited)))
            found += [folder for folder, _ in listed]
            if not (folders := [own for pair in listed for own in self._match(*pair, "*", files=False)[1]]):
                return found
        raise _too_deep(folders[0])

    def _match(
        self, folder: Folder, entries: list[Entry], pattern: str, *, files: bool = True
    ) -> tuple[list[DataFile], list[Folder]]:
        """A hidden name matches only a pattern that is hidden too, as in a shell."""
        matches = [
            entry
            for entry in entries
            if (files or entry.is_folder)
            and (entry.name == pattern or fnmatchcase(entry.name, pattern))
            and (entry.name != SUCCESS if names.is_hidden(pattern) else self._shows(folder, entry))
        ]
        inner = self._enter(folder, [entry for entry in matches if entry.is_folder])
        return [folder.file(entry) for entry in matches if not entry.is_folder], inner

    def _choose(self, folder: Folder, entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
        """Return the files to read and the folders to enter: the partitions, else the files, else the folders."""
        files = [entry for entry in entries if not entry.is_folder]
        folders = [entry for entry in entries if entry.is_folder]
        if partitions := [entry for entry in folders if names.partition_column(entry.name)]:
            # Spark reads nothing that lies beside partitions either.
            files, folders = [], partitions
        elif files and not folder.partition:
            folders = []
        elif not folder.partition:
            self.subfolders += [folder.location / own.name for own in folders if not own.name[-1].isdecimal()]
        if len(files) + len(folders) < len(entries):
            self.ignored += [folder.location / entry.name for entry in set(entries) - {*files, *folders}]
        return files, folders

    def _shows(self, folder: Folder, entry: Entry) -> bool:
        if not names.is_hidden(entry.name):
            return True
        if names.is_unfinished(entry.name):
            self.ignored.append(folder.location / entry.name)
        return False

    def _enter(self, folder: Folder, entries: list[Entry]) -> list[Folder]:
        by_column: dict[str | None, list[str]] = {}
        for entry in entries:
            by_column.setdefault(names.partition_column(entry.name), []).append(entry.name)
        found = [replace(folder, location=folder.location / name) for name in by_column.pop(None, [])]
        for column, siblings in by_column.items():
            assert column is not None
            values = list(map(names.partition_value, siblings))
            conditions = narrow(folder.where, column, values, folder.location)
            for name, value, left in zip(siblings, values, conditions, strict=True):
                if left is False:
                    self.ruled_out += 1
                else:
                    partition = {**folder.partition, column: value}
                    found.append(
                        Folder(folder.location / name, partition, None if left is True else left, True)
                    )
        return found

    def _list(self, folders: list[Folder]) -> Iterator[tuple[Folder, list[Entry]]]:
        locations = [folder.location for folder in folders]
        if len(folders) < 2 or isinstance(locations[0], Path):
            listings = list(map(list_folder, locations))
        else:
            with ThreadPoolExecutor(_CONCURRENT_LISTINGS, "evenkeel-list") as pool:
                listings = list(pool.map(list_folder, locations))
        for folder, entries in zip(folders, listings, strict=True):
            if hidden := {entry.name for entry in entries if entry.is_folder and entry.name[0] in "._"}:
                self.logs[folder.location] = hidden
            is_marked = any(entry.name == SUCCESS for entry in entries)
            yield replace(folder, is_table=True) if is_marked else folder, entries


def is_glob(text: str) -> bool:
    return glob.escape(text) != text


def _unvisited(folders: list[Folder], visited: set[Location]) -> list[Folder]:
    """Drop the folders that links lead to again, so that `latest` is not read twice and a cycle ends."""
    found = []
    for folder in sorted(folders, key=lambda own: (_is_link(own.location), own.location.parts)):
        if (real := folder.location.resolve()) not in visited:
            visited.add(real)
            found.append(folder)
    return found


def _is_link(location: Location) -> bool:
    return isinstance(location, Path) and location.is_symlink()


def _too_deep(folder: Folder) -> InputError:
    return InputError(f"{folder.location} lies more than {MAX_DEPTH} folders deep, which is the limit.")
