"""Finds a run's items, users and seen items in its files, and carries on those of its parent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.cache.tables import Tables
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.data.preprocessing.vocabulary import age_by_one_run
from evenkeel.jobs.data.retrieval.entities import Entities, find_last_rows
from evenkeel.jobs.data.retrieval.seen import Pairs, SeenItems, write_seen
from evenkeel.jobs.data.retrieval.stored import NAME, StoredCatalogue, write_catalogue_record, write_entities
from evenkeel.jobs.data.retrieval.tower_rows import FileRows, InheritedRows
from evenkeel.jobs.data.retrieval.towers import tower_features
from evenkeel.jobs.data.retrieval.verbatim import VerbatimReader
from evenkeel.jobs.data.row_ids import (
    NO_ID,
    DistinctIds,
    cache_arrays,
    find_positions,
    read_ids,
    usable_keys,
)
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.arrays import Array

_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class InteractionLog:
    spec: DssmSpec
    features: FittedFeatures
    tables: Tables
    cache: Cache
    train: RowSet
    """All rows of the training files, held-out ones included."""
    sets: list[RowSet]
    parent: StoredCatalogue | None
    data: Dataset | None = None
    """The dataset, which knows the held-out rows and caches each pass. It is None if the run has lost files."""

    @classmethod
    def of(cls, spec: DssmSpec, data: Dataset) -> "InteractionLog":
        sets = [data.validation[name].rows for name in data.tables.sets]
        parent = StoredCatalogue.find(data.parent_features)
        return cls(spec, data.features, data.tables, data.cache, data.train, sets, parent, data)

    @cached_property
    def verbatim(self) -> VerbatimReader:
        return VerbatimReader(self.cache)

    def rows_of(self, tower: str, rows: RowSet) -> FileRows:
        return FileRows(rows, self.features, tower_features(self.spec, tower), self.verbatim)

    def entities(self, tower: str, quarantined: Array) -> Entities:
        """Return the users or the items, each with the features of its last row that is not quarantined.

        The training files come first, and then what earlier runs have trained on. So a validation row neither changes
        the features of an item that was learned nor renews it. It does replace an earlier run's validation row.
        """
        key = tower_features(self.spec, tower).key
        found = self._from_training_files(tower, quarantined)
        inherited = self._inherit(tower) if self._inherits(tower) else None
        if inherited:
            found = found.extended_by(inherited.select(inherited.is_trained))
        for rows in self.sets if tower == "item" else ():
            last = find_last_rows(rows, self.features.layout, key)
            found = found.extended_by(Entities.of_rows(self.rows_of(tower, rows), last))
        return found.extended_by(inherited.select(~inherited.is_trained)) if inherited else found

    def seen(self, *, with_held_out: bool) -> SeenItems:
        """Return the seen items from the cache, where the first process that asks puts them."""
        assert self.data
        with_held_out |= not self.data.order.split.held
        parent = self.parent and self.parent.digest
        key = ["seen", self._keys, with_held_out, parent, self.spec.max_age_runs]
        return SeenItems(self.data.derived(key, partial(self._write_seen, with_held_out=with_held_out)))

    def write(self, folder: Path, quarantined: Array) -> dict[str, Any]:
        """Write the files of a `StoredCatalogue` into an empty folder."""
        towers = ["user", "item"] if self.spec.user_id_feature else ["item"]
        for tower in towers:
            self._write_entities(folder, tower, self.entities(tower, quarantined))
        self._write_seen(folder, with_held_out=True)
        write_catalogue_record(folder, self._keys, towers)
        return {}

    @property
    def _keys(self) -> dict[str, list[str]]:
        return {tower: tower_features(self.spec, tower).key for tower in ("user", "item")}

    def _from_training_files(self, tower: str, quarantined: Array) -> Entities:
        key, layout = self._keys[tower], self.features.layout
        found = self._cached(["last rows", *key], partial(self._scan, key))
        keys = found["keys"].copy()
        if (is_bad := find_positions(quarantined, keys) >= 0).any():
            earlier = find_last_rows(self.train, layout, key, among=found["ids"][is_bad], without=quarantined)
            keys[is_bad] = np.append(earlier.keys, -1)[find_positions(earlier.ids, found["ids"][is_bad])]
        order = np.argsort(keys)[np.count_nonzero(keys < 0) :]
        return Entities(
            found["ids"][order],
            np.zeros(len(order), np.uint16),
            found["trained"][order] > 0,
            found["positives"][order],
            [(self.rows_of(tower, self.train), keys[order])],
        )

    def _scan(self, key: list[str]) -> dict[str, Array]:
        """Return each id with its last row, its number of rows that are not held out, and that of its positive ones."""
        layout = self.features.layout

        def count(*, only_positive: bool) -> Array:
            blocks = self._training_keys(key, with_held_out=False)
            if only_positive:
                blocks = (keys[self.train.read_labels(keys) > 0] for keys in blocks)
            own = DistinctIds.collect((read_ids(self.train, layout, key, keys), keys) for keys in blocks)
            return np.asarray(np.append(own.counts, 0)[find_positions(own.ids, last.ids)])

        last = find_last_rows(self.train, layout, key)
        trained = count(only_positive=False) if self.data and self.data.order.split.held else last.counts
        return {
            "ids": last.ids,
            "keys": last.keys,
            "trained": trained,
            "positives": count(only_positive=True),
        }

    def _cached(self, key: list[str], compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        return cache_arrays(self.data, key, compute) if self.data else compute()

    def _training_keys(self, features: list[str], *, with_held_out: bool) -> Iterator[Array]:
        for keys in usable_keys(self.train, self.features.layout, features):
            if self.data and len(keys) and not with_held_out:
                first = int(keys.min())
                keys = keys[
                    ~self.data.order.split.is_held_in(slice(first, int(keys.max()) + 1))[keys - first]
                ]
            yield keys

    def _inherits(self, tower: str) -> bool:
        """Return whether the parent has stored this tower, with ids that were made from the same features."""
        parent = self.parent
        return bool(parent and tower in parent.towers and parent.keys[tower] == self._keys[tower])

    def _inherit(self, tower: str) -> Entities:
        assert self.parent
        stored = self.parent.towers[tower]
        rows = InheritedRows(
            stored, self.features, tower_features(self.spec, tower), self.tables, self.verbatim
        )
        ages, is_young = age_by_one_run(stored.column("age"), self.spec.max_age_runs)
        entities = replace(
            Entities.of_stored(rows, stored), ages=ages, positives=np.zeros(len(stored), np.int64)
        )
        return entities.select(is_young & ~np.isin(entities.ids, self._evicted[tower]))

    @cached_property
    def _evicted(self) -> dict[str, Array]:
        """For each tower, the parent's ids whose embedding rows this run's vocabulary has evicted, sorted."""
        evicted = {tower: np.empty(0, np.uint64) for tower in self._keys}
        for tower in filter(self._inherits, self._keys):
            assert self.parent
            stored, feature = self.parent.towers[tower], self.features.layout.features[self._keys[tower][0]]
            if feature.kind == "id":
                is_evicted = np.isin(
                    stored.column("table_row"), self.features.fresh_rows(feature.table or "")
                )
                evicted[tower] = np.sort(stored.column("id")[is_evicted])
        return evicted

    def _write_entities(self, folder: Path, tower: str, entities: Entities) -> None:
        feature, layout = self.features.layout.features[self._keys[tower][0]], self.features.layout
        table_rows = np.full(len(entities), UNKNOWN_ROW, np.int32)

        def read_blocks() -> Iterator[dict[str, pa.Array]]:
            for span, rows, keys in entities.blocks(_ROWS_AT_ONCE):
                if feature.kind == "id":
                    table_rows[span] = rows.read(keys).cells(layout, feature.name)[:, 0]
                yield rows.raw(keys) | {NAME: rows.names(keys)}

        example = self.rows_of(tower, self.train).raw(np.empty(0, np.int64))
        schema = pa.schema({NAME: pa.string()} | {name: cells.type for name, cells in example.items()})
        index = {"id": entities.ids, "age": entities.ages, "is_trained": entities.is_trained}
        index |= {"positives": entities.positives, "table_row": table_rows}
        write_entities(folder, tower, schema, read_blocks(), index)

    def _write_seen(self, folder: Path, *, with_held_out: bool) -> dict[str, Any]:
        layout, (user_key, item_key) = self.features.layout, self._keys.values()
        inherited = self.parent.seen if self.parent and self.parent.keys == self._keys else None

        def read_pairs() -> Iterator[Pairs]:
            for keys in self._training_keys([*user_key, *item_key], with_held_out=with_held_out):
                users, items = (read_ids(self.train, layout, key, keys) for key in (user_key, item_key))
                is_pair = (users != NO_ID) & (items != NO_ID)
                yield Pairs(users[is_pair], items[is_pair], np.zeros(np.count_nonzero(is_pair), np.uint16))
            for users, items, ages in inherited.blocks() if inherited else ():
                ages, is_kept = age_by_one_run(ages, self.spec.max_age_runs)
                is_kept &= find_positions(self._evicted["user"], users) < 0
                is_kept &= find_positions(self._evicted["item"], items) < 0
                yield Pairs(users[is_kept], items[is_kept], ages[is_kept])

        write_seen(folder, read_pairs(), self.train.size + len(inherited or ()))
        return {}
