"""The `features` folder of a run: how cells are read, vocabularies, transforms and histories."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.parts import CachedFile, content_hash
from evenkeel.jobs.data.cache.store import digest, map_columns
from evenkeel.jobs.data.cache.tables import HistoryColumns, Tables
from evenkeel.jobs.data.features import FIRST_ID_ROW, PADDING_ROW, UNKNOWN_ROW, Feature, Layout
from evenkeel.jobs.data.preprocessing.histories import Log
from evenkeel.jobs.data.preprocessing.labels import LabelRule
from evenkeel.jobs.data.preprocessing.remaps import LookUp, hashed_into, positions_in
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.storage import atomic_write, read_record, write_record

FEATURES_FORMAT = 2
FEATURES_FILE = "features.json"
UNKNOWN_TOKEN = "\N{REPLACEMENT CHARACTER}"

_STORED_KEYS = ("features", "columns", "vocabularies", "label", "label_column", "histories")


class FittedFeatures:
    """What `fit` found, read from its index or from a run's copy of that."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder = folder
        self.layout = Layout([Feature(**feature) for feature in record["features"]])
        self.columns = {name: _column(column) for name, column in record["columns"].items()}
        """How each feature's cells are read."""
        label, label_column = record["label"], record["label_column"]
        self.rule = LabelRule(
            label_column and _column(label_column),
            label["at_least"],
            label["negative"],
            tuple(label["names"]),
        )
        self.classes = self.rule.classes
        self.histories = {
            name: HistoryColumns(_column(own["of"]), _column(own["by"]), _column(own["time"]), own["rows"])
            for name, own in record["histories"].items()
        }
        self.logs = {name: Log(folder, own["files"]) for name, own in record["histories"].items()}
        self._record = record
        self._look_ups: dict[str, LookUp] = {}

    @property
    def files(self) -> list[Path]:
        vocabularies = [self.folder / name for name in self._record["vocabularies"].values()]
        return vocabularies + [path for log in self.logs.values() for path in log.files]

    def vocabulary(self, table: str) -> pa.Array:
        """The id at position n has row `FIRST_ID_ROW` + n. Hashed ids and buckets have no vocabulary."""
        return map_columns(self.folder / self._record["vocabularies"][table])["id"]

    def look_up(self, table: str) -> LookUp:
        if table not in self._look_ups:
            owner = self.layout.features[table]
            self._look_ups[table] = (
                hashed_into((owner.vocabulary_size or 0) - FIRST_ID_ROW, FIRST_ID_ROW, UNKNOWN_ROW)
                if owner.is_hashed
                else positions_in(self.vocabulary(table), FIRST_ID_ROW, UNKNOWN_ROW)
            )
        return self._look_ups[table]

    def encode(self, feature: str, text: str) -> Array:
        """The table's row for each token of a text, however long it is."""
        tokens, _ = self.columns[feature].tokenizer.cut(pa.array([text], pa.string()))
        return np.asarray(self.look_up(self._table_of(feature)).rows(tokens), np.int32)

    def decode(self, feature: str, rows: Iterable[int]) -> str:
        """The text of these rows, without the padding."""
        known = self.vocabulary(self._table_of(feature))
        tokens = [
            UNKNOWN_TOKEN if row == UNKNOWN_ROW else known[int(row) - FIRST_ID_ROW].as_py()
            for row in rows
            if row != PADDING_ROW
        ]
        return self.columns[feature].tokenizer.join(tokens)

    def store(self, folder: Path, tables: Tables) -> None:
        """With the side tables as they were prepared, so that the run needs no other file."""
        folder.mkdir(exist_ok=True)
        for path in self.files:
            _copy(path, folder / path.name)
        joins: list[list[dict[str, Any]]] = [[] for _ in tables.sides]
        for number, side in enumerate(tables.sides):
            for file in side.files:
                to = folder / f"join-{number}-{len(joins[number])}"
                to.mkdir(exist_ok=True)
                for part in file.parts():
                    _copy(part.path, to / part.path.name)
                index = {key: file.index[key] for key in ("rows", "flaws", "malformed")}
                joins[number].append({"path": str(file.path), "folder": to.name, "index": index})
        record = {key: self._record[key] for key in _STORED_KEYS}
        joined = [list(side.columns) for side in tables.sides]
        write_record(folder / FEATURES_FILE, FEATURES_FORMAT, record | {"joins": joins, "joined": joined})

    def _table_of(self, feature: str) -> str:
        return self.layout.features[feature].table or feature


class StoredFeatures(FittedFeatures):
    """Raises `InputError` if the folder is not whole."""

    def __init__(self, folder: Path) -> None:
        record = read_record(folder / FEATURES_FILE, FEATURES_FORMAT)
        try:
            # Format 1 had two classes, and neither histories nor copies of side tables.
            record = {"histories": {}, "joins": [], "joined": []} | record
            super().__init__(folder, record | {"label": {"names": []} | record["label"]})
            for path in self.files:
                if path.suffix == ".arrow":
                    map_columns(path)
            if any(len(log.entries) != log.offsets[-1] for log in self.logs.values()):
                raise ValueError("a history is cut off")
        except (KeyError, TypeError, ValueError, OSError) as error:
            raise InputError(f"{folder} is damaged: {error}") from None

    @property
    def fingerprint(self) -> str:
        """Of all that a later run inherits."""
        return digest([[self._record[key] for key in _STORED_KEYS], list(map(content_hash, self.files))])

    def side_copy(self, number: int, options: Files) -> tuple[list[CachedFile], list[Column]] | None:
        """The files of a join as the run read them, and the columns that they supplied."""
        if number >= len(self._record["joins"]):
            return None
        files = [
            CachedFile(Path(file["path"]), options, self.folder / file["folder"], file["index"])
            for file in self._record["joins"][number]
        ]
        return files, [self.columns[name] for name in self._record["joined"][number]]


def _column(stored: dict[str, Any]) -> Column:
    as_typed: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
    return Column(**as_typed)


def _copy(path: Path, to: Path) -> None:
    """Copy atomically, since the file that is replaced may be memory-mapped."""
    with atomic_write(to, durable=True) as partial:
        shutil.copyfile(path, partial)
