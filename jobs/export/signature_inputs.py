"""Turns the stored features of users and items into the values that an export's signatures take."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.arrow import list_lengths, to_lists, to_mask
from evenkeel.jobs.data.cache.scratch import BLOCK_ITEMS
from evenkeel.jobs.data.features import FIRST_ID_ROW
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.data.retrieval.entities import Entities
from evenkeel.jobs.data.retrieval.raw_features import CELLS, FLOATS, OWNER, WEIGHTS, RawCells, raw_type


class SignatureInputs:
    def __init__(
        self,
        features: FittedFeatures,
        names: Mapping[str, str],
        weight_names: Mapping[str, str],
        items: Entities,
    ) -> None:
        """`names` and `weight_names` give each feature's inputs. The items supply the ids of hashed histories."""
        self._features, self._names, self._weight_names, self._items = features, names, weight_names, items
        self._ids_by_table: dict[str, pa.Array] = {}

    def convert(self, names: Sequence[str], raw: RawCells, size: int) -> pa.StructArray:
        """Return a field for each input of these features. Nothing is null: missing is "", NaN or an empty list."""
        fields = {}
        for name in names:
            fields[self._names[name]] = cells = self._read(name, raw, size)
            if name in self._weight_names:
                ones = to_lists(pa.array(np.ones(len(cells.flatten()), np.float32)), list_lengths(cells))
                fields[self._weight_names[name]] = raw.get(WEIGHTS + name, ones).fill_null(
                    pa.scalar([], FLOATS)
                )
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))

    def _read(self, name: str, raw: RawCells, size: int) -> pa.Array:
        column, width = self._features.columns[name], self._features.layout.features[name].width
        if CELLS + name not in raw and OWNER + name in raw:
            return self._read_history(name, raw[OWNER + name])
        missing = {
            "id": "",
            "ids": "" if column.tokens else [],
            "number": np.nan,
            "numbers": [np.nan] * width,
        }
        kind = raw_type(column)
        return raw.get(CELLS + name, pa.nulls(size, kind)).fill_null(pa.scalar(missing[column.kind], kind))

    def _read_history(self, name: str, owners: pa.Array) -> pa.Array:
        feature = self._features.layout.features[name]
        rows = self._features.history_indexes[name].latest(owners, feature.width)
        users, places = np.nonzero(rows >= FIRST_ID_ROW)
        ids = (
            self._ids_of_rows(feature.table or name)
            .take(rows[users, places] - FIRST_ID_ROW)
            .cast(pa.string())
        )
        return to_lists(ids.drop_null(), np.bincount(users[to_mask(ids.is_valid())], minlength=len(owners)))

    def _ids_of_rows(self, table: str) -> pa.Array:
        """Return an id for each row of a table. A hashed table stores no ids, so use any item's id in the bucket."""
        features, owner = self._features, self._features.layout.features[table]
        if not owner.is_hashed:
            return features.vocabulary(table)
        if table not in self._ids_by_table:
            sharing = [
                CELLS + name
                for name, own in features.layout.features.items()
                if (own.table, own.kind) == (table, "id")
            ]
            blocks = (rows.raw(keys) for _, rows, keys in self._items.blocks(BLOCK_ITEMS))
            found = [raw[name].drop_null() for raw in blocks for name in sharing if name in raw]
            ids = pa.concat_arrays([pa.array([], pa.string()), *found])
            positions = np.full((owner.vocabulary_size or 0) - FIRST_ID_ROW, -1)
            positions[features.lookup_for(table)(ids) - FIRST_ID_ROW] = np.arange(len(ids))
            self._ids_by_table[table] = ids.take(pa.array(positions, mask=positions < 0))
        return self._ids_by_table[table]
