"""Predicts and recommends for tables in memory, behind `evenkeel.jobs.load_model`."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.inputs import Input, memory_input
from evenkeel.jobs.inference.items import load_items
from evenkeel.jobs.inference.predict import predict_table
from evenkeel.jobs.inference.reading import READ_HINT
from evenkeel.jobs.inference.recommend import COLUMNS, Recommender, find_seen
from evenkeel.jobs.inference.search import ExactSearch
from evenkeel.jobs.inference.towers import Towers
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.inference.users import GivenUsers
from evenkeel.monitor.common.errors import InputError

_UNCONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)


class LoadedRun:
    def __init__(self, path: str | os.PathLike[str], notify: Callable[[str], None], *, best: bool) -> None:
        # Building a model seeds the global generators, which belong to the caller.
        states = random.getstate(), np.random.get_state()
        try:
            self.run = TrainedRun(Path(path).absolute(), notify, best=best)
            self._model = self.run.model
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    def predict(self, table: Any) -> pa.Table:
        with _without_read_hint():
            return predict_table(self.run, _to_input(table, "table"))

    def recommend(self, users: Any, k: int, exclude_seen: bool | None, items: Any) -> pa.Table:
        if not isinstance(k, Integral) or k < 1:
            raise InputError(f"k is {k!r}, and must be a whole number of at least 1.")
        if not (rows := self._to_tower_input("user", users)).cells:
            return COLUMNS.empty_table()
        with _without_read_hint(), ExitStack() as stack:
            given = GivenUsers(self._towers, [rows], stack)
            seen = find_seen(self._towers, given, exclude_seen)
            recommender = (
                self._catalogue_recommender
                if items is None
                else self._build_recommender([self._to_tower_input("item", items)], stack)
            )
            return pa.concat_tables(recommender.rank(given, int(k), seen))

    @cached_property
    def _towers(self) -> Towers:
        return Towers(self.run)

    @cached_property
    def _catalogue_recommender(self) -> Recommender:
        return self._build_recommender([], ExitStack())

    def _build_recommender(self, inputs: list[Input], stack: ExitStack) -> Recommender:
        items = load_items(self._towers, inputs, stack)
        return Recommender(self.run, items, ExactSearch(items.vectors), {})

    def _to_tower_input(self, tower: str, rows: Any) -> Input:
        """Convert users or items to an input. A single value, or a flat list of values, is read as ids."""
        rows = [rows] if isinstance(rows, str | bytes | Integral) else rows
        is_list = isinstance(rows, list | tuple | range) and not any(
            isinstance(own, dict) for own in rows[:1]
        )
        if is_list or isinstance(rows, pa.Array | pa.ChunkedArray) or len(getattr(rows, "shape", ())) == 1:
            rows = {self._towers.id_column(tower).name: rows}
        return _to_input(rows, f"{tower}s")


def _to_input(rows: Any, argument: str) -> Input:
    try:
        is_records = isinstance(rows, list) and bool(rows) and all(isinstance(own, dict) for own in rows)
        table = pa.Table.from_struct_array(pa.array(rows)) if is_records else pa.table(rows)
    except _UNCONVERTIBLE as error:
        raise InputError(f"`{argument}` cannot be made an Arrow table: {error}") from None
    return memory_input(table)


@contextmanager
def _without_read_hint() -> Iterator[None]:
    """Remove the hint about `--read` from errors, since a table in memory has no read options."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).removesuffix(f"\n{READ_HINT}")) from None
