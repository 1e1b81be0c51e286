"""Fits one feature after another, and writes the vocabularies, histories and vectors that they need."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.cache.cells import convert_column
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.store import write_columns
from evenkeel.jobs.data.cache.tables import Tables
from evenkeel.jobs.data.features import FIRST_ID_ROW, UNKNOWN_ROW, Feature
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.data.preprocessing import statistics
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.data.preprocessing.histories import HistoryIndex, InheritedHistory, write_history_index
from evenkeel.jobs.data.preprocessing.id_counts import IdCounter
from evenkeel.jobs.data.preprocessing.id_weights import check_id_weights, has_id_weights
from evenkeel.jobs.data.preprocessing.pretrained import read_vectors
from evenkeel.jobs.data.preprocessing.remaps import Lookup, Remaps, hash_lookup, vocabulary_lookup
from evenkeel.jobs.data.preprocessing.statistics import RowCounts
from evenkeel.jobs.data.preprocessing.vocabulary import Vocabulary, fit_vocabulary
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.features import FeatureSpec, find_id_feature
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.text_decoding import LEGACY_ENCODING


class FeatureSource(NamedTuple):
    """The column that a feature is fitted to, and how often each of its rows counts."""

    column: Column
    row_counts: RowCounts


class FeatureFitter:
    def __init__(
        self,
        folder: Path,
        tables: Tables,
        specs: dict[str, FeatureSpec],
        sources: dict[str, FeatureSource],
        parent: FittedFeatures | None,
        max_age_runs: int | None = None,
    ) -> None:
        self._max_age_runs = max_age_runs
        self.vocabularies: dict[str, str] = {}
        self.pretrained: dict[str, str] = {}
        self.histories: dict[str, dict[str, Any]] = {}
        self.missing: dict[str, int] = {}
        self.first_missing: dict[str, str] = {}
        self.remarks: list[str] = []
        self._folder, self._remaps, self._tables = folder, Remaps(folder), tables
        self._specs, self._sources, self._parent = specs, sources, parent
        self._sizes: dict[str, int] = {}
        self._lookups: dict[str, Lookup] = {}
        # On NFS an unnamed file has a name while it is open, and would be taken for part of the cache's entry.
        self._scratch = folder.parent

    def feature(self, name: str, width: int) -> Feature:
        feature = self._fit(name, width)
        return replace(feature, serving_value=self._encode_serving_value(feature))

    def _parent_with(self, name: str) -> FittedFeatures | None:
        """Return the parent, unless the feature is new."""
        return self._parent if self._parent and name in self._parent.layout.features else None

    def _encode_serving_value(self, feature: Feature) -> float | None:
        spec, column = self._specs[feature.name], self._sources[feature.name].column
        if spec.serving_value is None:
            return None
        if spec.kind == "number":
            encode = feature.bucketize if spec.buckets else feature.normalize
            return float(encode(np.array([float(spec.serving_value)], np.float32))[0])
        ids = convert_column({column.name: pa.array([spec.serving_value])}, column, NumberFormat())[0]
        row = int(self._lookups[str(feature.table)](ids.dictionary)[0])
        if row == UNKNOWN_ROW:
            raise InputError(
                f"The `serving_value` of {feature.name} is {spec.serving_value}, which the model would not learn: "
                "it is not among the ids of the training rows. Choose one that is."
            )
        return row

    def _fit(self, name: str, width: int) -> Feature:
        spec, (column, row_counts), parent = self._specs[name], self._sources[name], self._parent_with(name)
        inherited = parent.layout.features[name] if parent else None
        self.missing[name], self.first_missing[name] = (
            (0, "") if spec.history else statistics.count_missing_cells(column, width, row_counts)
        )
        if spec.buckets:
            return inherited or statistics.fit_buckets(name, spec, column, row_counts)
        if spec.table is None and inherited:
            return statistics.refit_constants(inherited, spec, column, row_counts)
        if spec.table is None:
            return statistics.fit_numbers(name, spec, column, width, row_counts)
        if spec.table not in self._sizes:
            self._sizes[spec.table] = self._write_table(spec.table)
        if spec.history:
            width = self._write_history(name)
        elif column.kind == "ids":
            width = self._list_width(name)
        feature = Feature(
            name=name,
            kind="id" if spec.kind == "id" else "ids",
            tokens=column.tokens or None,
            width=max(width, inherited.width if inherited else 1),
            table=spec.table,
            vocabulary_size=FIRST_ID_ROW + self._sizes[spec.table],
            is_hashed=self._specs[spec.table].hash_buckets is not None,
            dim=spec.dim,
            pooling="none" if spec.encoder == "lstm" else spec.pooling,
            is_weighted=inherited.is_weighted if inherited else has_id_weights(name, self._tables.all),
        )
        check_id_weights(feature, self._tables.all)
        return feature

    def _list_width(self, name: str) -> int:
        longest = statistics.longest_list(*self._sources[name])
        if longest > (width := min(longest, self._specs[name].max_length)):
            self.remarks.append(
                f"{name} has texts of up to {longest:,} tokens; each keeps its first {width:,}."
                if self._specs[name].kind == "text"
                else f"{name} has lists of up to {longest:,} ids; each keeps its last {width:,}."
            )
        return width

    def _write_history(self, name: str) -> int:
        """Write the feature's history index, and return the width of its lists."""
        stem, max_length = f"history-{len(self.histories)}", self._specs[name].max_length
        self.histories[name] = asdict(self._tables.train.histories[name]) | {"files": stem}
        index, row_counts = HistoryIndex(self._folder, stem), self._sources[name].row_counts
        inherited, table = None, self._specs[name].table
        if parent := self._parent_with(name):
            items = self._load_vocabulary(table) if table in self.vocabularies else None
            inherited = InheritedHistory(parent.history_indexes[name], items, self._max_age_runs)
        users = self._fit_history_users(name)
        write_history_index(index, name, self._tables, users, row_counts, self._remaps, inherited, max_length)
        if not index.longest:
            self.remarks.append(f"No training row counts for {name}, so every history is empty.")
        return min(index.longest, max_length)

    def _fit_history_users(self, name: str) -> Vocabulary:
        """If the history is `by` a feature, any row of a user counts as seen, and that feature's eviction applies."""
        history, column = self._specs[name].history, self._tables.train.histories[name].by
        assert history
        counter, evict_after_runs = IdCounter(self._scratch), None
        counter.add_column(column, 1, self._sources[name].row_counts)
        if by := find_id_feature(history.by, self._specs):
            counter.add_column(column, 1, self._sources[by].row_counts)
            evict_after_runs = self._specs[self._specs[by].table or by].evict_after_runs
        inherited = parent.history_indexes[name].users if (parent := self._parent_with(name)) else None
        users, _ = fit_vocabulary(
            counter.finish(), inherited, self._scratch, evict_after_runs=evict_after_runs
        )
        return users

    def _write_table(self, owner: str) -> int:
        """Map the ids of all features that share an embedding table to its rows. Return the number of rows for ids."""
        spec, sharing = self._specs[owner], [name for name, s in self._specs.items() if s.table == owner]
        if spec.hash_buckets:
            size, lookup = spec.hash_buckets, hash_lookup(spec.hash_buckets, FIRST_ID_ROW, UNKNOWN_ROW)
        else:
            vocabulary = self._write_vocabulary(owner, sharing)
            size, lookup = len(vocabulary.ids), vocabulary_lookup(vocabulary.index, FIRST_ID_ROW, UNKNOWN_ROW)
            if spec.pretrained:
                self._write_vectors(owner, spec.pretrained, vocabulary)
        self._lookups[owner] = lookup
        for name in sharing:
            for table in self._tables.all:
                if name in table.columns or name in table.histories:
                    self._remaps.write(table, name, self._sources[name].column, lookup)
        return size

    def _write_vocabulary(self, owner: str, sharing: list[str]) -> Vocabulary:
        spec, counter, parent = self._specs[owner], IdCounter(self._scratch), self._parent_with(owner)
        read = [self._sources[name].column for name in sharing if not self._specs[name].history]
        for name in sharing:
            column, row_counts = self._sources[name]
            # A history repeats its items' own column, which must not count twice.
            if not (self._specs[name].history and column in read):
                counter.add_column(column, self._specs[name].max_length, row_counts)
        vocabulary, change = fit_vocabulary(
            counter.finish(),
            parent.open_vocabulary(owner) if parent else None,
            self._scratch,
            min_count=spec.min_count,
            max_size=spec.max_vocabulary_size,
            evict_after_runs=spec.evict_after_runs,
        )
        self.vocabularies[owner] = f"vocabulary-{len(self.vocabularies)}.arrow"
        vocabulary.save(self._folder / self.vocabularies[owner])
        if not vocabulary.id_count:
            reason = (
                "is empty in all training rows" if spec.min_count == 1 else "has no id that reaches min_count"
            )
            self.remarks.append(f"{owner} {reason}, so every id is out of vocabulary.")
        elif parent and change.new:
            new = counted(change.new, "new id")
            self.remarks.append(f"{owner} has {new}, beside the {change.kept:,} that it inherits.")
        if change.evicted:
            self.remarks.append(
                f"{owner} evicts {counted(change.evicted, 'id')}, unseen for "
                f"{counted(spec.evict_after_runs or 0, 'run')}. Its table has "
                f"{counted(vocabulary.ids.null_count, 'free row')} left."
            )
        return self._load_vocabulary(owner)

    def _load_vocabulary(self, owner: str) -> Vocabulary:
        return Vocabulary.load(self._folder / self.vocabularies[owner])

    def _write_vectors(self, owner: str, path: str, vocabulary: Vocabulary) -> None:
        if (dim := self._specs[owner].dim) is None:
            raise InputError(f"{owner} has pretrained vectors, so set its `dim` to their width.")
        is_legacy = any(file.options.encoding == LEGACY_ENCODING for file in self._tables.train.files)
        options = Files(files=[path], encoding=LEGACY_ENCODING if is_legacy else None)
        covered, vectors = read_vectors(options, vocabulary, self._sources[owner].column, dim, self._scratch)
        if vocabulary.id_count and not len(covered):
            example = vocabulary.ids[pc.index(vocabulary.ids.is_valid(), True).as_py()]
            raise InputError(f"{path} has a vector for no id of {owner}, such as {example}.")
        self.pretrained[owner] = f"pretrained-{len(self.pretrained)}.arrow"
        lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), dim)
        write_columns(
            self._folder / self.pretrained[owner], {"row": pa.array(FIRST_ID_ROW + covered), "vector": lists}
        )
        self.remarks.append(
            f"{path} has vectors for {len(covered):,} of the {counted(vocabulary.id_count, 'id')} of {owner}."
        )
