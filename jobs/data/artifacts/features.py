"""Writes and reads a run's `features` folder: how cells are parsed, vocabularies, transforms and histories."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import CachedFile, hash_file
from evenkeel.jobs.data.cache.store import digest, map_columns
from evenkeel.jobs.data.cache.tables import Tables
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.data.storage.locations import to_location
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError, as_storage_error
from evenkeel.monitor.common.retries import exists, repeat
from evenkeel.monitor.common.storage import atomic_write, read_record, write_record

FEATURES_FORMAT = 5
FEATURES_FILE = "features.json"

_STORED_KEYS = (
    "features",
    "columns",
    "vocabularies",
    "label",
    "label_column",
    "histories",
    "spelling",
    "tasks",
    "task_labels",
)


class StoredFeatures(FittedFeatures):
    """The fitted features in a run folder. The constructor raises `InputError` if the folder is damaged."""

    def __init__(self, folder: Path) -> None:
        record = read_record(folder / FEATURES_FILE, FEATURES_FORMAT)
        try:
            # Format 1 had two classes, and neither histories nor copies of side tables.
            record = {"histories": {}, "joins": [], "joined": [], "spelling": {}} | record
            # Tasks came with format 5.
            record = {"tasks": [], "task_labels": {}} | record
            super().__init__(folder, record | {"label": {"names": []} | record["label"]})
            for path in self.files:
                if path.suffix == ".arrow":
                    repeat(path, partial(map_columns, path))
            if any(
                len(own.entries) != own.size or len(own.ages) != own.size
                for own in self.history_indexes.values()
            ):
                raise ValueError("a history is cut off")
        except (KeyError, TypeError, ValueError, OSError) as error:
            raise as_storage_error(error, folder) or InputError(f"{folder} is damaged: {error}") from None

    @property
    def fingerprint(self) -> str:
        """A hash of everything that a warm start inherits."""
        return digest([[self.record[key] for key in _STORED_KEYS], list(map(hash_file, self.files))])

    def side_copy(self, number: int, options: Files) -> tuple[list[CachedFile], list[Column]] | None:
        """Return the run's copy of a side table's files, and the columns that they supplied."""
        if number >= len(self.record["joins"]):
            return None
        files = [
            CachedFile(
                DataFile(to_location(file["path"])), options, self.folder / file["folder"], file["index"]
            )
            for file in self.record["joins"][number]
        ]
        return files, [self.columns[name] for name in self.record["joined"][number]]


def changed_vocabularies(folder: Path, fitted: FittedFeatures) -> list[str]:
    """Describe each stored vocabulary that the same files no longer give, so that embedding rows would move."""
    if not exists(folder / FEATURES_FILE):
        return []
    stored = StoredFeatures(folder)
    return [
        f"the ids of {table} were read differently when the run began; train.init_from can carry its weights over"
        for table in stored.record["vocabularies"]
        if table in fitted.record["vocabularies"] and stored.vocabulary(table) != fitted.vocabulary(table)
    ]


def store_features(features: FittedFeatures, folder: Path, tables: Tables) -> None:
    """Write the fitted features with a copy of each prepared side table, so that the run needs no other file."""
    folder.mkdir(exist_ok=True)
    for path in features.files:
        repeat(path, partial(_copy_file, path, folder / path.name))
    joins: list[list[dict[str, Any]]] = [[] for _ in tables.side_tables]
    for number, side in enumerate(tables.side_tables):
        for file in side.files:
            target = folder / f"join-{number}-{len(joins[number])}"
            target.mkdir(exist_ok=True)
            for part in file.parts():
                repeat(part.path, partial(_copy_file, part.path, target / part.path.name))
            index = {key: file.index[key] for key in ("rows", "flaws", "malformed")}
            joins[number].append({"path": str(file.path), "folder": target.name, "index": index})
    record = {key: features.record[key] for key in _STORED_KEYS}
    joined = [list(side.columns) for side in tables.side_tables]
    write_record(
        folder / FEATURES_FILE, FEATURES_FORMAT, record | {"joins": joins, "joined": joined}, keeps_copy=True
    )


def _copy_file(path: Path, target: Path) -> None:
    """Copy atomically, since the file that is replaced may be memory-mapped."""
    with atomic_write(target, durable=True) as copy:
        shutil.copyfile(path, copy)
