"""The users that `recommend` ranks items for, read block by block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.inputs import Input
from evenkeel.jobs.data.cache.scratch import blocks
from evenkeel.jobs.data.cache.tables import source_column_names
from evenkeel.jobs.data.features import UNKNOWN_ROW, Rows
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.data.retrieval.of_run import LogIsGone
from evenkeel.jobs.data.row_ids import read_ids
from evenkeel.jobs.inference.faiss_index import SAMPLED_USERS
from evenkeel.jobs.inference.towers import Towers
from evenkeel.jobs.metrics.retrieval import is_usable_vector
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

UNKNOWN_USER = "the user is unknown to the model"


@dataclass(frozen=True)
class UserBlock:
    ids: Array
    names: pa.Array
    rows: Rows
    notes: Array
    """A remark on each user, or None."""
    has_error: Array
    """Whether the user's row cannot be used."""


class AllUsers:
    """The users of the training files, and those that the run has inherited."""

    have_ids = True

    def __init__(self, towers: Towers) -> None:
        if not towers.spec.user_id_feature:
            raise InputError(
                "This model's users have no id, so it knows none of them. Name users or queries."
            )
        try:
            self._users = towers.stored_entities("user")
        except LogIsGone as error:
            raise InputError(f"{error} The users come from it: restore it, or pass --users FILE.") from None

    def blocks(self, size: int) -> Iterator[UserBlock]:
        for span, rows, keys in self._users.blocks(size):
            nothing = np.full(len(keys), None), np.zeros(len(keys), bool)
            yield UserBlock(self._users.ids[span], rows.names(keys), rows.read(keys), *nothing)


class GivenUsers:
    """The rows of an input, which stays open until `stack` closes."""

    def __init__(self, towers: Towers, inputs: Sequence[Input], stack: ExitStack) -> None:
        run, self._towers, self._key = towers.run, towers, towers.spec.user_key_features
        self.rows = rows = stack.enter_context(towers.open_rows("user", inputs))
        if set(rows.absent) == set(towers.spec.user):
            columns = [towers.id_column("user"), *(run.features.columns[name] for name in towers.spec.user)]
            names = ", ".join(source_column_names(columns))
            raise InputError(f"{inputs[0].path} has none of the user's columns: {names}.")
        self._is_by_history = len(self._key) == 1 and self._key[0] in run.features.histories
        self.have_ids = not set(self._key) <= set(rows.absent)
        if self._is_by_history:
            self.have_ids = bool(rows.history_owner(self._key[0]))
        self._complete = towers.complete("user", rows)

    def blocks(self, size: int) -> Iterator[UserBlock]:
        for span in blocks(self.rows.size, size):
            keys = np.arange(span.start, span.stop)
            ids, rows = (
                read_ids(self.rows, self._towers.run.layout, self._key, keys),
                self._complete.read(keys),
            )
            notes, has_error = self._note_unknown(ids, rows), np.isin(keys, self.rows.masked_keys)
            notes[has_error] = [
                self.rows.row_errors[key].describe(with_file=False) for key in keys[has_error]
            ]
            yield UserBlock(ids, self._complete.names(keys), rows, notes, has_error)

    def _note_unknown(self, ids: Array, rows: Rows) -> Array:
        layout, notes = self._towers.run.layout, np.full(len(ids), None)
        feature = layout.features[self._key[0]]
        if len(self._key) > 1 or not (self.have_ids and feature.has_ids):
            return notes
        is_unknown = (rows.ids[:, layout.columns[feature.name]] <= UNKNOWN_ROW).all(axis=1)
        # Any id has a row in a hashed table, and a known user's history may be empty, so only the log can tell.
        is_hashed = feature.is_hashed and feature.kind == "id"
        if (is_hashed or self._is_by_history) and (stored := self._towers.stored("user")) is not None:
            is_unknown = (stored.find(ids) < 0) & (is_hashed | is_unknown)
        notes[is_unknown] = "the model knows no part of this query" if feature.tokens else UNKNOWN_USER
        return notes


def sample_queries(towers: Towers, item_vectors: Array) -> Array:
    """Return query vectors to tune an index with: a sample of the run's users, or of its items if it has no users."""
    rng = np.random.default_rng(0)
    if towers.spec.user_id_feature and towers.stored("user"):
        ((rows, keys),) = towers.stored_entities("user").parts
        keys = rng.choice(keys, min(len(keys), SAMPLED_USERS), replace=False)
        vectors = towers.run.model.vectors("user", rows.read(keys))
        if (is_usable := is_usable_vector(vectors)).any():
            return np.asarray(vectors[is_usable])
    vectors = item_vectors[
        rng.choice(len(item_vectors), min(len(item_vectors), SAMPLED_USERS), replace=False)
    ]
    # A user's vector ends in its bias and a one, and an item's in a one and its bias.
    vectors[:, -2:] = 0, 1
    return np.asarray(vectors)


def command_line_columns(
    towers: Towers, ids: Sequence[str], queries: Sequence[str], features: Sequence[str]
) -> dict[str, list[str]]:
    """Turn `--user`, `--query` and `--feature` into columns. A single value holds for all users."""
    run, cells = towers.run, {}
    columns = {name: run.features.columns[name] for name in towers.spec.user}
    choices = f"The user's features are: {', '.join(columns)}."
    if ids:
        if not towers.spec.user_id_feature:
            raise InputError(f"This model's users have no id, so pass --query or --feature. {choices}")
        cells[towers.id_column("user").name] = list(ids)
    if queries:
        if not (text := next((column for column in columns.values() if column.tokens), None)):
            raise InputError(f"This model's users have no text, so pass --user or --feature. {choices}")
        cells[text.name] = list(queries)
    allowed = [*source_column_names(columns.values()), *(join.key for join in run.job.data.join)]
    allowed += [
        column.name for history in run.features.histories.values() for column in (history.by, history.time)
    ]
    for setting in features:
        name, equals, value = setting.partition("=")
        column = columns[name].name if name in columns else name
        if not equals or not has_column(allowed, column):
            raise InputError(f"--feature {setting}: write it as NAME=VALUE. {choices}")
        cells.setdefault(column, []).append(value)
    size = max(map(len, cells.values()), default=0)
    for name, values in cells.items():
        if len(values) not in (1, size):
            raise InputError(
                f"There are {size} users, and {len(values)} values of {name}. Give one, or {size}."
            )
    return {name: values * (size // len(values)) for name, values in cells.items()}
