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
    """The result of `fit`, loaded from its cache entry or from a run's copy."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder = folder
        self.layout = Layout([Feature(**feature) for feature in record["features"]])
        self.columns = {name: _load_column(column) for name, column in record["columns"].items()}
        """How each feature's cells are parsed."""
        label, label_column = record["label"], record["label_column"]
        self.label_encoder = LabelEncoder(
            label_column and _load_column(label_column),
            label["at_least"],
            label["negative"],
            tuple(unicodedata.normalize("NFC", name) for name in label["names"]),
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
        self._lookups: dict[str, Lookup] = {}

    @property
    def files(self) -> list[Path]:
        vocabularies = [self.folder / name for name in self.record["vocabularies"].values()]
        return vocabularies + [path for index in self.history_indexes.values() for path in index.files]

    def vocabulary(self, table: str) -> pa.Array:
        """Return a table's ids. The id at position n has row `FIRST_ID_ROW` + n. Hashed ids and buckets have none."""
        return map_columns(self.folder / self.record["vocabularies"][table])["id"]

    def lookup_for(self, table: str) -> Lookup:
        if table not in self._lookups:
            owner = self.layout.features[table]
            self._lookups[table] = (
                hash_lookup((owner.vocabulary_size or 0) - FIRST_ID_ROW, FIRST_ID_ROW, UNKNOWN_ROW)
                if owner.is_hashed
                else vocabulary_lookup(self.vocabulary(table), FIRST_ID_ROW, UNKNOWN_ROW)
            )
        return self._lookups[table]

    def encode(self, feature: str, text: str) -> Array:
        """Return the embedding row of each token of a text, without truncating it."""
        tokens, _ = self.columns[feature].tokenizer.tokenize(pa.array([text], pa.string()))
        return np.asarray(self.lookup_for(self._table_of(feature)).rows(tokens), np.int32)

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
