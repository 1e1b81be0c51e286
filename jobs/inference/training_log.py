"""The training log of a two-tower model, as the source of its items and of what is known of its users."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.artifacts.inputs import Given
from evenkeel.jobs.data.artifacts.new_rows import NewRows
from evenkeel.jobs.data.cache.cells import Column, convert_column
from evenkeel.jobs.data.cache.parsing import NumberFormat
from evenkeel.jobs.data.catalogue import identities
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.inference.reading import existing_files, has_column, header_of, rows_at_once, rows_of
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted


@dataclass(frozen=True)
class Named:
    """Rows, with the cells that name their users or items as the files spell them."""

    run: TrainedRun
    rows: NewRows
    header: list[str]

    @classmethod
    def read(
        cls,
        run: TrainedRun,
        stack: ExitStack,
        given: Given,
        header: list[str],
        features: Sequence[str],
        columns: Sequence[str],
        *,
        allow_absent: bool,
    ) -> "Named":
        """Those of `columns` that the rows lack may be in side tables."""
        wanted = [*columns, *(join.key for join in run.job.data.join)]
        keep = [name for name in dict.fromkeys(wanted) if has_column(header, name)]
        rows = rows_of(run, given, features=features, keep=keep, allow_absent=allow_absent)
        return cls(run, stack.enter_context(rows), header)

    def cells(self, column: str, keys: Array) -> pa.Array | None:
        """None if no file has the column."""
        if has_column(self.header, column):
            return _taken(self.rows.verbatim(column), keys)
        for join in self.run.job.data.join:
            is_usable = has_column(self.header, join.key) and existing_files([join])
            if is_usable and has_column(header_of(self.run, join, [join.key, column]), column):
                with rows_of(self.run, join, features=[], keep=[join.key, column]) as side:
                    key = Column(join.key, "id", strip_zeros=self.run.job.data.leading_zeros == "ignore")
                    known = _canonical(side.verbatim(join.key).combine_chunks(), key)
                    own = _canonical(_taken(self.rows.verbatim(join.key), keys), key)
                    found = pc.index_in(own, known, skip_nulls=True)
                    return side.verbatim(column).take(found).combine_chunks()
        return None

    def shown(self, feature: str, keys: Array) -> pa.Array:
        """The feature's whole cell, or else what was made of it."""
        cells = self.cells(self.run.features.columns[feature].name, keys)
        return (
            pa.array([self.rows.cell(key, feature)[1] for key in keys.tolist()]) if cells is None else cells
        )

    def names(self, features: Sequence[str], keys: Array) -> pa.Array:
        """Text that is equal for rows of the same user or item, and null for a row of none."""
        column = self.run.features.columns[features[0]]
        if len(features) == 1 and (cells := self.cells(column.name, keys)) is not None:
            if column.kind == "id":
                return _canonical(cells, column)
            cells = pc.utf8_trim_whitespace(cells)
            return pc.if_else(pc.equal(cells, ""), None, cells)
        return pa.array(identities(self.rows.read(keys), self.run.layout, features)).cast(pa.string())

    def usable(self) -> Iterator[Array]:
        size = 16 * rows_at_once(self.run)
        for start in range(0, self.rows.size, size):
            keys = np.arange(start, min(start + size, self.rows.size))
            yield keys[~np.isin(keys, self.rows.set_aside)]

    def latest(self, features: Sequence[str], among: pa.Array | None = None) -> pa.Table:
        """Each distinct `name`, with the `key` of its last row, in the order of their first rows."""
        found = pa.table({"name": pa.array([], pa.string()), "key": pa.array([], pa.int64())})
        for keys in self.usable():
            names = self.names(features, keys)
            is_wanted = names.is_valid() if among is None else pc.is_in(names, among, skip_nulls=True)
            both = pa.concat_tables([found, pa.table({"name": names, "key": keys}).filter(is_wanted)])
            grouped = both.group_by("name", use_threads=False).aggregate([("key", "max")])
            found = pa.table({"name": grouped["name"], "key": grouped["key_max"]})
        return found.combine_chunks()


class TrainingLog:
    """It is read only if it is asked for."""

    def __init__(self, run: TrainedRun, spec: DssmSpec, stack: ExitStack, shown: Sequence[str] = ()) -> None:
        self._run, self._spec, self._stack, self._shown = run, spec, stack, shown

    @cached_property
    def sources(self) -> list[Source]:
        """The files that the run trained on, as far as they still exist."""
        run = self._run
        masked = Exclusions.load(run.folder).masked.get("train", [])
        recorded = {Path(path) for n, (path, _) in enumerate(run.files["train"]) if n not in masked}
        listed = [(own, [p for p in existing_files([own]) if p in recorded]) for own in run.job.data.train]
        gone = recorded.difference(*(paths for _, paths in listed))
        if gone and gone != recorded:
            run.say(f"The training log has lost {counted(len(gone), 'file')}, such as {min(gone)}.")
        return [own.model_copy(update={"files": list(map(str, paths))}) for own, paths in listed if paths]

    def gone(self, advice: str) -> InputError:
        return InputError(f"The training log {self._run.job.data.train[0].files[0]} is gone. {advice}")

    @cached_property
    def named(self) -> Named:
        run, spec = self._run, self._spec
        columns = [
            run.features.columns[name].name for name in (*spec.user_key_features, spec.item_key_feature)
        ]
        header = header_of(run, self.sources[0])
        return Named.read(
            run, self._stack, self.sources, header, run.inputs, [*columns, *self._shown], allow_absent=False
        )

    def last_rows(self, features: Sequence[str], names: pa.Array) -> Array:
        """The key of each name's last row, or -1."""
        latest = self.named.latest(features, names)
        places = pc.index_in(names, latest["name"].combine_chunks(), skip_nulls=True)
        return np.asarray(latest["key"].take(places).fill_null(-1))

    def fill_in(self, rows: Rows, absent: Sequence[str], last_rows: Array) -> None:
        is_known = last_rows >= 0
        known = self.named.rows.read(last_rows[is_known])
        for name in absent:
            rows.cells(self._run.layout, name)[is_known] = known.cells(self._run.layout, name)

    def pairs(self, users: pa.Array, items: pa.Array) -> Array:
        """For each row of one of these users and items: user * len(items) + item, by first position. Sorted."""
        found = [np.empty(0, np.int64)]
        for keys in self.named.usable():
            user = pc.index_in(self.named.names(self._spec.user_key_features, keys), users, skip_nulls=True)
            item = pc.index_in(
                self.named.names([self._spec.item_key_feature], keys[to_mask(user.is_valid())]), items
            )
            pairs = pc.add(pc.multiply(user.drop_null().cast(pa.int64()), len(items)), item)
            found.append(np.unique(pairs.drop_null().to_numpy()))
        return np.unique(np.concatenate(found))


def _taken(cells: pa.ChunkedArray, keys: Array) -> pa.Array:
    """Chunk by chunk, since Arrow would first copy the whole column into memory."""
    order, starts = np.argsort(keys), np.cumsum([0, *map(len, cells.chunks)])
    groups = np.split(keys[order], np.searchsorted(keys[order], starts[1:-1]))
    taken = [chunk.take(own - start) for chunk, own, start in zip(cells.chunks, groups, starts, strict=False)]
    return pa.concat_arrays(taken).take(np.argsort(order))


def _canonical(cells: pa.Array, column: Column) -> pa.Array:
    return convert_column({column.name: cells}, column, NumberFormat())[0].dictionary_decode()
