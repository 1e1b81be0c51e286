"""The result of fitting: how cells are read, vocabularies, transforms and histories."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.label_columns import LabelColumns
from evenkeel.jobs.data.cache.profiling import LabelRule
from evenkeel.jobs.data.cache.tables import HistoryColumns
from evenkeel.jobs.data.features import FIRST_ID_ROW, PADDING_ROW, UNKNOWN_ROW, Feature, Layout, Task
from evenkeel.jobs.data.preprocessing.histories import HistoryIndex
from evenkeel.jobs.data.preprocessing.labels import LabelEncoder
from evenkeel.jobs.data.preprocessing.remaps import Lookup, hash_lookup, vocabulary_lookup
from evenkeel.jobs.data.preprocessing.spelling import Spelling
from evenkeel.jobs.data.preprocessing.task_labels import TaskLabel, TaskLabels
from evenkeel.jobs.data.preprocessing.vocabulary import Vocabulary
from evenkeel.monitor.common.arrays import Array

UNKNOWN_TOKEN = "\N{REPLACEMENT CHARACTER}"


class FittedFeatures:
    """The result of `fit`, loaded from its cache entry or from a run's copy."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder = folder
        self.layout = Layout(
            [Feature(**feature) for feature in record["features"]], [Task(**task) for task in record["tasks"]]
        )
        self.task_labels = TaskLabels(
            {
                name: TaskLabel(**own | {"column": _load_column(own["column"])})
                for name, own in record["task_labels"].items()
            }
        )
        self.columns = {name: _load_column(column) for name, column in record["columns"].items()}
        """How each feature's cells are parsed."""
        self.spelling = Spelling.from_record(record["spelling"])
        label, label_column = record["label"], record["label_column"]
        self.label_encoder = LabelEncoder(
            label_column and _load_column(label_column),
            label["at_least"],
            label["negative"],
            tuple(unicodedata.normalize("NFC", name) for name in label["names"]),
            task=label.get("task"),
        )
        self.classes = self.label_encoder.classes
        self.histories = {
            name: HistoryColumns(
                _load_column(history["of"]),
                _load_column(history["by"]),
                _load_column(history["time"]),
                history["rows"],
            )
            for name, history in record["histories"].items()
        }
        self.history_indexes = {
            name: HistoryIndex(folder, history["files"]) for name, history in record["histories"].items()
        }
        self.record = record
        self._vocabularies: dict[str, Vocabulary] = {}

    @property
    def files(self) -> list[Path]:
        vocabularies = [self.folder / name for name in self.record["vocabularies"].values()]
        return vocabularies + [path for index in self.history_indexes.values() for path in index.files]

    @property
    def label_columns(self) -> LabelColumns:
        encoder = self.label_encoder
        return LabelColumns(
            LabelRule(encoder.column, encoder.at_least) if encoder.column else None,
            {name: LabelRule(own.column, own.at_least) for name, own in self.task_labels.tasks.items()},
        )

    def vocabulary(self, table: str) -> pa.Array:
        """Return a table's ids, memory-mapped. Hashed ids and buckets have none.

        The id at position n has row `FIRST_ID_ROW` + n. It is null if eviction has left that row free.
        """
        return self.open_vocabulary(table).ids

    def open_vocabulary(self, table: str) -> Vocabulary:
        if table not in self._vocabularies:
            has_tokens = any(f.tokens for f in self.layout.features.values() if f.table == table)
            path = self.folder / self.record["vocabularies"][table]
            self._vocabularies[table] = Vocabulary.load(path, has_tokens=has_tokens)
        return self._vocabularies[table]

    def id_of(self, table: str, row: int) -> str | None:
        """Return the id of an embedding row. Padding, the unknown id, free rows and buckets have none."""
        if row < FIRST_ID_ROW or table not in self.record["vocabularies"]:
            return None
        name: str | None = self.vocabulary(table)[int(row) - FIRST_ID_ROW].as_py()
        return name

    def fresh_rows(self, table: str) -> Array:
        """Return, sorted, the rows of the parent's table that a warm start must not inherit: their ids are evicted."""
        if table not in self.record["vocabularies"] or not len(self.vocabulary(table)):
            return np.empty(0, np.int64)
        positions = pc.indices_nonzero(self.open_vocabulary(table).is_replaced).to_numpy()
        return np.asarray(positions.view(np.int64) + FIRST_ID_ROW)

    def lookup_for(self, table: str) -> Lookup:
        owner = self.layout.features[table]
        if owner.is_hashed:
            return hash_lookup((owner.vocabulary_size or 0) - FIRST_ID_ROW, FIRST_ID_ROW, UNKNOWN_ROW)
        return vocabulary_lookup(self.open_vocabulary(table).index, FIRST_ID_ROW, UNKNOWN_ROW)

    def encode(self, feature: str, text: str) -> Array:
        """Return the embedding row of each token of a text, without truncating it."""
        tokens, _ = self.columns[feature].tokenizer.tokenize(pa.array([text], pa.string()))
        return np.asarray(self.lookup_for(self._table_of(feature))(tokens), np.int32)

    def decode(self, feature: str, rows: Iterable[int]) -> str:
        """Return the text of these embedding rows, without the padding."""
        known = self.vocabulary(self._table_of(feature))
        tokens = [
            UNKNOWN_TOKEN if row == UNKNOWN_ROW else known[int(row) - FIRST_ID_ROW].as_py()
            for row in rows
            if row != PADDING_ROW
        ]
        return self.columns[feature].tokenizer.join(tokens)

    def _table_of(self, feature: str) -> str:
        return self.layout.features[feature].table or feature


def _load_column(stored: dict[str, Any]) -> Column:
    as_typed: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
    return Column(**as_typed)
