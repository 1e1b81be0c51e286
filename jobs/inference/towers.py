"""Opens users and items for a trained two-tower model: its own, or those of an input."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property

from evenkeel.jobs.data.artifacts.inputs import Input
from evenkeel.jobs.data.artifacts.new_rows import NewRows
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.cache.tables import source_column_names
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.data.retrieval.entities import Entities
from evenkeel.jobs.data.retrieval.of_run import LogIsGone, RunCatalogue
from evenkeel.jobs.data.retrieval.stored import StoredEntities
from evenkeel.jobs.data.retrieval.tower_rows import FileRows, StoredRows
from evenkeel.jobs.data.retrieval.towers import tower_features
from evenkeel.jobs.data.retrieval.verbatim import VerbatimReader
from evenkeel.jobs.data.storage.locations import Location
from evenkeel.jobs.inference import reading
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.errors import InputError


class Towers:
    """A tower is `user` or `item`. The constructor raises `InputError` for any other kind of model."""

    def __init__(self, run: TrainedRun) -> None:
        if not isinstance(run.job.model, DssmSpec):
            raise InputError(
                f"Only a two-tower model has items, and this is a {run.job.model.kind} model. Use `evenkeel predict`."
            )
        self.run, self.spec = run, run.job.model
        self.catalogue = RunCatalogue(run.folder, run.job, run.features, run.notify)

    @cached_property
    def verbatim(self) -> VerbatimReader:
        return VerbatimReader(Cache(self.run.job.data.cache))

    def id_column(self, tower: str) -> Column:
        """Return the column that names a user or an item. For a history, that is its `by`."""
        features, name = self.run.features, tower_features(self.spec, tower).key[0]
        return features.histories[name].by if name in features.histories else features.columns[name]

    def find_inputs(self, tower: str, path: Location | None, settings: Sequence[str]) -> list[Input]:
        """Return the files of `--users` or `--items`. Plain text has one id a line."""
        if path is None:
            return []
        return reading.find_inputs(
            self.run, path, reading.read_options(self.run, settings, self.id_column(tower).name)
        )

    def open_rows(
        self, tower: str, inputs: Sequence[Input], keep: Sequence[str] = ()
    ) -> AbstractContextManager[NewRows]:
        """Open rows that may have only some of a tower's features, and keep the cells to show them by."""
        run, features = self.run, tower_features(self.spec, tower).features
        columns = [self.id_column(tower), *(run.features.columns[name] for name in features)]
        header = reading.read_header(run, inputs[0])
        keep = [
            name for name in dict.fromkeys([*source_column_names(columns), *keep]) if has_column(header, name)
        ]
        return reading.open_rows(run, inputs, features=features, keep=keep, allow_absent=True)

    def complete(self, tower: str, rows: NewRows) -> FileRows:
        """Take the features that the rows lack from the run's own user or item of the same id, and say so."""
        features, absent = tower_features(self.spec, tower), ", ".join(rows.absent)
        stored = self.stored(tower) if absent and not set(features.key) & set(rows.absent) else None
        if stored is not None:
            self.run.notify(
                f"Not given, and taken from each {tower}'s last row in the training log: {absent}."
            )
        elif absent:
            self.run.notify(f"Not given, and read as missing: {absent}.")
        return FileRows(rows, self.run.features, features, self.verbatim, stored)

    def stored(self, tower: str) -> StoredEntities | None:
        """Return the run's users or items, or None if it cannot know them."""
        with suppress(LogIsGone):
            return self.catalogue.stored.towers.get(tower)
        return None

    def stored_entities(self, tower: str) -> Entities:
        """Return the run's items, or its users, who must have an id. It raises `LogIsGone`."""
        stored = self.catalogue.stored.towers[tower]
        return Entities.of_stored(
            StoredRows(stored, self.run.features, tower_features(self.spec, tower)), stored
        )
