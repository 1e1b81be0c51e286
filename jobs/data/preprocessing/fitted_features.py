"""The result of fitting: how cells are read, vocabularies, transforms and histories."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.store import map_columns
from evenkeel.jobs.data.cache.tables import HistoryColumns
from evenkeel.jobs.data.features import FIRST_ID_ROW, PADDING_ROW, UNKNOWN_ROW, Feature, Layout
from evenkeel.jobs.data.preprocessing.histories import HistoryIndex
from evenkeel.jobs.data.preprocessing.labels import LabelEncoder
from evenkeel.jobs.data.preprocessing.remaps import Lookup, hash_lookup, vocabulary_lookup
from evenkeel.monitor.common.arrays import Array

UNKNOWN_TOKEN = "\N{REPLACEMENT CHARACTER}"


class FittedFeatures:
    """What `fit` found, read from its index or from a run's copy of that."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder = folder
        self.layout = Layout([Feature(**feature) for feature in record["features"]])
        self.columns = {name: _column(column) for name, column in record["columns"].items()}
        """How each feature's cells are read."""
        label, label_column = record["label"], record["label_column"]
        self.label_encoder = LabelEncoder(
            label_column and _column(label_column),
            label["at_least"],
            label["negative"],
            tuple(unicodedata.normalize("NFC", name) for name in label["names"]),
        )
        self.classes = self.label_encoder.classes
        self.histories = {
            name: HistoryColumns(_column(own["of"]), _column(own["by"]), _column(own["time"]), own["rows"])
            for name, own in record["histories"].items()
        }
        self.history_indexes = {
            name: HistoryIndex(folder, own["files"]) for name, own in record["histories"].items()
        }
        self.record = record
        self._look_ups: dict[str, Lookup] = {}

    @property
    def files(self) -> list[Path]:
        vocabularies = [self.folder / name for name in self.record["vocabularies"].values()]
        return vocabularies + [path for log in self.history_indexes.values() for path in log.files]

    def vocabulary(self, table: str) -> pa.Array:
        """The id at position n has row `FIRST_ID_ROW` + n. Hashed ids and buckets have no vocabulary."""
        return map_columns(self.folder / self.record["vocabularies"][table])["id"]

    def lookup_for(self, table: str) -> Lookup:
        if table not in self._look_ups:
            owner = self.layout.features[table]
            self._look_ups[table] = (
                hash_lookup((owner.vocabulary_size or 0) - FIRST_ID_ROW, FIRST_ID_ROW, UNKNOWN_ROW)
                if owner.is_hashed
                else vocabulary_lookup(self.vocabulary(table), FIRST_ID_ROW, UNKNOWN_ROW)
            )
        return self._look_ups[table]

    def encode(self, feature: str, text: str) -> Array:
        """The table's row for each token of a text, however long it is."""
        tokens, _ = self.columns[feature].tokenizer.tokenize(pa.array([text], pa.string()))
        return np.asarray(self.lookup_for(self._table_of(feature)).rows(tokens), np.int32)

    def decode(self, feature: str, rows: Iterable[int]) -> str:
        """The text of these rows, without the padding."""
        known = self.vocabulary(self._table_of(feature))
        tokens = [
            UNKNOWN_TOKEN if row == UNKNOWN_ROW else known[int(row) - FIRST_ID_ROW].as_py()
            for row in rows
            if row != PADDING_ROW
        ]
        return self.columns[feature].tokenizer.join(tokens)

    def _table_of(self, feature: str) -> str:
        return self.layout.features[feature].table or feature


def _column(stored: dict[str, Any]) -> Column:
    as_typed: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
    return Column(**as_typed)
