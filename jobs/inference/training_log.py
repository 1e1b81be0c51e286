"""The files that a run trained on, read from the cache: the source of its items and of its users' last rows."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from evenkeel.jobs.data.artifacts.new_rows import apply_vocabularies
from evenkeel.jobs.data.artifacts.read_options import existing_files
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.cache.tables import open_tables
from evenkeel.jobs.data.catalogue import NO_ID, find_last_rows, find_positions, read_ids, usable_keys
from evenkeel.jobs.data.preprocessing.row_checks import check_rows
from evenkeel.jobs.data.preprocessing.row_weights import RowWeighting
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.jobs.data.sources.changes import recorded_files
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.models.bundle import Tower
from evenkeel.jobs.spec.data import Source
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted


class TrainingLog:
    """Opens the files on first use, and keeps them open until `stack` closes. Some of them may be gone."""

    def __init__(self, run: TrainedRun, stack: ExitStack) -> None:
        self._run, self._stack = run, stack

    @cached_property
    def sources(self) -> list[Source]:
        """The training files that still exist."""
        return self._existing_sources("train", self._run.job.data.train)

    def missing_error(self, advice: str) -> InputError:
        return InputError(f"The training log {self._run.job.data.train[0].files[0]} is gone. {advice}")

    @cached_property
    def row_sets(self) -> list[RowSet]:
        """The training files' rows, held-out ones included, and then those of each validation set."""
        run, data = self._run, self._run.job.data
        sets = {name: self._existing_sources(f"set {name}", s) for name, s in data.validation.sets.items()}
        validation = data.validation.model_copy(update={"sets": {name: s for name, s in sets.items() if s}})
        data = data.model_copy(update={"train": self.sources, "validation": validation})
        copies = {
            number: copy
            for number, join in enumerate(data.join)
            if not existing_files([join]) and (copy := run.features.side_copy(number, join))
        }
        job = run.job.model_copy(update={"data": data})
        tables = open_tables(job, Cache(data.cache), lambda path: None, copies)
        scratch = Path(self._stack.enter_context(TemporaryDirectory(prefix="evenkeel-rows-")))
        context, _ = apply_vocabularies(run.features, tables, scratch, labels=True)
        widths = {name: feature.width for name, feature in run.layout.features.items()}
        bad = check_rows(tables, context.label_encoder, context.task_labels, widths, context.remaps)
        return [RowSet(table, context, RowWeighting(), bad[table.name].rows) for table in tables.labelled]

    def last_rows(self, tower: Tower, ids: Array) -> Array:
        """Return the key of each user's or item's last row in the training files, or -1."""
        last = find_last_rows(self.row_sets[0], self._run.layout, tower.key_features, among=np.unique(ids))
        return np.asarray(np.append(last.keys, -1)[find_positions(last.ids, ids)])

    def seen_pairs(self, towers: dict[str, Tower], users: Array, items: Array) -> Array:
        """Return `user * len(items) + item`, sorted, for each pair in the training files. `users` is sorted."""
        rows, layout, item_order = self.row_sets[0], self._run.layout, np.argsort(items)
        user_key, item_key = towers["user"].key_features, towers["item"].key_features
        pairs, sorted_items = [], items[item_order]
        for keys in usable_keys(rows, layout, [*user_key, *item_key]):
            ids = read_ids(rows, layout, user_key, keys)
            user = np.where(ids == NO_ID, -1, find_positions(users, ids))
            item = find_positions(sorted_items, read_ids(rows, layout, item_key, keys[user >= 0]))
            pairs.append(np.unique((user[user >= 0] * len(items) + item_order[item])[item >= 0]))
        return np.unique(np.concatenate(pairs))

    def _existing_sources(self, table: str, sources: Sequence[Source]) -> list[Source]:
        """Keep the files that the run began with and did not exclude. The globs may match more by now."""
        folder = self._run.folder
        masked = Exclusions.load(folder).masked.get(table, [])
        recorded = {path for n, (path, _) in enumerate(recorded_files(folder)[table]) if n not in masked}
        listed = [(source, [p for p in existing_files([source]) if str(p) in recorded]) for source in sources]
        gone = recorded.difference(*(map(str, paths) for _, paths in listed))
        if gone and (gone != recorded or table != "train"):
            self._run.notify(f"The run's data has lost {counted(len(gone), 'file')}, such as {min(gone)}.")
        return [source.with_files(paths) for source, paths in listed if paths]
